"""How status, logs, diagram and the live display show a failure that `ignore_errors` suppressed."""

import re

from markov_ext.views.terminal.board import Board
from markov_ext.views.terminal.screen import UNICODE_GLYPHS
from support.builders import make_fact_step, make_shell_step, make_workflow_file
from support.stored_runs import IGNORING_FILE, run_write_transaction


def normalize_lines(text):
    """Return the lines of `text` without durations or column padding."""
    return [" ".join(re.sub(r",? [0-9.]+s\b", "", line).split()) for line in text.splitlines()]


def list_failed_headers(cli, *args):
    return [line for line in normalize_lines(cli("logs", "r", "--failed", *args).out) if line.startswith("==>")]


def test_status_counts_and_lists_ignored_failures(cli_with_each_store):
    cli_with_each_store.run_workflow(IGNORING_FILE)
    assert "Ignored: 6 failures" in normalize_lines(cli_with_each_store("status", "r").out)
    assert "Status: failed (ignored)" in normalize_lines(cli_with_each_store("status", "r-fan-1").out)
    lines = normalize_lines(cli_with_each_store("status", "r", "--steps").out)
    assert lines[lines.index("STEP STATUS DURATION") + 2 :] == [
        "single failed (ignored)",
        "error: exit code 4",
        "send completed",
        "3 items: 2 completed, 1 failed (ignored)",
        "send[2] failed (ignored)",
        "error: exit code 1",
        "optional failed (ignored)",
        'error: step "compare": exit code 1',
        "r-optional failed (ignored)",
        'step "compare": failed (ignored)',
        "error: exit code 1",
        "fan completed",
        "2 items: 1 completed, 1 failed (ignored)",
        "r-fan-1 failed (ignored)",
        'step "compare": failed (ignored)',
        "error: exit code 1",
        "judged completed",
        "2 items: 1 completed, 1 failed (ignored)",
        "r-judged-1 failed (ignored)",
        "error: failed_when is true: item == 2",
        "outer completed",
        "12 items: 12 completed",
        "r-outer-11 completed",
        'step "inner": failed (ignored)',
        "error: exit code 1",
    ]
    failures = cli_with_each_store("status", "r", "--json").json["ignored_failures"]
    assert [(failure["run_id"], failure["step_name"], failure["sub_run_id"]) for failure in failures] == [
        ("r", "single", None),
        ("r", "send[2]", None),
        ("r", "optional", None),
        ("r-outer-11", "inner", None),
        ("r", "fan[1]", "r-fan-1"),
        ("r", "judged[1]", "r-judged-1"),
    ]
    steps = cli_with_each_store("status", "r", "--json", "--steps").json["steps"]
    marked_names = [row["step_name"] for row in steps if row["status"] == "completed" and row["error"]]
    assert marked_names == ["single", "send[2]", "optional", "inner"]


def test_logs_and_diagram_show_ignored_failures(cli_with_each_store):
    cli_with_each_store.run_workflow(IGNORING_FILE)
    names = ["r/single", "r/send[2]", "r-optional/compare", "r-fan-1/compare", "r/judged[1]", "r-outer-11/inner"]
    assert list_failed_headers(cli_with_each_store) == [f"==> {name} (failed (ignored))" for name in names]
    assert list_failed_headers(cli_with_each_store, "judged") == ["==> r/judged[1] (failed (ignored))"]
    assert normalize_lines(cli_with_each_store("logs", "r", "single").out)[1:] == ["partial", "error: exit code 4"]
    diagram = cli_with_each_store("diagram", "r").out
    ignored_nodes = re.findall(r'"(\w+)[^"]*<br>failed #40;ignored#41;.*:::ignored', diagram)
    assert sorted(ignored_nodes) == ["compare", "compare", "inner", "optional", "send", "single"]
    assert "r-judged-1 #40;check#41;<br>failed #40;ignored#41;" in diagram


def test_rows_without_error_column_are_recognized_by_output(cli_with_each_store):
    failure_like_command = """echo '{"failed":true,"error":"text"}'"""
    steps = [
        make_shell_step("old", "exit 4", ignore_errors=True),
        make_fact_step("facts", failed=True, error="x"),
        make_shell_step("json", failure_like_command),
    ]
    cli_with_each_store.run_workflow(make_workflow_file(*steps))
    run_write_transaction(cli_with_each_store, lambda store: store.execute("UPDATE steps SET error = NULL"))
    assert "Ignored: 1 failure" in normalize_lines(cli_with_each_store("status", "r").out)
    assert list_failed_headers(cli_with_each_store) == ["==> r/old (failed (ignored))"]


def test_ignored_error_is_masked(cli):
    step = make_shell_step("login", "echo {{ db_password }} >&2; exit 1", ignore_errors=True)
    cli.run_workflow(make_workflow_file(step), "--var", "db_password=hunter2-hunter2")
    output = cli("status", "r", "--json", "--steps").out
    assert "exit code 1" in output
    assert "hunter2" not in output


def test_live_display_shows_and_counts_ignored_items():
    board = Board(UNICODE_GLYPHS)

    def send_event(event_type, step_name="", **fields):
        board.apply_event(
            {"event_type": event_type, "run_id": "r", "step_name": step_name, "duration_seconds": 0, **fields}
        )

    def get_texts(lines):
        return ["".join(text for _, text in line) for line in lines]

    send_event("run_started")
    send_event("step_started", "send", resolved_type="for_each")
    send_event("step_started", "send[0]", resolved_type="shell_exec")
    send_event("step_completed", "send[0]", ignored_error="exit code 1")
    send_event("loop_progress", "send", total=2, done=1, failed=0, ignored=1)
    assert " 1/2 1 ignored " in get_texts(board.render_live_rows(80, 10))[0]
    send_event("step_completed", "send")
    assert get_texts(board.take_pending_lines())[1:] == [
        "✗ send[0] failed, which is ignored: exit code 1",
        "✓ send 2 items, 1 failed (ignored), 0.0s",
    ]
