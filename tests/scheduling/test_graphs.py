"""Step graphs: ordering, concurrency, scopes, failures, pauses, cancellation and rewinds under `needs`."""

import json
import resource
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from support import harness
from support.builders import (
    get_captured_value,
    make_blocking_step,
    make_call_step,
    make_capture_step,
    make_fact_step,
    make_failing_step,
    make_gate_step,
    make_gated_workflow_file,
    make_logging_step,
    make_loop_keys,
    make_shell_step,
    make_wait_script,
    make_workflow,
    make_workflow_file,
)
from support.harness import wait_until
from support.interruption import kill_run, read_log, start_run_until_logged


def make_rendezvous_step(name, other, **keys):
    """A step that ends only if the step `other` runs at the same time."""
    return make_shell_step(name, f"touch {name}; {make_wait_script(f'test -e {other}')}; echo {name} >> log", **keys)


def make_key_step(name, **keys):
    """A step that appends its idempotency key to the file `NAME.keys`."""
    return make_shell_step(name, f"echo $MARKOV_IDEMPOTENCY_KEY >> {name}.keys", **keys)


def wait_for_status(cli, name, status):
    wait_until(lambda: cli.get_statuses().get(name) == status, f"{name} to be {status}")


def test_unordered_steps_overlap_and_a_step_without_needs_waits_for_all(cli_with_each_store):
    cli = cli_with_each_store
    cli.run_workflow(
        make_workflow_file(
            make_logging_step("checkout"),
            make_rendezvous_step("lint", "unit", needs=["checkout"]),
            make_rendezvous_step("unit", "docs", needs=["checkout"]),
            make_rendezvous_step("docs", "lint", needs=[]),
            make_logging_step("publish"),
        )
    )
    log = read_log(cli)
    assert (log[0], sorted(log[1:4]), log[4:]) == ("checkout", ["docs", "lint", "unit"], ["publish"])


def test_forks_limits_concurrent_steps(cli):
    script = make_wait_script("[ $(grep -c start log) -ge 2 ]")
    steps = [make_shell_step(f"s{n}", f"echo start >> log; {script}; echo end >> log", needs=[]) for n in range(8)]
    cli.run_workflow(make_workflow_file(*steps), "--forks", 2)
    log = read_log(cli)
    assert max(log[:end].count("start") - log[:end].count("end") for end in range(len(log))) == 2


@pytest.mark.parametrize("order", [("left", "right"), ("right", "left")])
def test_names_are_applied_in_list_order_whichever_step_ends_first(cli, order):
    def make_branch(name):
        wait = make_wait_script(f"test -e {order[0]}-done") if name == order[1] else "true"
        return [
            make_shell_step(name, f"{wait}; printf {name}", needs=[], register="side"),
            make_shell_step(f"after_{name}", f"touch {name}-done; printf {{{{ side.stdout }}}}", needs=[name]),
        ]

    source = make_workflow_file(
        *make_branch("left"),
        *make_branch("right"),
        make_capture_step("side.stdout, after_left.stdout, after_right.stdout"),
        always=[make_logging_step("report", "{{ side.stdout }}")],
    )
    cli.run_workflow(source)
    assert get_captured_value(cli) == ["right", "left", "right"]
    assert read_log(cli) == ["right"]


def test_step_and_its_callee_do_not_see_a_fact_of_a_finished_non_ancestor(cli):
    source = make_workflow_file(
        make_fact_step("pick", region="eu"),
        make_logging_step("direct", "direct {{ region }}", needs=[]),
        make_call_step("call", needs=[]),
        make_logging_step("last", "last {{ region }}"),
        workflows=[make_workflow("child", make_failing_step("inner", "inner {{ region }}"))],
        vars={"region": "us"},
    )
    cli.run_workflow(source, "--forks", 1, code=1)
    cli.write_file("ok", "")
    cli.resume_run()
    assert read_log(cli) == ["direct us", "inner us", "last eu"]


def test_override_reaches_every_branch(cli):
    source = make_workflow_file(
        make_fact_step("pick", region="eu"),
        make_failing_step("left", "left {{ region }}", needs="ok"),
        make_logging_step("right", "right {{ region }}", needs=[]),
        vars={"region": "us"},
    )
    cli.run_workflow(source, "--forks", 1, code=1)
    cli.write_file("ok", "")
    cli.resume_run("--var", "region=asia")
    assert sorted(read_log(cli)) == ["left asia", "right asia"]


def test_skipped_step_and_ignored_failure_satisfy_their_dependents(cli):
    source = make_workflow_file(
        make_logging_step("optional", when="false"),
        make_shell_step("flaky", "exit 1", needs=[], ignore_errors=True),
        make_logging_step("last", needs=["optional", "flaky"]),
    )
    cli.run_workflow(source)
    assert cli.get_statuses() == {"optional": "skipped", "flaky": "completed", "last": "completed"}


