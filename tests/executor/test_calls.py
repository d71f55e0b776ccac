"""Calls, recursion and repeat."""

import json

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
    make_workflow,
    make_workflow_file,
)

COUNT_WORKFLOW = make_workflow(
    "count",
    make_call_step("next", "count", when="n < depth", vars={"n": "{{ n + 1 }}"}),
    make_logging_step("end", "{{ n }}", when="n == depth"),
)
ROUND_WORKFLOW = make_workflow(
    "round", make_logging_step("log", "{{ i }}"), make_fact_step("add", total="{{ before + i }}")
)
ROUND_VARIABLES = {"i": "{{ repeat.index }}", "before": "{{ repeat.previous.total | default:0 }}"}


def test_call_creates_sub_run(cli):
    cli.run_workflow(
        make_workflow_file(
            make_call_step("a", "outer"),
            workflows=[
                make_workflow("outer", make_call_step("b", "inner")),
                make_workflow("inner", make_logging_step("c")),
            ],
        )
    )
    assert cli.get_run_statuses() == dict.fromkeys(["r", "r-a", "r-a-b"], "completed")
    assert cli.get_statuses("r-a-b") == {"c": "completed"}


def test_sub_runs_with_colliding_ids_get_distinct_ids(cli):
    steps = [make_call_step("a", "outer"), make_call_step("a-b", "inner")]
    cli.run_workflow(
        make_workflow_file(
            *steps,
            workflows=[
                make_workflow("outer", make_call_step("b", "inner")),
                make_workflow("inner", make_logging_step("c")),
            ],
        )
    )
    assert (cli.read_lines("log"), len(cli.get_run_statuses())) == (["c", "c"], 4)


def test_called_workflow_name_accepts_template(cli):
    steps = [
        make_call_step("any", "do_{{ 'a' }}"),
        make_call_step("listed", "do_{{ 'b' }}", workflow_names=["do_a", "do_b"]),
        make_call_step("other", "do_{{ which }}", workflow_names=["do_a"]),
    ]
    source = make_workflow_file(
        *steps,
        workflows=[make_workflow("do_a", make_logging_step("a")), make_workflow("do_b", make_logging_step("b"))],
        vars={"which": "b"},
    )
    assert 'workflow "do_b" is not in workflow_names' in cli.run_workflow(source, code=1).err
    assert 'workflow "do_c" not found' in cli.resume_run("--var", "which=c", code=1).err
    assert cli.read_lines("log") == ["a", "b"]


def test_recursion_completes_at_depth_1000(cli):
    cli.run_workflow(
        make_workflow_file(
            make_call_step("first", "count", vars={"n": 1}), workflows=[COUNT_WORKFLOW], vars={"depth": 1000}
        ),
        "--quiet",
    )
    assert cli.read_lines("log") == ["1000"]
    assert list(cli.get_run_statuses().values()) == ["completed"] * 1001


ARTIFACT_KEYS = {"artifacts": {"note": {"path": "note"}}}
RECURSIVE_CALL_KEYS = {
    "call": {},
    "loop": make_loop_keys([{"k": 1}]),
    "repeat": {"repeat": {"until": True, "max": 1}},
    "artifacts": ARTIFACT_KEYS,
    "loop with artifacts": {**make_loop_keys([1]), **ARTIFACT_KEYS},
    "loop with ignored failures": {**make_loop_keys([1]), "failed_when": "true", "ignore_errors": True},
}


