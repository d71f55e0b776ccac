"""The http_request step: request encoding, output fields and errors."""

import base64
import gzip
import itertools
import json
from urllib.parse import parse_qsl, unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from markov import Interpolation, RenderedTemplate
from markov_ext.http_client.client import Url
from markov_ext.steps.http.encoding import encode_body, render_url
from support.builders import make_shell_step, make_workflow_file
from support.servers import make_handler_sequence, make_http_step

SPECIAL_CHARACTERS = 'a&b=c #d+"é" 100%\\'


def encode_basic_header(credentials):
    return "Basic " + base64.b64encode(credentials.encode()).decode()


def test_reply_becomes_output_readable_by_later_steps(cli, start_server):
    server = start_server(lambda request: request.send_reply({"id": 7}, 201, [("X-Tag", "a"), ("X-Tag", "é")]))
    check = {"name": "check", "type": "assert", "that": "get.body.id == 7 and get.headers['x-tag'] == 'a, é'"}
    cli.run_workflow(make_workflow_file(make_http_step("get", f"{server.url}/things"), check))
    headers = {"x-tag": "a, é", "content-length": "9"}
    assert cli.get_output("get") == {"status_code": 201, "body": {"id": 7}, "headers": headers}
    (recorded,) = server.requests
    assert (recorded.method, recorded.target, recorded.body, recorded.headers["Content-Type"]) == (
        "GET",
        "/things",
        b"",
        None,
    )


def test_reply_body_is_parsed_only_if_lossless(cli, start_server):
    cases = [
        (b"[1, 2.0]", {}, [1, 2.0]),
        (b'\xef\xbb\xbf{"a": null}', {}, {"a": None}),
        (b"42\n", {}, 42),
        (b"1.10\n", {"Content-Type": "text/plain"}, "1.10\n"),
        (b"1.10", {"Content-Type": "application/json"}, 1.1),
        (b"NaN", {}, "NaN"),
        (b"", {}, ""),
        (b'{"cut": ', {"Content-Type": "application/json"}, '{"cut": '),
        (b"caf\xe9", {"Content-Type": "text/html; charset=ISO-8859-1"}, "café"),
        (b"caf\xe9\0", {"Content-Type": "text/html; charset=nonsense"}, "caf\udce9\0"),
        (gzip.compress(b"[1,") + gzip.compress(b"2]"), {"Content-Encoding": "gzip"}, [1, 2]),
        (gzip.compress(b"x" * (1 << 20)), {"Content-Encoding": "gzip"}, "x" * (1 << 20)),
    ]

    def handle_request(request):
        body, headers, _ = cases[int(request.path[1:])]
        request.send_reply(body, headers=headers)

    url = start_server(handle_request).url
    cli.run_workflow(make_workflow_file(*(make_http_step(f"s{n}", f"{url}/{n}") for n in range(len(cases)))))
    assert [cli.get_output(f"s{n}")["body"] for n in range(len(cases))] == [case[2] for case in cases]


def test_request_body_is_encoded_by_type_and_content_type(cli, start_server):
    server = start_server()
    form_headers = {"content-type": "application/x-www-form-urlencoded"}
    cases = [
        ({"body": {"v": "{{ v }}", "n": "{{ n }}", "text": "[1]"}}, {"v": SPECIAL_CHARACTERS, "n": 5, "text": "[1]"}),
        ({"body": "{{ things }}"}, [1, "a"]),
        ({"body": "{{ things | tojson }}"}, [1, "a"]),
        (
            {"body": '{"v": "<{{ v }}>", "on": {{ on }}, "w": {{ v | tojson }} }'},
            {"v": f"<{SPECIAL_CHARACTERS}>", "on": True, "w": SPECIAL_CHARACTERS},
        ),
        ({"body": '[note] "{{ v }}"'}, f'[note] "{SPECIAL_CHARACTERS}"'),
        ({"body": "42"}, "42"),
        ({"body": 0, "headers": {"Content-Length": 99}}, 0),
        ({"body": "{{ v }}\n", "headers": {"Content-Type": "text/plain"}}, f"{SPECIAL_CHARACTERS}\n".encode()),
        ({"body": "a={{ pair }}&b={{ pair | urlencode }}&{{ pair }}", "headers": form_headers}, b"a=x%3D1&b=x%3D1&x=1"),
    ]
    steps = [make_http_step(f"s{n}", server.url, method="post", **params) for n, (params, _) in enumerate(cases)]
    cli.run_workflow(
        make_workflow_file(
            *steps, vars={"v": SPECIAL_CHARACTERS, "n": 5, "on": True, "things": [1, "a"], "pair": "x=1"}
        )
    )
    assert len(server.requests) == len(cases)
    for recorded, (_, expected) in zip(server.requests, cases):
        assert (recorded.body if isinstance(expected, bytes) else recorded.json) == expected
        assert (recorded.headers.get_all("Content-Type") == ["application/json"]) != isinstance(expected, bytes)


