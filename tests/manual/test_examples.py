"""Every example, run with the commands in its header comment."""

import json
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

import markov
from support.harness import ROOT, require_or_skip
from support.postgres_server import PASSWORD

EXAMPLES = ROOT / "examples"
SOURCES = {
    directory.name: directory if (directory / "workflows").is_dir() else directory / "workflow.yaml"
    for directory in sorted(EXAMPLES.iterdir())
    if directory.is_dir() and directory.name != "kubernetes"
}


def run_example(cli, name, *args, **options):
    result = cli("run", SOURCES[name], "--run-id", "r", *args, **options)
    assert "warning" not in result.err
    return result


def find_example_test(name):
    """Return the test in this module whose name starts with `test_<name>_example`."""
    prefix = f"test_{name.replace('-', '_')}_example"
    (test,) = [value for key, value in globals().items() if key.startswith(prefix)]
    return test


@pytest.mark.parametrize("name", SOURCES)
def test_example_is_valid_listed_and_tested(name):
    assert markov.load_program(str(SOURCES[name])).warnings == []
    assert f"[{name}/]" in (EXAMPLES / "README.md").read_text()
    assert find_example_test(name)


def test_backup_example_archives_sample_directories(cli):
    (cli.dir / "tmp").mkdir()
    result = run_example(cli, "backup", env={"TMPDIR": str(cli.dir / "tmp")})
    (manifest,) = cli.dir.glob("tmp/*/manifest.json")
    assert str(manifest) in result.err
    archives = json.loads(manifest.read_text())
    assert [archive["name"] for archive in archives] == [f"{n}.tar.gz" for n in ("asyncio", "email", "json", "logging")]
    with tarfile.open(manifest.parent / "json.tar.gz") as tar:
        assert b"def loads" in tar.extractfile("json/__init__.py").read()
    assert {path.name.partition("-")[0] for path in cli.dir.iterdir()} == {"tmp", "markov"}


def test_custom_directories_are_archived_by_backup_example(cli):
    cli.write_file("it's here/sub/é.txt", "hello")
    run_example(cli, "backup", "--var", 'directories=["it\'s here"]', "--var", "destination=my backups")
    with tarfile.open(cli.dir / "my backups/it's here.tar.gz") as tar:
        assert tar.extractfile("it's here/sub/é.txt").read() == b"hello"


def test_fix_and_resume_example_skips_completed_steps(cli):
    run_example(cli, "fix-and-resume", code=1)
    assert cli.get_statuses() == {"export": "completed", "total": "completed", "deliver": "failed"}
    (cli.dir / "sales/outbox").mkdir()
    (cli.dir / "sales/orders.csv").unlink()
    cli.resume_run()
    assert cli.read_file("sales/outbox/report.txt") == "Total sales: 225\n"
    assert not (cli.dir / "sales/orders.csv").exists()


def test_approval_example_pauses_only_for_production(cli):
    run_example(cli, "approval", "--var", "environment=production", code=75)
    assert not (cli.dir / "deploy/production.txt").exists()
    cli.resume_run("--var", "approved=true")
    assert cli.read_file("deploy/production.txt") == "2.10\n"
    cli("run", SOURCES["approval"])
    assert cli.read_file("deploy/staging.txt") == "2.10\n"


def configure_migration_database(cli, postgres):
    """Create an empty database, point the environment of `cli` at it, and return its DSN."""
    require_or_skip(shutil.which("psql"), "psql is not installed")
    dsn = postgres.create_database()
    database = dsn.rpartition("/")[2].partition("?")[0]
    cli.env.update(PGHOST="127.0.0.1", PGPORT=str(postgres.port), PGUSER="markov", PGDATABASE=database)
    cli.env["MARKOV_VAR_db_password"] = PASSWORD
    return dsn


