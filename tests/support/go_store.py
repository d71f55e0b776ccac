"""Writes a state store in the layouts of Go Markov."""

import contextlib
import json
import sqlite3

import markov
from markov_ext.postgres.store import PostgresStore


class GoStore:
    """Creates Go Markov's tables in the store of `cli`, and inserts the rows of run `r` as Go Markov does.

    `is_new` selects the last layout, which adds source digests, definition hashes, owners and source checks.
    """

    def __init__(self, cli, is_new):
        self.cli = cli
        self.is_new = is_new
        self.timestamp = "2025-01-15 10:30:00.324854117 +0000"
        if not cli.dsn:
            self.timestamp += " UTC m=+0.005664149"
        self._create_tables()

    def _create_tables(self):
        timestamp_type = "TIMESTAMPTZ" if self.cli.dsn else "TIMESTAMP"
        self.execute(f"""CREATE TABLE runs (run_id TEXT PRIMARY KEY, workflow_file TEXT NOT NULL,
            entrypoint TEXT NOT NULL, status TEXT NOT NULL, vars_json TEXT NOT NULL DEFAULT '{{}}', parent_run_id TEXT,
            parent_step TEXT, for_each_key TEXT, started_at {timestamp_type} NOT NULL, completed_at {timestamp_type}
            {", source_digest TEXT, owner TEXT" if self.is_new else ""})""")
        self.execute(f"""CREATE TABLE steps (run_id TEXT NOT NULL, workflow_name TEXT NOT NULL, step_name TEXT NOT NULL,
            status TEXT NOT NULL, output_json TEXT, artifacts_json TEXT, error TEXT, started_at {timestamp_type},
            completed_at {timestamp_type}, {"definition_hash TEXT, " if self.is_new else ""}
            PRIMARY KEY (run_id, workflow_name, step_name))""")
        if self.is_new:
            id_type = "BIGSERIAL PRIMARY KEY" if self.cli.dsn else "INTEGER PRIMARY KEY AUTOINCREMENT"
            self.execute(f"""CREATE TABLE source_checks (id {id_type}, run_id TEXT NOT NULL,
                checked_at {timestamp_type} NOT NULL, mode TEXT NOT NULL, expected_digest TEXT, observed_digest TEXT,
                source_drifted BOOLEAN NOT NULL DEFAULT FALSE)""")

    def execute(self, sql, *parameters):
        """Execute one statement without migrating the store."""
        if self.cli.dsn:
            with contextlib.closing(PostgresStore(self.cli.dsn, "create")) as store:
                store.transact(lambda: store.execute(sql, *parameters))
        else:
            with contextlib.closing(sqlite3.connect(self.cli.store)) as connection, connection:
                connection.execute(sql, parameters)

    def _insert_row(self, table, row, last_layout_columns):
        row = {**row, "started_at": self.timestamp, "completed_at": self.timestamp}
        if self.is_new:
            row.update(last_layout_columns)
        self.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({markov.build_placeholders(row)})", *row.values())

    def insert_root_run(self, workflow_file, status="failed", digest=None):
        """Write `workflow_file` as the source, and insert the top-level run."""
        row = {
            "run_id": "r",
            "workflow_file": self.cli.write_source(workflow_file),
            "entrypoint": "main",
            "status": status,
            "vars_json": json.dumps(workflow_file.get("vars", {})),
        }
        self._insert_row("runs", row, {"source_digest": digest})

    def insert_sub_run(self, step_name, item_key, status, variables, run_id=None, **owner_fields):
        """Insert a sub-run of the workflow `child`, and return its ID."""
        run_id = run_id or "-".join(filter(None, ["r", step_name, item_key]))
        row = {
            "run_id": run_id,
            "workflow_file": "src/flow.yaml",
            "entrypoint": "child",
            "status": status,
            "vars_json": json.dumps(variables),
            "parent_run_id": "r",
            "parent_step": step_name,
            "for_each_key": item_key,
        }
        kind = "for_each" if item_key else "call"
        owner = {"kind": kind, "parent": "r", "step": step_name, "generation": 0, "index": 0, **owner_fields}
        self._insert_row("runs", row, {"owner": json.dumps(owner)})
        return run_id

    def insert_step(self, name, output=None, status="completed", run="r", artifacts=None):
        """Insert a step of the run whose ID is `run`."""
        row = {
            "run_id": run,
            "workflow_name": "main" if run == "r" else "child",
            "step_name": name,
            "status": status,
            "output_json": output and json.dumps(output),
            "artifacts_json": artifacts and json.dumps(artifacts),
        }
        self._insert_row("steps", row, {"definition_hash": "0123456789abcdef"})
