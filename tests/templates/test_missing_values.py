"""A missing or misspelled value is never coerced to empty or 0, and presence tests on optional values succeed."""

import pytest

import markov
from markov import CONDITION, FACT, PARAM, RULE, Compiler, InvalidWorkflowError, Scope, TemplateError
from support.builders import (
    make_call_step,
    make_fact_step,
    make_gate_step,
    make_logging_step,
    make_loop_keys,
    make_shell_step,
    make_workflow,
    make_workflow_file,
)
from support.fork_server import ForkedCli

VARIABLES = {"dry_run": True, "job": {"enabled": True, "size": 3, "owner": None}}
CHILD = make_workflow("child", make_fact_step("child_fact", counted=1))


@pytest.fixture
def cli(tmp_path, fork_server):
    return ForkedCli(tmp_path, fork_server)


def evaluate_expression(text, context=CONDITION, undefined_is_empty=False):
    """Evaluate `text` against VARIABLES, with `skipped` defined as a step that has not run."""
    compiler = Compiler({*VARIABLES, "skipped"}, ["skipped"])
    compiler.undefined_is_empty = undefined_is_empty
    return compiler.compile_text(text, context, "expression")(Scope(VARIABLES))


def make_source(context, expression):
    """Return a workflow file that evaluates `expression` in `context`, and then writes to the log."""
    template = f"{{{{ {expression} }}}}"
    steps = {
        "when": make_shell_step("subject", "true", when=expression),
        "for_each_when": make_shell_step("subject", "true", **make_loop_keys([1]), for_each_when=expression),
        "for_each": make_shell_step("subject", "true", **make_loop_keys(f"[{expression}]")),
        "until": make_call_step("subject", "child", repeat={"until": expression, "max": 1, "on_max": "stop"}),
        "that": {"name": "subject", "type": "assert", "that": f"({expression}) or true"},
        "failed_when": make_shell_step("subject", "true", failed_when=f"({expression}) and false"),
        "rule": make_gate_step("subject", "check"),
        "fact": make_fact_step("subject", value=template),
        "gate_fact": make_gate_step("subject", "unconditional", facts={"value": template}),
        "call_vars": make_call_step("subject", "child", vars={"value": template}),
        "params": make_shell_step("subject", f": {template}"),
        "if_tag": make_shell_step("subject", f"{{% if {expression} %}}:{{% endif %}} :"),
    }
    keys = {"vars": VARIABLES, "workflows": [CHILD]}
    keys["rules"] = [{"name": "check", "when": expression if context == "rule" else "true"}, {"name": "unconditional"}]
    if context == "handler":
        return make_workflow_file(
            make_shell_step("first", "true"),
            always=[make_logging_step("after", when=f"({expression}) or true")],
            **keys,
        )
    return make_workflow_file({**steps[context], "ignore_errors": True}, make_logging_step("after"), **keys)


CONTEXTS = ["when", "for_each_when", "for_each", "until", "that", "failed_when", "rule", "fact", "gate_fact"]
CONTEXTS += ["call_vars", "params", "if_tag", "handler"]
ERRORS = {
    "not dryrun": 'did you mean "dry_run"',
    "not job.enabeld": 'did you mean "enabled"',
    "job.state != 'done'": 'job has no "state"',
    "job.owner < 4": "job.owner has no value",
}
PRESENCE_TESTS = [
    "not job.failed",
    "job.children or true",
    "approved != true",
    "job.label == none",
    "none == job.label",
    "(job.label == '' or true)",
    "job.children | length == 0",
    "dryrun | default(true)",
    "job.enabeld is not defined",
    "job.weight | default(0) < 4",
]


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize(("expression", "message"), ERRORS.items())
def test_missing_value_fails_in_every_context(cli, context, expression, message):
    assert message in cli.run_workflow(make_source(context, expression), code=1).err
    assert cli.read_lines("log") == []


@pytest.mark.parametrize("context", CONTEXTS)
def test_presence_tests_pass_in_every_context(cli, context):
    expression = " and ".join(f"({test})" for test in PRESENCE_TESTS)
    assert evaluate_expression(expression) is True
    cli.run_workflow(make_source(context, expression))
    assert cli.read_lines("log") == ["after"]


@pytest.mark.parametrize("context", CONTEXTS)
def test_undefined_empty_disables_the_errors(cli, context):
    cli.run_workflow(make_source(context, " and ".join(ERRORS)), "--undefined", "empty")
    assert cli.read_lines("log") == ["after"]


