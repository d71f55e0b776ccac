"""Detection of secrets by name, in the environment and inside other variables, and the hashes that involve them."""

import hashlib
import json
import shutil
import subprocess
import sys

import pytest

import markov
from support.builders import (
    make_blocking_step,
    make_call_step,
    make_child_workflow,
    make_fact_step,
    make_failing_step,
    make_gate_step,
    make_gated_workflow_file,
    make_logging_step,
    make_serial_loop_keys,
    make_shell_step,
    make_workflow_file,
)
from support.harness import ROOT, require_or_skip
from support.interruption import dump_store, kill_run, read_log, start_run_until_logged
from support.secret_checks import (
    ALL_OUTPUT_FLAGS,
    STOP_STEP,
    assert_no_secrets,
    collect_output,
    collect_stored_text,
    generate_secret,
    make_save_step,
)

FORMAT_1_COMMIT = "8e9bbf9"
TOKEN = generate_secret("token")
OTHER_TOKEN = generate_secret("other token")
URL = f"postgres://app:{TOKEN}@db/app"
SECRET_NAMES = [
    *("aws_secret_access_key", "secret_key", "passphrase", "db_pass", "db_pwd", "PGPASSWORD", "clientSecret"),
    *("GITHUB_TOKEN_RO", "password2", "api-key", "signing_key", "MYSQL_PWD", "SSHPASS", "api_keys"),
]
NON_SECRET_NAMES = [
    *("PWD", "OLDPWD", "SSH_AUTH_SOCK", "for_each_key", "sort_key", "bypass", "pass_rate", "tests_passed"),
    *("max_tokens", "secret_name", "token_file", "password_path", "aws_access_key_id", "token_count", "first_pass"),
    *("tokenizer", "compass", "public_key", "secretary", "key"),
]


def read_settings(cli):
    return json.loads(cli.query_store("SELECT settings_json FROM run_controls")[0]["settings_json"])


def make_replay_workflow_file(command, **keys):
    """Return a file that runs `command`, fails until `go` exists, and writes the replayed stdout to `value`."""
    return make_workflow_file(
        make_shell_step("print", command, register="out"),
        STOP_STEP,
        make_save_step("value", "{{ out.stdout }}"),
        **keys,
    )


def test_secret_names_are_matched_by_word(cli_with_each_store):
    names = [*SECRET_NAMES, *NON_SECRET_NAMES]
    cli_with_each_store.write_file(
        "vars.yaml", {**{name: generate_secret(name) for name in names}, "use_password": True}
    )
    cli_with_each_store.write_file("values", "\n".join(map(generate_secret, names)))
    result = cli_with_each_store.run_workflow(
        make_workflow_file(make_shell_step("print", "cat values")), "--var-file", "vars.yaml", *ALL_OUTPUT_FLAGS
    )
    assert_no_secrets(
        collect_output(cli_with_each_store, result) + collect_stored_text(cli_with_each_store),
        *map(generate_secret, SECRET_NAMES),
    )
    assert [name for name in NON_SECRET_NAMES if generate_secret(name) not in result.err] == []
    assert (
        json.loads(cli_with_each_store.query_store("SELECT vars_json FROM runs")[0]["vars_json"])["use_password"]
        is True
    )


@pytest.mark.parametrize(("name", "value"), [("SERVICE_TOKEN", TOKEN), ("DATABASE_URL", URL)])
def test_replayed_result_requires_inherited_secret(cli_with_each_store, name, value):
    first = cli_with_each_store.run_workflow(
        make_replay_workflow_file(f'echo "${name}"'), *ALL_OUTPUT_FLAGS, env={name: value}, code=1
    )
    cli_with_each_store.write_file("go", "")
    before = dump_store(cli_with_each_store)
    assert f"set the environment variable {name}" in cli_with_each_store.resume_run("--force", code=1).err
    assert dump_store(cli_with_each_store) == before
    second = cli_with_each_store.resume_run(*ALL_OUTPUT_FLAGS, env={name: value})
    assert cli_with_each_store.read_file("value") == f"{value}\n"
    assert_no_secrets(
        collect_output(cli_with_each_store, first, second) + collect_stored_text(cli_with_each_store), TOKEN
    )