def test_interpolated_values_are_escaped_for_their_url_component(cli, start_server):
    server = start_server()
    encoded = "a%26b%3Dc%20%23d%2B%22%C3%A9%22%20100%25%5C"
    cases = [
        ({"url": "{{ base }}/x?q={{ v }}&on={{ on }}"}, f"/x?q={encoded}&on=true"),
        ({"url": "{{ base }}/x?q={{ v | urlencode }}"}, f"/x?q={encoded}"),
        ({"url": "{{ base }}/x?{{ 'a=1&b=2' | safe }}"}, "/x?a=1&b=2"),
        ({"url": "{{ base ~ '/x?a=1&b=2' }}"}, "/x?a=1&b=2"),
        ({"url": "{{ base ~ '/x?a=1' }}&q={{ v }}"}, f"/x?a=1&q={encoded}"),
        ({"url": "{{ base }}/é {{ 'C# 5%' }}/{{ 'a/b?c' }}/end\n"}, "/%C3%A9%20C%23%205%25/a/b%3Fc/end"),
        ({"url": "{{ base }}/{{ lines }}/%2F"}, "/a%0D%0Ab/%2F"),
        ({"base_url": "{{ base }}/api/", "path": "/x?q={{ v }}"}, f"/api/x?q={encoded}"),
        ({"base_url": "{{ base }}", "path": "{{ 'x?a=1' }}"}, "/x?a=1"),
        ({"base_url": "{{ base }}", "path": "{{ '@x' }}"}, "/@x"),
        ({"base_url": "{{ base }}/unused", "url": "{{ base }}"}, "/"),
        (
            {"url": "{{ base }}?k=0&z=1#top", "query": {"k": [1, 2], "no": None, "on": True, "q": "{{ v }}"}},
            f"/?z=1&k=1&k=2&on=true&q={encoded}",
        ),
    ]
    steps = [make_http_step(f"s{n}", **params) for n, (params, _) in enumerate(cases)]
    cli.run_workflow(
        make_workflow_file(*steps, vars={"base": server.url, "v": SPECIAL_CHARACTERS, "on": True, "lines": "a\r\nb"})
    )
    assert [recorded.target for recorded in server.requests] == [target for _, target in cases]


@given(st.text(), st.text(min_size=1))
def test_arbitrary_text_round_trips_through_url_and_json_body(value, password):
    url = Url(render_url(["http://me:", Interpolation(password), "@host/p?a=", Interpolation(value), "&b=1"]))
    assert (url.origin, url.credentials) == ("http://host", ("me", password))
    assert parse_qsl(url.target.partition("?")[2], keep_blank_values=True) == [("a", value), ("b", "1")]
    body = encode_body(RenderedTemplate.from_parts(['{"a\\"": "', Interpolation(value), '"}']), "application/json")
    assert json.loads(body) == {'a"': value}
    path_value = value.replace("%", "")
    assert unquote(Url(render_url(["http://host/", Interpolation(path_value), "/end"])).target) == f"/{path_value}/end"


def test_step_headers_merge_with_step_type_headers(cli, start_server):
    server = start_server()
    api = {"base_url": server.url, "headers": {"accept": "text/plain", "X-Gone": "1", "X-Team": "ops"}}
    headers = {"Accept": "application/json", "X-Gone": None, "X-N": 3, "X-On": True, "X-Line": "{{ line }}"}
    step = {"name": "get", "type": "api", "params": {"path": "/x", "headers": headers}}
    cli.run_workflow(
        make_workflow_file(step, step_types={"api": {"base": "http_request", "params": api}}, vars={"line": "one\n"})
    )
    sent = server.requests[0].headers
    assert sent.get_all("Accept") == ["application/json"]
    assert [sent[name] for name in ("X-Gone", "X-Team", "X-N", "X-On", "X-Line")] == [None, "ops", "3", "true", "one"]


