"""Pagination errors: invalid `paginate` settings, failures on a later page, and retries."""

import signal
import time

import pytest

from markov_ext.steps.http.misspelling import find_similar_pointer_paths
from support.builders import make_workflow_file
from support.harness import wait_until
from support.servers import make_handler_sequence, make_http_step

CURSOR_SETTINGS = {"items": "data", "cursor": "meta.next", "cursor_param": "page"}
PAGE_PARAM_SETTINGS = {"items": "data", "page_param": "page"}
NEXT_URL_SETTINGS = {"items": "data", "next": "meta.url"}
RETRY_KEYS = {"retry": {"attempts": 3, "delay": 0}}


def send_numbered_page(request):
    """Serve four pages. The only item of each page is its page number."""
    page = int(request.recorded.query.get("page", 1))
    meta = {"next": page + 1, "url": f"?page={page + 1}&sig=s1gned&key=987654"} if page < 4 else {}
    request.send_reply({"data": [page] if page <= 4 else [], "meta": meta})


def make_reply_handler(body, status=200, **headers):
    reply_headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda request: request.send_reply(body, status, reply_headers)


def make_paginated_workflow(server, paginate, step=None, **params):
    return make_workflow_file(make_http_step("get", f"{server.url}/list", step, paginate=paginate, **params))


def get_requested_pages(server):
    return [int(recorded.query.get("page", 1)) for recorded in server.requests]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {**CURSOR_SETTINGS, "cursor": "meta.nxt"},
            'cursor "meta.nxt" is not in the reply (did you mean "meta.next"?)',
        ),
        ({**NEXT_URL_SETTINGS, "next": "meta.ulr"}, 'next "meta.ulr" is not in the reply (did you mean "meta.url"?)'),
    ],
)
def test_misspelled_pointer_path_fails_on_first_page(cli, start_server, settings, message):
    assert message in cli.run_workflow(make_paginated_workflow(start_server(send_numbered_page), settings), code=1).err


def test_single_page_without_pointer_succeeds(cli, start_server):
    cli.run_workflow(
        make_paginated_workflow(
            start_server(make_reply_handler({"data": [1], "meta": {"has_next": False, "prev": "a"}})), CURSOR_SETTINGS
        )
    )
    assert cli.get_output("get")["body"] == [1]


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("mta.next", {"meta": {"next": "a"}}, ["meta.next"]),
        ("next", {"meta": {"next": "a"}}, ["meta.next"]),
        ("after", {"data": {"after": "a"}}, ["data.after"]),
        ("cursor", {"next_cursor": "a", "prev_cursor": "b"}, ["next_cursor"]),
        ("page_info.end_cursor", {"pageInfo": {"endCursor": "a", "startCursor": "b"}}, ["pageInfo.endCursor"]),
        ("data.-1.idd", {"data": [{"id": 1}]}, ["data.-1.id"]),
        ("nxt", {"next": None}, []),
        ("next", {"has_next": "no", "next_page": False, "text": "a", "data": [{"next": "a"}]}, []),
        ("next_cursor", {"prev_cursor": "a", "previous_cursor": "a", "cursor": "a"}, []),
        ("next_page", {"page": 1, "per_page": 9, "last_page": 1}, []),
        ("nextPageToken", {"nextSyncToken": "a", "pageToken": "a", "prevPageToken": "a"}, []),
        ("@odata.nextLink", {"@odata.deltaLink": "/a"}, []),
        ("_links.next.href", {"_links": {"self": {"href": "/a"}, "last": {"href": "/a"}}}, []),
    ],
)
def test_similar_pointer_paths_include_only_typos_and_synonyms(path, body, expected):
    assert find_similar_pointer_paths(body, path) == expected


@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        (500, "status 500"),
        (
            make_reply_handler({"data": None, "error": "busy"}),
            'the page has no items at "data", and reports an error in "error": "busy"',
        ),
        (
            make_reply_handler({"data": [], "ok": False}),
            'the page has no items at "data", and reports an error in "ok": false',
        ),
        (
            make_reply_handler("<html>", Content_Type="text/html"),
            "the reply is text, not JSON (its content type is text/html)",
        ),
        (make_reply_handler(""), "the reply is empty, not JSON (its content type is missing)"),
        (lambda request: request.send_raw_and_close(b"nonsense\r\n"), ""),
    ],
)
def test_page_error_reports_page_number_and_cause(cli, start_server, handler, cause):
    server = start_server(make_handler_sequence(send_numbered_page, send_numbered_page, handler))
    assert (
        f"page 3, GET {server.url}/list?page=3: {cause}"
        in cli.run_workflow(make_paginated_workflow(server, CURSOR_SETTINGS), code=1).err
    )


