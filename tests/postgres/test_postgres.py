"""Postgres-specific behavior: many clients, a pooler, server restarts, lost replies, and text encoding."""

import contextlib
import functools
import re
import select
import socket
import socketserver
import threading
import time

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import markov
from markov_ext.postgres.store import MIGRATION_LOCK_KEY
from support.builders import (
    make_blocking_step,
    make_call_step,
    make_child_workflow,
    make_fact_step,
    make_failing_step,
    make_gate_step,
    make_gated_workflow_file,
    make_logging_step,
    make_serial_loop_keys,
    make_shell_step,
    make_workflow_file,
)
from support.harness import Cli, require_or_skip, wait_until
from support.interruption import read_log, start_run_until_logged
from support.postgres_server import PgBouncer, PostgresServer

SQL_METACHARACTERS = ["'", "\\", "$", "$m", "$m$", "$$", "?", ":a", "%s", ";", "--", "/*", "m", "\n", "é"]
SPECIAL_TEXT = st.lists(st.sampled_from(SQL_METACHARACTERS) | st.text(max_size=3)).map("".join)


@pytest.fixture
def postgres_cli(postgres, tmp_path):
    with Cli(tmp_path, postgres.create_database()) as cli:
        yield cli


@pytest.fixture
def pooler(postgres):
    require_or_skip(PgBouncer.is_installed(), "PgBouncer is not installed")
    with PgBouncer(postgres) as bouncer:
        yield bouncer


class FaultProxy(socketserver.ThreadingTCPServer):
    """A TCP proxy that records each query and, with a `fault`, disconnects at every other COMMIT.

    Each transaction fails once: its COMMIT is "dropped", "unanswered", or delivered "late".
    """

    daemon_threads = True

    def __init__(self, server, dsn, fault=None):
        super().__init__(("127.0.0.1", 0), None)
        self.port = server.port
        self.fault = fault
        self.queries = []
        self.commit_count = 0
        self.dsn = dsn.replace(f":{server.port}/", f":{self.server_address[1]}/")

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, _):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as upstream:
            for sock in (client, upstream):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                data = source.recv(1 << 20)
                if not data:
                    break
                if source is upstream:
                    client.sendall(data)
                elif self.record_message(data):
                    self.inject_fault(client, upstream, data)
                    break
                else:
                    upstream.sendall(data)

    def record_message(self, data):
        """Record the client message `data`, and return whether to inject the fault at that message."""
        if data.startswith(b"Q"):
            self.queries.append(data)
        is_commit = bool(re.search(rb"COMMIT;?\0$", data))
        self.commit_count += is_commit
        return self.fault and is_commit and self.commit_count % 2

    def inject_fault(self, client, upstream, commit):
        if self.fault == "late":
            client.shutdown(socket.SHUT_RDWR)
            time.sleep(0.1)  # the injected delay, in which the client reconnects and retries
        if self.fault != "dropped":
            upstream.sendall(commit)
            upstream.recv(1 << 20)


