"""Edited steps, rewinds, and steps that may run at most once."""

import copy

import pytest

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
    make_shell_step,
    make_workflow_file,
)
from support.interruption import (
    build_callback_flags,
    dump_store,
    execute_write,
    kill_run,
    read_events,
    read_log,
    start_run_until_logged,
)

THREE_STEP_FILE = make_workflow_file(make_logging_step("a"), make_logging_step("b"), make_logging_step("c"))
NESTED_FILE = make_workflow_file(
    make_logging_step("a"),
    make_call_step("fan", **make_serial_loop_keys(["x", "y"])),
    make_logging_step("typed", "typed {{ item }}", **make_serial_loop_keys(["z"])),
    workflows=[
        make_child_workflow(make_call_step("down", "leaf")),
        make_child_workflow(make_logging_step("deep", "deep {{ item }}"), name="leaf"),
    ],
    always=[make_logging_step("tidy")],
)


def edit_source(cli, old, new):
    text = cli.read_file("src/flow.yaml")
    assert old in text
    cli.write_source(text.replace(old, new))


class TestChangedSteps:
    def test_edited_step_is_reported_and_reused(self, cli_with_each_store):
        cli_with_each_store.run_workflow(make_workflow_file(make_logging_step("a", "old"), make_failing_step()), code=1)
        edit_source(cli_with_each_store, "old", "new")
        cli_with_each_store.write_file("ok", "")
        stderr = cli_with_each_store.resume_run(*build_callback_flags(cli_with_each_store)).err
        assert 'step "a"' in stderr and "was completed with a different definition" in stderr
        assert read_events(cli_with_each_store, "run_resumed")[0]["changed_steps"] == [
            {"run_id": "r", "workflow": "main", "step": "a"}
        ]
        assert read_log(cli_with_each_store) == ["old", "fragile"]

    def test_rewind_changed_starts_at_earliest_edit(self, cli_with_each_store):
        cli_with_each_store.run_workflow(THREE_STEP_FILE)
        assert "already completed" in cli_with_each_store.resume_run("--rewind-changed").out
        edit_source(cli_with_each_store, '"c"', '"C"')
        edit_source(cli_with_each_store, '"b"', '"B"')
        cli_with_each_store.resume_run("--rewind-changed", *build_callback_flags(cli_with_each_store))
        assert read_log(cli_with_each_store) == ["a", "b", "c", "B", "C"]
        assert read_events(cli_with_each_store, "run_resumed")[0]["rewound"] is True

    def test_edit_in_sub_run_rewinds_to_calling_step(self, cli_with_each_store):
        cli_with_each_store.run_workflow(NESTED_FILE)
        edit_source(cli_with_each_store, "deep {{", "DEEP {{")
        cli_with_each_store.resume_run("--rewind-changed")
        assert read_log(cli_with_each_store)[5:] == ["DEEP x", "DEEP y", "typed z", "tidy"]

    def test_definition_hash_includes_custom_type(self, cli):
        types = {"greet": {"base": "shell_exec", "params": {"command": "echo old >> log"}}}
        cli.run_workflow(make_workflow_file({"name": "a", "type": "greet"}, step_types=types))
        edit_source(cli, "old", "new")
        cli.resume_run("--rewind-changed")
        assert read_log(cli) == ["old", "new"]

    def test_definition_hash_ignores_formatting_defaults_and_handlers(self, cli):
        cli.run_workflow(
            make_workflow_file(
                make_logging_step("a", "{{ word }}", timeout=60),
                always=[make_logging_step("tidy")],
                vars={"word": "old"},
            )
        )
        cli.write_source("""
            vars: {word: new}
            workflows:
              - name: main
                steps:
                  # a comment
                  - params: {command: 'echo "{{ word }}" >> log'}
                    description: says a word
                    ignore_errors: false
                    timeout: 1m
                    type: shell_exec
                    name: a
                always: [{name: tidy, type: shell_exec, params: {command: edited}}]
        """)
        assert "already completed" in cli.resume_run("--rewind-changed").out

    def test_edited_step_called_by_handler_is_not_reported_as_reused(self, cli):
        cli.run_workflow(
            make_workflow_file(
                make_failing_step(),
                always=[make_call_step("tidy")],
                workflows=[make_child_workflow(make_logging_step("sweep", "old"))],
            ),
            code=1,
        )
        edit_source(cli, "old", "new")
        assert "different definition" not in cli.resume_run(code=1).err
        assert read_log(cli) == ["old", "new"]