@pytest.mark.parametrize("keys", RECURSIVE_CALL_KEYS.values(), ids=RECURSIVE_CALL_KEYS)
def test_recursion_stores_each_result_once_and_replays_all_results(cli, keys):
    recursive_call = make_call_step(
        "next", "recurse", when="n < depth", vars={"n": "{{ n + 1 }}"}, register="below", **keys
    )
    recursive_workflow = make_workflow(
        "recurse", make_fact_step("mark", found="marker {{ n }}", padding="x" * 100, failed=0), recursive_call
    )
    cli.write_file("note", "text")
    print_step = make_shell_step("show", "cat >> log; echo >> log; test -e ok", params={"stdin": "{{ below }}"})
    cli.run_workflow(
        make_workflow_file(recursive_call, print_step, workflows=[recursive_workflow], vars={"n": 0, "depth": 60}),
        "--quiet",
        code=1,
    )
    stored = str(cli.query_store("SELECT output_json FROM steps") + cli.query_store("SELECT result_json FROM runs"))
    assert 60 <= stored.count('"marker ') < 60 * 8
    cli.write_file("ok", "")
    cli.resume_run("--quiet")
    first, replayed = cli.read_lines("log")
    assert first == replayed and first.count("marker") == 60


@pytest.mark.parametrize("keys", [{}, make_loop_keys(["a"])], ids=["call", "loop"])
def test_completed_result_is_unchanged_by_overrides_and_edits(cli_with_each_store, keys):
    def make_source(mode):
        child = make_workflow("child", make_call_step("sub", "leaf", register="inner"), vars={"mode": mode})
        print_step = make_shell_step("show", "cat >> log; echo >> log; test -e ok", params={"stdin": "{{ deploy }}"})
        leaf = make_workflow("leaf", make_fact_step("f", big="x" * 2000))
        return make_workflow_file(
            make_call_step("deploy", "child", **{"pass": "cfg"}, **keys),
            print_step,
            workflows=[child, leaf],
            vars=variables,
        )

    variables = {"cfg": {"region": "eu"}}
    cli_with_each_store.run_workflow(make_source("fast"), code=1)
    cli_with_each_store.write_source(make_source("edited"))
    cli_with_each_store.resume_run("--var", 'cfg={"region": "us"}', "--var", "big=small", code=1)
    first, replayed = cli_with_each_store.read_lines("log")
    assert (
        first == replayed
        and "x" * 2000 in first
        and "x" * 2000 not in cli_with_each_store.get_steps()["deploy"]["output_json"]
    )


def test_registered_call_result_appears_once_in_caller_result(cli):
    recursive_call = make_call_step("next", "recurse", when="n < 40", vars={"n": "{{ n + 1 }}"}, register="below")
    source = make_workflow_file(
        recursive_call,
        make_shell_step("stop", "[ -e go ]"),
        make_capture_step("page.next, below.below.n, below | keys"),
        workflows=[make_workflow("recurse", recursive_call)],
        vars={"n": 0, "page": {"next": 2}},
    )
    cli.run_workflow(source, "--callback", "jsonl://events.jsonl", code=1)
    cli.write_file("go", "")
    cli.resume_run()
    assert get_captured_value(cli)[:2] == [2, 2] and sorted(get_captured_value(cli)[2]) == ["below", "n"]
    assert len(cli.read_file("events.jsonl")) < 100_000


@pytest.mark.parametrize("keys", [{}, {"register": "below"}, {"repeat": {"until": "true", "max": 1}}], ids=str)
def test_recursion_event_size_is_linear_in_depth(cli, keys):
    recursive_call = make_call_step("next", "recurse", when="page.next < depth", vars={"n": "{{ page.next }}"}, **keys)
    recursive_workflow = make_workflow(
        "recurse", make_fact_step("read", page={"next": "{{ n + 1 }}"}, padding="x" * 1000), recursive_call
    )
    source = make_workflow_file(
        make_call_step("top", "recurse"),
        workflows=[recursive_workflow],
        vars={"n": 0, "depth": 900, "api_token": "zq7xj2-zq7xj2"},
    )
    cli.run_workflow(source, "--quiet", "--callback", "jsonl://events.jsonl")
    assert 900 < cli.read_file("events.jsonl").count("x" * 1000) < 900 * 5