def test_failed_smoke_test_rolls_back_migration_example(cli, postgres):
    dsn = configure_migration_database(cli, postgres)
    run_example(cli, "migration", "--var", "smoke_query=SELECT missing FROM customers", code=75)
    cli("approve", "r")
    cli.resume_run(code=1)
    assert postgres.run_query(dsn, "SELECT to_regclass('customers') IS NULL, count(*) FROM migrations") == [(True, 0)]
    cli.resume_run("--var", "smoke_query=SELECT email FROM customers")
    assert postgres.run_query(dsn, "SELECT count(*) FROM migrations") == [(2,)]


def test_pipeline_example_releases_after_approval_and_caches_second_run(cli):
    def run_release(version):
        command = [sys.executable, cli.dir / f"pipeline/releases/greeting-{version}.pyz"]
        return subprocess.check_output(command, text=True)

    run_example(cli, "pipeline", code=75)
    assert not (cli.dir / "pipeline/releases").exists()
    cli("approve", "r", "--comment", "ship it")
    cli.resume_run()
    assert run_release("1.0") == "Hello, world\n"
    log = cli("run", SOURCES["pipeline"], "--run-id", "v2", "--var", "version=1.1", code=75).err
    assert sorted(re.findall(r"(?m)^\S+ (\w+) .*cached", log)) == ["build", "lint", "test"]
    cli.write_file("pipeline/src/greeting.py", 'def format_greeting(name): return f"Hi, {name}"')
    cli("approve", "v2")
    cli("resume", "v2", code=75)
    cli("approve", "v2")
    cli("resume", "v2")
    assert run_release("1.1") == "Hi, world\n"


def test_migration_example_applies_each_file_once(cli, postgres):
    dsn = configure_migration_database(cli, postgres)
    run_example(cli, "migration", code=75)
    assert cli.get_output("pending")["stdout"].split() == ["001_customers.sql", "002_email.sql"]
    replicas = [cli.start_command("run", SOURCES["migration"], "--run-id", "r", "--resume", "--wait") for _ in range(3)]
    cli("approve", "r")
    for replica in replicas:
        cli.finish_command(replica)
    assert postgres.run_query(dsn, "SELECT count(email) FROM customers") == [(0,)]
    cli.resume_run("--rewind", "apply")
    cli("run", SOURCES["migration"])
    assert postgres.run_query(dsn, "SELECT count(*) FROM migrations") == [(2,)]


def test_waves_example_resumes_at_failed_host(cli):
    run_example(cli, "waves", "--var", 'down=["web-6"]', code=1)
    assert sorted(cli.read_lines("fleet.log")) == [f"web-{n} 1.4" for n in (1, 2, 3, 4, 5, 7, 8)]
    cli.resume_run("--var", "down=[]")
    assert cli.read_lines("fleet.log")[7] == "web-6 1.4"
    assert sorted(cli.read_lines("fleet.log")[8:]) == ["web-10 1.4", "web-9 1.4"]


def test_repeat_example_empties_queue(cli):
    assert "empty after 3 rounds" in run_example(cli, "repeat").err
    rounds = [path.read_text().split()[-1] for path in sorted(cli.dir.glob("queue/done/*"))]
    assert rounds == list("1112223")


def test_handlers_example_logs_failure_and_cleans_up(cli):
    run_example(cli, "handlers", "--var", "rows=many", code=1)
    assert cli.read_lines("import/failures.log") == ['r: step "import": exit code 1: cannot import many rows']
    assert not (cli.dir / "import/scratch").exists()
    cli.resume_run("--var", "rows=20")
    assert len(cli.read_lines("import/rows.txt")) == 20
    assert not (cli.dir / "import/scratch").exists()


def test_release_example_writes_notes_and_pauses_on_major_change(cli):
    run_example(cli, "release")
    notes = "# Spring release\n\n- api 1.10.0 (minor)\n- worker 2.3.1 (patch)\n- web 4.1.0 (minor)\n"
    assert cli.read_file("release/notes.md") == notes
    cli.write_file("plan.md", (EXAMPLES / "release/plan.md").read_text().replace("4.1.0", "5.0.0"))
    assert "major_change" in cli("run", SOURCES["release"], "--var", "plan_file=plan.md", code=75).out
