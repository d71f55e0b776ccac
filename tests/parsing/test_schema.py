"""`markov schema`, verified with the jsonschema package."""

import copy
import functools

import jsonschema
import pytest

import markov
from markov_ext.diagnostics.json_schema import SCHEMA_PARTS, SCHEMAS_BY_VALIDATOR, build_schema, build_validator_schema
from support.builders import make_call_step, make_shell_step, make_workflow, make_workflow_file
from support.harness import ROOT

EXAMPLES_DIRECTORY = ROOT / "examples"
FULL_WORKFLOW_FILE = make_workflow_file(
    make_shell_step("a", "true", retry={"attempts": 2}, artifacts={"x": {"path": "x"}}),
    make_call_step("b", "other", repeat={"until": "true", "max": 2}),
    workflows=[make_workflow("other", {"name": "c", "type": "mine"})],
    rules=[{"name": "rule", "action": "pause"}],
    step_types={"mine": {"base": "shell_exec", "defaults": {"command": "true"}}},
    connections={"main": {"type": "jev", "base_url": "http://localhost:1"}},
)


@functools.cache
def get_schema_validator(part="file"):
    return jsonschema.Draft7Validator(build_schema(part))


def get_schema_part(path):
    """Return the schema part that applies to `path`, or None if it is not a workflow source."""
    directory = next((parent for parent in path.parents if (parent / "workflows").is_dir()), None)
    if directory is None or EXAMPLES_DIRECTORY not in directory.parents:
        return "file" if "\nworkflows:" in "\n" + path.read_text() else None
    name = path.relative_to(directory).parts[0].removesuffix(".yaml")
    if name == "workflows":
        return "workflow"
    return name if name in SCHEMA_PARTS else None


def test_schema_command_prints_valid_draft_7_schemas(cli):
    assert cli("schema").json == build_schema("file") and cli("schema", "--part", "meta").json == build_schema("meta")
    for part in ("file", "workflow"):
        jsonschema.Draft7Validator.check_schema(build_schema(part))


def test_schema_accepts_every_example():
    files = {path: part for path in EXAMPLES_DIRECTORY.rglob("*.yaml") if (part := get_schema_part(path))}
    assert {"file", "workflow", "meta", "step_types", "rules"} <= set(files.values())
    for path, part in files.items():
        assert [
            error.message for error in get_schema_validator(part).iter_errors(markov.read_yaml_file(str(path)))
        ] == [], path


@pytest.mark.parametrize(
    "path",
    [
        ".",
        "workflows.0",
        "workflows.0.steps.0",
        "workflows.0.steps.0.params",
        "workflows.0.steps.0.retry",
        "workflows.0.steps.0.artifacts.x",
        "workflows.0.steps.1.repeat",
        "rules.0",
        "step_types.mine",
        "step_types.mine.defaults",
        "connections.main",
    ],
)
def test_schema_rejects_unknown_key(path):
    source = copy.deepcopy(FULL_WORKFLOW_FILE)
    assert get_schema_validator().is_valid(source)
    markov.get_by_path(source, path)["wehn"] = "x"
    assert not get_schema_validator().is_valid(source)


@pytest.mark.parametrize("path", [".", "workflows.0", "rules.0", "step_types.mine"])
def test_extension_keys_are_accepted(path):
    source = copy.deepcopy(FULL_WORKFLOW_FILE)
    markov.get_by_path(source, path)["x-common"] = {"retry": 3}
    assert get_schema_validator().is_valid(source)


def test_schema_accepts_template_in_param_but_not_in_step_key():
    assert get_schema_validator().is_valid(
        make_workflow_file(make_shell_step("a", "true", params={"env": "{{ env }}", "live_output": "{{ loud }}"}))
    )
    assert not get_schema_validator().is_valid(
        make_workflow_file(make_shell_step("a", "true", params={"live_output": "loudly"}))
    )
    assert not get_schema_validator().is_valid(make_workflow_file(make_shell_step("a", "true", timeout="{{ limit }}")))


SAMPLE_VALUES = [
    0,
    1,
    7,
    -2,
    1.5,
    True,
    "7",
    " 7 ",
    "Yes",
    "90s",
    "1h 30M",
    "64KB",
    "1.5 GiB",
    "10%",
    "soon",
    "PAUSE",
    [1],
    {},
]


@pytest.mark.parametrize("validator", [*SCHEMAS_BY_VALIDATOR, markov.RETRY, markov.NAMES, markov.RULE_KEYS["action"]])
def test_schema_and_parser_accept_same_values(validator):
    def is_accepted_by_parser(value):
        try:
            validator(value)
        except markov.ValidationError:
            return False
        return True

    is_valid = jsonschema.Draft7Validator(build_validator_schema(validator, False)).is_valid
    assert list(filter(is_valid, SAMPLE_VALUES)) == list(filter(is_accepted_by_parser, SAMPLE_VALUES))