def test_unquoted_scalars_in_query_and_headers_are_sent_verbatim(cli, start_server):
    server = start_server()
    params = f"url: '{server.url}', query: {{v: 1.10, id: [007, 1e3], where: {{a: 1}}}}, headers: {{X-Version: 2.10}}"
    step = f"{{name: get, type: http_request, params: {{{params}}}}}"
    cli.run_workflow(f"workflows: [{{name: main, steps: [{step}]}}]")
    (recorded,) = server.requests
    assert (recorded.target, recorded.headers["X-Version"]) == (
        "/?v=1.10&id=007&id=1e3&where=%7B%22a%22%3A1%7D",
        "2.10",
    )


def test_header_value_with_line_break_is_rejected(cli, start_server):
    server = start_server()
    workflow_file = make_workflow_file(
        make_http_step("get", server.url, headers={"X-Note": "{{ v }}"}), vars={"v": "a\r\n X-Extra: 1"}
    )
    assert 'the value of header "X-Note" holds a line break' in cli.run_workflow(workflow_file, code=1).err
    assert not server.connections


def test_credentials_are_sent_and_masked_in_output_and_events(cli, start_server):
    server = start_server(lambda request: request.send_reply({"echo": request.headers["Authorization"]}, 401))
    ignore_errors_keys = {"ignore_errors": True}
    credentials = {"username": "me", "password": "first-pässword"}
    steps = [
        make_http_step(
            "auth", server.url, ignore_errors_keys, basic_auth=credentials, headers={"authorization": "Bearer loses"}
        ),
        make_http_step("url", server.url.replace("//", "//me:second%40password@"), ignore_errors_keys),
        make_http_step("value", server.url.replace("//", "//me:{{ word }}@"), ignore_errors_keys),
        make_http_step("header", server.url, headers={"Authorization": "Bearer fourth-password"}),
    ]
    result = cli.run_workflow(
        make_workflow_file(*steps, vars={"word": "third/b@c#d"}), "--callback", "jsonl://events", code=1
    )
    credential_strings = ["me:first-pässword", "me:second@password", "me:third/b@c#d"]
    sent = [recorded.headers.get_all("Authorization") for recorded in server.requests]
    assert sent == [
        *([encode_basic_header(credentials)] for credentials in credential_strings),
        ["Bearer fourth-password"],
    ]
    for text in ("first-p", "second%40", "second@", "fourth-p", *map(encode_basic_header, credential_strings)):
        assert text not in result.out + result.err + cli.read_file("events")


def test_secret_variable_in_request_is_not_stored(cli, start_server):
    server = start_server(lambda request: request.send_reply([request.path, request.headers["Authorization"]]))
    step = make_http_step("get", server.url + "?t={{ api_token }}", headers={"Authorization": "Bearer {{ api_token }}"})
    cli.run_workflow(make_workflow_file(step), "--var", "api_token=very private")
    assert server.requests[0].query == {"t": "very private"}
    assert not any(b"private" in path.read_bytes() for path in cli.dir.glob("markov-state.db*"))


def test_lone_surrogate_is_escaped_in_json_body_and_rejected_in_url(cli, start_server):
    server = start_server(lambda request: request.send_reply(rb'{"id": "\ud800"}'))
    steps = [
        make_http_step("a", server.url),
        make_http_step("b", server.url, body="{{ a.body }}"),
        make_http_step("c", server.url + "/{{ a.body.id }}"),
    ]
    assert (
        "not valid Unicode" in cli.run_workflow(make_workflow_file(*steps), "--callback", "jsonl://events", code=1).err
    )
    assert server.requests[1].json == {"id": "\ud800"} and "\\ud800" in cli.read_file("events")


def test_secret_step_error_omits_reply_body(cli, start_server):
    server = start_server(lambda request: request.send_reply({"pin": 4711}, 403))
    result = cli.run_workflow(make_workflow_file(make_http_step("get", server.url, {"secret": True})), code=1)
    assert "status 403" in result.err and "pin" not in result.err


