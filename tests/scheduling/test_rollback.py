"""Handlers with `undoes`: when they run, which names are in their scope, and how undone steps are re-executed."""

import pytest

from support.builders import (
    APPROVAL_RULE,
    make_blocking_step,
    make_call_step,
    make_fact_step,
    make_failing_step,
    make_gate_step,
    make_logging_step,
    make_loop_keys,
    make_serial_loop_keys,
    make_shell_step,
    make_wait_script,
    make_workflow,
    make_workflow_file,
)
from support.harness import wait_until
from support.interruption import kill_run, read_log, start_run_until_logged
from support.secret_checks import (
    ALL_OUTPUT_FLAGS,
    assert_no_secrets,
    collect_stored_text,
    generate_secret,
)

UP = make_logging_step("up")
DOWN = make_logging_step("down", undoes="up")
CHECK = make_failing_step("check")  # fails until the file `ok` exists
FAILING_DOWN = make_failing_step("down", needs="fixed", undoes="up")
CHECK_FAILING_ONCE = make_shell_step("check", "test -e ok || { touch ok; exit 1; }")
RETRY_ONCE = {"attempts": 2, "delay": 0}


def create_files(cli, *names):
    for name in names:
        cli.write_file(name, "")


def resume_to_completion(cli, *args, **options):
    """Remove the causes of all failures, resume the run, and return the lines that the resume logged."""
    line_count = len(read_log(cli))
    create_files(cli, "ok", "fixed", "go")
    cli.resume_run(*args, **options)
    return read_log(cli)[line_count:]


# ---- Plain steps -----------------------------------------------------------------------------------------------------


def test_undone_step_and_its_descendants_are_pending_and_run_again(cli_with_each_store):
    cli = cli_with_each_store
    source = make_workflow_file(
        make_logging_step("before"),
        make_shell_step("migrate", "touch table"),
        make_logging_step("seed"),
        CHECK_FAILING_ONCE,
        rescue=[make_shell_step("roll_back", "rm table", undoes="migrate")],
    )
    cli.run_workflow(source, code=1)
    assert not (cli.dir / "table").exists()
    expected = {"migrate": "pending", "seed": "pending", "check": "failed", "rescue/roll_back": "completed"}
    assert cli.get_statuses() == {"before": "completed", **expected}
    assert cli.get_steps()["migrate"]["undone_by"] == "rescue/roll_back"
    assert resume_to_completion(cli) == ["seed"]
    assert (cli.dir / "table").exists()
    assert cli.get_statuses() == dict.fromkeys(["before", "migrate", "seed", "check"], "completed")


def test_handler_is_skipped_unless_its_step_completed(cli):
    steps = [
        make_logging_step("skipped", when="false"),
        make_shell_step("ignored", "exit 1", ignore_errors=True),
        CHECK,
        make_logging_step("unreached"),
    ]
    handlers = [make_logging_step(f"undo_{step['name']}", undoes=step["name"]) for step in steps]
    cli.run_workflow(make_workflow_file(*steps, rescue=handlers), code=1)
    assert read_log(cli) == []
    assert resume_to_completion(cli) == ["check", "unreached"]


def test_only_reset_steps_get_new_idempotency_keys_in_each_rollback(cli):
    def make_key_step(name, then="true", **keys):
        return make_shell_step(name, f"echo $MARKOV_IDEMPOTENCY_KEY >> {name}.keys; {then}", **keys)

    source = make_workflow_file(
        make_key_step("up"),
        make_call_step("call"),
        make_key_step("other", then="test -e ok", needs=[]),
        rescue=[make_key_step("down", undoes="up")],
        workflows=[make_workflow("child", make_key_step("inner"))],
    )
    cli.run_workflow(source, "--forks", 1, code=1)
    cli.resume_run(code=1)
    resume_to_completion(cli)
    keys = {path.stem: path.read_text().split() for path in cli.dir.glob("*.keys")}
    run_and_key_counts = {name: (len(values), len(set(values))) for name, values in keys.items()}
    assert run_and_key_counts == {"up": (3, 3), "inner": (3, 3), "down": (2, 2), "other": (3, 1)}


