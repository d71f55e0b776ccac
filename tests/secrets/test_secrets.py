"""End-to-end tests that secrets are masked in output and events, and that input secrets are not stored."""

import json
import stat
import sys
from urllib.parse import urlsplit

import pytest

from support.builders import make_fact_step, make_shell_step, make_workflow_file
from support.harness import wait_until
from support.interruption import read_events
from support.secret_checks import (
    ALL_OUTPUT_FLAGS,
    STOP_STEP,
    assert_no_secrets,
    collect_output,
    collect_stored_text,
    generate_secret,
    make_save_step,
)
from support.servers import Server

# Prints each string of the JSON list on stdin: unchanged, split between two writes, and in each encoding.
PRINT_ENCODINGS_SCRIPT = """
import base64, json, os, sys, urllib.parse
for text in json.load(sys.stdin):
    data = text.encode()
    for stream in (1, 2):
        os.write(stream, b"split " + data[:7]), os.sched_yield(), os.write(stream, data[7:] + b"\\n")
    print(text, urllib.parse.quote(text, safe=""), urllib.parse.quote_plus(text), json.dumps(text))
    for before in (b"", b"x", b"u:"):
        print(base64.b64encode(before + data + b"\\n").decode(), base64.urlsafe_b64encode(before + data).decode())
    print(base64.encodebytes(b"-" * 50 + data).decode(), flush=True)
"""


def make_print_encodings_step(name, expression, **keys):
    params = {
        "interpreter": sys.executable,
        "content": PRINT_ENCODINGS_SCRIPT,
        "stdin": f"{{{{ {expression} | to_json }}}}",
    }
    return {"name": name, "type": "script_exec", "params": params, **keys}


def make_print_file_step(cli, name, value, **keys):
    """Return a step that prints `value` from a file, so that `value` does not occur in the source."""
    return make_shell_step(name, f"cat {cli.write_file(f'{name}.txt', value.encode())}", **keys)


def test_input_secrets_are_masked_not_stored_and_restored_on_resume(cli_with_each_store):
    names = ("file_token", "env_password", "flag_SECRET", "filed_api_key", "listed", "db_credentials", "inner_passwd")
    values = {name: generate_secret(name, " é/+\"\\&?'~>") for name in names}
    workflow_file = make_workflow_file(
        make_print_encodings_step("print", f"[{', '.join(names[:5])}, db_credentials.login.key]", register="printed"),
        {"name": "call", "workflow": "inner", "register": "called"},
        make_fact_step("derive", url="https://me:{{ flag_SECRET | urlencode }}@db/", copy="{{ db_credentials }}"),
        make_save_step("before", "{{ [printed, called, url, copy] | to_json }}"),
        STOP_STEP,
        make_save_step("after", "{{ [printed, called, url, copy] | to_json }}"),
        make_save_step("values", f"{{{{ [{', '.join(names[:5])}] | to_json }}}}"),
        workflows=[
            {
                "name": "inner",
                "vars": {"inner_passwd": values["inner_passwd"]},
                "steps": [make_print_encodings_step("print", "[inner_passwd, file_token]", register="out")],
            }
        ],
        vars={"file_token": values["file_token"]},
        secrets=["listed"],
    )
    cli_with_each_store.write_file(
        "vars.yaml", {"filed_api_key": values["filed_api_key"], "db_credentials": {"login": {"key": values[names[5]]}}}
    )
    flags = [
        *ALL_OUTPUT_FLAGS,
        "--var-file",
        "vars.yaml",
        *(f"--var={name}={values[name]}" for name in ("flag_SECRET", "listed")),
    ]
    environment = {"MARKOV_VAR_env_password": values["env_password"]}
    first = cli_with_each_store.run_workflow(workflow_file, *flags, env=environment, code=1)
    cli_with_each_store.write_file("go", "")
    output = collect_output(cli_with_each_store, first, cli_with_each_store.resume_run(*flags, env=environment))

    assert_no_secrets(output, *values.values())
    assert_no_secrets(collect_stored_text(cli_with_each_store), *values.values())
    assert all(f"split <secret:{name}>\n" in first.err for name in names)
    assert cli_with_each_store.read_file("after") == cli_with_each_store.read_file("before")
    assert values["listed"] in json.loads(cli_with_each_store.read_file("after"))[0]["stdout"]
    assert json.loads(cli_with_each_store.read_file("values")) == [values[name] for name in names[:5]]


