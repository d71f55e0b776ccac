"""Tests of `markov logs`."""

import re

import markov
from support.builders import make_call_step, make_fact_step, make_shell_step, make_workflow, make_workflow_file
from support.stored_runs import FAILING_FILE, run_write_transaction


def get_lines_without_durations(result):
    return re.sub(r", [0-9.]+s\)", ")", result.out).splitlines()


def get_step_paths(result):
    return [line.split()[1] for line in result.out.splitlines() if line.startswith("==> ")]


def test_logs_prints_steps_in_tree_order(cli_with_each_store):
    cli_with_each_store.run_workflow(FAILING_FILE, code=1)
    result = cli_with_each_store("logs", "r")
    assert get_lines_without_durations(result)[:4] == ["==> r/greet (completed)", "hello", "--- stderr ---", "careful"]
    assert sorted(get_step_paths(result)[1:3]) == ["r/ping[a]", "r/ping[b]"]
    assert get_step_paths(result)[3:] == ["r-fan-good/check", "r-fan-bad/check", "r-fan-fine/check", "r/always/tidy"]
    assert result.err.endswith(" resume r\n")
    assert get_lines_without_durations(cli_with_each_store("logs", "r", "--failed")) == [
        "==> r-fan-bad/check (failed)",
        "at bad",
        "error: exit code 3",
    ]


def test_logs_selects_step_by_declared_name_or_checkpoint_key(cli):
    cli.run_workflow(FAILING_FILE, code=1)
    check_paths = ["r-fan-good/check", "r-fan-bad/check", "r-fan-fine/check"]
    for name, expected in {
        "greet": ["r/greet"],
        "never": ["r/never"],
        "ping[b]": ["r/ping[b]"],
        "tidy": ["r/always/tidy"],
        "always/tidy": ["r/always/tidy"],
        "fan": check_paths,
        "check": check_paths,
        "fan[fine]": check_paths[2:],
    }.items():
        assert get_step_paths(cli("logs", "r", name)) == expected
    assert (
        get_step_paths(cli("logs", "r", "--failed", "fan"))
        == get_step_paths(cli("logs", "r-fan-bad"))
        == check_paths[1:2]
    )
    assert 'no record of a step "gret" (did you mean "greet"?)' in cli("logs", "r", "gret", code=1).err
    assert "no failed step" in cli("logs", "r", "greet", "--failed").err


def test_logs_prints_structured_output_and_call_errors(cli):
    repeat_step = make_call_step("again", "child", repeat={"until": "false", "max": 1})
    steps = [make_fact_step("set", stdout="x", n=1), make_shell_step("try", "exit 4", ignore_errors=True), repeat_step]
    cli.run_workflow(
        make_workflow_file(*steps, workflows=[make_workflow("child", make_shell_step("quiet", "true"))]), code=1
    )
    lines = get_lines_without_durations(cli("logs", "r"))
    assert lines[1] == '{"stdout":"x","n":1}' and lines[3] == "error: exit code 4"
    assert get_lines_without_durations(cli("logs", "r", "--failed")) == [
        "==> r/try (failed (ignored))",
        "error: exit code 4",
        "==> r/again (failed)",
        'error: "false" is still false after 1 rounds',
    ]


def test_logs_json_preserves_control_characters(cli):
    cli.run_workflow(make_workflow_file(make_shell_step("paint", r"printf '\033[31mred\033[0m\a'")))
    assert get_lines_without_durations(cli("logs", "r"))[1] == r"red\x07"
    assert cli("logs", "r", "--json").json[0]["output_json"]["stdout"] == "\x1b[31mred\x1b[0m\a"


def test_logs_joins_output_stored_in_parts(cli_with_each_store):
    cli_with_each_store.run_workflow(make_workflow_file(make_shell_step("big", "true")))
    parts = ['{"stdout":"first ', 'second"}']
    record = markov.StepRecord(run_id="r", workflow_name="main", step_name="big", status=markov.StepStatus.COMPLETED)
    run_write_transaction(cli_with_each_store, lambda store: store.replace_output_parts(record, parts))
    run_write_transaction(
        cli_with_each_store, lambda store: store.execute("UPDATE steps SET output_json = ?", markov.OUTPUT_IN_PARTS)
    )
    assert get_lines_without_durations(cli_with_each_store("logs", "r"))[1] == "first second"