def test_rollback_in_a_graph_keeps_other_branches(cli):
    source = make_workflow_file(UP, make_logging_step("docs", needs=[], at_most_once=True), CHECK, rescue=[DOWN])
    cli.run_workflow(source, code=1)
    assert cli.get_statuses()["docs"] == "completed"
    assert resume_to_completion(cli) == ["up", "check"]


def test_false_condition_undoes_nothing(cli):
    cli.run_workflow(make_workflow_file(UP, CHECK, rescue=[{**DOWN, "when": "markov_error.step == 'other'"}]), code=1)
    assert cli.get_statuses()["up"] == "completed"
    assert resume_to_completion(cli) == ["check"]


def test_handler_reads_the_result_of_its_step_even_if_the_register_was_reused(cli):
    source = make_workflow_file(
        make_shell_step("up", "printf first", register="made"),
        make_shell_step("later", "printf second", register="made"),
        CHECK,
        rescue=[make_logging_step("down", "{{ made.stdout }}", undoes="up")],
    )
    cli.run_workflow(source, code=1)
    assert read_log(cli) == ["first"]


def test_handler_with_its_own_loop_undoes_its_step(cli):
    handler = make_logging_step("down", "down {{ item }}", undoes="up", **make_serial_loop_keys([1, 2]))
    cli.run_workflow(make_workflow_file(UP, CHECK, rescue=[handler]), code=1)
    assert read_log(cli) == ["up", "down 1", "down 2"]
    assert resume_to_completion(cli) == ["up", "check"]


def test_signal_rolls_back_and_the_resume_applies_the_step_again(cli):
    process = start_run_until_logged(cli, make_workflow_file(UP, make_blocking_step(), rescue=[DOWN]))
    process.terminate()
    assert cli.finish_command(process, None).code != 0
    assert read_log(cli) == ["up", "held", "down"]
    assert resume_to_completion(cli) == ["up", "held", "held-end"]


def test_crash_before_the_handlers_undoes_nothing(cli):
    kill_run(cli, start_run_until_logged(cli, make_workflow_file(UP, make_blocking_step(), rescue=[DOWN])))
    assert not {"up", "down"} & set(resume_to_completion(cli))


def test_descendant_gate_pauses_again_after_rollback(cli):
    source = make_workflow_file(
        UP, make_gate_step(), CHECK, rescue=[DOWN], rules=[APPROVAL_RULE], vars={"approved": False}
    )
    cli.run_workflow(source, code=75)
    assert read_log(cli) == ["up"]
    cli("approve", "r")
    cli.resume_run(code=1)
    cli.resume_run(code=75)
    assert read_log(cli) == ["up", "down", "up"]


def test_undone_step_with_sources_is_not_served_from_the_cache(cli):
    cli.write_file("schema.sql", "")
    source = make_workflow_file({**UP, "sources": ["schema.sql"]}, CHECK, rescue=[DOWN])
    cli.run_workflow(source, code=1)
    cli("run", "src/flow.yaml", "--run-id", "second", code=1)
    assert read_log(cli) == ["up", "down", "up", "down"]
    assert resume_to_completion(cli) == ["up", "check"]


# ---- Clean-up in `always` --------------------------------------------------------------------------------------------


def test_clean_up_after_a_failure_makes_the_step_run_again(cli):
    cli.run_workflow(make_workflow_file(UP, CHECK, always=[DOWN]), code=1)
    assert resume_to_completion(cli) == ["up", "check", "down"]
    assert set(cli.get_statuses().values()) == {"completed"}


def test_clean_up_after_completed_steps_is_not_repeated(cli_with_each_store):
    cli = cli_with_each_store
    cli.run_workflow(make_workflow_file(UP, always=[DOWN, CHECK]), code=1)
    row = cli.get_steps()["up"]
    assert (row["status"], row["undone_by"]) == ("completed", "always/down")
    assert resume_to_completion(cli) == ["check"]


