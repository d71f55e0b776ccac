"""Helpers for tests that interrupt and resume a run. Steps append their effects to the file `log`."""

import contextlib
import json

import markov
from support.harness import wait_until


def read_log(cli):
    return cli.read_lines("log")


def start_run_until_logged(cli, content, *args, until="held", **options):
    """Start run `r` in the background, and return its process once the log contains the line `until`."""
    process = cli.start_command("run", cli.write_source(content), "--run-id", "r", *args, **options)
    wait_until(lambda: until in read_log(cli) or process.poll() is not None, until)
    assert process.poll() is None, cli.finish_command(process, None)
    return process


def kill_run(cli, process):
    process.kill()
    cli.finish_command(process, -9)


def is_step_running(cli, name="held"):
    """Return whether the shell of the blocking step `name` is still running."""
    return bool(markov.read_process_start_time(int(cli.read_file(f"{name}.pid"))))


def execute_write(cli, sql, *parameters):
    with contextlib.closing(markov.open_store(cli.store, "write")) as store:
        store.transact(lambda: store.execute(sql, *parameters))


def dump_store(cli, but=()):
    """Return the sorted rows of every table, by table name."""
    return {
        table: sorted(map(repr, cli.query_store(f"SELECT * FROM {table}")))
        for table in markov.TABLES
        if table not in but
    }


def read_events(cli, kind):
    """Return the events of type `kind` from the file that `build_callback_flags` names."""
    return [event for event in map(json.loads, cli.read_lines("events.jsonl")) if event["event_type"] == kind]


def build_callback_flags(cli):
    return ["--callback", f"jsonl://{cli.dir}/events.jsonl"]
