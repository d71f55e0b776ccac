"""The `rate` of a loop. Timing assertions are lower bounds; an hourly rate proves that an item is not rate-limited."""

import signal
import time
from datetime import datetime

import pytest

from support.builders import (
    make_call_step,
    make_child_workflow,
    make_logging_step,
    make_loop_keys,
    make_shell_step,
    make_workflow_file,
)
from support.harness import wait_until
from support.servers import make_http_step
from support.stored_waits import execute_statement, set_remaining_seconds, start_run, stop_process, wait_for_stored_wait


def make_rate_keys(rate, item_count=3, **keys):
    return {**make_loop_keys(list(range(item_count))), "rate": rate, **keys}


def get_start_time(row):
    return datetime.fromisoformat(str(row["started_at"])).timestamp()


def test_rate_limits_item_starts_and_retries(cli_with_each_store, start_server):
    cli = cli_with_each_store
    arrival_times = []

    def fail_first_try(request):
        arrival_times.append(time.time())
        is_first_try = [recorded.path for recorded in server.requests].count(request.path) == 1
        request.send_reply(status=500 if is_first_try else 200)

    server = start_server(fail_first_try)
    keys = make_rate_keys("10/s", 4, retry={"delay": 0})
    cli.run_workflow(make_workflow_file(make_http_step("fetch", server.url + "/{{ item }}", keys)))
    loop_start_time = get_start_time(cli.get_steps()["fetch"])
    assert len(arrival_times) == 8
    for index, arrival_time in enumerate(sorted(arrival_times)):
        assert arrival_time - loop_start_time >= index * 0.1 - 0.005


@pytest.mark.parametrize("is_call", [False, True])
def test_retry_after_delays_loop_across_crash(cli_with_each_store, start_server, is_call):
    cli = cli_with_each_store

    def throttle_first_request(request):
        if len(server.requests) == 1:
            return request.send_reply(status=429, headers={"Retry-After": "3600"})
        return request.send_reply()

    server = start_server(throttle_first_request)
    url = server.url + "/{{ item }}"
    keys = make_rate_keys("100/s", concurrency=1)
    if is_call:  # the status is ignored, so only the next item is held
        child = make_child_workflow(make_http_step("get", url, ignore_status=True))
        content = make_workflow_file(make_call_step("fetch", **keys), workflows=[child])
    else:
        content = make_workflow_file(make_http_step("fetch", url, {**keys, "retry": {"delay": 0, "max_delay": 0}}))
    process = start_run(cli, content)
    wait = wait_for_stored_wait(cli, "fetch")
    assert wait["deadline"] - wait["started_at"] == pytest.approx(3600)
    if is_call:
        wait_until(lambda: cli.get_run_statuses()["r-fetch-0"] == "completed")
    stop_process(cli, process)
    assert len(server.requests) == 1

    deadline = set_remaining_seconds(cli, "fetch", 0.7)
    cli.resume_run()
    assert [request.path for request in server.requests] == ["/0", *([] if is_call else ["/0"]), "/1", "/2"]
    row = cli.get_steps("r-fetch-1")["get"] if is_call else cli.get_steps()["fetch[0]"]
    assert get_start_time(row) >= deadline - 0.01


def test_skipped_items_take_no_slot(cli):
    steps = [
        make_logging_step("typed", **make_rate_keys("1/h", when="item == 1")),
        make_call_step("call", **make_rate_keys("1/h", when="item == 1")),
    ]
    cli.run_workflow(make_workflow_file(*steps, workflows=[make_child_workflow(make_logging_step("inner"))]))
    assert cli.read_lines("log") == ["typed", "inner"]


def test_replayed_items_take_no_slot(cli):
    def make_content(rate):
        step = make_shell_step("work", "test {{ item }} != 3 || test -e ok", **make_rate_keys(rate, 4, concurrency=1))
        return make_workflow_file(step)

    cli.run_workflow(make_content("1000/s"), code=1)
    cli.write_file("ok", "")
    cli.write_source(make_content("1/h"))
    execute_statement(cli, "UPDATE steps SET started_at = '2001-01-01 00:00:00+00:00', tries = 1")
    cli.resume_run()
    assert set(cli.get_statuses().values()) == {"completed"}


def test_failure_does_not_wait_for_queued_items(cli):
    result = cli.run_workflow(make_workflow_file(make_shell_step("work", "exit 1", **make_rate_keys("1/h"))), code=1)
    assert "1 of 3 items failed, 2 not started" in result.err
    assert list(cli.get_statuses().values()) == ["failed", "failed"]


def test_cancel_leaves_queued_items_unrecorded_and_resume_keeps_the_interval(cli):
    process = start_run(cli, make_workflow_file(make_logging_step("work", **make_rate_keys("1/h"))))
    wait_until(lambda: cli.read_lines("log") and "completed" in cli.get_statuses().values())
    assert stop_process(cli, process, signal.SIGTERM).code == 143
    assert sorted(cli.get_statuses().values()) == ["completed", "failed"]

    process = cli.start_command("resume", "r")
    wait_until(lambda: cli.get_statuses()["work"] == "running")
    cli("cancel", "r", "--drain")
    assert "cancelled by" in cli.finish_command(process, code=1, seconds=60).err
    assert cli.read_lines("log") == ["work"]


def test_malformed_rates_are_reported_with_file_and_line(cli):
    rates = ["fast", "100", "0/s", "5/d", "-1/s"]
    step = "  - {name: s%d, type: sleep, params: {duration: 0}, for_each: [1], as: item, rate: %s}"
    lines = [step % (index, rate) for index, rate in enumerate(rates)]
    source = cli.write_source("\n".join(["workflows:", "- name: main", "  steps:", *lines]))
    errors = cli("validate", source, code=1).err.splitlines()
    for line_number in range(4, 4 + len(rates)):
        (error,) = [error for error in errors if f"flow.yaml:{line_number}:" in error]
        assert "rate must be a positive count per second, minute or hour, such as 100/s, 30/m or 500/h" in error
