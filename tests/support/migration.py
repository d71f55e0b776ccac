"""A workflow that uses the tables and columns which a migration must add to an older store."""

from support.builders import make_failing_step, make_logging_step, make_loop_keys, make_workflow_file

SCHEDULED_WORKFLOW = make_workflow_file(
    make_logging_step("build", sources=["input.txt"], lock="builder"),
    make_logging_step("migrate", needs=["build"], **make_loop_keys(["a"])),
    {"name": "delay", "type": "sleep", "params": {"duration": "10ms"}, "needs": []},
    make_failing_step("verify", needs="verified"),
    {"name": "ask", "type": "approval", "params": {"message": "release?", "expires_after": "1h"}},
    rescue=[make_logging_step("roll_back", undoes="migrate")],
)


def assert_scheduling_features_work(cli):
    """Run SCHEDULED_WORKFLOW through a rollback, an approval and a cache hit, as the runs `new` and `cached`."""
    earlier_line_count = len(cli.read_lines("log"))
    cli.write_file("input.txt", "1")
    path = cli.write_file("scheduled/flow.yaml", SCHEDULED_WORKFLOW)
    cli("run", path, "--run-id", "new", code=1)
    assert cli.get_steps("new")["migrate"]["undone_by"] == "rescue/roll_back"
    cli.write_file("verified", "")
    cli("resume", "new", code=75)
    cli("approve", "new", "--comment", "checked")
    cli("resume", "new")
    assert cli.get_output("ask", "new")["comment"] == "checked"
    cli("run", path, "--run-id", "cached", code=75)
    expected_lines = ["build", "migrate", "roll_back", "migrate", "verify", "migrate", "verify"]
    assert cli.read_lines("log")[earlier_line_count:] == expected_lines
    assert cli.query_store("SELECT * FROM locks") == []
