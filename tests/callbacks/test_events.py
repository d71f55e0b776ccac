"""The names and fields of events, which receivers depend on. job_created is tested with the cluster."""

import json
import re
import signal
from datetime import UTC, datetime
from unittest.mock import ANY

from support.builders import make_fact_step, make_shell_step, make_workflow_file
from support.harness import ROOT, wait_until

LOG_FLAGS = ("--callback", "jsonl://events")
COMMON_FIELDS = {"timestamp", "run_id", "event_type", "workflow_name"}
STEP_FIELDS = "step_name step_type"
SUB_RUN_FIELDS = "parent_run_id parent_step for_each_key"
FIELDS_BY_EVENT_TYPE = {
    "run_started": "workflow_file source_digest vars forks namespace",
    "run_resumed": "completed_steps remaining_steps source_integrity_mode expected_source_digest "
    "observed_source_digest source_drifted changed_steps rewound",
    "run_paused": "step_name fired_rules facts duration_seconds",
    "run_completed": "duration_seconds",
    "run_failed": "duration_seconds error",
    "step_started": f"{STEP_FIELDS} resolved_type params",
    "step_completed": f"{STEP_FIELDS} output duration_seconds",
    "step_failed": f"{STEP_FIELDS} output duration_seconds error",
    "step_skipped": "step_name reason",
    "step_progress": f"{STEP_FIELDS} kind data",
    "gate_evaluated": "step_name action fired_rules facts",
    "sub_run_started": SUB_RUN_FIELDS,
    "sub_run_completed": f"{SUB_RUN_FIELDS} duration_seconds",
    "sub_run_failed": f"{SUB_RUN_FIELDS} duration_seconds error",
}


def consume_events(cli):
    """Read and delete the event log, asserting that each event has the fields of its type."""
    events = [json.loads(line) for line in cli.read_lines("events")]
    (cli.dir / "events").unlink()
    for event in events:
        assert event.keys() >= COMMON_FIELDS | set(FIELDS_BY_EVENT_TYPE[event["event_type"]].split()), event
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", event["timestamp"])
        assert isinstance(event.get("duration_seconds", 0.0), float) and event.get("duration_seconds", 0) >= 0
    return events


def summarize_events(events):
    return [" ".join(filter(None, (event["event_type"], event["run_id"], event.get("step_name")))) for event in events]


def select_fields(events, event_type, *fields):
    return [tuple(event[field] for field in fields) for event in events if event["event_type"] == event_type]


def test_successful_run_emits_exact_event_fields(cli):
    steps = [
        {"name": "greet", "type": "say", "params": {"command": "echo {{ who }}"}},
        make_shell_step("no", "true", when="1 > 2"),
    ]
    workflow_file = make_workflow_file(
        *steps, vars={"who": "you", "n": 1}, step_types={"say": {"base": "shell_exec"}}, namespace="ns"
    )
    cli.run_workflow(workflow_file, "--forks", "3", "--var", "who=me", *LOG_FLAGS, env={"TZ": "Asia/Tokyo"})
    events = consume_events(cli)
    common_fields = {"timestamp": ANY, "run_id": "r", "workflow_name": "main"}
    (digest,) = cli.query_store("SELECT source_digest FROM runs")[0].values()
    source = {"workflow_file": str(cli.dir / "src/flow.yaml"), "source_digest": digest}
    greet = {"step_name": "greet", "step_type": "say"}
    output = {"stdout": "me\n", "stderr": "", "exit_code": 0, "rc": 0}
    expected = {
        "run_started": {**source, "vars": {"who": "me", "n": 1}, "forks": 3, "namespace": "ns"},
        "step_started": {**greet, "resolved_type": "shell_exec", "params": {"command": "echo {{ who }}"}},
        "step_completed": {**greet, "output": output, "duration_seconds": ANY},
        "step_skipped": {"step_name": "no", "step_type": "shell_exec", "reason": "when is false: 1 > 2"},
        "run_completed": {"duration_seconds": ANY},
    }
    assert events == [{**common_fields, "event_type": kind, **fields} for kind, fields in expected.items()]
    timestamp = datetime.fromisoformat(events[0]["timestamp"].replace("Z", "+00:00"))
    assert abs((datetime.now(UTC) - timestamp).total_seconds()) < 600


