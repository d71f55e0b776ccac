"""The init process of a container (PID 1): reaps orphaned processes and forwards signals."""

import contextlib
import os
import signal

FORWARDED_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
KEYBOARD_SIGNALS = {signal.SIGINT, signal.SIGQUIT}
SI_KERNEL = 0x80  # the si_code of a signal that a terminal generated


def become_init() -> None:
    """Fork, and return only in the child. The parent acts as init, and exits with the child's exit code.

    Without the fork, waitpid(-1) would consume the exit statuses of the steps' processes.
    """
    awaited_signals = {*FORWARDED_SIGNALS, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited_signals)
    child_pid = os.fork()
    if child_pid == 0:
        # In the parent's process group, the child would get a group signal twice, and a second signal aborts cleanup.
        if not has_terminal():
            os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
        return
    while True:
        signal_info = signal.sigwaitinfo(awaited_signals)
        is_from_terminal = signal_info.si_signo in KEYBOARD_SIGNALS and signal_info.si_code == SI_KERNEL
        if signal_info.si_signo == signal.SIGCHLD:
            reap_children(child_pid)
        elif not is_from_terminal:  # the terminal also signals the child directly
            os.kill(child_pid, signal_info.si_signo)


def has_terminal() -> bool:
    with contextlib.suppress(OSError):
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
        return True
    return False


def reap_children(main_child_pid: int) -> None:
    """Reap every terminated child, and exit if one of them is `main_child_pid`."""
    while True:
        pid, wait_status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            return
        if pid == main_child_pid:
            exit_code = os.waitstatus_to_exitcode(wait_status)
            os._exit(exit_code if exit_code >= 0 else 128 - exit_code)