def test_secret_outputs_are_masked_and_restored_on_resume(cli_with_each_store):
    values = {name: generate_secret(name) for name in ("whole", "part", "inside", "named", "fact", "passed", "item")}
    workflow_file = make_workflow_file(
        make_print_file_step(cli_with_each_store, "whole", values["whole"] + "\n", register="whole", secret=True),
        make_print_file_step(cli_with_each_store, "part", values["part"], register="part", secret=["stdout"]),
        make_print_file_step(
            cli_with_each_store, "inside", json.dumps({"key": values["inside"]}), register="inside", secret=True
        ),
        make_print_file_step(cli_with_each_store, "named", values["named"], register="session_token"),
        make_fact_step("make", made_password="{{ half }}" + values["fact"][9:]),
        {"name": "call", "workflow": "inner", "vars": {"call_token": "{{ start }}" + values["passed"][9:]}},
        {
            **make_print_file_step(cli_with_each_store, "items", values["item"], register="items", secret=True),
            "for_each": [1, 2],
            "as": "n",
        },
        make_print_encodings_step(
            "early", "[whole.stdout | trim, part.stdout, session_token.stdout, made_password, items[1].items.stdout]"
        ),
        STOP_STEP,
        make_print_encodings_step(
            "late", "[whole.stdout | trim, (inside.stdout | from_json).key, made_password, items[0].items.stdout]"
        ),
        make_save_step("values", "{{ whole.stdout }}{{ part.stdout }} {{ made_password }}"),
        workflows=[{"name": "inner", "steps": [make_print_encodings_step("print", "[call_token]")]}],
        vars={"half": values["fact"][:9], "start": values["passed"][:9]},
    )
    first = cli_with_each_store.run_workflow(workflow_file, *ALL_OUTPUT_FLAGS, code=1)
    cli_with_each_store.write_file("go", "")
    second = cli_with_each_store.resume_run(*ALL_OUTPUT_FLAGS)
    literals = (values["fact"][9:], values["passed"][9:])  # these occur in the source, so events contain them
    output = (
        collect_output(cli_with_each_store, first, second).replace(literals[0] + '"', "").replace(literals[1] + '"', "")
    )

    assert_no_secrets(output, *values.values())
    assert all(f"split <secret:{name}>" in second.err for name in ("whole", "inside", "made_password", "items"))
    assert cli_with_each_store.read_file("values") == f"{values['whole']}\n{values['part']} {values['fact']}"


def test_passwords_in_urls_headers_connections_and_dsn_are_masked(cli_with_each_store):
    values = {name: generate_secret(name) for name in ("url", "basic", "bearer", "header", "hook", "jev")}
    passwords = [*values.values(), *([urlsplit(cli_with_each_store.dsn).password] if cli_with_each_store.dsn else [])]
    cli_with_each_store.write_file("passwords.json", json.dumps(passwords))
    cli_with_each_store.write_file("print_encodings.py", PRINT_ENCODINGS_SCRIPT)

    def echo_headers(request):
        request.send_reply({"headers": str(request.headers)}, 500 if "fail" in request.path else 200)

    with Server(echo_headers) as server, Server() as receiver:
        requests = {
            "url": {"url": server.url.replace("//", f"//me:{values['url']}@")},
            "basic": {"url": server.url, "basic_auth": {"username": "me", "password": values["basic"]}},
            "bearer": {"url": f"{server.url}/fail", "headers": {"Authorization": f"Bearer {values['bearer']}"}},
        }
        workflow_file = make_workflow_file(
            make_shell_step("print", f"{sys.executable} print_encodings.py < passwords.json"),
            *({"name": name, "type": "http_request", "params": params} for name, params in requests.items()),
            connections={"judge": {"type": "jev", "base_url": server.url, "api_key_env": "JUDGE_KEY"}},
        )
        webhook_url = receiver.url.replace("//", f"//me:{values['hook']}@")
        flags = [*ALL_OUTPUT_FLAGS, "--callback", webhook_url, "--callback-header", f"X-Api-Key={values['header']}"]
        first = cli_with_each_store.run_workflow(workflow_file, *flags, env={"JUDGE_KEY": values["jev"]}, code=1)
        sent = "".join(request.body.decode() for request in receiver.requests)

    assert "step_failed" in sent and server.requests[2].headers["Authorization"] == f"Bearer {values['bearer']}"
    assert_no_secrets(collect_output(cli_with_each_store, first) + sent, *passwords)
    assert all(password in cli_with_each_store.get_output("print")["stdout"] for password in passwords)


