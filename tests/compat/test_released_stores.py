"""Runs that the last release left failed, paused or killed resume with the working tree, on both stores."""

import compileall
import json
import shutil
import subprocess
import tarfile
from collections import Counter
from io import BytesIO

import pytest

from support.builders import make_gate_step, make_gated_workflow_file, make_logging_step, make_workflow_file
from support.harness import ROOT, require_or_skip, wait_until
from support.migration import assert_scheduling_features_work

RELEASE_COMMIT = "8e9bbf9"
# The last release stores references for the first three secrets, and the other three as plain text.
SECRETS = {
    "api_token": "token-from-flag-7c1e5a90b3d2",
    "db_password": "password-from-environment-41f6",
    "deploy_secret": "secret-from-var-file-d08b27ce",
    "db_pass": "pass-from-flag-93ab60e1",
    "aws_secret_access_key": "key-from-environment/5e72+c4",
    "database_url": "postgres://app:url-password-2f8d61@db.example/shop",
}
URL_PASSWORD = "url-password-2f8d61"
INHERITED_SECRET = "inherited-token-6b39e0f7"
# Each executed step appends a unique line to `log`. The run stops inside a loop, at `barrier` or at `review`.
WORKFLOW = r"""
secrets: [licence]
vars:
  api_token: ""
  db_password: ""
  deploy_secret: ""
  db_pass: ""
  aws_secret_access_key: ""
  database_url: ""
  licence: licence-from-the-file
  approved: false
  version: 3.10
  agent: 007
  permissions: 0644
  hosts: [{name: web-1, port: 8080}, {name: web-2, port: 8081}, {name: web-3, port: 8082}]
  regions: [north, south]
rules:
  - {name: needs-approval, when: "approved != true", action: pause}
step_types:
  versioned_shell:
    base: shell_exec
    params:
      env: {VERSION: 3.10, AGENT: 007, MODE: 0644}
workflows:
  - name: main
    steps:
      - name: print-secrets
        type: shell_exec
        register: printed
        params:
          command: |
            echo print-secrets >> log
            echo "{{ api_token }} {{ db_password }} {{ deploy_secret }} {{ db_pass }} {{ aws_secret_access_key }}"
            echo "{{ database_url }} {{ licence }} $SERVICE_TOKEN"
      - name: login
        type: shell_exec
        secret: true
        register: session
        params:
          command: echo login >> log; printf session-cookie-80c5d1a4
          env: {PGPASSWORD: "{{ db_pass }}", VERSION: 3.10, AGENT: 007}
      - name: facts
        type: set_fact
        vars:
          connection: "{{ database_url }}?sslmode=require"
          fact_version: 3.10
          fact_agent: 007
      - name: write-config
        type: write_file
        params: {path: config.txt, content: "{{ api_token }}", mode: 0644}
      - name: custom-type
        type: versioned_shell
        params:
          command: echo "custom-type $VERSION $AGENT $MODE" >> log
      - name: ignored
        type: shell_exec
        ignore_errors: true
        params:
          command: echo ignored >> log; exit 3
      - name: unchecked-failure
        type: shell_exec
        params:
          command: false | cat; false; echo unchecked-failure >> log
      - name: skipped
        type: shell_exec
        when: regions | length == 0
        params:
          command: echo skipped >> log
      - name: keyless
        type: shell_exec
        for_each: regions
        as: region
        register: region_results
        params:
          command: echo "keyless {{ region }}" >> log; echo "{{ db_pass }}"
      - name: completed-call
        workflow: child
        vars: {label: call, child_version: 3.10, child_agent: 007, db_pwd: "{{ db_pass }}"}
      - name: rounds
        workflow: child
        vars: {label: "round-{{ repeat.index }}"}
        repeat: {until: repeat.index == 1, max: 3}
      - name: keyed
        workflow: deploy
        for_each: hosts
        as: host
        for_each_key: name
        concurrency: 1
      - name: verify
        type: shell_exec
        params:
          command: |
            echo verify >> log
            cat > replayed.txt
          stdin: "{{ printed.stdout }}{{ session.stdout }} {{ connection }} {{ ignored.failed }} {{ rounds.count }}"
    rescue:
      - {name: alert, type: shell_exec, params: {command: echo rescue >> handlers}}
    always:
      - {name: cleanup, type: shell_exec, params: {command: echo always >> handlers}}
  - name: child
    vars: {label: null, child_version: 3.10, child_agent: 007}
    steps:
      - name: work
        type: shell_exec
        params:
          command: echo "child {{ label }}" >> log; echo "{{ deploy_secret }} {{ child_version }}"
    always:
      - {name: cleanup, type: shell_exec, params: {command: 'echo "child cleanup {{ label }}" >> log'}}
  - name: deploy
    steps:
      - name: upload
        type: shell_exec
        at_most_once: true
        params:
          command: echo "upload {{ host.name }}" >> log; echo "{{ aws_secret_access_key }}"
      # A keyless loop matches items by a hash of their content, so the hash of each kind of value must be stable.
      - name: install
        workflow: install
        for_each: [3.10, 007, 0644, {release: 3.10}, last]
        as: package
        concurrency: 1
        when: host.name == "web-2"
      - name: activate
        type: shell_exec
        params:
          command: echo "activate {{ host.name }}" >> log
  - name: install
    steps:
      - name: unpack
        type: shell_exec
        params:
          command: echo "unpack {{ markov_current_run_id }}" >> log
      - name: barrier
        type: shell_exec
        when: package == "last"
        timeout: 120
        params:
          command: |
            if [ -e fail ]; then echo "denied: {{ api_token }}" >&2; exit 1; fi
            while [ -e block ]; do touch blocked; sleep 0.02; done
      - name: review
        type: gate
        when: package == "last"
        rules: [needs-approval]
"""
EXPECTED_LOG = [
    *("print-secrets", "login", "custom-type 3.10 007 0644", "ignored", "unchecked-failure"),
    *("keyless north", "keyless south"),
    *(f"child {prefix}{label}" for label in ("call", "round-0", "round-1") for prefix in ("", "cleanup ")),
    *(f"{action} web-{number}" for number in (1, 2, 3) for action in ("upload", "activate")),
    *(f"unpack r-keyed-web-2-install-{index}" for index in range(5)),
    "verify",
]
STOP_KINDS = ("failed", "paused", "killed")


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    require_or_skip(shutil.which("git"), "git is not installed")
    command = ["git", "archive", RELEASE_COMMIT, "markov.py", "markov_ext"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True)
    require_or_skip(result.returncode == 0, f"the git history does not have commit {RELEASE_COMMIT}")
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=BytesIO(result.stdout)) as archive:
        archive.extractall(directory)
    compileall.compile_dir(directory, quiet=2)
    return directory