def test_failure_and_resume_emit_error_and_drift_fields(cli):
    def build_workflow_file(first_command):
        return make_workflow_file(
            make_shell_step("a", first_command),
            make_shell_step("b", "echo partial; test -e ok"),
            make_shell_step("c", "true"),
            always=[make_shell_step("cleanup", "true")],
        )

    cli.run_workflow(build_workflow_file("true"), *LOG_FLAGS, code=1)
    events = consume_events(cli)
    cleanup_events = ["step_started r always/cleanup", "step_completed r always/cleanup"]
    assert summarize_events(events)[3:] == ["step_started r b", "step_failed r b", *cleanup_events, "run_failed r"]
    summary, hint = events[4]["error"].splitlines()
    assert (summary, events[4]["output"]["stdout"]) == ("exit code 1", "partial\n")
    assert all(text in hint for text in ("line 1", "|| true", "errexit: false"))
    assert 'step "b": exit code 1' in events[-1]["error"]

    cli.write_file("ok", "")
    cli.write_source(build_workflow_file("true edited"))
    cli.resume_run(*LOG_FLAGS)
    resumed, *later_events = consume_events(cli)
    assert {key: resumed[key] for key in FIELDS_BY_EVENT_TYPE["run_resumed"].split()} == {
        "completed_steps": 1,
        "remaining_steps": 2,
        "source_integrity_mode": "warn",
        "expected_source_digest": events[0]["source_digest"],
        "observed_source_digest": ANY,
        "source_drifted": True,
        "changed_steps": [{"run_id": "r", "workflow": "main", "step": "a"}],
        "rewound": False,
    }
    assert resumed["observed_source_digest"] not in ("", events[0]["source_digest"])
    step_events = [f"{kind} r {name}" for name in "bc" for kind in ("step_started", "step_completed")]
    assert summarize_events(later_events) == [*step_events, *cleanup_events, "run_completed r"]

    cli.resume_run("--rewind", "c", "--source-integrity", "off", *LOG_FLAGS)
    fields = ("rewound", "completed_steps", "remaining_steps", "source_integrity_mode")
    assert select_fields(consume_events(cli), "run_resumed", *fields) == [(True, 2, 1, "off")]


def test_loops_and_calls_emit_item_and_sub_run_events(cli):
    loop = {"for_each": ["a", "b"], "as": "host", "for_each_key": ".", "concurrency": 1}
    steps = [make_shell_step("ping", "true", register="pings", **loop), {"name": "fan", "workflow": "child", **loop}]
    cli.run_workflow(
        make_workflow_file(
            *steps, workflows=[{"name": "child", "steps": [make_shell_step("try", "test {{ host }} = a")]}]
        ),
        *LOG_FLAGS,
        code=1,
    )
    events = consume_events(cli)
    assert summarize_events(events) == [
        "run_started r",
        "step_started r ping",
        *(f"{kind} r ping[{host}]" for host in "ab" for kind in ("step_started", "step_completed")),
        "step_completed r ping",
        "step_started r fan",
        *("sub_run_started r-fan-a", "step_started r-fan-a try", "step_completed r-fan-a try"),
        "sub_run_completed r-fan-a",
        *("sub_run_started r-fan-b", "step_started r-fan-b try", "step_failed r-fan-b try", "sub_run_failed r-fan-b"),
        "step_failed r fan",
        "run_failed r",
    ]
    resolved = dict(select_fields(events, "step_started", "step_name", "resolved_type"))
    assert [resolved[name] for name in ("ping", "ping[a]", "fan")] == ["for_each", "shell_exec", "for_each"]
    parent_fields = ("workflow_name", "parent_run_id", "parent_step", "for_each_key")
    assert select_fields(events, "sub_run_started", *parent_fields) == [
        ("child", "r", "fan", "a"),
        ("child", "r", "fan", "b"),
    ]
    assert select_fields(events, "sub_run_completed", *parent_fields) == [("child", "r", "fan", "a")]
    assert select_fields(events, "sub_run_failed", *parent_fields, "error") == [
        ("child", "r", "fan", "b", 'step "try": exit code 1')
    ]


