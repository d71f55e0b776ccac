"""Resumes in which a secret has a new value, such as a corrected password or a rotated token."""

import base64

import pytest

from support.builders import (
    make_call_step,
    make_child_workflow,
    make_fact_step,
    make_failing_step,
    make_gate_step,
    make_logging_step,
    make_serial_loop_keys,
    make_shell_step,
    make_workflow_file,
)
from support.interruption import dump_store, read_log

WRONG_PASSWORD_ENV = {"MARKOV_VAR_db_password": "postgres"}
CORRECT_PASSWORD_ENV = {"MARKOV_VAR_db_password": "Right-Pass-1"}
OLD_TOKEN = "OldToken0123456789abcdefXYZ"
NEW_TOKEN = "NewToken0123456789abcdefXYZw9"
URL_UNSAFE_TOKEN = "odd/token@0123456789+abcdef"
CONNECT_STEP = make_shell_step("connect", "test {{ db_password }} = Right-Pass-1")


def make_database_workflow_file(*steps, **keys):
    return make_workflow_file(*steps, vars={"db_user": "postgres", "db_password": ""}, **keys)


def test_variable_equal_to_old_secret_keeps_its_value(cli_with_each_store):
    cli_with_each_store.run_workflow(
        make_database_workflow_file(
            make_shell_step("unread", "echo postgres"), CONNECT_STEP, make_logging_step("user", "{{ db_user }}")
        ),
        env=WRONG_PASSWORD_ENV,
        code=1,
    )
    assert "warning" not in cli_with_each_store.resume_run(env=CORRECT_PASSWORD_ENV).err
    assert read_log(cli_with_each_store) == ["postgres"]


def test_supplied_variable_containing_old_secret_is_required_again(cli):
    cli.run_workflow(
        make_database_workflow_file(CONNECT_STEP, make_logging_step("host", "{{ host }}")),
        "--var",
        "host=postgres.internal",
        env=WRONG_PASSWORD_ENV,
        code=1,
    )
    assert "give --var host=... again" in cli.resume_run(env=CORRECT_PASSWORD_ENV, code=1).err
    cli.resume_run("--var", "host=postgres.internal", env=CORRECT_PASSWORD_ENV)
    assert read_log(cli) == ["postgres.internal"]


@pytest.mark.parametrize(
    ("step", "expression", "expected"),
    [
        (make_shell_step("first", "printf /usr/lib/postgresql"), "first.stdout", "/usr/lib/postgresql"),
        (
            make_fact_step("first", url="postgres://{{ db_user }}:{{ db_password }}@h"),
            "url",
            "postgres://postgres:Right-Pass-1@h",
        ),
        (make_fact_step("first", db_secret="postgres:{{ db_password }}"), "db_secret", "postgres:Right-Pass-1"),
        (make_fact_step("first", db_secret={"user": "postgres"}), "db_secret.user", "postgres"),
        (make_call_step("first", vars={"user": "{{ db_user }}"}), "first.user", "postgres"),
        (make_shell_step("first", "true", **make_serial_loop_keys(["postgres"])), "1", "1"),
    ],
    ids=["output", "fact", "part of a secret", "in a secret map", "call", "key"],
)
def test_result_containing_old_secret_requires_rewind(cli_with_each_store, step, expression, expected):
    source = make_database_workflow_file(
        step,
        CONNECT_STEP,
        make_logging_step("use", f"{{{{ {expression} }}}}"),
        workflows=[make_child_workflow(make_shell_step("inner", "true"))],
    )
    cli_with_each_store.run_workflow(source, env=WRONG_PASSWORD_ENV, code=1)
    before = dump_store(cli_with_each_store)
    assert "resume with --rewind first" in cli_with_each_store.resume_run(env=CORRECT_PASSWORD_ENV, code=1).err
    assert dump_store(cli_with_each_store) == before
    cli_with_each_store.resume_run("--rewind", "first", env=CORRECT_PASSWORD_ENV)
    assert read_log(cli_with_each_store) == [expected]


def test_force_substitutes_new_value_with_warning(cli):
    cli.run_workflow(
        make_database_workflow_file(
            make_fact_step("first", auth="pw={{ db_password }}"), CONNECT_STEP, make_logging_step("use", "{{ auth }}")
        ),
        env=WRONG_PASSWORD_ENV,
        code=1,
    )
    assert "new value" not in cli.resume_run(env=WRONG_PASSWORD_ENV, code=1).err
    assert 'step "first" stored, which may now be wrong' in cli.resume_run("--force", env=CORRECT_PASSWORD_ENV).err
    assert read_log(cli) == ["pw=Right-Pass-1"]


def test_fact_with_secret_name_gets_new_value(cli):
    cli.run_workflow(
        make_database_workflow_file(
            make_fact_step("first", my_token="{{ db_password }}"),
            CONNECT_STEP,
            make_logging_step("use", "{{ my_token }}"),
        ),
        env=WRONG_PASSWORD_ENV,
        code=1,
    )
    cli.resume_run(env=CORRECT_PASSWORD_ENV)
    assert read_log(cli) == ["Right-Pass-1"]


