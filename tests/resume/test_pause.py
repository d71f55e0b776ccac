"""Gates that pause, and the commands that approve them."""

import json

import pytest

import markov
from support.builders import (
    make_blocking_step,
    make_call_step,
    make_child_workflow,
    make_fact_step,
    make_failing_step,
    make_gate_step,
    make_gated_workflow_file,
    make_logging_step,
    make_serial_loop_keys,
)
from support.harness import wait_until
from support.interruption import dump_store, read_log, start_run_until_logged

SINGLE_GATE_FILE = make_gated_workflow_file(
    make_logging_step("before"),
    make_gate_step(facts={"size": "{{ 1 + 2 }}"}),
    make_logging_step("after"),
    rescue=[make_logging_step("no")],
    always=[make_logging_step("tidy")],
)
FAN_OUT_FILE = make_gated_workflow_file(
    make_call_step("fan", vars={"approved": False}, **make_serial_loop_keys(["a", "b", "c"])),
    make_logging_step("after"),
    workflows=[
        make_child_workflow(
            make_logging_step("before", "before {{ item }}"), make_gate_step(), make_logging_step("work", "{{ item }}")
        )
    ],
)


def test_pause_stores_receipt_and_runs_no_handler(cli_with_each_store):
    stdout = cli_with_each_store.run_workflow(SINGLE_GATE_FILE, code=75).out
    assert stdout.startswith('run r paused\n  gate "gate" (rules: ask)\n    approved = false\n')
    assert stdout.endswith("resume r --var approved=true\n")
    assert cli_with_each_store.query_store("SELECT status, completed_at FROM runs") == [
        {"status": "paused", "completed_at": None}
    ]
    assert cli_with_each_store.get_statuses() == {"before": "completed", "gate": "paused"}
    assert cli_with_each_store.get_output("gate") == {"action": "pause", "fired_rules": ["ask"], "facts": {"size": 3}}
    assert "gate receipt:" in cli_with_each_store("status", "r", "--steps").out
    assert read_log(cli_with_each_store) == ["before"]


def test_resume_of_paused_run_requires_answer(cli_with_each_store):
    cli_with_each_store.run_workflow(SINGLE_GATE_FILE, code=75)
    before = dump_store(cli_with_each_store)
    assert cli_with_each_store.resume_run(code=1).err.startswith("Error: run r is paused")
    assert "but: the run is paused" in cli_with_each_store.resume_run("--dry-run").out
    assert dump_store(cli_with_each_store) == before
    cli_with_each_store.resume_run("--var", "approved=false", code=75)
    cli_with_each_store.resume_run("--var", "approved=true")
    assert read_log(cli_with_each_store) == ["before", "after", "tidy"]
    assert cli_with_each_store.get_output("gate")["action"] == "continue"


def test_pause_exit_code_is_configurable(cli):
    outcome = cli.run_workflow(SINGLE_GATE_FILE, "--pause-exit-code", "0", "--json").json
    assert (outcome["status"], outcome["paused_at"]) == ("paused", [{"run_id": "r", "step_name": "gate"}])


def test_nested_pause_pauses_all_ancestor_runs(cli_with_each_store):
    workflows = [
        make_child_workflow(make_call_step("down", "leaf"), always=[make_logging_step("tidy")]),
        make_child_workflow(make_logging_step("before"), make_gate_step(), name="leaf"),
    ]
    cli_with_each_store.run_workflow(
        make_gated_workflow_file(
            make_call_step("sub", ignore_errors=True, retry=2), make_logging_step("after"), workflows=workflows
        ),
        code=75,
    )
    assert cli_with_each_store.get_run_statuses() == dict.fromkeys(["r", "r-sub", "r-sub-down"], "paused")
    assert cli_with_each_store.get_statuses() == {"sub": "paused"}
    cli_with_each_store.resume_run("--var", "approved=true")
    assert read_log(cli_with_each_store) == ["before", "tidy", "after"]
    assert set(cli_with_each_store.get_run_statuses().values()) == {"completed"}