def test_rewind_after_a_success_redoes_the_cleaned_up_step_and_runs_no_rescue_step(cli):
    rescue = [make_logging_step("roll_back", undoes="migrate")]
    steps = [make_logging_step("migrate"), UP, make_logging_step("use")]
    cli.run_workflow(make_workflow_file(*steps, rescue=rescue, always=[DOWN]))
    assert resume_to_completion(cli, "--rewind", "use") == ["up", "use", "down"]


def test_clean_up_keeps_its_order_after_a_crash_between_handlers(cli):
    always = [make_logging_step("stop", undoes="start"), make_blocking_step(), DOWN]
    kill_run(cli, start_run_until_logged(cli, make_workflow_file(UP, make_logging_step("start"), always=always)))
    assert resume_to_completion(cli)[-2:] == ["held-end", "down"]
    assert read_log(cli).count("stop") == 1


# ---- Unfinished handlers ---------------------------------------------------------------------------------------------


def test_failed_handler_runs_before_any_step_until_it_succeeds(cli):
    cli.run_workflow(make_workflow_file(UP, CHECK, rescue=[FAILING_DOWN]), code=1)
    create_files(cli, "ok")
    cli.resume_run(code=1)
    assert read_log(cli) == ["up"]
    assert resume_to_completion(cli) == ["down", "up", "check"]


def test_killed_handler_has_marked_step_undone_and_keeps_idempotency_key(cli_with_each_store):
    cli = cli_with_each_store
    script = f"echo $MARKOV_IDEMPOTENCY_KEY >> keys; echo held >> log; {make_wait_script('test -e go')}"
    rescue = [
        make_logging_step("unseed", undoes="seed"),
        make_shell_step("drop", script, undoes="up"),
        make_logging_step("down", undoes="up"),
    ]
    kill_run(cli, start_run_until_logged(cli, make_workflow_file(UP, make_logging_step("seed"), CHECK, rescue=rescue)))
    assert (cli.get_statuses()["up"], cli.get_statuses()["rescue/drop"]) == ("pending", "running")
    assert resume_to_completion(cli) == ["held", "down", "up", "seed", "check"]
    first_key, second_key = cli.read_lines("keys")
    assert first_key == second_key


def test_resumed_handler_reads_stored_results_and_failure(cli):
    text = "{{ up.stdout }} {{ zone }} {{ check.stdout }} {{ markov_error.step }}"
    source = make_workflow_file(
        make_shell_step("up", "printf made"),
        make_fact_step("pick", zone="eu"),
        make_shell_step("check", "printf partial; test -e ok"),
        rescue=[make_failing_step("down", text, needs="fixed", undoes="up")],
    )
    cli.run_workflow(source, code=1)
    assert resume_to_completion(cli) == ["made eu partial check"]


def test_begun_handler_is_finished_even_if_its_condition_is_now_false(cli):
    source = make_workflow_file(UP, CHECK, rescue=[{**FAILING_DOWN, "when": "cleans"}], vars={"cleans": True})
    cli.run_workflow(source, code=1)
    assert resume_to_completion(cli, "--var", "cleans=false") == ["down", "up", "check"]


def test_override_applies_to_the_new_execution_and_not_to_the_stored_result(cli):
    source = make_workflow_file(
        make_shell_step("up", "echo up {{ version }} >> log; printf {{ version }}"),
        CHECK,
        rescue=[make_failing_step("down", "down {{ up.stdout }}", needs="fixed", undoes="up")],
        vars={"version": 1},
    )
    cli.run_workflow(source, code=1)
    assert resume_to_completion(cli, "--var", "version=2") == ["down 1", "up 2", "check"]


def test_call_handler_continues_from_its_failed_step(cli):
    child = make_workflow(
        "child", make_logging_step("stop"), make_failing_step("drop", "drop {{ up.stdout }}", "fixed")
    )
    steps = [make_shell_step("up", "printf made"), CHECK]
    cli.run_workflow(
        make_workflow_file(*steps, rescue=[make_call_step("down", undoes="up")], workflows=[child]), code=1
    )
    assert resume_to_completion(cli) == ["drop made", "check"]
    assert cli.get_run_statuses() == {"r": "completed"}