@pytest.mark.parametrize(
    "step",
    [
        make_shell_step("fail", "echo {{ api_token }} >&2; exit 1"),
        make_shell_step("fail", "printf '%s%01990d' {{ api_token }} 0 >&2; exit 1"),
        make_shell_step("fail", "{ printf %045d 0; echo {{ api_token }}; printf %0490d 0; } | base64 >&2; exit 1"),
        make_shell_step("fail", "echo {{ api_token }} >&2; exit 1", retry={"attempts": 2, "delay": 0}),
        make_shell_step("fail", "echo {{ api_token }}; sleep 60", timeout="300ms"),
        make_shell_step("fail", "true", params={"chdir": "{{ api_token }}"}),
        make_shell_step("fail", "true", params={"live_output": "{{ api_token }}"}),
        make_shell_step("fail", "echo {{ api_token + 1 - 1 }}"),
        make_shell_step("fail", "echo {{ (api_token ~ '{') | from_json }}"),
        make_shell_step("fail", "true", for_each="{{ api_token }}", **{"as": "n"}),
        make_shell_step("fail", "false", for_each="{{ [api_token] }}", for_each_key=".", **{"as": "n"}),
        {"name": "fail", "type": "assert", "that": "api_token == 'x'", "msg": "got {{ api_token }}"},
        {"name": "fail", "workflow": "{{ api_token }}"},
    ],
)
def test_error_messages_mask_secrets(cli, step):
    token = generate_secret("error")
    workflow_file = make_workflow_file(
        step, rescue=[make_shell_step("tell", "echo {{ markov_error.message | quote }}")]
    )
    result = cli.run_workflow(workflow_file, *ALL_OUTPUT_FLAGS, "--json", f"--var=api_token={token}", code=1)
    assert result.json["status"] == "failed" and cli.get_statuses()["rescue/tell"] == "completed"
    assert_no_secrets(collect_output(cli, result) + collect_stored_text(cli), token)


def test_ignored_failure_replays_error_with_secret_resolved(cli_with_each_store):
    token = generate_secret("ignored")
    failing = make_shell_step("try", "echo {{ api_token }} >&2; exit 3", ignore_errors=True, register="tried")
    first = cli_with_each_store.run_workflow(
        make_workflow_file(failing, STOP_STEP, make_save_step("error", "{{ tried.error }}")),
        f"--var=api_token={token}",
        code=1,
    )
    cli_with_each_store.write_file("go", "")
    second = cli_with_each_store.resume_run(env={"MARKOV_VAR_api_token": token})
    assert cli_with_each_store.read_file("error") == f"exit code 3: {token}"
    assert_no_secrets(
        collect_output(cli_with_each_store, first, second) + collect_stored_text(cli_with_each_store), token
    )


@pytest.mark.parametrize("keys", [{}, {"ignore_errors": True}, {"retry": {"attempts": 2, "delay": 0}}])
def test_failed_secret_step_reports_only_exit_code(cli, keys):
    token = generate_secret("failing")
    step = make_shell_step("login", f"tee /dev/stderr < {cli.write_file('token', token)}; exit 3", secret=True, **keys)
    result = cli.run_workflow(make_workflow_file(step, make_shell_step("other", "exit 3")), *ALL_OUTPUT_FLAGS, code=1)
    assert ": exit code 3\n" in result.err
    assert_no_secrets(collect_output(cli, result), token)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"register": "got", "secret": ["fetched.stdout"]},
        {"for_each": [1], "as": "n"},
        {"register": "api_token", "secret": False},
        {"repeat": {"until": "true", "max": 1}, "secret": ["last.fetched"]},
    ],
)
def test_secret_call_masks_output_of_its_steps(cli, keys):
    token = generate_secret("call")
    inner = {"name": "login", "steps": [make_print_file_step(cli, "fetch", token, register="fetched")]}
    call = {"name": "call", "workflow": "login", "secret": True, **keys}
    result = cli.run_workflow(make_workflow_file(call, workflows=[inner]), *ALL_OUTPUT_FLAGS)
    assert_no_secrets(collect_output(cli, result), token)


