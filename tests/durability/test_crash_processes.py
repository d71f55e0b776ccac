"""Real processes that are killed, or that share a store. MARKOV_TEST_KILLS sets the kill count."""

import os
import random
import signal
import time

import pytest

from support.builders import make_fact_step, make_shell_step, make_workflow_file
from support.harness import wait_until

KILL_COUNT = int(os.environ.get("MARKOV_TEST_KILLS", "8"))
LOG_EFFECT_COMMAND = 'echo "{{ markov_current_run_id }} $MARKOV_STEP" >> "effects-$MARKOV_RUN_ID"; '


def make_fan_out_file(item_count):
    """Return a workflow file with a loop of commands, a loop of calls, and a step that totals all their results."""
    loop = {"for_each": f"{item_count} | seq", "as": "n", "concurrency": 4}
    item = [
        make_shell_step("double", LOG_EFFECT_COMMAND + "echo $(( {{ n }} * 2 ))"),
        make_fact_step("keep", twice="{{ double.stdout }}"),
        make_shell_step("end", LOG_EFFECT_COMMAND),
    ]
    return make_workflow_file(
        make_shell_step("commands", LOG_EFFECT_COMMAND + "echo {{ n }}", register="typed", **loop),
        {"name": "calls", "workflow": "item", "register": "called", **loop},
        make_shell_step(
            "total", LOG_EFFECT_COMMAND + "echo {{ typed | pluck:'typed.stdout' | sum + called | pluck:'twice' | sum }}"
        ),
        workflows=[{"name": "item", "steps": item}],
    )


def check_results(cli, run_id, item_count):
    items = range(1, item_count + 1)
    call_effects = {f"{run_id}-calls-{n - 1} {step}" for n in items for step in ("double", "end")}
    assert set(cli.read_lines(f"effects-{run_id}")) == {
        *(f"{run_id} commands[{n - 1}]" for n in items),
        *call_effects,
        f"{run_id} total",
    }
    assert cli.get_output("total", run_id)["stdout"] == f"{3 * sum(items)}\n"


def check_integrity(cli):
    assert cli.dsn or cli.query_store("PRAGMA integrity_check") == [{"integrity_check": "ok"}]


def get_completed_steps(cli, run_id):
    sql = "SELECT run_id, step_name FROM steps WHERE status = 'completed' AND (run_id = ? OR run_id LIKE ?)"
    return {f"{row['run_id']} {row['step_name']}" for row in cli.query_store(sql, run_id, f"{run_id}-%")}


def start_and_kill_attempt(cli, run_id, rng):
    """Kill an attempt during start-up or after a random number of effects. Returns False if it completed first."""
    target_effect_count = len(cli.read_lines(f"effects-{run_id}")) + rng.choice([0, 1, 1, 2, 5, 15])
    process = cli.start_command("run", "src/flow.yaml", "--run-id", run_id, "--resume", "--quiet")
    wait_until(
        lambda: len(cli.read_lines(f"effects-{run_id}")) >= target_effect_count or process.poll() is not None, "effects"
    )
    time.sleep(rng.random() ** 4 * 0.2)  # randomizes the kill point
    process.kill()
    result = cli.finish_command(process, code=None)
    assert result.code in (0, -signal.SIGKILL), result
    return result.code != 0


def test_random_kills_neither_repeat_nor_lose_completed_steps(cli_with_each_store):
    rng = random.Random(1)
    kill_count = 0
    item_count = 60
    cli_with_each_store.run_workflow(make_workflow_file(make_shell_step("create-the-store", "true")))
    cli_with_each_store.write_source(make_fan_out_file(item_count))
    while kill_count < KILL_COUNT:
        run_id = f"k{kill_count}"
        snapshots = [(0, set())]
        while kill_count < KILL_COUNT and start_and_kill_attempt(cli_with_each_store, run_id, rng):
            kill_count += 1
            check_integrity(cli_with_each_store)
            snapshots.append(
                (
                    len(cli_with_each_store.read_lines(f"effects-{run_id}")),
                    get_completed_steps(cli_with_each_store, run_id),
                )
            )
            assert snapshots[-2][1] <= snapshots[-1][1]
        cli_with_each_store("run", "src/flow.yaml", "--run-id", run_id, "--resume", "--quiet")
        check_results(cli_with_each_store, run_id, item_count)
        effects = cli_with_each_store.read_lines(f"effects-{run_id}")
        assert [
            line
            for effect_count, completed_steps in snapshots
            for line in effects[effect_count:]
            if line in completed_steps
        ] == []
        assert len(effects) - len(set(effects)) <= 4 * (len(snapshots) - 1), (
            "more steps were repeated than the concurrency limit allows"
        )


def test_twenty_runs_share_new_store_while_status_polls(cli_with_each_store):
    run_ids = [f"p{index}" for index in range(20)]
    item_count = 6
    path = cli_with_each_store.write_source(make_fan_out_file(item_count))
    processes = [cli_with_each_store.start_command("run", path, "--run-id", run_id, "--quiet") for run_id in run_ids]
    wait_until(lambda: cli_with_each_store.read_lines("effects-p0") or processes[0].poll() is not None, "the first run")
    observed_statuses = set()
    while True:
        observed_statuses.add(cli_with_each_store("status", "p0", "--steps", "--json").json["status"])
        if all(process.poll() is not None for process in processes):
            break
    for process in processes:
        cli_with_each_store.finish_command(process)
    assert observed_statuses <= {"running", "completed"}
    for run_id in run_ids:
        check_results(cli_with_each_store, run_id, item_count)
        assert len(cli_with_each_store.read_lines(f"effects-{run_id}")) == 3 * item_count + 1
        assert len(get_completed_steps(cli_with_each_store, run_id)) == 4 * item_count + 3
    check_integrity(cli_with_each_store)


@pytest.mark.parametrize(
    "policy",
    [
        {"failed_when": "n == 1", "retry": {"attempts": 2, "delay": 0}},
        {"artifacts": {"a": {"path": "made-by-{{ n }}"}}},
    ],
    ids=["failed_when", "missing artifact"],
)
def test_ignored_item_failure_is_not_retried_after_kill(cli_with_each_store, policy):
    """The first item's sub-run completes, but the item fails. The second item kills Markov once."""
    kill_command = "if [ {{ n }} = 2 ] && [ ! -e made-by-2 ]; then touch made-by-1 made-by-2; kill -9 $PPID; fi"
    loop = {"for_each": [1, 2], "as": "n", "concurrency": 1, "ignore_errors": True, "register": "all", **policy}
    workflow_file = make_workflow_file(
        {"name": "calls", "workflow": "item", **loop},
        make_fact_step("keep", failures="{{ all | pluck:'failed' }}"),
        workflows=[{"name": "item", "steps": [make_shell_step("work", "echo {{ n }} >> effects; " + kill_command)]}],
    )
    cli_with_each_store.run_workflow(workflow_file, code=-signal.SIGKILL)
    before = cli_with_each_store.read_lines("effects")
    cli_with_each_store.resume_run()
    assert cli_with_each_store.read_lines("effects") == [*before, "2"]
    assert cli_with_each_store.get_output("keep") == {"failures": [True, None]}
