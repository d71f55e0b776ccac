"""Loading a program from a workflow directory."""

import json

import pytest

import markov
from support.builders import make_fact_step, make_shell_step, make_workflow_file

FILES = {
    "meta.yaml": {"entrypoint": "start", "forks": 2},
    "vars.yaml": {"a": 1},
    "vars/more.yml": {"b": 2},
    "rules.yaml": [{"name": "inline", "set_fact": {"c": 3}}, {"file": "policy/extra.yaml"}],
    "policy/extra.yaml": {"rules": [{"name": "included", "set_fact": {"d": 4}}]},
    "step_types.yaml": {"script": {"base": "script_exec", "params": {"interpreter": "sh"}}},
    "step_types/more.json": json.dumps({"decide": {"base": "gate"}}),
    "scripts/say.sh": 'echo "$@" > said',
    "workflows/any-name.yaml": {
        "name": "start",
        "steps": [
            {"name": "gate", "type": "decide", "rules": ["inline", "included"]},
            {"name": "call", "workflow": "tools.text.say"},
        ],
    },
    "workflows/tools/text/say.yaml": {
        "name": "say",
        "steps": [{"name": "say", "type": "script", "params": {"path": "say.sh", "args": "{{ [a, b, c, d] }}"}}],
    },
}


def write_files(cli, files, directory="src"):
    for name, content in files.items():
        cli.write_file(f"{directory}/{name}", content)
    return str(cli.dir / directory)


def get_validation_errors(path):
    with pytest.raises(markov.InvalidWorkflowError) as exception_info:
        markov.load_program(path)
    return str(exception_info.value).replace(path + "/", "")


def test_directory_parts_are_loaded_and_other_files_are_ignored(cli):
    ignored_paths = [
        "workflows/.main.yaml",
        "workflows/.git/x.yaml",
        "workflows/main.yaml~",
        "vars/._a.yaml",
        "README.md",
    ]
    empty_files = {"connections.yaml": "", "decisions.yaml": "# none yet", "workflows/later.yaml": "# soon"}
    cli("run", write_files(cli, {**FILES, **empty_files, **dict.fromkeys(ignored_paths, "{[")}))
    assert cli.read_file("said") == "1 2 3 4\n"


def test_config_map_symlink_layout_is_loaded(cli):
    write_files(cli, FILES, "src/..2027_01_01")
    (cli.dir / "src/..data").symlink_to("..2027_01_01")
    for name in {name.partition("/")[0] for name in FILES}:
        (cli.dir / "src" / name).symlink_to(f"..data/{name}")
    (cli.dir / "src/workflows/tools/loop").symlink_to("..")
    cli("run", "src/")
    assert cli.read_file("said") == "1 2 3 4\n"


def test_workflow_in_subdirectory_is_named_by_its_path(cli):
    program = markov.load_program(write_files(cli, {"workflows/tools/z.yaml": {"name": "y", "steps": []}}))
    assert list(program.workflows) == ["tools.z"]
    assert [warning.partition("z.yaml:1: ")[2] for warning in program.warnings] == [
        'a workflow in a subdirectory is named by its path, so this one is "tools.z"'
    ]


def test_only_workflows_directory_is_required(cli):
    program = markov.load_program(write_files(cli, {"workflows/only.yaml": {"name": "one", "steps": []}}))
    assert program.get_entry_workflow().name == "one"
    assert "it needs files under workflows/" in get_validation_errors(
        write_files(cli, {"vars.yaml": {"a": 1}}, "other")
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("vars/z.yaml", {"a": 2}, 'vars/z.yaml:1: variable "a" is defined twice (also at vars.yaml:1)'),
        ("step_types/z.yaml", FILES["step_types.yaml"], "is defined twice (also at step_types.yaml:1)"),
        ("workflows/z.yaml", {"name": "start", "steps": []}, "is defined twice (also at workflows/any-name.yaml:1)"),
        (
            "workflows/z.yaml",
            {"name": "z", "steps": [make_shell_step("s", "x", wehn=1)]},
            'workflows/z.yaml:7: step "s": unknown',
        ),
        ("meta.yaml", {"entrypoint": "start", "vars": {}}, 'meta.yaml:2: unknown key "vars"'),
        ("vars/z.yaml", "- a", "vars/z.yaml:1: must hold a map"),
        ("policy/extra.yaml", {"rules": [{"name": "included"}, {"file": "policy/extra.yaml"}]}, "included twice"),
    ],
)
def test_validation_error_reports_file_name(cli, name, content, message):
    assert message in get_validation_errors(write_files(cli, {**FILES, name: content}))


def test_file_names_are_matched_case_insensitively(cli):
    names = {"meta.yaml": "Meta.YAML", "vars.yaml": "VARS.yaml", "vars/more.yml": "Vars/More.yml"}
    program = markov.load_program(write_files(cli, {names.get(name, name): content for name, content in FILES.items()}))
    assert (program.meta["forks"], program.vars) == (2, {"a": 1, "b": 2})


def test_rule_and_script_paths_are_relative_to_workflow_file(cli):
    write_files(cli, {name: FILES[name] for name in ("policy/extra.yaml", "scripts/say.sh")})
    script_step = {
        "name": "say",
        "type": "script_exec",
        "params": {"interpreter": "sh", "path": "say.sh", "args": "{{ d }}"},
    }
    cli.run_workflow(
        make_workflow_file(
            {"name": "g", "type": "gate", "rules": "included"}, script_step, rules=[{"file": "policy/extra.yaml"}]
        )
    )
    assert cli.read_file("said") == "4\n"


def test_entrypoint_is_selected_by_default_flag_or_key(cli):
    other_workflow = {"name": "other", "steps": [make_fact_step("in_other", x=1)]}
    path = cli.write_file(
        "src/flow.json", json.dumps(make_workflow_file(make_fact_step("in_main", x=1), workflows=[other_workflow]))
    )
    cli("run", path, "--run-id", "a")
    cli("run", path, "--run-id", "b", "--workflow", "other")
    cli.run_workflow(make_workflow_file(workflows=[other_workflow], entrypoint="other"))
    assert [list(cli.get_steps(run)) for run in "abr"] == [["in_main"], ["in_other"], ["in_other"]]
    assert 'did you mean "other"' in cli("run", path, "--workflow", "othre", code=1).err
