"""Validation errors and warnings, which are reported before any step runs."""

import pytest

import markov
from support.builders import make_fact_step, make_loop_keys, make_shell_step, make_workflow_file

# The step under test is on line 5.
SOURCE_TEMPLATE = """\
workflows:
  - name: main
    steps:
      - {name: first, type: set_fact, vars: {known: 1}}
      - STEP
  - {name: child, steps: []}
rules: [{name: hold, action: pause}, {name: drop, action: skip}]
vars: {home: ~/x, price: $5, plain: text}
"""
SHELL_STEP = "name: s, type: shell_exec, params: {command: x}"


@pytest.fixture
def get_diagnostics(cli, monkeypatch):
    """Return a function that returns a source's errors, or its warnings if `is_valid`."""
    monkeypatch.chdir(cli.dir)

    def load_source(content, is_valid=False):
        try:
            warnings = markov.load_program(cli.write_file("f.yaml", content)).warnings
        except markov.InvalidWorkflowError as error:
            assert not is_valid, error
            return str(error).splitlines()
        assert is_valid
        return warnings

    return load_source


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (f"{SHELL_STEP}, chdir: x", 'step "s": unknown key "chdir"; what a step type takes goes under "params"'),
        (f"{SHELL_STEP}, wehn: x", 'step "s": unknown key "wehn" (did you mean "when"?)'),
        (f"{SHELL_STEP}, When: x", '(did you mean "when"?)'),
        ("name: s, type: shell_exec, params: {command: x, chdri: y}", 'param "chdri" (did you mean "chdir"?)'),
        (f"{SHELL_STEP}, when: known | lenght", '(did you mean "length"?)'),
        ("name: s, type: shell_exec", 'shell_exec needs the param "command"'),
        ("name: s, type: script_exec, params: {content: x}", 'needs the param "interpreter"'),
        ("name: s, type: script_exec, params: {interpreter: sh}", 'one of "content" and "path"'),
        ("name: s, type: script_exec, params: {interpreter: sh, content: x, path: y}", 'one of "content" and "path"'),
        ("name: s, type: write_file, params: {path: x}", 'needs the param "content"'),
        ("name: s, type: write_file, params: {path: x, content: y, mode: rw}", "mode must be an octal mode"),
        ("name: s, type: write_file, params: {path: x, content: y, mode: '0999'}", "mode must be an octal mode"),
        ("name: s, type: prompt", 'needs the param "message"'),
        ("name: s, type: prompt, params: {message: m, choices: [a], default: b}", '"b" is not one of the choices'),
        ("name: s, type: set_fact", 'set_fact needs "vars"'),
        ("name: s, type: assert", 'assert needs "that"'),
        ("name: s, type: gate", 'gate needs "rules"'),
        ("name: s, type: load_artifact", 'load_artifact needs "artifacts"'),
        (f"{SHELL_STEP}, artifacts: {{a: {{format: yaml}}}}", 'needs "path"'),
        (f"{SHELL_STEP}, artifacts: {{a: {{path: p, format: ymal}}}}", '(did you mean "yaml"?)'),
        (f"{SHELL_STEP}, artifacts: {{a: {{path: p, source: s3}}}}", "must be one of local, k8s"),
        ("type: set_fact, vars: {}", 'step 2: needs "name"'),
        ("name: s", 'needs "type" or "workflow"'),
        (f"{SHELL_STEP}, timeout: soon", "timeout must be seconds, or a duration"),
        (f"{SHELL_STEP}, timeout: -1", "timeout must be seconds, or a duration"),
        (f"{SHELL_STEP}, max_output: lots", "max_output must be bytes"),
        (f"{SHELL_STEP}, ignore_errors: maybe", "ignore_errors must be true or false"),
        (f"{SHELL_STEP}, retry: 0", "must be at least 1"),
        (f"{SHELL_STEP}, retry: {{attemps: 2}}", '(did you mean "attempts"?)'),
        ("name: s, type: shell_exec, params: {command: [a, b]}", "command must be text"),
        ("name: s, type: shell_exec, params: {command: x, env: [a]}", "env must be a map"),
        ("name: first, workflow: child", 'step "first" is defined twice (also at f.yaml:4)'),
        ("name: s, workflow: chlid", 'workflow "chlid" not found (did you mean "child"?)'),
        ("name: s, workflow: '{{ known }}', workflow_names: [other]", 'workflow "other" not found'),
        ("name: s, type: shell_exce", 'unknown type "shell_exce" (did you mean "shell_exec"?)'),
        ("name: s, type: gate, rules: [hodl]", 'unknown rule "hodl" (did you mean "hold"?)'),
        ("name: s, type: shell_exec, workflow: child", '"type" and "workflow" do not go together'),
        ("name: s, workflow: child, repeat: {until: true, max: 1}, for_each: [1], as: i", "do not go together"),
        ("name: s, workflow: child, repeat: {max: 1}", 'needs "until"'),
        ("name: s, workflow: child, repeat: {until: true, max: 0}", "must be at least 1"),
        ("name: s, workflow: child, repeat: {until: true, max: 1, on_max: go}", "must be one of fail, stop"),
        ("name: s, workflow: child, params: {a: 1}", '"params" does not belong on a call'),
        (f"{SHELL_STEP}, repeat: {{until: true, max: 1}}", '"repeat" does not belong on a shell_exec step'),
        (f"{SHELL_STEP}, vars: {{a: 1}}", '"vars" does not belong on a shell_exec step'),
        (f"{SHELL_STEP}, that: [true]", '"that" does not belong'),
        (f"{SHELL_STEP}, concurrency: 2", '"concurrency" needs "for_each"'),
        (f"{SHELL_STEP}, for_each: [1]", '"for_each" needs "as"'),
        (f"{SHELL_STEP}, for_each: 3, as: i", "for_each must be a list or an expression"),
        (f"{SHELL_STEP}, for_each: [1], as: i, max_failures: half", "a count, or a percentage"),
        (f"{SHELL_STEP}, when: known >", 'step "s": when: '),
        (f"{SHELL_STEP}, failed_when: (known", 'step "s": failed_when: '),
        ("name: s, type: shell_exec, params: {command: '{{ known'}", 'step "s": command: '),
        ("name: s, type: shell_exec, params: {command: '{% if known %}'}", 'step "s": command: '),
        ("name: __jev__/x, workflow: child", "reserved"),
        (f"{SHELL_STEP}, register: markov_x", "the prefix markov_ is reserved"),
        (f"{SHELL_STEP}, for_each: [1], as: markov_x", "the prefix markov_ is reserved"),
        ("name: s, type: set_fact, vars: {markov_x: 1}", "the prefix markov_ is reserved"),
        *((f"name: s, type: {name}", f'"{name}" is not supported here') for name in markov.UNSUPPORTED_TYPES),
        ("name: s, type: openshell_sandbox", '"openshell_sandbox" is not supported here'),
    ],
)
def test_invalid_step_reports_location_and_cause(get_diagnostics, step, message):
    (error,) = get_diagnostics(SOURCE_TEMPLATE.replace("STEP", f"{{{step}}}"))
    assert error.startswith("f.yaml:5: ") and message in error


