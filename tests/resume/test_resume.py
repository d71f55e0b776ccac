"""A resumed run repeats no completed step, and has the same variables as an uninterrupted run."""

import json
import shutil

import pytest

from support.builders import (
    make_call_step,
    make_child_workflow,
    make_fact_step,
    make_failing_step,
    make_logging_step,
    make_serial_loop_keys,
    make_shell_step,
    make_workflow_file,
)
from support.harness import wait_until
from support.interruption import build_callback_flags, dump_store, read_events, read_log


def test_resume_continues_at_failed_step(cli_with_each_store):
    workflow_file = make_workflow_file(
        make_fact_step("A", region="us-east-1"),
        make_shell_step("B", "echo B | tee -a log"),
        make_failing_step("C", "{{ region }} {{ B.rc }}"),
    )
    failed_result = cli_with_each_store.run_workflow(workflow_file, code=1)
    assert failed_result.err.rstrip().endswith("resume r")
    assert cli_with_each_store.get_statuses() == {"A": "completed", "B": "completed", "C": "failed"}
    assert cli_with_each_store.get_steps()["C"]["error"] == "exit code 1"
    first_record = cli_with_each_store.get_steps()["B"]
    cli_with_each_store.write_file("ok", "")
    assert (
        cli_with_each_store.resume_run(*build_callback_flags(cli_with_each_store)).out
        == "run r completed successfully\n"
    )
    assert read_log(cli_with_each_store) == ["B", "us-east-1 0"]
    assert cli_with_each_store.get_steps()["B"] == first_record
    assert (cli_with_each_store.get_steps()["C"]["status"], cli_with_each_store.get_steps()["C"]["error"]) == (
        "completed",
        None,
    )
    (event,) = read_events(cli_with_each_store, "run_resumed")
    assert (event["completed_steps"], event["remaining_steps"], event["changed_steps"]) == (2, 1, [])
    assert (event["rewound"], event["source_drifted"], event["source_integrity_mode"]) == (False, False, "warn")
    assert [event["step_name"] for event in read_events(cli_with_each_store, "step_started")] == ["C"]


def test_resume_of_completed_run_changes_nothing(cli_with_each_store):
    cli_with_each_store.run_workflow(make_workflow_file(make_logging_step("a"), always=[make_logging_step("tidy")]))
    before = dump_store(cli_with_each_store)
    result = cli_with_each_store.resume_run("--var", "x=1")
    assert "already completed" in result.out and "add --rewind STEP" in result.err
    assert dump_store(cli_with_each_store) == before
    assert read_log(cli_with_each_store) == ["a", "tidy"]