def test_resume_does_not_require_inherited_secret_that_is_not_replayed(cli_with_each_store):
    workflow_file = make_workflow_file(make_shell_step("print", 'echo "$SERVICE_TOKEN"'), STOP_STEP)
    cli_with_each_store.run_workflow(workflow_file, env={"SERVICE_TOKEN": TOKEN}, code=1)
    cli_with_each_store.write_file("go", "")
    cli_with_each_store.resume_run()
    assert_no_secrets(collect_stored_text(cli_with_each_store), TOKEN)


def test_check_of_inherited_secret_survives_kill(cli_with_each_store):
    steps = (
        make_shell_step("print", 'echo "$SERVICE_TOKEN" | base64', register="out"),
        make_blocking_step(),
        make_save_step("value", "{{ out.stdout }}"),
    )
    kill_run(
        cli_with_each_store,
        start_run_until_logged(cli_with_each_store, make_workflow_file(*steps), env={"SERVICE_TOKEN": TOKEN}),
    )
    cli_with_each_store.write_file("go", "")
    assert "--rewind print" in cli_with_each_store.resume_run(env={"SERVICE_TOKEN": OTHER_TOKEN}, code=1).err
    cli_with_each_store.resume_run(env={"SERVICE_TOKEN": TOKEN})


@pytest.mark.parametrize(
    ("template", "flags"), [(TOKEN, []), ("{{ value }}", ["--var", f"value={TOKEN}"])], ids=["literal", "variable"]
)
def test_step_environment_secret_is_masked_and_not_stored(cli_with_each_store, template, flags):
    print_step = make_shell_step("print", 'echo "$API_TOKEN"', register="out", params={"env": {"API_TOKEN": template}})
    first = cli_with_each_store.run_workflow(
        make_workflow_file(print_step, STOP_STEP, make_save_step("value", "{{ out.stdout }}")),
        *ALL_OUTPUT_FLAGS,
        *flags,
        code=1,
    )
    cli_with_each_store.write_file("go", "")
    second = cli_with_each_store.resume_run(*ALL_OUTPUT_FLAGS, *flags, "--source-integrity", "strict")
    assert cli_with_each_store.read_file("value") == f"{TOKEN}\n"
    assert "warning" not in second.err
    assert_no_secrets(
        collect_output(cli_with_each_store, first, second) + collect_stored_text(cli_with_each_store), TOKEN
    )


def test_computed_step_environment_secret_is_masked(cli):
    print_step = make_shell_step("print", 'echo "$API_TOKEN"', params={"env": {"API_TOKEN": "{{ a }}{{ b }}{{ c }}"}})
    result = cli.run_workflow(
        make_workflow_file(print_step, vars={"a": TOKEN[:9], "b": TOKEN[9:18], "c": TOKEN[18:27]}), *ALL_OUTPUT_FLAGS
    )
    assert_no_secrets(collect_output(cli, result), TOKEN[:27])


def test_environment_boolean_and_path_are_not_secrets(cli):
    environment = {"GOOGLE_APPLICATION_CREDENTIALS": str(cli.dir), "USE_TOKEN": "false"}
    cli.run_workflow(
        make_workflow_file(make_shell_step("print", 'echo "$GOOGLE_APPLICATION_CREDENTIALS" token=$USE_TOKEN')),
        env=environment,
    )
    assert cli.get_output("print")["stdout"] == f"{cli.dir} token=false\n"


