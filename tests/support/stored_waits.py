"""Starts and stops runs that wait, and reads or moves their stored deadlines."""

import contextlib
import json
import signal
import time

import markov
from support.harness import wait_until


def start_run(cli, content, *args):
    return cli.start_command("run", cli.write_source(content), "--run-id", "r", *args)


def wait_for_stored_wait(cli, step, attempt=1, run="r"):
    """Return the wait in the record that `attempt` writes for `step`."""

    def read_wait():
        with contextlib.suppress(markov.MarkovError):  # the store may not exist yet
            row = cli.get_steps(run).get(step)
            return row and row["attempt"] == attempt and json.loads(row["wait_json"] or "null")
        return None

    return wait_until(read_wait, f"the stored wait of {step}")


def stop_process(cli, process, signal_number=signal.SIGKILL):
    process.send_signal(signal_number)
    return cli.finish_command(process, code=None, seconds=60)


def execute_statement(cli, sql, *parameters):
    with contextlib.closing(markov.open_store(cli.store, "write")) as store:
        store.transact(lambda: store.execute(sql, *parameters))


def set_remaining_seconds(cli, step, seconds, run="r"):
    """Move the stored wait of `step` into the past, so that `seconds` of it remain. Returns the new deadline."""
    row = cli.get_steps(run)[step]
    wait = json.loads(row["wait_json"])
    deadline = time.time() + seconds
    wait.update(started_at=wait["started_at"] + deadline - wait["deadline"], deadline=deadline)
    sql = "UPDATE steps SET wait_json = ? WHERE run_id = ? AND step_name = ?"
    execute_statement(cli, sql, json.dumps(wait), run, step)
    return deadline
