"""State that a resume preserves and reports: items of an edited loop, number spellings, and ignored failures."""

import pytest

from support.builders import (
    make_call_step,
    make_logging_step,
    make_loop_keys,
    make_shell_step,
    make_workflow,
    make_workflow_file,
)

SEND_COMMAND = "test {{ index }} != 2 && echo {{ index }} >> log"


def make_loop_workflow(kind, command=SEND_COMMAND, **keys):
    loop_keys = {**make_loop_keys([0, 1, 2, 3], "index"), "max_failures": "100%", "concurrency": 1, **keys}
    if kind == "call":
        return make_workflow_file(
            make_call_step("send", "child", **loop_keys),
            workflows=[make_workflow("child", make_shell_step("deliver", command))],
        )
    return make_workflow_file(make_shell_step("send", command, **loop_keys))


@pytest.mark.parametrize("keys", [{}, {"for_each_key": "."}], ids=["keyless", "keyed"])
@pytest.mark.parametrize("kind", ["typed", "call"])
def test_excluding_failed_item_repeats_no_finished_item(cli_with_each_store, kind, keys):
    cli_with_each_store.run_workflow(make_loop_workflow(kind, **keys), code=1)
    cli_with_each_store.write_source(make_loop_workflow(kind, for_each_when="index != 2", **keys))
    assert cli_with_each_store.resume_run("--dry-run", "--json").json["changed_steps"] == []
    assert "different definition" not in cli_with_each_store.resume_run("--rewind-changed").err
    assert cli_with_each_store.read_lines("log") == ["0", "1", "3"]
    assert cli_with_each_store.get_statuses()["send[2]"] == "skipped"
    assert "4 items: 3 completed, 1 skipped" in cli_with_each_store("status", "r", "--steps").out
    assert "already completed" in cli_with_each_store.resume_run("--rewind-changed").out


@pytest.mark.parametrize("kind", ["typed", "call"])
def test_excluded_item_runs_when_it_is_included_again(cli, kind):
    command = "test {{ index }} -lt 2 || test -e ready; echo {{ index }} >> log"
    cli.run_workflow(make_loop_workflow(kind, command), code=1)
    cli.write_source(make_loop_workflow(kind, command, for_each_when="index != 2"))
    cli.resume_run(code=1)
    cli.write_file("ready", "")
    cli.write_source(make_loop_workflow(kind, command))
    cli.resume_run()
    assert cli.read_lines("log") == ["0", "1", "2", "3"]
    assert "4 items: 4 completed" in cli("status", "r", "--steps").out


def test_excluded_item_of_killed_run_becomes_skipped(cli):
    command = "if [ {{ index }} = 2 ]; then kill -KILL $PPID; else echo {{ index }} >> log; fi"
    cli.run_workflow(make_loop_workflow("typed", command), code=-9)
    cli.write_source(make_loop_workflow("typed", command, for_each_when="index != 2"))
    cli.resume_run()
    assert cli.read_lines("log") == ["0", "1", "3"]
    assert cli.get_statuses()["send[2]"] == "skipped"


def test_edited_command_is_reported_until_items_are_rewound(cli):
    cli.run_workflow(make_loop_workflow("typed"), code=1)
    cli.write_source(make_loop_workflow("typed", "echo new-{{ index }} >> log"))
    warnings = cli.resume_run().err
    assert "was edited after some of its items had finished" in warnings
    assert "different definition" not in warnings
    assert cli.read_lines("log") == ["0", "1", "3", "new-2"]
    cli.resume_run("--rewind-changed")
    assert cli.read_lines("log")[4:] == ["new-0", "new-1", "new-2", "new-3"]


