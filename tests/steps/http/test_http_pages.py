"""Pagination strategies and server-sent events."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from markov_ext.steps.http.pointers import find_next_link
from markov_ext.steps.http.sse import read_events
from support.builders import make_workflow_file
from support.harness import wait_until
from support.servers import make_handler_sequence, make_http_step

SSE_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8"}


def make_page_handler(count):
    """Return a handler for `count` pages of two items, each with a Link header, a next URL and a cursor."""

    def handle_request(request):
        page = int(request.recorded.query.get("page", "1").removeprefix("+&"))
        items = [page * 2 - 1, page * 2] if page <= count else []
        has_next_page = page < count
        link = f"list?page={page + 1}" if has_next_page else None
        body = {"data": {"rows": items}, "next": link, "cursor": f"+&{page + 1}" if has_next_page else ""}
        header = f'<list?page=1>; rel="first", <{link}>; rel="next"' if has_next_page else '<list?page=1>; rel="first"'
        request.send_reply(items if request.recorded.path == "/bare/list" else body, headers={"Link": header})

    return handle_request


def get_pagination_fields(output):
    return output["body"], output["pages"], output["truncated"]


@pytest.mark.parametrize(
    ("settings", "request_count"),
    [
        ({}, 12),
        ({"next": "next"}, 12),
        ({"next": "link"}, 12),
        ({"cursor": "cursor", "cursor_param": "page"}, 12),
        ({"page_param": "page"}, 13),
    ],
)
def test_each_strategy_fetches_all_pages_up_to_max_pages(cli, start_server, settings, request_count):
    server = start_server(make_page_handler(12))
    settings = {"items": "data.rows", **settings}
    limits = {"all": None, "two": 2, "exact": "{{ enough }}"}
    steps = [
        make_http_step(name, f"{server.url}/v1/list", headers={"X-Key": "k"}, paginate={**settings, "max_pages": limit})
        for name, limit in limits.items()
    ]
    cli.run_workflow(make_workflow_file(*steps, vars={"enough": request_count}))
    assert (
        get_pagination_fields(cli.get_output("all"))
        == get_pagination_fields(cli.get_output("exact"))
        == (list(range(1, 25)), request_count, False)
    )
    assert get_pagination_fields(cli.get_output("two")) == ([1, 2, 3, 4], 2, True)
    assert {(recorded.path, recorded.headers["X-Key"]) for recorded in server.requests} == {("/v1/list", "k")}


def test_paginate_true_follows_link_header_and_page_param_starts_at_query_value(cli, start_server):
    server = start_server(make_page_handler(3))
    url = f"{server.url}/bare/list"
    page_param_step = make_http_step("counted", url, query={"page": 2, "q": "a b"}, paginate={"page_param": "page"})
    cli.run_workflow(
        make_workflow_file(
            page_param_step, make_http_step("on", url, paginate=True), make_http_step("off", url, paginate=False)
        )
    )
    assert [recorded.query for recorded in server.requests[:3]] == [{"page": page, "q": "a b"} for page in "234"]
    assert get_pagination_fields(cli.get_output("on")) == ([1, 2, 3, 4, 5, 6], 3, False)
    assert cli.get_output("off")["body"] == [1, 2] and "pages" not in cli.get_output("off")


@pytest.mark.parametrize("settings", [{}, {"page_param": "page"}])
def test_more_than_1000_pages_fails_without_max_pages(cli, start_server, settings):
    steps = [
        make_http_step(f"s{count}", f"{start_server(make_page_handler(count)).url}/bare/list", paginate=settings)
        for count in (1000, 1001)
    ]
    assert "more than 1,000 pages; set max_pages" in cli.run_workflow(make_workflow_file(*steps), code=1).err
    assert len(cli.get_output("s1000")["body"]) == 2000


def test_max_output_counts_all_pages(cli, start_server):
    step = make_http_step(
        "get", f"{start_server(make_page_handler(100)).url}/bare/list", {"max_output": 200}, paginate=True
    )
    assert "over max_output 200 B" in cli.run_workflow(make_workflow_file(step), code=1).err


@pytest.mark.parametrize("settings", [{}, {"next": "next"}])
def test_cross_origin_next_page_receives_no_credentials(cli, start_server, settings):
    other_server = start_server(make_page_handler(2))
    link = f"{other_server.url}/list"
    origin_server = start_server(
        lambda request: request.send_reply(
            {"data": {"rows": [0]}, "next": link}, headers={"Link": f"<{link}>; rel=next"}
        )
    )
    credential_params = {
        "basic_auth": {"username": "me", "password": "pw"},
        "headers": {"X-Key": "k"},
        "query": {"key": "k"},
    }
    cli.run_workflow(
        make_workflow_file(
            make_http_step("get", origin_server.url, paginate={"items": "data.rows", **settings}, **credential_params)
        )
    )
    assert cli.get_output("get")["body"] == [0, 1, 2, 3, 4] and "Authorization" in origin_server.requests[0].headers
    for recorded in other_server.requests:
        assert sorted(recorded.headers) == ["Accept-Encoding", "Host", "User-Agent"] and "key" not in recorded.query


def test_ignored_error_status_on_later_page_fails_step(cli, start_server):
    def make_paginated_step(name, *handlers, paginate=True):
        url = f"{start_server(make_handler_sequence(*handlers)).url}/bare/list"
        return make_http_step(name, url, {"ignore_errors": True}, paginate=paginate, ignore_status=True)

    steps = [make_paginated_step("later", make_page_handler(5), 500), make_paginated_step("first", 404)]
    cli.run_workflow(
        make_workflow_file(
            *steps, make_paginated_step("counted", make_page_handler(5), 404, paginate={"page_param": "page"})
        )
    )
    assert "status 500" in cli.get_output("later")["error"]
    assert (cli.get_output("first")["status_code"], cli.get_output("first").get("failed")) == (404, None)
    assert get_pagination_fields(cli.get_output("counted")) == ([1, 2], 2, False)


def test_constant_cursor_ends_at_empty_page(cli, start_server):
    pages = iter([[1], [2], []])
    server = start_server(lambda request: request.send_reply({"hits": next(pages), "id": 0}))
    settings = {"items": "hits", "cursor": "id", "cursor_param": "id"}
    cli.run_workflow(
        make_workflow_file(make_http_step("get", server.url, method="POST", body={"q": 1}, paginate=settings))
    )
    assert cli.get_output("get")["body"] == [1, 2] and [recorded.json for recorded in server.requests] == [{"q": 1}] * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (True, 'is not a list; set paginate\'s items (it has the keys ["data","next","cursor"])'),
        ({"items": "rows"}, 'the page has no list at "rows"'),
        ({"items": "data.rows", "next": "data"}, '"data" must hold the next page\'s URL'),
    ],
)
def test_invalid_items_or_next_path_fails_step(cli, start_server, settings, message):
    assert (
        message
        in cli.run_workflow(
            make_workflow_file(make_http_step("get", start_server(make_page_handler(2)).url, paginate=settings)), code=1
        ).err
    )


@pytest.mark.parametrize(
    ("header", "target"),
    [
        ('</a?ids=1,2;3>; rel="next"', "/a?ids=1,2;3"),
        ("</a>; rel=prev, </b>;REL=Next", "/b"),
        ('</a>; title="x, <y>; rel=next"; rel="last", </b>; rel="last next"', "/b"),
        ('</a>; rel="next-archive"', None),
        ("", None),
        (r'</a>; title="5\" disk, \\"; rel="next"', "/a"),
        (r'</a>; title="\"; rel=next"; rel=prev, </b>; rel=next', "/b"),
        ('</a>; rel=next; anchor="#comments", </b>; rel=next; anchor=""', "/b"),
    ],
)
def test_link_header_parser_finds_next_relation(header, target):
    assert find_next_link(header) == target


def test_server_sent_events_are_emitted_before_stream_ends(cli, start_server):
    def generate_chunks():
        yield b'event: step\ndata: {"n": 1}\n\n'
        wait_until(lambda: '"sse"' in cli.read_file("events"), "the first event to be reported")
        yield b"data: [DONE]\n\n"

    server = start_server(lambda request: request.send_chunked_reply(generate_chunks(), headers=SSE_HEADERS))
    cli.run_workflow(
        make_workflow_file(make_http_step("listen", server.url, stream="sse")), "--callback", "jsonl://events"
    )
    expected = [{"event": "step", "data": {"n": 1}}, {"event": "message", "data": "[DONE]"}]
    assert cli.get_output("listen")["body"] == expected
    assert [
        event["data"] for event in map(json.loads, cli.read_lines("events")) if event.get("kind") == "sse"
    ] == expected
    assert server.requests[0].headers["Accept"] == "text/event-stream"


def test_truncated_stream_retains_events_and_error_reply_is_parsed(cli, start_server):
    def send_truncated_stream(request):
        request.send_raw_and_close(
            request.format_head(200, [*SSE_HEADERS.items(), ("Content-Length", 99)]) + b"data: a\n\n"
        )

    server = start_server(
        make_handler_sequence(send_truncated_stream, lambda request: request.send_reply({"why": "busy"}, 429))
    )
    cli.run_workflow(
        make_workflow_file(
            *(make_http_step(name, server.url, {"ignore_errors": True}, stream="sse") for name in ("cut", "busy"))
        )
    )
    assert cli.get_output("cut")["failed"] and cli.get_output("cut")["body"] == [{"event": "message", "data": "a"}]
    assert cli.get_output("busy")["body"] == {"why": "busy"}


def test_secret_stream_emits_no_event_data(cli, start_server):
    server = start_server(lambda request: request.send_chunked_reply([b"data: pin-code\n\n"], headers=SSE_HEADERS))
    result = cli.run_workflow(
        make_workflow_file(make_http_step("s", server.url, {"secret": True}, stream="sse")),
        "--callback",
        "jsonl://events",
    )
    assert "pin-code" not in result.err + cli.read_file("events")


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.lists(st.integers(0, 120)), st.sampled_from(["", "data: cut\n"]))
def test_sse_parsing_is_independent_of_chunk_boundaries(newline, split_offsets, unterminated_event):
    text = (
        "\ufeffdata:é\ndata:  b\u2028\nid: 1\n\n: comment\n\nevent: lost\n\ndata\n\nevent: x\ndata: a:b\n\n"
        + unterminated_event
    )
    data = text.replace("\n", newline).encode()
    split_offsets = sorted(split_offsets)
    events = list(read_events(data[start:end] for start, end in zip([0, *split_offsets], [*split_offsets, None])))
    assert [tuple(event.values()) for event in events] == [("message", "é\n b\u2028"), ("message", ""), ("x", "a:b")]