def test_failure_starts_no_new_step_and_handlers_wait_for_steps_in_flight(cli):
    source = make_workflow_file(
        make_blocking_step(),
        make_shell_step("fragile", f"{make_wait_script('grep -qs held log')}; test -e ok", needs=[]),
        make_logging_step("next", needs=["held"]),
        rescue=[make_logging_step("report", "rescue {{ markov_error.step }} {{ held.exit_code }}")],
    )
    process = start_run_until_logged(cli, source)
    wait_for_status(cli, "fragile", "failed")
    cli.write_file("go", "")
    cli.finish_command(process, 1)
    assert read_log(cli) == ["held", "held-end", "rescue fragile 0"]
    cli.write_file("ok", "")
    cli.resume_run()
    assert read_log(cli)[3:] == ["next"]


def test_first_failure_in_list_order_is_reported(cli):
    source = make_workflow_file(
        make_shell_step("slow", f"echo held >> log; {make_wait_script('test -e go')}; exit 3"),
        make_shell_step("quick", f"{make_wait_script('test -e log')}; exit 4", needs=[]),
    )
    process = start_run_until_logged(cli, source)
    wait_for_status(cli, "quick", "failed")
    cli.write_file("go", "")
    cli.finish_command(process, 1)
    assert 'step "slow"' in cli.query_store("SELECT error FROM runs")[0]["error"]


def make_two_gate_source():
    return make_gated_workflow_file(
        make_gate_step("left"),
        make_logging_step("after_left"),
        make_gate_step("right", needs=[]),
        make_logging_step("after_right", needs=["right"]),
        make_logging_step("free", needs=[]),
        make_failing_step("last"),
    )


def test_pauses_block_only_their_descendants(cli_with_each_store):
    cli = cli_with_each_store
    cli.run_workflow(make_two_gate_source(), "--forks", 1, code=75)
    assert cli.get_statuses() == {"left": "paused", "right": "paused", "free": "completed"}
    cli.write_file("ok", "")
    cli("approve", "r")
    cli.resume_run()
    assert read_log(cli) == ["free", "after_left", "after_right", "last"]


def test_rewind_drops_only_the_approval_of_its_own_branch(cli):
    cli.run_workflow(make_two_gate_source(), code=75)
    cli("approve", "r")
    cli.resume_run("--rewind", "right", code=75)
    statuses = cli.get_statuses()
    assert (statuses["left"], statuses["right"]) == ("completed", "paused")
    assert read_log(cli) == ["free", "after_left"]


def test_failure_takes_precedence_over_pause_and_gate_blocks_on_resume(cli):
    fragile = {**make_failing_step(), "needs": []}
    source = make_gated_workflow_file(make_gate_step(), fragile, always=[make_logging_step("clean")])
    cli.run_workflow(source, "--forks", 1, code=1)
    cli.write_file("ok", "")
    cli.resume_run(code=75)
    assert read_log(cli) == ["clean", "fragile"]


def start_two_blocking_branches(cli):
    source = make_workflow_file(
        make_blocking_step("left"),
        make_blocking_step("right", needs=[]),
        make_logging_step("next", needs=["left"]),
        always=[make_logging_step("clean")],
    )
    process = start_run_until_logged(cli, source, until="left")
    wait_until(lambda: "right" in read_log(cli))
    return process


def test_signal_stops_every_branch_and_runs_the_handlers(cli):
    process = start_two_blocking_branches(cli)
    process.terminate()
    assert cli.finish_command(process, None).code != 0
    assert cli.get_statuses() == {"left": "failed", "right": "failed", "always/clean": "completed"}
    assert read_log(cli)[2:] == ["clean"]


def test_drain_lets_steps_in_flight_finish_and_starts_no_other(cli):
    process = start_two_blocking_branches(cli)
    cli("cancel", "r", "--drain")
    wait_for_two_heartbeats(cli)
    cli.write_file("go", "")
    cli.finish_command(process, 1)
    assert cli.get_statuses() == {"left": "completed", "right": "completed", "always/clean": "completed"}


def wait_for_two_heartbeats(cli):
    """The runner acts on a cancel request between the next heartbeat and the one after it."""
    heartbeats = set()

    def count_heartbeats():
        heartbeats.add(cli.query_store("SELECT heartbeat_at FROM run_controls")[0]["heartbeat_at"])
        return len(heartbeats)

    wait_until(lambda: count_heartbeats() > 2)


def test_resume_after_a_kill_repeats_only_the_steps_in_flight(cli_with_each_store):
    cli = cli_with_each_store
    source = make_workflow_file(make_blocking_step(), make_logging_step("quick", needs=[]), make_logging_step("last"))
    process = start_run_until_logged(cli, source)
    wait_for_status(cli, "quick", "completed")
    kill_run(cli, process)
    process = cli.start_command("resume", "r")
    wait_until(lambda: read_log(cli).count("held") == 2)
    cli.write_file("go", "")
    cli.finish_command(process)
    assert sorted(read_log(cli)) == ["held", "held", "held-end", "last", "quick"]