def test_event_includes_complete_results_of_nested_calls(cli):
    workflows = [
        make_workflow("a", make_call_step("b", "b", register="b")),
        make_workflow("b", make_call_step("c", "c", register="c")),
    ]
    source = make_workflow_file(
        make_call_step("top", "a"), workflows=[*workflows, make_workflow("c", make_fact_step("f", big="x" * 2000))]
    )
    cli.run_workflow(source, "--callback", "jsonl://events.jsonl")
    assert json.loads(cli.read_lines("events.jsonl")[-2])["output"] == {"b": {"c": {"big": "x" * 2000}}}


def test_skipped_child_step_shadows_caller_step_in_until(cli):
    poll = make_call_step(
        "poll", "child", vars={"n": "{{ repeat.index }}"}, repeat={"until": "check.rc == 0", "max": 5}
    )
    child = make_workflow("child", make_shell_step("check", "true", when="n >= 2"))
    cli.run_workflow(
        make_workflow_file(make_shell_step("check", "true"), poll, make_capture_step("poll.count"), workflows=[child])
    )
    assert get_captured_value(cli) == [3]


def test_until_reads_registered_child_call_by_step_name(cli):
    child = make_workflow("child", make_call_step("probe", "leaf", register="other"))
    poll = make_call_step(
        "poll", "child", vars={"n": "{{ repeat.index }}"}, repeat={"until": "probe.seen == 2", "max": 5}
    )
    cli.run_workflow(
        make_workflow_file(
            poll,
            make_capture_step("poll.count"),
            workflows=[child, make_workflow("leaf", make_fact_step("f", seen="{{ n }}"))],
        )
    )
    assert get_captured_value(cli) == [3]


def test_variable_shadows_child_step_in_until(cli):
    poll = make_call_step("poll", "child", vars={"n": "{{ repeat.index }}"}, repeat={"until": "n == target", "max": 5})
    cli.run_workflow(
        make_workflow_file(
            poll,
            make_capture_step("poll.count"),
            workflows=[make_workflow("child", make_shell_step("target", "true"))],
            vars={"target": 2},
        )
    )
    assert get_captured_value(cli) == [3]


def test_infinite_recursion_error_shows_call_chain(cli):
    source = make_workflow_file(
        make_call_step("a", "ping"),
        workflows=[
            make_workflow("ping", make_call_step("b", "pong")),
            make_workflow("pong", make_call_step("c", "ping")),
        ],
    )
    error = cli.run_workflow(source, "--quiet", code=1).err
    assert "deeper than max_call_depth 1000: main -> ... -> " in error and "ping -> pong -> ping" in error
    assert len(error) < 500


def test_max_call_depth_limits_recursion(cli):
    source = make_workflow_file(
        make_call_step("first", "count", vars={"n": 1}), workflows=[COUNT_WORKFLOW], vars={"depth": 3}, max_call_depth=2
    )
    assert "max_call_depth 2: main -> count -> count -> count\n" in cli.run_workflow(source, code=1).err


def test_repeat_stops_when_until_is_true(cli):
    repeat = {"until": "total >= 3 and result.i == repeat.index", "max": "{{ limit }}", "delay": "1ms"}
    step = make_call_step("loop", "round", repeat=repeat, vars=ROUND_VARIABLES, register="out")
    cli.run_workflow(make_workflow_file(step, make_capture_step("out"), workflows=[ROUND_WORKFLOW], vars={"limit": 5}))
    assert get_captured_value(cli) == [{"count": 3, "last": {"i": 2, "before": 1, "total": 3}, "stopped_by": "until"}]
    parents = cli.query_store("SELECT parent_run_id FROM runs WHERE run_id != 'r'")
    assert parents == [{"parent_run_id": "r"}] * 3


