"""when, failed_when, retry, ignore_errors, timeout, at_most_once and max_output."""

import json
import os

import pytest

from support.builders import (
    PAUSE_UNTIL_GO_RULE,
    get_captured_value,
    make_call_step,
    make_capture_step,
    make_fact_step,
    make_gate_step,
    make_logging_step,
    make_loop_keys,
    make_shell_step,
    make_wait_script,
    make_workflow,
    make_workflow_file,
)
from support.harness import require_or_skip, wait_until

SUCCEED_ON_THIRD_TRY = "echo $MARKOV_IDEMPOTENCY_KEY >> log; [ $(wc -l < log) -ge 3 ]"


def test_false_when_condition_skips_step(cli):
    conditions = {"a": True, "b": False, "c": "n > 1", "d": "{{ n > 2 }}", "e": "{{ n }}", "f": "b.stdout"}
    cli.run_workflow(
        make_workflow_file(*(make_logging_step(name, when=when) for name, when in conditions.items()), vars={"n": 2})
    )
    assert cli.read_lines("log") == ["a", "c", "e"]
    assert [name for name, status in sorted(cli.get_statuses().items()) if status == "skipped"] == ["b", "d", "f"]


def test_failure_stops_run_and_stores_output(cli):
    result = cli.run_workflow(
        make_workflow_file(make_shell_step("a", "echo so far; seq 100 >&2; exit 3"), make_logging_step("b")), code=1
    )
    assert 'src/flow.yaml:4: step "a": exit code 3: 91\n' in result.err and "\n100\n" in result.err
    assert cli.get_statuses() == {"a": "failed"}
    assert (cli.get_output("a")["stdout"], cli.get_output("a")["exit_code"]) == ("so far\n", 3)


def test_failed_when_overrides_exit_code(cli):
    accepted_step = make_shell_step("accepted", "exit 1", register="out", failed_when="out.rc > 1 or not result.error")
    rejected_step = make_shell_step(
        "rejected", "echo ERROR", failed_when="'ERROR' in result.stdout and not result.error"
    )
    assert (
        'step "rejected": failed_when is true'
        in cli.run_workflow(make_workflow_file(accepted_step, rejected_step), code=1).err
    )
    assert cli.get_statuses() == {"accepted": "completed", "rejected": "failed"}
    assert cli.get_output("rejected")["stdout"] == "ERROR\n"


def test_retry_backs_off_and_reuses_idempotency_key(cli):
    step = make_shell_step(
        "a",
        SUCCEED_ON_THIRD_TRY.replace("3", "4"),
        retry={"attempts": 9, "delay": "10ms", "backoff": 3, "max_delay": 0.05},
    )
    cli.run_workflow(make_workflow_file(step), "--callback", f"jsonl://{cli.dir}/events")
    events = [json.loads(line) for line in cli.read_lines("events")]
    delays = [event["data"]["delay"] for event in events if event.get("kind") == "retry"]
    assert delays == pytest.approx([0.01, 0.03, 0.05])
    assert len(cli.read_lines("log")) == 4 and len(set(cli.read_lines("log"))) == 1


def test_retry_stops_after_max_attempts(cli):
    cli.run_workflow(make_workflow_file(make_shell_step("a", SUCCEED_ON_THIRD_TRY, retry=2)), code=1)
    assert len(cli.read_lines("log")) == 2


def test_failed_when_triggers_retry(cli):
    step = make_shell_step("a", "echo >> log; wc -l < log", failed_when="result.stdout | int < 3", retry={"delay": 0})
    cli.run_workflow(make_workflow_file(step))
    assert cli.get_output("a")["stdout"].strip() == "3"


def test_timeout_applies_to_each_try(cli):
    step = make_shell_step(
        "a", "[ -e tried ] || { touch tried; sleep 600; }", timeout=1, retry={"attempts": 30, "delay": 0}
    )
    assert "timed out after 1s" in cli.run_workflow(make_workflow_file(step)).err


