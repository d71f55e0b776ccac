"""The steps, refusals and undecided steps that `resume --dry-run` predicts."""

import pytest

from support.builders import (
    make_call_step,
    make_fact_step,
    make_failing_step,
    make_gate_step,
    make_gated_workflow_file,
    make_logging_step,
    make_loop_keys,
    make_serial_loop_keys,
    make_shell_step,
    make_workflow,
    make_workflow_file,
)
from support.interruption import dump_store, read_log

PROBE = make_failing_step("probe", register="reply")
PROBE_CAUSE = 'the output of "probe"'


def predict_resume(cli, *flags):
    return cli.resume_run("--dry-run", "--json", *flags).json


def list_actions(plan):
    return [(step["step"], step["action"]) for step in plan["execution"]]


def test_text_lists_nested_steps_undecided_steps_and_pause(cli_with_each_store):
    cli = cli_with_each_store
    source = make_gated_workflow_file(
        PROBE,
        make_call_step("fan", **make_serial_loop_keys(["a", "b"])),
        make_logging_step("notify", when="reply.stdout == 'x'"),
        make_logging_step("never", when="approved and reply.stdout"),
        make_gate_step(),
        make_logging_step("last"),
        workflows=[make_workflow("child", make_logging_step("work", "{{ reply.stdout }}"))],
    )
    cli.run_workflow(source, code=1)
    cli.write_file("ok", "")
    stored_rows = dump_store(cli)
    assert cli.resume_run("--dry-run").out.splitlines()[7:] == [
        "in order, assuming that every step with an effect succeeds:",
        "  run       probe",
        "  run       r-fan-a/work",
        "  run       r-fan-b/work",
        '  undecided notify        decided by the output of "probe"',
        "  pause     gate",
        "the run would end paused, unless an undecided step changes that",
        "nothing was written",
    ]
    assert dump_store(cli) == stored_rows
    assert read_log(cli) == []


@pytest.mark.parametrize(
    "step",
    [
        make_logging_step("reader", **make_loop_keys("reply.stdout_lines")),
        make_fact_step("reader", text="{{ reply.stdout }}"),
        make_gate_step("reader", facts={"approved": "{{ reply.stdout }}"}),
        make_call_step("reader", "{{ reply.stdout }}"),
        make_call_step("reader", repeat={"until": "reply.stdout", "max": 2}),
        make_call_step("outer", "conditional", vars={"text": "{{ reply.stdout }}"}),
    ],
    ids=["for_each", "fact", "gate", "call_target", "until", "call_variable"],
)
def test_control_flow_that_reads_new_output_is_undecided(cli, step):
    workflows = [
        make_workflow("child", make_logging_step("work")),
        make_workflow("conditional", make_logging_step("reader", when="text"), vars={"text": ""}),
    ]
    cli.run_workflow(make_gated_workflow_file(PROBE, step, workflows=workflows), code=1)
    last_step = predict_resume(cli)["execution"][-1]
    assert (last_step["step"], last_step["action"], last_step["decided_by"]) == ("reader", "undecided", PROBE_CAUSE)


def test_undecided_fact_propagates_its_cause(cli):
    steps = [PROBE, make_fact_step("copy", text="{{ reply.stdout }}"), make_logging_step("reader", when="text")]
    cli.run_workflow(make_workflow_file(*steps), code=1)
    assert [step["decided_by"] for step in predict_resume(cli)["execution"]] == [None, PROBE_CAUSE, PROBE_CAUSE]


def test_artifacts_and_secret_outputs_are_undecided(cli):
    source = make_workflow_file(
        make_failing_step("probe", register="reply", secret=["stdout"]),
        {"name": "load", "type": "load_artifact", "artifacts": {"data": {"path": "absent.json"}}},
        make_logging_step("artifact_reader", when="load.artifacts.data.ready"),
        make_logging_step("secret_reader", when="reply.stdout"),
    )
    cli.run_workflow(source, code=1)
    assert list_actions(predict_resume(cli)) == [
        ("probe", "run"),
        ("load", "run"),
        ("artifact_reader", "undecided"),
        ("secret_reader", "undecided"),
    ]


def test_large_stored_output_decides_condition(cli_with_each_store):
    source = make_workflow_file(
        make_shell_step("large", "seq 30000", register="numbers"),
        PROBE,
        make_logging_step("selected", when="numbers.stdout_lines | length == 30000"),
        make_logging_step("skipped", when="numbers.stdout_lines | length == 0"),
    )
    cli_with_each_store.run_workflow(source, code=1)
    assert list_actions(predict_resume(cli_with_each_store)) == [("probe", "run"), ("selected", "run")]


def test_certain_failure_lists_handlers_and_skips_retry_delay(cli):
    check = {"name": "check", "type": "assert", "that": ["false"], "retry": {"attempts": 2, "delay": "1m"}}
    source = make_workflow_file(PROBE, check, make_logging_step("last"), rescue=[make_logging_step("undo")])
    cli.run_workflow(source, code=1)
    plan = predict_resume(cli)
    assert list_actions(plan) == [("probe", "run"), ("check", "fail"), ("rescue/undo", "run")]
    assert plan["outcome"]["status"] == "failed"
    assert read_log(cli) == ["undo"]


def test_reordered_keyless_loop_is_refused_with_resume_message(cli):
    def make_source(items):
        return make_workflow_file(make_failing_step("each", needs="{{ item }}", **make_loop_keys(items)))

    cli.write_file("a", "")
    cli.run_workflow(make_source(["a", "b"]), code=1)
    cli.write_source(make_source(["b", "a"]))
    [obstacle] = predict_resume(cli)["obstacles"]
    assert "index 0 was completed for another item" in obstacle
    assert obstacle in cli.resume_run(code=1).err


def test_refusal_in_concurrent_loop_lists_every_step_that_force_repeats(cli):
    step = make_failing_step("pay", at_most_once=True, max_failures="100%", **make_loop_keys(["a", "b"]))
    cli.run_workflow(make_workflow_file(step), code=1)
    assert list_actions(predict_resume(cli)) == [("pay[0]", "refuse"), ("pay", "undecided")]
    assert "at_most_once steps start again: pay[0], pay[1]" in cli.resume_run("--dry-run").out
    assert list_actions(predict_resume(cli, "--force")) == [("pay[0]", "run"), ("pay[1]", "run")]


def test_handler_that_reads_unset_result_is_omitted_or_undecided(cli):
    source = make_workflow_file(
        PROBE,
        make_logging_step("skipped", when="false", register="unset"),
        make_logging_step("optional", when="reply.stdout", register="possible"),
        always=[make_logging_step(name, f"{{{{ {name}.stdout }}}}") for name in ("unset", "possible", "reply")],
    )
    cli.run_workflow(source, code=1)
    assert list_actions(predict_resume(cli))[2:] == [("always/possible", "undecided"), ("always/reply", "run")]
