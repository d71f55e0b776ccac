"""A run uses the store and the working directory that it started with, or fails."""

import contextlib
import shlex
import shutil
import sqlite3

import pytest

from support.builders import make_logging_step, make_shell_step, make_workflow_file
from support.harness import COMMAND
from support.postgres_server import PASSWORD

REPLACED_ERROR = "was deleted or replaced during the run"
MARKOV_COMMAND = shlex.join(COMMAND)
FAILING_WORKFLOW = make_workflow_file(
    make_shell_step("check", "test -e ready"), make_shell_step("record", 'echo "$PWD" > log; pwd -P >> log')
)


def query_file(path, query):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute(query).fetchall()


def run_with_store_change(cli, command):
    """Run a workflow whose second step runs `command`, and check that the third step does not execute."""
    result = cli.run_workflow(
        make_workflow_file(make_logging_step("before"), make_shell_step("change", command), make_logging_step("after")),
        code=1,
    )
    assert REPLACED_ERROR in result.err
    assert cli.read_lines("log") == ["before"]


def create_replacement(cli, kind):
    """Create `other.db`: an unrelated store, a database that is not a store, or an earlier copy of the run's store."""
    path = cli.dir / "other.db"
    if kind == "plain-database":
        query_file(path, "CREATE TABLE notes (text)")
        return path
    source = cli.write_file("src/other.yaml", make_workflow_file(make_shell_step("nothing", "true")))
    if kind == "other-store":
        cli("run", source, "--state-store", path)
    else:
        cli("run", source)
        shutil.copy(cli.store, path)
    return path


@pytest.mark.parametrize("pattern", ["markov-state.db*", "markov-state.db", "markov-state.db-wal"])
def test_deleted_store_stops_run_before_next_step(cli, pattern):
    run_with_store_change(cli, f"rm {pattern}")
    expected_files = ["markov-state.db"] if pattern.endswith("-wal") else []
    assert [path.name for path in cli.dir.glob("markov-state.db*")] == expected_files


def test_store_deleted_by_last_step_fails_run(cli):
    assert (
        REPLACED_ERROR
        in cli.run_workflow(make_workflow_file(make_shell_step("clean", "rm markov-state.db*")), code=1).err
    )


@pytest.mark.parametrize("kind", ["other-store", "plain-database", "earlier-copy"])
@pytest.mark.parametrize("program", ["mv", "cp"])
def test_replaced_store_stops_run_and_leaves_new_file_intact(cli, program, kind):
    expected_bytes = create_replacement(cli, kind).read_bytes()
    run_with_store_change(cli, f"{program} other.db markov-state.db")
    assert [path.name for path in cli.dir.glob("markov-state.db*")] == ["markov-state.db"]
    assert (cli.dir / "markov-state.db").read_bytes() == expected_bytes


def test_renamed_store_keeps_committed_checkpoints(cli):
    run_with_store_change(cli, "test -e moved.db || mv markov-state.db moved.db")
    cli.resume_run("--state-store", "moved.db")
    assert cli.read_lines("log") == ["before", "after"]


@pytest.mark.parametrize(
    "location", ["port=5432 host=db password=hunter2", "service=x", " dbname = app", "sslmode=require password=hunter2"]
)
def test_libpq_keyword_string_is_rejected(cli, location):
    workflow = make_workflow_file(make_logging_step("first"))
    results = [
        cli.run_workflow(workflow, "--state-store", location, code=1),
        cli.run_workflow(workflow, env={"MARKOV_STATE_STORE": location}, code=1),
    ]
    for result in results:
        assert "postgres://" in result.err
        assert "hunter2" not in result.out + result.err
    assert [path.name for path in cli.dir.iterdir()] == ["src"]


def test_file_name_with_equals_sign_is_accepted_as_path(cli):
    cli.run_workflow(make_workflow_file(make_logging_step("first")), "--state-store", "./env=test.db")
    assert query_file(cli.dir / "env=test.db", "SELECT status FROM runs") == [("completed",)]


@pytest.mark.parametrize("flag", ["--state-store", "--chdir"])
def test_empty_location_flag_is_rejected(cli, flag):
    assert flag in cli.run_workflow(make_workflow_file(make_logging_step("first")), flag, "", code=2).err
    assert [path.name for path in cli.dir.iterdir()] == ["src"]


def test_existing_empty_store_file_gets_mode_0600(cli):
    path = cli.dir / "markov-state.db"
    path.touch()
    path.chmod(0o666)
    cli.run_workflow(
        make_workflow_file(
            make_shell_step("modes", "stat -c %a markov-state.db markov-state.db-wal markov-state.db-shm > log")
        )
    )
    assert cli.read_lines("log") == ["600"] * 3


def test_existing_store_keeps_its_mode(cli):
    cli.run_workflow(make_workflow_file(make_logging_step("first")))
    path = cli.dir / "markov-state.db"
    path.chmod(0o660)
    cli("run", "src/flow.yaml")
    assert path.stat().st_mode & 0o777 == 0o660