MAIN_WORKFLOW = "workflows: [{name: main, steps: []}]\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "f.yaml: no workflow is defined"),
        ("- a", "f.yaml:1: must hold a map"),
        (MAIN_WORKFLOW + "froks: 2", 'f.yaml:2: unknown key "froks" (did you mean "forks"?)'),
        (MAIN_WORKFLOW + "forks: many", "f.yaml:2: forks must be a whole number"),
        (MAIN_WORKFLOW + "entrypoint: mian", 'f.yaml:2: entrypoint: workflow "mian" not found (did you mean "main"?)'),
        (MAIN_WORKFLOW + "vars: {markov_run_id: 1}", 'f.yaml:2: "markov_run_id" cannot be set'),
        (
            MAIN_WORKFLOW + "rules: [{name: a, action: stop}]",
            'f.yaml:2: rule "a": action must be one of continue, skip, pause',
        ),
        (MAIN_WORKFLOW + "rules: [{name: a}, {name: a}]", 'f.yaml:2: rule "a" is defined twice'),
        (MAIN_WORKFLOW + "rules: [{name: a, when: 1 +}]", 'f.yaml:2: rule "a": when: '),
        (MAIN_WORKFLOW + "rules: [{when: true}]", 'f.yaml:2: rule 1: needs "name"'),
        (MAIN_WORKFLOW + "rules: [{file: none.yaml}]", "f.yaml:2: none.yaml does not exist"),
        (MAIN_WORKFLOW + "rules: [{file: f.yaml, name: a}]", "f.yaml:2: a rule with a file has no other keys"),
        (MAIN_WORKFLOW + "step_types: {t: {params: {}}}", 'f.yaml:2: step type "t": needs "base"'),
        (
            MAIN_WORKFLOW + "step_types: {t: {base: shell_exec}, u: {base: t}}",
            'f.yaml:2: step type "u": unknown type "t"',
        ),
        ("workflows: [{name: a, steps: []}, {name: b, steps: []}]", 'f.yaml: needs "entrypoint", one of a, b'),
        ("workflows:\n- {name: a, steps: []}\n- {name: a, steps: []}", 'f.yaml:3: workflow "a" is defined twice'),
        ("workflows:\n- name: a", 'f.yaml:2: workflow "a": needs "steps"'),
        ("workflows:\n- name: a\n  steps:\n  - echo hi", "f.yaml:4: a step must be a map"),
    ],
)
def test_invalid_file_reports_location_and_cause(get_diagnostics, text, message):
    (error,) = get_diagnostics(text)
    assert error.startswith(message)


