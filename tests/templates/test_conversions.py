"""Ambiguous conversions are errors, and YAML scalars preserve their source spelling."""

import pytest

import markov
from markov import CONDITION, PARAM, RULE, Compiler, InvalidWorkflowError, Scope, TemplateError
from support.builders import (
    PAUSE_UNTIL_GO_RULE,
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


@pytest.fixture
def cli(tmp_path, fork_server):
    return ForkedCli(tmp_path, fork_server)


def evaluate_text(text, context=CONDITION, form="expression", /, **names):
    return Compiler(set(names)).compile_text(text, context, form)(Scope(names))


def load_step(tmp_path, step_keys, file_keys=""):
    """Validate a workflow of one step, whose keys are given as lines of YAML."""
    body = "".join(f"    {line}\n" for line in step_keys.splitlines())
    (tmp_path / "flow.yaml").write_text(f"{file_keys}\nworkflows:\n- name: main\n  steps:\n  - name: subject\n{body}")
    return markov.load_program(str(tmp_path / "flow.yaml"))


def supply_variable(cli, source, name, text):
    """Return the arguments and the environment that supply a variable from `source`."""
    if source == "environment":
        return [], {f"MARKOV_VAR_{name.upper()}": text}
    if source == "flag":
        return ["--var", f"{name}={text}"], {}
    return ["--var-file", cli.write_file("v.yaml", f"{name}: {text}\n")], {}


VARIABLE_SOURCES = ["flag", "file", "environment"]
SHELL_STEP_PREFIX = "type: shell_exec\nparams:\n  command: "


@pytest.mark.parametrize("name", ["int", "integer", "float"])
@pytest.mark.parametrize("text", ["97%", "1,200.00", "12,5", "n/a", "", "nan", "1_000"])
def test_number_filter_requires_number_or_fallback(name, text):
    with pytest.raises(TemplateError, match="is not a number"):
        evaluate_text(f"text | {name}", text=text)
    assert evaluate_text(f"text | {name}(7)", text=text) == 7


@pytest.mark.parametrize("word", ["n", "F", "null", "None", "no\n"])
def test_false_words_convert_to_false(word):
    assert evaluate_text("[word | bool, not word, word == false]", RULE, word=word) == [False, True, True]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ 'disabled' | bool }}", "not a boolean word"),
        ("{% for host in 'a,b' %}{% endfor %}", "for needs a list"),
        ("{{ 'a,b' | join(' ') }}", "join needs a list"),
        ("{{ ['1,200', '900'] | max }}", 'cannot compare "1,200"'),
        ("{{ 'latest' is version('1', '>') }}", "not a version"),
        ("{{ '1' is version('1', '=>') }}", "version takes one of"),
    ],
)
def test_ambiguous_conversion_is_an_error(template, message):
    with pytest.raises(TemplateError, match=message):
        evaluate_text(template, PARAM, "value")


@pytest.mark.parametrize("context", [CONDITION, RULE, PARAM])
@pytest.mark.parametrize(
    "text",
    [
        *("'2.10.7' > '2.8.0'", "'v1.9' < 'v1.10'", "'2.10.1' > 2.9", "'1.0.0-rc1' < '1.0.0'"),
        "['2.10.7', '2.9', '2.8.0'] | sort == ['2.8.0', '2.9', '2.10.7']",
        *("['2.10.7', '2.8'] | max == '2.10.7'", "'6.10' is version('6.3', '>')", "'6.9' is version(6.10, 'lt')"),
        *("line == 'main'", "not (line != 'main')", "line in ['main']", "'main' in [line]", "line in {'main': 1}"),
        *("line in 'the main branch'", r"'a\nb\n' != 'a\nb'"),
    ],
)
def test_versions_and_lines_compare_by_value(context, text):
    assert evaluate_text(text, context, line="main\n") is True


