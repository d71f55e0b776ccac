"""Gates and their rules."""

import json

from support.builders import (
    PAUSE_UNTIL_GO_RULE,
    get_captured_value,
    make_call_step,
    make_capture_step,
    make_gate_step,
    make_logging_step,
    make_workflow,
    make_workflow_file,
)


def test_rules_forward_chain_and_set_variables(cli):
    rules = [
        {"name": "second", "salience": 9, "when": "risk == 'high'", "action": "skip", "set_fact": {"list": [1, "2"]}},
        {"name": "never", "salience": 99, "when": "score > 100", "action": "pause"},
        {"name": "first", "when": "score > limit", "set_fact": {"risk": "high", "given": "{{ literal }}", "n": "7"}},
    ]
    step = make_gate_step("g", "second", "never", "first", facts={"score": "{{ limit }}0", "given": 1})
    cli.run_workflow(
        make_workflow_file(step, make_capture_step("g.action, score, risk, list"), rules=rules, vars={"limit": 5})
    )
    facts = {"score": 50, "given": "{{ literal }}", "risk": "high", "n": "7", "list": [1, "2"]}
    assert cli.get_output("g") == {"action": "skip", "fired_rules": ["second", "first"], "facts": facts}
    assert get_captured_value(cli) == ["skip", 50, "high", [1, "2"]]


def test_rules_fire_by_salience_then_gate_order(cli):
    rules = [
        {"name": "low", "salience": -1, "action": "pause", "set_fact": {"last": "low"}},
        {"name": "a", "when": "not taken", "set_fact": {"taken": "a"}},
        {"name": "b", "when": "not taken", "set_fact": {"taken": "b", "last": "b"}},
    ]
    cli.run_workflow(make_workflow_file(make_gate_step("g", "low", "b", "a"), make_gate_step("none", "a"), rules=rules))
    assert cli.get_output("g") == {
        "action": "continue",
        "fired_rules": ["low", "b"],
        "facts": {"taken": "b", "last": "low"},
    }
    assert cli.get_output("none") == {"action": "continue", "fired_rules": [], "facts": {}}


def test_pause_propagates_to_all_ancestor_runs(cli):
    workflows = [
        make_workflow("outer", make_call_step("b", "inner")),
        make_workflow("inner", make_gate_step("g", "hold", facts={"n": 1}), make_logging_step("after")),
    ]
    result = cli.run_workflow(
        make_workflow_file(
            make_call_step("a", "outer"), workflows=workflows, rules=[PAUSE_UNTIL_GO_RULE], vars={"go": False}
        ),
        code=75,
    )
    assert "--var go=true" in result.out
    assert cli.get_run_statuses() == dict.fromkeys(["r", "r-a", "r-a-b"], "paused")
    row = cli.get_steps("r-a-b")["g"]
    assert row["status"] == "paused"
    assert json.loads(row["output_json"]) == {"action": "pause", "fired_rules": ["hold"], "facts": {"n": 1}}
    cli.resume_run("--var", "go=no", code=75)
    assert cli.read_lines("log") == []
    cli.resume_run("--var", "go=yes")
    assert cli.read_lines("log") == ["after"]
