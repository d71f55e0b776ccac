"""Configuration, credentials and network faults, tested against a fake API server."""

import base64
import errno
import json
import shutil
import signal
import threading
from pathlib import Path

import pytest

from markov import CancellationToken, Cancelled, StepError
from markov_ext.steps.kubernetes import config
from markov_ext.steps.kubernetes.locks import CancellableSemaphore
from markov_ext.steps.kubernetes.watch import Watcher
from support.builders import make_workflow_file
from support.harness import wait_until
from support.servers import PROXIED_HOST, Certificates, make_handler_sequence, make_http_step, reserve_refusing_port

RUNNING_JOB = {"kind": "Job", "metadata": {"name": "j", "uid": "u", "resourceVersion": "8"}, "status": {}}
COMPLETED_JOB = {**RUNNING_JOB, "status": {"conditions": [{"type": "Complete", "status": "True"}]}}
EMPTY_LIST = {"kind": "List", "metadata": {"resourceVersion": "7"}, "items": []}
WAIT_FILE = make_workflow_file({"name": "w", "type": "k8s_job_wait", "params": {"job_name": "j", "tail_logs": False}})
CREATE_FILE = make_workflow_file({"name": "w", "type": "k8s_job", "params": {"image": "i"}})


def make_reply_handler(body, status=200, headers=()):
    return lambda request: request.send_reply(body, status, headers)


def make_error_handler(status, reason):
    return make_reply_handler({"kind": "Status", "reason": reason, "message": f"it is {reason}"}, status)


def make_api_handler(job=None, watch=lambda request: request.wait_for_disconnect(), create=None, ready=None):
    """Return a fake API server's handler. Each argument handles one kind of request, and every list is empty."""
    job = job or make_reply_handler(COMPLETED_JOB)
    ready = ready or make_reply_handler("ok")

    def handle_request(request):
        recorded = request.recorded
        if "watch" in recorded.query:
            return watch(request) if recorded.path.endswith("jobs") else request.wait_for_disconnect()
        if recorded.path == "/readyz":
            return ready(request)
        if recorded.method == "POST":
            return create(request)
        if "/jobs/" in recorded.path:
            return job(request)
        return request.send_reply(EMPTY_LIST)

    return handle_request


def make_kubeconfig(url, cluster=None, user=None, **context):
    return {
        "current-context": "here",
        "contexts": [{"name": "here", "context": {"cluster": "c", "user": "u", **context}}],
        "clusters": [{"name": "c", "cluster": {"server": url, **(cluster or {})}}],
        "users": [{"name": "u", "user": user or {}}],
    }


def list_job_requests(server):
    return [recorded for recorded in server.requests if "/jobs/" in recorded.path]


@pytest.fixture(autouse=True)
def isolate_cluster_config(cli):
    cli.env = {name: value for name, value in cli.env.items() if not name.startswith("KUBE")}
    cli.env["HOME"] = str(cli.dir)


@pytest.fixture
def start_api_server(cli, start_server, certificates):
    """A function that starts a fake API server with TLS, and writes a ~/.kube/config for it."""

    def start_configured_server(handler=None, user=None, **settings):
        server = start_server(handler or make_api_handler(), certificates)
        tls_settings = {"certificate-authority-data": base64.b64encode(Path(certificates.ca).read_bytes()).decode()}
        cli.write_file(".kube/config", make_kubeconfig(server.url, {**tls_settings, **settings}, user))
        return server

    return start_configured_server


def test_step_fails_when_no_cluster_is_configured(cli):
    assert "no Kubernetes cluster is configured: give --kubeconfig" in cli.run_workflow(WAIT_FILE, code=1).err


def test_missing_kubeconfig_does_not_fall_back_to_home_config(cli, start_api_server):
    server = start_api_server()
    assert (
        "KUBECONFIG names no file that exists: typo"
        in cli.run_workflow(WAIT_FILE, env={"KUBECONFIG": "typo"}, code=1).err
    )
    assert "typo: No such file or directory" in cli.resume_run("--kubeconfig", "typo", code=1).err
    assert server.requests == []