def supply_secrets(cli, var_file, names=SECRETS):
    """Return the flags and the environment that supply the secrets in `names`."""
    cli.write_file(var_file, {"deploy_secret": SECRETS["deploy_secret"]})
    flags = ["--var-file", var_file]
    flags += [f"--var={name}={SECRETS[name]}" for name in ("api_token", "db_pass", "database_url") if name in names]
    environment_names = [name for name in ("db_password", "aws_secret_access_key") if name in names]
    environment = {f"MARKOV_VAR_{name}": SECRETS[name] for name in environment_names}
    return flags, {**environment, "SERVICE_TOKEN": INHERITED_SECRET}


def stop_run_with_release(cli, release_directory, stop_kind, var_file="secrets.yaml"):
    """Start run `r` with the release, and stop it inside the last item of a nested loop."""
    flags, environment = supply_secrets(cli, var_file)
    marker = cli.dir / cli.write_file({"failed": "fail", "paused": "unused", "killed": "block"}[stop_kind], "")
    if stop_kind != "paused":
        flags += ["--var", "approved=true"]
    environment["PYTHONPATH"] = str(release_directory)
    process = cli.start_command("run", cli.write_source(WORKFLOW), "--run-id", "r", *flags, env=environment)
    if stop_kind == "killed":
        wait_until(lambda: (cli.dir / "blocked").exists() or process.poll() is not None)
        process.kill()
    cli.finish_command(process, {"failed": 1, "paused": 75, "killed": -9}[stop_kind])
    marker.unlink(missing_ok=True)
    assert "unpack r-keyed-web-2-install-4" in cli.read_lines("log") and "verify" not in cli.read_lines("log")


def get_completion_times(cli):
    rows = cli.query_store("SELECT run_id, step_name, started_at, completed_at FROM steps WHERE status = 'completed'")
    return {tuple(row.values()) for row in rows if not row["step_name"].startswith(("rescue/", "always/"))}


def assert_resume_completes(cli, stop_kind, *extra_flags, var_file="secrets.yaml", names=SECRETS):
    """Resume run `r`, and check that no completed step repeats or is reported as changed."""
    completion_times = get_completion_times(cli)
    config_inode = (cli.dir / "config.txt").stat().st_ino
    handler_lines = cli.read_lines("handlers")
    flags, environment = supply_secrets(cli, var_file, names)
    if stop_kind == "paused":
        flags += ["--var", "approved=true"]
    result = cli.resume_run(*flags, *extra_flags, "--callback", f"jsonl://{cli.dir}/events.jsonl", env=environment)

    assert Counter(cli.read_lines("log")) == Counter(EXPECTED_LOG)
    assert cli.read_lines("handlers") == [*handler_lines, "always"]
    assert completion_times <= get_completion_times(cli)
    assert (cli.dir / "config.txt").stat().st_ino == config_inode
    assert set(cli.get_run_statuses().values()) == {"completed"}
    events = map(json.loads, cli.read_lines("events.jsonl"))
    (resumed,) = (event for event in events if event["event_type"] == "run_resumed" and event["run_id"] == "r")
    assert (resumed["changed_steps"], resumed["source_drifted"]) == ([], False)
    for phrase in ("different definition", "--rewind", "stored value", "has changed", "may now be wrong"):
        assert phrase not in result.out + result.err, result
    assert cli.read_lines("replayed.txt") == [
        " ".join(value for name, value in SECRETS.items() if name != "database_url"),
        f"{SECRETS['database_url']} licence-from-the-file {INHERITED_SECRET}",
        f"session-cookie-80c5d1a4 {SECRETS['database_url']}?sslmode=require True 2",
    ]
    assert_secrets_are_masked(result.out + result.err + cli.read_file("events.jsonl"))


