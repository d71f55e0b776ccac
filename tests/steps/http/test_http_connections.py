"""The HTTP client: TLS, proxies, connection pooling, network errors and cancellation."""

import shutil
import signal
import socket
import ssl
import threading
import time
from email.utils import formatdate

import pytest

from markov import CancellationToken
from markov_ext.http_client.client import Client, NetworkError, ResponseTooLargeError
from markov_ext.http_client.proxy import matches_no_proxy_entry
from support.builders import make_shell_step, make_workflow_file
from support.harness import wait_until
from support.servers import (
    PROXIED_HOST,
    make_handler_sequence,
    make_http_step,
    make_proxy_handler,
    reserve_refusing_port,
)

IGNORE_ERRORS = {"ignore_errors": True}


def send_bytes_slowly(request):
    while True:
        request.wfile.write(b"x")
        time.sleep(0.02)


def send_unterminated_body(request):
    request.wfile.write(request.format_head(200, []))
    send_bytes_slowly(request)


def send_unterminated_header(request):
    request.wfile.write(b"HTTP/1.1 200 OK\r\nX-Long: ")
    send_bytes_slowly(request)


def test_https_requires_trusted_certificate_or_tls_insecure(cli, start_server, certificates):
    server = start_server(certificates=certificates)
    shutil.copy(certificates.ca, cli.dir / "ca.pem")
    steps = [
        make_http_step("trusted", server.url, tls_ca_cert="ca.pem"),
        make_http_step("again", server.url, tls_ca_cert="ca.pem"),
        make_http_step("insecure", server.url, tls_insecure=True),
        make_http_step("unknown", server.url, IGNORE_ERRORS),
        make_http_step("name", server.url.replace("127.0.0.1", "localhost"), IGNORE_ERRORS, tls_ca_cert="ca.pem"),
        make_http_step("missing", server.url, IGNORE_ERRORS, tls_ca_cert="none.pem"),
        make_http_step("not_pem", server.url, IGNORE_ERRORS, tls_ca_cert="src/flow.yaml"),
    ]
    cli.run_workflow(make_workflow_file(*steps))
    assert (len(server.requests), len(server.connections)) == (3, 2)
    assert "the certificate is not trusted: unable to get local issuer" in cli.get_output("unknown")["error"]
    assert "not valid for 'localhost'" in cli.get_output("name")["error"]
    assert "none.pem: No such file" in cli.get_output("missing")["error"]
    assert "holds no PEM certificate" in cli.get_output("not_pem")["error"]


def test_network_errors_report_their_cause(cli, start_server):
    status_line = b"HTTP/1.1 200 OK\r\n"
    replies = {
        b"": "closed the connection without a reply",
        b"SSH-2.0-server\r\n": "the reply is not HTTP",
        status_line + b"Content-Length: 10\r\n\r\nshort": "closed before the end of the reply",
        status_line + b"Transfer-Encoding: chunked\r\n\r\n2\r\n[]\r\n": "closed before the end of the reply",
        status_line + b"Content-Encoding: gzip\r\n\r\nplain": "the compressed reply is damaged",
        status_line + b"Content-Encoding: gzip\r\n\r\n\x1f\x8b\x08": "the compressed reply is cut short",
    }
    url = start_server(lambda request: request.send_raw_and_close(list(replies)[int(request.path[1:])])).url
    with reserve_refusing_port() as port:
        cases = {
            **{f"{url}/{n}": message for n, message in enumerate(replies.values())},
            f"http://127.0.0.1:{port}": f"cannot connect to http://127.0.0.1:{port}: connection refused",
            f"127.0.0.1:{port}/x": "must start with http:// or https://",
            "file:///nowhere": "must start with http:// or https://",
            "http:///x": "no valid host",
            "http://127.0.0.1:port/": "invalid host or port",
        }
        cli.run_workflow(
            make_workflow_file(*(make_http_step(f"s{n}", url, IGNORE_ERRORS) for n, url in enumerate(cases)))
        )
    for n, message in enumerate(cases.values()):
        assert message in cli.get_output(f"s{n}")["error"]


def test_early_hints_http_1_0_and_204_replies_are_accepted(cli, start_server):
    hints = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK\r\nConnection: close\r\n\r\nhinted"
    server = start_server(
        make_handler_sequence(
            lambda request: request.send_raw_and_close(hints),
            lambda request: request.send_raw_and_close(b"HTTP/1.0 200 OK\r\n\r\nold"),
            204,
        )
    )
    cli.run_workflow(make_workflow_file(*(make_http_step(name, server.url) for name in "abc")))
    assert [cli.get_output(name)["body"] for name in "abc"] == ["hinted", "old", ""]