class TestRewind:
    @pytest.mark.parametrize(
        "targets", [["b"], ['{"workflow":"main","step":"b"}'], ["c", '{"step": "b"}']], ids=["name", "json", "earliest"]
    )
    def test_rewind_reruns_completed_run_from_target_step(self, cli_with_each_store, targets):
        cli_with_each_store.run_workflow(THREE_STEP_FILE)
        cli_with_each_store.resume_run(*(f"--rewind={target}" for target in targets))
        assert read_log(cli_with_each_store) == ["a", "b", "c", "b", "c"]
        assert cli_with_each_store.query_store("SELECT rewind FROM attempts WHERE attempt = 2") == [{"rewind": "b"}]

    def test_rewind_deletes_items_and_sub_runs_of_target_run_only(self, cli_with_each_store):
        cli_with_each_store.run_workflow(NESTED_FILE)
        cli_with_each_store("run", "src/flow.yaml", "--run-id", "other")
        other_run_rows = cli_with_each_store.query_store(
            "SELECT * FROM steps WHERE run_id LIKE 'other%' ORDER BY run_id, step_name"
        )
        workflow_file = copy.deepcopy(NESTED_FILE)
        workflow_file["workflows"][0]["steps"].insert(1, make_failing_step())
        cli_with_each_store.write_source(workflow_file)
        cli_with_each_store.resume_run("--rewind", "fragile", code=1)
        assert [run for run in cli_with_each_store.get_run_statuses() if run.startswith("r")] == ["r"]
        remaining_rows = cli_with_each_store.query_store("SELECT step_name FROM steps WHERE run_id LIKE 'r%'")
        assert {row["step_name"] for row in remaining_rows} == {"a", "fragile", "always/tidy"}
        assert (
            cli_with_each_store.query_store("SELECT * FROM steps WHERE run_id LIKE 'other%' ORDER BY run_id, step_name")
            == other_run_rows
        )

    def test_rewind_discards_facts_of_cleared_steps_only(self, cli):
        cli.run_workflow(
            make_workflow_file(
                make_fact_step("one", n=1), make_logging_step("show", "{{ n }}"), make_fact_step("two", n=2)
            )
        )
        cli.resume_run("--rewind", "show")
        assert read_log(cli) == ["1", "1"]

    def test_rewind_deletes_receipts_of_cleared_steps(self, cli_with_each_store):
        cli_with_each_store.run_workflow(
            make_workflow_file(make_logging_step("a/b"), make_logging_step("a", **make_serial_loop_keys(["x"])))
        )
        receipts = ["__jev__/a/b/0f", "__jev__/a/0f", "__jev__/a[x]/0f"]
        for name in receipts:
            sql = "INSERT INTO steps (run_id, workflow_name, step_name, status) VALUES ('r', 'main', ?, 'completed')"
            execute_write(cli_with_each_store, sql, name)
        cli_with_each_store.resume_run("--rewind", "a")
        assert [name for name in receipts if name in cli_with_each_store.get_steps()] == receipts[:1]

    def test_rewind_distinguishes_names_with_common_prefix(self, cli):
        cli.run_workflow(
            make_workflow_file(
                make_logging_step("b[1]", "first"),
                make_logging_step("b/c", "second"),
                make_logging_step("{b}", "third"),
                make_logging_step("b"),
            )
        )
        cli.resume_run("--rewind", "b")
        cli.resume_run("--rewind", "{b}")
        assert read_log(cli) == ["first", "second", "third", "b", "b", "third", "b"]

    @pytest.mark.parametrize(
        ("target", "message"),
        [
            ("fna", 'workflow "main" has no step "fna" (did you mean "fan"?)'),
            ("deep", 'inside workflow "leaf"; rewind to the step that calls it: "fan"'),
            ('{"workflow":"leaf","step":"deep"}', 'rewind to the step that calls it: "fan"'),
            ('{"workflow":"lead","step":"deep"}', 'workflow "lead" not found'),
            ("tidy", "is a handler"),
            ("typed[z]", 'rewind to "typed"'),
            ('{"step":', "--rewind must be"),
            ('{"stpe":"a"}', "stpe"),
        ],
    )
    def test_invalid_rewind_target_leaves_store_unchanged(self, cli, target, message):
        cli.run_workflow(NESTED_FILE)
        before = dump_store(cli)
        assert message in cli.resume_run("--rewind", "a", "--rewind", target, code=1).err
        assert dump_store(cli) == before

    def test_rewind_drops_answers_of_cleared_gates_only(self, cli_with_each_store):
        steps = [
            make_gate_step("first"),
            make_logging_step("build", "build {{ tag }}"),
            make_call_step("sub"),
            make_logging_step("ship"),
        ]
        cli_with_each_store.run_workflow(
            make_gated_workflow_file(
                *steps, workflows=[make_child_workflow(make_gate_step("second"))], vars={"tag": "v1"}
            ),
            code=75,
        )
        cli_with_each_store("approve", "r")
        cli_with_each_store.resume_run("--var", "tag=v2", code=75)
        cli_with_each_store.resume_run("--var", "approved=true")
        stderr = cli_with_each_store.resume_run("--rewind", "build", code=75).err
        assert "the rewind drops approved=true" in stderr
        assert 'the rewind keeps tag="v2", the approval of "first"' in stderr
        cli_with_each_store("approve", "r")
        cli_with_each_store.resume_run()
        assert '"second"' in cli_with_each_store.resume_run("--rewind", "sub", code=75).out
        assert '"first"' in cli_with_each_store.resume_run("--rewind", "first", code=75).out
        assert read_log(cli_with_each_store) == ["build v2", "ship", "build v2", "ship"]
        assert (
            cli_with_each_store.query_store("SELECT * FROM overrides")
            == cli_with_each_store.query_store("SELECT * FROM approvals")
            == []
        )

    def test_answer_given_with_rewind_lasts_until_next_rewind(self, cli_with_each_store):
        cli_with_each_store.run_workflow(
            make_gated_workflow_file(make_logging_step("build"), make_gate_step()), code=75
        )
        cli_with_each_store.resume_run("--rewind", "build", "--var", "approved=true")
        cli_with_each_store.resume_run("--rewind", "build", code=75)