def test_removed_handler_still_makes_its_step_run_again(cli):
    cli.run_workflow(make_workflow_file(UP, CHECK, rescue=[FAILING_DOWN]), code=1)
    cli.write_source(make_workflow_file(UP, CHECK))
    assert resume_to_completion(cli) == ["up", "check"]
    assert cli.get_statuses() == {"up": "completed", "check": "completed"}


@pytest.mark.parametrize("is_nested", [False, True])
def test_rewind_over_an_unfinished_handler_needs_force(cli, is_nested):
    source = make_workflow_file(UP, CHECK, rescue=[FAILING_DOWN])
    if is_nested:
        source = make_workflow_file(make_call_step("up"), workflows=[{**source["workflows"][0], "name": "child"}])
    cli.run_workflow(source, code=1)
    assert 'handler "down" has not finished undoing "up"' in cli.resume_run("--rewind", "up", code=1).err
    assert resume_to_completion(cli, "--rewind", "up", "--force") == ["up", "check"]


# ---- Loops -----------------------------------------------------------------------------------------------------------


def make_loop_source(form, *handlers, command="true", items=("a", "b", "c")):
    """A serial loop `up` over `items`, each of which runs `command` and registers `made`, followed by CHECK."""
    keys = {**make_loop_keys("items"), "concurrency": 1, **({"for_each_key": "."} if "keyed" in form else {})}
    step = make_shell_step("up", f"{command}; echo up {{{{ item }}}} >> log; printf id-{{{{ item }}}}", register="made")
    loop = make_call_step("up", **keys) if "call" in form else {**step, **keys}
    workflows = [make_workflow("child", {**step, "name": "inner"})] if "call" in form else []
    return make_workflow_file(loop, CHECK, rescue=list(handlers), workflows=workflows, vars={"items": list(items)})


@pytest.mark.parametrize("form", ["typed", "call-keyed"])
def test_handler_runs_for_each_completed_item_newest_first(cli_with_each_store, form):
    cli = cli_with_each_store
    handler = make_logging_step("down", "down {{ item }} {{ made.stdout }}", undoes="up")
    cli.run_workflow(make_loop_source(form, handler, command="test {{ item }} != c || test -e ok"), code=1)
    assert read_log(cli) == ["up a", "up b", "down b id-b", "down a id-a"]
    assert resume_to_completion(cli) == ["up a", "up b", "up c", "check"]


@pytest.mark.parametrize("form", ["typed", "typed-keyed", "call", "call-keyed"])
def test_loop_handler_stops_at_a_failure_and_continues_with_the_stored_items(cli, form):
    command = "test {{ item }} != b || test -e fixed; echo down {{ item }} {{ made.stdout }} >> log"
    cli.run_workflow(make_loop_source(form, make_shell_step("down", command, undoes="up")), code=1)
    assert read_log(cli)[3:] == ["down c id-c"]
    assert resume_to_completion(cli, "--var", 'items=["z"]') == ["down b id-b", "down a id-a", "up z", "check"]


@pytest.mark.parametrize("form", ["typed-keyed", "call"])
def test_only_items_whose_condition_holds_are_undone_and_run_again(cli, form):
    handler = make_logging_step("down", "down {{ item }}", undoes="up", when="item == 'b'")
    cli.run_workflow(make_loop_source(form, handler), code=1)
    assert read_log(cli)[3:] == ["down b"]
    assert resume_to_completion(cli) == ["up b", "check"]


@pytest.mark.parametrize("form", ["typed", "call-keyed"])
def test_call_handler_undoes_each_item_and_continues_within_an_item(cli, form):
    source = make_loop_source(form, make_call_step("down", "remove", undoes="up"), items="ab")
    steps = [make_logging_step("stop", "stop {{ item }}"), make_failing_step("drop", "drop {{ made.stdout }}", "fixed")]
    source["workflows"].append(make_workflow("remove", *steps))
    cli.run_workflow(source, code=1)
    assert read_log(cli)[2:] == ["stop b"]
    assert resume_to_completion(cli) == ["drop id-b", "stop a", "drop id-a", "up a", "up b", "check"]