def test_item_key_with_secret_prefix_does_not_block_resume(cli):
    cli.run_workflow(
        make_database_workflow_file(
            make_shell_step("first", "true", **make_serial_loop_keys(["secret-store"])), CONNECT_STEP
        ),
        env=WRONG_PASSWORD_ENV,
        code=1,
    )
    cli.resume_run(env=CORRECT_PASSWORD_ENV)
    assert cli.get_statuses()["connect"] == "completed"


def test_step_named_like_old_secret_is_replayed(cli):
    inner = make_child_workflow(make_call_step("postgres", "leaf", register="db"))
    leaf = make_child_workflow(make_shell_step("count", "seq 1000", register="out"), name="leaf")
    steps = (
        make_call_step("first", register="all"),
        CONNECT_STEP,
        make_logging_step("use", "{{ all.db.out.stdout | length }}"),
    )
    cli.run_workflow(make_database_workflow_file(*steps, workflows=[inner, leaf]), env=WRONG_PASSWORD_ENV, code=1)
    cli.resume_run(env=CORRECT_PASSWORD_ENV)
    assert read_log(cli) == ["3893"]


def build_environment(**values):
    return {f"MARKOV_VAR_{name}": value for name, value in values.items()}


def run_until_fact_is_stored(cli, template, env, **keys):
    """Start a run that stores `template` as the fact `made` and then fails. A resume logs the fact."""
    cli.run_workflow(
        make_workflow_file(make_fact_step("first", made=template), make_failing_step(text="{{ made }}"), **keys),
        env=env,
        code=1,
    )
    cli.write_file("ok", "")


@pytest.mark.parametrize(
    ("template", "old", "new", "expected"),
    [
        ("u:{{ api_token | urlencode }}@h", OLD_TOKEN, URL_UNSAFE_TOKEN, "u:odd%2Ftoken%400123456789%2Babcdef@h"),
        ("u:{{ api_token | urlencode }}@h", URL_UNSAFE_TOKEN, NEW_TOKEN, f"u:{NEW_TOKEN}@h"),
        (
            "{{ ('bob:' ~ api_token) | b64encode }}",
            OLD_TOKEN,
            NEW_TOKEN,
            base64.b64encode(f"bob:{NEW_TOKEN}".encode()).decode(),
        ),
    ],
    ids=["now needs escapes", "needed escapes", "base64"],
)
def test_possibly_encoded_secret_requires_rewind(cli, template, old, new, expected):
    run_until_fact_is_stored(cli, template, build_environment(api_token=old))
    assert "resume with --rewind first" in cli.resume_run(env=build_environment(api_token=new), code=1).err
    cli.resume_run("--rewind", "first", env=build_environment(api_token=new))
    assert read_log(cli) == [expected]


def test_rotated_token_replaces_old_token_in_fact(cli):
    run_until_fact_is_stored(cli, "Bearer {{ api_token }}", build_environment(api_token=OLD_TOKEN))
    assert "warning" not in cli.resume_run(env=build_environment(api_token=NEW_TOKEN)).err
    assert read_log(cli) == [f"Bearer {NEW_TOKEN}"]


@pytest.mark.parametrize("rotated", ["a_token", "b_token"])
def test_diverging_equal_secrets_require_rewind(cli, rotated):
    before = {"a_token": OLD_TOKEN, "b_token": OLD_TOKEN}
    run_until_fact_is_stored(cli, "Bearer {{ b_token }}", build_environment(**before))
    assert "--rewind first" in cli.resume_run(env=build_environment(**{**before, rotated: NEW_TOKEN}), code=1).err


def test_edited_unused_default_is_not_a_rotation(cli):
    inner = make_child_workflow(make_logging_step("unused"), vars={"api_token": "changeme"})
    run_until_fact_is_stored(
        cli, "Bearer {{ api_token }}", build_environment(api_token="short-token"), workflows=[inner]
    )
    cli.write_file("src/flow.yaml", cli.read_file("src/flow.yaml").replace("changeme", "fill-me-in"))
    cli.resume_run(env=build_environment(api_token="short-token"))
    assert read_log(cli) == ["Bearer short-token"]


@pytest.mark.parametrize(
    ("supplied", "expected"), [(OLD_TOKEN, "session-0001"), (NEW_TOKEN, NEW_TOKEN)], ids=["same", "new"]
)
def test_var_flag_overrides_fact_only_with_new_value(cli, supplied, expected):
    source = make_workflow_file(
        make_fact_step("login", api_token="session-0001"), make_failing_step(text="{{ api_token }}")
    )
    cli.run_workflow(source, env=build_environment(api_token=OLD_TOKEN), code=1)
    cli.write_file("ok", "")
    assert (
        "warning"
        not in cli.resume_run("--var", f"api_token={supplied}", env=build_environment(api_token=OLD_TOKEN)).err
    )
    assert read_log(cli) == [expected]


