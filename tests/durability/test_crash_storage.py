"""A SQLite store that is full, locked or corrupt."""

import contextlib
import os
import resource
import shutil
import sqlite3
import subprocess

import pytest

from support.builders import make_shell_step, make_workflow_file
from support.harness import COMMAND, Result, require_or_skip, wait_until

STEP_NAMES = [f"s{index}" for index in range(12)]
LARGE_OUTPUT_FILE = make_workflow_file(
    *[make_shell_step(name, f"echo {name} >> effects; head -c 100000 /dev/zero | tr '\\0' x") for name in STEP_NAMES]
)
FULL_DISK_SCRIPT = """
mount -t tmpfs -o size=$((20480 + ${1%k}))k none disk || exit 77
head -c 20480k /dev/zero > disk/filler
shift
"$@" run src/flow.yaml --run-id r --quiet 2> first; echo $? >> codes
cp effects effects-at-first
rm disk/filler
"$@" run src/flow.yaml --run-id r --resume --quiet; echo $? >> codes
cp disk/state.db* .
"""


def get_error_lines(text):
    """Return the lines of the error message `text`, without the resume hint."""
    return text.partition("To continue:")[0].splitlines()


def assert_run_completed(cli, earlier_effects):
    """Assert that the run completed. Only the step whose result could not be stored may have run twice."""
    assert cli.read_lines("effects") in (STEP_NAMES, earlier_effects + STEP_NAMES[len(earlier_effects) - 1 :])
    assert cli.get_statuses() == dict.fromkeys(STEP_NAMES, "completed")
    assert cli.query_store("PRAGMA integrity_check") == [{"integrity_check": "ok"}]


@pytest.mark.parametrize("size", ["8k", "64k", "400k", "900k"])
def test_full_disk_fails_run_and_resume_succeeds_after_cleanup(cli, size):
    require_or_skip(shutil.which("unshare"), "unshare is not installed")
    cli.write_source(LARGE_OUTPUT_FILE)
    cli.write_file("effects", "")
    (cli.dir / "disk").mkdir()
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", FULL_DISK_SCRIPT, "sh", size, *COMMAND]
    environment = {**cli.env, "MARKOV_STATE_STORE": "disk/state.db"}
    result = subprocess.run(command, cwd=cli.dir, env=environment, capture_output=True, text=True)
    if not cli.read_lines("codes"):
        pytest.skip("this host allows no mount; the file size limit test covers this case")
    assert cli.read_lines("codes") == ["1", "0"], Result(result.returncode, result.stdout, result.stderr)
    [line] = get_error_lines(cli.read_file("first"))
    assert "disk/state.db" in line and "disk is full" in line
    cli.store = str(cli.dir / "state.db")
    assert_run_completed(cli, cli.read_lines("effects-at-first"))


def test_file_size_limit_fails_run_and_resume_succeeds_without_it(cli):
    result = cli.run_workflow(
        LARGE_OUTPUT_FILE,
        "--quiet",
        code=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, [600_000] * 2),
    )
    [line] = get_error_lines(result.err)
    assert cli.store in line
    earlier_effects = cli.read_lines("effects")
    assert 0 < len(earlier_effects) < len(STEP_NAMES)
    cli.resume_run()
    assert_run_completed(cli, earlier_effects)


@contextlib.contextmanager
def hold_write_lock(cli):
    with contextlib.closing(sqlite3.connect(cli.store, timeout=60, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture
def blocked_process(cli):
    """Start a run that blocks in its first step until the file `go` exists."""
    first = make_shell_step("first", "echo first >> effects; until [ -e go ]; do sleep 0.02; done")
    path = cli.write_source(make_workflow_file(first, make_shell_step("second", "echo second >> effects")))
    with open(cli.dir / "log", "w") as log:
        process = cli.start_command("run", path, "--run-id", "r", "--quiet", stderr=log)
    wait_until(lambda: cli.read_lines("effects"), "the first step")
    yield process
    cli.write_file("go", "")


def test_run_waits_for_locked_store_and_starts_no_step(cli, blocked_process):
    with hold_write_lock(cli):
        cli.write_file("go", "")
        wait_until(lambda: "is locked; still trying" in cli.read_file("log"), "the warning")
        assert cli("status", "r", "--json").json["status"] == "running"
        assert cli.read_lines("effects") == ["first"]
    cli.finish_command(blocked_process)
    assert cli.read_lines("effects") == ["first", "second"]


def test_second_signal_ends_wait_for_locked_store(cli, blocked_process):
    with hold_write_lock(cli):
        wait_until(lambda: blocked_process.terminate() or blocked_process.poll() is not None, "the exit")
    assert any("is locked" in line for line in get_error_lines(cli.read_file("log")))
    cli.write_file("go", "")
    cli.resume_run()
    assert cli.read_lines("effects") == ["first", "first", "second"]


@pytest.mark.parametrize("content", [b"some notes\n" * 200, b"SQLite format 3\0" + b"\xff" * 5000])
def test_non_database_file_is_rejected_and_unchanged(cli, content):
    cli.write_file("markov-state.db", content)
    path = cli.write_source(LARGE_OUTPUT_FILE)
    for command in (["run", path], ["resume", "r"], ["status", "r"], ["list"]):
        [line] = cli(*command, code=1).err.splitlines()
        assert cli.store in line and "not a database" in line
    assert [file.read_bytes() for file in cli.dir.glob("markov-state.db*")] == [content]
    assert cli.read_lines("effects") == []


def test_truncated_store_is_reported(cli):
    cli.run_workflow(
        make_workflow_file(make_shell_step("a", "echo a >> effects"), make_shell_step("b", "false")), code=1
    )
    os.truncate(cli.store, os.path.getsize(cli.store) // 2)
    [line] = cli.resume_run(code=1).err.splitlines()
    assert cli.store in line and "malformed" in line
    assert cli.read_lines("effects") == ["a"]


@pytest.mark.parametrize(("store", "cause"), [("src", "directory"), ("absent/state.db", "No such file or directory")])
def test_invalid_store_path_is_reported(cli, store, cause):
    [line] = cli.run_workflow(LARGE_OUTPUT_FILE, "--state-store", store, code=1).err.splitlines()
    assert store in line and cause in line