def test_secret_call_variable_is_masked_after_resume(cli_with_each_store):
    token = generate_secret("passed")
    workflow_file = make_workflow_file(
        {"name": "call", "workflow": "inner", "vars": {"call_token": "{{ a }}{{ b }}"}},
        STOP_STEP,
        make_shell_step("later", "cat kept"),
        workflows=[{"name": "inner", "steps": [make_shell_step("keep", "echo {{ call_token }} | tee kept")]}],
        vars={"a": token[:9], "b": token[9:18]},
    )
    cli_with_each_store.run_workflow(workflow_file, code=1)
    cli_with_each_store.write_file("go", "")
    assert "later | <secret:call_token>\n" in cli_with_each_store.resume_run("--verbose").err


def test_secret_loop_items_are_masked_by_read_commands(cli_with_each_store):
    tokens = [generate_secret("first"), generate_secret("second")]
    items = "{{ [a ~ b ~ c, d ~ e ~ f] }}"
    parts = {
        name: token[start : start + 9]
        for names, token in zip(("abc", "def"), tokens)
        for name, start in zip(names, (0, 9, 18))
    }
    result = cli_with_each_store.run_workflow(
        make_workflow_file(make_shell_step("use", "echo {{ token }}", for_each=items, **{"as": "token"}), vars=parts),
        *ALL_OUTPUT_FLAGS,
    )
    assert result.err.count("| <secret:token>") == 2
    assert_no_secrets(collect_output(cli_with_each_store, result), *(token[:27] for token in tokens))


def test_items_keyed_by_secrets_have_distinct_checkpoints(cli):
    tokens = [generate_secret("first"), generate_secret("second")]
    loop = make_shell_step(
        "use", "echo {{ n }} >> used; test -e go -o $(wc -l < used) = 1", for_each="{{ all_credentials }}"
    )
    workflow_file = make_workflow_file({**loop, "as": "n", "for_each_key": ".", "concurrency": 1})
    inputs = f"--var=all_credentials={json.dumps(tokens)}"
    first = cli.run_workflow(workflow_file, inputs, *ALL_OUTPUT_FLAGS, code=1)
    cli.write_file("go", "")
    second = cli.resume_run(inputs, *ALL_OUTPUT_FLAGS)
    assert cli.read_lines("used") == [*tokens, tokens[1]]
    assert_no_secrets(collect_output(cli, first, second) + collect_stored_text(cli), *tokens)


def test_item_key_is_stable_when_secret_step_prints_it(cli_with_each_store):
    users = ["alexandra", "bartholomew", "christopher"]
    create = make_shell_step(
        "create", "echo {{ user }} | tee -a created; test -e go -o {{ user }} != christopher", secret=True
    )
    workflow_file = make_workflow_file(
        {**create, "for_each": users, "as": "user", "for_each_key": ".", "concurrency": 1}
    )
    cli_with_each_store.run_workflow(workflow_file, code=1)
    cli_with_each_store.write_file("go", "")
    cli_with_each_store.resume_run()
    assert cli_with_each_store.read_lines("created") == [*users, "christopher"]


