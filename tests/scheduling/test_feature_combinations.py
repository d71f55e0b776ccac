"""Up-to-date checks combined with rollbacks, approvals, calls and secrets, and locks combined with rates."""

from datetime import datetime

import pytest

from support.builders import (
    make_call_step,
    make_failing_step,
    make_logging_step,
    make_loop_keys,
    make_shell_step,
    make_workflow,
    make_workflow_file,
)
from support.interruption import read_log
from support.secret_checks import generate_secret

CHECK = make_logging_step("check", sources=["input"])
APPROVAL = {"name": "review", "type": "approval"}
UP = make_logging_step("up")
DOWN = make_logging_step("down", undoes="up")


def pause_and_edit_source(cli, source):
    cli.write_file("input", "first")
    cli.run_workflow(source, code=75)
    cli("approve", "r")
    cli.write_file("input", "second")


def test_changed_source_discards_unused_approval(cli_with_each_store):
    cli = cli_with_each_store
    pause_and_edit_source(cli, make_workflow_file(CHECK, APPROVAL, make_logging_step("publish")))
    cli.resume_run(code=75)
    assert read_log(cli) == ["check", "check"]
    cli("approve", "r")
    cli.resume_run()
    assert read_log(cli) == ["check", "check", "publish"]


def test_changed_source_does_not_reset_step_that_awaits_its_undo_handler(cli):
    pause_and_edit_source(cli, make_workflow_file(CHECK, UP, APPROVAL, rescue=[DOWN]))
    assert 'step "up" run again before its handler has undone it' in cli.resume_run(code=1).err
    assert cli.get_statuses()["up"] == "completed"
    cli.resume_run("--force", code=75)
    assert read_log(cli) == ["check", "up", "check", "up"]


def test_descendant_of_undone_step_is_not_cached_in_next_run(cli):
    cli.write_file("input", "")
    cli.run_workflow(make_workflow_file(UP, CHECK, make_failing_step("last"), rescue=[DOWN]), code=1)
    cli.write_file("ok", "")
    cli("run", "src/flow.yaml")
    assert read_log(cli) == ["up", "check", "down", "up", "check", "last"]


@pytest.mark.parametrize("keys", [{"sources": ["input"]}, {"artifacts": {"data": {"path": "input", "format": "text"}}}])
def test_call_is_not_cached_if_inner_step_reads_other_files(cli, keys):
    cli.write_file("outer", "")
    cli.write_file("input", "first")
    child = make_workflow("child", make_logging_step("inner", **keys))
    cli.run_workflow(make_workflow_file(make_call_step("call", sources=["outer"]), workflows=[child]))
    cli.write_file("input", "second")
    cli("run", "src/flow.yaml")
    assert read_log(cli) == ["inner", "inner"]


def test_source_modified_during_step_emits_warning(cli):
    cli.write_file("input", "first")
    result = cli.run_workflow(make_workflow_file(make_shell_step("edit", "echo second > input", sources=["input"])))
    assert 'step "edit": input changed while it ran' in result.err


def test_secret_in_source_path_is_not_stored(cli):
    secret = generate_secret("path")
    cli.write_file(f"{secret}.txt", "")
    step = make_shell_step("read", "true", sources=["{{ api_token }}.txt"])
    cli.run_workflow(make_workflow_file(step), "--var", f"api_token={secret}")
    sources_json = cli.get_steps()["read"]["sources_json"]
    assert "secret:api_token" in sources_json and secret not in sources_json


def test_items_queued_for_lock_still_obey_rate(cli):
    holder = make_shell_step("holder", "touch held; sleep 1", lock="shared")
    is_held = {"name": "is_held", "needs": [], "type": "wait_for", "params": {"file": "held", "interval": "10ms"}}
    loop = make_shell_step("loop", "true", needs=["is_held"], lock="shared", rate="4/s", **make_loop_keys([1, 2, 3]))
    cli.run_workflow(make_workflow_file(holder, is_held, loop))
    times = [datetime.fromisoformat(row["started_at"]) for key, row in cli.get_steps().items() if "[" in key]
    assert (max(times) - min(times)).total_seconds() >= 0.25


def test_unknown_step_in_needs_gives_one_error(cli):
    reader = make_shell_step("b", "echo {{ build.stdout }}", needs=["biuld"])
    result = cli("validate", cli.write_source(make_workflow_file(make_shell_step("build", "true"), reader)), code=1)
    assert result.err.count("Error:") == 1 and 'has no step "biuld"' in result.err