def test_every_result_type_replays_exactly(cli_with_each_store):
    cli_with_each_store.write_file("data.yaml", {"replicas": 3, "ratio": 2.0})
    artifacts = {"cfg": {"path": "data.yaml", "format": "yaml"}}
    body = [
        make_fact_step(
            "numbers", seven=7, half=0.5, whole=2.0, big=2**63 + 1, text="007", nothing=None, odd="é\u2028😀"
        ),
        {"name": "custom", "type": "facts", "vars": {"derived": "{{ seven * 2 }}"}},
        make_shell_step("a-b", "printf 'x\\0y'", register="out", artifacts=artifacts),
        {"name": "loaded", "type": "load_artifact", "artifacts": artifacts},
        make_call_step("once", "leaf", register="called", vars={"item": 1}),
        make_call_step("each", "leaf", register="items", **make_serial_loop_keys([2, 3])),
        make_shell_step("typed", "echo {{ item }}", register="echoes", **make_serial_loop_keys(["p", "q"])),
        make_call_step(
            "again",
            "leaf",
            register="rounds",
            vars={"item": "{{ repeat.index }}"},
            repeat={"until": "twice == 2", "max": 3},
        ),
        make_shell_step("ignored", "exit 3", register="lapse", ignore_errors=True),
        make_failing_step(),
        make_fact_step(
            "seen",
            printed="{{ seven }} {{ whole }} {{ big }} {{ derived }}",
            zero="{{ out.exit_code == 0 }}",
            all="{{ [half, text, nothing, odd, out, loaded.artifacts, called, items, echoes, rounds, lapse] }}",
        ),
    ]
    keys = {"step_types": {"facts": {"base": "set_fact"}}}
    workflows = [
        make_child_workflow(*body),
        make_child_workflow(make_fact_step("double", twice="{{ item * 2 }}"), name="leaf"),
    ]
    source = cli_with_each_store.write_source(
        make_workflow_file(*body, make_call_step("nested"), workflows=workflows, **keys)
    )
    cli_with_each_store.write_file(
        "src/flow.yaml",
        cli_with_each_store.read_file(source).replace(
            "test -e ok", "test -e ok-$(basename {{ markov_current_run_id }})"
        ),
    )
    for name in ("whole", "whole-nested"):
        cli_with_each_store.write_file(f"ok-{name}", "")
    cli_with_each_store("run", source, "--run-id", "whole")
    cli_with_each_store("run", source, "--run-id", "r", code=1)
    cli_with_each_store.write_file("ok-r", "")
    cli_with_each_store.resume_run(code=1)
    cli_with_each_store.write_file("ok-r-nested", "")
    cli_with_each_store.write_file("data.yaml", {"replicas": "no longer read"})
    cli_with_each_store.resume_run()
    expected = cli_with_each_store.get_steps("whole")["seen"]["output_json"]
    assert (
        cli_with_each_store.get_steps()["seen"]["output_json"]
        == cli_with_each_store.get_steps("r-nested")["seen"]["output_json"]
        == expected
    )
    seen = json.loads(expected)
    assert (seen["printed"], seen["zero"]) == ("7 2.0 9223372036854775809 14", True)
    assert seen["all"][4]["stdout"] == "x\0y"
    assert seen["all"][4]["artifacts"] == seen["all"][5] == {"cfg": {"replicas": 3, "ratio": 2.0}}


def test_large_output_is_loaded_on_demand_during_replay(cli_with_each_store):
    cli_with_each_store.run_workflow(
        make_workflow_file(
            make_shell_step("big", "head -c 200000 /dev/zero | tr '\\0' x"),
            make_failing_step(text="{{ big.stdout | length }}"),
        ),
        code=1,
    )
    cli_with_each_store.write_file("ok", "")
    cli_with_each_store.resume_run()
    assert read_log(cli_with_each_store) == ["200000"]


def test_skipped_step_does_not_see_later_facts(cli_with_each_store):
    cli_with_each_store.run_workflow(
        make_workflow_file(
            make_logging_step("early", when="late"),
            make_fact_step("set", late=True),
            make_failing_step(),
            vars={"late": False},
        ),
        code=1,
    )
    cli_with_each_store.write_file("ok", "")
    cli_with_each_store.resume_run()
    assert read_log(cli_with_each_store) == ["fragile"]
    assert cli_with_each_store.get_statuses()["early"] == "skipped"


def test_skipped_step_sees_override(cli_with_each_store):
    cli_with_each_store.run_workflow(
        make_workflow_file(
            make_logging_step("early", when="enabled"),
            make_logging_step("middle"),
            make_failing_step(),
            vars={"enabled": False},
        ),
        code=1,
    )
    cli_with_each_store.write_file("ok", "")
    cli_with_each_store.resume_run("--var", "enabled=true")
    assert read_log(cli_with_each_store) == ["middle", "early", "fragile"]