def test_error_status_retains_output_and_honors_ignore_status(cli, start_server):
    url = start_server(lambda request: request.send_reply({"why": "nope"}, int(request.path[1:4]))).url
    steps = [
        make_http_step("all", f"{url}/500", ignore_status=True),
        make_http_step("text", f"{url}/500", ignore_status="yes"),
        make_http_step("listed", f"{url}/404", ignore_status=[409, "404"]),
        make_http_step("one", f"{url}/409", ignore_status=409),
        make_http_step("judged", f"{url}/404", {"failed_when": "result.status_code != 404"}),
        make_http_step("head", f"{url}/200", method="HEAD"),
        make_http_step("other", f"{url}/403?q=1", ignore_status=[404]),
    ]
    result = cli.run_workflow(make_workflow_file(*steps), code=1)
    assert f'step "other": GET {url}/403: status 403: {{"why":"nope"}}' in result.err
    assert list(cli.get_statuses().values()).count("completed") == 6
    assert (cli.get_output("other")["body"], cli.get_output("head")["body"]) == ({"why": "nope"}, "")


def test_post_is_repeated_only_by_retry_policy(cli, start_server):
    server = start_server(make_handler_sequence(503, 503, 503, 200))
    no_retry_keys = {"ignore_errors": True}
    retry_keys = {"retry": {"attempts": 3, "delay": 0}}
    cli.run_workflow(
        make_workflow_file(
            make_http_step("once", server.url, no_retry_keys, method="POST"),
            make_http_step("again", server.url, retry_keys, method="POST"),
        )
    )
    assert (cli.get_output("once")["status_code"], cli.get_output("again")["status_code"]) == (503, 200)
    assert len(server.requests) == 4


@pytest.mark.parametrize("is_compressed", [False, True])
def test_reply_exceeding_max_output_fails_step(cli, start_server, is_compressed):
    chunk = b"x" * 999
    headers = {}
    if is_compressed:
        chunk = gzip.compress(b"x" * 9_000_000)
        headers = {"Content-Encoding": "gzip"}
    server = start_server(lambda request: request.send_chunked_reply(itertools.repeat(chunk), headers=headers))
    assert (
        "over max_output 64 KiB"
        in cli.run_workflow(make_workflow_file(make_http_step("get", server.url, {"max_output": "64KB"})), code=1).err
    )


def test_redirect_method_and_body_depend_on_status(cli, start_server):
    def handle_request(request):
        code = request.path[1:]
        if code.isdigit():
            request.send_reply("moved", int(code), {"Location": "é/../end é"})
        else:
            request.send_reply("end")

    server = start_server(handle_request)
    codes = (301, 302, 303, 307, 308)
    params = {"method": "POST", "body": [1], "headers": {"X-Mine": "1"}}
    cli.run_workflow(
        make_workflow_file(*(make_http_step(f"s{code}", f"{server.url}/{code}", **params) for code in codes))
    )
    final_requests = [
        (recorded.method, recorded.body) for recorded in server.requests if recorded.path == "/end%20%C3%A9"
    ]
    assert final_requests == [("GET", b"")] * 3 + [("POST", b"[1]")] * 2
    assert all(recorded.headers["X-Mine"] == "1" for recorded in server.requests)
    assert cli.get_output("s301")["body"] == "end" and len(server.connections) < len(server.requests)


def test_cross_origin_redirect_drops_credentials(cli, start_server):
    other_server = start_server(
        lambda request: request.send_reply(status=307, headers={"Location": f"{origin_server.url}/back"})
    )
    origin_server = start_server(
        make_handler_sequence(
            lambda request: request.send_reply(status=307, headers={"Location": other_server.url}), 200
        )
    )
    url = origin_server.url.replace("//", "//me:pw@")
    cli.run_workflow(
        make_workflow_file(make_http_step("post", url, method="POST", body={}, headers={"X-Key": "k", "Cookie": "c"}))
    )
    assert (origin_server.requests[0].headers["Authorization"], origin_server.requests[0].headers["X-Key"]) == (
        encode_basic_header("me:pw"),
        "k",
    )
    for recorded in (other_server.requests[0], origin_server.requests[1]):
        assert sorted(recorded.headers) == ["Accept-Encoding", "Content-Length", "Content-Type", "Host", "User-Agent"]


