"""The lease that gives a run one owner at a time: conflicts, takeovers, signals and `cancel`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest

import markov
from support.builders import (
    make_blocking_step,
    make_call_step,
    make_child_workflow,
    make_failing_step,
    make_gate_step,
    make_gated_workflow_file,
    make_logging_step,
    make_serial_loop_keys,
    make_shell_step,
    make_workflow_file,
)
from support.harness import wait_until
from support.interruption import dump_store, execute_write, is_step_running, kill_run, read_log, start_run_until_logged

WORKFLOW_FILE = make_workflow_file(
    make_logging_step("before"),
    make_blocking_step(),
    make_logging_step("after"),
    rescue=[make_logging_step("rescue")],
    always=[make_logging_step("tidy")],
)
REMOTE_OWNER = {"host": "other-host", "pid": 1, "start": "1", "space": "another-boot-pid:[1]"}
EXPIRED_HEARTBEAT = "2001-01-01 00:00:00.000+00:00"
# Markov with a 5-second lease instead of a 15-second one.
SHORT_LEASE_PROGRAM = "import sys, markov; markov.LEASE_SECONDS = 5.0; sys.exit(markov.main(sys.argv[1:]))"


def is_owner_alive(cli):
    with contextlib.closing(markov.open_store(cli.store, "read")) as store:
        return markov.Lease(store, store.get_run_control("r")).is_owner_alive()


def suspend_process(cli, process):
    """Send SIGSTOP while `process` has no open transaction, since its lock would block all other writers."""
    with contextlib.closing(markov.open_store(cli.store, "write")) as store:

        def lock_run_and_suspend():
            store.lock_run("r")
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)

        store.transact(lock_run_and_suspend)


def test_resume_of_live_run_fails_and_names_owner(cli_with_each_store):
    owner = start_run_until_logged(cli_with_each_store, WORKFLOW_FILE)
    assert is_owner_alive(cli_with_each_store) is True
    assert f"pid {owner.pid} on {os.uname().nodename}" in cli_with_each_store.resume_run(code=1).err
    assert f"but: run r is being driven by pid {owner.pid}" in cli_with_each_store.resume_run("--dry-run").out
    cli_with_each_store.write_file("go", "")
    cli_with_each_store.finish_command(owner)
    assert is_owner_alive(cli_with_each_store) is False
    assert read_log(cli_with_each_store) == ["before", "held", "held-end", "after", "tidy"]


def test_only_one_of_eight_concurrent_resumes_runs(cli_with_each_store):
    cli_with_each_store.run_workflow(make_workflow_file(make_failing_step(), make_blocking_step()), code=1)
    cli_with_each_store.write_file("ok", "")
    resumes = [cli_with_each_store.start_command("resume", "r") for _ in range(8)]
    wait_until(lambda: sum(process.poll() is not None for process in resumes) == 7, "seven refusals")
    cli_with_each_store.write_file("go", "")
    results = [cli_with_each_store.finish_command(process, None) for process in resumes]
    assert sorted(result.code for result in results) == [0] + [1] * 7
    assert all("being driven by" in result.err for result in results if result.code)
    assert read_log(cli_with_each_store) == ["fragile", "held", "held-end"]
    assert len(cli_with_each_store.query_store("SELECT * FROM attempts")) == 2


def test_takeover_from_dead_owner_is_immediate_and_terminates_its_steps(cli_with_each_store):
    overlap_check = "test -e held.pid && grep -qs . /proc/$(cat held.pid)/cmdline && echo overlap >> log; "
    step = make_blocking_step()
    step["params"]["command"] = overlap_check + step["params"]["command"]
    kill_run(
        cli_with_each_store,
        start_run_until_logged(cli_with_each_store, make_workflow_file(make_logging_step("before"), step)),
    )
    assert cli_with_each_store.get_run_statuses() == {"r": "running"}
    assert is_owner_alive(cli_with_each_store) is False
    assert is_step_running(cli_with_each_store)
    successor = cli_with_each_store.start_command("resume", "r")
    wait_until(lambda: read_log(cli_with_each_store).count("held") == 2)
    cli_with_each_store.write_file("go", "")
    assert "lease" not in cli_with_each_store.finish_command(successor).err
    assert read_log(cli_with_each_store) == ["before", "held", "held", "held-end"]
    assert [row["outcome"] for row in cli_with_each_store.query_store("SELECT * FROM attempts ORDER BY attempt")] == [
        "interrupted",
        "completed",
    ]


def test_reused_pid_counts_as_exited_owner():
    def has_owner_exited(**changes):
        owner = markov.describe_current_process().replace_fields(**changes)
        control = markov.ControlRecord(run_id="r", attempt=1, owner_json=json.dumps(vars(owner)))
        return markov.Lease(None, control).has_owner_exited()

    assert not has_owner_exited()
    assert has_owner_exited(start="1")
    assert not has_owner_exited(start="1", space=REMOTE_OWNER["space"])
    assert not has_owner_exited(start="1", space="")


def test_suspended_owner_writes_nothing_after_takeover(cli_with_each_store):
    owner = start_run_until_logged(cli_with_each_store, WORKFLOW_FILE)
    suspend_process(cli_with_each_store, owner)
    execute_write(cli_with_each_store, "UPDATE run_controls SET heartbeat_at = ?", EXPIRED_HEARTBEAT)
    successor = cli_with_each_store.start_command("resume", "r")
    wait_until(lambda: read_log(cli_with_each_store).count("held") == 2)
    before = dump_store(cli_with_each_store, but=["run_controls"])
    owner.send_signal(signal.SIGCONT)
    assert "taken over" in cli_with_each_store.finish_command(owner, 1).err
    assert dump_store(cli_with_each_store, but=["run_controls"]) == before
    cli_with_each_store.write_file("go", "")
    cli_with_each_store.finish_command(successor)
    assert read_log(cli_with_each_store) == ["before", "held", "held", "held-end", "after", "tidy"]


def test_live_owner_keeps_lease_despite_old_heartbeat(cli_with_each_store):
    owner = start_run_until_logged(cli_with_each_store, WORKFLOW_FILE)
    with contextlib.closing(markov.open_store(cli_with_each_store.store, "read")) as store:
        execute_write(cli_with_each_store, "UPDATE run_controls SET heartbeat_at = ?", EXPIRED_HEARTBEAT)
        assert not markov.Lease(store, store.get_run_control("r")).wait_for_lease_expiry(pytest.fail)
    cli_with_each_store.write_file("go", "")
    cli_with_each_store.finish_command(owner)


def test_remote_heartbeat_timestamp_is_not_trusted_on_sqlite(cli):
    """With SQLite, another host's lease expires only after its heartbeat is observed unchanged for LEASE_SECONDS."""
    kill_run(cli, start_run_until_logged(cli, WORKFLOW_FILE))
    execute_write(
        cli, "UPDATE run_controls SET owner_json = ?, heartbeat_at = ?", json.dumps(REMOTE_OWNER), EXPIRED_HEARTBEAT
    )
    assert is_owner_alive(cli) is None
    command = [sys.executable, "-c", SHORT_LEASE_PROGRAM, "resume", "r"]
    successor = subprocess.Popen(command, cwd=cli.dir, env=cli.env, stderr=subprocess.PIPE, text=True)
    cli.processes.append(successor)
    assert "pid 1 on other-host owns run r but is silent" in successor.stderr.readline()
    assert read_log(cli) == ["before", "held"]
    wait_until(lambda: read_log(cli).count("held") == 2)
    cli.write_file("go", "")
    cli.finish_command(successor)