@pytest.mark.parametrize(
    ("override", "expected_error"),
    [
        ("a: [", "config:"),
        ("just text", "is not a kubeconfig"),
        ("", "no current-context is set"),
        ({"current-context": "her"}, 'there is no context "her" (did you mean "here"?)'),
        ({"clusters": None}, 'there is no cluster "c"'),
        ({"users": ["u"]}, "users item 1 must be a map"),
        ({"clusters": [{"name": "c", "cluster": {}}]}, 'cluster "c" has no server'),
        ({"cluster": {"certificate-authority": "gone.crt"}}, "gone.crt: No such file or directory"),
        ({"cluster": {"certificate-authority-data": "abc"}}, "certificate-authority-data is not base64"),
        ({"cluster": {"certificate-authority-data": "abcd"}}, "holds no PEM certificate"),
        ({"cluster": {}}, "the certificate is not trusted"),
        ({"user": {"client-certificate-data": "abcd"}}, "must be unencrypted PEM"),
        ({"user": {"tokenFile": "gone"}}, "gone: No such file or directory"),
        ({"user": {"as": "someone"}}, '"as" is not supported'),
        ({"user": {"exec": {"command": "no-such-plugin", "installHint": "Get it."}}}, "not in PATH. Get it."),
        ({"user": {"exec": {"command": "sh", "args": ["-c", "echo log in >&2; exit 3"]}}}, "exit code 3: log in"),
        ({"user": {"exec": {"command": "echo", "args": ["{}"]}}}, "printed no valid ExecCredential"),
    ],
)
def test_invalid_kubeconfig_error_names_the_cause(cli, start_server, certificates, override, expected_error):
    url = start_server(make_api_handler(), certificates).url
    if isinstance(override, str):
        content = override
    elif override.keys() & {"cluster", "user"}:
        content = make_kubeconfig(url, **override)
    else:
        content = {**make_kubeconfig(url), **override}
    assert expected_error in cli.run_workflow(WAIT_FILE, "--kubeconfig", cli.write_file("config", content), code=1).err


def test_step_fails_on_refused_connection_and_non_api_server(cli, start_server):
    with reserve_refusing_port() as port:
        cli.write_file(".kube/config", make_kubeconfig(f"https://127.0.0.1:{port}"))
        assert (
            f"cannot connect to https://127.0.0.1:{port}: connection refused" in cli.run_workflow(WAIT_FILE, code=1).err
        )
    server = start_server(make_reply_handler("<html>"))
    cli.write_file(".kube/config", make_kubeconfig(server.url, user={"token": "not-in-the-clear"}))
    assert "does not answer like a Kubernetes API server" in cli.resume_run(code=1).err
    assert not any("Authorization" in recorded.headers for recorded in server.requests)


def test_merged_kubeconfigs_use_first_definition_and_its_directory(cli, start_server, certificates):
    server = start_server(make_api_handler(), certificates)
    second_config = make_kubeconfig(
        f"{server.url}/prefix/", {"certificate-authority": "ca.crt"}, {"token": "from-second-file"}, namespace="n"
    )
    first_config = {"current-context": "", "users": [{"name": "u", "user": {"tokenFile": "token"}}]}
    cli.write_file("one/token", "from-first-file\r\n")
    files = [
        cli.write_file("one/config", first_config),
        "absent",
        cli.write_file("two/config", json.dumps(second_config).encode("utf-16")),
    ]
    shutil.copy(certificates.ca, cli.dir / "two/ca.crt")
    cli.run_workflow(WAIT_FILE, env={"KUBECONFIG": ":".join(files)})
    recorded = list_job_requests(server)[0]
    assert (recorded.path, recorded.headers["Authorization"]) == (
        "/prefix/apis/batch/v1/namespaces/n/jobs/j",
        "Bearer from-first-file",
    )


def test_certificate_is_verified_against_tls_server_name(cli, start_api_server):
    start_api_server(**{"tls-server-name": "other.test"})
    assert "not valid for 'other.test'" in cli.run_workflow(WAIT_FILE, code=1).err
    start_api_server(**{"tls-server-name": PROXIED_HOST})
    cli.resume_run()
    assert cli.get_output("w")["namespace"] == "default"


def test_token_file_is_reloaded_after_401(cli, start_api_server):
    def send_job(request):
        cli.write_file(".kube/token", "new")
        return request.send_reply(
            COMPLETED_JOB, 200 if request.recorded.headers["Authorization"] == "Bearer new" else 401
        )

    cli.write_file(".kube/token", "old")
    server = start_api_server(make_api_handler(send_job), {"tokenFile": "token"})
    cli.run_workflow(WAIT_FILE)
    assert list_job_requests(server)[0].headers["Authorization"] == "Bearer old"


