"""The sleep and wait_for step types, and their stored deadlines."""

import signal
import socket
import time
from datetime import UTC, datetime, timedelta, timezone

import pytest

from support.builders import make_logging_step, make_workflow_file
from support.harness import wait_until
from support.servers import make_handler_sequence, reserve_refusing_port
from support.stored_waits import set_remaining_seconds, start_run, stop_process, wait_for_stored_wait


def make_sleep_step(name="nap", keys=None, **params):
    return {"name": name, "type": "sleep", "params": params, **(keys or {})}


def make_wait_for_step(name="ready", timeout=None, **params):
    return {"name": name, "type": "wait_for", "params": {"interval": 0.02, **params}, "timeout": timeout}


def get_end_time(cli, step):
    return datetime.fromisoformat(str(cli.get_steps()[step]["completed_at"])).timestamp()


# ---- sleep ----


def test_sleep_keeps_its_deadline_across_kill_and_sigterm(cli_with_each_store):
    cli = cli_with_each_store
    process = start_run(cli, make_workflow_file(make_sleep_step(duration="1h"), make_logging_step("after")))
    wait = wait_for_stored_wait(cli, "nap")
    assert wait["deadline"] - wait["started_at"] == pytest.approx(3600)
    stop_process(cli, process)

    process = cli.start_command("resume", "r")
    assert wait_for_stored_wait(cli, "nap", attempt=2) == wait
    assert stop_process(cli, process, signal.SIGTERM).code == 143
    assert cli.read_lines("log") == []

    deadline = set_remaining_seconds(cli, "nap", 0.6)
    cli.resume_run()
    assert get_end_time(cli, "nap") >= deadline - 0.01
    assert cli.get_steps()["nap"]["wait_json"] is None
    assert cli.read_lines("log") == ["after"]


def test_sleep_until_applies_the_offset_and_returns_for_a_past_time(cli):
    deadline = datetime.now(UTC) + timedelta(seconds=0.6)
    text = deadline.astimezone(timezone(timedelta(hours=-7))).isoformat()
    steps = [make_sleep_step("past", until="2001-01-01T00:00:00Z"), make_sleep_step(until="{{ time }}")]
    cli.run_workflow(make_workflow_file(*steps, vars={"time": text}))
    assert get_end_time(cli, "nap") >= deadline.timestamp() - 0.01


def test_drain_ends_a_sleep_until_the_last_representable_time(cli):
    process = start_run(cli, make_workflow_file(make_sleep_step(until="9999-01-01T00:00:00Z")))
    wait = wait_for_stored_wait(cli, "nap")
    assert wait["deadline"] == pytest.approx(datetime(9999, 1, 1, tzinfo=UTC).timestamp(), abs=5)
    cli("status", "r")
    cli("cancel", "r", "--drain")
    assert "cancelled by" in cli.finish_command(process, code=1, seconds=60).err


def test_invalid_params_are_reported_with_file_and_line(cli):
    cases = [
        ("sleep", "until: 2030-01-31T09:00:00", "until must be an RFC 3339 time with an offset"),
        ("sleep", "until: 2030-02-31T09:00:00Z", "until must be an RFC 3339 time with an offset"),
        ("sleep", "until: 2030-01-31T09:00:00Z, duration: 1", 'exactly one of "duration" and "until"'),
        ("sleep", "", 'exactly one of "duration" and "until"'),
        ("wait_for", "file: a, tcp: 'localhost:1'", 'exactly one of "tcp", "http" and "file"'),
        ("wait_for", "tcp: localhost", "tcp must be host:port"),
        ("wait_for", "tcp: 'localhost:70000'", "tcp must be host:port"),
        ("wait_for", "http: localhost/health", "must start with http:// or https://"),
        ("wait_for", "file: a, interval: 0", "interval must be a duration greater than 0"),
        ("approval", "expires_after: soon", "expires_after must be seconds"),
    ]
    lines = [f"  - {{name: s{index}, type: {case[0]}, params: {{{case[1]}}}}}" for index, case in enumerate(cases)]
    source = cli.write_source("\n".join(["workflows:", "- name: main", "  steps:", *lines]))
    errors = cli("validate", source, code=1).err.splitlines()
    for line_number, (_, _, expected) in enumerate(cases, start=4):
        (error,) = [error for error in errors if f"flow.yaml:{line_number}:" in error]
        assert expected in error