@pytest.mark.parametrize("kind", ["typed", "call"])
def test_final_line_counts_ignored_failures_of_all_attempts(cli_with_each_store, kind):
    workflow = make_loop_workflow(kind, ignore_errors=True)
    assert cli_with_each_store.run_workflow(workflow).out == "run r completed successfully, with 1 ignored failure\n"
    workflow["workflows"][0]["steps"] += [
        make_shell_step("optional", "false", ignore_errors=True),
        make_logging_step("last"),
    ]
    cli_with_each_store.write_source(workflow)
    assert (
        cli_with_each_store.resume_run("--rewind-changed").out
        == "run r completed successfully, with 2 ignored failures\n"
    )


def test_final_line_omits_count_when_no_failure_was_ignored(cli):
    assert (
        cli.run_workflow(make_workflow_file(make_logging_step("first", ignore_errors=True))).out
        == "run r completed successfully\n"
    )


NUMBERS_WORKFLOW = """
    vars: {version: 3.10, account: 012345670123, nested: {versions: [1.50, 1e3]}, flag: 1.0, file: 1.0, answer: 1.0}
    rules: [{name: ask, when: "answer == 1", action: pause}]
    workflows:
      - name: main
        steps:
          - {name: facts, type: set_fact, vars: {literal: 2.20, copied: "{{ version }}"}}
          - {name: called, workflow: child, vars: {argument: 4.40}, register: returned}
          - name: loop
            workflow: child
            for_each: [5.50, 007]
            for_each_key: .
            as: argument
            concurrency: 1
            register: results
          - {name: last, workflow: printer, vars: {argument: 6.60}}
      - name: child
        steps:
          - {name: keep, type: set_fact, vars: {kept: "{{ argument }}"}}
      - name: printer
        steps:
          - {name: review, type: gate, rules: [ask]}
          - name: print
            type: shell_exec
            params:
              command: |
                echo {{ version }} {{ account }} {{ nested.versions | join(' ') }} {{ version + 1 }} >> log
                echo {{ literal }} {{ copied }} {{ returned.kept }} {{ results[0].kept }} {{ results[1].kept }} >> log
                echo {{ argument }} {{ flag }} {{ file }} {{ answer }} >> log
                test -e ready
"""


@pytest.mark.parametrize("answer_command", ["resume", "approve"])
def test_numbers_keep_spelling_after_resume(cli_with_each_store, answer_command):
    cli_with_each_store.write_file("values.yaml", "file: 8.80\n")
    cli_with_each_store.run_workflow(NUMBERS_WORKFLOW, "--var", "flag=7.70", "--var-file", "values.yaml", code=75)
    cli_with_each_store(answer_command, "r", "--var", "answer=9.90", code=1 if answer_command == "resume" else 0)
    if answer_command == "approve":
        cli_with_each_store.resume_run(code=1)
    cli_with_each_store.write_file("ready", "")
    assert "warning" not in cli_with_each_store.resume_run().err
    expected_lines = ["3.10 012345670123 1.50 1e3 4.1", "2.20 3.10 4.40 5.50 007", "6.60 7.70 8.80 9.90"]
    assert cli_with_each_store.read_lines("log") == expected_lines * 2


def test_respelled_number_is_an_edit(cli):
    source = "workflows: [{name: main, steps: [{name: facts, type: set_fact, vars: {version: %s}}]}]"
    cli.run_workflow(source % "3.1")
    cli.write_source(source % "3.10")
    cli.resume_run("--rewind-changed")
    assert cli.get_steps()["facts"]["output_json"] == '{"version":3.10}'


def test_restart_with_respelled_number_is_an_override(cli):
    workflow = make_workflow_file(make_shell_step("print", "echo {{ version }} >> log; false"), vars={"version": 1.5})
    for version in ("3.1", "3.10"):
        cli.run_workflow(workflow, "--resume", "--var", f"version={version}", code=1)
    assert cli.read_lines("log") == ["3.1", "3.10"]


def test_restart_of_completed_run_with_same_number_does_not_warn(cli):
    workflow = make_workflow_file(make_shell_step("print", "echo {{ version }}"), vars={"version": 1.5})
    for _ in range(2):
        assert "warning" not in cli.run_workflow(workflow, "--resume", "--var", "version=3.10").err