class TestAtMostOnce:
    def test_failed_step_reruns_only_with_force(self, cli_with_each_store):
        cli_with_each_store.run_workflow(
            make_workflow_file(
                make_shell_step("migrate", "echo migrate >> log; test -e ok", at_most_once=True),
                make_logging_step("after"),
            ),
            code=1,
        )
        cli_with_each_store.write_file("ok", "")
        assert "needs --force" in cli_with_each_store.resume_run("--dry-run").out
        for _ in range(2):
            error_text = cli_with_each_store.resume_run(code=1).err
            assert "at_most_once" in error_text and error_text.rstrip().endswith("resume r --force")
        assert read_log(cli_with_each_store) == ["migrate"]
        cli_with_each_store.resume_run("--force")
        assert read_log(cli_with_each_store) == ["migrate", "migrate", "after"]

    def test_restart_does_not_rerun_step_after_crash(self, cli_with_each_store):
        kill_run(
            cli_with_each_store,
            start_run_until_logged(cli_with_each_store, make_workflow_file(make_blocking_step(at_most_once=True))),
        )
        assert "at_most_once" in cli_with_each_store("run", "src/flow.yaml", "--run-id", "r", "--resume", code=1).err
        assert read_log(cli_with_each_store) == ["held"]

    def test_unstarted_step_needs_no_force(self, cli):
        cli.run_workflow(
            make_workflow_file(make_logging_step("migrate", "{{ 6 // n }}", at_most_once=True), vars={"n": 0}), code=1
        )
        cli.resume_run("--rewind", "migrate", code=1)
        cli.resume_run("--var", "n=2")
        assert read_log(cli) == ["3"]

    def test_at_most_once_is_rejected_on_handler(self, cli):
        source = cli.write_source(
            make_workflow_file(make_failing_step(), always=[make_logging_step("notify", at_most_once=True)])
        )
        assert "at_most_once" in cli("validate", source, code=1).err

    def test_paused_call_resumes_without_force(self, cli):
        cli.run_workflow(
            make_gated_workflow_file(
                make_call_step("sub", at_most_once=True),
                workflows=[make_child_workflow(make_logging_step("a"), make_gate_step())],
            ),
            code=75,
        )
        cli.resume_run("--var", "approved=true")
        assert read_log(cli) == ["a"]

    def test_at_most_once_applies_to_each_loop_item(self, cli):
        step = make_shell_step(
            "each",
            "echo {{ item }} >> log; test {{ item }} != b",
            at_most_once=True,
            **make_serial_loop_keys(["a", "b", "c"]),
        )
        cli.run_workflow(make_workflow_file(step), code=1)
        assert '"each[b]" is at_most_once' in cli.resume_run(code=1).err
        assert read_log(cli) == ["a", "b"]

    @pytest.mark.parametrize(
        ("step", "inner"),
        [
            (make_logging_step("migrate", at_most_once=True), make_logging_step("unused")),
            (
                make_logging_step("migrate", at_most_once=True, **make_serial_loop_keys(["x"])),
                make_logging_step("unused"),
            ),
            (make_call_step("sub"), make_logging_step("migrate", at_most_once=True)),
            (
                make_call_step("migrate", at_most_once=True, **make_serial_loop_keys(["x"])),
                make_logging_step("inner", "migrate"),
            ),
        ],
        ids=["step", "item", "in a sub-run", "call"],
    )
    def test_rewind_of_started_step_requires_force(self, cli_with_each_store, step, inner):
        cli_with_each_store.run_workflow(
            make_workflow_file(
                make_logging_step("a"), step, make_logging_step("z"), workflows=[make_child_workflow(inner)]
            )
        )
        before = dump_store(cli_with_each_store)
        error_text = cli_with_each_store.resume_run("--rewind", "a", code=1).err
        assert 'step "migrate' in error_text and "--force" in error_text
        assert dump_store(cli_with_each_store) == before
        cli_with_each_store.resume_run("--rewind", "z")
        cli_with_each_store.resume_run("--rewind", "a", "--force")
        assert read_log(cli_with_each_store) == ["a", "migrate", "z", "z", "a", "migrate", "z"]