@pytest.mark.parametrize(
    ("location", "message", "count"),
    [("/again", "more than 10 redirects", 11), ("file:///nowhere", "must start with http:// or https://", 1)],
)
def test_redirect_loop_and_non_http_location_fail_step(cli, start_server, location, message, count):
    server = start_server(lambda request: request.send_reply(status=302, headers={"Location": location}))
    assert message in cli.run_workflow(make_workflow_file(make_http_step("get", server.url)), code=1).err
    assert len(server.requests) == count


def test_validate_reports_invalid_params(cli):
    url = "http://127.0.0.1"
    cases = [
        ({"path": "/x"}, 'needs "url" or "base_url"'),
        ({"url": url, "header": {}}, 'unknown param "header" (did you mean "headers"?)'),
        ({"url": url, "ignore_status": [4040]}, "must be true, or a list of status codes"),
        ({"url": url, "basic_auth": {"user": "me"}}, 'unknown key "user"'),
        ({"url": url, "stream": "ndjson"}, "must be one of sse"),
        ({"url": url, "stream": "sse", "paginate": True}, 'cannot have both "stream" and "paginate"'),
        ({"url": url, "paginate": {"cursor": "c"}}, "needs cursor and cursor_param together"),
        ({"url": url, "paginate": {"next": "n", "page_param": "p"}}, "only one of next, cursor and page_param"),
        ({"url": url, "paginate": {"max_pages": 0}}, "must be at least 1"),
    ]
    workflow_file = cli.write_source(
        make_workflow_file(*(make_http_step(f"s{n}", **params) for n, (params, _) in enumerate(cases)))
    )
    result = cli("validate", workflow_file, code=1)
    for n, (_, message) in enumerate(cases):
        assert any(f'step "s{n}"' in line and message in line for line in (result.out + result.err).splitlines())


def test_run_without_requests_imports_no_network_modules(cli):
    workflow_file = make_workflow_file({"name": "ok", "type": "assert", "that": "true"})
    imports = cli.run_workflow(workflow_file, "--callback", "jsonl://events", env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    assert "markov_ext.callbacks.factory" in imports
    assert not any(
        module in imports for module in ("markov_ext.http_client.client", "markov_ext.steps.jev", "http.client", " ssl")
    )


@pytest.mark.parametrize("secret", ["p@ss wörd!42", "first-half?second", "a#b?c 100% d@", "/hook/T0KEN-T0KEN?v=1"])
@pytest.mark.parametrize("path_suffix", ["", "/more"])
def test_error_masks_whole_secret_in_url_path(cli, start_server, secret, path_suffix):
    url = start_server(lambda request: request.send_reply(request.path, 404)).url
    result = cli.run_workflow(
        make_workflow_file(make_http_step("get", url + "/x/{{ token }}" + path_suffix)),
        "--var",
        f"token={secret}",
        code=1,
    )
    masked_path = f"/x/<secret:token>{path_suffix}"
    assert f'GET {url}{masked_path}: status 404: "{masked_path}"' in result.err


def test_credential_containing_template_syntax_is_masked(cli, start_server):
    url = start_server(lambda request: request.send_reply(request.headers["X-Api-Key"], 401)).url
    step = make_http_step("get", url, headers={"X-Api-Key": "{{ issued }}"})
    result = cli.run_workflow(make_workflow_file(step), "--var", "issued=s3cr{#et-value", code=1)
    assert "<secret:X-Api-Key>" in result.err and "s3cr" not in result.err


@pytest.mark.parametrize("name", ["ETag", "etag", "ETAG"])
def test_header_membership_ignores_case_before_and_after_resume(cli, start_server, name):
    server = start_server(lambda request: request.send_reply({}, 200, [("eTAG", "v1")]))
    conditions = [f"'{name}' in reply.headers", f"not ('{name}' not in reply.headers)", "'Link' not in reply.headers"]
    before, after = ({"name": step, "type": "assert", "that": conditions} for step in ("before", "after"))
    cli.run_workflow(
        make_workflow_file(
            make_http_step("reply", server.url), before, make_shell_step("stop", "test -e ready"), after
        ),
        code=1,
    )
    assert cli.get_statuses() == {"reply": "completed", "before": "completed", "stop": "failed"}
    cli.write_file("ready", "")
    cli.resume_run()
    assert (cli.get_statuses()["after"], len(server.requests)) == ("completed", 1)