@pytest.mark.parametrize(
    ("expiry", "is_cached"), [("2999-01-01T00:00:00.5+01:00", True), ("2001-01-01T00:00:00Z", False)]
)
def test_exec_plugin_token_is_cached_until_expiry(cli, start_api_server, expiry, is_cached):
    credential_json = json.dumps({"status": {"token": "%s", "expirationTimestamp": expiry}})
    cli.write_file(
        ".kube/bin/login", f'#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" >> calls\nprintf \'{credential_json}\' "$1-$WHO"\n'
    )
    (cli.dir / ".kube/bin/login").chmod(0o755)
    plugin = {"apiVersion": "v9", "command": "bin/login", "args": ["for"], "env": [{"name": "WHO", "value": "me"}]}
    server = start_api_server(user={"exec": {**plugin, "provideClusterInfo": True}})
    cli.run_workflow(WAIT_FILE)
    assert {recorded.headers["Authorization"] for recorded in server.requests} == {"Bearer for-me"}
    assert (len(cli.read_lines("calls")) == 1) == is_cached
    exec_info = json.loads(cli.read_lines("calls")[0])
    assert exec_info["apiVersion"] == "v9"
    assert exec_info["spec"]["interactive"] is False
    assert exec_info["spec"]["cluster"]["server"] == server.url


def test_client_retries_after_429_503_disconnect_and_startup_403(cli, start_api_server):
    faults = [
        make_reply_handler("Too many requests", 429, {"Retry-After": "0.1"}),
        503,
        lambda request: request.send_raw_and_close(),
    ]
    start_api_server(
        make_api_handler(
            make_handler_sequence(*faults, 403, 403, 403, make_reply_handler(COMPLETED_JOB)),
            ready=make_reply_handler("", 500),
        )
    )
    cli.run_workflow(WAIT_FILE)


def test_lost_create_response_does_not_duplicate_the_job(cli, start_api_server):
    create = make_handler_sequence(
        lambda request: request.send_raw_and_close(), make_error_handler(409, "AlreadyExists")
    )
    server = start_api_server(
        make_api_handler(
            make_handler_sequence(make_error_handler(404, "NotFound"), make_reply_handler(COMPLETED_JOB)), create=create
        )
    )
    cli.run_workflow(CREATE_FILE)
    assert {recorded.json["metadata"]["name"] for recorded in server.requests if recorded.body} == {
        cli.get_output("w")["job_name"]
    }


def test_resume_attaches_after_sigkill_during_create(cli, start_api_server):
    create = make_handler_sequence(lambda request: request.wait_for_disconnect())
    server = start_api_server(
        make_api_handler(
            make_handler_sequence(make_error_handler(404, "NotFound"), make_reply_handler(COMPLETED_JOB)), create=create
        )
    )
    process = cli.start_command("run", cli.write_source(CREATE_FILE), "--run-id", "r")
    (post,) = wait_until(lambda: [recorded for recorded in server.requests if recorded.body])
    process.kill()
    cli.finish_command(process, -signal.SIGKILL)
    cli.resume_run()
    assert [recorded for recorded in server.requests if recorded.body] == [post]
    assert cli.get_output("w")["job_name"] == post.json["metadata"]["name"]


def create_orphaned_job(cli, start_api_server):
    """Send SIGTERM to a runner whose Job is running, and return the Job's name."""
    server = start_api_server(
        make_api_handler(
            make_handler_sequence(make_error_handler(404, "NotFound"), make_reply_handler(RUNNING_JOB)),
            create=make_reply_handler(RUNNING_JOB),
        )
    )
    process = cli.start_command("run", cli.write_source(CREATE_FILE), "--run-id", "r")
    wait_until(lambda: len(list_job_requests(server)) > 1)
    process.terminate()
    cli.finish_command(process, 143)
    return json.loads(cli.get_steps()["w"]["memo_json"])["job"]


def test_cancel_and_rewind_report_job_when_cluster_is_unreachable(cli, start_api_server):
    command = f"kubectl -n default delete job {create_orphaned_job(cli, start_api_server)}"
    initial_steps = cli.get_steps()
    with reserve_refusing_port() as port:
        cli.write_file(".kube/config", make_kubeconfig(f"https://127.0.0.1:{port}"))
        result = cli("cancel", "r", code=1)
    assert result.out == "run r cancelled\n" and command in result.err and "connection refused" in result.err
    (cli.dir / ".kube/config").unlink()
    error = cli.resume_run("--rewind", "w", code=1).err
    assert command in error and "nothing was rewound" in error
    assert cli.get_steps() == initial_steps and cli.get_run_statuses() == {"r": "failed"}
    assert command in cli.resume_run("--rewind", "w", "--force", code=1).err
    assert cli.get_steps()["w"]["memo_json"] is None