def test_timeout_interrupts_idle_and_unterminated_replies(cli, start_server):
    with socket.create_server(("127.0.0.1", 0)) as listening_socket:
        urls = [
            start_server(handler).url
            for handler in (
                lambda request: request.wait_for_disconnect(),
                send_unterminated_body,
                send_unterminated_header,
            )
        ]
        urls.append(f"https://127.0.0.1:{listening_socket.getsockname()[1]}")
        loop = {"for_each": urls, "as": "url", "timeout": 0.5, **IGNORE_ERRORS}
        cli.run_workflow(make_workflow_file(make_http_step("get", "{{ url }}", loop, tls_insecure=True)))
    assert [cli.get_output(f"get[{n}]")["error"] for n in range(4)] == ["timed out after 0.5s"] * 4


@pytest.mark.parametrize("use_tls", [False, True])
def test_sigint_interrupts_request(cli, start_server, certificates, use_tls):
    server = start_server(
        make_handler_sequence(lambda request: request.wait_for_disconnect(), 200), certificates if use_tls else None
    )
    workflow_file = cli.write_source(
        make_workflow_file(make_http_step("get", server.url, IGNORE_ERRORS, tls_insecure=True))
    )
    process = cli.start_command("run", workflow_file, "--run-id", "r")
    wait_until(lambda: server.requests)
    process.send_signal(signal.SIGINT)
    assert "stopped by SIGINT" in cli.finish_command(process, 130).err
    cli.resume_run()
    assert cli.get_output("get")["status_code"] == 200


def test_sigint_interrupts_tls_handshake(cli):
    with socket.create_server(("127.0.0.1", 0)) as listening_socket:
        process = cli.start_command(
            "run",
            cli.write_source(
                make_workflow_file(make_http_step("get", f"https://127.0.0.1:{listening_socket.getsockname()[1]}"))
            ),
        )
        with listening_socket.accept()[0]:
            process.send_signal(signal.SIGINT)
            cli.finish_command(process, 130)


def test_requests_reuse_pooled_connections(cli, start_server):
    server = start_server(lambda request: request.send_reply(request.path))
    loop = {"for_each": "1000 | seq", "as": "n", "concurrency": 4, "register": "got"}
    order_condition = "got | pluck:'got.body' | join('') == '/' ~ (1000 | seq | join('/'))"
    check = {"name": "check", "type": "assert", "that": order_condition}
    cli.run_workflow(make_workflow_file(make_http_step("get", server.url + "/{{ n }}", loop), check), "--quiet")
    assert len(server.requests) == 1000 and len(server.connections) <= 4


def test_connection_closed_by_server_is_not_reused(cli, start_server):
    def reply_and_close(request):
        request.send_reply()
        request.connection.shutdown(socket.SHUT_RDWR)
        cli.write_file("closed", "")

    server = start_server(reply_and_close)
    wait_step = make_shell_step("wait", "until [ -e closed ]; do sleep 0.01; done")
    cli.run_workflow(
        make_workflow_file(
            make_http_step("first", server.url), wait_step, make_http_step("second", server.url, method="POST")
        )
    )
    assert [recorded.method for recorded in server.requests] == ["GET", "POST"]


@pytest.mark.parametrize(("method", "count", "code"), [("GET", 3, 0), ("POST", 2, 1), ("DELETE", 2, 1)])
def test_only_safe_method_is_resent_when_pooled_connection_closes(cli, start_server, method, count, code):
    server = start_server(make_handler_sequence(200, lambda request: request.send_raw_and_close(), 200))
    cli.run_workflow(
        make_workflow_file(make_http_step("first", server.url), make_http_step("second", server.url, method=method)),
        code=code,
    )
    assert len(server.requests) == count


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_request_is_routed_through_proxy(cli, start_server, certificates, scheme):
    server = start_server(certificates=certificates if scheme == "https" else None)
    proxy = start_server(make_proxy_handler(server))
    url = f"{scheme}://{PROXIED_HOST}/x?a=1"
    env = {f"{scheme.upper()}_PROXY": proxy.url.replace("//", "//me:p%40ss@")}
    cli.run_workflow(
        make_workflow_file(*(make_http_step(name, url, tls_ca_cert=certificates.ca) for name in "ab")), env=env
    )
    (proxy_request,) = proxy.requests
    assert (proxy_request.method, proxy_request.target) == (
        ("GET", url) if scheme == "http" else ("CONNECT", f"{PROXIED_HOST}:443")
    )
    assert proxy_request.headers["Proxy-Authorization"] == "Basic bWU6cEBzcw=="
    assert [recorded.headers["Host"] for recorded in server.requests] == [PROXIED_HOST] * 2
    assert "Proxy-Authorization" not in server.requests[0].headers