def test_step_added_to_completed_workflow_counts_as_change(cli_with_each_store):
    cli_with_each_store.run_workflow(
        make_workflow_file(
            make_call_step("pack"), make_failing_step(), workflows=[make_child_workflow(make_logging_step("zip"))]
        ),
        code=1,
    )
    cli_with_each_store.write_source(
        make_workflow_file(
            make_call_step("pack"),
            make_failing_step(),
            workflows=[make_child_workflow(make_logging_step("zip"), make_logging_step("sign"))],
        )
    )
    assert 'step "sign" of workflow "child" is new' in cli_with_each_store.resume_run(code=1).err
    cli_with_each_store.write_file("ok", "")
    cli_with_each_store.resume_run("--rewind-changed")
    cli_with_each_store.write_source(
        make_workflow_file(
            make_call_step("pack"),
            make_failing_step(),
            make_logging_step("tell"),
            workflows=[make_child_workflow(make_logging_step("zip"), make_logging_step("sign"))],
        )
    )
    cli_with_each_store.resume_run("--rewind-changed")
    assert read_log(cli_with_each_store) == ["zip", "zip", "sign", "fragile", "tell"]


@pytest.mark.parametrize(("outer", "inner"), [("outer", "renamed"), ("renamed", "pay"), ("child2", "pay")])
def test_rename_does_not_bypass_at_most_once(cli_with_each_store, outer, inner):
    def make_source(outer, inner):
        name = outer if outer == "child2" else "child"
        pay = make_shell_step(inner, "echo paid >> log; test -e ok", at_most_once=True)
        return make_workflow_file(
            make_call_step(outer, name), make_failing_step(needs="end"), workflows=[make_child_workflow(pay, name=name)]
        )

    cli_with_each_store.run_workflow(make_source("outer", "pay"), code=1)
    cli_with_each_store.write_source(make_source(outer, inner))
    cli_with_each_store.write_file("ok", "")
    assert 'but: step "pay" is at_most_once and has started, but it' in cli_with_each_store.resume_run("--dry-run").out
    assert 'step "pay" is at_most_once and has started' in cli_with_each_store.resume_run(code=1).err
    assert read_log(cli_with_each_store) == ["paid"]
    cli_with_each_store.resume_run("--force", code=1)
    cli_with_each_store.write_file("end", "")
    cli_with_each_store.resume_run()
    assert read_log(cli_with_each_store) == ["paid", "paid", "fragile"]