@pytest.mark.parametrize("form", ["typed", "call"])
def test_handler_added_between_attempts_undoes_earlier_items(cli, form):
    cli.run_workflow(make_loop_source(form, items="ab"), code=1)
    handler = make_logging_step("down", "down {{ item }} {{ made.stdout }}", undoes="up")
    cli.write_source(make_loop_source(form, handler, items="ab"))
    cli.resume_run(code=1)
    assert read_log(cli)[2:] == ["down b id-b", "down a id-a"]
    assert resume_to_completion(cli) == ["up a", "up b", "check"]


@pytest.mark.parametrize("form", ["typed", "call"])
def test_rewind_after_a_success_repeats_only_the_items_that_were_cleaned_up(cli, form):
    source = make_loop_source(form)
    source["workflows"][0]["steps"][0]["at_most_once"] = True
    source["workflows"][0]["always"] = [make_logging_step("down", "down {{ item }}", undoes="up", when="item == 'b'")]
    create_files(cli, "ok")
    cli.run_workflow(source)
    assert set(cli.get_statuses().values()) <= {"completed", "skipped"}
    assert resume_to_completion(cli, "--rewind", "check", "--rewind-changed") == ["up b", "check", "down b"]


def test_items_are_undone_in_reverse_order_of_completion_not_of_the_list(cli):
    script = f"echo held >> log; test {{{{ item }}}} = b || {{ {make_wait_script('test -e go')}; }}"
    handler = make_logging_step("down", "down {{ item }}", undoes="up")
    source = make_workflow_file(make_shell_step("up", script, **make_loop_keys(["a", "b"])), CHECK, rescue=[handler])
    process = start_run_until_logged(cli, source)
    wait_until(lambda: cli.get_statuses().get("up[1]") == "completed")
    create_files(cli, "go")
    cli.finish_command(process, 1)
    assert read_log(cli)[2:] == ["down a", "down b"]


# ---- Sub-workflows ---------------------------------------------------------------------------------------------------


def test_retry_of_a_call_finishes_the_handler_and_applies_the_step_again(cli):
    handler = make_shell_step("down", "echo down >> log; test -e fixed || { touch fixed; exit 1; }", undoes="up")
    child = make_workflow("child", make_logging_step("before"), UP, CHECK_FAILING_ONCE, rescue=[handler])
    cli.run_workflow(make_workflow_file(make_call_step("call", retry=RETRY_ONCE), workflows=[child]))
    assert read_log(cli) == ["before", "up", "down", "down", "up"]


def test_nested_rollbacks_finish_innermost_first(cli):
    source = make_workflow_file(
        make_logging_step("create"),
        make_call_step("call"),
        rescue=[make_failing_step("destroy", needs="fixed", undoes="create")],
        workflows=[make_workflow("child", make_logging_step("before"), UP, CHECK, rescue=[FAILING_DOWN])],
    )
    cli.run_workflow(source, code=1)
    assert resume_to_completion(cli) == ["down", "destroy", "create", "before", "up", "check"]


def test_branch_handler_finishes_first_and_reads_only_ancestor_names(cli):
    handler = make_failing_step("down", "down {{ region }} {{ item }}", needs="fixed", undoes="up")
    source = make_workflow_file(
        make_fact_step("pick", region="eu"),
        make_logging_step("early", when="is_enabled"),
        make_call_step("call", needs=[], **make_loop_keys(["a"])),
        workflows=[make_workflow("child", UP, CHECK, rescue=[handler])],
        vars={"region": "us", "is_enabled": False},
    )
    cli.run_workflow(source, "--forks", 1, code=1)
    assert resume_to_completion(cli, "--var", "is_enabled=true") == ["down us a", "early", "up", "check"]