@pytest.mark.parametrize("settings", [CURSOR_SETTINGS, PAGE_PARAM_SETTINGS])
def test_null_items_without_error_end_pagination(cli, start_server, settings):
    cli.run_workflow(
        make_paginated_workflow(
            start_server(
                make_handler_sequence(
                    send_numbered_page, make_reply_handler({"data": None, "error": "", "errors": [], "ok": True})
                )
            ),
            settings,
        )
    )
    assert (cli.get_output("get")["body"], cli.get_output("get")["truncated"]) == ([1], False)


@pytest.mark.parametrize(
    ("settings", "step", "query"),
    [(NEXT_URL_SETTINGS, {}, "?page=2"), (PAGE_PARAM_SETTINGS, {}, "?page=2"), (CURSOR_SETTINGS, {"secret": True}, "")],
)
def test_page_error_includes_only_position_query_parameter(cli, start_server, settings, step, query):
    server = start_server(make_handler_sequence(send_numbered_page, 500))
    result = cli.run_workflow(make_paginated_workflow(server, settings, step, query={"pin": 123456}), code=1)
    assert f"page 2, GET {server.url}/list{query}: status 500" in result.err


@pytest.mark.parametrize(("settings", "name"), [(CURSOR_SETTINGS, "cursor_param"), (PAGE_PARAM_SETTINGS, "page_param")])
def test_page_parameter_ignored_by_server_fails_on_second_page(cli, start_server, settings, name):
    server = start_server(send_numbered_page)
    result = cli.run_workflow(make_paginated_workflow(server, {**settings, name: "p", "max_pages": 5}), code=1)
    assert f'same items as page 1, so the pages do not advance; check paginate\'s {name} "p"' in result.err
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("settings", "meta", "symptom"),
    [
        (CURSOR_SETTINGS, {"next": 2}, "it points back to page 2"),
        (NEXT_URL_SETTINGS, {"url": "?page=3&sig=s1gned&key=987654"}, "it points to itself"),
    ],
)
def test_pointer_to_visited_page_fails_step(cli, start_server, settings, meta, symptom):
    server = start_server(
        make_handler_sequence(send_numbered_page, send_numbered_page, make_reply_handler({"data": [3], "meta": meta}))
    )
    assert symptom in cli.run_workflow(make_paginated_workflow(server, settings), code=1).err
    assert get_requested_pages(server) == [1, 2, 3]


@pytest.mark.parametrize(
    "failing_handler",
    [429, 503, make_reply_handler({"data": None, "error": "busy"}), lambda request: request.wait_for_disconnect()],
)
def test_retry_continues_from_failed_page(cli, start_server, failing_handler):
    server = start_server(
        make_handler_sequence(send_numbered_page, send_numbered_page, failing_handler, send_numbered_page)
    )
    cli.run_workflow(make_paginated_workflow(server, CURSOR_SETTINGS, {**RETRY_KEYS, "timeout": "5s"}))
    assert (cli.get_output("get")["body"], cli.get_output("get")["pages"]) == ([1, 2, 3, 4], 4)
    assert get_requested_pages(server) == [1, 2, 3, 3, 4]


def test_retry_after_failed_when_restarts_at_first_page(cli, start_server):
    server = start_server(
        make_handler_sequence(
            send_numbered_page, send_numbered_page, 500, make_reply_handler({"data": []}), send_numbered_page
        )
    )
    cli.run_workflow(
        make_paginated_workflow(server, CURSOR_SETTINGS, {**RETRY_KEYS, "failed_when": "result.body != [1, 2, 3, 4]"})
    )
    assert get_requested_pages(server) == [1, 2, 3, 3, 1, 2, 3, 4]


@pytest.mark.parametrize(("status", "expected_pages"), [(502, [1, 2, 1, 2, 3, 4]), (429, [1, 2, 2, 3, 4])])
def test_possible_scroll_cursor_is_resent_only_after_429(cli, start_server, status, expected_pages):
    server = start_server(make_handler_sequence(send_numbered_page, status, send_numbered_page))
    cli.run_workflow(make_paginated_workflow(server, CURSOR_SETTINGS, RETRY_KEYS))
    assert (cli.get_output("get")["body"], get_requested_pages(server)) == ([1, 2, 3, 4], expected_pages)