def test_handlers_rerun_on_each_attempt_except_in_completed_sub_run(cli_with_each_store):
    workflows = [
        make_child_workflow(make_logging_step("inner"), always=[make_logging_step("child-always")]),
        make_child_workflow(make_logging_step("sweep"), name="sweeper"),
    ]
    handlers = {
        "rescue": [make_logging_step("report")],
        "always": [
            make_call_step("tidy", "sweeper"),
            make_logging_step("each", "{{ item }}", **make_serial_loop_keys(["i"])),
        ],
    }
    cli_with_each_store.run_workflow(
        make_workflow_file(
            make_call_step("sub", register="result"), make_failing_step(), workflows=workflows, **handlers
        ),
        code=1,
    )
    assert {"rescue/report", "always/tidy", "always/each"} <= cli_with_each_store.get_steps().keys()
    cli_with_each_store.resume_run(code=1)
    cli_with_each_store.write_file("ok", "")
    cli_with_each_store.resume_run()
    assert read_log(cli_with_each_store) == [
        "inner",
        "child-always",
        *["report", "sweep", "i"] * 2,
        "fragile",
        "sweep",
        "i",
    ]


def test_resume_from_other_directory_uses_original_source_and_working_directory(cli_with_each_store):
    cli_with_each_store.run_workflow(make_workflow_file(make_failing_step()), code=1)
    cli_with_each_store.write_file(
        "elsewhere/src/flow.yaml", make_workflow_file(make_logging_step("fragile", "impostor"))
    )
    cli_with_each_store.write_file("ok", "")
    cli_with_each_store.resume_run(cwd=cli_with_each_store.dir / "elsewhere")
    assert read_log(cli_with_each_store) == ["fragile"]
    assert cli_with_each_store.read_lines("elsewhere/log") == []


def test_source_flag_persists_across_resumes(cli):
    cli.run_workflow(make_workflow_file(make_logging_step("a"), make_failing_step()), code=1)
    shutil.move(cli.dir / "src", cli.dir / "moved")
    assert "--source" in cli.resume_run(code=1).err
    cli.resume_run("--source", "moved/flow.yaml", "--source-integrity", "strict", code=1)
    cli.write_file("ok", "")
    cli.resume_run()
    assert read_log(cli) == ["a", "fragile"]


def test_resume_reloads_all_files_of_source_directory(cli):
    cli.write_file("flow/meta.yaml", {"entrypoint": "main"})
    cli.write_file("flow/vars.yaml", {"word": "old"})
    cli.write_file("flow/step_types.yaml", {"check": {"base": "shell_exec", "params": {"command": "false"}}})
    cli.write_file(
        "flow/workflows/main.yaml",
        make_child_workflow(make_logging_step("a"), {"name": "b", "type": "check"}, name="main"),
    )
    cli("run", "flow", "--run-id", "r", code=1)
    assert cli.query_store("SELECT workflow_file FROM runs") == [{"workflow_file": str(cli.dir / "flow")}]
    cli.write_file("flow/vars.yaml", {"word": "new", "gained": 5})
    cli.write_file(
        "flow/step_types.yaml",
        {"check": {"base": "shell_exec", "params": {"command": "echo {{ word }} {{ gained }} >> log"}}},
    )
    assert "--var word=" in cli.resume_run().err
    assert read_log(cli) == ["a", "old 5"]


def test_resume_reports_missing_run_missing_workflow_and_invalid_source(cli_with_each_store):
    cli_with_each_store.run_workflow(make_workflow_file(make_failing_step()), code=1)
    assert "run not found" in cli_with_each_store("resume", "nobody", code=1).err
    cli_with_each_store.write_source({"workflows": [make_child_workflow(make_failing_step(), name="renamed")]})
    assert 'workflow "main" not found' in cli_with_each_store.resume_run(code=1).err
    cli_with_each_store.write_source(make_workflow_file(make_failing_step(wehn="x")))
    assert "wehn" in cli_with_each_store.resume_run(code=1).err
    assert cli_with_each_store.get_run_statuses() == {"r": "failed"}


def test_renamed_step_runs_again(cli):
    cli.run_workflow(make_workflow_file(make_logging_step("a"), make_failing_step()), code=1)
    cli.write_source(make_workflow_file(make_logging_step("b", "a"), make_failing_step()))
    cli.resume_run(code=1)
    assert read_log(cli) == ["a", "a"]