def test_step_names_with_colliding_checkpoint_keys_are_rejected(get_diagnostics):
    source = make_workflow_file(make_shell_step("a", "x"), always=[make_shell_step("a", "x")])
    assert "defined twice" in get_diagnostics(source)[0]
    source = make_workflow_file(make_shell_step("rescue/a", "x"), rescue=[make_shell_step("a", "x")])
    assert "another step's name" in get_diagnostics(source)[0]
    source = make_workflow_file(make_shell_step("a[0]", "x"), make_shell_step("a", "x", **make_loop_keys([1])))
    assert "items of a loop" in get_diagnostics(source)[0]


def test_step_names_may_contain_special_characters(cli):
    names = ["two words", "é/ü", "a[0]", "rescue/x", "it's 100%", "-", "{{ x }}"]
    cli.run_workflow(make_workflow_file(*(make_shell_step(name, 'echo "$MARKOV_STEP" >> log') for name in names)))
    assert cli.read_lines("log") == names


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (f"{SHELL_STEP}, when: knwon", '"knwon" is read but defined nowhere (did you mean "known"?)'),
        ("name: s, type: gate, rules: [drop]", 'no later step can notice that rule "drop" skips'),
        ("name: s, type: gate, rules: [hold], on_pause: x", "on_pause has no effect"),
    ],
)
def test_lint_warning_reports_location_and_cause(get_diagnostics, step, message):
    (warning,) = get_diagnostics(SOURCE_TEMPLATE.replace("STEP", f"{{{step}}}"), is_valid=True)
    assert warning.startswith("f.yaml:5: ") and message in warning


@pytest.mark.parametrize(
    "step",
    [
        "name: s, type: shell_exec, params: {command: 'ls {{ home | safe }} {{ price | quote }} {{ plain }}'}",
        "name: s, type: gate, rules: [drop]}\n      - {name: t, workflow: child, when: s.action != 'skip'",
        "name: s, type: shell_exec, params: {command: 'echo {{ price }}'}",
        "name: s, workflow: child, vars: {version: 3.10}",
        f"{SHELL_STEP}, when: true, failed_when: result.rc > 1, ignore_errors: yes, at_most_once: 'false'",
        f"{SHELL_STEP}, when: '{{{{ known > 1 }}}}', timeout: 0, description: ",
        f"{SHELL_STEP}, when: markov_run_id and first.known",
    ],
)
def test_valid_step_produces_no_warning(get_diagnostics, step):
    assert get_diagnostics(SOURCE_TEMPLATE.replace("STEP", f"{{{step}}}"), is_valid=True) == []


