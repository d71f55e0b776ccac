"""Runs the Markov command line as a subprocess in a temporary directory, and queries its store."""

import compileall
import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import yaml

import markov

ROOT = Path(__file__).resolve().parents[2]
# `-m`, unlike a script's path, uses cached bytecode, which saves compiling the core in each of thousands of processes.
COMMAND = [sys.executable, "-m", "markov"]
compileall.compile_file(ROOT / "markov.py", quiet=2)  # explicit, because PYTHONDONTWRITEBYTECODE may be set
compileall.compile_dir(ROOT / "markov_ext", quiet=2)


def require_or_skip(condition, reason):
    """Skip the test unless `condition` holds. With MARKOV_TEST_NO_SKIP set, fail it instead."""
    if not condition:
        (pytest.fail if os.environ.get("MARKOV_TEST_NO_SKIP") else pytest.skip)(reason)


def wait_until(condition, description="the condition", timeout=60, interval=0.02):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(interval)
    return value


class Result:
    def __init__(self, code, out, err):
        self.code = code
        self.out = out
        self.err = err
        assert "Traceback" not in err and "internal error" not in out + err, self

    def __repr__(self):
        return f"exit code {self.code}\n--- stdout\n{self.out[-3000:]}\n--- stderr\n{self.err[-3000:]}"

    @property
    def json(self):
        return json.loads(self.out)


class Cli:
    """A command-line driver. Sources are in `dir/src`, so files that steps write to `dir` cause no source drift."""

    def __init__(self, directory, dsn=None):
        self.dir = Path(directory)
        self.dsn = dsn
        self.store = dsn or str(self.dir / "markov-state.db")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MARKOV_")}
        self.env = {**inherited, "PYTHONPATH": str(ROOT), "MARKOV_STATE_STORE": self.store}
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.communicate()

    def write_file(self, name, content):
        """Write `content` to the file `name`: text (dedented), bytes, or any other value as YAML. Returns `name`."""
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, bytes):
            is_text = isinstance(content, str)
            content = (textwrap.dedent(content) if is_text else yaml.safe_dump(content, sort_keys=False)).encode()
        path.write_bytes(content)
        return name

    def read_file(self, name):
        return (self.dir / name).read_text()

    def read_lines(self, name):
        return self.read_file(name).splitlines() if (self.dir / name).exists() else []

    def start_command(self, *args, env=None, cwd=None, **options):
        """Start Markov in the background. `finish_command` waits for it. None in `env` unsets a variable."""
        environment = {name: value for name, value in {**self.env, **(env or {})}.items() if value is not None}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [*COMMAND, *map(str, args)]
        process = subprocess.Popen(command, cwd=cwd or self.dir, env=environment, encoding="utf-8", **streams)
        self.processes.append(process)
        return process

    def finish_command(self, process, code=0, seconds=150):
        """Wait for `process`, and assert that it exits with `code` unless `code` is None."""
        out, err = process.communicate(timeout=seconds)
        self.processes.remove(process)
        result = Result(process.returncode, out or "", err or "")
        assert code is None or result.code == code, result
        return result

    def __call__(self, *args, code=0, **options):
        return self.finish_command(self.start_command(*args, **options), code)

    def write_source(self, content):
        return self.write_file("src/flow.yaml", content)

    def run_workflow(self, content, *args, **options):
        """Write `content` as the workflow file, and run it with the run ID `r`."""
        return self("run", self.write_source(content), "--run-id", "r", *args, **options)

    def resume_run(self, *args, **options):
        return self("resume", "r", *args, **options)

    def query_store(self, query, *parameters):
        """Execute `query` on either store, and return the rows as dicts. The parameter placeholder is `?`."""
        with contextlib.closing(markov.open_store(self.store, "read")) as store:
            return store.query(query, *parameters)

    def get_steps(self, run="r"):
        return {row["step_name"]: row for row in self.query_store("SELECT * FROM steps WHERE run_id = ?", run)}

    def get_statuses(self, run="r"):
        return {name: row["status"] for name, row in self.get_steps(run).items()}

    def get_output(self, step, run="r"):
        return json.loads(self.get_steps(run)[step]["output_json"])

    def get_run_statuses(self):
        return {row["run_id"]: row["status"] for row in self.query_store("SELECT run_id, status FROM runs")}
