"""markov.py without markov_ext, on a Python whose only package is PyYAML."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml

from support import harness
from support.builders import (
    get_captured_value,
    make_call_step,
    make_capture_step,
    make_fact_step,
    make_gate_step,
    make_loop_keys,
    make_shell_step,
    make_workflow,
    make_workflow_file,
)
from support.harness import ROOT


@pytest.fixture(autouse=True)
def use_standalone_core(tmp_path, monkeypatch):
    """Make `cli` run a copy of markov.py that can import only the standard library and PyYAML."""
    directory = tmp_path / "standalone"
    directory.mkdir()
    shutil.copy(ROOT / "markov.py", directory)
    (directory / "yaml").symlink_to(Path(yaml.__file__).parent)
    monkeypatch.setattr(harness, "COMMAND", [sys.executable, "-S", "-E", str(directory / "markov.py")])


def test_core_step_types_run_and_resume(cli):
    script = {"name": "script", "type": "script_exec", "params": {"interpreter": "sh", "content": "printf {{ item }}"}}
    source = make_workflow_file(
        make_shell_step("shell", "printf 1"),
        make_call_step("call", "child", **make_loop_keys("[shell.stdout, 2]")),
        make_gate_step("gate", "hold"),
        make_capture_step("call | pluck:'number'"),
        workflows=[make_workflow("child", script, make_fact_step("set", number="{{ script.stdout }}"))],
        rules=[{"name": "hold", "when": "not go", "action": "pause"}],
        vars={"go": False},
    )
    cli.run_workflow(source, code=75)
    cli.resume_run("--var", "go=true")
    assert get_captured_value(cli) == [[1, 2]]


def test_extension_step_type_reports_missing_module(cli):
    step = {"name": "write", "type": "write_file", "params": {"path": "output", "content": ""}}
    assert "markov.pyz has it" in cli.run_workflow(make_workflow_file(step), code=1).err


@pytest.mark.parametrize(
    "command", ["echo charged >> log", "echo charged >> log; test -e ok"], ids=["completed", "failed"]
)
def test_renamed_at_most_once_step_is_not_repeated(cli, command):
    def make_source(step_name):
        charge = make_shell_step(step_name, command, at_most_once=True)
        return make_workflow_file(charge, make_shell_step("check", "test -e ok"))

    cli.run_workflow(make_source("charge"), code=1)
    cli.write_source(make_source("charge_card"))
    cli.write_file("ok", "")
    error = cli.resume_run(code=1).err
    assert "at_most_once" in error and "--force" in error
    assert cli.read_lines("log") == ["charged"]