class TestCancelWithEachStore:
    @pytest.fixture
    def cli(self, cli_with_each_store):
        return cli_with_each_store

    def test_cancel_deletes_job_and_resume_creates_a_new_one(self, cli, start_api_server):
        name = create_orphaned_job(cli, start_api_server)
        server = start_api_server(
            make_api_handler(
                make_handler_sequence(
                    make_reply_handler(RUNNING_JOB),
                    make_reply_handler(RUNNING_JOB),
                    make_error_handler(404, "NotFound"),
                )
            )
        )
        cli("cancel", "r")
        assert [recorded.method for recorded in list_job_requests(server)] == ["GET", "DELETE", "GET"]
        assert cli.get_statuses() == {"w": "failed"} and cli.get_output("w")["job_name"] == name
        start_api_server(
            make_api_handler(
                make_handler_sequence(make_error_handler(404, "NotFound"), make_reply_handler(COMPLETED_JOB)),
                create=make_reply_handler(RUNNING_JOB),
            )
        )
        cli.resume_run()
        assert cli.get_output("w")["job_name"] != name

    def test_resume_attaches_after_cancel_against_another_cluster(self, cli, start_api_server):
        name = create_orphaned_job(cli, start_api_server)
        start_api_server(make_api_handler(make_error_handler(404, "NotFound")))
        assert f"has no Job default/{name}" in cli("cancel", "r").err
        assert cli.get_statuses() == {"w": "failed"}
        start_api_server()
        cli.resume_run()
        assert cli.get_output("w")["job_name"] == name


def test_terminating_job_has_unknown_outcome(cli, start_api_server):
    terminating_job = {
        **RUNNING_JOB,
        "metadata": {**RUNNING_JOB["metadata"], "deletionTimestamp": "2025-01-01T00:00:00Z"},
    }
    start_api_server(
        make_api_handler(
            make_handler_sequence(make_error_handler(404, "NotFound"), make_reply_handler(terminating_job)),
            create=make_error_handler(409, "AlreadyExists"),
        )
    )
    assert "outcome unknown" in cli.run_workflow(CREATE_FILE, code=1).err


def test_watch_continues_from_bookmark_and_relists_after_410(cli, start_api_server):
    job_completed = threading.Event()

    def make_watch_handler(event_type, body):
        return lambda request: request.send_chunked_reply(
            [json.dumps({"type": event_type, "object": body}).encode() + b"\n"]
        )

    def send_expired_error(request):
        job_completed.set()  # the Job completes without a watch event
        make_watch_handler("ERROR", {"kind": "Status", "code": 410})(request)

    watch = make_handler_sequence(
        make_watch_handler("BOOKMARK", RUNNING_JOB), send_expired_error, lambda request: request.wait_for_disconnect()
    )
    server = start_api_server(
        make_api_handler(
            lambda request: request.send_reply(COMPLETED_JOB if job_completed.is_set() else RUNNING_JOB), watch
        )
    )
    cli.run_workflow(WAIT_FILE)
    watches = [recorded for recorded in server.requests if "watch" in recorded.query and recorded.path.endswith("jobs")]
    assert [recorded.query["resourceVersion"] for recorded in watches[:2]] == ["7", "8"]


def test_step_timeout_interrupts_request_to_unresponsive_server(cli, start_api_server):
    start_api_server(lambda request: request.wait_for_disconnect())
    assert (
        "timed out after 0.2s"
        in cli.run_workflow(make_workflow_file({**CREATE_FILE["workflows"][0]["steps"][0], "timeout": 0.2}), code=1).err
    )


def test_namespace_is_validated_and_job_name_is_url_encoded(cli, start_api_server):
    server = start_api_server()
    assert '"../x" is not a valid namespace' in cli.run_workflow(WAIT_FILE, "--namespace", "../x", code=1).err
    cli(
        "run",
        cli.write_source(make_workflow_file({"name": "w", "type": "k8s_job_wait", "params": {"job_name": "a/b?c"}})),
    )
    assert {recorded.target.rpartition("/jobs/")[2] for recorded in list_job_requests(server)} == {"a%2Fb%3Fc"}