def test_gate_masks_secrets_in_rules_and_facts(cli_with_each_store):
    token = generate_secret("gate")
    rule = {"name": "hold", "when": "not approved and api_token and seen and pin_password", "action": "pause"}
    gate = {"name": "gate", "type": "gate", "rules": ["hold"]}
    gate["facts"] = {"seen": "is {{ api_token }}", "short_secret": "{{ 'zq' ~ 'xj7' }}"}
    workflow_file = make_workflow_file(
        gate, make_save_step("values", "{{ seen }} {{ short_secret }}"), rules=[rule], vars={"approved": False}
    )
    inputs = [*ALL_OUTPUT_FLAGS, f"--var=api_token={token}", "--var=pin_password=qj9zx"]
    first = cli_with_each_store.run_workflow(workflow_file, *inputs, code=75)
    assert 'api_token = "<secret:api_token>"' in first.out and "--var approved=true" in first.out
    paused = collect_output(cli_with_each_store, first)
    second = cli_with_each_store.resume_run(*inputs, "--var=approved=true")
    assert cli_with_each_store.read_file("values") == f"is {token} zqxj7"
    assert_no_secrets(paused + collect_output(cli_with_each_store, second), token, "qj9zx", "zqxj7")
    assert_no_secrets(collect_stored_text(cli_with_each_store), token, "qj9zx")


@pytest.mark.parametrize("declared", [5, True])
@pytest.mark.parametrize("name", ["api_token", "listed"])
def test_type_error_does_not_print_secret_value(cli, name, declared):
    token = generate_secret("type")
    workflow_file = make_workflow_file(
        make_shell_step("use", f"echo {{{{ {name} }}}}"), vars={name: declared}, secrets=["listed"]
    )
    result = cli.run_workflow(workflow_file, f"--var={name}={token}", code=1)
    assert name in result.err
    assert_no_secrets(result.out + result.err, token)


@pytest.mark.parametrize(
    "line", ["api_token: @{}", "api_token: '{}", "api_token: *{}", "api_token: !{} x", "api_token={}"]
)
def test_var_file_syntax_error_does_not_print_content(cli, line):
    token = generate_secret("file")
    workflow_file = make_workflow_file(make_shell_step("use", "true"))
    result = cli.run_workflow(workflow_file, "--var-file", cli.write_file("vars.yaml", line.format(token)), code=1)
    assert "vars.yaml" in result.err
    assert_no_secrets(result.err, token)


def test_listed_register_is_masked_from_four_characters(cli):
    steps = make_print_file_step(cli, "draw", "zq7x", register="pin"), make_shell_step("use", "echo {{ pin.stdout }}")
    result = cli.run_workflow(make_workflow_file(*steps, secrets=["pin"]), *ALL_OUTPUT_FLAGS)
    assert "use | <secret:pin>" in result.err
    assert_no_secrets(collect_output(cli, result), "zq7x")


@pytest.mark.parametrize("name", ["TOKEN", "a_Secret", "password", "passwd", "my_api_key", "APIKey", "ssh_private_key"])
def test_secret_names_match_case_insensitively(cli, name):
    names = (name, "credential", "aws_credentials", "token_url")
    workflow_file = make_workflow_file(
        *(
            make_shell_step(f"use{index}", f"echo {{{{ {variable_name} }}}}")
            for index, variable_name in enumerate(names)
        )
    )
    printed = cli.run_workflow(
        workflow_file,
        "--verbose",
        *(f"--var={variable_name}={generate_secret(variable_name)}" for variable_name in names),
    ).err
    assert (
        all(f"| <secret:{variable_name}>\n" in printed for variable_name in names[:3])
        and generate_secret("token_url") in printed
    )


def test_short_values_are_masked_in_secret_fields_and_in_text_only_if_listed(cli_with_each_store):
    step = make_shell_step("use", "echo /api/admin {{ db_password }} {{ pin }} {{ tiny }} {{ long_password }}")
    workflow_file = make_workflow_file(
        step, make_fact_step("copy", other_password="{{ db_password }}"), secrets=["pin", "tiny"]
    )
    inputs = {"db_password": "admin", "pin": "zq7x", "tiny": "abc", "long_password": "8chars!x"}
    result = cli_with_each_store.run_workflow(
        workflow_file, *ALL_OUTPUT_FLAGS, *(f"--var={name}={value}" for name, value in inputs.items())
    )
    line = "/api/admin admin <secret:pin> abc <secret:long_password>\n"
    assert line in result.err and line in cli_with_each_store("logs", "r").out
    assert read_events(cli_with_each_store, "run_started")[0]["vars"] == {name: f"<secret:{name}>" for name in inputs}
    assert cli_with_each_store.get_output("copy") == {"other_password": "<secret:db_password>"}


