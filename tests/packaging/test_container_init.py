"""Markov as PID 1 of a new PID namespace, as in a container."""

import os
import shutil
import signal
import subprocess

import pytest

from support.builders import make_loop_keys, make_shell_step, make_wait_script, make_workflow_file
from support.harness import COMMAND, wait_until
from support.pseudo_terminal import Terminal

UNSHARE = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
# A second signal would interrupt the `always` handler, so its completion shows that the signal was delivered once.
INTERRUPTIBLE_FILE = make_workflow_file(
    make_shell_step("work", "touch working; sleep 600"),
    always=[make_shell_step("cleanup", f"touch cleaning; {make_wait_script('[ -e go ]')}; touch cleaned")],
)


@pytest.fixture(scope="module", autouse=True)
def require_pid_namespaces():
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this host does not allow PID namespaces")


def start_in_namespace(cli, source, *wrapper):
    return Terminal(cli, [*UNSHARE, *wrapper, *COMMAND, "run", cli.write_source(source), "--run-id", "r"])


def get_child_pid(pid):
    return int(subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(pid)]))


def test_orphans_are_reaped_and_exit_codes_are_preserved(cli):
    orphan = make_shell_step("orphan", "(sleep 0.1 & echo $! > pid); " + make_wait_script("[ ! -e /proc/$(cat pid) ]"))
    codes = make_shell_step(
        "codes", "(true &); exit {{ item }}", **make_loop_keys("20 | seq"), failed_when="result.rc != item"
    )
    with start_in_namespace(cli, make_workflow_file(orphan, codes, make_shell_step("last", "exit 3"))) as terminal:
        assert terminal.wait_for_exit() == 1
        assert 'step "last": exit code 3' in terminal.screen


@pytest.mark.parametrize("delivery", ["kill", "killpg", "Ctrl-C"])
def test_signal_is_delivered_once(cli, delivery):
    wrapper = ["setsid"] if delivery == "killpg" else []
    with start_in_namespace(cli, INTERRUPTIBLE_FILE, *wrapper) as terminal:
        wait_until((cli.dir / "working").exists)
        init_pid = get_child_pid(terminal.process.pid)
        if delivery == "Ctrl-C":
            terminal.send_keys("\x03")
        else:
            os.kill(init_pid if delivery == "kill" else -init_pid, signal.SIGTERM)
        wait_until((cli.dir / "cleaning").exists)
        cli.write_file("go", "")
        assert terminal.wait_for_exit() == (130 if delivery == "Ctrl-C" else 143)
    assert cli.get_statuses() == {"work": "failed", "always/cleanup": "completed"}


def test_init_exits_with_engine_exit_code(cli):
    with start_in_namespace(cli, make_workflow_file(make_shell_step("s", "kill -9 $PPID"))) as terminal:
        assert terminal.wait_for_exit() == 137


def test_write_file_overwrites_bind_mounted_file(cli):
    mount = make_shell_step("mount", "echo old text > volume; touch mounted; mount --bind volume mounted")
    write = {"name": "write", "type": "write_file", "params": {"path": "mounted", "content": "new"}}
    with start_in_namespace(cli, make_workflow_file(mount, write)) as terminal:
        assert terminal.wait_for_exit() == 0
    assert cli.read_file("volume") == "new"
    assert not list(cli.dir.glob("*.tmp"))