def test_kubeconfig_variable_overrides_the_service_account(cli, monkeypatch):
    for name, text in {"token": "t", "ca.crt": "c", "namespace": "pod-namespace"}.items():
        cli.write_file(f"account/{name}", text)
    monkeypatch.setattr(config, "SERVICE_ACCOUNT_DIRECTORY", str(cli.dir / "account"))
    monkeypatch.setattr(config, "SERVICE_ACCOUNT_TOKEN", str(cli.dir / "account/token"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "pod.test")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    monkeypatch.setenv("KUBECONFIG", "")
    assert config.load_cluster(None).server == "https://pod.test:443"
    monkeypatch.setenv("KUBECONFIG", str(cli.dir / "config"))
    with pytest.raises(StepError, match="KUBECONFIG names no file that exists"):
        config.load_cluster(None)
    cli.write_file("config", make_kubeconfig("https://listed.test"))
    assert config.load_cluster(None).server == "https://listed.test"


def test_intermediate_certificate_can_be_the_authority(cli, start_server):
    chain = Certificates(cli.dir)
    intermediate = cli.dir / "intermediate"
    intermediate_key = cli.dir / "intermediate-key"
    chain.issue_certificate(
        "Intermediate", intermediate, intermediate_key, "-CA", chain.ca, "-CAkey", cli.dir / "ca-key"
    )
    signing = ["-CA", intermediate, "-CAkey", intermediate_key, "-addext", "subjectAltName=IP:127.0.0.1"]
    chain.issue_certificate("Server", chain.cert, chain.key, *signing)
    cli.write_file(
        ".kube/config",
        make_kubeconfig(start_server(make_api_handler(), chain).url, {"certificate-authority": str(intermediate)}),
    )
    cli.run_workflow(WAIT_FILE)


def test_plugin_stderr_is_shown_while_the_plugin_waits(cli, start_api_server):
    script = """echo enter code ABCD >&2; until [ -e done ]; do sleep 0.05; done; echo '{"status":{"token":"t"}}'"""
    start_api_server(user={"exec": {"command": "sh", "args": ["-c", script]}})
    with open(cli.dir / "stderr", "w") as stderr:
        process = cli.start_command("run", cli.write_source(WAIT_FILE), stderr=stderr)
    try:
        wait_until(lambda: "enter code ABCD" in cli.read_file("stderr"))
    finally:
        cli.write_file("done", "")
    cli.finish_command(process)


def make_pod(name="p", owner_uid="u", state="terminated"):
    owner = {"name": "j", "uid": owner_uid, "controller": True}
    metadata = {"name": name, "namespace": "default", "uid": name, "creationTimestamp": name}
    container = {"name": "worker", "state": {state: {"exitCode": 0}}}
    return {
        "metadata": {**metadata, "ownerReferences": [owner]},
        "spec": {"containers": [{"name": "worker"}]},
        "status": {"phase": "Succeeded" if state == "terminated" else "Running", "containerStatuses": [container]},
    }


def make_pod_api(list_pods, send_log, **handlers):
    """Like `make_api_handler`, with pods: `list_pods(selector)` returns them, and `send_log` handles log requests."""
    default_handler = make_api_handler(**handlers)

    def handle_request(request):
        recorded = request.recorded
        if recorded.path.endswith("/log"):
            return send_log(request)
        if recorded.path.endswith("/pods") and "watch" not in recorded.query:
            return request.send_reply({**EMPTY_LIST, "items": list_pods(recorded.query.get("labelSelector"))})
        return default_handler(request)

    return handle_request


def make_wait_workflow(**params):
    return make_workflow_file({"name": "w", "type": "k8s_job_wait", "params": {"job_name": "j", **params}})


def test_pods_are_listed_with_manual_selector(cli, start_api_server):
    expressions = [{"key": "tier", "operator": "In", "values": ["a", "b"]}, {"key": "x", "operator": "DoesNotExist"}]
    spec = {"manualSelector": True, "selector": {"matchLabels": {"app": "etl"}, "matchExpressions": expressions}}

    def list_pods(selector):
        return [make_pod("p"), make_pod("q", "other")] if selector == "app=etl,tier in (a,b),!x" else []

    start_api_server(
        make_pod_api(
            list_pods,
            lambda request: request.send_reply(request.recorded.path),
            job=make_reply_handler({**COMPLETED_JOB, "spec": spec}),
        )
    )
    assert "is gone" not in cli.run_workflow(make_wait_workflow()).err
    assert cli.get_output("w")["logs"].endswith("/pods/p/log")


def test_log_keeps_bytes_that_are_not_utf8(cli, start_api_server):
    start_api_server(make_pod_api(lambda selector: [make_pod()], make_reply_handler(b"\x80" * 20 + b"caf\xe9")))
    cli.run_workflow(make_wait_workflow(log_bytes=10))
    assert cli.get_output("w")["logs"].encode(errors="surrogateescape") == b"\x80" * 3 + b"caf\xe9"


def test_live_log_shows_each_line_once_after_a_reconnect_to_a_node_with_a_utc_offset(cli, start_api_server):
    times = ["00.100000000", "00.500000000", "00.500000000", "01.000000000"]
    lines = [f"2026-01-01T08:00:{time}+08:00 line{index}\n" for index, time in enumerate(times)]
    has_reconnected = threading.Event()

    def send_log(request):
        since_time = request.recorded.query.get("sinceTime")
        if since_time is None:
            return request.send_reply("".join(lines[:2]))
        has_reconnected.set()
        return request.send_reply("".join(lines) if since_time <= "2026-01-01T00:00:01Z" else "")

    def send_job(request):
        request.send_reply(COMPLETED_JOB if has_reconnected.is_set() else RUNNING_JOB)

    start_api_server(
        make_pod_api(
            lambda selector: [make_pod(state="running")], send_log, job=send_job, watch=make_reply_handler("", 500)
        )
    )
    cli.run_workflow(make_wait_workflow(), "--verbose", "--callback", "jsonl://events")
    events = [json.loads(line) for line in cli.read_lines("events")]
    output_text = "".join(event["data"]["text"] for event in events if event["event_type"] == "step_progress")
    assert output_text.split() == ["line0", "line1", "line2", "line3"]


def test_job_with_invalid_utf8_in_an_argument_is_not_created(cli, start_api_server, start_server):
    source = start_server(make_reply_handler(b"caf\xe9"))
    server = start_api_server(make_api_handler(make_error_handler(404, "NotFound")))
    job = {"name": "w", "type": "k8s_job", "params": {"image": "i", "command": ["rm"], "args": ["{{ get.body }}"]}}
    assert (
        "args holds bytes that are not UTF-8"
        in cli.run_workflow(make_workflow_file(make_http_step("get", source.url), job), code=1).err
    )
    assert not any(recorded.body for recorded in server.requests)


def test_optional_artifact_is_searched_for_in_every_running_pod(cli, start_api_server):
    pods = [make_pod(f"p{index}", state="running") for index in range(25)]
    for pod in pods:
        pod["status"]["containerStatuses"][0]["ready"] = True
    default_handler = make_pod_api(lambda selector: pods, None)
    server = start_api_server(
        lambda request: request.send_reply(status=404) if "/exec" in request.path else default_handler(request)
    )
    artifacts = {"report": {"path": "/out/report", "source": "k8s", "optional": True}}
    cli.run_workflow(make_workflow_file({"name": "load", "type": "load_artifact", "artifacts": artifacts}))
    assert len([recorded for recorded in server.requests if recorded.path.endswith("/exec")]) == len(pods)


def test_watch_start_at_thread_limit_raises_eagain_and_registers_nothing(monkeypatch):
    def fail_thread_start(thread):
        raise RuntimeError("can't start new thread")

    watcher = Watcher(None, "default")
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", fail_thread_start)
        with pytest.raises(StepError) as raised, watcher.subscribe_to_job("j"):
            pass
    assert raised.value.__cause__.errno == errno.EAGAIN
    assert not watcher.watched_resources and not watcher.subscriptions


def test_cancelled_semaphore_waiter_does_not_consume_a_permit():
    semaphore = CancellableSemaphore()
    cancelled_token = CancellationToken()
    cancelled_token.cancel(Cancelled("cancelled"))
    acquired = threading.Event()

    def acquire_permit():
        with semaphore.acquire_permit(CancellationToken()):
            acquired.set()

    with semaphore.acquire_permit(CancellationToken()):
        with pytest.raises(Cancelled), semaphore.acquire_permit(cancelled_token):
            pass
        threading.Thread(target=acquire_permit, daemon=True).start()
        assert not acquired.is_set()
    assert acquired.wait(60)