@pytest.mark.parametrize("source", VARIABLE_SOURCES)
@pytest.mark.parametrize(
    ("default", "text", "expected"),
    [
        (["x"], "a,b", "[a][b]"),
        ([], "a", "[a]"),
        ([3.9], "3.10,3.11", "[3.10][3.11]"),
        ([3.9], "[3.10]", "[3.10]"),
        (1.5, "3.10", "[3.10]"),
        (90210, "01234", "[01234]"),
        (None, "007", "[007]"),
        (True, "n", "[False]"),
    ],
)
def test_supplied_variable_preserves_spelling(cli, source, default, text, expected):
    arguments, environment = supply_variable(cli, source, "given", text)
    step = make_logging_step("show", "{% for item in [given] | flatten %}[{{ item }}]{% endfor %}")
    cli.run_workflow(make_workflow_file(step, vars={"given": default}), *arguments, env=environment)
    assert cli.read_lines("log") == [expected]


@pytest.mark.parametrize("source", VARIABLE_SOURCES)
def test_map_variable_accepts_only_json(cli, source):
    arguments, environment = supply_variable(cli, source, "labels", "a=b")
    workflow = make_workflow_file(make_logging_step("show", "{{ labels }}"), vars={"labels": {}})
    assert "a map in JSON" in cli.run_workflow(workflow, *arguments, env=environment, code=1).err


def test_trailing_newline_is_preserved_only_in_content(cli):
    line = "{{ probe.stdout }}"
    params = {"chdir": line, "env": {"NAME": line}, "args": [line], "stdin": line}
    print_step = make_shell_step("show", f"""cat; printf '<%s>' "$NAME" "{line}/x" """, params=params)
    write = {"name": "write", "type": "write_file", "params": {"path": f"{line}/file", "content": line}}
    cli.run_workflow(
        make_workflow_file(
            make_shell_step("probe", "mkdir work; echo work"),
            print_step,
            write,
            make_fact_step("set", path=f"{line}/x"),
        )
    )
    assert cli.get_output("show")["stdout"] == "work\n<work><work/x><work>"
    assert (cli.read_file("work/file"), cli.get_output("set")) == ("work\n", {"path": "work/x"})


def test_trailing_newline_is_stripped_from_url_and_header(tmp_path):
    keys = 'type: http_request\nparams: {url: "{{ line }}/x", headers: {A: "{{ line }}"}, body: "{{ line }}"}'
    step = load_step(tmp_path, keys, "vars: {line: x}").get_entry_workflow().steps[0]
    params = {name: render(Scope({"line": "a\n"}), 0) for name, render in step.params}
    assert params == {"url": "a/x", "headers": {"A": "a"}, "body": "a\n"}


@pytest.mark.parametrize(
    "script",
    [
        'if [ "VALUE" = true ]; then echo yes; fi',
        "if [ true = VALUE ]; then echo yes; fi",
        'flag=VALUE; if test "$flag" = "true"; then echo yes; fi',
        "case VALUE in true) echo yes;; esac",
        "if VALUE; then echo yes; fi",
    ],
)
def test_shell_test_of_boolean_requires_lower_filter(cli, script):
    workflow = make_workflow_file(make_shell_step("test", script.replace("VALUE", "{{ flag }}")), vars={"flag": True})
    assert "| lower" in cli.run_workflow(workflow, code=1).err
    workflow = make_workflow_file(
        make_shell_step("test", script.replace("VALUE", "{{ flag | lower }}")), vars={"flag": True}
    )
    cli("run", cli.write_source(workflow), "--run-id", "lower")
    assert cli.get_output("test", "lower")["stdout"] == "yes\n"


def test_numbers_preserve_spelling_after_resume(cli):
    cli.write_file("v.yaml", "python: 3.10\nzip: 01234\n")
    child = make_workflow("child", make_logging_step("show", "{{ passed }}"))
    steps = [
        make_fact_step("set", copy="{{ python }}"),
        make_gate_step("review", "hold"),
        make_logging_step("show", "{{ python }} {{ copy }} {{ zip }} {{ python + 1 }} {{ python == 3.1 }}"),
        make_logging_step("loop", "{{ item }}", **make_loop_keys("[copy]")),
        make_call_step("pass_on", "child", vars={"passed": "{{ copy }}"}),
    ]
    cli.run_workflow(
        make_workflow_file(*steps, rules=[PAUSE_UNTIL_GO_RULE], workflows=[child]), "--var-file", "v.yaml", code=75
    )
    cli.resume_run("--var", "go=true")
    assert cli.read_lines("log") == ["3.10 3.10 01234 4.1 True", "3.10", "3.10"]