def test_sub_run_rejects_different_secret_value(cli):
    source = make_workflow_file(
        make_call_step("d", **make_serial_loop_keys(["a", "b"])),
        workflows=[make_child_workflow(make_failing_step(text="{{ api_token }}"))],
    )
    cli.run_workflow(source, env=build_environment(api_token=OLD_TOKEN), code=1)
    cli.write_file("ok", "")
    assert "one value in a whole run" in cli("resume", "r-d-a", "--var", f"api_token={NEW_TOKEN}", code=1).err
    cli("resume", "r-d-a", "--var", f"api_token={OLD_TOKEN}")
    assert read_log(cli) == [OLD_TOKEN, OLD_TOKEN]


@pytest.mark.parametrize("keys", [{"workflow": "child"}, make_logging_step("l", "pushed")], ids=["call", "typed"])
def test_item_with_secret_key_is_not_repeated_after_rotation(cli_with_each_store, keys):
    loop = {"name": "l", **keys, **make_serial_loop_keys(["https://ci:{{ api_token | urlencode }}@git/a"])}
    cli_with_each_store.run_workflow(
        make_workflow_file(loop, make_failing_step(), workflows=[make_child_workflow(make_logging_step("pushed"))]),
        env=build_environment(api_token=OLD_TOKEN),
        code=1,
    )
    assert "--rewind l" in cli_with_each_store.resume_run(env=build_environment(api_token=URL_UNSAFE_TOKEN), code=1).err
    cli_with_each_store.write_file("ok", "")
    cli_with_each_store.resume_run(env=build_environment(api_token=NEW_TOKEN))
    assert read_log(cli_with_each_store) == ["pushed", "fragile"]


def test_unreplayed_results_do_not_block_rotation(cli):
    made = make_fact_step("made", url="postgres://app:{{ db_password }}@db")
    workflows = [make_child_workflow(made), make_child_workflow(CONNECT_STEP, name="second", rescue=[made])]
    keyed = make_shell_step("keyed", "true", **make_serial_loop_keys(["{{ api_token }}"]))
    source = make_database_workflow_file(
        make_call_step("migrate"), keyed, make_call_step("connect", "second"), workflows=workflows
    )
    cli.run_workflow(source, env={**WRONG_PASSWORD_ENV, **build_environment(api_token=OLD_TOKEN)}, code=1)
    assert "warning" not in cli.resume_run(env={**CORRECT_PASSWORD_ENV, **build_environment(api_token=OLD_TOKEN)}).err


def test_copy_of_secret_map_with_added_key_requires_rewind(cli):
    run_until_fact_is_stored(cli, "{{ credentials }}", build_environment(credentials=f'{{"key": "{OLD_TOKEN}"}}'))
    extended_environment = build_environment(credentials=f'{{"key": "{OLD_TOKEN}", "session": "{NEW_TOKEN}"}}')
    assert "--rewind first" in cli.resume_run(env=extended_environment, code=1).err


def test_equal_workflow_default_does_not_block_rotation(cli):
    defaults = {"vars": {"api_token": OLD_TOKEN}}
    run_until_fact_is_stored(
        cli,
        "B {{ api_token }}",
        {},
        workflows=[make_child_workflow(make_logging_step("unused"), **defaults)],
        **defaults,
    )
    (cli.dir / "ok").unlink()
    cli.resume_run(code=1)
    cli.write_file("ok", "")
    cli.resume_run("--var", f"api_token={NEW_TOKEN}")
    assert read_log(cli) == [f"B {NEW_TOKEN}"]


def test_rotation_error_names_at_most_once_step(cli):
    pay = {**CONNECT_STEP, "name": "pay", "at_most_once": True}
    cli.run_workflow(
        make_database_workflow_file(make_fact_step("first", auth="pw={{ db_password }}"), pay),
        env=WRONG_PASSWORD_ENV,
        code=1,
    )
    assert 'also repeats the at_most_once step "pay"' in cli.resume_run(env=CORRECT_PASSWORD_ENV, code=1).err


def test_same_secret_answers_gates_in_multiple_sub_runs(cli):
    rule = {"name": "ask", "when": "not api_token", "action": "pause"}
    source = make_workflow_file(
        make_call_step("l", **make_serial_loop_keys(["a", "b"])),
        workflows=[make_child_workflow(make_gate_step())],
        rules=[rule],
        vars={"api_token": ""},
    )
    cli.run_workflow(source, code=75)
    cli("resume", "r-l-a", "--var", f"api_token={OLD_TOKEN}", code=75)
    cli("resume", "r-l-b", "--var", f"api_token={OLD_TOKEN}")
    cli.resume_run("--rewind", "l", "--var", f"api_token={OLD_TOKEN}")
    assert set(cli.get_run_statuses().values()) == {"completed"}
