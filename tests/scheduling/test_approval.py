"""The approval step type, and `approve` with --reject, --comment and --step."""

import json
import time

from support.builders import (
    make_blocking_step,
    make_call_step,
    make_child_workflow,
    make_gate_step,
    make_gated_workflow_file,
    make_logging_step,
    make_serial_loop_keys,
    make_workflow_file,
)
from support.harness import wait_until
from support.stored_waits import set_remaining_seconds, start_run, stop_process, wait_for_stored_wait

PAUSE_EXIT_CODE = 75


def make_approval_step(name="review", keys=None, **params):
    return {"name": name, "type": "approval", "params": params, **(keys or {})}


def test_approval_pauses_with_its_message_and_returns_the_answer(cli_with_each_store):
    cli = cli_with_each_store
    steps = [make_approval_step(message="Ship {{ version }}?"), make_logging_step("ship", "{{ review.comment }}")]
    content = make_workflow_file(*steps, vars={"version": "1.2"})
    result = cli.run_workflow(content, "--callback", "jsonl://events", code=PAUSE_EXIT_CODE)
    for text in (result.out, cli("status", "r").out):
        assert '  approval "review"\n    Ship 1.2?\n' in text
        assert "approve r --reject" in text
    event = json.loads(cli.read_lines("events")[-1])
    assert (event["event_type"], event["step_name"], event["message"]) == ("run_paused", "review", "Ship 1.2?")
    assert "needs a --var, an approval or a rewind" in cli.resume_run(code=1).err

    assert 'approved approval "review" in r' in cli("approve", "r", "--comment", "looks good").out
    cli.resume_run()
    (answer,) = cli.query_store("SELECT * FROM approvals")
    output = cli.get_output("review")
    assert (output["approved_by"], output["comment"], output["rejected_by"]) == (answer["given_by"], "looks good", None)
    assert output["approved_at"]
    assert cli.read_lines("log") == ["looks good"]


def test_rejection_survives_a_crash_and_fails_the_step_once(cli_with_each_store):
    cli = cli_with_each_store
    steps = [make_blocking_step(when="blocks"), make_approval_step(), make_logging_step("ship")]
    cli.run_workflow(
        make_workflow_file(*steps, vars={"blocks": False}, rescue=[make_logging_step("rescued")]), code=PAUSE_EXIT_CODE
    )
    cli("approve", "r", "--reject", "--comment", "not today")
    process = cli.start_command("resume", "r", "--var", "blocks=true")
    wait_until(lambda: cli.read_lines("log") == ["held"])
    stop_process(cli, process)
    cli.write_file("go", "")

    assert ": not today" in cli.resume_run(code=1).err
    assert cli.get_steps()["review"]["error"].startswith("rejected by ")
    assert cli.read_lines("log")[-1] == "rescued"
    cli.resume_run(code=PAUSE_EXIT_CODE)
    cli.resume_run("--var", "blocks=false", code=PAUSE_EXIT_CODE)
    cli("approve", "r")
    cli.resume_run()
    assert cli.read_lines("log")[-2:] == ["rescued", "ship"]


def test_rejection_fails_a_plain_gate_once(cli):
    cli.run_workflow(make_gated_workflow_file(make_gate_step(), make_logging_step("ship")), code=PAUSE_EXIT_CODE)
    assert "cannot have --reject" in cli("approve", "r", "--reject", "--var", "approved=true", code=1).err
    assert 'rejected gate "gate" in r' in cli("approve", "r", "--reject").out
    assert "rejected by" in cli.resume_run("--var", "approved=true", code=1).err
    cli.resume_run("--var", "approved=false", code=PAUSE_EXIT_CODE)
    assert cli.read_lines("log") == []
    cli("approve", "r", "--comment", "token abcd1234efgh5678", env={"API_TOKEN": "abcd1234efgh5678"})
    cli.resume_run()
    assert cli.get_output("gate")["comment"] == "token <secret:API_TOKEN>"


def test_retries_do_not_request_approval_after_rejection_or_expiry(cli):
    retry = {"retry": {"attempts": 2, "delay": 0.01}}
    child = make_child_workflow(make_approval_step(keys=retry, expires_after="1h"))
    cli.run_workflow(make_workflow_file(make_call_step("call", **retry), workflows=[child]), code=PAUSE_EXIT_CODE)
    cli("approve", "r", "--reject")
    assert "rejected by" in cli.resume_run(code=1).err
    cli.resume_run(code=PAUSE_EXIT_CODE)
    set_remaining_seconds(cli, "review", -1, run="r-call")
    assert "expired after 3600s" in cli.resume_run(code=1).err


