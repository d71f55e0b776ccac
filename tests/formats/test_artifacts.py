"""Loading artifacts: formats, sources, size limits and errors."""

import json
import os

import pytest

from support.builders import (
    get_captured_value,
    make_call_step,
    make_capture_step,
    make_loop_keys,
    make_shell_step,
    make_workflow,
    make_workflow_file,
)

SAMPLES = {
    "text": ("café\n", "café\n"),
    "yaml": ("- {name: café, on: no}\n", [{"name": "café", "on": "no"}]),
    "json": ('{"name": "café",\n"n": 1.0}\n', {"name": "café", "n": 1.0}),
    "csv": ("Name\ncafé\n", {"name": "café", "rows": [{"name": "café"}]}),
    "markdown": ("---\nname: café\n---\nBody\n", {"frontmatter": {"name": "café"}, "content": "Body\n"}),
    "markdown_table": ("| Name |\n|-|\n| café |\n", {"name": "café", "rows": [{"name": "café"}]}),
}


def make_load_step(keys=(), **artifacts):
    return {"name": "load", "type": "load_artifact", "artifacts": artifacts, **dict(keys)}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_format_loads_in_each_encoding(cli, encoding, newline):
    for artifact_format, (text, _) in SAMPLES.items():
        cli.write_file(artifact_format, text.replace("\n", newline).encode(encoding))
    cli.run_workflow(
        make_workflow_file(
            make_load_step(
                **{artifact_format: {"path": artifact_format, "format": artifact_format} for artifact_format in SAMPLES}
            ),
            make_capture_step("load.artifacts"),
        )
    )
    assert get_captured_value(cli) == [
        {**{artifact_format: value for artifact_format, (_, value) in SAMPLES.items()}, "text": f"café{newline}"}
    ]


def test_artifacts_load_after_any_step_type_and_are_checkpointed(cli):
    producer_step = make_shell_step(
        "make", "echo 1 > f; printf f", register="out", artifacts={"a": {"path": "{{ out.stdout }}"}}
    )
    call_step = make_call_step("called", "child", artifacts={"a": {"path": "f", "format": "json"}})
    loop_step = make_shell_step(
        "items", "echo {{ item }} > {{ item }}", **make_loop_keys(["x"]), artifacts={"a": {"path": "{{ item }}"}}
    )
    capture_step = make_capture_step("make.artifacts.a, out.artifacts.a, called.artifacts.a, items.0.items.artifacts.a")
    cli.run_workflow(
        make_workflow_file(
            producer_step,
            call_step,
            loop_step,
            make_shell_step("stop", "[ ! -e f ]"),
            capture_step,
            workflows=[make_workflow("child")],
        ),
        code=1,
    )
    for name in "fx":
        (cli.dir / name).unlink()
    cli.resume_run()
    assert get_captured_value(cli) == ["1\n", "1\n", 1, "x\n"]


def test_step_fails_if_artifact_is_missing(cli):
    result = cli.run_workflow(
        make_workflow_file(make_shell_step("make", "echo made", artifacts={"a": {"path": "none"}})), code=1
    )
    assert 'step "make": artifact "a": none does not exist' in result.err
    assert (cli.get_statuses(), cli.get_output("make")["stdout"]) == ({"make": "failed"}, "made\n")


def test_missing_optional_artifact_is_null(cli):
    artifacts = {
        name: {"path": path, "optional": "yes", "format": "json"} for name, path in [("a", "none"), ("b", "f/x")]
    }
    cli.run_workflow(
        make_workflow_file(
            make_load_step(**artifacts, c={"path": cli.write_file("f", "")}), make_capture_step("load.artifacts")
        )
    )
    assert get_captured_value(cli) == [{"a": None, "b": None, "c": ""}]