@pytest.mark.parametrize(("limit", "code"), [(202, 0), (201, 1)])
def test_max_output_counts_retained_pages_across_tries(cli, start_server, limit, code):
    server = start_server(
        make_handler_sequence(
            make_reply_handler(["a" * 96]),
            make_reply_handler("x" * 50, 500),
            make_reply_handler(["b" * 96]),
            make_reply_handler([]),
            make_reply_handler([]),
        )
    )
    cli.run_workflow(
        make_paginated_workflow(server, {"page_param": "page"}, {**RETRY_KEYS, "max_output": limit}), code=code
    )


def test_resume_restarts_at_first_page(cli, start_server):
    server = start_server(
        make_handler_sequence(send_numbered_page, send_numbered_page, 500, 500, 500, send_numbered_page)
    )
    cli.run_workflow(make_paginated_workflow(server, CURSOR_SETTINGS, RETRY_KEYS), code=1)
    cli.resume_run()
    assert (cli.get_output("get")["body"], get_requested_pages(server)) == ([1, 2, 3, 4], [1, 2, 3, 3, 3, 1, 2, 3, 4])


@pytest.mark.parametrize(("paginate", "retry_after", "max_delay"), [(PAGE_PARAM_SETTINGS, 1, 60), (False, 3600, 1)])
def test_retry_waits_for_retry_after_up_to_max_delay(cli, start_server, paginate, retry_after, max_delay):
    request_times = []
    handler = make_handler_sequence(make_reply_handler("", 429, Retry_After=retry_after), send_numbered_page)

    def record_time_and_reply(request):
        request_times.append(time.monotonic())
        handler(request)

    server = start_server(record_time_and_reply)
    cli.run_workflow(make_paginated_workflow(server, paginate, {"retry": {"delay": 0, "max_delay": max_delay}}))
    assert 1 <= request_times[1] - request_times[0] < 30


def test_retry_after_does_not_delay_last_try_or_sigint(cli, start_server):
    server = start_server(make_reply_handler("", 429, Retry_After=3600))
    steps = [
        make_http_step(
            f"s{tries}",
            server.url,
            {"retry": {"attempts": tries, "delay": 0, "max_delay": "1h"}, "ignore_errors": True},
        )
        for tries in (1, 2)
    ]
    cli.write_file("events", "")
    process = cli.start_command("run", cli.write_source(make_workflow_file(*steps)), "--callback", "jsonl://events")
    wait_until(lambda: '"retry"' in cli.read_file("events"), "the retry")
    process.send_signal(signal.SIGINT)
    cli.finish_command(process, code=130)
    assert len(server.requests) == 2


def test_retry_restarts_at_first_page_after_410(cli, start_server):
    server = start_server(make_handler_sequence(send_numbered_page, send_numbered_page, 410, send_numbered_page))
    cli.run_workflow(make_paginated_workflow(server, CURSOR_SETTINGS, RETRY_KEYS))
    assert (cli.get_output("get")["body"], get_requested_pages(server)) == ([1, 2, 3, 4], [1, 2, 3, 1, 2, 3, 4])


def test_identical_pages_are_accepted_if_pointer_changes(cli, start_server):
    pages = [make_reply_handler({"data": ["ok"], "meta": {"url": url}}) for url in ("?page=2", "?page=3", None)]
    cli.run_workflow(make_paginated_workflow(start_server(make_handler_sequence(*pages)), NEXT_URL_SETTINGS))
    assert cli.get_output("get")["body"] == ["ok"] * 3


def test_error_field_present_on_successful_pages_is_ignored(cli, start_server):
    cli.run_workflow(
        make_paginated_workflow(
            start_server(
                make_handler_sequence(*(make_reply_handler({"data": data, "error": "OK"}) for data in ([1], [])))
            ),
            PAGE_PARAM_SETTINGS,
        )
    )
    assert cli.get_output("get")["body"] == [1]


def test_pointer_beyond_max_pages_is_not_validated(cli, start_server):
    pages = [make_reply_handler({"data": [number], "meta": {"url": "?page=2"}}) for number in (1, 2)]
    cli.run_workflow(
        make_paginated_workflow(start_server(make_handler_sequence(*pages)), {**NEXT_URL_SETTINGS, "max_pages": 2})
    )
    assert cli.get_output("get")["body"] == [1, 2]
