"""Shell step defaults: errexit, `#!` lines, booleans, non-UTF-8 bytes, script exposure, environment."""

import os
import signal
import sys
from pathlib import Path

import pytest

from support.builders import make_loop_keys, make_shell_step, make_wait_script, make_workflow_file
from support.harness import wait_until

REMEDIES = ('"|| true"', '"errexit: false"')
SECRET = "correct horse battery"
# Maps each variant to its interpreter (None selects shell_exec) and the script's first line.
SHELL_VARIANTS = {
    "command": (None, ""),
    "command-dash": (None, "#!/usr/bin/env dash\n"),
    "content-bash": ("bash", ""),
    "content-sh": ("sh", ""),
}


def make_script_step(name, interpreter, script, **params):
    if interpreter is None:
        return make_shell_step(name, script, params=params)
    return {"name": name, "type": "script_exec", "params": {"interpreter": interpreter, "content": script, **params}}


@pytest.fixture(params=SHELL_VARIANTS)
def make_step(request):
    interpreter, shebang = SHELL_VARIANTS[request.param]
    return lambda name, script, **params: make_script_step(name, interpreter, shebang + script, **params)


@pytest.mark.parametrize("command", ["cd absent", "cat absent.sql | gzip > backup.gz", "x=$(cat absent | sort)"])
def test_failing_command_fails_step_and_names_remedies(cli, make_step, command):
    error = cli.run_workflow(make_workflow_file(make_step("s", f"true\n{command}\ntouch ran")), code=1).err
    assert all(remedy in error for remedy in REMEDIES) and not (cli.dir / "ran").exists()
    assert "absent" in error


@pytest.mark.parametrize("interpreter", [None, "bash"])
def test_error_reports_line_and_command(cli, interpreter):
    script = "check() {\n  test {{ value }} = b\n}\necho a | cat\ncheck\ntouch ran"
    error = cli.run_workflow(
        make_workflow_file(make_script_step("s", interpreter, script), vars={"value": "a"}), code=1
    ).err
    assert 'stopped at line 2, "test a = b"' in error


def test_correct_scripts_succeed(cli, make_step):
    expected = {
        "echo a | grep b || true; echo end": "end\n",
        "yes | head -1": "y\n",
        "if seq 999999 | grep -q 1; then echo found; fi": "found\n",
        "set +e; false; echo $?; false | cat; echo end": "1\nend\n",
        "false && echo no; ! true; echo end": "end\n",
        f"{sys.executable} -c 'while 1: print(1)' | head -1": "1\n",
        "echo '{{ value }}' | cat": "it's | a\n",
    }
    cli.run_workflow(
        make_workflow_file(
            *(make_step(f"s{index}", script) for index, script in enumerate(expected)), vars={"value": "it's | a"}
        )
    )
    assert [cli.get_output(f"s{index}")["stdout"] for index in range(len(expected))] == list(expected.values())


def test_errexit_param_overrides_file_key(cli, make_step):
    script = "false; false | cat"
    cli.run_workflow(
        make_workflow_file(make_step("file", script), make_step("param", script, errexit=True), errexit=False), code=1
    )
    assert cli.get_statuses() == {"file": "completed", "param": "failed"}
    cli("run", cli.write_source(make_workflow_file(make_step("param", script, errexit=False))))


@pytest.mark.parametrize("interpreter", [None, "sh"])
@pytest.mark.parametrize("shebang", ["#!/bin/bash -u", "#!/usr/bin/env -S bash -u", "#! /bin/bash -eu"])
def test_shebang_selects_shell_and_flags(cli, interpreter, shebang):
    step = make_script_step("s", interpreter, f'{shebang}\necho "/srv/$UNSET_NAME"')
    assert "UNSET_NAME: unbound variable" in cli.run_workflow(make_workflow_file(step), code=1).err


def test_shebang_of_another_interpreter_is_rejected(cli):
    source = cli.write_source(make_workflow_file(make_shell_step("s", "#!/usr/bin/env python3\nimport os")))
    assert "script_exec" in cli("validate", source, code=1).err


@pytest.mark.parametrize(
    "command",
    [
        'if [ "{{ dry_run }}" = true ]; then :; fi',
        "[[ {{ dry_run }} != false ]]",
        "test true = '{{ dry_run }}'",
        "case {{ dry_run }} in true) ;; esac",
        'DRY={{ dry_run }}\n[ "$DRY" = "true" ]',
        "if {{ dry_run }}; then :; fi",
    ],
)
def test_boolean_compared_with_lower_case_word_is_rejected(cli, command):
    source = make_workflow_file(make_shell_step("s", f"touch ran; {command}"), vars={"dry_run": False})
    assert "| lower" in cli.run_workflow(source, "--var", "dry_run=true", code=1).err
    assert not (cli.dir / "ran").exists()


def test_boolean_comparisons_that_can_match_are_accepted(cli):
    commands = ["[ {{ flag | lower }} = true ]", "[ {{ flag }} = True ]", "echo {{ flag }} true"]
    cli.run_workflow(
        make_workflow_file(
            *(make_shell_step(f"s{index}", command) for index, command in enumerate(commands)), vars={"flag": True}
        )
    )


