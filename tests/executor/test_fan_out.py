"""Loops with `for_each`: item selection, concurrency, failure thresholds and results."""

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


@pytest.fixture(params=["typed", "call"])
def run_loop(request, cli):
    """Return a function that runs `command` for each of `items`, in a shell step or in a called workflow."""

    def run_command(command, items, *args, code=0, file_keys=None, **keys):
        child = make_workflow("child", make_shell_step("work", command))
        step = make_call_step("loop", "child") if request.param == "call" else make_shell_step("loop", command)
        source = make_workflow_file({**step, **make_loop_keys(items), **keys}, workflows=[child], **(file_keys or {}))
        return cli.run_workflow(source, *args, code=code)

    return run_command


def test_for_each_accepts_literal_expression_and_json_lists(cli):
    forms = [["a", "{{ xs.1 }}"], "xs", "{{ xs }}", "text", "{{ xs | to_json }}", "'a, b' | csv", '["a", "b"]']
    steps = [
        make_logging_step(f"s{index}", "{{ item }}", **make_loop_keys(form), concurrency=1)
        for index, form in enumerate(forms)
    ]
    cli.run_workflow(make_workflow_file(*steps, vars={"xs": ["a", "b"], "text": '["a", "b"]\n'}))
    assert cli.read_lines("log") == ["a", "b"] * len(forms)


@pytest.mark.parametrize("value", ["a,b", {"a": 1}, None])
def test_for_each_rejects_non_list_value(cli, value):
    error = cli.run_workflow(
        make_workflow_file(make_logging_step("s", **make_loop_keys("v")), vars={"v": value}), code=1
    ).err
    assert "for_each must give a list" in error and ("| split" in error) == isinstance(value, str)


def test_loop_creates_item_rows_sub_runs_and_results(cli):
    hosts = [{"id": "b"}, {"id": "a"}]
    steps = [
        make_shell_step(
            "typed", "printf {{ host.id }}", **make_loop_keys("hosts", "host"), for_each_key="id", register="out"
        ),
        {**make_fact_step("facts", twice="{{ item * 2 }}"), **make_loop_keys([1, 2]), "register": "set"},
        make_call_step("calls", "child", **make_loop_keys(["x", "y"]), for_each_key=".", vars={"v": "{{ item }}!"}),
        make_call_step("empty", "child", **make_loop_keys([])),
        make_capture_step("out | pluck:'host', out | pluck:'out.stdout', set, calls, empty, item | default(none)"),
    ]
    cli.run_workflow(
        make_workflow_file(
            *steps, workflows=[make_workflow("child", make_fact_step("f", got="{{ v }}"))], vars={"hosts": hosts}
        )
    )
    assert get_captured_value(cli) == [
        hosts,
        ["b", "a"],
        [{"item": item, "twice": item * 2, "set": {"twice": item * 2}} for item in (1, 2)],
        [{"item": text, "v": f"{text}!", "got": f"{text}!"} for text in "xy"],
        [],
        None,
    ]
    assert {"typed[a]", "typed[b]", "facts[0]", "facts[1]"} < set(cli.get_steps())
    assert set(cli.get_run_statuses()) == {"r", "r-calls-x", "r-calls-y"}


def test_reading_fact_of_item_after_loop_is_rejected(cli):
    source = make_workflow_file(
        {**make_fact_step("facts", twice="{{ item * 2 }}"), **make_loop_keys([1, 2])}, make_capture_step("twice")
    )
    assert '"twice" is set only within each item' in cli.run_workflow(source, code=1).err


def test_results_are_in_input_order(cli):
    step = make_shell_step(
        "s",
        make_wait_script("[ {{ item }} = 3 -o -e {{ item + 1 }} ]") + "; touch {{ item }}",
        **make_loop_keys([1, 2, 3]),
    )
    cli.run_workflow(make_workflow_file(step, make_capture_step("s | pluck:'item'")))
    assert get_captured_value(cli) == [[1, 2, 3]]


