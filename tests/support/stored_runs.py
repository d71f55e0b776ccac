"""Workflow files and stored runs for testing the commands that read a store."""

import contextlib

import markov
from support.builders import (
    PAUSE_UNTIL_GO_RULE,
    make_call_step,
    make_gate_step,
    make_loop_keys,
    make_shell_step,
    make_wait_script,
    make_workflow,
    make_workflow_file,
)
from support.harness import wait_until

FAILING_FILE = make_workflow_file(
    make_shell_step("greet", "echo hello; echo careful >&2"),
    make_shell_step("never", "true", when="false"),
    make_shell_step("ping", "echo ping {{ item }}", for_each_key=".", **make_loop_keys(["a", "b"])),
    make_call_step(
        "fan", "work", for_each_key=".", concurrency=1, max_failures=9, **make_loop_keys(["good", "bad", "fine"])
    ),
    make_shell_step("after", "true"),
    workflows=[
        make_workflow("work", make_shell_step("check", "echo at {{ item }}; [ {{ item }} != bad -o -e ok ] || exit 3"))
    ],
    always=[make_shell_step("tidy", "echo swept")],
)
# Six ignored failures: a typed step, a loop item, a call, two items of loops of calls, and a step in a sub-run.
IGNORING_FILE = make_workflow_file(
    make_shell_step("single", "echo partial; exit 4", ignore_errors=True),
    make_shell_step("send", "test {{ item }} != 3", ignore_errors=True, **make_loop_keys([1, 2, 3])),
    make_call_step("optional", "check", vars={"item": 3}, ignore_errors=True),
    make_call_step("fan", "check", ignore_errors=True, **make_loop_keys([1, 3])),
    make_call_step("judged", "check", ignore_errors=True, failed_when="item == 2", **make_loop_keys([1, 2])),
    make_call_step("outer", "tolerant", **make_loop_keys("12 | seq")),
    workflows=[
        make_workflow("check", make_shell_step("compare", "test {{ item }} != 3")),
        make_workflow("tolerant", make_shell_step("inner", "test {{ item }} != 12", ignore_errors=True)),
    ],
)
GATED_FILE = make_workflow_file(
    make_gate_step("ask", "hold"), make_shell_step("after", "true"), vars={"go": False}, rules=[PAUSE_UNTIL_GO_RULE]
)
WAITING_FILE = make_workflow_file(make_shell_step("wait", "touch started; " + make_wait_script("[ -e ok ]")))


def make_recursive_workflow_file(depth):
    """Return a workflow file that recurses `depth` times, and fails in the innermost call."""
    recursive_call = make_call_step("down", "main", vars={"n": "{{ n + 1 }}"}, when=f"n < {depth}")
    return make_workflow_file(
        recursive_call, make_shell_step("bottom", "echo deep; exit 1", when=f"n == {depth}"), vars={"n": 0}
    )


def start_waiting_run(cli, run_id="r"):
    """Start a run that blocks until the file `ok` exists. Return its process once its step has started."""
    process = cli.start_command("run", cli.write_file("live/flow.yaml", WAITING_FILE), "--run-id", run_id)
    wait_until((cli.dir / "started").exists, "the step to start")
    return process


def run_write_transaction(cli, callback):
    """Run `callback(store)` in a write transaction."""
    with contextlib.closing(markov.open_store(cli.store, "create")) as store:
        return store.transact(lambda: callback(store))


def insert_runs(cli, *runs):
    """Store top-level runs. Each of `runs` is a tuple (run_id, status, started_at, completed_at)."""
    records = [
        markov.RunRecord(
            run_id=run_id,
            workflow_file="flow.yaml",
            entrypoint="main",
            status=markov.RunStatus(status),
            started_at=started_at,
            completed_at=completed_at,
        )
        for run_id, status, started_at, completed_at in runs
    ]
    run_write_transaction(cli, lambda store: store.save_records(records))