def test_no_proxy_bypasses_proxy_and_407_error_omits_password(cli, start_server):
    server = start_server()
    proxy = start_server(make_handler_sequence(407))
    address = proxy.url.replace("http://", "me:proxy-password@")
    env = {"http_proxy": address, "https_proxy": address, "no_proxy": "example.test, 127.0.0.0/8"}
    result = cli.run_workflow(
        make_workflow_file(make_http_step("direct", server.url), make_http_step("get", f"https://{PROXIED_HOST}")),
        env=env,
        code=1,
    )
    assert (len(server.requests), len(proxy.requests)) == (1, 1)
    assert f"through the proxy {proxy.url}" in result.err and "407" in result.err
    assert "proxy-password" not in result.err


@pytest.mark.parametrize(
    ("entry", "host", "expected"),
    [
        ("*", "a.test", True),
        ("A.test", "a.test", True),
        (".a.test", "b.a.test", True),
        ("*.a.test", "b.a.test", True),
        ("a.test", "ba.test", False),
        ("a.test:80", "a.test", True),
        ("a.test:81", "a.test", False),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.1", "10.0.0.11", False),
        ("10.0.0.1:80", "10.0.0.1", True),
        ("[::1]", "::1", True),
    ],
)
def test_no_proxy_entry_matches_domains_ports_and_networks(entry, host, expected):
    assert matches_no_proxy_entry(entry, host, 80) is expected


def test_client_uses_given_tls_context_and_server_name(start_server, certificates):
    server = start_server(certificates=certificates)
    context = ssl.create_default_context(cafile=certificates.ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with Client(context, PROXIED_HOST).request("GET", server.url, cancellation=CancellationToken()) as reply:
        assert reply.status == 200
    mismatched_request = Client(context, "other.test").request("GET", server.url, cancellation=CancellationToken())
    with pytest.raises(NetworkError, match="not valid for 'other"), mismatched_request:
        pass


def test_client_enforces_idle_timeout_and_line_limit(start_server):
    idle_request = Client().request(
        "GET",
        start_server(lambda request: request.wait_for_disconnect()).url,
        cancellation=CancellationToken(),
        timeout=0.05,
    )
    with pytest.raises(NetworkError, match=r"timed out after 0\.05s of silence"), idle_request:
        pass
    server = start_server(lambda request: request.send_chunked_reply([b"on", b"e\ntwo\n", b"x" * 20]))
    lines = []
    with (
        pytest.raises(ResponseTooLargeError),
        Client().request("GET", server.url, cancellation=CancellationToken()) as reply,
    ):
        lines += reply.iter_lines(10)
    assert lines == [b"one", b"two"]


def test_upgrade_returns_socket_and_buffered_bytes(start_server):
    received_event = threading.Event()

    def handle_request(request):
        request.send_raw_and_close(request.format_head(101, []) + b"hello")
        assert request.rfile.read(2) == b"hi"
        received_event.set()

    with Client().request("GET", start_server(handle_request).url, cancellation=CancellationToken()) as reply:
        sock, reader = reply.get_upgraded_socket()
        assert (reply.status, reader.read(5)) == (101, b"hello")
        sock.sendall(b"hi")
        assert received_event.wait(60)


def test_retry_after_parses_seconds_milliseconds_and_dates(start_server):
    def fetch_retry_delay(headers):
        server = start_server(lambda request: request.send_reply(status=429, headers=headers))
        with Client().request("GET", server.url, cancellation=CancellationToken()) as reply:
            return reply.get_retry_after()

    assert fetch_retry_delay({"Retry-After": "2"}) == 2
    assert fetch_retry_delay({"Retry-After": "2", "retry-after-ms": "250"}) == 0.25
    assert 3000 < fetch_retry_delay({"Retry-After": formatdate(time.time() + 3600, usegmt=True)}) <= 3600
    assert fetch_retry_delay({"Retry-After": formatdate(0, usegmt=True)}) == 0
    assert [fetch_retry_delay({"Retry-After": text}) for text in ("soon", "-1", "nan", "inf")] == [None] * 4