def test_duplicate_run_id_is_rejected(cli_with_each_store):
    cli_with_each_store.run_workflow(make_workflow_file(make_logging_step("a")))
    assert "already exists" in cli_with_each_store.run_workflow(make_workflow_file(make_logging_step("a")), code=1).err
    assert read_log(cli_with_each_store) == ["a"]


def test_idempotency_key_is_stable_until_rewind(cli):
    cli.run_workflow(make_workflow_file(make_shell_step("a", "echo $MARKOV_IDEMPOTENCY_KEY >> log; false")), code=1)
    cli.resume_run(code=1)
    cli.resume_run("--rewind", "a", code=1)
    first_key, resumed_key, rewound_key = read_log(cli)
    assert first_key == resumed_key != rewound_key


def test_polling_status_loses_no_checkpoint(cli_with_each_store):
    steps = [make_logging_step(f"s{index}") for index in range(40)]
    steps.insert(20, make_shell_step("meet", "until test -e polled; do sleep 0.02; done"))
    runner = cli_with_each_store.start_command(
        "run", cli_with_each_store.write_source(make_workflow_file(*steps)), "--run-id", "r"
    )
    wait_until(lambda: read_log(cli_with_each_store))
    while runner.poll() is None:
        cli_with_each_store("status", "r", "--steps")
        cli_with_each_store.write_file("polled", "")
    cli_with_each_store.finish_command(runner)
    assert list(cli_with_each_store.get_statuses().values()) == ["completed"] * 41


class TestOverrides:
    def test_overrides_persist_across_resumes(self, cli_with_each_store):
        cli_with_each_store.run_workflow(
            make_workflow_file(make_failing_step(text="{{ n + 1 }} {{ word }}"), vars={"n": 1, "word": "a"}), code=1
        )
        cli_with_each_store.resume_run("--var", "n=6", code=1)
        cli_with_each_store.write_file("ok", "")
        cli_with_each_store.write_file("more.yaml", {"word": "b"})
        cli_with_each_store.resume_run("--var-file", "more.yaml")
        assert read_log(cli_with_each_store) == ["7 b"]
        attempts = cli_with_each_store.query_store("SELECT * FROM attempts ORDER BY attempt")
        assert [(row["attempt"], row["outcome"]) for row in attempts] == [
            (1, "failed"),
            (2, "failed"),
            (3, "completed"),
        ]
        assert [row["overrides_json"] for row in attempts] == [None, '{"n":6}', '{"word":"b"}']
        assert all(row["user_name"] and row["host"] and row["started_at"] <= row["completed_at"] for row in attempts)

    def test_override_replaces_earlier_facts_but_not_later_ones(self, cli_with_each_store):
        steps = [
            make_fact_step("early", x="early"),
            make_failing_step("a", "{{ x }}"),
            make_fact_step("late", x="late"),
            make_failing_step("b", "{{ x }}", "ok2"),
        ]
        cli_with_each_store.run_workflow(make_workflow_file(*steps), code=1)
        cli_with_each_store.write_file("ok", "")
        cli_with_each_store.resume_run("--var", "x=given", code=1)
        cli_with_each_store.write_file("ok2", "")
        cli_with_each_store.resume_run()
        assert read_log(cli_with_each_store) == ["given", "late"]

    def test_override_in_sub_run_replaces_defaults_and_facts_but_not_item_or_call_vars(self, cli_with_each_store):
        logging_step = make_failing_step(text="{{ default }} {{ found }} {{ item }} {{ passed }}")
        child_workflow = make_child_workflow(make_fact_step("find", found="old"), logging_step, vars={"default": "old"})
        cli_with_each_store.run_workflow(
            make_workflow_file(
                make_call_step("fan", vars={"passed": "old"}, **make_serial_loop_keys(["old"])),
                workflows=[child_workflow],
            ),
            code=1,
        )
        cli_with_each_store.write_file("ok", "")
        cli_with_each_store.resume_run(*(f"--var={name}=new" for name in ("default", "found", "item", "passed")))
        assert read_log(cli_with_each_store) == ["new new old old"]

    def test_override_of_wrong_type_leaves_store_unchanged(self, cli):
        cli.run_workflow(make_workflow_file(make_failing_step(text="{{ n }}"), vars={"n": 1}), code=1)
        before = dump_store(cli)
        assert 'variable "n"' in cli.resume_run("--var", "n=many", code=1).err
        assert dump_store(cli) == before