def test_resume_override_by_sub_run_id_applies_to_one_item(cli_with_each_store):
    cli_with_each_store.run_workflow(FAN_OUT_FILE, code=75)
    assert read_log(cli_with_each_store) == ["before a", "before b", "before c"]
    cli_with_each_store.resume_run("--var", "approved=true", code=75)  # the call's vars take precedence
    cli_with_each_store("resume", "r-fan-b", "--var", "approved=true", code=75)
    assert cli_with_each_store.get_run_statuses() == {
        "r": "paused",
        "r-fan-a": "paused",
        "r-fan-b": "completed",
        "r-fan-c": "paused",
    }
    cli_with_each_store("approve", "r-fan-c")
    cli_with_each_store.resume_run(code=75)
    cli_with_each_store("approve", "r-fan-a", "--var", "approved=true")
    cli_with_each_store.resume_run()
    assert read_log(cli_with_each_store)[3:] == ["b", "c", "a", "after"]


def test_paused_item_can_be_approved_in_failed_run(cli_with_each_store):
    child_workflow = make_child_workflow(
        make_failing_step(when="item == 'b'"),
        make_gate_step(when="item == 'a'"),
        make_logging_step("work", "{{ item }}"),
    )
    cli_with_each_store.run_workflow(
        make_gated_workflow_file(
            make_call_step("fan", **make_serial_loop_keys(["a", "b"])), workflows=[child_workflow]
        ),
        code=1,
    )
    assert cli_with_each_store.get_run_statuses() == {"r": "failed", "r-fan-a": "paused", "r-fan-b": "failed"}
    cli_with_each_store("approve", "r")
    cli_with_each_store.write_file("ok", "")
    cli_with_each_store.resume_run()
    assert read_log(cli_with_each_store) == ["a", "fragile", "b"]


def test_each_repeat_round_needs_separate_approval(cli_with_each_store):
    loop = make_call_step("poll", vars={"n": "{{ repeat.index }}"}, repeat={"until": "n == 1", "max": 3})
    cli_with_each_store.run_workflow(
        make_gated_workflow_file(
            loop, workflows=[make_child_workflow(make_logging_step("before", "{{ n }}"), make_gate_step())]
        ),
        code=75,
    )
    cli_with_each_store("approve", "r")
    assert "r-poll-1" in cli_with_each_store.resume_run(code=75).out
    cli_with_each_store("approve", "r")
    cli_with_each_store.resume_run()
    assert read_log(cli_with_each_store) == ["0", "1"]


def test_gate_loop_items_pause_independently(cli):
    cli.run_workflow(
        make_gated_workflow_file(make_gate_step(**make_serial_loop_keys(["a", "b"])), make_logging_step("after")),
        code=75,
    )
    assert cli.get_statuses() == {"gate": "paused", "gate[a]": "paused", "gate[b]": "paused"}
    assert cli("approve", "r").out.count("approved gate") == 2
    cli.resume_run()
    cli.resume_run("--rewind", "gate", code=75)


def test_unreachable_gate_is_no_longer_paused(cli_with_each_store):
    steps = [make_call_step("sub", when="enabled"), make_gate_step("second")]
    cli_with_each_store.run_workflow(
        make_gated_workflow_file(
            *steps, workflows=[make_child_workflow(make_gate_step("first"))], vars={"enabled": True}
        ),
        code=75,
    )
    assert cli_with_each_store.resume_run("--var", "enabled=false", "--json", code=75).json["paused_at"] == [
        {"run_id": "r", "step_name": "second"}
    ]
    assert "first" not in cli_with_each_store("approve", "r").out