@pytest.mark.parametrize("route", ["direct", "pooled"])
def test_fifty_runs_start_concurrently_on_empty_database(request, postgres, postgres_cli, route):
    location = (
        request.getfixturevalue("pooler").rewrite_dsn(postgres_cli.dsn) if route == "pooled" else postgres_cli.dsn
    )
    child_workflow = make_child_workflow(make_shell_step("show", "echo {{ n }} {{ item }}"))
    variables = {"n": 0, "items": ["a", "b"]}
    workflow_file = postgres_cli.write_source(
        make_workflow_file(
            make_call_step("fan", **make_serial_loop_keys("items", concurrency=2)),
            workflows=[child_workflow],
            vars=variables,
        )
    )
    with contextlib.closing(postgres.connect(postgres_cli.dsn)) as lock_holder:
        # Hold the migration lock until all 50 processes wait for it, so that they race.
        lock_holder.run("SELECT pg_advisory_lock(:key)", key=MIGRATION_LOCK_KEY)
        flags = ("--state-store", location, "--quiet")
        processes = [
            postgres_cli.start_command("run", workflow_file, "--run-id", f"r{n}", "--var", f"n={n}", *flags)
            for n in range(50)
        ]
        waiting_count_query = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
        wait_until(
            lambda: lock_holder.run(waiting_count_query)[0][0] >= (50 if route == "direct" else 3),
            "the runs to queue",
            150,
        )
    for process in processes:
        assert postgres_cli.finish_command(process).err == ""
    assert list(postgres_cli.get_run_statuses().values()) == ["completed"] * 150
    rows = postgres.run_query(
        postgres_cli.dsn, "SELECT run_id, output_json::json->>'stdout' FROM steps WHERE step_name = 'show'"
    )
    assert dict(rows) == {f"r{n}-fan-{item}": f"{n} {item}\n" for n in range(50) for item in "ab"}
    assert postgres.run_query(postgres_cli.dsn, "SELECT version FROM markov_format") == [(markov.FORMAT_VERSION,)]


def test_two_schemas_share_pooler_connections(postgres, pooler, postgres_cli):
    postgres.run_query(postgres_cli.dsn, "CREATE SCHEMA a; CREATE SCHEMA b")
    workflow_file = postgres_cli.write_source(
        make_workflow_file(*(make_shell_step(f"s{n}", "true") for n in range(30)))
    )
    flags = {
        name: ("--run-id", name, "--state-store", f"{pooler.rewrite_dsn(postgres_cli.dsn)}&search_path={name}")
        for name in "ab"
    }
    for process in [postgres_cli.start_command("run", workflow_file, *flags[name]) for name in "ab"]:
        postgres_cli.finish_command(process)
    for name in "ab":
        assert postgres.run_query(postgres_cli.dsn, f"SELECT run_id, count(*) FROM {name}.steps GROUP BY 1") == [
            (name, 30)
        ]
    assert pooler.run_query(pooler.rewrite_dsn(postgres_cli.dsn), "SHOW search_path") == [('"$user", public',)]


@pytest.mark.parametrize("route", ["direct", "pooled"])
def test_server_crash_neither_repeats_nor_loses_steps(tmp_path, route):
    require_or_skip(
        PostgresServer.is_installed() and PgBouncer.is_installed(), "Postgres or PgBouncer is not installed"
    )
    items = [f"i{n}" for n in range(60)]
    workflow_file = make_workflow_file(
        make_logging_step("first"),
        make_blocking_step(),
        make_logging_step("each", "{{ item }}", **make_serial_loop_keys("items", concurrency=4)),
        vars={"items": items},
    )
    # With this setting a crash loses the last commits, unless Markov overrides it.
    asynchronous_commit_settings = {"synchronous_commit": "off", "wal_writer_delay": "10s"}
    with (
        PostgresServer(asynchronous_commit_settings) as server,
        PgBouncer(server) as pooler,
        Cli(tmp_path, server.get_dsn()) as cli,
    ):
        process = start_run_until_logged(
            cli, workflow_file, "--state-store", pooler.get_dsn() if route == "pooled" else server.get_dsn()
        )
        server.shut_down("immediate")
        cli.write_file("go", "")
        wait_until(lambda: "held-end" in read_log(cli), "the step in flight to finish")
        assert read_log(cli) == ["first", "held", "held-end"]
        server.start()
        wait_until(lambda: len(read_log(cli)) > 10 or process.poll() is not None, "the loop")
        server.restart("immediate")
        cli.finish_command(process)
        assert sorted(read_log(cli)) == sorted(["first", "held", "held-end", *items])
        assert list(cli.get_statuses().values()) == ["completed"] * 63


