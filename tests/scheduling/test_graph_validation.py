"""Validation of `needs` and `undoes`: one message with file and line for each error, and none for a valid workflow."""

import textwrap

import pytest
import yaml

import markov
from support.builders import (
    make_call_step,
    make_fact_step,
    make_gate_step,
    make_loop_keys,
    make_shell_step,
    make_workflow,
    make_workflow_file,
)

HEADER = """\
workflows:
  - name: main
    steps:
      - {name: build, type: shell_exec, params: {command: make}, register: built}
      - {name: pick, type: set_fact, vars: {region: eu}}
"""
SHELL = "type: shell_exec, params: {command: ls}"
MISSING_REGION = 'it reads "region", which step "pick" sets; add "pick" to its needs'
INVALID_SOURCES = {
    "unknown step": (
        f"  - {{name: last, needs: [biuld], {SHELL}}}",
        '6: step "last": needs: workflow "main" has no step "biuld" under steps (did you mean "build"?)',
    ),
    "later step": (
        f"  - {{name: early, needs: [late], {SHELL}}}\n  - {{name: late, {SHELL}}}",
        '6: step "early": needs: "late" is not above this step; a step needs earlier ones',
    ),
    "itself": (
        f"  - {{name: last, needs: [last], {SHELL}}}",
        '6: step "last": needs: "last" is not above this step; a step needs earlier ones',
    ),
    "line of the key": (
        "  - name: last\n    type: shell_exec\n    params: {command: ls}\n    needs: [absent]",
        '9: step "last": needs: workflow "main" has no step "absent" under steps',
    ),
    "needs on a handler": (
        f"always:\n  - {{name: last, needs: [build], {SHELL}}}",
        '7: step "last": handlers run in order, so a handler cannot have "needs"',
    ),
    "fact in a param": (
        "  - {name: last, needs: [build], type: shell_exec, params: {command: 'ls {{ region }}'}}",
        f'6: step "last": {MISSING_REGION}',
    ),
    "fact in a condition": (
        f"  - {{name: last, needs: [], when: region == 'eu', {SHELL}}}",
        f'6: step "last": {MISSING_REGION}',
    ),
    "fact in a loop's list": (
        f"  - {{name: last, needs: [], for_each: '[region]', as: item, {SHELL}}}",
        f'6: step "last": {MISSING_REGION}',
    ),
    "fact that the reader also sets": (
        "  - {name: last, needs: [], type: set_fact, vars: {region: '{{ region }}-1'}}",
        f'6: step "last": {MISSING_REGION}',
    ),
    "register": (
        "  - {name: last, needs: [], type: assert, that: [built.exit_code == 0]}",
        '6: step "last": it reads "built", which step "build" sets; add "build" to its needs',
    ),
    "step name": (
        "  - {name: last, needs: [], type: assert, that: [build.exit_code == 0]}",
        '6: step "last": it reads "build", which step "build" sets; add "build" to its needs',
    ),
    "fact of a later step": (
        (
            "  - {name: early, needs: [], type: assert, that: [zone == 1]}\n"
            "  - {name: late, type: set_fact, vars: {zone: 1}}"
        ),
        '6: step "early": it reads "zone", which step "late" sets; move "late" above it, and add it to its needs',
    ),
    "undoes under steps": (
        f"  - {{name: last, undoes: build, {SHELL}}}",
        '6: step "last": "undoes" belongs on a step under rescue or always',
    ),
    "undoes an unknown step": (
        f"rescue:\n  - {{name: last, undoes: biuld, {SHELL}}}",
        '7: step "last": undoes: workflow "main" has no step "biuld" under steps (did you mean "build"?)',
    ),
    "undoes a handler": (
        f"rescue:\n  - {{name: notify, {SHELL}}}\n  - {{name: last, undoes: notify, {SHELL}}}",
        '8: step "last": undoes: workflow "main" has no step "notify" under steps',
    ),
    "loop that undoes a loop": (
        (
            f"  - {{name: each, for_each: [1], as: item, {SHELL}}}\n"
            f"rescue:\n  - {{name: last, undoes: each, for_each: [1], as: other, {SHELL}}}"
        ),
        '8: step "last": it runs once for each item of "each", so it cannot have "for_each"',
    ),
}


def list_errors(directory, text):
    """Return the validation errors of the source `text`, each without the name of its file."""
    path = directory / "flow.yaml"
    path.write_text(text)
    try:
        markov.load_program(str(path))
    except markov.InvalidWorkflowError as error:
        assert all(line.startswith(f"{path}:") for line in str(error).splitlines()), error
        return [line.removeprefix(f"{path}:") for line in str(error).splitlines()]
    return []


