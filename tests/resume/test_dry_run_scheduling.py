"""What `resume --dry-run` predicts for graphs, rollbacks, waits, locks, rates and cached steps."""

import pytest

from support.builders import (
    make_call_step,
    make_child_workflow,
    make_failing_step,
    make_logging_step,
    make_serial_loop_keys,
    make_shell_step,
    make_workflow_file,
)
from support.interruption import dump_store, read_log

PROBE = make_failing_step("probe", register="reply")
FAILING_ASSERT = {"name": "check", "type": "assert", "that": ["false"]}


def predict_resume(cli, *flags):
    """Return the JSON report, and assert that the dry run has no effect."""
    state = (dump_store(cli), read_log(cli))
    plan = cli.resume_run("--dry-run", "--json", *flags).json
    assert (dump_store(cli), read_log(cli)) == state
    return plan


def list_actions(plan):
    return [(step["step"], step["action"]) for step in plan["execution"]]


def list_summaries(plan):
    return [(step["step"], step["action"], step["note"]) for step in plan["steps"]]


@pytest.mark.parametrize(
    ("forks", "expected_actions"),
    [
        (1, [("above", "run"), ("check", "fail"), ("rescue/undo", "run")]),
        (4, [("above", "undecided"), ("check", "fail"), ("below", "undecided"), ("rescue/undo", "undecided")]),
    ],
)
def test_steps_unordered_with_failure_depend_on_timing(cli, forks, expected_actions):
    source = make_workflow_file(
        PROBE,
        make_logging_step("above"),
        {**FAILING_ASSERT, "needs": ["probe"]},
        make_logging_step("below", needs=["probe"]),
        make_logging_step("last"),
        rescue=[make_logging_step("undo", undoes="above")],
        forks=forks,
    )
    cli.run_workflow(source, code=1)
    plan = predict_resume(cli)
    assert list_actions(plan) == [("probe", "run"), *expected_actions]
    assert all(step["decided_by"].startswith("timing") for step in plan["execution"] if step["decided_by"])


def test_graph_rewind_lists_only_descendants(cli):
    steps = [make_logging_step("left"), make_logging_step("right", needs=[]), make_logging_step("join")]
    cli.run_workflow(make_workflow_file(*steps))
    plan = predict_resume(cli, "--rewind", "left")
    assert list_summaries(plan) == [("left", "run", "rewound"), ("right", "reuse", ""), ("join", "run", "rewound")]
    assert list_actions(plan) == [("left", "run"), ("join", "run")]
    assert plan["rewind"] == ['rewinding to step "left": these steps run again: "left", "join"']


def test_failed_undo_handler_precedes_undone_step_and_descendants(cli_with_each_store):
    source = make_workflow_file(
        make_logging_step("kept"),
        make_logging_step("migrate"),
        make_call_step("deploy"),
        workflows=[make_child_workflow(make_logging_step("upload"), PROBE)],
        rescue=[make_failing_step("undo", undoes="migrate")],
    )
    cli_with_each_store.run_workflow(source, code=1)
    plan = predict_resume(cli_with_each_store)
    assert list_summaries(plan) == [
        ("kept", "reuse", ""),
        ("migrate", "run", "undone by rescue/undo"),
        ("deploy", "run", "depends on a step that runs again"),
    ]
    assert list_actions(plan) == [(key, "run") for key in ("rescue/undo", "migrate", "upload", "probe")]


def test_reset_of_at_most_once_descendant_is_refused(cli):
    steps = [make_logging_step("migrate"), make_logging_step("pay", at_most_once=True), PROBE]
    cli.run_workflow(make_workflow_file(*steps, rescue=[make_logging_step("undo", undoes="migrate")]), code=1)
    assert predict_resume(cli)["obstacles"] == ['step "pay" is at_most_once and has started, so it needs --force']
    assert list_actions(predict_resume(cli, "--force")) == [("migrate", "run"), ("pay", "run"), ("probe", "run")]


@pytest.mark.parametrize(
    ("step", "expected_keys"),
    [
        (make_shell_step("make", "echo 1", register="made"), ["always/undo"]),
        (
            make_shell_step("make", "echo 1", register="made", **make_serial_loop_keys(["a", "b"])),
            ["always/undo[b]", "always/undo[a]"],
        ),
        (make_call_step("make", **make_serial_loop_keys(["a", "b"])), ["always/undo[b]", "always/undo[a]"]),
    ],
    ids=["step", "loop", "loop_of_calls"],
)
def test_undo_handler_that_reads_simulated_result_is_undecided(cli, step, expected_keys):
    source = make_workflow_file(
        PROBE,
        step,
        workflows=[make_child_workflow(make_shell_step("inner", "echo 1", register="made"))],
        always=[make_logging_step("undo", undoes="make", when="made.stdout")],
    )
    cli.run_workflow(source, code=1)
    handler_actions = [entry for entry in list_actions(predict_resume(cli)) if entry[0].startswith("always/")]
    assert handler_actions == [(key, "undecided") for key in expected_keys]


def test_waits_locks_and_rates_do_not_block(cli_with_each_store):
    source = make_workflow_file(
        PROBE,
        {"name": "delay", "type": "sleep", "params": {"duration": "1h"}},
        {"name": "poll", "type": "wait_for", "params": {"file": "absent"}},
        make_logging_step("each", lock="{{ reply.stdout }}", rate="1/h", **make_serial_loop_keys(["a", "b"])),
        {"name": "ask", "type": "approval", "params": {"message": "{{ reply.stdout }}"}},
    )
    cli_with_each_store.run_workflow(source, code=1)
    expected_actions = [(key, "run") for key in ("probe", "delay", "poll", "each[a]", "each[b]")]
    assert list_actions(predict_resume(cli_with_each_store)) == [*expected_actions, ("ask", "pause")]


def test_stale_step_runs_and_unstarted_cached_step_is_undecided(cli_with_each_store):
    cli = cli_with_each_store
    cli.write_file("input.txt", "1")
    steps = [make_logging_step("test", sources=["input.txt"]), PROBE, make_logging_step("pack", sources=["input.txt"])]
    cli.run_workflow(make_workflow_file(*steps), code=1)
    assert list_actions(predict_resume(cli)) == [("probe", "run"), ("pack", "undecided")]
    assert list_actions(predict_resume(cli, "--no-cache")) == [("probe", "run"), ("pack", "run")]
    cli.write_file("input.txt", "2")
    plan = predict_resume(cli)
    assert list_summaries(plan)[0] == ("test", "run", "sources have changed")
    assert list_actions(plan) == [("test", "run"), ("probe", "run"), ("pack", "undecided")]