class TestFanOut:
    @staticmethod
    def make_loop_file(step):
        """A file with `step`, a variable `items`, and a child workflow that fails until `ok-<item>` exists."""
        return make_workflow_file(
            step,
            workflows=[make_child_workflow(make_failing_step(text="{{ item }}", needs="ok-{{ item }}"))],
            vars={"items": ["a", "b", "c"]},
        )

    def test_keyed_items_match_after_reordering(self, cli_with_each_store):
        cli_with_each_store.write_file("ok-a", "")
        cli_with_each_store.run_workflow(
            self.make_loop_file(make_call_step("fan", register="all", **make_serial_loop_keys("{{ items }}"))), code=1
        )
        assert cli_with_each_store.get_run_statuses() == {"r": "failed", "r-fan-a": "completed", "r-fan-b": "failed"}
        for name in "bcd":
            cli_with_each_store.write_file(f"ok-{name}", "")
        cli_with_each_store.resume_run("--var", 'items=["d","c","b","a"]')
        assert read_log(cli_with_each_store) == ["a", "d", "c", "b"]
        assert [result["item"] for result in cli_with_each_store.get_output("fan")] == ["d", "c", "b", "a"]

    @pytest.mark.parametrize("is_typed", [False, True])
    def test_keyless_loop_rejects_changed_item_at_completed_index(self, cli_with_each_store, is_typed):
        keys = {"for_each": "items", "as": "item", "concurrency": 1}
        step = (
            make_failing_step("fan", "{{ item }}", "ok-{{ item }}", **keys)
            if is_typed
            else make_call_step("fan", **keys)
        )
        for name in "acx":
            cli_with_each_store.write_file(f"ok-{name}", "")
        cli_with_each_store.run_workflow(self.make_loop_file(step), code=1)
        error_text = cli_with_each_store.resume_run("--var", 'items=["c","b","a"]', code=1).err
        assert "index 0" in error_text and "for_each_key" in error_text and "rewind" in error_text
        cli_with_each_store.resume_run("--var", 'items=["a","x","c"]')
        assert read_log(cli_with_each_store) == ["a", "x", "c"]

    def test_changed_unfinished_item_restarts_from_first_step(self, cli):
        child_workflow = make_child_workflow(
            make_logging_step("first", "first {{ item }}"), make_failing_step(needs="{{ item }}")
        )
        cli.run_workflow(
            make_workflow_file(
                make_call_step("fan", for_each="items", **{"as": "item"}),
                workflows=[child_workflow],
                vars={"items": ["no"]},
            ),
            code=1,
        )
        cli.resume_run("--var", 'items=["log"]')
        assert read_log(cli) == ["first no", "first log", "fragile"]

    def test_ignored_failure_is_not_retried(self, cli_with_each_store):
        child_workflow = make_child_workflow(make_shell_step("try", "echo {{ item }} >> log; test {{ item }} = a"))
        steps = [
            make_call_step("fan", register="all", ignore_errors=True, **make_serial_loop_keys(["a", "b"])),
            make_failing_step(text="{{ all.1.failed }}"),
        ]
        cli_with_each_store.run_workflow(make_workflow_file(*steps, workflows=[child_workflow]), code=1)
        cli_with_each_store.write_file("ok", "")
        cli_with_each_store.resume_run()
        assert [line.lower() for line in read_log(cli_with_each_store)] == ["a", "b", "true"]

    def test_colliding_sub_run_ids_are_made_unique(self, cli_with_each_store):
        steps = [
            make_call_step("a", **make_serial_loop_keys(["b-c"])),
            make_call_step("a-b", **make_serial_loop_keys(["c", "k" * 300])),
            make_failing_step(),
        ]
        cli_with_each_store.run_workflow(
            make_workflow_file(
                *steps, workflows=[make_child_workflow(make_logging_step("work", "{{ item | length }}"))]
            ),
            code=1,
        )
        ids = set(cli_with_each_store.get_run_statuses())
        assert len(ids) == 4 and "r-a-b-c" in ids and max(map(len, ids)) <= 200
        cli_with_each_store.write_file("ok", "")
        cli_with_each_store.resume_run()
        assert read_log(cli_with_each_store) == ["3", "1", "300", "fragile"]

    def test_repeat_resumes_at_unfinished_round(self, cli_with_each_store):
        child_workflow = make_child_workflow(
            make_logging_step("begin", "begin {{ n }}"), make_failing_step(text="end {{ n }}", needs="ok-{{ n }}")
        )
        loop = make_call_step(
            "poll", vars={"n": "{{ repeat.index }}"}, repeat={"until": "n == 1", "max": 5}, register="rounds"
        )
        cli_with_each_store.write_file("ok-0", "")
        cli_with_each_store.run_workflow(make_workflow_file(loop, workflows=[child_workflow]), code=1)
        cli_with_each_store.write_file("ok-1", "")
        cli_with_each_store.resume_run()
        assert read_log(cli_with_each_store) == ["begin 0", "end 0", "begin 1", "end 1"]
        assert cli_with_each_store.get_output("poll")["count"] == 2


