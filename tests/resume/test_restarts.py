"""`run --resume` and `--wait`: one command line for every restart and every replica."""

import os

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
    make_shell_step,
    make_workflow_file,
)
from support.harness import wait_until
from support.interruption import dump_store, kill_run, read_log, start_run_until_logged

RESTART_ARGUMENTS = ("run", "src/flow.yaml", "--run-id", "r", "--resume")
MIGRATION_FILE = make_gated_workflow_file(
    make_logging_step("plan"), make_gate_step(), make_logging_step("migrate", at_most_once=True)
)


class BackgroundCommand:
    """A background command whose stderr goes to a file, so that a test can read it while the command runs."""

    def __init__(self, cli, *args):
        self.cli = cli
        self.stderr_name = f"stderr-{os.urandom(4).hex()}"
        with open(cli.dir / self.stderr_name, "w") as stderr:
            self.process = cli.start_command(*args, stderr=stderr)

    def wait_for_stderr(self, text):
        wait_until(lambda: text in self.stderr or self.process.poll() is not None, text)
        assert text in self.stderr
        return self

    @property
    def stderr(self):
        return self.cli.read_file(self.stderr_name)

    def wait_for_exit(self, code=0):
        result = self.cli.finish_command(self.process, None)
        assert result.code == code and "Traceback" not in self.stderr, self.stderr
        return result


def test_same_command_starts_resumes_and_skips_completed_run(cli_with_each_store):
    cli_with_each_store.write_source(make_workflow_file(make_logging_step("a"), make_failing_step()))
    cli_with_each_store(*RESTART_ARGUMENTS, code=1)
    cli_with_each_store.write_file("ok", "")
    cli_with_each_store(*RESTART_ARGUMENTS)
    assert "already completed" in cli_with_each_store(*RESTART_ARGUMENTS).out
    assert read_log(cli_with_each_store) == ["a", "fragile"]


def test_restart_preserves_facts_and_answers(cli_with_each_store):
    cli_with_each_store.write_source(
        make_gated_workflow_file(
            make_fact_step("raise", level=2),
            make_gate_step(),
            make_failing_step(text="{{ level }} {{ approved }}"),
            vars={"level": 0},
        )
    )
    arguments = (*RESTART_ARGUMENTS, "--var", "level=1", "--var", "approved=false")
    cli_with_each_store(*arguments, code=75)
    before = dump_store(cli_with_each_store)
    cli_with_each_store(*arguments, code=75)
    assert dump_store(cli_with_each_store) == before
    cli_with_each_store.resume_run("--var", "approved=true", code=1)
    cli_with_each_store.write_file("ok", "")
    cli_with_each_store(*arguments)
    assert [entry.lower() for entry in read_log(cli_with_each_store)] == ["2 true"]


def test_new_variable_on_restart_answers_gate(cli):
    cli.write_source(MIGRATION_FILE)
    cli(*RESTART_ARGUMENTS, code=75)
    cli(*RESTART_ARGUMENTS, env={"MARKOV_VAR_approved": "true"})
    assert read_log(cli) == ["plan", "migrate"]


def test_restart_can_revert_to_earlier_override(cli_with_each_store):
    cli_with_each_store.write_source(
        make_workflow_file(make_shell_step("try", "echo {{ image }} >> log; false"), vars={"image": "v0"})
    )
    for image in ("v1", "v2", "v3", "v2"):
        cli_with_each_store(*RESTART_ARGUMENTS, "--var", f"image={image}", code=1)
    cli_with_each_store.resume_run("--var", "image=by-hand", code=1)
    cli_with_each_store(*RESTART_ARGUMENTS, "--var", "image=v2", code=1)
    assert "keeps its override" in cli_with_each_store(*RESTART_ARGUMENTS, "--var", "image=v1", code=1).err
    assert read_log(cli_with_each_store) == ["v1", "v2", "v3", "v2", "by-hand", "by-hand", "by-hand"]


def test_restart_with_same_environment_does_not_warn(cli):
    cli.write_source(make_workflow_file(make_failing_step(text="{{ region }}"), vars={"region": "eu"}))
    for _ in range(2):
        assert "warning" not in cli(*RESTART_ARGUMENTS, code=1, env={"MARKOV_VAR_region": "us"}).err


def test_restart_requires_run_id(cli):
    assert "--run-id" in cli("run", cli.write_source(MIGRATION_FILE), "--resume", code=2).err