def test_optional_does_not_suppress_read_or_parse_errors(cli):
    os.mkfifo(cli.dir / "pipe")
    cases = [
        ("src", "text", "src is a directory"),
        ("pipe", "text", "pipe is not a regular file"),
        ("a\0b", "text", "its path cannot name a file"),
        (cli.write_file("latin", b"a\ncaf\xe9\n"), "csv", "latin:2: not UTF-8"),
        (cli.write_file("comma", '{"a": 1\n"b"}'), "json", "comma:2: not JSON: "),
        (cli.write_file("empty", ""), "json", "empty:1: not JSON: the file is empty"),
        (
            cli.write_file("fenced", "```json\n{}\n```"),
            "json",
            "fenced:1: not JSON: it is wrapped in a Markdown code fence",
        ),
        (cli.write_file("comment", "{\n// a\n}"), "json", "comment:2: not JSON: it has a comment"),
        (cli.write_file("trailing", "[1,]"), "json", "comma"),
        (cli.write_file("nan", "[NaN]"), "json", "nan: not JSON: "),
        (cli.write_file("deep", "[" * 100_000), "json", "nested too deeply"),
        (cli.write_file("twice", "a: 1\na: 2"), "yaml", 'twice:2: duplicate key "a"'),
        (cli.write_file("front", "---\na: 1\nb: c: d\n---\n"), "markdown", "front:3: "),
    ]
    artifact = {"path": "{{ item.0 }}", "format": "{{ item.1 }}", "optional": True}
    cli.run_workflow(
        make_workflow_file(
            make_load_step({**make_loop_keys(list(map(list, cases))), "ignore_errors": True}, a=artifact)
        )
    )
    for index, (_, _, message) in enumerate(cases):
        assert message in cli.get_output(f"load[{index}]")["error"]


def test_total_artifact_size_is_limited_by_max_output(cli):
    artifact = {"path": cli.write_file("f", "x" * 512)}
    steps = [
        make_load_step({"name": "fits"}, a=artifact, b=artifact),
        make_load_step(a=artifact, b=artifact, c=artifact),
    ]
    assert (
        'step "load": artifact "c": f is over max_output 1 KiB'
        in cli.run_workflow(make_workflow_file(*steps, max_output="1K"), code=1).err
    )


@pytest.mark.parametrize(
    ("name", "text", "artifact_format", "warning"),
    [
        ("f.md", "Nothing found.", "markdown_table", "f.md holds no Markdown table, so it has no rows\n"),
        ("f.csv", "\n", "csv", "f.csv is empty, so it has no rows"),
    ],
)
def test_file_without_table_loads_no_rows_with_warning(cli, name, text, artifact_format, warning):
    artifact = {"path": cli.write_file(name, text), "format": artifact_format}
    assert (
        warning
        in cli.run_workflow(make_workflow_file(make_load_step(t=artifact), make_capture_step("load.artifacts.t"))).err
    )
    assert get_captured_value(cli) == [{"rows": []}]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("f.csv", "a,b\n1,2\n", "f.csv holds no Markdown table; format: csv reads CSV"),
        ("f.md", "Findings\n<table><tr><td>1</td></tr></table>\n", "f.md:2: this table is HTML"),
        ("f.txt", "│ a │ b │\n│ 1 │ 2 │\n", "f.txt:1: this table is HTML or drawn with box characters"),
    ],
)
def test_table_in_another_format_is_not_loaded_as_no_rows(cli, name, text, message):
    artifact = {"path": cli.write_file(name, text), "format": "markdown_table"}
    assert message in cli.run_workflow(make_workflow_file(make_load_step(t=artifact)), code=1).err


def test_csv_rows_are_iterable_and_default_format_is_text(cli):
    path = cli.write_file("hosts.csv", "Host,Port\na,022\nb,80\n")
    ping = make_shell_step(
        "ping", "echo {{ item.host }}:{{ item.port }} >> log", concurrency=1, **make_loop_keys("load.artifacts.t.rows")
    )
    cli.run_workflow(
        make_workflow_file(
            make_load_step(t={"path": path, "format": "csv"}, raw={"path": path}),
            ping,
            make_capture_step("load.artifacts.raw"),
        )
    )
    assert (cli.read_lines("log"), get_captured_value(cli)) == (["a:022", "b:80"], [cli.read_file(path)])