class TestSignals:
    @pytest.mark.parametrize(
        "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda signal_number: signal_number.name
    )
    def test_signal_stops_step_and_runs_handlers(self, cli_with_each_store, signal_number):
        owner = start_run_until_logged(
            cli_with_each_store, WORKFLOW_FILE, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
        )
        owner.send_signal(signal_number)
        assert signal_number.name in cli_with_each_store.finish_command(owner, 128 + signal_number).err
        assert not is_step_running(cli_with_each_store)
        assert read_log(cli_with_each_store) == ["before", "held", "rescue", "tidy"]
        assert (
            cli_with_each_store.get_run_statuses() == {"r": "failed"}
            and signal_number.name in cli_with_each_store.get_steps()["held"]["error"]
        )
        cli_with_each_store.write_file("go", "")
        cli_with_each_store("run", "src/flow.yaml", "--run-id", "r", "--resume")
        assert read_log(cli_with_each_store)[4:] == ["held", "held-end", "after", "tidy"]

    def test_ignored_sighup_stays_ignored(self, cli):
        owner = start_run_until_logged(
            cli, WORKFLOW_FILE, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
        )
        owner.send_signal(signal.SIGHUP)
        cli.write_file("go", "")
        cli.finish_command(owner)

    def test_second_signal_skips_handlers(self, cli_with_each_store):
        owner = start_run_until_logged(
            cli_with_each_store,
            make_workflow_file(make_blocking_step(), always=[make_blocking_step("slow"), make_logging_step("never")]),
        )
        owner.terminate()
        wait_until(lambda: "slow" in read_log(cli_with_each_store))
        time.sleep(markov.DUPLICATE_SIGNAL_SECONDS)  # an earlier signal would count as a duplicate of the first
        owner.terminate()
        cli_with_each_store.finish_command(owner, 143)
        assert read_log(cli_with_each_store) == ["held", "slow"] and not is_step_running(cli_with_each_store, "slow")
        assert cli_with_each_store.get_run_statuses() == {"r": "failed"}

    def test_signal_during_takeover_is_handled(self, cli):
        step = make_blocking_step()
        step["params"]["command"] = "trap 'echo ending >> log' TERM; trap '' PIPE; " + step["params"]["command"]
        kill_run(cli, start_run_until_logged(cli, make_workflow_file(step)))
        successor = cli.start_command("resume", "r")
        wait_until(lambda: "ending" in read_log(cli))
        successor.terminate()
        cli.write_file("go", "")
        cli.finish_command(successor, 143)
        assert read_log(cli).count("held") == 1

    def test_failure_policies_do_not_suppress_signal(self, cli):
        child_workflow = make_child_workflow(
            make_blocking_step(ignore_errors=True, retry=3, failed_when="false"),
            make_logging_step("never"),
            always=[make_logging_step("tidy")],
        )
        owner = start_run_until_logged(
            cli,
            make_workflow_file(
                make_call_step("fan", ignore_errors=True, **make_serial_loop_keys(["a", "b"])),
                make_logging_step("nor"),
                workflows=[child_workflow],
            ),
        )
        owner.terminate()
        cli.finish_command(owner, 143)
        assert read_log(cli) == ["held", "tidy"]
        assert cli.get_run_statuses() == {"r": "failed", "r-fan-a": "failed"}


