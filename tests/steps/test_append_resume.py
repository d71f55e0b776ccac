"""write_file with `append`, when the process is killed before, during or after the write."""

import signal
import subprocess
import sys

import pytest

from support.builders import make_loop_keys, make_workflow_file

# Runs Markov, and sends it SIGKILL "before", "during" or "after" (argv[1]) its first append.
CRASHING_PROGRAM = """
import os, signal, sys
import markov
from markov_ext.steps import write_file

def kill_process(*args):
    os.kill(os.getpid(), signal.SIGKILL)

def save_offset_and_crash(context, offset, data):
    save_append_offset(context, offset, data)
    with open("log", "ab") as file:
        file.write(data[: {"before": 0, "during": 2}[sys.argv[1]]])
    kill_process()

save_append_offset = write_file.save_append_offset
if sys.argv[1] == "after":
    write_file.sync_directory = kill_process
else:
    write_file.save_append_offset = save_offset_and_crash
markov.main(sys.argv[2:])
"""


def make_append_step(content="line\n", **keys):
    return {"name": "add", "type": "write_file", "params": {"path": "log", "content": content, "append": True}, **keys}


def run_until_crash(cli, crash_point, source):
    cli.write_file("log", "old\n")
    command = [sys.executable, "-c", CRASHING_PROGRAM, crash_point, "run", cli.write_source(source), "--run-id", "r"]
    result = subprocess.run(command, cwd=cli.dir, env=cli.env, capture_output=True, timeout=60)
    assert result.returncode == -signal.SIGKILL, result.stderr


@pytest.mark.parametrize("crash_point", ["before", "during", "after"])
def test_resume_appends_exactly_once(cli_with_each_store, crash_point):
    run_until_crash(cli_with_each_store, crash_point, make_workflow_file(make_append_step()))
    cli_with_each_store.resume_run()
    assert cli_with_each_store.read_file("log") == "old\nline\n"


@pytest.mark.parametrize("crash_point", ["before", "after"])
def test_concurrent_items_with_identical_content(cli, crash_point):
    run_until_crash(cli, crash_point, make_workflow_file(make_append_step(concurrency=8, **make_loop_keys("20 | seq"))))
    cli.resume_run()
    assert cli.read_file("log") == "old\n" + "line\n" * 20


def test_identical_text_from_another_step_is_not_mistaken_for_the_append(cli):
    run_until_crash(cli, "before", make_workflow_file(make_append_step()))
    cli.write_source(make_workflow_file(make_append_step(name="first"), make_append_step()))
    cli.resume_run()
    assert cli.read_file("log") == "old\nline\nline\n"


def test_content_that_renders_differently_is_not_appended_again(cli):
    run_until_crash(cli, "after", make_workflow_file(make_append_step("at {{ time }}\n"), vars={"time": 9}))
    cli.resume_run("--var", "time=10")
    assert cli.read_file("log") == "old\nat 9\n"


def test_at_most_once_resumes_only_if_the_text_is_found(cli):
    run_until_crash(cli, "after", make_workflow_file(make_append_step(at_most_once=True)))
    (cli.dir / "log").rename(cli.dir / "rotated")
    assert "--force" in cli.resume_run(code=1).err
    assert cli.read_file("log") == ""
    (cli.dir / "rotated").rename(cli.dir / "log")
    cli.resume_run()
    assert cli.read_file("log") == "old\nline\n"


def test_cancel_fails_the_interrupted_append(cli):
    run_until_crash(cli, "after", make_workflow_file(make_append_step()))
    cli("cancel", "r")
    assert cli.get_statuses() == {"add": "failed"}
    cli.resume_run()
    assert cli.read_file("log") == "old\nline\n"


def test_retry_does_not_append_again(cli):
    step = make_append_step(failed_when="true", retry={"attempts": 3, "delay": 0})
    cli.run_workflow(make_workflow_file(step), code=1)
    assert cli.read_file("log") == "line\n"