class TestApprove:
    def test_approve_passes_only_paused_gate(self, cli_with_each_store):
        cli_with_each_store.run_workflow(
            make_gated_workflow_file(
                make_gate_step("first"),
                make_logging_step("between"),
                make_gate_step("second"),
                make_logging_step("after"),
            ),
            code=75,
        )
        (cli_with_each_store.dir / "src").rename(cli_with_each_store.dir / "away")
        assert cli_with_each_store("approve", "r").out.startswith('approved gate "first" in r\n')
        assert (cli_with_each_store.get_run_statuses(), read_log(cli_with_each_store)) == ({"r": "paused"}, [])
        (cli_with_each_store.dir / "away").rename(cli_with_each_store.dir / "src")
        cli_with_each_store.resume_run(code=75)
        assert read_log(cli_with_each_store) == ["between"]
        receipt = cli_with_each_store.get_output("first")
        assert (receipt["action"], receipt["fired_rules"]) == ("continue", ["ask"])
        assert receipt["approved_by"] == markov.get_user_name()
        cli_with_each_store.resume_run(code=1)

    def test_approved_variable_gets_type_of_its_default(self, cli_with_each_store):
        steps = [make_gate_step(), make_fact_step("seen", all="{{ [approved, count, version] }}")]
        cli_with_each_store.run_workflow(make_gated_workflow_file(*steps, vars={"count": 1, "version": "1.0"}), code=75)
        cli_with_each_store("approve", "r", "--var", "approved=yes", "--var", "count=+7", "--var", "version=2")
        cli_with_each_store.resume_run()
        assert cli_with_each_store.get_output("seen") == {"all": [True, 7, "2"]}

    def test_approve_with_variable_does_not_bypass_gate_rules(self, cli):
        cli.run_workflow(SINGLE_GATE_FILE, code=75)
        cli("approve", "r", "--var", "approved=false")
        cli.resume_run(code=75)

    @pytest.mark.parametrize("replacing_command", ["approve", "resume"])
    def test_invalid_answer_can_be_replaced(self, cli_with_each_store, replacing_command):
        cli_with_each_store.run_workflow(SINGLE_GATE_FILE, code=75)
        cli_with_each_store("approve", "r", "--var", "approved=perhaps")
        before = dump_store(cli_with_each_store)
        error_text = cli_with_each_store.resume_run(code=1).err
        assert (
            'variable "approved"' in error_text
            and "perhaps" in error_text
            and "approve r --var approved=" in error_text
        )
        assert dump_store(cli_with_each_store) == before
        cli_with_each_store(replacing_command, "r", "--var", "approved=true")
        cli_with_each_store.resume_run()
        assert read_log(cli_with_each_store) == ["before", "after", "tidy"]

    def test_approve_does_not_store_secret(self, cli_with_each_store):
        cli_with_each_store.run_workflow(
            make_gated_workflow_file(
                make_gate_step(),
                make_logging_step("use", "{{ code }} {{ api_token }}"),
                secrets=["code"],
                vars={"code": "", "api_token": ""},
            ),
            code=75,
        )
        secrets = {"code": "open-sesame", "api_token": "t0ps3cr3t-value"}
        stdout = cli_with_each_store(
            "approve", "r", "--var=approved=true", *(f"--var={name}={text}" for name, text in secrets.items())
        ).out
        assert "MARKOV_VAR_code" in stdout and "MARKOV_VAR_api_token" in stdout
        assert "needs the secret" in cli_with_each_store.resume_run(code=1).err
        cli_with_each_store.resume_run(env={f"MARKOV_VAR_{name}": text for name, text in secrets.items()})
        assert read_log(cli_with_each_store) == ["open-sesame t0ps3cr3t-value"]
        assert not any(text in stdout + json.dumps(dump_store(cli_with_each_store)) for text in secrets.values())

    def test_item_can_be_approved_while_others_run(self, cli_with_each_store):
        child_workflow = make_child_workflow(
            make_gate_step(when="item == 'a'"),
            make_blocking_step(when="item == 'b'"),
            make_logging_step("work", "{{ item }}"),
        )
        runner = start_run_until_logged(
            cli_with_each_store,
            make_gated_workflow_file(
                make_call_step("fan", **make_serial_loop_keys(["a", "b"])), workflows=[child_workflow]
            ),
            "--wait",
        )
        wait_until(lambda: cli_with_each_store.get_run_statuses().get("r-fan-a") == "paused")
        cli_with_each_store("approve", "r-fan-a")
        cli_with_each_store.write_file("go", "")
        cli_with_each_store.finish_command(runner)
        assert read_log(cli_with_each_store) == ["held", "held-end", "b", "a"]

    def test_invalid_approve_leaves_store_unchanged(self, cli_with_each_store):
        cli_with_each_store.run_workflow(make_gated_workflow_file(make_failing_step(), make_gate_step()), code=1)
        before = dump_store(cli_with_each_store)
        assert "is failed and waits at no gate" in cli_with_each_store("approve", "r", code=1).err
        assert "run not found" in cli_with_each_store("approve", "nobody", code=1).err
        assert "reserved" in cli_with_each_store("approve", "r", "--var", "markov_run_id=x", code=1).err
        assert dump_store(cli_with_each_store) == before