@pytest.mark.parametrize("context", [CONDITION, RULE, FACT, PARAM])
@pytest.mark.parametrize(
    "text",
    [
        *("DRY_RUN", "dry_runs", "dry_rn", "dry_ran", "dry_rnu", "job['Enabled']", "job['en-abled']"),
        *("[job] | pluck:'enable'", "job.enable is none", "job.enable or 1", "job.enable | length > 0"),
        *("job.state == 0", "unknown == 'x'", "job.state in ['a']", "'a' not in job.tags", "unknown * 2"),
        *("job.count + 1", "job.owner - 1", "skipped.rc >= 1", "1 > skipped.rc", "job.owner | int", "[none] | sum"),
    ],
)
def test_expression_with_missing_value_is_an_error(context, text):
    with pytest.raises(TemplateError):
        evaluate_expression(text, context)
    evaluate_expression(text, context, undefined_is_empty=True)


@pytest.mark.parametrize(("name", "other"), [("node1", "node2"), ("id", "ip"), ("region", "regain_"), ("a", "a")])
def test_distinct_names_are_not_misspellings(name, other):
    assert not markov.is_misspelling(name, other)


def test_pluck_rejects_a_key_that_one_element_misspells():
    with pytest.raises(TemplateError, match='did you mean "adress"'):
        evaluate_expression("[{'address': 1}, {'adress': 2}] | pluck:'address'")
    assert evaluate_expression("[{'tag': 1, 'tags': []}, {'tags': []}] | pluck:'tag'") == [1, None]


def test_lookup_rejects_a_key_that_one_row_misspells(cli):
    step = make_fact_step("set", found={"from": "rows", "match": {"host": "b"}, "default": "none"})
    assert (
        'did you mean "hots"'
        in cli.run_workflow(make_workflow_file(step, vars={"rows": [{"host": "a"}, {"hots": "b"}]}), code=1).err
    )


def test_computed_key_is_not_checked_for_misspelling():
    assert evaluate_expression("job['enable' ~ '']") is None


def test_optional_key_is_null_in_facts_and_call_vars(cli):
    child = make_workflow("child", make_logging_step("show", "<{{ label }}{{ kept }}>"))
    steps = (
        make_fact_step("set", kept="{{ job.label }}"),
        make_call_step("pass_on", "child", vars={"label": "{{ job.label }}"}),
    )
    cli.run_workflow(make_workflow_file(*steps, vars=VARIABLES, workflows=[child]))
    assert (cli.get_output("set"), cli.read_lines("log")) == ({"kept": None}, ["<>"])


def test_counters_start_from_zero(cli):
    repeat = {"until": "total == 3", "max": 5}
    loop = make_call_step("loop", "child", vars={"total": "{{ repeat.previous.total + 1 }}"}, repeat=repeat)
    cli.run_workflow(
        make_workflow_file(
            make_fact_step("set", tries="{{ tries + 1 }}"),
            loop,
            workflows=[make_workflow("child", make_logging_step("n", "{{ total }}"))],
        )
    )
    assert (cli.get_output("set"), cli.read_lines("log")) == ({"tries": 1}, ["1", "2", "3"])


def test_rule_waits_for_the_fact_of_another_rule(cli):
    rules = [
        {"name": "low", "when": "risk < 5", "salience": 9, "set_fact": {"is_safe": True}},
        {"name": "high", "when": "risk >= 5", "action": "pause"},
        {"name": "assess", "set_fact": {"risk": 7}},
    ]
    cli.run_workflow(make_workflow_file(make_gate_step("review", "low", "high", "assess"), rules=rules), code=75)
    assert cli.get_output("review")["fired_rules"] == ["high", "assess"]


@pytest.mark.parametrize("condition", ["approved != true", "approved == false", "not approved"])
def test_undeclared_approval_pauses_until_it_is_given(cli, condition):
    rules = [{"name": "ask", "when": condition, "action": "pause"}]
    cli.run_workflow(
        make_workflow_file(make_gate_step("approve", "ask"), make_logging_step("deploy"), rules=rules), code=75
    )
    assert 'did you mean "approved"' in cli.resume_run("--var", "aproved=true", code=1).err
    cli.resume_run("--var", "approved=true")
    assert cli.read_lines("log") == ["deploy"]


@pytest.mark.parametrize("condition", ["approved == true", "force_deploy or hot_fix"])
def test_fact_that_tests_an_absent_variable_is_false(cli, condition):
    cli.run_workflow(make_workflow_file(make_fact_step("set", may_deploy=condition, requirement="numpy>=2")))
    assert cli.get_output("set") == {"may_deploy": False, "requirement": "numpy>=2"}