@pytest.mark.parametrize(
    "value",
    [
        URL,
        f"postgres://app:{TOKEN}%2F%40@db/app",
        f"redis://:{TOKEN}/x@cache",
        f"https://{TOKEN}@git/app",
        f"https://db/app?user=a&password={TOKEN}&ssl=1",
        f"host=db password={TOKEN} user=a",
        f"host=db password='{TOKEN} \\' x' user=a",
        f"Server=db;Pwd={TOKEN};Uid=a",
        f"app:{TOKEN}@tcp(db:3306)/app",
        f"--user a --password {TOKEN}",
        json.dumps({"hosts": [{"name": "a", "password": TOKEN}]}),
        json.dumps({"Authorization": f"Bearer {TOKEN}"}),
    ],
    ids=lambda value: value.replace(TOKEN, "X"),
)
def test_embedded_password_is_not_stored_and_is_required_on_resume(cli_with_each_store, value):
    print_step = make_shell_step("print", "cat", register="out", params={"stdin": "{{ target }}"})
    workflow_file = make_workflow_file(
        print_step,
        make_save_step("before", "{{ target }}"),
        STOP_STEP,
        make_save_step("after", "{{ out.stdout }}{{ target }}"),
    )
    first = cli_with_each_store.run_workflow(workflow_file, *ALL_OUTPUT_FLAGS, f"--var=target={value}", code=1)
    cli_with_each_store.write_file("go", "")
    assert "give MARKOV_VAR_target or --var target=..." in cli_with_each_store.resume_run(code=1).err
    second = cli_with_each_store.resume_run(*ALL_OUTPUT_FLAGS, f"--var=target={value}")
    assert cli_with_each_store.read_file("after") == cli_with_each_store.read_file("before") * 2
    assert cli_with_each_store.query_store("SELECT * FROM overrides") == []
    assert_no_secrets(
        collect_output(cli_with_each_store, first, second) + collect_stored_text(cli_with_each_store), TOKEN
    )


def test_embedded_password_in_source_is_reloaded_on_resume(cli_with_each_store):
    inner = make_child_workflow(
        make_shell_step("print", "echo {{ url }} {{ own }}", register="out"),
        STOP_STEP,
        make_logging_step("use", "{{ out.stdout | trim }}"),
    )
    inner["vars"] = {"own": "pg://me:zq7xk@db"}
    cli_with_each_store.run_workflow(
        make_workflow_file(make_call_step("call"), workflows=[inner], vars={"url": URL}), code=1
    )
    cli_with_each_store.write_file("go", "")
    assert "warning" not in cli_with_each_store.resume_run("--source-integrity", "strict").err
    assert read_log(cli_with_each_store) == [f"{URL} pg://me:zq7xk@db"]
    assert_no_secrets(collect_stored_text(cli_with_each_store), TOKEN, "zq7xk")


def test_embedded_password_in_override_is_not_stored(cli_with_each_store):
    other_url = f"postgres://app:{OTHER_TOKEN}@other/app"
    cli_with_each_store.run_workflow(
        make_workflow_file(make_failing_step(text="{{ url }}")), f"--var=url={URL}", code=1
    )
    cli_with_each_store.resume_run(f"--var=url={other_url}", code=1)
    cli_with_each_store.write_file("ok", "")
    assert "MARKOV_VAR_url" in cli_with_each_store.resume_run(code=1).err
    cli_with_each_store.resume_run(env={"MARKOV_VAR_url": other_url})
    assert read_log(cli_with_each_store) == [other_url]
    assert_no_secrets(collect_stored_text(cli_with_each_store), TOKEN, OTHER_TOKEN)


@pytest.mark.parametrize("new_url", ["sqlite:///app.db", f"postgres://app:{TOKEN}@other/app"])
def test_override_may_drop_or_keep_the_embedded_password(cli, new_url):
    cli.run_workflow(make_workflow_file(make_failing_step(text="{{ url }}")), f"--var=url={URL}", code=1)
    cli.resume_run(f"--var=url={new_url}", code=1)
    cli.write_file("ok", "")
    cli.resume_run(env={"MARKOV_VAR_url": new_url} if TOKEN in new_url else {})
    assert read_log(cli) == [new_url]


def test_one_of_two_equal_embedded_passwords_can_change(cli):
    new_url = f"postgres://app:{OTHER_TOKEN}@other/app"
    cli.run_workflow(
        make_workflow_file(make_failing_step(text="{{ a }} {{ b }}")),
        env={"MARKOV_VAR_a": URL, "MARKOV_VAR_b": URL},
        code=1,
    )
    cli.write_file("ok", "")
    cli.resume_run(env={"MARKOV_VAR_a": new_url, "MARKOV_VAR_b": URL})
    assert read_log(cli) == [f"{new_url} {URL}"]