def test_failed_item_of_a_loop_rolls_back_and_repeats_only_its_own_steps(cli):
    child = make_workflow(
        "child",
        make_logging_step("up", "up {{ item }}"),
        make_shell_step("check", "test {{ item }} = a || test -e ok"),
        rescue=[make_logging_step("down", "down {{ item }}", undoes="up")],
    )
    call = make_call_step("each", **make_serial_loop_keys(["a", "b"]))
    cli.run_workflow(make_workflow_file(call, workflows=[child]), code=1)
    assert read_log(cli) == ["up a", "up b", "down b"]
    assert resume_to_completion(cli) == ["up b"]


def test_rollback_within_a_round_repeats_only_that_round(cli):
    child = make_workflow(
        "child",
        make_logging_step("up", "up {{ index }}"),
        make_shell_step("check", "test {{ index }} = 0 || test -e ok"),
        rescue=[make_failing_step("down", "down {{ index }}", needs="fixed", undoes="up")],
    )
    call = make_call_step("rounds", vars={"index": "{{ repeat.index }}"}, repeat={"until": "index == 1", "max": 3})
    cli.run_workflow(make_workflow_file(call, workflows=[child]), code=1)
    assert resume_to_completion(cli) == ["down 1", "up 1"]


def test_undone_repeat_starts_from_its_first_round(cli):
    call = make_call_step("up", vars={"index": "{{ repeat.index }}"}, repeat={"until": "index == 1", "max": 3})
    child = make_workflow("child", make_logging_step("round", "round {{ index }}"))
    handler = make_logging_step("down", "down {{ up.count }}", undoes="up")
    cli.run_workflow(make_workflow_file(call, CHECK, rescue=[handler], workflows=[child]), code=1)
    assert read_log(cli) == ["round 0", "round 1", "down 2"]
    assert resume_to_completion(cli) == ["round 0", "round 1", "check"]


# ---- at_most_once ----------------------------------------------------------------------------------------------------

PAY = make_logging_step("pay", at_most_once=True)
PAYING_WORKFLOW = make_workflow("paying", PAY)
PAYING_STEPS = pytest.mark.parametrize(
    "paying_step",
    [PAY, {**PAY, **make_loop_keys([1])}, make_call_step("pay", "paying")],
    ids=["step", "loop", "call"],
)


@PAYING_STEPS
def test_undone_at_most_once_step_runs_again_on_retry_and_resume(cli, paying_step):
    child = make_workflow("child", paying_step, CHECK, rescue=[make_logging_step("refund", undoes="pay")])
    call = make_call_step("call", retry=RETRY_ONCE)
    cli.run_workflow(make_workflow_file(call, workflows=[child, PAYING_WORKFLOW]), code=1)
    assert read_log(cli) == ["pay", "refund", "pay", "refund"]
    assert resume_to_completion(cli) == ["pay", "check"]


@PAYING_STEPS
def test_at_most_once_descendant_prevents_the_retry_and_needs_force(cli, paying_step):
    source = make_workflow_file(
        make_call_step("call", retry=RETRY_ONCE),
        rescue=[make_logging_step("alert")],
        workflows=[make_workflow("child", UP, paying_step, CHECK, rescue=[DOWN]), PAYING_WORKFLOW],
    )
    assert 'step "call" is not retried' in cli.run_workflow(source, code=1).err
    assert "--force" in cli.resume_run(code=1).err
    assert read_log(cli) == ["up", "pay", "down", "alert"]
    assert resume_to_completion(cli, "--force") == ["up", "pay", "check"]


def test_at_most_once_step_in_an_undone_call_does_not_block_an_outer_reset(cli):
    refund = make_logging_step("refund", undoes="pay")
    child = make_workflow("child", make_call_step("pay", "paying"), CHECK, rescue=[refund])
    source = make_workflow_file(UP, make_call_step("call"), rescue=[DOWN], workflows=[child, PAYING_WORKFLOW])
    cli.run_workflow(source, code=1)
    assert resume_to_completion(cli) == ["up", "pay", "check"]