def test_pause_emits_run_paused_for_each_ancestor_run(cli):
    gate = {"name": "check", "type": "gate", "rules": ["hold"], "facts": {"score": 3}}
    rule = {"name": "hold", "when": "approved == false", "action": "pause", "set_fact": {"held": True}}
    child = {"name": "child", "steps": [gate]}
    workflow_file = make_workflow_file(
        {"name": "call", "workflow": "child"}, workflows=[child], rules=[rule], vars={"approved": False}
    )
    cli.run_workflow(workflow_file, *LOG_FLAGS, code=75)
    events = consume_events(cli)
    facts = {"score": 3, "held": True}
    assert summarize_events(events)[-3:] == [
        "gate_evaluated r-call check",
        "run_paused r-call check",
        "run_paused r check",
    ]
    assert select_fields(events, "step_started", "resolved_type") == [("workflow",), ("gate",)]
    assert select_fields(events, "gate_evaluated", "action", "fired_rules", "facts") == [("pause", ["hold"], facts)]
    paused = select_fields(events, "run_paused", "workflow_name", "fired_rules", "facts")
    assert paused == [("child", ["hold"], facts), ("main", ["hold"], facts)]

    cli.resume_run("--var", "approved=true", *LOG_FLAGS)
    events = consume_events(cli)
    assert select_fields(events, "gate_evaluated", "action", "fired_rules", "facts") == [("continue", [], {"score": 3})]
    assert summarize_events(events)[-3:] == ["sub_run_completed r-call", "step_completed r call", "run_completed r"]


def test_step_progress_reports_output_retries_and_iterations(cli):
    steps = [
        make_shell_step("talk", "echo out", params={"live_output": True}),
        make_shell_step("quiet", "echo unseen"),
        make_shell_step("flaky", "test -e tried || { touch tried; exit 1; }", retry={"attempts": 2, "delay": 0}),
        {"name": "poll", "workflow": "round", "repeat": {"until": "repeat.index == 1", "max": 3}},
    ]
    cli.run_workflow(
        make_workflow_file(*steps, workflows=[{"name": "round", "steps": [make_fact_step("f", x=1)]}]), *LOG_FLAGS
    )
    events = consume_events(cli)
    assert select_fields(events, "step_progress", "step_name", "kind", "data") == [
        ("talk", "output", {"stream": "stdout", "text": "out\n"}),
        ("flaky", "retry", {"attempt": 1, "attempts": 2, "delay": 0, "error": "exit code 1"}),
        ("poll", "repeat_iteration", {"index": 0}),
        ("poll", "repeat_iteration", {"index": 1}),
    ]
    assert ("poll", "repeat") in select_fields(events, "step_started", "step_name", "resolved_type")


def test_sigterm_emits_step_failed_and_run_failed(cli):
    process = cli.start_command(
        "run",
        cli.write_source(make_workflow_file(make_shell_step("wait", "touch started; sleep 60"))),
        "--run-id",
        "r",
        *LOG_FLAGS,
    )
    wait_until((cli.dir / "started").exists)
    process.send_signal(signal.SIGTERM)
    cli.finish_command(process, 143)
    events = consume_events(cli)
    assert summarize_events(events)[-2:] == ["step_failed r wait", "run_failed r"] and "SIGTERM" in events[-1]["error"]


def test_documentation_lists_every_event_and_field():
    rows = (ROOT / "docs/events.md").read_text().splitlines()
    for event_type, fields in FIELDS_BY_EVENT_TYPE.items():
        row = next(row for row in rows if row.startswith(f"| `{event_type}` |"))
        assert all(f"`{field}`" in row for field in fields.split()), row