@pytest.mark.parametrize("padding", [0, 20_000])
def test_json_file_of_any_size_preserves_number_spelling(padding):
    assert repr(markov.read_yaml(b"[3.10, 1e3, 2.5]" + b" " * padding, "data.json")) == "[3.10, 1e3, 2.5]"


def test_unquoted_mode_is_octal(cli):
    step = "{name: write, type: write_file, params: {path: out, content: x, mode: 0640}}"
    cli.run_workflow(f"workflows: [{{name: main, steps: [{step}]}}]")
    assert (cli.dir / "out").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("step_keys", "file_keys", "message"),
    [
        (SHELL_STEP_PREFIX + "ls\nwhen: ! dry_run", "", "not dry_run"),
        (SHELL_STEP_PREFIX + "ls\nfailed_when: !dry_run", "", "not dry_run"),
        (SHELL_STEP_PREFIX + "! grep x file", "", "quote"),
        (SHELL_STEP_PREFIX + "echo fixes #42", "", "quote the value"),
        (SHELL_STEP_PREFIX + "ls", "vars: {root: /a, logs: '{{ root }}/logs'}", "set_fact"),
        (SHELL_STEP_PREFIX + "ls", "vars: {root: /a, paths: [{logs: '{{ root }}'}]}", "set_fact"),
        (SHELL_STEP_PREFIX + "ls\n  chdir: $HOME/work", "", "markov_env.HOME"),
        (SHELL_STEP_PREFIX + "ls\n  chdir: '{{ root }}'", "vars: {root: '${HOME}/work'}", "markov_env.HOME"),
        ("type: write_file\nparams: {path: $OUT/x, content: x}", "", "markov_env.OUT"),
        ("type: load_artifact\nartifacts: {report: {path: $OUT/x}}", "", "markov_env.OUT"),
        (SHELL_STEP_PREFIX + "ls\n  env: {PATH: 'bin:$PATH'}", "", "markov_env.PATH"),
        (SHELL_STEP_PREFIX + 'echo "a: b"', "", "quote the value"),
        (SHELL_STEP_PREFIX + "docker inspect -f '{{json .Config}}'", "", "raw"),
        (SHELL_STEP_PREFIX + "ls {{ root }}", "vars: {root: ~/work}", "will not expand"),
    ],
)
def test_source_that_yaml_or_markov_would_alter_is_rejected(tmp_path, step_keys, file_keys, message):
    with pytest.raises(InvalidWorkflowError, match=message):
        load_step(tmp_path, step_keys, file_keys)


@pytest.mark.parametrize(
    ("step_keys", "file_keys"),
    [
        (SHELL_STEP_PREFIX + "echo a # a comment", ""),
        (SHELL_STEP_PREFIX + "'echo \"fixes #42\"'", ""),
        (SHELL_STEP_PREFIX + "ls\nwhen: '! dry_run'", "vars: {dry_run: true}"),
        (SHELL_STEP_PREFIX + "ls\n  env: {PRICE: $5, PATTERN: 'a$'}", "vars: {format: '{{ .Id }}'}"),
        ("<<: *common", "x-common: &common {type: shell_exec, params: {command: ls}}"),
    ],
)
def test_similar_correct_source_is_accepted(tmp_path, step_keys, file_keys):
    assert load_step(tmp_path, step_keys, file_keys).warnings == []


def test_markov_env_reads_environment(cli):
    cli.run_workflow(
        make_workflow_file(make_logging_step("show", "{{ markov_env.STAGE }} {{ markov_env.CI or 'local' }}")),
        env={"STAGE": "test"},
    )
    assert cli.read_lines("log") == ["test local"]


def test_non_comment_brace_hash_is_preserved():
    command = "parallel echo {#} {%} ::: a; echo ${#name} {#}"
    assert evaluate_text(command + "{# comment #}", PARAM, "value") == command