# ---- Secrets ---------------------------------------------------------------------------------------------------------

SECRET = generate_secret("rollback")
ROTATED_SECRET = generate_secret("rotated")
SAVE_ITEM = make_shell_step("down", "echo {{ item }}; test -e fixed; echo {{ item }} > undone", undoes="up")


def test_input_secret_in_an_item_is_neither_stored_nor_shown(cli):
    loop = make_shell_step("up", "echo {{ item }}", **make_loop_keys(["user:{{ api_token }}"]))
    environment = {"MARKOV_VAR_api_token": SECRET}
    source = make_workflow_file(loop, CHECK, rescue=[SAVE_ITEM], vars={"api_token": ""})
    first = cli.run_workflow(source, *ALL_OUTPUT_FLAGS, env=environment, code=1)
    stored_text = collect_stored_text(cli)
    create_files(cli, "ok", "fixed")
    second = cli.resume_run(*ALL_OUTPUT_FLAGS, env=environment)
    assert cli.read_lines("undone") == [f"user:{SECRET}"]
    texts = [first.out, first.err, second.out, second.err, cli.read_file("events.jsonl"), stored_text]
    assert_no_secrets("\n".join(texts), SECRET)


def test_secret_output_of_a_pending_step_stays_masked_and_is_not_copied_to_item_json(cli):
    cli.write_file("vault", SECRET)
    source = make_workflow_file(
        make_shell_step("issue", "cat vault", secret=["stdout"]),
        make_shell_step("up", "true", **make_loop_keys("[issue.stdout]")),
        CHECK,
        rescue=[SAVE_ITEM, make_logging_step("revoke", undoes="issue")],
    )
    results = [cli.run_workflow(source, *ALL_OUTPUT_FLAGS, code=1), cli("status", "r", "--steps", "--json")]
    results.append(cli("logs", "r"))
    assert cli.get_statuses()["issue"] == "pending"
    assert cli.get_steps()["up[0]"]["item_json"] is None
    create_files(cli, "ok", "fixed")
    results.append(cli.resume_run(*ALL_OUTPUT_FLAGS))
    assert cli.read_lines("undone") == [SECRET]
    assert_no_secrets("".join(result.out + result.err for result in results) + cli.read_file("events.jsonl"), SECRET)


@pytest.mark.parametrize("form", ["output", "item", "call"])
def test_rotated_secret_in_a_pending_result_matters_only_until_the_handler_has_finished(cli, form):
    encoded = "{{ api_token | b64encode }}"
    step = {
        "output": make_shell_step("up", f"echo {encoded}"),
        "item": make_shell_step("up", "true {{ item }}", **make_loop_keys([encoded])),
        "call": make_call_step("up"),
    }[form]
    child = make_workflow("child", make_shell_step("inner", f"echo {encoded}", register="made"))
    source = make_workflow_file(step, CHECK, rescue=[FAILING_DOWN], workflows=[child], vars={"api_token": ""})
    old, new = ({"MARKOV_VAR_api_token": secret} for secret in (SECRET, ROTATED_SECRET))
    cli.run_workflow(source, env=old, code=1)
    create_files(cli, "fixed")
    assert 'the old api_token occurs, encoded, in what step "up" stored' in cli.resume_run(env=new, code=1).err
    cli.resume_run(env=old, code=1)
    assert read_log(cli) == ["down", "down"]
    assert resume_to_completion(cli, env=new) == ["check"]


def test_skipped_step_stays_skipped_after_cleanup_of_completed_steps(cli):
    steps = [UP, make_logging_step("optional", when="is_enabled")]
    source = make_workflow_file(*steps, always=[DOWN, make_failing_step("notify")], vars={"is_enabled": False})
    cli.run_workflow(source, code=1)
    assert resume_to_completion(cli, "--var", "is_enabled=true") == ["notify"]
    assert resume_to_completion(cli, "--rewind", "optional") == ["up", "optional", "down", "notify"]