def test_retried_call_continues_from_failed_step(cli):
    child = make_workflow(
        "child", make_shell_step("once", "echo >> once"), make_shell_step("flaky", SUCCEED_ON_THIRD_TRY)
    )
    cli.run_workflow(make_workflow_file(make_call_step("c", "child", retry={"delay": 0}), workflows=[child]))
    assert (len(cli.read_lines("once")), len(cli.read_lines("log"))) == (1, 3)


def test_ignore_errors_completes_step_with_error_fields(cli):
    child = make_workflow("child", make_fact_step("f", got=1), make_shell_step("bad", "exit 4"))
    steps = [
        make_shell_step("a", "echo x; exit 2", ignore_errors="yes"),
        make_call_step("c", "child", ignore_errors=True),
    ]
    cli.run_workflow(make_workflow_file(*steps, make_capture_step("a, c"), workflows=[child]))
    assert get_captured_value(cli) == [
        {"stdout": "x\n", "stderr": "", "exit_code": 2, "rc": 2, "failed": True, "error": "exit code 2"},
        {"got": 1, "failed": True, "error": 'step "bad": exit code 4'},
    ]
    assert set(cli.get_statuses().values()) == {"completed"}


@pytest.mark.parametrize("policy", [{"ignore_errors": True}, {"failed_when": False}, {"retry": {"delay": 600}}])
def test_no_policy_suppresses_template_error_or_pause(cli, policy):
    child = make_workflow("child", make_gate_step("g", "hold"), make_logging_step("bad", "{{ typo }}"))
    cli.run_workflow(
        make_workflow_file(
            make_call_step("c", "child", **policy), workflows=[child], rules=[PAUSE_UNTIL_GO_RULE], vars={"go": False}
        ),
        code=75,
    )
    assert "typo" in cli.resume_run("--var", "go=true", code=1).err.splitlines()[-3]
    assert cli.read_lines("log") == []


@pytest.mark.parametrize("keys", [{}, {"repeat": {"until": False, "max": 9}}])
def test_call_timeout_bypasses_ignore_errors_in_child(cli, keys):
    child = make_workflow(
        "child",
        make_shell_step("slow", "sleep 600", ignore_errors=True),
        make_logging_step("after"),
        always=[make_logging_step("cleaned")],
    )
    result = cli.run_workflow(
        make_workflow_file(make_call_step("c", "child", timeout=3, **keys), workflows=[child]), code=1
    )
    assert 'step "c": timed out after 3s' in result.err
    assert cli.read_lines("log") == ["cleaned"]


def test_loop_timeout_applies_to_each_item(cli):
    step = make_shell_step(
        "a", "sleep {{ item }}", **make_loop_keys([600, 0]), concurrency=1, timeout=5, ignore_errors=True
    )
    cli.run_workflow(make_workflow_file(step, make_capture_step("a.0.a.error, a.1.a.rc")))
    assert get_captured_value(cli) == ["timed out after 5s", 0]


def test_at_most_once_step_requires_force_to_rerun(cli):
    cli.run_workflow(make_workflow_file(make_shell_step("a", "echo >> log; [ -e fixed ]", at_most_once=True)), code=1)
    cli.write_file("fixed", "")
    assert "--force" in cli.resume_run(code=1).err and len(cli.read_lines("log")) == 1
    cli.resume_run("--force")
    assert len(cli.read_lines("log")) == 2


def test_max_output_comes_from_step_then_type_then_file(cli):
    def make_printing_step(name, size, **keys):
        return {**make_shell_step(name, f"head -c {size} /dev/zero", ignore_errors=True), **keys}

    steps = [
        make_printing_step("fits", 1024),
        make_printing_step("file", 1025),
        make_printing_step("type", 2049, type="big"),
    ]
    steps += [
        make_printing_step("step", 3073, type="big", max_output="3KB"),
        make_printing_step("none", 5000, max_output=0),
    ]
    cli.run_workflow(
        make_workflow_file(*steps, max_output="1KB", step_types={"big": {"base": "shell_exec", "max_output": "2K"}})
    )
    errors = [cli.get_output(step["name"]).get("error") for step in steps]
    assert errors == [None, "over max_output 1 KiB", "over max_output 2 KiB", "over max_output 3 KiB", None]
    assert len(cli.get_output("none")["stdout"]) == 5000