def test_short_secret_after_secret_name_is_masked_and_not_stored(cli_with_each_store):
    text = (
        'PGPASSWORD=$ --db-password \'$\' {{"api_key": "$"}} pg://me:$@db/x /api/{0} password={0}s pg://db:{0}/x\n'
    ).format("zq7xk")
    template = text.replace("$", "{{ db_password }}").replace("zq7xk", "{{ db_password }}")
    printed = make_shell_step("print", "cat", register="out", params={"stdin": template})
    workflow_file = make_workflow_file(
        make_fact_step("dsn", dsn="pg://me:{{ db_password }}@db"),
        printed,
        STOP_STEP,
        make_save_step("value", "{{ out.stdout }}"),
    )
    first = cli_with_each_store.run_workflow(workflow_file, *ALL_OUTPUT_FLAGS, "--var=db_password=zq7xk", code=1)
    masked = text.replace("$", "<secret:db_password>")
    assert masked in first.err and masked in cli_with_each_store("logs", "r").out
    assert cli_with_each_store.get_output("print")["stdout"] == masked
    assert cli_with_each_store.get_output("dsn") == {"dsn": "pg://me:<secret:db_password>@db"}
    cli_with_each_store.write_file("go", "")
    cli_with_each_store.resume_run("--var=db_password=zq7xk")
    assert cli_with_each_store.read_file("value") == text.replace("$", "zq7xk")


def test_embedded_password_is_masked_and_not_stored(cli_with_each_store):
    url, field, late, default = map(generate_secret, ("url", "field", "late", "default"))
    variables = {"dsn": f"pg://me:{url}@db", "short": "pg://me:zq7xk@db", "hosts": [{"name": "a", "password": field}]}
    variables.update(image="docker://alpine:3.20-edge@sha256:ab12", late="")
    text = "{{ dsn }} {{ short }} {{ hosts[0].password }} {{ image }} {{ late }} {{ own }}"
    steps = [make_shell_step("print", f"echo {text}"), STOP_STEP, make_shell_step("again", f"echo {text} | tee value")]
    inner = {"name": "inner", "vars": {"own": f"pg://me:{default}@db"}, "steps": steps}
    workflow_file = make_workflow_file({"name": "call", "workflow": "inner"}, workflows=[inner], vars=variables)
    results = [
        cli_with_each_store.run_workflow(workflow_file, *ALL_OUTPUT_FLAGS, code=1),
        cli_with_each_store.resume_run(*ALL_OUTPUT_FLAGS, f"--var=late=pg://me:{late}@db", code=1),
    ]
    cli_with_each_store.write_file("go", "")
    results.append(
        cli_with_each_store.resume_run(
            *ALL_OUTPUT_FLAGS, "--rewind=call", env={"MARKOV_VAR_late": f"pg://me:{late}@db"}
        )
    )
    output = collect_output(cli_with_each_store, *results)
    assert_no_secrets(output + collect_stored_text(cli_with_each_store), url, field, late, default, "zq7xk")
    assert "pg://me:<secret:url_password>@db <secret:password> docker://alpine:3.20-edge@sha256:ab12" in results[0].err
    assert all(value in cli_with_each_store.read_file("value") for value in (url, field, late, default, "zq7xk"))


@pytest.mark.parametrize("value", ["zq7xj2", "z~q"])
def test_short_secret_output_is_masked_in_call_result_and_assertion(cli, value):
    inner = {"name": "inner", "steps": [make_print_file_step(cli, "draw", value, register="code", secret=True)]}
    check = {"name": "check", "type": "assert", "that": "not got.code.stdout"}
    call = {"name": "call", "workflow": "inner", "register": "got"}
    result = cli.run_workflow(make_workflow_file(call, check, workflows=[inner]), *ALL_OUTPUT_FLAGS, code=1)
    assert 'got.code.stdout = "<secret:draw>"' in result.err
    assert_no_secrets(collect_output(cli, result), value)