def test_restart_in_pod_rejects_default_store(cli, monkeypatch):
    monkeypatch.setattr(markov, "SERVICE_ACCOUNT_TOKEN", str(cli.dir / cli.write_file("token", "")))
    monkeypatch.delenv("MARKOV_STATE_STORE", raising=False)
    args = markov.parse_command_line(list(RESTART_ARGUMENTS))
    with pytest.raises(markov.MarkovError, match="--state-store or MARKOV_STATE_STORE"):
        markov.RunSession(args, markov.PlainLog()).start_or_restart_run(None, "r")


def test_three_replicas_run_migration_once_after_one_approval(cli_with_each_store):
    cli_with_each_store.write_source(MIGRATION_FILE)
    replicas = [BackgroundCommand(cli_with_each_store, *RESTART_ARGUMENTS, "--wait") for _ in range(3)]
    for replica in replicas:
        replica.wait_for_stderr("approve r\n")
        assert 'run r is paused; waiting for an answer\n  gate "gate" (rules: ask)\n' in replica.stderr
    assert read_log(cli_with_each_store) == ["plan"]
    cli_with_each_store("approve", "r")
    assert {replica.wait_for_exit().out for replica in replicas} == {"run r completed successfully\n"}
    assert read_log(cli_with_each_store) == ["plan", "migrate"]
    assert len(cli_with_each_store.query_store("SELECT * FROM attempts")) == 2


def test_waiter_reports_owner_failure_without_retrying(cli_with_each_store):
    owner = start_run_until_logged(
        cli_with_each_store, make_workflow_file(make_blocking_step(), make_shell_step("bad", "echo bad >> log; exit 3"))
    )
    waiter = BackgroundCommand(cli_with_each_store, *RESTART_ARGUMENTS, "--wait").wait_for_stderr(
        f"driven by pid {owner.pid}"
    )
    cli_with_each_store.write_file("go", "")
    cli_with_each_store.finish_command(owner, 1)
    waiter.wait_for_exit(1)
    assert 'step "bad": exit code 3' in waiter.stderr
    assert read_log(cli_with_each_store) == ["held", "held-end", "bad"]


def test_waiter_takes_over_from_killed_owner(cli_with_each_store):
    owner = start_run_until_logged(
        cli_with_each_store, make_workflow_file(make_logging_step("before"), make_blocking_step())
    )
    waiter = BackgroundCommand(cli_with_each_store, "resume", "r", "--wait").wait_for_stderr("waiting for its outcome")
    kill_run(cli_with_each_store, owner)
    wait_until(lambda: read_log(cli_with_each_store).count("held") == 2)
    cli_with_each_store.write_file("go", "")
    waiter.wait_for_exit()
    assert read_log(cli_with_each_store) == ["before", "held", "held", "held-end"]


def test_wait_times_out(cli):
    cli.write_source(make_gated_workflow_file(make_gate_step(), make_blocking_step()))
    assert cli(*RESTART_ARGUMENTS, "--wait", "100ms", code=75).out.startswith("run r paused")
    owner = BackgroundCommand(cli, "resume", "r", "--var", "approved=true").wait_for_stderr("held started")
    assert "gave up waiting" in cli.resume_run("--wait", "100ms", code=1).err
    cli.write_file("go", "")
    owner.wait_for_exit()


def test_waiter_rewinds_only_once(cli_with_each_store):
    cli_with_each_store.run_workflow(
        make_gated_workflow_file(make_logging_step("build"), make_gate_step(), make_logging_step("ship")), code=75
    )
    waiter = BackgroundCommand(cli_with_each_store, "resume", "r", "--rewind", "build", "--wait").wait_for_stderr(
        "waiting for an answer"
    )
    cli_with_each_store("approve", "r")
    waiter.wait_for_exit()
    assert read_log(cli_with_each_store) == ["build", "build", "ship"]


def test_rewind_is_applied_after_wait(cli):
    owner = start_run_until_logged(cli, make_workflow_file(make_blocking_step(), make_logging_step("ship")))
    waiter = BackgroundCommand(cli, "resume", "r", "--rewind", "ship", "--wait").wait_for_stderr(
        "waiting for its outcome"
    )
    cli.write_file("go", "")
    cli.finish_command(owner)
    waiter.wait_for_exit()
    assert read_log(cli) == ["held", "held-end", "ship", "ship"]