def test_on_max_selects_stop_or_failure(cli):
    stopping_step = make_call_step(
        "stops", "round", repeat={"until": False, "max": 2, "on_max": "stop"}, vars=ROUND_VARIABLES
    )
    failing_step = make_call_step("fails", "round", repeat={"until": "total > 9", "max": 3}, vars=ROUND_VARIABLES)
    result = cli.run_workflow(
        make_workflow_file(
            stopping_step, make_capture_step("stops.count, stops.stopped_by"), failing_step, workflows=[ROUND_WORKFLOW]
        ),
        code=1,
    )
    assert get_captured_value(cli) == [2, "max"]
    assert '"total > 9" is still false after 3 rounds' in result.err
    assert cli.read_lines("log") == list("01012")


def test_failed_iteration_ends_repeat(cli):
    child = make_workflow("child", make_shell_step("s", "exit {{ i }}"))
    step = make_call_step(
        "loop", "child", repeat={"until": False, "max": 5}, vars={"i": "{{ repeat.index }}"}, ignore_errors=True
    )
    cli.run_workflow(
        make_workflow_file(step, make_capture_step("loop.count, loop.stopped_by, loop.failed"), workflows=[child])
    )
    assert get_captured_value(cli) == [2, "error", True]


def test_repeat_resumes_at_unfinished_iteration(cli):
    child = make_workflow("round", make_gate_step("g", "hold", when="i == 2"), *ROUND_WORKFLOW["steps"])
    step = make_call_step("loop", "round", repeat={"until": "i == 3", "max": 9}, vars=ROUND_VARIABLES)
    cli.run_workflow(
        make_workflow_file(
            step,
            make_capture_step("loop.last.total"),
            workflows=[child],
            rules=[PAUSE_UNTIL_GO_RULE],
            vars={"go": False},
        ),
        code=75,
    )
    cli.resume_run("--var", "go=true")
    assert (cli.read_lines("log"), get_captured_value(cli)) == (list("0123"), [6])


def test_repeat_timeout_during_delay_preserves_output(cli):
    repeat = {"until": False, "max": 2, "delay": 600}
    step = make_call_step("loop", "child", repeat=repeat, timeout=1, ignore_errors=True)
    cli.run_workflow(
        make_workflow_file(step, make_capture_step("loop.count, loop.stopped_by"), workflows=[make_workflow("child")])
    )
    assert get_captured_value(cli) == [1, "error"]


def test_caller_reads_child_step_by_name(cli):
    poll = make_workflow(
        "poll",
        make_shell_step("pending", "echo x >> polls; [ $(wc -l < polls) -ge 3 ] || echo busy"),
        {"name": "load", "type": "load_artifact", "artifacts": {"polls": {"path": "polls"}}},
    )
    source = make_workflow_file(
        make_call_step("wait", "poll", repeat={"until": "not pending.stdout", "max": 9}),
        make_call_step("once", "poll"),
        make_call_step("all", "poll", **make_loop_keys([1])),
        make_shell_step("stop", "[ -e go ]"),
        make_capture_step(
            "wait.count, once['pending'].rc, once.load.artifacts.polls | length, all | pluck:'load.artifacts.polls'"
        ),
    )
    source["workflows"].append(poll)
    cli.run_workflow(source, code=1)
    cli.write_file("go", "")
    cli.resume_run()
    assert get_captured_value(cli) == [3, 0, 8, ["x\n" * 5]]


def test_recursion_through_loop_retry_and_timeout_completes_at_depth_1000(cli):
    """These keys add Python frames to each level, which must not exhaust the recursion limit or the C stack."""
    keys = {**make_loop_keys([1]), "retry": 2, "timeout": 600}
    call = make_call_step("next", "count", when="n < 1000", vars={"n": "{{ n + 1 }}"}, **keys)
    workflow = make_workflow("count", call, make_logging_step("end", "{{ n }}", when="n == 1000"))
    cli.run_workflow(make_workflow_file(call, workflows=[workflow], vars={"n": 0}), "--quiet")
    assert cli.read_lines("log") == ["1000"]