def test_expiry_refuses_late_answers_and_keeps_early_ones(cli_with_each_store):
    cli = cli_with_each_store
    result = cli.run_workflow(make_workflow_file(make_approval_step(expires_after="1h")), code=PAUSE_EXIT_CODE)
    assert "(expires at " in result.out
    wait = wait_for_stored_wait(cli, "review")
    cli.resume_run("--var", "unrelated=1", code=PAUSE_EXIT_CODE)
    assert wait_for_stored_wait(cli, "review", attempt=2) == wait

    set_remaining_seconds(cli, "review", -1)
    assert "can no longer be answered" in cli("approve", "r", code=1).err
    assert "expired after 3600s" in cli.resume_run("--dry-run").out
    assert cli.get_statuses() == {"review": "paused"}
    assert "expired after 3600s without an answer" in cli.resume_run(code=1).err

    resume_time = time.time()
    cli.resume_run(code=PAUSE_EXIT_CODE)
    assert wait_for_stored_wait(cli, "review", attempt=4)["deadline"] >= resume_time + 3600
    cli("approve", "r")
    set_remaining_seconds(cli, "review", -1)
    cli.resume_run()
    assert cli.get_statuses() == {"review": "completed"}


def test_wait_flag_wakes_at_expiry_and_on_a_rejection(cli_with_each_store):
    cli = cli_with_each_store
    optional = make_approval_step("optional", {"ignore_errors": True}, expires_after=0.3)
    process = start_run(cli, make_workflow_file(optional, make_approval_step(expires_after="1h")), "--wait")
    wait_for_stored_wait(cli, "review", attempt=2)
    assert cli.get_steps()["optional"]["error"] == "expired after 0.3s without an answer"
    cli("approve", "r", "--reject")
    assert "rejected by" in cli.finish_command(process, code=1).err


def test_items_are_answered_separately(cli):
    keys = {**make_serial_loop_keys(["a", "b", "c"]), "ignore_errors": True}
    result = cli.run_workflow(make_workflow_file(make_approval_step(keys=keys)), code=PAUSE_EXIT_CODE)
    assert "--step NAME" in result.out
    assert 'does not wait at a step "reviwe"' in cli("approve", "r", "--step", "reviwe", code=1).err
    cli("approve", "r", "--step", "review[b]", "--reject")
    for _ in range(2):
        assert 'approval "review[b]" in r stays rejected' in cli("approve", "r", "--step", "review").out
    cli.resume_run()
    assert [cli.get_output(f"review[{key}]").get("failed") for key in "abc"] == [None, True, None]


def test_approval_fails_in_a_handler(cli):
    result = cli.run_workflow(make_workflow_file(make_logging_step("work"), always=[make_approval_step()]), code=1)
    assert "an approval may not pause in a rescue or always handler" in result.err


def test_secrets_in_message_and_comment_are_neither_stored_nor_shown(cli):
    secret = "abcd1234efgh5678"
    steps = [
        make_approval_step(message="Use {{ api_token }}?"),
        make_approval_step("second"),
        make_logging_step("ship", "{{ review.comment }}"),
    ]
    env = {"MARKOV_VAR_api_token": secret}
    results = [cli.run_workflow(make_workflow_file(*steps, vars={"api_token": ""}), env=env, code=PAUSE_EXIT_CODE)]
    results.append(cli("status", "r"))
    cli("approve", "r", "--comment", "key zyxw9876vuts5432", env={"OTHER_TOKEN": "zyxw9876vuts5432"})
    stored_rows = cli.query_store("SELECT * FROM steps") + cli.query_store("SELECT * FROM approvals")
    assert all("Use <secret:api_token>?" in result.out for result in results)
    assert secret not in str(stored_rows) and "zyxw" not in str(stored_rows)
    cli.resume_run(env=env, code=PAUSE_EXIT_CODE)
    cli("approve", "r")
    cli.resume_run(env=env)  # replays the comment, in a process that does not have OTHER_TOKEN
    assert cli.read_lines("log") == ["key <secret:OTHER_TOKEN>"]