def test_variable_that_the_shell_would_not_expand_is_an_error(get_diagnostics):
    (error,) = get_diagnostics(
        SOURCE_TEMPLATE.replace("STEP", "{name: s, type: shell_exec, params: {command: 'ls {{ home }}'}}")
    )
    assert error.startswith("f.yaml:5: ") and 'not expand the $, ` or ~ in "home"' in error


def test_durations_and_sizes_are_parsed_with_units():
    durations = [2, "2.5", "90s", "5m", "1h30m", "250ms"]
    assert list(map(markov.parse_duration, durations)) == [2, 2.5, 90, 300, 5400, 0.25]
    sizes = [7, "64KB", "10M", "1.5GB", "2 MiB"]
    assert list(map(markov.parse_size, sizes)) == [7, 65536, 10 << 20, 3 << 29, 2 << 20]


def test_every_command_reports_every_error_before_any_step(cli):
    steps = [make_shell_step("a", "echo a >> log; false")]
    cli.run_workflow(make_workflow_file(*steps), code=1)
    path = cli.write_source(
        make_workflow_file(*steps, make_shell_step("b", "x", wehn=1), {"name": "c", "workflow": "none"})
    )
    for command in (["validate", path], ["run", path], ["resume", "r"]):
        errors = cli(*command, code=1).err.splitlines()
        assert [error.partition("flow.yaml:")[2][:12] for error in errors] == ['12: step "b"', '14: step "c"']
    assert cli.read_lines("log") == ["a"]


def test_warnings_are_printed_and_do_not_fail_run(cli):
    result = cli.run_workflow(
        make_workflow_file(
            make_fact_step("a", x="{{ region }}"), make_shell_step("b", "x", when="nope"), vars={"region": "eu"}
        ),
        "--var",
        "zone=us",
    )
    assert '"nope" is read but defined nowhere' in result.err
    assert "nothing reads --var zone" in result.err
    assert cli("validate", "src/flow.yaml").out.splitlines()[-1] == "valid"


def test_missing_source_file_fails_without_creating_store(cli):
    assert cli("run", "none.yaml", code=1).err == "Error: none.yaml: No such file or directory\n"
    assert not (cli.dir / "markov-state.db").exists()


def test_reading_item_scoped_fact_after_loop_is_rejected(cli):
    loop = {"for_each": [1], "as": "x"}
    rule = {"name": "risky", "action": "skip", "set_fact": {"hold": True}}
    fact_step = {"name": "add", "type": "set_fact", "vars": {"total": "{{ x }}"}, **loop}
    gate_step = {"name": "check", "type": "gate", "rules": ["risky"], **loop}
    steps = (
        fact_step,
        {**fact_step, "name": "kept", "register": "all"},
        gate_step,
        make_shell_step("ship", "echo {{ total }}", when="not hold"),
    )
    errors = cli("validate", cli.write_source(make_workflow_file(*steps, rules=[rule])), code=1).err
    assert '"total" is set only within each item' in errors and '"hold" is set only' in errors
    assert errors.count("is set only") == 3
    handler_source = cli.write_source(
        make_workflow_file(fact_step, always=[make_shell_step("report", "true", when="total")])
    )
    assert '"total" is set only' in cli("validate", handler_source, code=1).err


@pytest.mark.parametrize("is_aggregated", [False, True])
def test_fact_of_registered_loop_is_item_scoped_unless_aggregated(cli, is_aggregated):
    loop_step = {
        "name": "look",
        "type": "set_fact",
        "vars": {"found": True},
        "for_each": [1],
        "as": "x",
        "register": "all",
    }
    steps = [loop_step]
    if is_aggregated:
        steps.append(make_fact_step("aggregate", found="{{ all | length }}"))
    source = cli.write_source(make_workflow_file(*steps, {"name": "check", "type": "assert", "that": ["found"]}))
    result = cli("validate", source, code=0 if is_aggregated else 1)
    assert ('"found" is set only within each item' in result.err) != is_aggregated