def test_cluster_is_read_only_for_k8s_source_or_missing_local_file(cli):
    """The kubeconfig is invalid, so a step fails if and only if it reads from the cluster."""
    artifacts = {"here": {"path": cli.write_file("f", "")}, "local": {"path": "none", "source": "local"}}
    artifacts.update(anywhere={"path": "none"}, cluster={"path": "f", "source": "k8s"})
    steps = [
        make_load_step({"name": name, "ignore_errors": True}, a={**artifact, "optional": True})
        for name, artifact in artifacts.items()
    ]
    flags = ["--kubeconfig", cli.write_file("broken", "{[")]
    cli.run_workflow(make_workflow_file(*steps, namespace="n"), *flags)
    cli("run", cli.write_source(make_workflow_file(*steps)), "--run-id", "plain", *flags)
    assert [name for name in artifacts if "broken" in cli.get_output(name).get("error", "")] == ["anywhere", "cluster"]
    assert [name for name in artifacts if cli.get_output(name, "plain").get("failed")] == ["cluster"]


TABLE_ROW_FORMATS = {"csv": "{};{}\n", "markdown_table": "| {} | {} |\n"}


def write_table(cli, table_format, *rows):
    """Write `rows` under the header `Name, Amount`, and return the artifact that loads them."""
    text = "".join(TABLE_ROW_FORMATS[table_format].format(*row) for row in [("Name", "Amount"), *rows])
    return {"path": cli.write_file("table", text), "format": table_format}


@pytest.mark.parametrize("table_format", TABLE_ROW_FORMATS)
@pytest.mark.parametrize(
    ("rows", "key", "expected_columns"),
    [
        ([("a", "1"), ("b", "2.5"), ("Total", "3.5")], "total_row", {"drop": "1,2.5", "keep": "1,2.5,3.5"}),
        ([("a", "12,5"), ("b", "1.234")], "decimal_separator", {",": "12.5,1234", ".": '"12,5",1.234'}),
    ],
)
def test_ambiguous_table_loads_once_its_option_is_set(cli, table_format, rows, key, expected_columns):
    artifact = write_table(cli, table_format, *rows)
    assert f"; set {key}: " in cli.run_workflow(make_workflow_file(make_load_step(table=artifact)), code=1).err
    cli.write_source(
        make_workflow_file(
            make_load_step(**{f"t{index}": {**artifact, key: value} for index, value in enumerate(expected_columns)})
        )
    )
    cli.resume_run()
    tables = json.loads(cli.get_steps()["load"]["artifacts_json"])
    assert [table["amount"] for table in tables.values()] == list(expected_columns.values())


@pytest.mark.parametrize("table_format", TABLE_ROW_FORMATS)
def test_joined_column_splits_into_its_cells(cli, table_format):
    cells = ["12,5", "7", 'a "b", c', '5" disk']
    artifact = write_table(cli, table_format, *(("x", cell) for cell in cells))
    cli.run_workflow(
        make_workflow_file(make_load_step(table=artifact), make_capture_step("load.artifacts.table.amount | csv"))
    )
    assert get_captured_value(cli) == [cells]


def test_joined_column_keeps_leading_quotes(cli):
    cells = ['"a"', '"b', 'c"']
    artifact = write_table(cli, "markdown_table", *(("x", cell) for cell in cells))
    cli.run_workflow(
        make_workflow_file(make_load_step(table=artifact), make_capture_step("load.artifacts.table.amount | csv"))
    )
    assert get_captured_value(cli) == [cells]


def test_failed_when_accepts_load_artifact_failure(cli):
    artifacts = {"a": {"path": "absent.json", "format": "json"}}
    step = {"name": "s", "type": "load_artifact", "artifacts": artifacts, "failed_when": "'absent' not in result.error"}
    cli.run_workflow(make_workflow_file(step))
    assert "absent.json does not exist" in cli.get_output("s")["error"]