class TestCancel:
    def test_cancel_stops_live_run_and_blocks_restart(self, cli_with_each_store):
        owner = start_run_until_logged(cli_with_each_store, WORKFLOW_FILE)
        assert cli_with_each_store("cancel", "r").out.startswith("run r cancelled")
        assert f"cancelled by {markov.get_user_name()}" in cli_with_each_store.finish_command(owner, 1).err
        assert read_log(cli_with_each_store) == ["before", "held", "rescue", "tidy"] and not is_step_running(
            cli_with_each_store
        )
        cli_with_each_store.write_file("go", "")
        assert (
            "only `resume` restarts it"
            in cli_with_each_store("run", "src/flow.yaml", "--run-id", "r", "--resume", code=1).err
        )
        cli_with_each_store.resume_run()
        assert cli_with_each_store.get_run_statuses() == {"r": "completed"}

    def test_drain_lets_running_step_finish(self, cli_with_each_store):
        owner = start_run_until_logged(cli_with_each_store, WORKFLOW_FILE)
        assert "lets the steps in flight finish" in cli_with_each_store("cancel", "r", "--drain").out
        cli_with_each_store.write_file("go", "")
        cli_with_each_store.finish_command(owner, 1)
        assert cli_with_each_store.get_statuses()["held"] == "completed"
        cli_with_each_store.resume_run()
        assert read_log(cli_with_each_store) == ["before", "held", "held-end", "rescue", "tidy", "after", "tidy"]

    def test_cancel_overrides_drain(self, cli):
        owner = start_run_until_logged(cli, WORKFLOW_FILE)
        cli("cancel", "r", "--drain")
        cli("cancel", "r")
        cli.finish_command(owner, 1)
        assert "held-end" not in read_log(cli)

    def test_drained_run_fails_despite_paused_item(self, cli):
        child_workflow = make_child_workflow(make_gate_step(when="item == 'a'"), make_blocking_step())
        owner = start_run_until_logged(
            cli,
            make_gated_workflow_file(
                make_call_step("fan", **make_serial_loop_keys(["a", "b"])), workflows=[child_workflow]
            ),
        )
        cli("cancel", "r", "--drain")
        cli.write_file("go", "")
        assert "cancelled by" in cli.finish_command(owner, 1).err

    def test_cancel_fails_paused_run(self, cli_with_each_store):
        cli_with_each_store.run_workflow(
            make_gated_workflow_file(
                make_call_step("sub"), workflows=[make_child_workflow(make_logging_step("before"), make_gate_step())]
            ),
            code=75,
        )
        assert "only a whole run" in cli_with_each_store("cancel", "r-sub", code=1).err
        assert cli_with_each_store("cancel", "r").out == "run r cancelled\n"
        assert cli_with_each_store.get_run_statuses() == {"r": "failed", "r-sub": "failed"}
        assert cli_with_each_store.get_statuses("r-sub") == {"before": "completed", "gate": "failed"}
        cli_with_each_store("approve", "r", code=1)
        cli_with_each_store.resume_run(code=75)
        cli_with_each_store.resume_run("--var", "approved=true")
        assert read_log(cli_with_each_store) == ["before"]

    def test_cancel_terminates_steps_of_dead_owner(self, cli_with_each_store):
        kill_run(cli_with_each_store, start_run_until_logged(cli_with_each_store, WORKFLOW_FILE))
        assert "its owner was gone" in cli_with_each_store("cancel", "r").out
        assert not is_step_running(cli_with_each_store)
        assert (cli_with_each_store.get_run_statuses(), cli_with_each_store.get_statuses()["held"]) == (
            {"r": "failed"},
            "failed",
        )

    def test_cancel_blocks_restart_of_failed_run(self, cli):
        cli.run_workflow(make_workflow_file(make_shell_step("a", "echo a >> log; false")), code=1)
        cli("cancel", "r")
        assert "only `resume` restarts it" in cli("run", "src/flow.yaml", "--run-id", "r", "--resume", code=1).err
        assert read_log(cli) == ["a"]

    def test_cancel_rejects_completed_run(self, cli_with_each_store):
        cli_with_each_store.run_workflow(make_workflow_file(make_logging_step("a")))
        before = dump_store(cli_with_each_store)
        assert "already completed" in cli_with_each_store("cancel", "r", code=1).err
        assert dump_store(cli_with_each_store) == before


def test_interrupted_runner_does_not_terminate_other_runners_process_with_same_idempotency_key(cli):
    step = make_shell_step("held", "echo $MARKOV_IDEMPOTENCY_KEY > key; echo held >> log; sleep 60")
    owner = start_run_until_logged(cli, make_workflow_file(step))
    environment = {"MARKOV_IDEMPOTENCY_KEY": cli.read_lines("key")[0], markov.RUNNER_VARIABLE: str(os.getpid())}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=os.environ | environment, process_group=0) as successor:
        owner.terminate()
        cli.finish_command(owner, None)
        assert successor.poll() is None
    assert successor.returncode == 0