STEPS_WITH_PARAMS = {
    "shell_exec": {"command": "echo /data/VALUE"},
    "script_exec": {"interpreter": "sh", "content": "echo VALUE"},
    "write_file": {"path": "out", "content": "VALUE"},
    "prompt": {"message": "VALUE"},
    "http_request": {"url": "VALUE"},
    "k8s_job": {"image": "VALUE"},
    "k8s_job_wait": {"job_name": "VALUE"},
}


@pytest.mark.parametrize("step_type", STEPS_WITH_PARAMS)
@pytest.mark.parametrize(
    ("path", "message"), [("probe.stdout", "skipped"), ("location", "skipped"), ("job.sise", '"size"')]
)
def test_params_of_every_step_type_require_value(tmp_path, step_type, path, message):
    params = {key: text.replace("VALUE", f"{{{{ {path} }}}}") for key, text in STEPS_WITH_PARAMS[step_type].items()}
    steps = (
        make_shell_step("probe", "pwd"),
        make_fact_step("set", location="x"),
        {"name": "subject", "type": step_type, "params": params},
    )
    (tmp_path / "flow.json").write_text(markov.to_json(make_workflow_file(*steps, vars=VARIABLES)))
    step = markov.load_program(str(tmp_path / "flow.json")).get_entry_workflow().steps[-1]
    with pytest.raises(TemplateError, match=message):
        [render(Scope(VARIABLES), 0) for _, render in step.params]


def test_handler_that_reads_an_unreached_step_is_skipped(cli):
    handlers = [
        make_logging_step("remove", "rm {{ make.stdout }}/"),
        make_fact_step("copy", directory="{{ make.stdout }}"),
        make_logging_step("remove_copy", "rm {{ directory }}/"),
        make_logging_step("guarded", "<{{ make.stdout | default('none') }}{{ job.owner }}>"),
    ]
    result = cli.run_workflow(
        make_workflow_file(
            make_shell_step("fail", "false"), make_shell_step("make", "pwd"), always=handlers, vars=VARIABLES
        ),
        code=1,
    )
    assert 'handler step "always/remove" is skipped' in result.err and "| default" in result.err
    assert (cli.get_statuses()["always/remove"], cli.read_lines("log")) == ("skipped", ["<none>"])


@pytest.mark.parametrize("context", CONTEXTS)
def test_unknown_output_field_is_a_validation_error(cli, context):
    source = make_source(context, "probe.returncode")
    source["workflows"][0]["steps"].insert(0, make_shell_step("probe", "true"))
    path = str(cli.dir / cli.write_source(source))
    with pytest.raises(InvalidWorkflowError, match=r'probe has no "returncode".*stdout, stderr, exit_code'):
        markov.load_program(path)
    markov.load_program(path, undefined_is_empty=True)


def test_output_lines_are_computed_and_not_stored(cli):
    lines = make_fact_step("set", lines="{{ [probe.stdout_lines, probe.stderr_lines] }}")
    cli.run_workflow(make_workflow_file(make_shell_step("probe", r"printf 'a b\r\n\nc\n'"), lines))
    assert cli.get_output("set") == {"lines": [["a b", "", "c"], []]}
    assert "stdout_lines" not in cli.get_output("probe")


def test_skip_reason_shows_the_compared_values(cli):
    assert (
        "job.size = 3"
        in cli.run_workflow(make_workflow_file(make_logging_step("large", when="job.size > 5"), vars=VARIABLES)).err
    )


@pytest.mark.parametrize("source", ["flag", "file", "environment"])
def test_misspelled_input_is_rejected_from_every_source(cli, source):
    arguments = {
        "flag": ["--var", "dryrun=false"],
        "file": ["--var-file", cli.write_file("v.yaml", {"dry-run": False})],
    }
    environment = {"MARKOV_VAR_DRYRUN": "false"} if source == "environment" else {}
    workflow = make_workflow_file(make_logging_step("act", "{{ dry_run }}"), vars=VARIABLES)
    assert (
        'did you mean "dry_run"' in cli.run_workflow(workflow, *arguments.get(source, ()), env=environment, code=1).err
    )
    assert cli.read_lines("log") == []


def test_unused_definitions_with_similar_names_are_accepted(cli):
    loop = make_logging_step("count", "x", **make_loop_keys("hosts", "host"))
    steps = (
        loop,
        make_logging_step("show", "{{ port }}{{ file }}", **make_loop_keys(["f"], "file")),
        make_fact_step("set", files=1),
    )
    cli.run_workflow(make_workflow_file(*steps, vars={"hosts": [1], "port": 1, "sort": "name"}))
    assert cli.read_lines("log") == ["x", "1f"]