FOR_EACH_KEYS = {"for_each": ["a"], "as": "x"}
REPEAT_KEYS = {"repeat": {"until": True, "max": 2}}


@pytest.mark.parametrize(
    ("step_kind", "old_keys", "new_keys"),
    [
        *((step_kind, *edit) for step_kind in ("step", "call") for edit in [({}, FOR_EACH_KEYS), (FOR_EACH_KEYS, {})]),
        ("call", {}, REPEAT_KEYS),
        ("call", REPEAT_KEYS, {}),
    ],
)
def test_changed_loop_type_does_not_bypass_at_most_once(cli, step_kind, old_keys, new_keys):
    def make_source(keys):
        pay = make_shell_step(
            "pay", "echo paid >> log; test -e ok", at_most_once=True, **keys if step_kind == "step" else {}
        )
        return make_workflow_file(
            make_call_step("c", **keys if step_kind == "call" else {}), workflows=[make_child_workflow(pay)]
        )

    cli.run_workflow(make_source(old_keys), code=1)
    cli.write_source(make_source(new_keys))
    cli.write_file("ok", "")
    assert 'step "pay" is at_most_once and has started' in cli.resume_run(code=1).err
    assert read_log(cli) == ["paid"]
    cli.resume_run("--force")
    assert read_log(cli) == ["paid", "paid"]


@pytest.mark.parametrize("items", ['["skip", "b", "a"]', '["a"]'], ids=["swapped", "shortened"])
@pytest.mark.parametrize("step_kind", ["step", "call", "inner"])
def test_moved_item_does_not_bypass_at_most_once(cli, step_kind, items):
    loop = {"for_each": "items", "as": "x", "concurrency": 1, "when": "x != 'skip'"}
    pay = make_shell_step("pay", "echo {{ x }} >> log; test -e ok", at_most_once=step_kind != "call")
    step = {**pay, **loop} if step_kind == "step" else make_call_step("c", at_most_once=step_kind == "call", **loop)
    cli.run_workflow(
        make_workflow_file(step, workflows=[make_child_workflow(pay)], vars={"items": ["skip", "a", "b"]}), code=1
    )
    cli.write_file("ok", "")
    assert cli.resume_run("--var", f"items={items}", code=1).err.rstrip().endswith("--force")
    assert read_log(cli) == ["a"]
    cli.resume_run("--force")
    assert read_log(cli).count("a") == 2


@pytest.mark.parametrize("step_kind", ["step", "call"])
@pytest.mark.parametrize("invalid_keys", [{"for_each_key": "idd"}, {"for_each": "{{ 1 }}"}])
def test_loop_without_started_items_can_be_edited_without_force(cli, step_kind, invalid_keys):
    def make_source(name, **keys):
        keys = {"for_each": [{"id": 1}], "as": "x", "for_each_key": "id", "at_most_once": True, **keys}
        return make_workflow_file(
            make_logging_step(name, "pay", **keys) if step_kind == "step" else make_call_step(name, **keys),
            workflows=[make_child_workflow(make_logging_step("pay"))],
        )

    cli.run_workflow(make_source("first", **invalid_keys), code=1)
    cli.write_source(make_source("first" if "for_each_key" in invalid_keys else "second"))
    cli.resume_run()
    assert read_log(cli) == ["pay"]