def test_for_each_sort_is_stable_numeric_and_preserves_input(cli):
    rows = [{"n": 10, "id": "a"}, {"n": "2", "id": "b"}, {"n": 10, "id": "c"}, {"n": 2, "id": "d"}]
    numbers = {**make_fact_step("numbers", got="{{ item.id }}"), **make_loop_keys("rows"), "for_each_sort": "n"}
    words = {**make_fact_step("words", got=1), **make_loop_keys(["b", 10, "a", 2]), "for_each_sort": "."}
    cli.run_workflow(
        make_workflow_file(
            numbers, words, make_capture_step("numbers | pluck:'got', words | pluck:'item', rows"), vars={"rows": rows}
        )
    )
    assert get_captured_value(cli) == [list("bdac"), [10, 2, "a", "b"], rows]
    assert cli.get_output("numbers[0]") == {"got": "b"}


@pytest.mark.parametrize(("last", "message"), [({"id": "1"}, "is not unique"), ({"di": 2}, "is missing from the item")])
def test_item_keys_are_validated_before_any_item_starts(cli, run_loop, last, message):
    assert message in run_loop("echo >> log", [{"id": 1}, last], for_each_key="id", code=1).err
    assert cli.read_lines("log") == []


def test_for_each_when_and_when_filter_items(cli, run_loop):
    run_loop("echo {{ item }} >> log", [1, 2, 3, 4], for_each_when="item > 1", when="item != 3", concurrency=1)
    assert cli.read_lines("log") == ["2", "4"]


def test_item_independent_when_skips_entire_loop(cli):
    cli.run_workflow(make_workflow_file(make_logging_step("s", **make_loop_keys("v"), when="v"), vars={"v": None}))
    assert cli.get_statuses() == {"s": "skipped"}


@pytest.mark.parametrize(
    ("keys", "file_keys", "flags", "expected_concurrency"),
    [
        ({}, {}, [], 5),
        ({"concurrency": 0}, {"forks": 2}, [], 2),
        ({}, {"forks": 2}, ["--forks", 3], 3),
        ({"concurrency": 4}, {"forks": 2}, [], 4),
    ],
)
def test_concurrency_comes_from_step_then_flag_then_file(cli, keys, file_keys, flags, expected_concurrency):
    command = (
        "echo + >> log; " + make_wait_script(f"[ $(grep -c + log) -ge {expected_concurrency} ]") + "; echo - >> log"
    )
    cli.run_workflow(
        make_workflow_file(make_shell_step("s", command, **make_loop_keys("8 | seq"), **keys), **file_keys), *flags
    )
    log = cli.read_lines("log")
    assert max(log[:index].count("+") - log[:index].count("-") for index in range(len(log))) == expected_concurrency


def test_slow_item_does_not_block_later_items(cli, run_loop):
    command = "{% if item == 1 %}" + make_wait_script("grep -qs 6 log") + "; {% endif %}echo {{ item }} >> log"
    run_loop(command, "6 | seq", concurrency=2)
    assert cli.read_lines("log") == list("234561")


def test_nested_loops_do_not_deadlock(cli):
    inner = make_workflow("inner", make_logging_step("s", "{{ a }}{{ b }}{{ c }}", **make_loop_keys([1, 2], "c")))
    middle = make_workflow("middle", make_call_step("m", "inner", **make_loop_keys([1, 2], "b")))
    cli.run_workflow(
        make_workflow_file(
            make_call_step("o", "middle", **make_loop_keys([1, 2], "a")), workflows=[middle, inner], forks=2
        )
    )
    assert sorted(cli.read_lines("log")) == [f"{a}{b}{c}" for a in "12" for b in "12" for c in "12"]


