"""The exit code reflects the run's outcome even if writes to standard output and standard error fail."""

import contextlib
import os

import pytest

from support.builders import PAUSE_UNTIL_GO_RULE, make_gate_step, make_logging_step, make_shell_step, make_workflow_file

PRINTING_STEP = make_shell_step("print", "echo out; echo err >&2")
OUTCOMES = {
    "completed": (make_workflow_file(PRINTING_STEP, make_logging_step("last")), 0),
    "failed": (make_workflow_file(PRINTING_STEP, make_logging_step("last"), make_shell_step("fail", "exit 3")), 1),
    "paused": (
        make_workflow_file(
            PRINTING_STEP,
            make_logging_step("last"),
            make_gate_step("review", "hold"),
            rules=[PAUSE_UNTIL_GO_RULE],
            vars={"go": False},
        ),
        75,
    ),
}


@pytest.fixture(autouse=True)
def use_buffered_streams(cli):
    """Make `cli` use buffered streams, since an inherited PYTHONUNBUFFERED would hide a failed flush at exit."""
    cli.env.pop("PYTHONUNBUFFERED", None)


def close_standard_streams():
    os.closerange(0, 3)


@contextlib.contextmanager
def open_broken_streams(failure_mode):
    """Yield Popen options under which every write to standard output and standard error fails."""
    if failure_mode == "closed-descriptor":
        yield {"preexec_fn": close_standard_streams}
        return
    if failure_mode == "closed-pipe":
        read_descriptor, descriptor = os.pipe()
        os.close(read_descriptor)
    else:
        descriptor = os.open("/dev/full", os.O_WRONLY)
    try:
        yield {"stdout": descriptor, "stderr": descriptor}
    finally:
        os.close(descriptor)


@pytest.mark.parametrize("status", OUTCOMES)
@pytest.mark.parametrize("failure_mode", ["closed-pipe", "closed-descriptor", "full-device"])
def test_exit_code_is_run_outcome(cli, failure_mode, status):
    workflow, expected_code = OUTCOMES[status]
    with open_broken_streams(failure_mode) as streams:
        cli.run_workflow(workflow, "--verbose", code=expected_code, **streams)
    assert cli.get_run_statuses() == {"r": status}
    assert cli.read_lines("log") == ["last"]
    assert cli.query_store("PRAGMA integrity_check") == [{"integrity_check": "ok"}]


@pytest.mark.parametrize("flags", [["--json"], ["--wait", "10ms"], ["--callback", "jsonl:///dev/stdout"]], ids=str)
def test_paused_run_exits_75_with_each_output_flag(cli, flags):
    with open_broken_streams("closed-pipe") as streams:
        cli.run_workflow(OUTCOMES["paused"][0], *flags, code=75, **streams)


def test_rejected_commands_keep_their_exit_codes(cli):
    cli.run_workflow(OUTCOMES["paused"][0], code=75)
    with open_broken_streams("closed-pipe") as streams:
        cli.resume_run(code=1, **streams)
        cli.resume_run("--no-such-flag", code=2, **streams)
        cli.resume_run("--rewind", "last", code=75, **streams)
    assert cli.read_lines("log") == ["last", "last"]
