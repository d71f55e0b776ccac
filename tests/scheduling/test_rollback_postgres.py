"""A real Postgres migration that `rescue` rolls back is applied again, however the run continues."""

import os
import signal

import pytest

from support.builders import make_call_step, make_shell_step, make_wait_script, make_workflow, make_workflow_file
from support.harness import Cli, require_or_skip
from support.interruption import kill_run, read_log, start_run_until_logged
from support.postgres_server import find_program

PSQL = '"$PSQL" -X -q -v ON_ERROR_STOP=1 "$DATABASE" -c'
MIGRATE = f"""
{PSQL} 'CREATE TABLE accounts (id int); CREATE TABLE orders (id int)'
echo migrate >> log
"""
# With the file `block`, the first rollback stops between its two statements.
ROLL_BACK = f"""
{PSQL} 'DROP TABLE IF EXISTS orders'
if rm block 2>/dev/null; then echo $$ > held.pid; echo held >> log; {make_wait_script("false")}; fi
{PSQL} 'DROP TABLE IF EXISTS accounts'
echo roll_back >> log
"""
MIGRATION = {
    "steps": [
        make_shell_step("migrate", MIGRATE),
        make_shell_step("seed", f"{PSQL} 'INSERT INTO accounts VALUES (1)'"),
        make_shell_step("smoke_test", "test -e healthy || { touch healthy; exit 1; }"),
    ],
    "rescue": [make_shell_step("roll_back", ROLL_BACK, undoes="migrate")],
}
DIRECT_SOURCE = make_workflow_file(*MIGRATION["steps"], rescue=MIGRATION["rescue"])
RETRYING_SOURCE = make_workflow_file(
    make_call_step("release", retry={"attempts": 2, "delay": 0}),
    workflows=[make_workflow("child", *MIGRATION["steps"], rescue=MIGRATION["rescue"])],
)
RESUME_COMMANDS = {"resume": ("resume", "r"), "restart": ("run", "src/flow.yaml", "--run-id", "r", "--resume")}


@pytest.fixture
def migration_cli(postgres, tmp_path):
    """A Cli with a Postgres store, whose steps reach an empty schema of their own through $PSQL and $DATABASE."""
    require_or_skip(find_program("psql"), "psql is not installed")
    with Cli(tmp_path, postgres.create_schema()) as cli:
        database, _, schema = postgres.create_schema().partition("&search_path=")
        cli.env.update(PSQL=find_program("psql"), DATABASE=database, PGOPTIONS=f"-c search_path={schema}")
        cli.query_database = lambda sql: postgres.run_query(f"{database}&search_path={schema}", sql)
        yield cli


def list_tables(cli):
    rows = cli.query_database("SELECT tablename FROM pg_tables WHERE schemaname = current_schema() ORDER BY 1")
    return [name for (name,) in rows]


def assert_migrated_again(cli):
    assert list_tables(cli) == ["accounts", "orders"]
    assert cli.query_database("SELECT id FROM accounts") == [(1,)]
    assert [line for line in read_log(cli) if line != "held"] == ["migrate", "roll_back", "migrate"]
    assert cli.get_run_statuses()["r"] == "completed"


def start_run_until_half_rolled_back(cli, source):
    cli.write_file("block", "")
    process = start_run_until_logged(cli, source)
    assert list_tables(cli) == ["accounts"]
    return process


@pytest.mark.parametrize("command", RESUME_COMMANDS)
def test_rolled_back_migration_is_applied_again(migration_cli, command):
    migration_cli.run_workflow(DIRECT_SOURCE, code=1)
    assert list_tables(migration_cli) == []
    migration_cli(*RESUME_COMMANDS[command])
    assert_migrated_again(migration_cli)


def test_retry_of_a_call_applies_the_migration_again(migration_cli):
    migration_cli.run_workflow(RETRYING_SOURCE)
    assert_migrated_again(migration_cli)


@pytest.mark.parametrize(
    ("source", "command"),
    [(DIRECT_SOURCE, "resume"), (DIRECT_SOURCE, "restart"), (RETRYING_SOURCE, "resume")],
    ids=["resume", "restart", "resume-of-a-call"],
)
def test_rollback_is_finished_first_after_the_runner_is_killed(migration_cli, source, command):
    kill_run(migration_cli, start_run_until_half_rolled_back(migration_cli, source))
    migration_cli(*RESUME_COMMANDS[command])
    assert_migrated_again(migration_cli)


def test_retry_finishes_a_rollback_whose_shell_was_killed(migration_cli):
    process = start_run_until_half_rolled_back(migration_cli, RETRYING_SOURCE)
    os.kill(int(migration_cli.read_file("held.pid")), signal.SIGKILL)
    migration_cli.finish_command(process)
    assert_migrated_again(migration_cli)