@pytest.mark.parametrize("fault", ["dropped", "unanswered", "late"])
def test_disconnect_at_every_commit_neither_repeats_nor_loses_steps(postgres, postgres_cli, fault):
    steps = [
        make_logging_step("first"),
        make_fact_step("f", n=1),
        make_call_step("fan", **make_serial_loop_keys("items")),
        make_gate_step(),
        make_logging_step("last", "last {{ n }}"),
    ]
    workflow_file = make_gated_workflow_file(
        *steps, workflows=[make_child_workflow(make_logging_step("each", "{{ item }}"))], vars={"items": ["a", "b"]}
    )
    with FaultProxy(postgres, postgres_cli.dsn, fault) as proxy:
        postgres_cli.run_workflow(workflow_file, "--state-store", proxy.dsn, code=75)
        postgres_cli.resume_run("--var", "approved=true", "--state-store", proxy.dsn)
    assert proxy.commit_count > 30
    assert read_log(postgres_cli) == ["first", "a", "b", "last 1"]
    assert [row["status"] for row in postgres_cli.query_store("SELECT status FROM steps")] == ["completed"] * 7
    assert postgres_cli.get_run_statuses() == dict.fromkeys(["r", "r-fan-a", "r-fan-b"], "completed")
    assert [row["outcome"] for row in postgres_cli.query_store("SELECT outcome FROM attempts ORDER BY attempt")] == [
        "paused",
        "completed",
    ]
    assert len(postgres_cli.query_store("SELECT * FROM source_checks")) == 1


def test_step_takes_two_round_trips(postgres, postgres_cli):
    with FaultProxy(postgres, postgres_cli.dsn) as proxy:
        postgres_cli.run_workflow(
            make_workflow_file(*(make_shell_step(f"s{n}", "true") for n in range(20))), "--state-store", proxy.dsn
        )
    write_indexes = [index for index, query in enumerate(proxy.queries) if b"INSERT INTO steps" in query]
    assert len(write_indexes) >= 20
    for index in write_indexes[:19]:
        assert b"BEGIN" in proxy.queries[index - 1] and proxy.queries[index].endswith(b"COMMIT\0")


def test_idle_transaction_timeout_is_shorter_than_lease(postgres_cli):
    with contextlib.closing(markov.open_store(postgres_cli.dsn, "create")) as store:
        sql = "SELECT setting::int AS ms FROM pg_settings WHERE name = 'idle_in_transaction_session_timeout'"
        assert 0 < store.transact(lambda: store.select(sql))[0]["ms"] < markov.LEASE_SECONDS * 1000


def test_output_with_nul_and_invalid_utf8_is_stored_and_replayed(postgres_cli):
    binary_output_command = r"printf 'a\000b\377\376 é $m$ \\'"
    json_template = "{{ out.stdout | to_json }}"
    steps = [
        make_shell_step("out", binary_output_command, register="out"),
        make_shell_step("before", f"echo {json_template} > before"),
    ]
    steps += [
        make_shell_step("fail", f"test -e ok || {{ {binary_output_command} >&2; exit 1; }}"),
        make_shell_step("after", f"echo {json_template} > after"),
    ]
    postgres_cli.run_workflow(make_workflow_file(*steps), code=1)
    assert postgres_cli.get_output("out")["stdout"] == "a\0b\udcff\udcfe é $m$ \\"
    assert "é $m$" in postgres_cli.get_steps()["fail"]["error"]
    postgres_cli.write_file("ok", "")
    postgres_cli.resume_run()
    expected = rb'"a\u0000b' + b"\xff\xfe" + ' é $m$ \\\\"\n'.encode()
    assert (postgres_cli.dir / "after").read_bytes() == (postgres_cli.dir / "before").read_bytes() == expected


def test_large_value_is_sent_in_chunks_and_replayed(postgres_cli):
    large_output_step = make_shell_step("big", "yes 'é$m$\\' | head -c 6000000", register="big")
    postgres_cli.run_workflow(
        make_workflow_file(
            large_output_step, make_failing_step(), make_logging_step("size", "{{ big.stdout | length }}")
        ),
        "--max-output",
        "0",
        code=1,
    )
    postgres_cli.write_file("ok", "")
    postgres_cli.resume_run()
    assert read_log(postgres_cli)[-1] == str(len((("é$m$\\\n").encode() * 10**6)[:6000000].decode(errors="replace")))


