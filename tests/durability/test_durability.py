"""Commit timing, store outages, and cases in which a step must not be repeated or lost."""

import contextlib
import os
import select
import sqlite3
import subprocess
import sys

import pytest

import markov
from support.builders import (
    get_captured_value,
    make_blocking_step,
    make_call_step,
    make_capture_step,
    make_child_workflow,
    make_fact_step,
    make_failing_step,
    make_gate_step,
    make_gated_workflow_file,
    make_logging_step,
    make_shell_step,
    make_wait_script,
    make_workflow_file,
)
from support.harness import wait_until
from support.interruption import (
    build_callback_flags,
    is_step_running,
    kill_run,
    read_events,
    read_log,
    start_run_until_logged,
)

# Markov with a store outage timeout of 1 second instead of 5 minutes.
SHORT_STORE_TIMEOUT_PROGRAM = (
    "import sys, markov; markov.STORE_OUTAGE_TIMEOUT_SECONDS = 1.0; sys.exit(markov.main(sys.argv[1:]))"
)
RETRY_POLICY = {"attempts": 3, "delay": 0}


@contextlib.contextmanager
def hold_write_lock(cli):
    with contextlib.closing(sqlite3.connect(cli.store, timeout=60, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def make_concurrent_loop(*names):
    """A loop that runs all of `names` concurrently. Each item blocks until a file of its name exists."""
    wait_script = make_wait_script("test -e {{ item }}")
    command = f"echo {{{{ item }}}} >> log; {wait_script}; echo {{{{ item }}}}-end >> log"
    return make_shell_step("work", command, for_each=list(names), for_each_key=".", **{"as": "item"})


def test_completion_is_committed_without_following_step(cli_with_each_store):
    process = start_run_until_logged(cli_with_each_store, make_workflow_file(make_concurrent_loop("a", "b")), until="b")
    cli_with_each_store.write_file("a", "")
    wait_until(lambda: cli_with_each_store.get_statuses().get("work[a]") == "completed", "the commit")
    kill_run(cli_with_each_store, process)
    cli_with_each_store.write_file("b", "")
    cli_with_each_store.resume_run()
    assert read_log(cli_with_each_store).count("a") == 1


def test_flush_interval_is_at_most_100_ms():
    assert markov.FLUSH_SECONDS <= 0.1


def test_completion_is_committed_while_stderr_is_blocked(cli):
    reader, writer = os.pipe()
    flood = make_shell_step("flood", "seq 50000", params={"live_output": True}, when="item == 'loud'")
    last = make_blocking_step(when="item == 'quiet'")
    first = make_shell_step("first", make_wait_script("test -e held.pid"), when="item == 'loud'")
    loop = make_call_step("fan", for_each=["loud", "quiet"], for_each_key=".", **{"as": "item"})
    process = start_run_until_logged(
        cli, make_workflow_file(loop, workflows=[make_child_workflow(first, flood, last)]), stderr=writer
    )
    try:
        wait_until(lambda: not select.select([], [writer], [], 0)[1], "a full pipe")
        cli.write_file("go", "")
        wait_until(lambda: cli.get_statuses("r-fan-quiet")["held"] == "completed", "the commit")
        kill_run(cli, process)
    finally:
        os.close(reader)
        os.close(writer)


def test_completion_event_is_emitted_after_commit(cli):
    with open(cli.dir / "progress", "w") as progress:
        process = start_run_until_logged(
            cli, make_workflow_file(make_blocking_step()), *build_callback_flags(cli), stderr=progress
        )
    with hold_write_lock(cli):
        cli.write_file("go", "")
        wait_until(lambda: "held-end" in read_log(cli) and not is_step_running(cli), "the step's end")
        wait_until(lambda: "still trying" in cli.read_file("progress"), "the warning")
        assert read_events(cli, "step_completed") == []
        assert "completed" not in cli.read_file("progress")
    wait_until(lambda: read_events(cli, "step_completed"), "the event")
    assert cli.get_statuses() == {"held": "completed"}
    cli.finish_command(process)


def test_store_outage_lets_running_steps_finish_and_starts_none(cli):
    with open(cli.dir / "progress", "w") as progress:
        process = start_run_until_logged(
            cli, make_workflow_file(make_blocking_step(), make_logging_step("next")), stderr=progress
        )
    with hold_write_lock(cli):
        wait_until(lambda: "still trying" in cli.read_file("progress"), "the warning")
        cli.write_file("go", "")
        wait_until(lambda: not is_step_running(cli), "the step's end")
        assert read_log(cli) == ["held", "held-end"]
    cli.finish_command(process)
    assert read_log(cli) == ["held", "held-end", "next"]


def test_run_fails_after_store_outage_timeout(cli):
    path = cli.write_source(
        make_workflow_file(
            make_logging_step("first"),
            make_blocking_step(),
            make_logging_step("next"),
            always=[make_logging_step("tidy")],
        )
    )
    command = [sys.executable, "-c", SHORT_STORE_TIMEOUT_PROGRAM, "run", path, "--run-id", "r"]
    process = subprocess.Popen(command, cwd=cli.dir, env=cli.env, stderr=subprocess.PIPE, text=True)
    cli.processes.append(process)
    wait_until(lambda: "held" in read_log(cli), "the step")
    with hold_write_lock(cli):
        assert "run r failed: state store" in cli.finish_command(process, 1).err
    assert not is_step_running(cli)
    assert read_log(cli) == ["first", "held"]
    assert cli.get_statuses() == {"first": "completed", "held": "running"}
    cli.write_file("go", "")
    cli.resume_run()
    assert read_log(cli) == ["first", "held", "held", "held-end", "next", "tidy"]


@pytest.mark.parametrize("policy", [{"ignore_errors": True}, {"failed_when": "false"}])
def test_step_killed_with_markov_is_not_marked_completed(cli, policy):
    """A service manager signals every process of a service at once."""
    step = make_shell_step("work", "test -e ok || kill -TERM $PPID $$; echo work >> log", **policy)
    cli.run_workflow(make_workflow_file(step, make_logging_step("next")), code=143)
    assert cli.get_statuses() == {"work": "failed"}
    cli.write_file("ok", "")
    cli.resume_run()
    assert read_log(cli) == ["work", "next"]


def test_killed_step_is_subject_to_ignore_errors(cli):
    cli.run_workflow(make_workflow_file(make_shell_step("work", "kill -TERM $$", ignore_errors=True)))
    assert cli.get_output("work")["exit_code"] == 143


def test_call_retry_stops_at_failed_at_most_once_step(cli):
    migrate = make_shell_step("migrate", "echo migrate >> log; exit 3", at_most_once=True)
    result = cli.run_workflow(
        make_workflow_file(
            make_call_step("c", retry=RETRY_POLICY),
            always=[make_logging_step("tidy")],
            workflows=[make_child_workflow(migrate)],
        ),
        code=1,
    )
    assert 'step "migrate": exit code 3' in result.err
    assert read_log(cli) == ["migrate", "tidy"]


def test_retry_after_failed_when_does_not_repeat_at_most_once_step(cli_with_each_store):
    step = make_call_step("c", retry=RETRY_POLICY, failed_when="true")
    result = cli_with_each_store.run_workflow(
        make_workflow_file(step, workflows=[make_child_workflow(make_logging_step("migrate", at_most_once=True))]),
        code=1,
    )
    assert 'step "c" is not retried' in result.err
    cli_with_each_store.resume_run(code=1)
    assert read_log(cli_with_each_store) == ["migrate"]


def test_retry_continues_after_completed_at_most_once_step(cli):
    flaky = make_shell_step("flaky", "test -e ok || { touch ok; exit 1; }")
    cli.run_workflow(
        make_workflow_file(
            make_call_step("c", retry=RETRY_POLICY),
            workflows=[make_child_workflow(make_logging_step("migrate", at_most_once=True), flaky)],
        )
    )
    assert read_log(cli) == ["migrate"]


def test_approval_does_not_apply_to_different_item_at_same_index(cli_with_each_store):
    cli_with_each_store.run_workflow(
        make_gated_workflow_file(
            make_gate_step(for_each="targets", **{"as": "target"}),
            make_logging_step("deploy"),
            vars={"targets": ["test"]},
        ),
        code=75,
    )
    cli_with_each_store("approve", "r")
    cli_with_each_store.resume_run("--var", 'targets=["live"]', code=75)
    assert read_log(cli_with_each_store) == []
    cli_with_each_store("approve", "r")
    cli_with_each_store.resume_run()
    assert read_log(cli_with_each_store) == ["deploy"]


def test_override_does_not_rerender_vars_of_completed_call(cli):
    outer = make_call_step("outer", vars={"share": "{{ 12 // parts }}"}, register="made")
    workflows = [
        make_child_workflow(make_call_step("inner", "leaf", register="leaf")),
        make_child_workflow(make_fact_step("f", done=True), name="leaf"),
    ]
    cli.run_workflow(
        make_workflow_file(
            outer, make_failing_step(), make_capture_step("made.share"), vars={"parts": 3}, workflows=workflows
        ),
        code=1,
    )
    cli.write_file("ok", "")
    cli.resume_run("--var", "parts=0")
    assert get_captured_value(cli) == [4]


def test_rewind_deletes_checkpoints_of_removed_later_steps(cli_with_each_store):
    early = make_logging_step("early")
    first = make_logging_step("first")
    later = make_call_step("later")
    workflows = [make_child_workflow(make_logging_step("inner"))]
    cli_with_each_store.run_workflow(
        make_workflow_file(early, first, later, make_failing_step(), workflows=workflows), code=1
    )
    cli_with_each_store.write_source(make_workflow_file(first, make_failing_step()))
    cli_with_each_store.resume_run("--rewind", "first", code=1)
    cli_with_each_store.write_source(make_workflow_file(early, first, later, make_failing_step(), workflows=workflows))
    cli_with_each_store.resume_run(code=1)
    assert read_log(cli_with_each_store) == ["early", "first", "inner", "first", "inner"]


def test_gate_under_ignored_failure_is_no_longer_paused(cli_with_each_store):
    item = make_child_workflow(make_gate_step(when="item == 'a'"), make_shell_step("fails", "false"), name="item")
    loop = make_call_step("loop", "item", for_each=["a", "b"], for_each_key=".", **{"as": "item"})
    steps = [make_call_step("ignored", ignore_errors=True), make_call_step("late", "late")]
    result = cli_with_each_store.run_workflow(
        make_gated_workflow_file(
            *steps, workflows=[make_child_workflow(loop), item, make_child_workflow(make_gate_step(), name="late")]
        ),
        "--json",
        code=75,
    )
    assert result.json["paused_at"] == [{"run_id": "r-late", "step_name": "gate"}]
    cli_with_each_store.resume_run("--var", "approved=true")
    cli_with_each_store.resume_run("--rewind", "late", code=75)


def test_retry_preserves_completed_iterations_after_repeat_timeout(cli):
    step = make_call_step(
        "c", repeat={"until": "false", "max": 2, "delay": "1h"}, timeout=0.5, retry={**RETRY_POLICY, "attempts": 2}
    )
    result = cli.run_workflow(
        make_workflow_file(step, workflows=[make_child_workflow(make_fact_step("f", done=True))]), code=1
    )
    assert "timed out" in result.err
    assert result.err.count("r-c-0/f completed") <= 1


@pytest.mark.parametrize(
    "policy",
    [{"repeat": {"until": "false", "max": 2, "delay": "1h"}}, {"retry": {"delay": "1h", "max_delay": "1h"}}],
    ids=["repeat", "retry"],
)
def test_drain_interrupts_delay(cli, policy):
    exit_code = 1 if "retry" in policy else 0
    step = make_shell_step("try", f"echo try >> log; exit {exit_code}")
    process = start_run_until_logged(
        cli, make_workflow_file(make_call_step("c", **policy), workflows=[make_child_workflow(step)]), until="try"
    )
    cli("cancel", "r", "--drain")
    assert "cancelled by" in cli.finish_command(process, 1).err
    assert read_log(cli) == ["try"]