def test_embedded_password_that_equals_a_secret_variable_requires_only_that_variable(cli):
    cli.run_workflow(
        make_workflow_file(make_failing_step(text="{{ url }}")), f"--var=url={URL}", f"--var=db_pass={TOKEN}", code=1
    )
    cli.resume_run(f"--var=db_pass={TOKEN}", code=1)
    cli.write_file("ok", "")
    cli.resume_run(f"--var=db_pass={TOKEN}")
    assert read_log(cli) == [URL]


def test_short_embedded_passwords_are_not_stored(cli):
    values = ["app:zq7xa@tcp(db)/app", "password_prod=zq7xb", "Server=db;Pwd={zq7xc}", "--db-pass zq7xd"]
    cli.run_workflow(
        make_workflow_file(make_logging_step("use")), *(f"--var=v{index}={value}" for index, value in enumerate(values))
    )
    assert "zq7x" not in collect_stored_text(cli)


def test_embedded_password_in_approval_is_not_stored(cli_with_each_store):
    cli_with_each_store.run_workflow(
        make_gated_workflow_file(
            make_gate_step(), make_shell_step("use", "echo {{ url }} | tee log"), vars={"url": ""}
        ),
        code=75,
    )
    approval = cli_with_each_store("approve", "r", "--var", "approved=true", "--var", f"url={URL}")
    assert "needs MARKOV_VAR_url" in approval.out
    assert "MARKOV_VAR_url" in cli_with_each_store.resume_run(code=1).err
    result = cli_with_each_store.resume_run(*ALL_OUTPUT_FLAGS, env={"MARKOV_VAR_url": URL})
    assert read_log(cli_with_each_store) == [URL]
    assert_no_secrets(
        collect_output(cli_with_each_store, approval, result) + collect_stored_text(cli_with_each_store), TOKEN
    )


def test_secret_with_bytes_that_are_not_utf_8_is_not_stored(cli):
    value = f"{TOKEN}\udce9"
    workflow_file = make_workflow_file(make_shell_step("print", 'printf %s "$SERVICE_TOKEN" | base64'), STOP_STEP)
    cli.run_workflow(
        workflow_file, env={"SERVICE_TOKEN": value, "MARKOV_VAR_url": f"pg://me:{OTHER_TOKEN}\udce9@db"}, code=1
    )
    assert_no_secrets(collect_stored_text(cli), TOKEN, OTHER_TOKEN)


def test_stored_check_is_a_scrypt_digest(cli_with_each_store):
    cli_with_each_store.run_workflow(
        make_workflow_file(make_shell_step("print", "echo {{ api_token }}")), f"--var=api_token={TOKEN}"
    )
    settings = read_settings(cli_with_each_store)
    digest = hashlib.scrypt(TOKEN.encode(), salt=settings["secret_salt"].encode(), n=1 << 14, r=8, p=1, dklen=8)
    assert settings["secret_checks"]["api_token"] == f"{digest.hex()}UQ"


def test_unused_secrets_skip_scrypt(cli):
    cli.write_file("site/sitecustomize.py", "import hashlib\ndel hashlib.scrypt\n")
    environment = {f"MARKOV_VAR_s{index}_token": generate_secret(str(index)) for index in range(50)}
    environment.update(SERVICE_TOKEN=TOKEN, PYTHONPATH=f"{cli.dir / 'site'}:{ROOT}")
    cli.run_workflow(make_workflow_file(make_shell_step("print", "echo hello")), env=environment)
    assert set(read_settings(cli)["secret_checks"].values()) == {""}


def test_item_hashes_and_keys_do_not_depend_on_secrets(cli_with_each_store):
    hashes = []
    indexed = make_shell_step("indexed", "true", for_each=["{{ url }}", "{{ db_pass }}"], **{"as": "item"})
    workflow_file = make_workflow_file(
        indexed, make_shell_step("keyed", "true", **make_serial_loop_keys(["{{ url }}"]))
    )
    for password in (TOKEN, OTHER_TOKEN):
        cli_with_each_store.run_workflow(
            workflow_file, f"--var=url=pg://me:{password}@db", f"--var=db_pass=x{password[::-1]}"
        )
        hashes.append({name: row["item_hash"] for name, row in cli_with_each_store.get_steps().items()})
        cli_with_each_store("prune", "--keep", "0")
    assert hashes[0] == hashes[1]


