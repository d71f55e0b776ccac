"""The prompt step, on a real terminal."""

import re
import subprocess

import pytest

from support.builders import get_captured_value, make_capture_step, make_loop_keys, make_workflow_file
from support.harness import COMMAND
from support.pseudo_terminal import Terminal


def make_prompt_step(name, message, keys=(), **params):
    return {"name": name, "type": "prompt", "params": {"message": message, **params}, **dict(keys)}


def start_run_in_terminal(cli, *steps, **options):
    return Terminal(cli, [*COMMAND, "run", cli.write_source(make_workflow_file(*steps)), "--run-id", "r"], **options)


@pytest.mark.parametrize("options", [{}, {"term": "xterm"}, {"stderr": subprocess.DEVNULL}])
def test_prompt_validates_choices_and_applies_default(cli, options):
    steps = [
        make_prompt_step("free", "Name:"),
        make_prompt_step("exact", "Go?", choices=["yes", "no"]),
        make_prompt_step("any_case", "Where", choices=["EU", "US"], case_insensitive=True),
        make_prompt_step("defaulted", "Sure", choices=[True, False], default=False),
    ]
    dialogue = [("Name: ", ["", "  José Q "]), ("Go? [yes/no]: ", ["YES", "", "yes"]), ("Where [EU/US]: ", ["us"])]
    with start_run_in_terminal(cli, *steps, **options) as terminal:
        for question, answers in [*dialogue, ("Sure [true/false] (default: false): ", [""])]:
            for occurrence_count, answer in enumerate(answers, 1):
                terminal.wait_for_text(question, occurrence_count)
                terminal.send_keys(answer + "\n")
        assert terminal.wait_for_exit() == 0
    assert [cli.get_output(step["name"]) for step in steps] == [
        {"value": value} for value in ("José Q", "yes", "US", "false")
    ]


def test_loop_items_prompt_sequentially(cli):
    with start_run_in_terminal(
        cli,
        make_prompt_step("ask", "Double {{ item }}", make_loop_keys([1, 2, 3])),
        make_capture_step("ask | pluck:'ask.value'"),
    ) as terminal:
        for occurrence_count in (1, 2, 3):
            terminal.wait_for_text("Double ", occurrence_count)
            terminal.wait_for_text(": ", occurrence_count)
            prompted_items = re.findall(r"Double (\d)", terminal.screen)
            assert len(prompted_items) == occurrence_count
            terminal.send_keys(f"{int(prompted_items[-1]) * 2}\n")
        assert terminal.wait_for_exit() == 0
    assert get_captured_value(cli) == [["2", "4", "6"]]


@pytest.mark.parametrize(
    ("keys", "timeout", "exit_code", "message"),
    [("half\x03", 0, 130, "SIGINT"), ("\x04", 0, 1, "input ended"), ("", 5, 1, "timed out")],
)
def test_sigint_eof_and_timeout_end_prompt_and_restore_echo(cli, keys, timeout, exit_code, message):
    with start_run_in_terminal(
        cli,
        make_prompt_step(
            "ask",
            "Password",
            {**make_loop_keys([1, 2]), "secret": True, "timeout": timeout, "concurrency": 2 if exit_code == 130 else 1},
        ),
    ) as terminal:
        terminal.wait_for_text("Password: ")
        terminal.send_keys(keys)
        assert terminal.wait_for_exit() == exit_code
        assert message in terminal.screen and terminal.is_echo_enabled


def test_secret_answer_is_not_echoed(cli):
    with start_run_in_terminal(
        cli, make_prompt_step("ask", "Password", {"secret": True}), make_capture_step("ask.value | length")
    ) as terminal:
        terminal.wait_for_text("Password: ")
        terminal.send_keys("hunter22\n")
        assert terminal.wait_for_exit() == 0
        assert "hunter22" not in terminal.screen and terminal.is_echo_enabled
    assert get_captured_value(cli) == [8]


def test_prompt_without_terminal_fails_despite_default(cli):
    assert (
        "use a gate that pauses"
        in cli.run_workflow(make_workflow_file(make_prompt_step("ask", "Go?", default="yes")), code=1).err
    )