@pytest.mark.parametrize(("max_failures", "started_count"), [(0, 2), (1, 4), ("20%", 6), ("100%", 10)])
def test_max_failures_stops_starting_items(cli, run_loop, max_failures, started_count):
    result = run_loop(
        "echo >> log; exit {{ 1 - item % 2 }}", "10 | seq", concurrency=1, max_failures=max_failures, code=1
    )
    assert len(cli.read_lines("log")) == started_count
    suffix = f", {10 - started_count} not started" if started_count < 10 else ""
    assert f"{started_count // 2} of 10 items failed{suffix}; item 1: " in result.err


def test_running_items_finish_after_item_failure(cli):
    wait = make_wait_script("grep -qs step_failed events") + "; echo finished >> log"
    command = "{% if item == 1 %}" + make_wait_script("[ -e 2 ]") + "; false{% else %}touch 2; " + wait + "{% endif %}"
    cli.run_workflow(
        make_workflow_file(make_shell_step("s", command, **make_loop_keys([1, 2]))),
        "--callback",
        f"jsonl://{cli.dir}/events",
        code=1,
    )
    assert cli.get_statuses() == {"s": "failed", "s[0]": "failed", "s[1]": "completed"}


def test_ignore_errors_runs_every_item(cli):
    keys = {**make_loop_keys([1, 0, 2]), "ignore_errors": True, "concurrency": 1}
    steps = [make_shell_step("typed", "exit {{ item }}", **keys), make_call_step("calls", "child", **keys)]
    last = make_capture_step("typed | pluck:'typed.failed', calls | pluck:'failed', calls.2.error")
    cli.run_workflow(
        make_workflow_file(*steps, last, workflows=[make_workflow("child", make_shell_step("s", "exit {{ item }}"))])
    )
    assert get_captured_value(cli) == [[True, None, True], [True, None, True], 'step "s": exit code 2']


def make_pausing_loop_file(*items, **keys):
    child = make_workflow(
        "child",
        make_gate_step("g", "hold", when="item == 'waits'"),
        make_shell_step("s", "echo {{ item }} >> log; [ {{ item }} != fails ]"),
    )
    step = make_call_step("loop", "child", **make_loop_keys(list(items)), for_each_key=".", concurrency=1, **keys)
    return make_workflow_file(step, workflows=[child], rules=[PAUSE_UNTIL_GO_RULE], vars={"go": False})


def test_paused_item_does_not_block_other_items(cli):
    cli.run_workflow(make_pausing_loop_file("waits", "works"), code=75)
    assert cli.get_run_statuses() == {"r": "paused", "r-loop-waits": "paused", "r-loop-works": "completed"}


def test_failure_takes_precedence_over_pause(cli):
    cli.run_workflow(make_pausing_loop_file("waits", "fails"), code=1)
    assert cli.get_run_statuses() == {"r": "failed", "r-loop-waits": "paused", "r-loop-fails": "failed"}


def test_ignored_failure_is_final_and_preserves_pause(cli):
    cli.run_workflow(make_pausing_loop_file("waits", "fails", ignore_errors=True), code=75)
    cli.resume_run("--var", "go=true")
    assert cli.read_lines("log") == ["fails", "waits"]


def test_unknown_output_field_error_lists_valid_fields(cli):
    error = cli.run_workflow(
        make_workflow_file(make_shell_step("plan", "true"), make_logging_step("apply", **make_loop_keys("plan.lines"))),
        code=1,
    ).err
    assert 'plan has no "lines": shell_exec outputs stdout, stderr, exit_code, rc, stdout_lines, stderr_lines' in error


@pytest.mark.parametrize("filters", ["", " | batch:50", " | split | sort"])
def test_misspelled_key_is_not_treated_as_empty_list(cli, filters):
    def make_source(items):
        return make_workflow_file(
            make_shell_step("each", "true", **make_loop_keys(items)), vars={"table": {"rows": [1]}}
        )

    assert (
        'table has no "row" (did you mean "rows"?)' in cli.run_workflow(make_source(f"table.row{filters}"), code=1).err
    )
    cli.write_source(make_source(f"table.row | default([]){filters.replace('split | ', '')}"))
    cli.resume_run()