def test_var_file_with_secret_is_excluded_from_source_digest(cli_with_each_store):
    flags = ["--var-file", cli_with_each_store.write_file("src/prod.yaml", {"db_pass": TOKEN})]
    cli_with_each_store.run_workflow(make_workflow_file(make_failing_step(text="{{ db_pass }}")), *flags, code=1)
    assert list(
        json.loads(cli_with_each_store.query_store("SELECT files_json FROM source_trees")[0]["files_json"])
    ) == ["flow.yaml"]
    cli_with_each_store.resume_run("--source-integrity", "strict", env={"MARKOV_VAR_db_pass": TOKEN}, code=1)
    cli_with_each_store.write_file("ok", "")
    rotated_file = cli_with_each_store.write_file("src/rotated.yaml", {"db_pass": OTHER_TOKEN})
    cli_with_each_store.resume_run("--source-integrity", "strict", "--var-file", rotated_file)
    assert read_log(cli_with_each_store) == [OTHER_TOKEN]


def test_source_with_secret_stores_no_sha256_and_detects_edits(cli_with_each_store):
    workflow_file = make_workflow_file(
        make_shell_step("login", "true", params={"env": {"PGPASSWORD": TOKEN}}),
        STOP_STEP,
        vars={"api_token": OTHER_TOKEN},
    )
    cli_with_each_store.run_workflow(workflow_file, code=1)
    source = cli_with_each_store.read_file("src/flow.yaml")
    step = markov.load_program(str(cli_with_each_store.dir / "src/flow.yaml")).workflows["main"].steps[0]
    sha256_digests = [
        hashlib.sha256(source.encode()).hexdigest(),
        markov.SourceTree(str(cli_with_each_store.dir / "src"), []).digest,
    ]
    stored = collect_stored_text(cli_with_each_store)
    assert [digest for digest in (*sha256_digests, step.definition_hash) if digest in stored] == []
    assert "warning" not in cli_with_each_store.resume_run("--source-integrity", "strict", code=1).err
    cli_with_each_store.write_file("src/flow.yaml", source.replace(TOKEN, generate_secret("edited")))
    warnings = cli_with_each_store.resume_run(code=1).err
    assert "changed flow.yaml" in warnings
    assert "was completed with a different definition" in warnings


@pytest.mark.parametrize(
    "step",
    [
        make_shell_step("login", "cat reply", secret=["stdot"]),
        make_shell_step("login", "cat reply", secret=["stdout.sesion"]),
        make_call_step("login", secret=["fetchd.stdout"]),
    ],
    ids=["field", "key in JSON", "register in a call"],
)
def test_misspelled_secret_path_masks_closest_key(cli, step):
    cli.write_file("reply", json.dumps({"session": TOKEN}))
    workflow_file = make_workflow_file(
        step, workflows=[make_child_workflow(make_shell_step("fetch", "cat reply", register="fetched"))]
    )
    assert_no_secrets(collect_output(cli, cli.run_workflow(workflow_file, *ALL_OUTPUT_FLAGS)), TOKEN)


def test_hex_and_upper_case_forms_are_masked_and_replayed(cli):
    forms = f"{TOKEN.encode().hex()} {TOKEN.upper()}"
    cli.write_file("forms", forms)
    result = cli.run_workflow(
        make_replay_workflow_file("cat forms"), *ALL_OUTPUT_FLAGS, f"--var=api_token={TOKEN}", code=1
    )
    cli.write_file("go", "")
    cli.resume_run(f"--var=api_token={TOKEN}")
    assert cli.read_file("value") == forms
    assert_no_secrets(collect_output(cli, result) + collect_stored_text(cli), *forms.split())


def run_program(cli, program, *arguments, **environment):
    """Run another copy of Markov with the working directory and the store of `cli`."""
    launcher = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    # An editable install must not supply the markov_ext of this checkout to a copy that has none.
    if not (program.parent / "markov_ext").exists():
        launcher = f"import sys; sys.modules['markov_ext'] = None; {launcher}"
    environment = {**cli.env, "PYTHONPATH": str(program.parent), **environment}
    command = [sys.executable, "-c", launcher, program, *arguments]
    return subprocess.run(command, cwd=cli.dir, env=environment, capture_output=True, text=True, check=False)