def test_max_output_terminates_program_with_infinite_output(cli):
    assert (
        "over max_output 1 MiB"
        in cli.run_workflow(make_workflow_file(make_shell_step("a", "yes >&2")), "--max-output", "1MB", code=1).err
    )


@pytest.mark.parametrize(
    ("step", "needs_force"),
    [
        (make_shell_step("migrate", "test -e ok", at_most_once=True), True),
        (make_shell_step("migrate", "test -e ok", at_most_once=True, **make_loop_keys([1, 2])), True),
        (make_call_step("migrate", "plain", at_most_once=True), True),
        (make_call_step("migrate", "plain", at_most_once=True, **make_loop_keys([1, 2])), True),
        (make_call_step("outer", "once", **make_loop_keys([1, 2])), True),
        (make_call_step("outer", "once", failed_when="result.error"), True),
        (make_shell_step("push", "echo 'try again with --force' >&2; test -e ok"), False),
    ],
)
def test_resume_hint_includes_force_only_when_required(cli, step, needs_force):
    workflows = [
        make_workflow("plain", make_shell_step("a", "test -e ok")),
        make_workflow("once", make_shell_step("a", "test -e ok", at_most_once=True)),
    ]
    failure = cli.run_workflow(make_workflow_file(step, workflows=workflows), code=1).err
    suffix = " resume r --force\n" if needs_force else " resume r\n"
    assert failure.endswith(suffix) and cli("status", "r").out.endswith(suffix)
    assert ("check what it did" in failure) == needs_force
    cli.write_file("ok", "")
    cli(*suffix.split())


def test_log_distinguishes_ignored_failure_from_success(cli):
    log = cli.run_workflow(make_workflow_file(make_shell_step("optional", "exit 3", ignore_errors=True))).err
    assert "optional failed, which is ignored: exit code 3" in log and "optional completed" not in log


@pytest.mark.parametrize(
    "keys", [{"params": {"chdir": "absent"}}, {"max_output": 100}], ids=["spawn failure", "over max_output"]
)
@pytest.mark.parametrize(
    ("condition", "code"),
    [
        ("result.exit_code > 1", 1),
        ("'x' in scan.stdout", 1),
        ("result.exit_code | default(0) > 1", 1),
        ("result.rc is defined and result.rc > 1", 1),
        ("result.rc > 1 or result.stdout.error", 1),
        ("false", 1),
        ("result.rc > 1 and not result.error", 1),
        ("not result.error and result.rc > 1", 0),
        ("scan['error'] | length == 0", 0),
    ],
)
def test_failed_when_accepts_missing_output_only_if_it_reads_error(cli, keys, condition, code):
    result = cli.run_workflow(
        make_workflow_file(make_shell_step("scan", "seq 1000", failed_when=condition, **keys)), code=code
    )
    assert cli.get_statuses() == {"scan": "failed" if code else "completed"} and "is true" not in result.err


def count_threads_during_loop(cli, name, item_count, **keys):
    """Return the runner's thread count while `item_count` shell steps with `keys` are all running."""
    command = f"echo >> {name}.started; {make_wait_script(f'[ -e {name}.released ]')}"
    step = make_shell_step("wait", command, **make_loop_keys(f"{item_count} | seq"), concurrency=item_count, **keys)
    process = cli.start_command("run", cli.write_source(make_workflow_file(step)), "--quiet")
    wait_until(lambda: len(cli.read_lines(f"{name}.started")) == item_count, "all items to start")
    thread_count = len(os.listdir(f"/proc/{process.pid}/task"))
    cli.write_file(f"{name}.released", "")
    cli.finish_command(process)
    return thread_count


def test_timeout_starts_no_thread(cli):
    require_or_skip(os.path.isdir("/proc/self/task"), "this host has no /proc")
    expected = count_threads_during_loop(cli, "untimed", 20)
    assert count_threads_during_loop(cli, "timed", 20, timeout=600) == expected