def test_completed_step_with_added_loop_needs_force_only_for_rewind(cli):
    cli.run_workflow(make_workflow_file(make_logging_step("pay", at_most_once=True), make_failing_step()), code=1)
    cli.write_source(
        make_workflow_file(make_logging_step("pay", at_most_once=True, **FOR_EACH_KEYS), make_failing_step())
    )
    cli.write_file("ok", "")
    cli.resume_run()
    assert "--force" in cli.resume_run("--rewind", "pay", code=1).err
    assert read_log(cli) == ["pay", "fragile"]


def test_reverted_rename_is_detected_as_rename(cli):
    def make_source(name):
        return make_workflow_file(
            make_failing_step("start", needs="go"),
            make_logging_step(name, "pay", at_most_once=True),
            make_failing_step(),
        )

    cli.run_workflow(make_source("a"), code=1)
    cli.write_file("go", "")
    cli.write_source(make_source("b"))
    cli.resume_run(code=1)
    cli.write_source(make_source("a"))
    assert 'step "b" is at_most_once and has started' in cli.resume_run(code=1).err
    assert read_log(cli).count("pay") == 1


@pytest.mark.parametrize("edits", [[("a", FOR_EACH_KEYS)], [("b", {}), ("a", {})]], ids=["loop", "rename and revert"])
def test_force_accepts_only_current_edit(cli, edits):
    def make_source(name, keys):
        return make_workflow_file(make_shell_step(name, "echo pay >> log; false", at_most_once=True, **keys))

    cli.run_workflow(make_source("a", {}), code=1)
    for edit in edits:
        cli.write_source(make_source(*edit))
        cli.resume_run("--force", code=1)
    cli.write_source(make_source("c", {}))
    assert 'step "a" is at_most_once and has started' in cli.resume_run(code=1).err
    assert read_log(cli) == ["pay"] * (len(edits) + 1)


def test_failed_at_most_once_item_can_be_removed(cli):
    pay = make_shell_step(
        "pay", "echo {{ x }} >> log; test {{ x }} = a", at_most_once=True, concurrency=1, for_each="items"
    )
    cli.run_workflow(make_workflow_file({**pay, "as": "x"}, vars={"items": ["a", "b"]}), code=1)
    cli.resume_run("--var", 'items=["a"]')
    assert read_log(cli) == ["a", "b"]


def test_at_most_once_step_readded_under_new_name_is_detected(cli):
    cli.run_workflow(
        make_workflow_file(make_logging_step("first", "pay", at_most_once=True), make_failing_step()), code=1
    )
    cli.write_source(make_workflow_file(make_failing_step()))
    cli.resume_run(code=1)
    cli.write_source(make_workflow_file(make_logging_step("second", "pay", at_most_once=True), make_failing_step()))
    assert 'step "first" is at_most_once and has started' in cli.resume_run(code=1).err
    assert read_log(cli) == ["pay"]


def test_call_to_completed_at_most_once_step_can_be_deleted(cli):
    workflows = [make_child_workflow(make_logging_step("pay", at_most_once=True))]
    cli.run_workflow(
        make_workflow_file(
            make_call_step("a"), make_call_step("b"), make_failing_step(), make_call_step("c"), workflows=workflows
        ),
        code=1,
    )
    cli.write_source(
        make_workflow_file(make_call_step("b"), make_call_step("c"), make_logging_step("end"), workflows=workflows)
    )
    cli.resume_run()
    assert read_log(cli) == ["pay", "pay", "pay", "end"]


def test_completed_at_most_once_step_can_be_deleted(cli):
    later = make_logging_step("later", at_most_once=True)
    cli.run_workflow(
        make_workflow_file(make_logging_step("first", at_most_once=True), make_failing_step(), later), code=1
    )
    cli.write_source(make_workflow_file(later))
    cli.resume_run()
    assert read_log(cli) == ["first", "later"]


def test_dry_run_reports_invalid_answer(cli):
    cli.run_workflow(make_gated_workflow_file(make_gate_step()), code=75)
    cli("approve", "r", "--var", "approved=ture")
    assert "but: the answer from" in cli.resume_run("--dry-run").out
    assert "but:" not in cli.resume_run("--dry-run", "--var", "approved=true").out