# ---- wait_for ----


def test_wait_for_probes_until_port_url_and_file_are_ready(cli, start_server):
    def send_redirect(request):
        request.send_reply(status=302, headers={"Location": "/moved"})

    server = start_server(make_handler_sequence(503, lambda request: request.send_raw_and_close(), send_redirect, 204))
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        steps = [
            make_wait_for_step("port", tcp=f"127.0.0.1:{listener.getsockname()[1]}"),
            make_wait_for_step("url", http=f"{server.url}/health"),
            make_wait_for_step("path", file="ready"),
        ]
        process = start_run(cli, make_workflow_file(*steps))
        wait = wait_for_stored_wait(cli, "port")
        assert wait["deadline"] - wait["started_at"] == pytest.approx(300)
        listener.listen()
        assert wait_for_stored_wait(cli, "path")["description"] == "file ready"
    cli.write_file("ready", "")
    cli.finish_command(process)
    assert [request.path for request in server.requests] == ["/health", "/health", "/health", "/moved"]


def test_wait_for_timeout_reports_last_probe_error(cli, start_server):
    server = start_server(make_handler_sequence(500, 503))
    silent_server = start_server(lambda request: request.wait_for_disconnect())
    with reserve_refusing_port() as port:
        steps = [
            make_wait_for_step("port", 0.1, tcp=f"127.0.0.1:{port}"),
            make_wait_for_step("url", 0.1, http=server.url.replace("//", "//user:hunter2hunter2@")),
            make_wait_for_step("silent", 0.1, http=silent_server.url),
        ]
        result = cli.run_workflow(make_workflow_file(*({**step, "needs": [], "ignore_errors": True} for step in steps)))
    errors = {name: row["error"] for name, row in cli.get_steps().items()}
    status = 503 if len(server.requests) > 1 else 500
    assert errors == {
        "port": f"timed out after 0.1s waiting for tcp 127.0.0.1:{port}: cannot connect: connection refused",
        "url": f"timed out after 0.1s waiting for a 2xx reply to GET {server.url}/: status {status}",
        "silent": f"timed out after 0.1s waiting for a 2xx reply to GET {silent_server.url}/: no response within 1s",
    }
    assert server.requests[0].headers["Authorization"].startswith("Basic ")
    assert "hunter2" not in result.out + result.err


def test_wait_for_resumes_its_deadline_and_starts_over_after_a_timeout(cli_with_each_store):
    cli = cli_with_each_store
    process = start_run(cli, make_workflow_file(make_wait_for_step(timeout="1h", file="ready")))
    wait_for_stored_wait(cli, "ready")
    stop_process(cli, process)
    set_remaining_seconds(cli, "ready", 0.1)
    assert "after 3600s waiting for file ready: no such file or directory" in cli.resume_run(code=1).err

    resume_time = time.time()
    process = cli.start_command("resume", "r")
    assert wait_for_stored_wait(cli, "ready", attempt=3)["deadline"] >= resume_time + 3600
    stop_process(cli, process)

    set_remaining_seconds(cli, "ready", -60)
    cli.write_file("ready", "")
    cli.resume_run()  # it probes once, although the deadline has passed


def test_signal_interrupts_a_probe(cli, start_server):
    server = start_server(lambda request: request.wait_for_disconnect())
    process = start_run(cli, make_workflow_file(make_wait_for_step(http=server.url)))
    wait_until(lambda: server.requests)
    assert stop_process(cli, process, signal.SIGTERM).code == 143
    assert len(server.requests) == 1
    assert "SIGTERM" in cli.get_steps()["ready"]["error"]