def test_secret_value_password_does_not_corrupt_references(cli_with_each_store):
    workflow_file = make_workflow_file(
        make_shell_step("use", "echo {{ db_password }}", register="used"),
        STOP_STEP,
        make_save_step("value", "{{ used.stdout }}"),
    )
    assert (
        "use | <secret:db_password>\n"
        in cli_with_each_store.run_workflow(workflow_file, "--var=db_password=password", "--verbose", code=1).err
    )
    cli_with_each_store.write_file("go", "")
    cli_with_each_store.resume_run("--var=db_password=password")
    assert cli_with_each_store.read_file("value") == "password\n"


def test_secrets_equal_to_event_keywords_do_not_corrupt_events(cli):
    words = ["completed", "step_completed", "shell_exec", "continue", "long-step-name"]
    step = make_print_file_step(cli, "long-step-name", "\n".join(words), secret=True)
    workflow_file = make_workflow_file(
        step, make_shell_step("next", "echo hello"), secrets=["data", "text", "error", "output", "status"]
    )
    assert "next | hello" in cli.run_workflow(workflow_file, *ALL_OUTPUT_FLAGS).err
    completed_events = read_events(cli, "step_completed")
    assert [(event["step_name"], event["step_type"]) for event in completed_events] == [
        (words[4], words[2]),
        ("next", words[2]),
    ]
    assert (
        completed_events[1]["output"]["stdout"] == "hello\n"
        and cli("status", "r", "--json").json["status"] == "completed"
    )


@pytest.mark.parametrize("parts", [["{0}", "{1}"], ["{0}{1}\nab\n", "cd\n{2}"], ["." * 70_000 + "{0}", "{1}\n"]])
def test_live_output_buffers_partial_secret(cli, parts):
    pieces = generate_secret("live")[:14], generate_secret("live")[14:], generate_secret("last line")
    first, second = (cli.write_file(name, part.format(*pieces).encode()) for name, part in zip("ab", parts))
    script = f"cat {first}; echo ready >&2; until test -e go; do sleep 0.02; done; cat {second}"
    source = cli.write_source(make_workflow_file(make_shell_step("print", script)))
    process = cli.start_command(
        "run", source, "-q", *ALL_OUTPUT_FLAGS, f"--var=api_token={''.join(parts).format(*pieces).strip('.')}"
    )
    wait_until(lambda: any('"stream":"stderr"' in line for line in cli.read_lines("events.jsonl")))
    cli.write_file("go", "")
    cli.finish_command(process)
    printed = [
        event["data"]["text"] for event in read_events(cli, "step_progress") if event["data"]["stream"] == "stdout"
    ]
    assert "".join(printed).strip(".") == "<secret:api_token>"


def test_each_line_of_multiline_secret_is_masked(cli):
    lines = [generate_secret(f"line {number}") for number in range(4)]
    step = make_shell_step("print", "sed -n 's/^/> /; 2,3p'", params={"stdin": "{{ ssh_private_key }}"})
    result = cli.run_workflow(
        make_workflow_file(step), "--verbose", env={"MARKOV_VAR_ssh_private_key": "\n".join(lines)}
    )
    assert result.err.count("| > <secret:ssh_private_key>\n") == 2
    assert_no_secrets(collect_stored_text(cli), *lines)


def test_secret_spanning_output_parts_is_not_stored(cli):
    token = generate_secret("huge")
    step = make_shell_step(
        "print", "yes {{ api_token }}$(printf %0970d 0) | head -n 9000 | tr -d '\\n'", register="out"
    )
    cli.run_workflow(
        make_workflow_file(step, STOP_STEP, make_save_step("copy", "{{ out.stdout }}")),
        f"--var=api_token={token}",
        code=1,
    )
    cli.write_file("go", "")
    cli.resume_run(f"--var=api_token={token}")
    assert cli.read_file("copy") == (token + "0" * 970) * 9000
    stored = collect_stored_text(cli)
    assert token[:10] not in stored
    assert token[-10:] not in stored