def make_nested_workflow(cli, prefix="", **params):
    inner_path = cli.dir / cli.write_file("src/inner.yaml", make_workflow_file(make_shell_step("nothing", "true")))
    command = f"{prefix}mkdir inner; cd inner; {MARKOV_COMMAND} run {shlex.quote(str(inner_path))} --run-id inner"
    return make_workflow_file(make_shell_step("nested", command, params=params))


def test_nested_run_uses_parent_sqlite_store(cli):
    cli.run_workflow(make_nested_workflow(cli), "--state-store", "parent.db", env={"MARKOV_STATE_STORE": None})
    runs = query_file(cli.dir / "parent.db", "SELECT run_id, status FROM runs ORDER BY run_id")
    assert runs == [("inner", "completed"), ("r", "completed")]
    assert [path.name for path in cli.dir.rglob("*.db")] == ["parent.db"]


def test_nested_run_does_not_recreate_deleted_parent_store(cli):
    cli.run_workflow(make_nested_workflow(cli, prefix="rm markov-state.db*; "), code=1)
    assert not list(cli.dir.rglob("*.db"))


def test_nested_run_uses_store_from_step_env(cli):
    cli.run_workflow(make_nested_workflow(cli, env={"MARKOV_STATE_STORE": "own.db"}))
    assert cli.get_run_statuses() == {"r": "completed"}
    assert query_file(cli.dir / "inner/own.db", "SELECT run_id FROM runs") == [("inner",)]


def test_nested_run_reports_withheld_postgres_password(cli, postgres):
    dsn = postgres.create_schema()
    result = cli.run_workflow(make_nested_workflow(cli, prefix="env > environment; "), "--state-store", dsn, code=1)
    assert "does not pass on the password" in result.err
    assert PASSWORD not in cli.read_file("environment")
    assert not list(cli.dir.rglob("*.db"))


def test_nested_run_uses_store_from_step_environment(cli_with_each_store):
    cli_with_each_store.run_workflow(
        make_nested_workflow(cli_with_each_store, env={"MARKOV_STATE_STORE": "{{ dsn }}"}),
        "--var",
        f"dsn={cli_with_each_store.store}",
    )
    assert cli_with_each_store.get_run_statuses() == {"r": "completed", "inner": "completed"}
    assert not list((cli_with_each_store.dir / "inner").iterdir())


def fail_run_and_delete_working_directory(cli):
    directory = cli.dir / "old"
    directory.mkdir()
    cli("run", cli.dir / cli.write_source(FAILING_WORKFLOW), "--run-id", "r", cwd=directory, code=1)
    directory.rmdir()
    return directory


@pytest.mark.parametrize(
    "arguments", [["resume", "r"], ["resume", "r", "--dry-run"], ["run", "src/flow.yaml", "--run-id", "r", "--resume"]]
)
def test_resume_rejects_missing_working_directory(cli, arguments):
    directory = fail_run_and_delete_working_directory(cli)
    cli.write_file("ready", "")
    error = cli(*arguments, code=1).err
    assert str(directory) in error
    assert "--chdir" in error
    assert cli.read_lines("log") == []
    assert len(cli.query_store("SELECT * FROM attempts")) == 1


def test_chdir_replaces_working_directory_for_later_attempts(cli_with_each_store):
    fail_run_and_delete_working_directory(cli_with_each_store)
    assert "does not exist" in cli_with_each_store.resume_run("--chdir", "new", code=1).err
    (cli_with_each_store.dir / "new").mkdir()
    cli_with_each_store.resume_run("--chdir", "new", code=1)
    cli_with_each_store.write_file("new/ready", "")
    cli_with_each_store.resume_run()
    assert cli_with_each_store.read_lines("new/log") == [str(cli_with_each_store.dir / "new")] * 2


def test_resume_with_chdir_works_from_deleted_directory(cli):
    directory = fail_run_and_delete_working_directory(cli)
    directory.mkdir()
    cli.write_file("ready", "")
    cli.resume_run("--chdir", cli.dir, cwd=directory, preexec_fn=directory.rmdir)
    assert cli.read_lines("log") == [str(cli.dir)] * 2


def test_run_from_deleted_directory_is_rejected(cli):
    directory = cli.dir / "old"
    directory.mkdir()
    source = cli.dir / cli.write_source(make_workflow_file(make_logging_step("first")))
    error = cli("run", source, cwd=directory, preexec_fn=directory.rmdir, code=1).err
    assert "--chdir" in error


def test_chdir_on_run_moves_steps_but_not_store(cli):
    cli.write_file("new/ready", "")
    cli.run_workflow(FAILING_WORKFLOW, "--chdir", "new", env={"MARKOV_STATE_STORE": None})
    assert cli.read_lines("new/log") == [str(cli.dir / "new")] * 2
    assert cli.get_run_statuses() == {"r": "completed"}
