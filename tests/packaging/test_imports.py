"""The modules that a run imports, by default and with every import made lazy."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support import harness
from support.builders import make_call_step, make_loop_keys, make_shell_step, make_workflow, make_workflow_file
from support.built_file import use_built_file
from support.harness import ROOT, require_or_skip

LIST_MODULES_PROGRAM = """
import sys
sys.path += sys.argv.pop(1).split(":")
import markov
assert markov.main() == 0
print(*sys.modules, sep="\\n")
"""


def test_plain_run_imports_only_lint_extension_and_no_typing(cli):
    require_or_skip(yaml.__with_libyaml__, "the installed PyYAML has no libyaml")
    source = cli.write_source(make_workflow_file(make_shell_step("greet", "echo hello")))
    search_path = f"{ROOT}:{Path(yaml.__file__).parents[1]}"
    # -S excludes the imports of .pth files, and an inherited secret would import the redactor.
    command = [sys.executable, "-S", "-c", LIST_MODULES_PROGRAM, search_path, "run", source, "--quiet"]
    environment = {"PATH": os.defpath, "MARKOV_STATE_STORE": cli.store}
    modules = set(subprocess.check_output(command, cwd=cli.dir, env=environment, text=True).splitlines())
    extensions = {name for name in modules if name.startswith("markov_ext")}
    assert extensions == {"markov_ext", "markov_ext.diagnostics", "markov_ext.diagnostics.lint"}
    assert not modules & {"typing", "dataclasses", "subprocess"}


@pytest.mark.parametrize("distribution", ["source", "zipapp"])
def test_commands_work_with_all_imports_lazy(request, cli_with_each_store, distribution):
    cli = cli_with_each_store
    if distribution == "zipapp":
        use_built_file(request)
        harness.COMMAND.remove("-I")  # -I would ignore PYTHON_LAZY_IMPORTS
        del cli.env["PYTHONPATH"]
    cli.env["PYTHON_LAZY_IMPORTS"] = "all"
    write = {
        "name": "write",
        "type": "write_file",
        "params": {"path": "{{ item }}", "content": "{{ item | b64encode }}"},
    }
    source = make_workflow_file(
        make_call_step("loop", "child", **make_loop_keys(["a", "b"])),
        make_shell_step("login", "echo {{ api_token }}; test -e ok", timeout=60),
        workflows=[make_workflow("child", write)],
    )
    secret_flags = ("--var", "api_token=zq7xj2-zq7xj2")
    cli.run_workflow(source, *secret_flags, "--callback", "jsonl://events.jsonl", code=1)
    cli.write_file("ok", "")
    cli.resume_run(*secret_flags, "--dry-run")
    cli.resume_run(*secret_flags)
    assert cli.read_file("b") == "Yg=="
    assert "<secret:api_token>" in cli("logs", "r", "login").out
    for arguments in (["list"], ["status", "r", "--steps"], ["diagram", "r"], ["report", "r", "-o", "-"], ["schema"]):
        assert cli(*arguments).out
