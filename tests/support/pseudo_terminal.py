"""Runs a program on a pseudo-terminal, whose output a test reads and whose input it writes."""

import contextlib
import fcntl
import os
import pty
import subprocess
import termios

from support.harness import wait_until


class Terminal:
    """A process whose controlling terminal is a new pseudo-terminal. `streams` overrides its standard streams."""

    def __init__(self, cli, command, term="dumb", **streams):
        self.master, self.slave = pty.openpty()
        os.set_blocking(self.master, False)
        self._output = b""
        self.process = subprocess.Popen(
            command,
            cwd=cli.dir,
            env={**cli.env, "TERM": term},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),  # noqa: PLW1509 (Popen has no option for this)
            **{**dict.fromkeys(("stdin", "stdout", "stderr"), self.slave), **streams},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def _drain_output(self):
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self.master, 1 << 16):
                self._output += data

    @property
    def screen(self):
        """All output so far, including escape sequences."""
        self._drain_output()
        return self._output.decode(errors="replace")

    @property
    def is_echo_enabled(self):
        return bool(termios.tcgetattr(self.slave)[3] & termios.ECHO)

    def wait_for_text(self, text, occurrence_count=1):
        wait_until(lambda: self.screen.count(text) >= occurrence_count, repr(text))

    def send_keys(self, keys):
        os.write(self.master, keys.encode())

    def _has_exited(self):
        self._drain_output()  # a full buffer would block the process
        return self.process.poll() is not None

    def wait_for_exit(self):
        """Wait for the process to exit, and return its exit code."""
        wait_until(self._has_exited, "the process to exit")
        assert "Traceback" not in self.screen and "internal error" not in self.screen, self.screen
        return self.process.returncode
