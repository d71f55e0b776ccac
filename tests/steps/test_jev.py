"""Jev: the step, inline conditions, gate facts and receipts, against a mock server that the official SDK accepts."""

import copy
import itertools
import json
import re
import signal
import threading
from unittest.mock import ANY

import pytest
from typesafe_sdk import TypeSafeClient

from markov import ValidationError
from markov_ext.steps.jev.wire import parse_reply
from support.builders import make_fact_step, make_shell_step, make_workflow_file
from support.harness import wait_until
from support.servers import (
    build_jev_reply,
    handle_jev_request,
    make_handler_sequence,
    make_http_step,
    reserve_refusing_port,
)

QUESTIONS = {
    "billing": {"type": "noul", "instructions": "Is this about billing?"},
    "tone": {"type": "choice", "instructions": {"task": "tone"}, "criteria": {"calm": None, "angry": "Upset"}},
    "urgency": {"type": "score", "criteria": ["later", "soon", "now"]},
}
DECISIONS = {name: {"connection": "main", **question} for name, question in QUESTIONS.items()}
PAUSE_RULE = {"name": "hold", "when": "p >= 0.7 and approved == false", "action": "pause"}
BILLING_CONDITION = "jev.noul('billing', ticket) >= 0.7"


def make_jev_workflow_file(url, *steps, connection=None, **keys):
    connections = {"main": {"type": "jev", "base_url": url, **(connection or {})}}
    variables = {"ticket": "a double charge", "approved": False, "rev": 1}
    return make_workflow_file(*steps, **{"connections": connections, "decisions": DECISIONS, "vars": variables, **keys})


def make_jev_step(name="ask", step=None, **params):
    params = {"connection": "main", "state": "{{ ticket }}", "questions": QUESTIONS, **params}
    return {"name": name, "type": "jev", "params": params, **(step or {})}


def make_decision_gate_step(**facts):
    return {"name": "gate", "type": "gate", "rules": ["hold"], "facts": facts}


def get_receipts(cli, run="r"):
    return {name: row for name, row in cli.get_steps(run).items() if name.startswith("__jev__/")}