def test_arbitrary_text_parameter_round_trips(postgres):
    location = f"{postgres.get_dsn()}&options=-c%20standard_conforming_strings%3Doff"
    with contextlib.closing(markov.open_store(location, "read")) as store:

        @given(SPECIAL_TEXT, SPECIAL_TEXT, st.integers())
        @example("$", "m$", -1)
        @example("a\0\udc80", "'); DROP TABLE runs; --", 0)
        def check_round_trip(first, second, number):
            rows = store.query("SELECT ? AS a, ? AS b, (0 -?)::text AS c, ? AS d", first, second, number, None)
            assert rows == [
                {
                    "a": markov.sanitize_for_storage(first),
                    "b": markov.sanitize_for_storage(second),
                    "c": str(-number),
                    "d": None,
                }
            ]

        check_round_trip()


def test_timestamp_format_is_independent_of_database_settings(postgres):
    location = postgres.create_database("ENCODING 'LATIN1' TEMPLATE template0")
    name = postgres.run_query(location, "SELECT current_database()")[0][0]
    postgres.run_query(location, f"ALTER DATABASE {name} SET TimeZone = 'Asia/Tokyo'")
    postgres.run_query(location, f"ALTER DATABASE {name} SET DateStyle = German")
    with contextlib.closing(markov.open_store(location, "read")) as store:
        for time_text in ("2025-01-02 03:04:05.000000+00:00", "2025-01-02 03:04:05.120000+00:00"):
            assert store.query("SELECT ?::timestamptz AS t, ? AS e", time_text, "é") == [{"t": time_text, "e": "é"}]


def test_failed_transaction_rolls_back_and_leaves_no_stale_rows(postgres_cli):
    def write_and_call(action):
        store.save_source_files("d", {})
        store.select("SELECT 1 AS stale")
        action()

    with contextlib.closing(markov.open_store(postgres_cli.dsn, "create")) as store:
        for action, error in [
            (lambda: 1 / 0, ZeroDivisionError),
            (lambda: store.select("SELECT 1 / 0"), markov.StoreError),
        ]:
            with pytest.raises(error):
                store.transact(functools.partial(write_and_call, action))
            assert store.query("SELECT count(*) AS n FROM source_trees") == [{"n": 0}]


def test_child_run_id_lookup_uses_no_sequential_scan(postgres, postgres_cli):
    postgres_cli.run_workflow(make_workflow_file(make_logging_step("s")))
    columns = "run_id, workflow_file, entrypoint, status, started_at"
    old_runs_query = "SELECT md5(n::text), '', '', 'completed', now() FROM generate_series(1, 20000) AS n"
    postgres.run_query(postgres_cli.dsn, f"INSERT INTO runs ({columns}) {old_runs_query}; ANALYZE runs")
    with contextlib.closing(markov.open_store(postgres_cli.dsn, "read")) as store:
        scan_count_query = "SELECT seq_scan FROM pg_stat_xact_user_tables WHERE relname = 'runs'"
        before, ids, after = store.transact(
            lambda: (store.query(scan_count_query), store.list_child_run_ids("r"), store.query(scan_count_query)),
            write=False,
        )
    assert (before, ids) == (after, set())


def test_foreign_table_with_same_name_is_not_modified(postgres, postgres_cli):
    postgres.run_query(postgres_cli.dsn, "CREATE TABLE approvals (theirs int)")
    assert (
        'table "approvals" that is not Markov\'s'
        in postgres_cli.run_workflow(make_workflow_file(make_logging_step("s")), code=1).err
    )
    columns = "SELECT column_name FROM information_schema.columns WHERE table_schema = 'public'"
    assert postgres.run_query(postgres_cli.dsn, columns) == [("theirs",)]
