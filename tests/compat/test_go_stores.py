"""Reading and resuming stores in the first and the last layout of Go Markov."""

import contextlib

import pytest

import markov
from support.builders import (
    make_call_step,
    make_child_workflow,
    make_fact_step,
    make_failing_step,
    make_gate_step,
    make_gated_workflow_file,
    make_logging_step,
    make_serial_loop_keys,
    make_shell_step,
    make_workflow_file,
)
from support.go_store import GoStore
from support.interruption import read_log
from support.migration import assert_scheduling_features_work

SUCCESS_OUTPUT = {"exit_code": 0, "stderr": "", "stdout": "hello\n"}
CONFIG_ARTIFACT = {"cfg": {"path": "config.yaml", "format": "yaml"}}


@pytest.fixture(params=["first layout", "last layout"])
def go_store(request, cli_with_each_store):
    return GoStore(cli_with_each_store, request.param == "last layout")


def store_failed_fan_out(go_store):
    steps = [
        make_shell_step("hello", "echo again >> log", register="greeting"),
        make_fact_step("count", total="{{ tickets | length }}"),
        {"name": "config", "type": "load_artifact", "artifacts": CONFIG_ARTIFACT},
        make_logging_step("never", when="total > 100"),
        make_call_step("prep", register="prepared", vars={"item": "prep"}),
        make_call_step("fan", register="results", **make_serial_loop_keys("tickets")),
        make_logging_step(
            "report",
            "{{ total }} {{ config.artifacts.cfg.region }} {{ results | length }} "
            "{{ prepared.size }} {{ greeting.exit_code == 0 }}",
        ),
    ]
    inner = make_child_workflow(
        make_fact_step("measure", size="{{ item | length }}"), make_failing_step("work", "{{ item }} {{ size }}")
    )
    go_store.insert_root_run(make_workflow_file(*steps, workflows=[inner], vars={"tickets": ["a", "bb", "ccc"]}))
    go_store.insert_step("hello", SUCCESS_OUTPUT)
    go_store.insert_step("count", {"total": 3})
    go_store.insert_step("config")
    go_store.insert_step("never", status="skipped")
    for step, key, status in [("prep", None, "completed"), ("fan", "a", "completed"), ("fan", "bb", "failed")]:
        run = go_store.insert_sub_run(step, key, status, {"item": key or "prep", "total": 3})
        go_store.insert_step("measure", {"size": len(key or "prep")}, run=run)
        go_store.insert_step("work", SUCCESS_OUTPUT if status == "completed" else None, status, run)
    go_store.cli.write_file("config.yaml", {"region": "eu"})
    go_store.cli.write_file("ok", "")


def test_failed_run_resumes_without_repeating_steps(go_store, cli_with_each_store):
    store_failed_fan_out(go_store)
    assert "different definition" not in cli_with_each_store.resume_run().err
    assert [line.lower() for line in read_log(cli_with_each_store)] == ["bb 2", "ccc 3", "3 eu 3 4 true"]
    assert set(cli_with_each_store.get_run_statuses().values()) == {"completed"}
    assert "already completed" in cli_with_each_store.resume_run("--rewind-changed").out


def test_read_commands_do_not_migrate_store(go_store, cli_with_each_store):
    store_failed_fan_out(go_store)
    assert "2025-01-15" in cli_with_each_store("status", "r", "--steps").out
    assert "failed" in cli_with_each_store("list").out
    plan = cli_with_each_store.resume_run("--dry-run", "--json", "--rewind", "report").json
    assert [step["action"] for step in plan["steps"]] == ["reuse"] * 3 + ["check", "continue", "continue", "run"]
    with contextlib.closing(markov.open_store(cli_with_each_store.store, "read")) as store:
        assert not store.list_columns("markov_format")


def test_migrated_store_supports_scheduling_features(go_store, cli_with_each_store):
    cli = cli_with_each_store
    store_failed_fan_out(go_store)
    status = cli("status", "r", "--steps").out
    assert "failed" in status and "config" in status
    with contextlib.closing(markov.open_store(cli.store, "read")) as store:
        assert not store.list_columns("locks")
    assert_scheduling_features_work(cli)
    cli.resume_run()
    assert cli.get_run_statuses()["r"] == "completed"


def test_rewind_clears_calls_without_step_record(go_store, cli_with_each_store):
    store_failed_fan_out(go_store)
    cli_with_each_store.resume_run("--rewind", "fan")
    assert read_log(cli_with_each_store)[:3] == ["a 1", "bb 2", "ccc 3"]


def test_concurrent_resumes_migrate_and_execute_once(cli_with_each_store):
    store_failed_fan_out(GoStore(cli_with_each_store, is_new=False))
    for process in [cli_with_each_store.start_command("resume", "r", "--wait") for _ in range(4)]:
        cli_with_each_store.finish_command(process)
    assert len(read_log(cli_with_each_store)) == 3