def make_error_handler(status, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda request: request.send_reply("private detail", status, headers)


@pytest.fixture
def jev_server(start_server):
    return start_server(handle_jev_request)


def test_official_sdk_accepts_mock_server_replies(jev_server):
    with TypeSafeClient(api_key="test-key", base_url=jev_server.url) as client:
        reply = client.system_one(state="a charge", questions=QUESTIONS)
    assert (reply.answers["billing"].noul, reply.answers["tone"].choice) == (0.9, "angry")


def test_step_sends_questions_and_stores_reply_with_metadata(cli, jev_server):
    assert_step = {
        "name": "check",
        "type": "assert",
        "that": ["ask.answers.billing.noul > 0.5", "ask.usage.input_tokens"],
    }
    print_key_step = make_shell_step("leak", "echo $JEV_KEY >&2", params={"live_output": True})
    steps = make_jev_workflow_file(
        jev_server.url + "/", print_key_step, make_jev_step(), assert_step, connection={"api_key_env": "JEV_KEY"}
    )
    result = cli.run_workflow(steps, "--callback", "jsonl://events", env={"JEV_KEY": "key-0123456789"})
    (request,) = jev_server.requests
    assert request.json == {"model": "jev-latest", "state": "a double charge", "questions": QUESTIONS}
    assert request.headers["Authorization"] == "Bearer key-0123456789"
    metadata = {"connection": "main", "requested_model": "jev-latest", "request_id": "req-1", "attempts": 1}
    metadata.update(elapsed_seconds=ANY, request_fingerprint=ANY)
    assert cli.get_output("ask") == {**build_jev_reply(request.json), "metadata": metadata}
    assert "key-0123456789" not in result.err + cli.read_file("events")


def test_yaml_scalars_in_questions_are_sent_as_strings(cli, jev_server):
    cli.write_file("src/connections.yaml", {"main": {"type": "jev", "base_url": jev_server.url, "model": "small"}})
    cli.write_file(
        "src/decisions.yaml",
        """
        spam: {connection: main, type: noul, version: 2, criteria: {true: advertising, False: a person}}
        stars: {connection: main, type: score, criteria: [1, 2, 3]}
        """,
    )
    conditions = ["jev.noul('spam', 42) < 0.5", "jev.score('stars', {'a': [1]}) == 2"]
    cli.write_file(
        "src/workflows/main.yaml", {"name": "main", "steps": [{"name": "check", "type": "assert", "that": conditions}]}
    )
    cli("run", "src", "--run-id", "r")
    spam, stars = (request.json for request in jev_server.requests)
    assert (spam["model"], spam["state"], stars["state"]) == ("small", "42", {"a": [1]})
    assert spam["questions"] == {"result": {"type": "noul", "criteria": {"true": "advertising", "false": "a person"}}}
    assert stars["questions"]["result"]["criteria"] == ["1", "2", "3"]
    assert "Authorization" not in jev_server.requests[0].headers


def test_api_key_file_is_read_for_each_request(cli, jev_server):
    steps = [
        make_shell_step("one", r"printf 'first\r\n' > key"),
        make_jev_step("a"),
        make_shell_step("two", "echo second > key"),
        make_jev_step("b"),
    ]
    result = cli.run_workflow(
        make_jev_workflow_file(
            jev_server.url,
            *steps,
            make_shell_step("none", ": > key"),
            make_jev_step("c"),
            connection={"api_key_file": "key"},
        ),
        code=1,
    )
    assert [request.headers["Authorization"] for request in jev_server.requests] == ["Bearer first", "Bearer second"]
    assert 'Jev connection "main": its key is empty; put it in key' in result.err


@pytest.mark.parametrize(
    ("connection", "message"),
    [({"api_key_env": "UNSET_KEY"}, "put it in UNSET_KEY"), ({"api_key_file": "none"}, "none: No such file")],
)
def test_missing_api_key_fails_before_request(cli, jev_server, connection, message):
    assert (
        message
        in cli.run_workflow(make_jev_workflow_file(jev_server.url, make_jev_step(), connection=connection), code=1).err
    )
    assert not jev_server.requests


def test_inline_conditions_store_receipts_even_when_false(cli, jev_server):
    conditions = [
        "jev.choice('tone', ticket) == 'angry'",
        "jev.score('urgency', ticket) > 1",
        f"{BILLING_CONDITION} and {BILLING_CONDITION}",
    ]
    steps = [
        make_shell_step("no", "false", when="jev.noul('billing', 'hello') >= 0.7"),
        make_shell_step("unasked", "false", when=f"approved and {BILLING_CONDITION}"),
        {"name": "check", "type": "assert", "that": conditions},
    ]
    cli.run_workflow(make_jev_workflow_file(jev_server.url, *steps), "--callback", "jsonl://events")
    assert [list(request.json["questions"]) for request in jev_server.requests] == [["result"]] * 4
    assert [row["status"] for row in get_receipts(cli).values()] == ["completed"] * 4
    (name,) = (name for name in get_receipts(cli) if re.fullmatch("__jev__/no/[0-9a-f]{64}", name))
    output = cli.get_output(name)
    assert output["decision"] == {"name": "billing", "version": "", "fingerprint": name[-64:], "parent_step": "no"}
    assert output["answers"] == {"result": {"type": "noul", "noul": 0.1}} and output["metadata"]["attempts"] == 1
    events = [
        (event["event_type"], event["step_name"], event["step_type"])
        for event in map(json.loads, cli.read_lines("events")[1:4])
    ]
    assert events == [("step_started", name, "jev"), ("step_completed", name, "jev"), ("step_skipped", "no", ANY)]


def test_resume_reuses_receipts_unless_decision_inputs_change(cli_with_each_store, jev_server):
    facts = {
        "p": {"decision": "billing", "state": "{{ ticket }}", "refresh": "{{ rev }}"},
        "sure": {"decision": "tone", "state": {"text": "fixed"}, "select": "confidence"},
        "odds": {"decision": "tone", "state": {"text": "fixed"}, "select": "probabilities"},
    }

    def write_source(**keys):
        steps = [
            make_shell_step("skipped", "false", when="jev.noul('billing', 'hi') > 0.5"),
            make_decision_gate_step(**facts),
            make_fact_step("end", q="{{ p }}"),
        ]
        return cli_with_each_store.write_source(
            make_jev_workflow_file(jev_server.url, *steps, rules=[PAUSE_RULE], **keys)
        )

    def count_resume_requests(variable, code=75):
        initial_count = len(jev_server.requests)
        cli_with_each_store.resume_run("--var", variable, code=code)
        return len(jev_server.requests) - initial_count

    cli_with_each_store("run", write_source(), "--run-id", "r", code=75)
    assert len(jev_server.requests) == 3
    assert cli_with_each_store.get_output("gate")["facts"] == {"p": 0.9, "sure": 0.8, "odds": {"calm": 0, "angry": 1}}
    changes = ["approved=false", "rev=2", "rev=1", "ticket=another charge"]
    assert [count_resume_requests(change) for change in changes] == [0, 1, 0, 1]
    write_source(connection={"timeout": 9, "concurrency": 2})
    assert count_resume_requests("rev=1") == 0
    write_source(decisions={**DECISIONS, "tone": {**DECISIONS["tone"], "version": "2"}})
    assert count_resume_requests("rev=1") == 1
    write_source(connection={"model": "other"})
    assert count_resume_requests("approved=true", code=0) == 3
    assert cli_with_each_store.get_output("end") == {"q": 0.9}


def test_secret_gate_redacts_answers_in_events(cli, jev_server):
    step = {**make_decision_gate_step(p=0, tone={"decision": "tone", "state": "hello"}), "secret": True}
    cli.run_workflow(make_jev_workflow_file(jev_server.url, step, rules=[PAUSE_RULE]), "--callback", "jsonl://events")
    assert cli.get_output("gate")["facts"]["tone"] == "angry" and ':"angry"' not in cli.read_file("events")


def test_receipt_persists_after_crash_and_is_deleted_by_rewind(cli, jev_server):
    cli.run_workflow(
        make_jev_workflow_file(
            jev_server.url,
            make_shell_step("act", "test -e once || { touch once; kill -9 $PPID; }", when=BILLING_CONDITION),
        ),
        code=-9,
    )
    cli.resume_run()
    assert len(jev_server.requests) == 1
    cli.resume_run("--rewind", "act")
    assert len(jev_server.requests) == 2 and len(get_receipts(cli)) == 1


def test_receipts_are_stored_for_loop_items_calls_and_handlers(cli, jev_server):
    when = {"for_each": ["charge", "hello"], "as": "item", "when": "jev.noul('billing', item) > 0.5"}
    child = {"name": "child", "steps": [make_shell_step("act", "test -e ok", when=BILLING_CONDITION)]}
    call = {"name": "call", "workflow": "child", "register": "result", "retry": {"attempts": 2, "delay": 0}}
    keys = {"workflows": [child], "always": [make_shell_step("tidy", "true", when=BILLING_CONDITION)]}
    cli.run_workflow(
        make_jev_workflow_file(
            jev_server.url,
            make_shell_step("each", "true", **when),
            call,
            make_fact_step("end", names="{{ result }}"),
            **keys,
        ),
        code=1,
    )
    cli.write_file("ok", "")
    cli.resume_run()
    assert len(jev_server.requests) == 4 and len(get_receipts(cli, "r-call")) == 1
    assert sorted(name[8:-65] for name in get_receipts(cli)) == ["always/tidy", "each[0]", "each[1]"]
    assert cli.get_output("end") == {"names": {}}


def test_connection_concurrency_limit_applies_across_loop_items(cli, start_server):
    barrier = threading.Barrier(2)
    active_requests = []
    concurrency_samples = []

    def answer_in_pairs(request):
        active_requests.append(request)
        concurrency_samples.append(len(active_requests))
        barrier.wait(60)
        active_requests.remove(request)
        handle_jev_request(request)

    loop = {"for_each": "12 | seq", "as": "n", "concurrency": 12}
    cli.run_workflow(
        make_jev_workflow_file(
            start_server(answer_in_pairs).url, make_jev_step(step=loop), connection={"concurrency": 2}
        )
    )
    assert (len(concurrency_samples), max(concurrency_samples)) == (12, 2)


def test_client_retries_after_429_and_408(cli, start_server):
    server = start_server(
        make_handler_sequence(
            make_error_handler(429, retry_after_ms=1, Retry_After=29),
            make_error_handler(408, Retry_After=0),
            handle_jev_request,
        )
    )
    cli.run_workflow(make_jev_workflow_file(server.url, make_jev_step(), connection={"timeout": 25}))
    assert cli.get_output("ask")["metadata"]["attempts"] == 3


@pytest.mark.parametrize(
    ("answer", "timeout", "message", "request_count"),
    [
        (make_error_handler(503, Retry_After=0), 0, "status 503", 3),
        (make_error_handler(401), 0, "status 401", 1),
        (make_error_handler(307, Location="/v1/systemone"), 0, "status 307", 1),
        (make_error_handler(429, Retry_After=20), 1, "timed out after 1s", None),
        (lambda request: request.wait_for_disconnect(), 0.3, "timed out after 0.3s", None),
        (
            lambda request: request.send_chunked_reply(itertools.repeat(b" " * 65536)),
            0,
            "larger than 8,388,608 bytes",
            1,
        ),
        (lambda request: request.send_reply("private detail"), 0, "malformed reply: it is not a JSON object", 1),
    ],
)
def test_request_failure_fails_step_instead_of_evaluating_false(
    cli, start_server, answer, timeout, message, request_count
):
    server = start_server(answer)
    step = make_shell_step("act", "touch acted", when=f"not ({BILLING_CONDITION})")
    result = cli.run_workflow(make_jev_workflow_file(server.url, step, connection={"timeout": timeout}), code=1)
    assert re.search(f'step "act": decision "billing": Jev connection "main": .*{message}', result.err)
    assert "private detail" not in result.err and not (cli.dir / "acted").exists()
    assert set(cli.get_statuses().values()) == {"failed"} and request_count in (None, len(server.requests))
    server.handler = handle_jev_request
    cli.write_source(make_jev_workflow_file(server.url, step))
    cli.resume_run()
    assert cli.get_statuses()["act"] == "skipped"


def test_refused_connection_and_null_state_are_errors(cli):
    with reserve_refusing_port() as port:
        steps = [
            make_jev_step(step={"ignore_errors": True}),
            make_shell_step("act", "true", when="jev.noul('billing', ticket.none) > 0"),
        ]
        result = cli.run_workflow(make_jev_workflow_file(f"http://127.0.0.1:{port}", *steps), code=1)
    assert "connection refused" in cli.get_output("ask")["error"] and "state to ask about has no value" in result.err


def test_sigint_cancels_active_and_queued_requests(cli, start_server):
    server = start_server(lambda request: request.wait_for_disconnect())
    process = cli.start_command(
        "run",
        cli.write_source(make_jev_workflow_file(server.url, make_jev_step(step={"for_each": [1, 2, 3], "as": "n"}))),
    )
    wait_until(lambda: server.requests)
    process.send_signal(signal.SIGINT)
    cli.finish_command(process, 130)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("model", None, "names no model"),
        ("usage", [], "no token counts"),
        ("usage.input_tokens", "1", "no token counts"),
        ("answers", {}, "exactly the questions asked"),
        ("answers.extra", {}, "exactly the questions asked"),
        ("answers.billing", 0.5, "is not of type noul"),
        ("answers.billing.type", "score", "is not of type noul"),
        *(("answers.billing.noul", value, "no noul from 0 to 1") for value in (None, False, "0.5", -0.1, 1.1)),
        ("answers.billing.noul", float("nan"), "not a JSON object"),
        *(("answers.tone.choice", value, "one of the options") for value in ("sad", ["calm"], None)),
        ("answers.tone.confidence", 2, "no confidence"),
        ("answers.tone.probabilities", {"angry": 1}, "one probability for each"),
        ("answers.tone.probabilities", {"calm": -1, "angry": 2}, "outside 0 to 1"),
        ("answers.tone.probabilities.calm", 0.04, "do not sum to 1"),
        ("answers.tone.probabilities.calm", 0.03, None),
        ("answers.urgency.score", 2.1, "no score from 0 to 2"),
        ("answers.urgency.score", 1, None),
        ("answers.urgency.legend", {"1": "a", "2": "b", "3": "c"}, "no legend"),
    ],
)
def test_malformed_reply_fields_are_rejected(path, value, message):
    reply = copy.deepcopy(build_jev_reply({"state": "", "questions": QUESTIONS}))
    container = reply
    *parent_keys, key = path.split(".")
    for parent_key in parent_keys:
        container = container[parent_key]
    container[key] = value
    if message is None:
        assert parse_reply(json.dumps(reply), QUESTIONS) == reply
    else:
        with pytest.raises(ValidationError, match=message):
            parse_reply(json.dumps(reply), QUESTIONS)


