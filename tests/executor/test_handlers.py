"""The `rescue` and `always` handlers."""

from support.builders import (
    PAUSE_UNTIL_GO_RULE,
    get_captured_value,
    make_call_step,
    make_capture_step,
    make_gate_step,
    make_logging_step,
    make_loop_keys,
    make_shell_step,
    make_workflow,
    make_workflow_file,
)

FAILING_STEP = make_shell_step("work", "echo out; [ -e fixed ]", params={"errexit": False})


def test_successful_run_executes_only_always_handlers(cli):
    cli.run_workflow(
        make_workflow_file(
            make_logging_step("work"), rescue=[make_logging_step("rescued")], always=[make_capture_step("markov_error")]
        )
    )
    assert cli.get_statuses() == {"work": "completed", "always/keep": "completed"}
    assert cli.get_output("always/keep") == {"kept": [None]}


def test_rescue_reads_error_and_run_still_fails(cli):
    rescue = [
        make_logging_step("rescued", "{{ markov_error.step }}|{{ markov_error.message }}|{{ work.stdout | trim }}")
    ]
    cli.run_workflow(
        make_workflow_file(
            FAILING_STEP, make_logging_step("never"), rescue=rescue, always=[make_logging_step("cleaned")]
        ),
        code=1,
    )
    assert cli.read_lines("log") == ['work|step "work": exit code 1|out', "cleaned"]
    assert cli.get_statuses() == {"work": "failed", "rescue/rescued": "completed", "always/cleaned": "completed"}


def test_all_handlers_run_and_first_error_is_reported(cli):
    source = make_workflow_file(
        FAILING_STEP,
        rescue=[make_shell_step("a", "exit 2"), make_logging_step("b")],
        always=[make_shell_step("c", "exit 3"), make_logging_step("d")],
    )
    assert 'step "work": exit code 1' in cli.run_workflow(source, code=1).err.splitlines()[-3]
    cli.write_file("fixed", "")
    assert 'step "always/c": exit code 3' in cli.resume_run(code=1).err.splitlines()[-3]
    assert cli.read_lines("log") == ["b", "d", "d"]


def test_handlers_rerun_on_resume_except_in_completed_sub_run(cli):
    workflows = [
        make_workflow("done", make_logging_step("a"), always=[make_logging_step("inner")]),
        make_workflow("cleanup", make_logging_step("called")),
    ]
    always = [
        make_call_step("call", "cleanup"),
        make_logging_step("loop", "item", **make_loop_keys([1])),
        make_call_step("calls", "cleanup", **make_loop_keys([1])),
    ]
    always.append(make_shell_step("key", "echo $MARKOV_IDEMPOTENCY_KEY >> keys"))
    cli.run_workflow(
        make_workflow_file(
            make_call_step("first", "done", register="out"), FAILING_STEP, always=always, workflows=workflows
        ),
        code=1,
    )
    cli.resume_run(code=1)
    assert cli.read_lines("log") == ["a", "inner", *["called", "item", "called"] * 2]
    assert len(set(cli.read_lines("keys"))) == 2


def test_inner_handlers_run_before_outer_handlers(cli):
    child = make_workflow("child", FAILING_STEP, rescue=[make_logging_step("inner", "{{ markov_error.step }}")])
    successful_workflow = make_workflow("successful", always=[make_capture_step("markov_error")])
    rescue = [make_logging_step("outer", "{{ markov_error.step }}"), make_call_step("cleanup", "successful")]
    cli.run_workflow(
        make_workflow_file(make_call_step("c", "child"), rescue=rescue, workflows=[child, successful_workflow]), code=1
    )
    assert cli.read_lines("log") == ["work", "c"]
    assert cli.get_output("always/keep", "r-rescue/cleanup") == {"kept": [None]}


def test_workflow_called_by_handler_reads_markov_error(cli):
    cli.run_workflow(
        make_workflow_file(
            FAILING_STEP,
            rescue=[make_call_step("c", "notify")],
            workflows=[make_workflow("notify", make_capture_step("markov_error.step"))],
        ),
        code=1,
    )
    assert get_captured_value(cli, "r-rescue/c") == ["work"]


def test_pause_runs_no_handler(cli):
    cli.run_workflow(
        make_workflow_file(
            make_gate_step("g", "hold"),
            rescue=[make_logging_step("a")],
            always=[make_logging_step("b")],
            rules=[PAUSE_UNTIL_GO_RULE],
            vars={"go": False},
        ),
        code=75,
    )
    assert cli.read_lines("log") == []


def test_pause_in_handler_is_an_error(cli):
    workflows = [make_workflow("child", make_gate_step("g", "hold"))]
    source = make_workflow_file(
        always=[make_call_step("c", "child"), make_logging_step("next")],
        workflows=workflows,
        rules=[PAUSE_UNTIL_GO_RULE],
        vars={"go": False},
    )
    assert "may not pause" in cli.run_workflow(source, code=1).err
    assert cli.read_lines("log") == ["next"]
