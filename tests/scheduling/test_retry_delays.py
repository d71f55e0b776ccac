"""Stored `retry` and `repeat` delays, `retry.when` and `retry.jitter`."""

import json
import signal

import pytest

from support.builders import (
    make_call_step,
    make_child_workflow,
    make_logging_step,
    make_serial_loop_keys,
    make_shell_step,
    make_workflow_file,
)
from support.stored_waits import set_remaining_seconds, start_run, stop_process, wait_for_stored_wait

HOURLY_RETRY = {"attempts": 2, "delay": "1h", "max_delay": "1h"}


def make_logged_failure(name, **keys):
    return make_shell_step(name, f"echo {name} >> log; test -e ok", **keys)


def test_retry_delays_of_steps_calls_and_items_survive_kill_and_sigterm(cli_with_each_store):
    cli = cli_with_each_store
    keys = {"retry": HOURLY_RETRY, "needs": []}
    loop_keys = make_serial_loop_keys(["a"])
    steps = [
        make_logged_failure("typed", **keys),
        make_call_step("call", **keys),
        make_logged_failure("typed_items", **keys, **loop_keys),
        make_call_step("call_items", **keys, **loop_keys),
    ]
    row_names = ["typed", "call", "typed_items[a]", "call_items[a]"]
    first_tries = ["inner", "inner", "typed", "typed_items"]
    process = start_run(cli, make_workflow_file(*steps, workflows=[make_child_workflow(make_logged_failure("inner"))]))
    waits = [wait_for_stored_wait(cli, name) for name in row_names]
    assert {wait["description"] for wait in waits} == {"try 2 of 2"}
    stop_process(cli, process)

    process = cli.start_command("resume", "r")
    assert [wait_for_stored_wait(cli, name, attempt=2) for name in row_names] == waits
    assert stop_process(cli, process, signal.SIGTERM).code == 143
    assert sorted(cli.read_lines("log")) == first_tries

    for name in row_names:
        set_remaining_seconds(cli, name, 0.1)
    process = cli.start_command("resume", "r", "--forks", 4)
    cli.finish_command(process, code=1, seconds=60)  # one try remains, so no further delay begins
    try_count = len(cli.read_lines("log"))
    assert len(first_tries) < try_count <= 2 * len(first_tries)

    cli.write_file("ok", "")
    cli.resume_run()
    assert len(cli.read_lines("log")) == try_count + len(first_tries)
    assert {(row["status"], row["wait_json"]) for row in cli.get_steps().values()} == {("completed", None)}


def test_repeat_delay_survives_kill_and_sigterm(cli_with_each_store):
    cli = cli_with_each_store
    call = make_call_step("poll", repeat={"until": "repeat.index == 1", "max": 3, "delay": "1h"})
    process = start_run(cli, make_workflow_file(call, workflows=[make_child_workflow(make_logging_step("round"))]))
    wait = wait_for_stored_wait(cli, "poll")
    stop_process(cli, process)

    process = cli.start_command("resume", "r")
    assert wait_for_stored_wait(cli, "poll", attempt=2) == wait
    assert stop_process(cli, process, signal.SIGTERM).code == 143
    assert cli.read_lines("log") == ["round"]

    set_remaining_seconds(cli, "poll", 0.1)
    cli.resume_run()
    assert cli.read_lines("log") == ["round", "round"]


def test_retry_when_is_evaluated_on_failed_result(cli):
    def make_step(name, command, condition, **keys):
        retry = {"attempts": 3, "delay": 0, "when": condition}
        return make_shell_step(name, command, retry=retry, ignore_errors=True, **keys)

    child = make_child_workflow(make_shell_step("inner", "echo inner >> log; exit 4"))
    steps = [
        make_step("transient", "exit 75", "result.exit_code == 75"),
        make_step("permanent", "exit 2", "result.exit_code == 75"),
        make_step("changing", "test -e seen && exit 2; touch seen; exit 75", "result.exit_code == 75"),
        make_step("slow", "sleep 60", "result.exit_code == 75", timeout=0.05),
        make_step("judged", "echo busy", "'busy' in result.stdout", failed_when="true"),
        make_call_step("call", retry={"delay": 0, "when": "'inner' in result.error"}, ignore_errors=True),
    ]
    cli.run_workflow(make_workflow_file(*steps, workflows=[child]))
    try_counts = {name: row["tries"] for name, row in cli.get_steps().items() if name != "call"}
    assert try_counts == {"transient": 3, "permanent": 1, "changing": 2, "slow": 1, "judged": 3}
    assert cli.read_lines("log") == ["inner"] * 3


@pytest.mark.parametrize(("jitter", "minimum"), [(True, 0.005), (0.2, 0.008)])
def test_jitter_varies_delays_within_bounds(cli, jitter, minimum):
    retry = {"attempts": 12, "delay": 0.01, "backoff": 1, "max_delay": 0.013, "jitter": jitter}
    step = {"name": "check", "type": "assert", "that": ["false"], "retry": retry}
    cli.run_workflow(make_workflow_file(step), "--callback", "jsonl://events", code=1)
    events = map(json.loads, cli.read_lines("events"))
    delays = [event["data"]["delay"] for event in events if event.get("kind") == "retry"]
    assert len(set(delays)) == 11
    assert minimum <= min(delays) <= max(delays) <= min(0.02 - minimum, 0.013)


def test_invalid_retry_keys_are_reported_with_file_and_line(cli):
    source = cli.write_source("""\
        workflows:
        - name: main
          steps:
          - {name: a, type: shell_exec, params: {command: "true"}, retry: {jitter: 2}}
          - {name: b, type: shell_exec, params: {command: "true"}, retry: {when: "result.exit_cod == 1"}}
    """)
    errors = cli("validate", source, code=1).err.splitlines()
    assert any("flow.yaml:4:" in error and "a fraction from 0 to 1" in error for error in errors), errors
    assert any("flow.yaml:5:" in error and "exit_cod" in error for error in errors), errors