@pytest.mark.parametrize("case", INVALID_SOURCES)
def test_invalid_source_gets_one_message_with_its_line(tmp_path, case):
    lines, expected = INVALID_SOURCES[case]
    assert list_errors(tmp_path, HEADER + textwrap.indent(lines, "    ")) == [expected]


def test_read_through_nested_callees_is_reported_at_the_call(tmp_path):
    callees = """
      - {name: last, needs: [build], workflow: outer}
  - {name: outer, steps: [{name: forward, workflow: inner}]}
  - {name: inner, steps: [{name: use, type: assert, that: [region == 'eu']}]}
"""
    assert list_errors(tmp_path, HEADER + callees[1:]) == [f'6: step "last": {MISSING_REGION}']


def test_run_refuses_an_invalid_graph_before_any_step(cli):
    source = make_workflow_file(make_shell_step("first", "touch ran"), make_shell_step("last", "ls", needs=["absent"]))
    result = cli.run_workflow(source, code=None)
    assert result.code != 0
    assert 'flow.yaml:12: step "last": needs: workflow "main" has no step "absent"' in result.err
    assert not (cli.dir / "ran").exists()


def make_reader_step(name, expression="region", **keys):
    return make_shell_step(name, f"echo {{{{ {expression} }}}}", **keys)


SET_REGION = make_fact_step("pick", region="eu")
READER_WORKFLOW = make_workflow("child", make_reader_step("use"))
VALID_SOURCES = {
    "transitive ancestor": make_workflow_file(
        SET_REGION, make_shell_step("middle", "ls", needs=["pick"]), make_reader_step("last", needs=["middle"])
    ),
    "step without needs": make_workflow_file(
        SET_REGION, make_shell_step("other", "ls", needs=[]), make_reader_step("last")
    ),
    "declared variable": make_workflow_file(SET_REGION, make_reader_step("last", needs=[]), vars={"region": "us"}),
    "handler": make_workflow_file(
        SET_REGION, make_shell_step("other", "ls", needs=[]), always=[make_reader_step("last")]
    ),
    "item of the same name": make_workflow_file(
        SET_REGION, make_reader_step("last", needs=[], **make_loop_keys([1], "region"))
    ),
    "template loop variable": make_workflow_file(
        SET_REGION, make_shell_step("last", "{% for region in [1] %}echo {{ region }}; {% endfor %}", needs=[])
    ),
    "template assignment": make_workflow_file(
        SET_REGION, make_shell_step("last", "{% set region = 1 %}echo {{ region }}", needs=[])
    ),
    "same facts in two branches": make_workflow_file(
        *({**make_fact_step(name, region="eu", host="{{ region }}.test"), "needs": []} for name in ("left", "right"))
    ),
    "same register in two branches": make_workflow_file(
        *(
            make_shell_step(name, "ls", needs=[], register="listing", failed_when="listing.exit_code > 1")
            for name in ("left", "right")
        )
    ),
    "gate fact of the same name": make_workflow_file(
        SET_REGION,
        make_gate_step("gate", "hold", needs=[], facts={"region": "us"}),
        rules=[{"name": "hold", "when": "region == 'eu'", "action": "pause"}],
    ),
    "call variable": make_workflow_file(
        SET_REGION, make_call_step("last", needs=[], vars={"region": "us"}), workflows=[READER_WORKFLOW]
    ),
    "item read by a callee": make_workflow_file(
        SET_REGION, make_call_step("last", needs=[], **make_loop_keys([1], "region")), workflows=[READER_WORKFLOW]
    ),
    "default of a callee": make_workflow_file(
        SET_REGION, make_call_step("last", needs=[]), workflows=[{**READER_WORKFLOW, "vars": {"region": "us"}}]
    ),
    "fact of a callee in until": make_workflow_file(
        SET_REGION,
        make_call_step("last", needs=[], repeat={"until": "region == 'eu'", "max": 2}),
        workflows=[make_workflow("child", SET_REGION)],
    ),
    "fact of a caller": make_workflow_file(
        SET_REGION,
        make_call_step("call"),
        workflows=[make_workflow("child", make_fact_step("other", region="us"), make_reader_step("use", needs=[]))],
    ),
    "step named like a caller's result": make_workflow_file(
        make_shell_step("build", "ls"),
        make_call_step("call"),
        workflows=[
            make_workflow("child", make_shell_step("other", "ls"), make_reader_step("use", "build.stdout", needs=[]))
        ],
    ),
    "item of an undone loop": make_workflow_file(
        make_shell_step("each", "ls", **make_loop_keys([1], "host")),
        rescue=[make_reader_step("undo", "host", undoes="each")],
    ),
}


@pytest.mark.parametrize("case", VALID_SOURCES)
def test_valid_source_has_no_errors(tmp_path, case):
    assert list_errors(tmp_path, yaml.safe_dump(VALID_SOURCES[case], sort_keys=False)) == []
