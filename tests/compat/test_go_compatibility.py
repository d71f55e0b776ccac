"""Behaviour that workflow files written for Go Markov depend on."""

from support.builders import get_captured_value, make_capture_step, make_fact_step, make_shell_step, make_workflow_file
from support.servers import make_http_step


def test_boolean_renders_in_lower_case_in_args_env_and_stdin(cli):
    params = {"args": ["{{ dry }}"], "env": {"DRY": "{{ dry }}"}, "stdin": "{{ dry }}"}
    write_step = {"name": "save", "type": "write_file", "params": {"path": "saved", "content": "{{ dry }}"}}
    cli.run_workflow(
        make_workflow_file(make_shell_step("show", "echo $DRY $(cat)", params=params), write_step, vars={"dry": True})
    )
    assert (cli.get_output("show")["stdout"], cli.read_file("saved")) == ("true true true\n", "true")


def test_bare_step_output_is_rejected_but_file_name_is_literal(cli):
    stderr = cli.run_workflow(
        make_workflow_file(make_shell_step("report", "true"), make_fact_step("f", bad="report.stderr")), code=1
    ).err
    assert '"report.stderr" is ambiguous' in stderr
    cli.run_workflow(make_workflow_file(make_shell_step("report", "true"), make_fact_step("f", file="report.md")))
    assert cli.get_output("f") == {"file": "report.md"}


def test_bare_condition_reads_variable_supplied_only_by_flag(cli):
    cli.run_workflow(make_workflow_file(make_fact_step("f", go="not dry_run")), "--var", "dry_run=true")
    assert cli.get_output("f") == {"go": False}


def test_pongo_filters_truncatechars_and_seq_are_supported(cli):
    cli.run_workflow(make_workflow_file(make_capture_step("'abcdefgh' | truncatechars:6, '' | seq")))
    assert get_captured_value(cli) == ["abc...", []]


def test_response_header_lookup_is_case_insensitive(cli, start_server):
    server = start_server(lambda request: request.send_reply({}, headers={"X-Left": "7"}))
    cli.run_workflow(
        make_workflow_file(
            make_http_step("get", server.url), make_capture_step("get.headers['X-Left'], get.headers['x-left']")
        )
    )
    assert get_captured_value(cli) == ["7", "7"]