def test_core_without_extensions_does_not_store_inherited_secret(cli):
    (cli.dir / "core").mkdir()
    program = cli.dir / "core/markov.py"
    shutil.copy(ROOT / "markov.py", program)
    source = cli.write_source(make_replay_workflow_file('echo "$SERVICE_TOKEN"'))
    first = run_program(cli, program, "run", source, "--run-id", "r", "-v", SERVICE_TOKEN=TOKEN)
    assert "print | <secret:SERVICE_TOKEN>" in first.stderr
    cli.write_file("go", "")
    assert "set the environment variable SERVICE_TOKEN" in run_program(cli, program, "resume", "r").stderr
    assert run_program(cli, program, "resume", "r", SERVICE_TOKEN=TOKEN).returncode == 0
    assert cli.read_file("value") == f"{TOKEN}\n"
    assert_no_secrets(collect_stored_text(cli), TOKEN)


@pytest.fixture(scope="module")
def format_1_program(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_1")
    command = ["git", "-C", ROOT, "archive", FORMAT_1_COMMIT, "markov.py", "markov_ext"]
    archive = subprocess.run(command, capture_output=True, check=False)
    require_or_skip(archive.returncode == 0, f"the repository lacks commit {FORMAT_1_COMMIT}")
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    return directory / "markov.py"


@pytest.mark.parametrize("is_repeated", [False, True], ids=["only the token", "all inputs"])
def test_format_1_run_resumes_unchanged(cli_with_each_store, format_1_program, is_repeated):
    inherited = generate_secret("inherited")
    items = ["{{ url }}", "{{ db_pass }}", "{{ api_token }} {{ url }}", inherited, "last"]
    command = "if test '{{ item }}' = last; then test -e NAME; fi && echo '{{ item }}' >> NAME.log"
    workflow_file = make_workflow_file(
        make_shell_step("login", "echo login >> log", params={"env": {"PGPASSWORD": generate_secret("literal")}}),
        make_fact_step("derive", header="Bearer {{ api_token }}"),
        make_shell_step("indexed", command.replace("NAME", "a"), for_each=items, concurrency=1, **{"as": "item"}),
        make_logging_step("use", "{{ header }} {{ url }} {{ db_pass }}"),
    )
    keyed_workflow_file = make_workflow_file(
        make_shell_step("keyed", command.replace("NAME", "b"), **make_serial_loop_keys(items))
    )
    variables = {"api_token": OTHER_TOKEN, "db_pass": generate_secret("pass"), "url": URL}
    flags = ["--var-file", cli_with_each_store.write_file("src/prod.yaml", variables)]
    sources = {
        "a": cli_with_each_store.write_source(workflow_file),
        "b": cli_with_each_store.write_file("src/keyed.yaml", keyed_workflow_file),
    }
    resume_flags = flags if is_repeated else []
    environment = {"SERVICE_TOKEN": inherited, "MARKOV_VAR_api_token": OTHER_TOKEN}
    for run_id, source in sources.items():
        first = run_program(
            cli_with_each_store, format_1_program, "run", source, "--run-id", run_id, *flags, SERVICE_TOKEN=inherited
        )
        assert first.returncode == 1, first.stderr
    for run_id in sources:
        arguments = ["resume", run_id, "--source-integrity", "strict", *resume_flags]
        failed = cli_with_each_store(*arguments, env=environment, code=1)
        cli_with_each_store.write_file(run_id, "")
        assert "warning" not in failed.err + cli_with_each_store(*arguments, env=environment).err
        assert cli_with_each_store.read_lines(f"{run_id}.log") == [
            URL,
            generate_secret("pass"),
            f"{OTHER_TOKEN} {URL}",
            inherited,
            "last",
        ]
    assert read_log(cli_with_each_store) == ["login", f"Bearer {OTHER_TOKEN} {URL} {generate_secret('pass')}"]
    assert_no_secrets(
        cli_with_each_store("status", "a", "--steps", "--json").out, TOKEN, OTHER_TOKEN, generate_secret("pass")
    )