def test_paused_run_can_be_approved_and_cancelled(go_store, cli_with_each_store):
    go_store.insert_root_run(
        make_gated_workflow_file(make_logging_step("before"), make_gate_step(), make_logging_step("after")), "paused"
    )
    go_store.insert_step("before", SUCCESS_OUTPUT)
    go_store.insert_step("gate", {"action": "pause", "facts": {}, "fired_rules": ["ask"]}, "paused")
    assert 'gate "gate"' in cli_with_each_store.resume_run(code=1).err
    cli_with_each_store("approve", "r")
    cli_with_each_store("cancel", "r")
    assert cli_with_each_store.get_run_statuses() == {"r": "failed"}
    cli_with_each_store.resume_run()
    assert read_log(cli_with_each_store) == ["after"]


def test_artifacts_are_restored_from_store(go_store, cli_with_each_store):
    steps = [
        make_logging_step("build", artifacts=CONFIG_ARTIFACT),
        make_logging_step("same", register="same"),
        make_logging_step("label"),
    ]
    seen = make_fact_step("seen", all="{{ [build.artifacts.cfg.region, same, label] }}")
    go_store.insert_root_run(make_workflow_file(*steps, seen, vars={"label": "text"}), "running")
    go_store.insert_step("build", SUCCESS_OUTPUT, artifacts={**SUCCESS_OUTPUT, "artifacts": {"cfg": {"region": "eu"}}})
    go_store.insert_step("same", SUCCESS_OUTPUT, artifacts=SUCCESS_OUTPUT)
    go_store.insert_step("label", SUCCESS_OUTPUT, artifacts="text")
    cli_with_each_store.resume_run()
    assert cli_with_each_store.get_output("seen") == {"all": ["eu", SUCCESS_OUTPUT, "text"]}


def test_typed_loop_items_are_replayed_in_completed_sub_run(go_store, cli_with_each_store):
    loop = make_logging_step("each", "{{ item }}", register="out", **make_serial_loop_keys(["a", "b"]))
    seen = make_fact_step("seen", all="{{ [sub.out.1.out.stdout, out.0.out.stdout, out | length] }}")
    go_store.insert_root_run(
        make_workflow_file(make_call_step("sub", register="sub"), loop, seen, workflows=[make_child_workflow(loop)])
    )
    run = go_store.insert_sub_run("sub", None, "completed", {})
    go_store.insert_step("each[a]", SUCCESS_OUTPUT, run=run)
    go_store.insert_step("each[b]", SUCCESS_OUTPUT, run=run)
    go_store.insert_step("each[a]", SUCCESS_OUTPUT)
    go_store.insert_step("each[b]", status="failed")
    cli_with_each_store.resume_run()
    assert read_log(cli_with_each_store) == ["b"]
    assert cli_with_each_store.get_output("seen") == {"all": ["hello\n", "hello\n", 2]}


def test_handlers_run_again_on_resume(cli):
    go_store = GoStore(cli, is_new=True)
    handlers = [
        make_logging_step("plain"),
        make_call_step("sweep"),
        make_logging_step("each", "{{ item }}", **make_serial_loop_keys(["a"])),
    ]
    go_store.insert_root_run(
        make_workflow_file(
            make_logging_step("work"), always=handlers, workflows=[make_child_workflow(make_logging_step("inner"))]
        )
    )
    go_store.insert_step("work", status="failed")
    go_store.insert_step("always/plain", SUCCESS_OUTPUT)
    go_store.insert_step(
        "inner", SUCCESS_OUTPUT, run=go_store.insert_sub_run("sweep", None, "completed", {})
    )  # Go Markov stored calls and loops without `always/`
    go_store.insert_step("each[a]", SUCCESS_OUTPUT)
    cli.resume_run()
    assert read_log(cli) == ["work", "plain", "inner", "a"]


def test_repeat_continues_from_latest_generation(cli_with_each_store):
    go_store = GoStore(cli_with_each_store, is_new=True)
    loop = {"vars": {"n": "{{ repeat.index }}"}, "repeat": {"until": "n == 2", "max": 5}}
    steps = [
        make_call_step("done", register="earlier", **loop),
        make_call_step("poll", **loop),
        make_logging_step("report", "{{ earlier.count }} rounds"),
    ]
    go_store.insert_root_run(
        make_workflow_file(*steps, workflows=[make_child_workflow(make_logging_step("work", "{{ n }}"))])
    )
    go_store.insert_step("done", {"count": 3, "last": {"n": 2}, "stopped_by": "until"})
    for generation, index, status in [(0, 0, "failed"), (1, 0, "completed"), (1, 1, "failed")]:
        owner = {"kind": "repeat", "generation": generation, "index": index}
        run = go_store.insert_sub_run(
            "poll", None, status, {"n": index}, f"r-poll@{generation}.{index}~0a1b2c3d4e5f", **owner
        )
        go_store.insert_step("work", SUCCESS_OUTPUT, status, run)
    plan = cli_with_each_store.resume_run("--dry-run", "--json").json
    assert [step["step"] for step in plan["execution"]] == ["work", "work", "report"]
    cli_with_each_store.resume_run()
    assert read_log(cli_with_each_store) == ["1", "2", "3 rounds"]