def test_resume_reports_missing_secret_and_accepts_new_value(cli_with_each_store):
    printed = make_shell_step("print", "echo {{ api_token }} '<secret:api_token>'", register="out")
    workflow_file = make_workflow_file(
        printed, STOP_STEP, make_save_step("value", "{{ out.stdout }}"), vars={"api_token": "the file's own"}
    )
    cli_with_each_store.run_workflow(workflow_file, f"--var=api_token={generate_secret('old')}", code=1)
    cli_with_each_store.write_file("go", "")
    assert "needs the secret api_token" in cli_with_each_store.resume_run(code=1).err
    assert cli_with_each_store.get_run_statuses() == {"r": "failed"}
    cli_with_each_store.resume_run(f"--var=api_token={generate_secret('new')}")
    assert cli_with_each_store.read_file("value") == f"{generate_secret('new')} <secret:api_token>\n"
    assert_no_secrets(collect_stored_text(cli_with_each_store), generate_secret("old"), generate_secret("new"))


def test_resume_does_not_fall_back_to_default_of_overridden_secret(cli_with_each_store):
    workflow_file = make_workflow_file(
        make_shell_step("use", "echo {{ api_token }} >> used; false"), vars={"api_token": generate_secret("file")}
    )
    cli_with_each_store.run_workflow(workflow_file, code=1)
    assert "has changed" not in cli_with_each_store.resume_run(f"--var=api_token={generate_secret('new')}", code=1).err
    assert "needs the secret api_token" in cli_with_each_store.resume_run(code=1).err
    assert cli_with_each_store.read_lines("used") == [generate_secret("file"), generate_secret("new")]


def test_secret_first_supplied_on_resume_is_not_stored(cli_with_each_store):
    token = generate_secret("late")
    workflow_file = make_workflow_file(
        STOP_STEP, make_shell_step("print", "echo {{ api_token }}; test -e again"), vars={"api_token": ""}
    )
    cli_with_each_store.run_workflow(workflow_file, code=1)
    cli_with_each_store.write_file("go", "")
    second = cli_with_each_store.resume_run(*ALL_OUTPUT_FLAGS, f"--var=api_token={token}", code=1)
    assert "needs the secret api_token" in cli_with_each_store.resume_run(code=1).err
    cli_with_each_store.write_file("again", "")
    third = cli_with_each_store.resume_run(*ALL_OUTPUT_FLAGS, env={"MARKOV_VAR_api_token": token})
    assert_no_secrets(
        collect_output(cli_with_each_store, second, third) + collect_stored_text(cli_with_each_store), token
    )


def test_new_store_and_event_log_have_mode_0600(cli):
    cli.run_workflow(make_workflow_file(make_shell_step("one", "true")), *ALL_OUTPUT_FLAGS, umask=0)
    for name in ("markov-state.db", "events.jsonl"):
        assert stat.S_IMODE((cli.dir / name).stat().st_mode) == 0o600


def test_call_secret_path_applies_to_step_read_by_name(cli):
    value = generate_secret("login")
    child = {"name": "child", "steps": [make_shell_step("login", "cat key")]}
    step = {"name": "session", "workflow": "child", "secret": ["login.stdout"]}
    cli.write_file("key", value)
    result = cli.run_workflow(
        make_workflow_file(step, make_save_step("value", "{{ session.login.stdout }}"), workflows=[child]),
        *ALL_OUTPUT_FLAGS,
    )
    assert cli.read_file("value") == value
    assert value not in result.err + cli.read_file("events.jsonl") + cli("logs", "r").out


@pytest.mark.parametrize("printed", ["pg://u:{{ db_password | urlencode }}@h", "password:  \t{{ db_password }}"])
def test_short_password_is_masked_when_url_encoded_or_after_whitespace(cli, printed):
    source = make_workflow_file(make_shell_step("show", "cat", params={"stdin": printed}))
    result = cli.run_workflow(source, *ALL_OUTPUT_FLAGS, env={"MARKOV_VAR_db_password": "Zq@7x!"})
    assert "7x" not in collect_output(cli, result) + str(cli.get_output("show"))


def test_short_callback_credential_is_masked_by_logs_command(cli):
    cli.write_file("printed", "token=Kk9w2 /api/Kk9w2x")
    cli.run_workflow(
        make_workflow_file(make_shell_step("show", "cat printed")),
        *ALL_OUTPUT_FLAGS,
        "--callback-header",
        "X-Token=Kk9w2",
    )
    assert "token=<secret:credential> /api/Kk9w2x" in cli("logs", "r").out
