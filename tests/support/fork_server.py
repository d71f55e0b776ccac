"""Runs the command line in forks of one preloaded process, for tests that need hundreds of short runs."""

import contextlib
import json
import os
import subprocess
import sys

from support.harness import ROOT, Cli, Result

SERVER_PROGRAM = """
import difflib, json, os, sqlite3, subprocess, sys, yaml
import markov, markov_ext.diagnostics.lint

for line in sys.stdin:
    directory, environment, arguments = json.loads(line)
    if (pid := os.fork()) == 0:
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor, path in ((1, ".stdout"), (2, ".stderr")):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
        sys.argv[1:] = arguments
        markov.run_and_exit()
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


@contextlib.contextmanager
def start_fork_server():
    """Yield a process that forks one Markov command for each JSON line on its stdin, and prints the exit code."""
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", SERVER_PROGRAM]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server


class ForkedCli(Cli):
    """A Cli whose commands are forks of `server`. They inherit only PATH."""

    def __init__(self, directory, server):
        super().__init__(directory)
        self.server = server
        self.env = {"PATH": os.environ["PATH"], "MARKOV_STATE_STORE": self.store}

    def __call__(self, *args, code=0, env=None):
        request = [str(self.dir), {**self.env, **(env or {})}, list(map(str, args))]
        print(json.dumps(request), file=self.server.stdin, flush=True)
        result = Result(int(self.server.stdout.readline()), self.read_file(".stdout"), self.read_file(".stderr"))
        assert code is None or result.code == code, result
        return result