def test_item_indexes_keep_go_sort_order(cli):
    go_store = GoStore(cli, is_new=False)
    loop = make_failing_step(
        "each", "{{ item.n }}", for_each=[{"n": 2}, {"n": 10}], for_each_sort="n", **{"as": "item"}
    )
    go_store.insert_root_run(make_workflow_file(loop))
    go_store.insert_step("each[0]", SUCCESS_OUTPUT)  # n=10, which sorts before n=2 as a string
    cli.resume_run(code=1)
    cli.write_file("ok", "")
    cli.resume_run()
    assert read_log(cli) == ["2"]


def test_strict_source_integrity_compares_go_digest(cli_with_each_store):
    workflow_file = make_workflow_file(make_failing_step())
    cli_with_each_store.write_source(workflow_file)
    GoStore(cli_with_each_store, is_new=True).insert_root_run(
        workflow_file, digest=markov.SourceTree(str(cli_with_each_store.dir / "src"), []).digest
    )
    cli_with_each_store.write_file("ok", "")
    cli_with_each_store.write_file("src/extra", "")
    assert "has changed" in cli_with_each_store.resume_run("--source-integrity", "strict", code=1).err
    (cli_with_each_store.dir / "src/extra").unlink()
    cli_with_each_store.resume_run("--source-integrity", "strict")


def test_relative_source_path_resolves_against_default_store_directory(cli):
    GoStore(cli, is_new=False).insert_root_run(make_workflow_file(make_logging_step("a")))
    cli.write_file("elsewhere/src/flow.yaml", make_workflow_file(make_logging_step("a", "wrong source")))
    cli.resume_run(cwd=cli.dir / "elsewhere")
    assert read_log(cli) == ["a"]


@pytest.mark.parametrize("rotation_flags", [[], ["--var=api_token=another-value", "--force"]])
def test_plaintext_secret_is_removed_and_required_on_next_resume(go_store, cli_with_each_store, rotation_flags):
    use = make_shell_step("use", "echo {{ api_token }} {{ out.stdout | trim }} | tee -a log; false")
    workflow_file = make_workflow_file(
        make_shell_step("print", "true", register="out"), use, vars={"api_token": "the-real-value"}
    )
    go_store.insert_root_run(workflow_file)
    go_store.insert_step("print", {**SUCCESS_OUTPUT, "stdout": "the-real-value\n"})
    cli_with_each_store.write_source({**workflow_file, "vars": {"api_token": "a-placeholder"}})
    cli_with_each_store.resume_run(*rotation_flags, code=1)
    assert "needs the secret api_token" in cli_with_each_store.resume_run(code=1).err
    assert cli_with_each_store.read_lines("log") == [
        "another-value another-value" if rotation_flags else "the-real-value the-real-value"
    ]
    tables = [cli_with_each_store.query_store(f"SELECT * FROM {table}") for table in markov.TABLES]
    assert "-value" not in str(tables) + cli_with_each_store("logs", "r").out


def test_rotated_secret_with_coincidental_match_requires_rewind(go_store, cli_with_each_store):
    workflow_file = make_workflow_file(
        make_shell_step("find", "printf /usr/lib/postgresql", register="out"),
        make_logging_step("use", "{{ out.stdout }}"),
    )
    go_store.insert_root_run({**workflow_file, "vars": {"db_password": "postgres"}})
    go_store.insert_step("find", {**SUCCESS_OUTPUT, "stdout": "/usr/lib/postgresql"})
    for flags in (["--dry-run"], []):
        assert "--rewind find" in cli_with_each_store.resume_run("--var", "db_password=right-one", *flags, code=1).err
    cli_with_each_store.resume_run("--var", "db_password=right-one", "--rewind", "find")
    assert read_log(cli_with_each_store) == ["/usr/lib/postgresql"]


def test_resume_accepts_one_of_two_plaintext_secrets(go_store, cli_with_each_store):
    workflow_file = make_workflow_file(
        make_fact_step("f", url="pg://app:{{ db_password }}@db"), make_logging_step("use", "{{ url }}")
    )
    go_store.insert_root_run({**workflow_file, "vars": {"db_password": "Old-Pass-2026", "api_token": "the-token-0001"}})
    go_store.insert_step("f", {"url": "pg://app:Old-Pass-2026@db"})
    cli_with_each_store.resume_run("--var", "api_token=the-token-0001")
    assert read_log(cli_with_each_store) == ["pg://app:Old-Pass-2026@db"]
