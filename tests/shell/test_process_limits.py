"""Abnormal exits, signals, the grace period, and loops whose concurrency exceeds the resource limits."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import pytest

import markov
from support.builders import (
    make_call_step,
    make_logging_step,
    make_loop_keys,
    make_shell_step,
    make_wait_script,
    make_workflow,
    make_workflow_file,
)
from support.harness import ROOT, Cli, Result, require_or_skip, wait_until

# Applies a resource limit after the imports. The process limit does not apply to root, so it first sets an unused UID.
LIMITED_PROGRAM = """
import os, resource, sys, markov
name, soft_limit, hard_limit = sys.argv[1:4]
del sys.argv[1:4]
if name == "RLIMIT_NPROC":
    sys.path[:] = map(os.path.realpath, sys.path)  # a link to the standard library may be in root's home directory
    os.setuid(2_000_000 + os.getpid())
resource.setrlimit(getattr(resource, name), (int(soft_limit), int(hard_limit)))
markov.run_and_exit()
"""
NO_DESCRIPTOR_PROGRAM = """
import errno, os, markov
def create_pipe():
    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
os.pipe = create_pipe
markov.run_and_exit()
"""
ABNORMAL_STEPS = {
    "timed out": {"command": "sleep 600", "timeout": 0.2},
    "exit code 137": {"command": "kill -9 $$"},
    "over max_output": {"command": "seq 1000", "max_output": 100},
    "cannot start": {"command": "true", "params": {"chdir": "absent"}},
}


def run_program(cli, program, source, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments), "run", source, "--run-id", "r"]
    result = subprocess.run(command, cwd=cli.dir, env=cli.env, capture_output=True, text=True, timeout=150)
    return Result(result.returncode, result.stdout, result.stderr)


def make_nested_loops(command, concurrency):
    inner = make_shell_step(
        "inner", command, **make_loop_keys(f"{concurrency} | seq"), concurrency=concurrency, ignore_errors=True
    )
    outer = make_call_step("outer", "child", **make_loop_keys(f"{concurrency} | seq", "index"), concurrency=concurrency)
    return make_workflow_file(outer, workflows=[make_workflow("child", inner)])


@pytest.fixture
def unprivileged_cli():
    """Yield a Cli in a world-writable directory that has a copy of the lazily imported modules."""
    require_or_skip(os.getuid() == 0, "changing the user requires root")
    with tempfile.TemporaryDirectory() as directory, Cli(directory) as driver:
        os.chmod(directory, 0o777)
        shutil.copytree(ROOT / "markov_ext", driver.dir / "markov_ext")
        yield driver


@pytest.mark.parametrize("message", ABNORMAL_STEPS)
def test_failed_when_accepts_abnormal_exit_only_if_it_reads_error(cli, message):
    reads_error = make_shell_step(
        "reads_error", **ABNORMAL_STEPS[message], failed_when=f"'{message}' not in result.error"
    )
    reads_stdout = make_shell_step("reads_stdout", **ABNORMAL_STEPS[message], failed_when="'ERROR' in result.stdout")
    assert (
        message in cli.run_workflow(make_workflow_file(reads_error, reads_stdout), code=1).err.split("run r failed")[1]
    )
    assert cli.get_statuses() == {"reads_error": "completed", "reads_stdout": "failed"}


@pytest.mark.parametrize(("command", "exit_code"), [("no-such-program", 127), ("/dev/null", 126)])
def test_failed_when_accepts_126_and_127_only_if_it_reads_exit_code(cli, command, exit_code):
    reads_code = make_shell_step("reads_code", command, failed_when=f"result.rc != {exit_code}")
    ordinary = make_shell_step("ordinary", "exit 1", failed_when="'ERROR' in result.stdout")
    cli.run_workflow(
        make_workflow_file(
            reads_code, ordinary, make_shell_step("reads_stdout", command, failed_when="result.stdout != ''")
        ),
        code=1,
    )
    assert cli.get_statuses() == {"reads_code": "completed", "ordinary": "completed", "reads_stdout": "failed"}


@pytest.mark.parametrize("limit", [30, 64])
def test_items_wait_for_descriptors(cli, limit):
    source = cli.write_source(make_nested_loops("sleep 0.02; echo x >> done", 8))
    result = run_program(cli, LIMITED_PROGRAM, source, "RLIMIT_NOFILE", limit, limit)
    assert (result.code, len(cli.read_lines("done"))) == (0, 64), result


def test_soft_descriptor_limit_does_not_reduce_concurrency(cli):
    barrier = "echo x >> started; " + make_wait_script("[ $(wc -l < started) = 16 ]")
    result = run_program(
        cli, LIMITED_PROGRAM, cli.write_source(make_nested_loops(barrier, 4)), "RLIMIT_NOFILE", 40, 1024
    )
    assert result.code == 0 and "ignored" not in result.err, result


@pytest.mark.parametrize("shebang", ["", "#!/bin/sh\n"], ids=["bash", "sh"])
def test_items_wait_for_processes_and_threads(unprivileged_cli, shebang):
    cli = unprivileged_cli
    source = cli.write_source(make_nested_loops(shebang + "(sleep 0.2; echo x) | cat | cat >> done", 6))
    result = run_program(cli, LIMITED_PROGRAM, source, "RLIMIT_NPROC", 150, 150)
    assert (result.code, len(cli.read_lines("done"))) == (0, 36), result


@pytest.mark.parametrize("limit", range(1, 8))
def test_process_limit_is_never_ignored(unprivileged_cli, limit):
    cli = unprivileged_cli
    source = cli.write_source(
        make_workflow_file(make_shell_step("s", "echo x > done", ignore_errors=True, timeout=100))
    )
    result = run_program(cli, LIMITED_PROGRAM, source, "RLIMIT_NPROC", limit, limit)
    if not cli.read_lines("done"):
        assert result.code == 1 and "raise the limit" in result.err, result


@pytest.mark.parametrize("limit", range(7, 12))
def test_fork_failure_in_pipeline_is_neither_success_nor_ignored(unprivileged_cli, limit):
    cli = unprivileged_cli
    step = make_shell_step("s", "#!/bin/sh\nseq 99999 | cat | cat | cat > numbers", ignore_errors=True)
    result = run_program(cli, LIMITED_PROGRAM, cli.write_source(make_workflow_file(step)), "RLIMIT_NPROC", limit, limit)
    assert result.code == 1 and "raise the limit" in result.err, result


def test_fork_failure_of_another_shell_is_an_ordinary_failure(cli):
    cli.run_workflow(
        make_workflow_file(make_shell_step("s", "echo 'sh: 1: Cannot fork' >&2; exit 2", ignore_errors=True))
    )


def test_no_policy_suppresses_descriptor_exhaustion(cli):
    step = make_logging_step(
        "s", ignore_errors=True, retry=3, failed_when="not result.error", **make_loop_keys([1]), max_failures="100%"
    )
    result = run_program(cli, NO_DESCRIPTOR_PROGRAM, cli.write_source(make_workflow_file(step)))
    assert result.code == 1 and "raise the limit" in result.err and "retry" not in result.err, result


def test_timeout_terminates_every_item_of_concurrent_loop(cli):
    step = make_shell_step(
        "s", "sleep 600; touch late", **make_loop_keys("60 | seq"), concurrency=60, timeout=1, max_failures="100%"
    )
    cli.run_workflow(make_workflow_file(step), code=1)
    assert sum("timed out" in row["error"] for name, row in cli.get_steps().items() if name != "s") == 60
    assert not (cli.dir / "late").exists()


def test_signal_reaches_all_groups_before_any_exits(cli):
    """Each item exits only after all have received SIGTERM, so sequential termination would require SIGKILL."""
    handler = "echo x >> signalled; " + make_wait_script("[ $(wc -l < signalled) = 20 ]") + "; exit 1"
    command = f"trap '{handler}' TERM; sleep 600 & echo x >> started; wait"
    step = make_shell_step("s", command, **make_loop_keys("20 | seq"), concurrency=20, grace_period=100)
    process = cli.start_command("run", cli.write_source(make_workflow_file(step)), "--run-id", "r")
    wait_until(lambda: len(cli.read_lines("started")) == 20)
    process.terminate()
    assert "KILL" not in cli.finish_command(process, 143).err
    assert list(cli.get_statuses().values()) == ["failed"] * 21
    assert {cli.get_output(f"s[{index}]")["exit_code"] for index in range(20)} == {1}


def start_run_that_traps_sigterm(cli):
    """Start a run whose step creates the file `signalled` on SIGTERM, and continues until the file `go` exists."""
    command = f"set +e; trap 'touch signalled' TERM; touch started; {make_wait_script('[ -e go ]')}"
    process = cli.start_command(
        "run",
        cli.write_source(
            make_workflow_file(make_shell_step("s", command, grace_period=100), always=[make_logging_step("clean_up")])
        ),
    )
    wait_until((cli.dir / "started").exists)
    return process


def test_simultaneous_signals_count_as_one(cli):
    process = start_run_that_traps_sigterm(cli)
    for number in (signal.SIGSTOP, signal.SIGINT, signal.SIGTERM, signal.SIGCONT):  # both are pending at SIGCONT
        process.send_signal(number)
    wait_until((cli.dir / "signalled").exists)
    cli.write_file("go", "")
    assert cli.finish_command(process, None).code in (130, 143)
    assert cli.read_lines("log") == ["clean_up"]


def test_second_signal_skips_handlers_and_reports_them(cli):
    handlers = [make_shell_step("first", f"touch handling; {make_wait_script('false')}"), make_logging_step("clean_up")]
    process = cli.start_command(
        "run", cli.write_source(make_workflow_file(make_shell_step("s", "touch started; sleep 600"), always=handlers))
    )
    wait_until((cli.dir / "started").exists)
    process.terminate()
    wait_until((cli.dir / "handling").exists)
    time.sleep(markov.DUPLICATE_SIGNAL_SECONDS)  # a lower bound, so load cannot change the result
    process.terminate()
    assert "handlers were skipped: always/clean_up" in cli.finish_command(process, 143).err
    assert cli.read_lines("log") == []


def test_error_reports_kill_after_grace_period(cli):
    step = make_shell_step("s", "trap '' TERM; touch started; sleep 600", grace_period="200ms")
    process = cli.start_command("run", cli.write_source(make_workflow_file(step)), "--run-id", "r")
    wait_until((cli.dir / "started").exists)
    process.terminate()
    assert "grace_period 0.2s after TERM, and got KILL" in cli.finish_command(process, 143).err
    assert "KILL" in cli.get_steps()["s"]["error"]