def test_validate_reports_invalid_connections_decisions_and_steps(cli):
    url = "http://127.0.0.1"
    valid_connection = {"type": "jev", "base_url": url}
    connections = {
        "main": valid_connection,
        "typo": {**valid_connection, "api_key": "x"},
        "both": {**valid_connection, "api_key_env": "A", "api_key_file": "b"},
        "login": {**valid_connection, "base_url": "http://me:hunter22@127.0.0.1"},
        "empty": None,
    }
    invalid_decisions = {
        "lost": {"connection": "mian", "type": "noul"},
        "half": {"connection": "main", "type": "noul", "criteria": {"true": "x"}},
        "many": {"connection": "main", "type": "choice", "criteria": {f"o{n}": None for n in range(256)}},
        "flat": {"connection": "main", "type": "score", "criteria": []},
    }
    steps = [
        make_shell_step("a", "true", when="jev.noul('biling', ticket) > 0"),
        make_shell_step("b", "true", when="jev.score('billing', ticket) > 0"),
        make_shell_step("c", "true", failed_when=BILLING_CONDITION),
        make_jev_step("d", connection="other"),
        make_jev_step("e", questions={}),
        make_jev_step("f", questions={"q": {"type": "choice"}}),
        {**make_decision_gate_step(p={"decision": "billing", "state": "x", "select": "confidence"}), "name": "g"},
        {**make_decision_gate_step(p={"decision": "billing"}), "name": "h"},
    ]
    source = cli.write_source(
        make_jev_workflow_file(
            url, *steps, connections=connections, decisions={**DECISIONS, **invalid_decisions}, rules=[PAUSE_RULE]
        )
    )
    result = cli("validate", source, code=1)
    for message in (
        'connection "typo" has an unknown key "api_key"',
        'connection "both" takes only one of',
        'connection "login" base_url must be an http',
        'connection "empty" must be a map',
        'decision "lost" names an unknown connection "mian" (did you mean "main"?)',
        'decision "half" criteria of a noul question must be',
        'decision "many" criteria of a choice question must be a map of 1 to 255',
        'decision "flat" criteria of a score question must be',
        'step "a" asks for an unknown decision "biling" (did you mean "billing"?)',
        'step "b" asks for "score", but decision "billing" is a noul',
        'step "c": failed_when: jev can be asked only in',
        'step "d" names an unknown connection "other"',
        "must hold at least one question",
        '"q" criteria of a choice question must be',
        'step "g" asks for "confidence"',
        'step "h" gives decision "billing" no "state"',
    ):
        assert re.search(rf"flow\.yaml:\d+: .*{re.escape(message)}", result.out + result.err), message
    assert "hunter22" not in result.out + result.err


def test_state_with_invalid_utf8_is_sent_as_valid_unicode(cli, start_server):
    source = start_server(lambda request: request.send_reply(b"caf\xe9"))
    server = start_server(handle_jev_request)
    cli.run_workflow(
        make_jev_workflow_file(server.url, make_http_step("get", source.url), make_jev_step(state="{{ get.body }}"))
    )
    assert server.requests[0].json["state"] == "caf\ufffd"