def test_rewind_clears_the_step_and_its_descendants_with_new_keys(cli_with_each_store):
    cli = cli_with_each_store
    source = make_workflow_file(
        make_key_step("root"),
        make_key_step("target"),
        make_key_step("sibling", needs=["root"], at_most_once=True),
        make_key_step("items", needs=["target"], **make_loop_keys([1])),
        make_call_step("call", needs=["items"]),
        make_shell_step("other", "echo $MARKOV_IDEMPOTENCY_KEY >> other.keys; test -e ok", needs=["root"]),
        workflows=[make_workflow("child", make_key_step("inner"))],
    )
    cli.run_workflow(source, "--forks", 1, code=1)
    cli.write_file("ok", "")
    assert 'these steps run again: "target", "items", "call"' in cli.resume_run("--rewind", "target").err
    keys = {path.stem: path.read_text().split() for path in cli.dir.glob("*.keys")}
    run_and_key_counts = {name: (len(values), len(set(values))) for name, values in keys.items()}
    expected = {"root": (1, 1), "sibling": (1, 1), "other": (2, 1), "target": (2, 2), "items": (2, 2), "inner": (2, 2)}
    assert run_and_key_counts == expected


def test_rewind_to_an_ancestor_of_an_at_most_once_step_needs_force(cli):
    source = make_workflow_file(
        make_logging_step("build"), make_logging_step("pay", needs=["build"], at_most_once=True)
    )
    cli.run_workflow(source)
    assert "rewind with --force" in cli.resume_run("--rewind", "build", code=1).err
    assert read_log(cli) == ["build", "pay"]


def test_needs_edit_is_not_a_step_change_and_rewind_changed_uses_graph(cli):
    def make_source(text, **keys):
        steps = [make_logging_step("first", text), make_logging_step("second", **keys), make_failing_step("last")]
        return make_workflow_file(*steps)

    cli.run_workflow(make_source("first"), code=1)
    cli.write_source(make_source("first", needs=[]))
    assert "different definition" not in cli.resume_run("--rewind-changed", code=1).err
    assert read_log(cli) == ["first", "second"]
    cli.write_source(make_source("edited", needs=[]))
    cli.write_file("ok", "")
    cli.resume_run("--rewind-changed")
    assert read_log(cli) == ["first", "second", "edited", "last"]


def test_graph_in_loop_items_and_rounds_returns_its_names_and_replays_them(cli):
    child = make_workflow(
        "child",
        make_shell_step("left", "echo left >> log; printf {{ item }}"),
        make_shell_step("right", "printf 10", needs=[]),
        make_fact_step("add", total="{{ left.stdout | int + right.stdout | int }}"),
    )
    source = make_workflow_file(
        make_call_step("each", **make_loop_keys([1, 2])),
        make_call_step(
            "rounds", needs=[], vars={"item": "{{ repeat.index }}"}, repeat={"until": "total > 10", "max": 3}
        ),
        make_failing_step(),
        make_capture_step("each | pluck:'total', rounds.count, rounds.last.total"),
        workflows=[child],
    )
    cli.run_workflow(source, code=1)
    cli.write_file("ok", "")
    cli.resume_run()
    assert get_captured_value(cli) == [[11, 12], 2, 11]
    assert read_log(cli).count("left") == 4


def measure_graph_cpu_seconds(cli, step_count):
    """Run a graph in which each step reads the facts of two earlier ones, and return the CPU time that it took."""
    steps = [make_fact_step("s0", v0=0)]
    for index in range(1, step_count):
        parents = (index // 2, max(index - 3, 0))
        facts = {f"v{index}": f"{{{{ v{parents[0]} * 0 + v{parents[1]} + 1 }}}}"}
        steps.append({**make_fact_step(f"s{index}", **facts), "needs": [f"s{parent}" for parent in parents]})
    source = cli.write_source(json.dumps(make_workflow_file(*steps), indent=1))
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    cli("run", source, "-q", "--run-id", step_count)
    seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before.ru_utime
    last = step_count - 1
    assert cli.get_output(f"s{last}", str(step_count)) == {f"v{last}": (last + 2) // 3}
    return seconds


def test_cpu_time_is_linear_in_the_number_of_steps(cli):
    """Ten times the steps would take a hundred times as long if the time were quadratic."""
    assert measure_graph_cpu_seconds(cli, 5000) < 20 * measure_graph_cpu_seconds(cli, 500)


def test_standalone_core_runs_a_graph_and_its_rollback(cli, monkeypatch):
    directory = cli.dir / "standalone"
    directory.mkdir()
    shutil.copy(harness.ROOT / "markov.py", directory)
    (directory / "yaml").symlink_to(Path(yaml.__file__).parent)
    monkeypatch.setattr(harness, "COMMAND", [sys.executable, "-S", "-E", str(directory / "markov.py")])
    source = make_workflow_file(
        make_logging_step("docs"),
        make_logging_step("up", "up {{ item }}", needs=[], **make_loop_keys([1])),
        make_failing_step(),
        rescue=[make_logging_step("down", "down {{ item }}", undoes="up")],
    )
    cli.run_workflow(source, "--forks", 1, code=1)
    cli.write_file("ok", "")
    cli.resume_run()
    assert read_log(cli) == ["docs", "up 1", "down 1", "up 1", "fragile"]