class TestDryRun:
    WORKFLOW_FILE = make_workflow_file(
        make_logging_step("done"),
        make_logging_step("never", when="false"),
        make_call_step("fan", **make_serial_loop_keys(["a", "b"])),
        make_logging_step("last"),
        workflows=[make_child_workflow(make_failing_step(needs="ok-{{ item }}"))],
        vars={"n": 1},
    )

    @pytest.fixture
    def cli_with_failed_run(self, cli_with_each_store):
        cli_with_each_store.write_file("ok-a", "")
        cli_with_each_store.run_workflow(self.WORKFLOW_FILE, code=1)
        return cli_with_each_store

    def test_dry_run_prints_plan_and_writes_nothing(self, cli_with_failed_run):
        cli_with_failed_run.write_file(
            "src/flow.yaml", cli_with_failed_run.read_file("src/flow.yaml").replace('"done"', '"edited"')
        )
        before = dump_store(cli_with_failed_run)
        assert cli_with_failed_run.resume_run(
            "--dry-run", "--var", "n=2", *build_callback_flags(cli_with_failed_run)
        ).out.splitlines() == [
            "run r is failed; a resume would do this:",
            "  reuse     done   changed: main/done",
            "  check     never  was skipped; its when is evaluated again",
            "  continue  fan    failed; 1 of 2 started sub-runs are completed; reuses 1 completed step",
            "  run       last",
            "source: changed flow.yaml",
            "override: n = 2",
            "in order, assuming that every step with an effect succeeds:",
            "  run       r-fan-b/fragile",
            "  run       last",
            "the run would end completed",
            "nothing was written",
        ]
        plan = cli_with_failed_run.resume_run("--dry-run", "--json", "--rewind-changed").json
        assert [step["action"] for step in plan["steps"]] == ["run"] * 4
        assert "strict" in cli_with_failed_run.resume_run("--dry-run", "--source-integrity", "strict", code=1).err
        assert dump_store(cli_with_failed_run) == before
        assert read_log(cli_with_failed_run) == ["done", "fragile"]
        assert not (cli_with_failed_run.dir / "events.jsonl").exists()


@pytest.mark.parametrize("declared", ["", None])
def test_omitted_secret_is_read_from_environment_on_resume(cli, declared):
    source = make_workflow_file(
        make_shell_step("use", 'test "{{ api_token }}" = 0123456789'), vars={"api_token": declared}
    )
    cli.run_workflow(source, code=1)
    assert "warning" not in cli.resume_run(env={"MARKOV_VAR_api_token": "0123456789"}).err
    assert "0123456789" not in str(dump_store(cli))