def test_answer_is_applied_after_wait(cli):
    child_workflow = make_child_workflow(
        make_gate_step(), make_blocking_step(when="item == 'a'"), make_logging_step("work", "{{ item }}")
    )
    cli.run_workflow(
        make_gated_workflow_file(
            make_call_step("fan", **make_serial_loop_keys(["a", "b"])), workflows=[child_workflow]
        ),
        code=75,
    )
    first = BackgroundCommand(cli, "resume", "r-fan-a", "--var", "approved=true").wait_for_stderr("held started")
    second = BackgroundCommand(cli, "resume", "r-fan-b", "--var", "approved=true", "--wait").wait_for_stderr(
        "waiting for its outcome"
    )
    cli.write_file("go", "")
    first.wait_for_exit(75)
    second.wait_for_exit()
    assert read_log(cli) == ["held", "held-end", "a", "b"]


def test_wait_does_not_create_overrides_from_environment(cli):
    cli.run_workflow(
        make_gated_workflow_file(make_gate_step(), make_logging_step("show", "{{ word }}"), vars={"word": "stored"}),
        code=75,
    )
    cli.env["MARKOV_VAR_word"] = "ambient"
    waiter = BackgroundCommand(cli, "resume", "r", "--wait").wait_for_stderr("waiting for an answer")
    cli("approve", "r")
    waiter.wait_for_exit()
    assert read_log(cli) == ["stored"]


def test_waiter_continues_after_invalid_answer_and_second_gate(cli_with_each_store):
    cli_with_each_store.write_source(
        make_gated_workflow_file(
            make_gate_step("first"), make_logging_step("between"), make_gate_step("second", facts={"approved": False})
        )
    )
    waiter = BackgroundCommand(cli_with_each_store, *RESTART_ARGUMENTS, "--wait").wait_for_stderr('gate "first"')
    cli_with_each_store("approve", "r", "--var", "approved=perhaps")
    waiter.wait_for_stderr("perhaps")
    cli_with_each_store("approve", "r", "--var", "approved=true")
    waiter.wait_for_stderr('gate "second"')
    cli_with_each_store("approve", "r")
    waiter.wait_for_exit()
    assert read_log(cli_with_each_store) == ["between"]


def test_waiter_exits_when_another_process_completes_run(cli):
    cli.write_source(MIGRATION_FILE)
    waiter = BackgroundCommand(cli, *RESTART_ARGUMENTS, "--wait").wait_for_stderr("waiting for an answer")
    cli.resume_run("--var", "approved=true")
    waiter.wait_for_exit()
    assert read_log(cli) == ["plan", "migrate"]


def test_cancel_or_signal_ends_wait(cli_with_each_store):
    cli_with_each_store.write_source(MIGRATION_FILE)
    stopped, cancelled = (
        BackgroundCommand(cli_with_each_store, *RESTART_ARGUMENTS, "--wait").wait_for_stderr("waiting for an answer")
        for _ in range(2)
    )
    stopped.process.terminate()
    stopped.wait_for_exit(143)
    assert cli_with_each_store.get_run_statuses() == {"r": "paused"}
    cli_with_each_store("cancel", "r")
    cancelled.wait_for_exit(1)
    assert "cancelled by" in cancelled.stderr


def test_restart_of_completed_run_warns_of_unused_value(cli):
    def restart_run(version):
        flags = "--var", f"version={version}", "--var", "api_token=zq7xj2-zq7xj2", "--var", "url=/zq7xj2-zq7xj2"
        return cli.run_workflow(
            make_workflow_file(make_logging_step("deploy"), vars={"version": 0}), "--resume", *flags
        ).err

    restart_run(1)
    assert "new value" not in restart_run(1)
    assert '"version" has a new value' in restart_run(2)
    assert "must be a number" in restart_run("two")
    assert read_log(cli) == ["deploy"]


def test_restart_of_cancelled_run_prints_json_outcome(cli):
    cli.run_workflow(make_gated_workflow_file(make_gate_step()), "--resume", code=75)
    cli("cancel", "r")
    outcome = cli.run_workflow(make_gated_workflow_file(make_gate_step()), "--resume", "--json", code=1).json
    assert outcome["status"] == "failed" and "cancelled by" in outcome["error"]