def assert_secrets_are_masked(text):
    masked = [SECRETS[name] for name in ("api_token", "db_password", "deploy_secret")]
    for secret in (*masked, URL_PASSWORD, "licence-from-the-file", "session-cookie-80c5d1a4"):
        assert secret not in text


def assert_commands_read_store(cli, expected_status):
    status = cli("status", "r", "--steps").out
    assert expected_status in status and "print-secrets" in status
    logs = cli("logs", "r").out
    assert "<secret:api_token>" in logs
    cli("report", "r", "-o", "report.html")
    assert "print-secrets" in cli.read_file("report.html")
    assert_secrets_are_masked(status + logs + cli.read_file("report.html"))


@pytest.mark.parametrize("stop_kind", STOP_KINDS)
def test_released_run_is_readable_and_resumes(cli_with_each_store, release_directory, stop_kind):
    stop_run_with_release(cli_with_each_store, release_directory, stop_kind)
    assert_commands_read_store(cli_with_each_store, {"killed": "running"}.get(stop_kind, stop_kind))
    assert_resume_completes(cli_with_each_store, stop_kind)
    assert_commands_read_store(cli_with_each_store, "completed")


def test_resume_does_not_require_secrets_that_release_stored(cli_with_each_store, release_directory):
    stop_run_with_release(cli_with_each_store, release_directory, "failed")
    assert_resume_completes(cli_with_each_store, "failed", names=("api_token", "db_password"))


def test_rewind_changed_repeats_no_step(cli_with_each_store, release_directory):
    stop_run_with_release(cli_with_each_store, release_directory, "failed")
    assert_resume_completes(cli_with_each_store, "failed", "--rewind-changed")


def test_format_1_is_migrated_and_its_hashes_still_detect_edits(cli_with_each_store, release_directory):
    release_environment = {"PYTHONPATH": str(release_directory)}
    cli_with_each_store.run_workflow(
        make_workflow_file(make_logging_step("first"), make_logging_step("second")), env=release_environment
    )
    cli_with_each_store("status", "r")
    assert cli_with_each_store.query_store("SELECT version FROM markov_format") == [{"version": 1}]
    cli_with_each_store.write_source(
        make_workflow_file(make_logging_step("first"), make_logging_step("second", "edited"))
    )
    cli_with_each_store.resume_run("--rewind-changed")
    assert cli_with_each_store.read_lines("log") == ["first", "second", "edited"]
    assert cli_with_each_store.query_store("SELECT version FROM markov_format") == [{"version": 2}]
    prefixes = {name: row["definition_hash"][:4] for name, row in cli_with_each_store.get_steps().items()}
    assert prefixes == {"first": "py1:", "second": "py2:"}
    assert "has format 2" in cli_with_each_store.resume_run(env=release_environment, code=1).err


def test_migrated_format_1_supports_scheduling_features(cli_with_each_store, release_directory):
    cli = cli_with_each_store
    release_environment = {"PYTHONPATH": str(release_directory)}
    source = make_gated_workflow_file(make_logging_step("before"), make_gate_step(), make_logging_step("after"))
    cli.run_workflow(source, env=release_environment, code=75)
    cli("approve", "r", env=release_environment)
    status = cli("status", "r", "--steps").out
    assert "paused" in status and "before" in status
    assert [step["step"] for step in cli.resume_run("--dry-run", "--json").json["execution"]] == ["gate", "after"]
    assert cli.query_store("SELECT version FROM markov_format") == [{"version": 1}]
    assert_scheduling_features_work(cli)
    assert cli.query_store("SELECT version FROM markov_format") == [{"version": 2}]
    cli.resume_run()
    assert cli.read_lines("log").count("before") == 1 and cli.read_lines("log")[-1] == "after"


def test_strict_source_integrity_accepts_var_file_in_source_directory(cli_with_each_store, release_directory):
    """The last release included a var file in the source directory in the source digest."""
    stop_run_with_release(cli_with_each_store, release_directory, "failed", var_file="src/secrets.yaml")
    assert_resume_completes(cli_with_each_store, "failed", "--source-integrity", "strict", var_file="src/secrets.yaml")


def test_released_run_resumes_after_second_failure(cli_with_each_store, release_directory):
    stop_run_with_release(cli_with_each_store, release_directory, "killed")
    flags, environment = supply_secrets(cli_with_each_store, "secrets.yaml")
    cli_with_each_store.write_file("fail", "")
    cli_with_each_store.resume_run(*flags, env=environment, code=1)
    (cli_with_each_store.dir / "fail").unlink()
    assert_resume_completes(cli_with_each_store, "failed")