def test_non_utf8_file_name_round_trips_through_store_and_resume(cli_with_each_store):
    cli_with_each_store.write_file(os.fsdecode(b"in/caf\xe9"), "")
    params = {"env": {"NAME": "{{ item }}"}, "stdin": "{{ item }}", "args": ["{{ item }}"]}
    script = 'test "$NAME" = "$1"; test "$(cat)" = "$1"; rm "in/{{ item }}"'
    remove = {**make_script_step("remove", "sh", script, **params), **make_loop_keys("files.stdout_lines")}
    compare = make_shell_step("compare", 'test "{{ files.stdout }}" = "$(ls in)"')
    cli_with_each_store.run_workflow(
        make_workflow_file(
            make_shell_step("files", "ls in"), make_shell_step("wait", "test -e fixed"), compare, remove
        ),
        "--verbose",
        code=1,
    )
    cli_with_each_store.write_file("fixed", "")
    cli_with_each_store.resume_run()
    assert not list((cli_with_each_store.dir / "in").iterdir())


def test_non_utf8_source_directory_survives_resume(cli_with_each_store):
    directory = os.fsdecode(b"caf\xe9")
    cli_with_each_store.write_file(f"{directory}/scripts/check.sh", "test -e fixed")
    check = {"name": "check", "type": "script_exec", "params": {"interpreter": "sh", "path": "check.sh"}}
    source = cli_with_each_store.write_file(
        f"{directory}/flow.yaml", make_workflow_file(check, make_shell_step("list", 'ls "{{ markov_source_dir }}"'))
    )
    cli_with_each_store("run", source, "--run-id", "r", code=1)
    cli_with_each_store.write_file("fixed", "")
    cli_with_each_store.resume_run()
    assert cli_with_each_store.get_output("list")["stdout"] == "flow.yaml\nscripts\n"
    cli_with_each_store("status", "r")


def test_script_is_absent_from_process_arguments(cli, make_step):
    marker = os.urandom(8).hex()
    cli.run_workflow(make_workflow_file(make_step("s", f": {marker}; ps -eww -o args > processes; true")))
    assert "ps -eww" in cli.read_file("processes") and marker not in cli.read_file("processes")


@pytest.mark.parametrize(
    ("interpreter", "padding"), [(None, 0), (None, 200_000), ("sh", 0)], ids=["command", "long", "content"]
)
def test_script_file_is_removed_after_sigkill(cli, interpreter, padding):
    temporary_directory = cli.dir / "temporary"
    temporary_directory.mkdir()
    step = make_script_step("s", interpreter, f"touch started; {make_wait_script('[ -e go ]')} # {'x' * padding}")
    process = cli.start_command(
        "run", cli.write_source(make_workflow_file(step)), env={"TMPDIR": str(temporary_directory)}, process_group=0
    )
    wait_until((cli.dir / "started").exists)
    assert all(path.stat().st_mode & 0o077 == 0 for path in temporary_directory.iterdir())
    os.killpg(process.pid, signal.SIGKILL)
    try:
        wait_until(lambda: not list(temporary_directory.iterdir()), "the removal of the script file")
    finally:
        cli.write_file("go", "")


@pytest.mark.parametrize(
    ("interpreter", "first_line", "env"),
    [
        (None, "set -x", {}),
        (None, "#!/bin/bash -x", {}),
        (None, "#!/bin/sh -x", {}),
        (None, "true", {"SHELLOPTS": "xtrace"}),
        ("bash -x", "true", {}),
        ("sh -x", "true", {}),
        ("bash", "set -x", {}),
    ],
)
def test_xtrace_omits_value_assignments(cli, interpreter, first_line, env):
    script = f"{first_line}\necho traced\ncat > /dev/null <<END\n{{{{ value }}}}\nEND"
    cli.run_workflow(make_workflow_file(make_script_step("s", interpreter, script, env=env), vars={"value": SECRET}))
    trace = cli.get_output("s")["stderr"]
    assert "+ echo traced" in trace and "horse" not in trace


def test_pwd_follows_chdir(cli):
    cli.write_file("sub/file", "")
    step = make_script_step("s", sys.executable, "import os; print(os.environ['PWD'])", chdir="sub")
    cli.run_workflow(make_workflow_file(step), env={"PWD": str(cli.dir)})
    assert Path(cli.get_output("s")["stdout"].strip()) == cli.dir / "sub"


@pytest.mark.parametrize("locale", [None, "C", "C.UTF-8"])
def test_locale_coercion_is_not_inherited(cli, locale):
    cli.run_workflow(
        make_workflow_file(make_shell_step("s", "echo ${LC_CTYPE-None}")),
        env={"LC_ALL": None, "LANG": None, "LC_CTYPE": locale},
    )
    assert cli.get_output("s")["stdout"] == f"{locale}\n"


@pytest.mark.parametrize(("inherited", "expected"), [(None, "1\n"), ("", "\n")])
def test_python_is_unbuffered_unless_set(cli, inherited, expected):
    cli.run_workflow(
        make_workflow_file(make_shell_step("s", "printenv PYTHONUNBUFFERED")), env={"PYTHONUNBUFFERED": inherited}
    )
    assert cli.get_output("s")["stdout"] == expected
