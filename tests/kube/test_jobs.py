"""The lifecycle of a Job. These tests need only the control plane."""

import json
import signal
import subprocess

import pytest
from cluster import BUSYBOX_IMAGE, UNSCHEDULABLE_POD_SPEC
from jobs import (
    build_callback_flags,
    grant_permissions,
    make_job_step,
    make_pending_job_step,
    start_run,
    wait_for_cluster,
    wait_for_job_created,
    wait_for_pending_pod,
)

from support.builders import make_shell_step, make_workflow_file

HANDLERS = {
    "rescue": [make_shell_step("recover", "echo rescue >> handlers")],
    "always": [make_shell_step("cleanup", "echo always >> handlers")],
}


def interrupt_run(cli, content, signal_number, *arguments):
    """Start a run, send it `signal_number` once its first Job exists, and return its result."""
    process = start_run(cli, content, *build_callback_flags(cli), *arguments)
    wait_for_job_created(cli)
    process.send_signal(signal_number)
    return cli.finish_command(process, -9 if signal_number == signal.SIGKILL else 128 + signal_number)


def test_all_params_appear_in_created_job(cli, kube):
    kube.create_object("serviceaccounts", "builder")
    params = {
        "command": "run",
        "args": ["--count", 3],
        "env": {"COUNT": 3, "ON": True, "LIST": "{{ [1, 2] | to_json }}"},
        "secrets": "keys",
        "image_pull_policy": "Never",
        "volumes": [
            {"name": "a", "pvc": "claim", "mount": "/a", "type": "pvc"},
            {"name": "b", "config_map": "settings", "mount": "/b", "read_only": "true"},
            {"name": "c", "secret": "keys"},
            {"name": "d", "mount": "/d"},
        ],
        "init_containers": [{"name": "first", "image": "one", "volume_mounts": [{"name": "d", "mount_path": "/in"}]}],
        "resources": {"requests": {"cpu": 0.5}, "limits": {"memory": "1Gi"}},
        "affinity": {"pod_affinity": {"required": {"topology_key": "zone", "match_labels": {"version": 2}}}},
        "service_account": "builder",
        "backoff_limit": "2",
        "ttl_seconds": 600,
        "name_prefix": "Night_Shift",
        "pod_spec": {**UNSCHEDULABLE_POD_SPEC, "containers": [{"name": "worker", "workingDir": "/d"}]},
    }
    process = start_run(cli, make_workflow_file(make_job_step("Büild it!", params=params)), *build_callback_flags(cli))
    kube.finish_pod(wait_for_pending_pod(kube))
    cli.finish_command(process)

    (created_job,) = kube.list_objects("jobs")
    name = created_job["metadata"]["name"]
    pod = created_job["spec"]["template"]["spec"]
    (worker,) = pod["containers"]
    (init_container,) = pod["initContainers"]
    labels = {"app": "markov", "markov/run-id": "r", "markov/workflow": "main", "markov/step": "B-ild-it"}
    assert name.startswith("night-shift-r-b-ild-it-")
    assert created_job["metadata"]["labels"] == labels
    assert labels.items() <= kube.list_objects("pods", f"job-name={name}")[0]["metadata"]["labels"].items()
    assert (created_job["spec"]["backoffLimit"], created_job["spec"]["ttlSecondsAfterFinished"]) == (2, 600)
    assert (pod["restartPolicy"], pod["serviceAccountName"]) == ("Never", "builder")
    assert (worker["name"], worker["command"], worker["args"]) == ("worker", ["run"], ["--count", "3"])
    assert (worker["imagePullPolicy"], worker["workingDir"]) == ("Never", "/d")
    env = {variable["name"]: variable["value"] for variable in worker["env"]}
    assert len(env.pop("MARKOV_IDEMPOTENCY_KEY")) == 32
    assert env == {"MARKOV_RUN_ID": "r", "MARKOV_STEP": "Büild it!", "COUNT": "3", "ON": "true", "LIST": "[1,2]"}
    assert worker["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert worker["resources"] == {"requests": {"cpu": "500m"}, "limits": {"memory": "1Gi"}}
    mounts = [(mount["name"], mount["mountPath"], mount.get("readOnly")) for mount in worker["volumeMounts"]]
    assert mounts == [("a", "/a", None), ("b", "/b", True), ("d", "/d", None)]
    pvc_volume, config_map_volume, secret_volume, empty_volume = pod["volumes"]
    assert (
        pvc_volume["persistentVolumeClaim"]["claimName"] == "claim"
        and config_map_volume["configMap"]["name"] == "settings"
    )
    assert secret_volume["secret"]["secretName"] == "keys" and empty_volume["emptyDir"] == {}
    assert (init_container["imagePullPolicy"], init_container["volumeMounts"]) == (
        "IfNotPresent",
        [{"name": "d", "mountPath": "/in"}],
    )
    assert pod["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] == [
        {"topologyKey": "zone", "labelSelector": {"matchLabels": {"version": "2"}}}
    ]
    assert cli.get_output("Büild it!") == {"job_name": name, "namespace": kube.name, "logs": "", "exit_code": 0}
    (event,) = (event for event in map(json.loads, cli.read_lines("events")) if event["event_type"] == "job_created")
    assert (event["job_name"], event["namespace"], event["pod_selector"]) == (name, kube.name, f"job-name={name}")


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_resume_attaches_to_job_that_finished_without_runner(cli, kube, signal_number):
    interrupt_run(cli, make_workflow_file(make_pending_job_step(ignore_errors=True), **HANDLERS), signal_number)
    assert cli.get_statuses() == {"work": "running"} and cli.read_lines("handlers") == []
    kube.finish_pod(wait_for_pending_pod(kube), exit_code=3)
    cli.resume_run()
    assert kube.list_names("jobs") == [cli.get_output("work")["job_name"]]
    assert cli.get_output("work")["exit_code"] == 3


def test_retry_resume_and_rewind_each_create_a_new_job(cli, kube):
    step = make_pending_job_step(retry={"attempts": 2, "delay": 0}, failed_when="result.exit_code != 7")
    process = start_run(cli, make_workflow_file(step))
    for exit_code in (0, 1):
        kube.finish_pod(wait_for_pending_pod(kube), exit_code)
    cli.finish_command(process, 1)
    for arguments in ([], ["--rewind", "work"]):
        process = cli.start_command("resume", "r", *arguments)
        kube.finish_pod(wait_for_pending_pod(kube), 7)
        cli.finish_command(process)
    assert len(kube.list_names("jobs")) == 4


def test_deleted_job_has_unknown_outcome(cli, kube):
    interrupt_run(cli, make_workflow_file(make_pending_job_step()), signal.SIGTERM)
    (first,) = kube.list_names("jobs")
    kube.delete_objects("jobs", first)
    assert "outcome unknown" in cli.resume_run(code=1).err
    process = cli.start_command("resume", "r", *build_callback_flags(cli))
    wait_for_job_created(cli, 2)
    (second,) = kube.list_names("jobs")
    assert second != first
    kube.delete_objects("jobs", second)
    assert "outcome unknown" in cli.finish_command(process, 1).err


def test_at_most_once_step_attaches_but_creates_no_second_job(cli, kube):
    interrupt_run(cli, make_workflow_file(make_pending_job_step(at_most_once=True)), signal.SIGTERM)
    kube.finish_pod(wait_for_pending_pod(kube), exit_code=3)
    assert "exit code 3" in cli.resume_run(code=1).err
    assert "--force" in cli.resume_run(code=1).err
    assert len(kube.list_names("jobs")) == 1


@pytest.mark.parametrize("stop_method", ["ctrl-c", "cancel"])
def test_sigint_and_cancel_delete_the_job(cli, kube, stop_method):
    process = start_run(cli, make_workflow_file(make_pending_job_step(), **HANDLERS))
    wait_for_pending_pod(kube)
    if stop_method == "ctrl-c":
        process.send_signal(signal.SIGINT)
    else:
        cli("cancel", "r")
    cli.finish_command(process, 130 if stop_method == "ctrl-c" else 1)
    assert kube.list_objects("jobs") == kube.list_objects("pods") == []
    assert cli.get_statuses()["work"] == "failed" and cli.read_lines("handlers") == ["rescue", "always"]


@pytest.mark.parametrize("stop_method", ["ctrl-c", "cancel"])
def test_sigint_and_cancel_wait_for_pod_that_outlives_its_job(cli, kube, stop_method):
    process = start_run(cli, make_workflow_file(make_pending_job_step()), *build_callback_flags(cli))
    wait_for_job_created(cli)
    pod = wait_for_pending_pod(kube)
    owner = {**pod["metadata"]["ownerReferences"][0], "blockOwnerDeletion": False}
    kube.patch_metadata(pod, ownerReferences=[owner], finalizers=["example.com/hold"])
    if stop_method == "ctrl-c":
        process.send_signal(signal.SIGINT)
    else:
        process.terminate()
        cli.finish_command(process, 143)
        process = cli.start_command("cancel", "r")
    wait_for_cluster(lambda: not kube.list_objects("jobs"))
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(timeout=1)
    kube.patch_metadata(pod, finalizers=None)
    cli.finish_command(process, 130 if stop_method == "ctrl-c" else 0)


@pytest.mark.parametrize(("counted_exit_code", "surplus_exit_code"), [(3, 0), (0, 143), (3, 143)])
def test_surplus_pod_does_not_determine_exit_code(cli, kube, counted_exit_code, surplus_exit_code):
    process = start_run(cli, make_workflow_file(make_pending_job_step(ignore_errors=True)))
    pod = wait_for_pending_pod(kube)
    # The Job controller does not count a pod that has another owner, so this simulates a deleted surplus pod.
    uid = kube.list_objects("serviceaccounts")[0]["metadata"]["uid"]
    owner = {"apiVersion": "v1", "kind": "ServiceAccount", "name": "default", "uid": uid, "controller": True}
    metadata = {"labels": pod["metadata"]["labels"], "ownerReferences": [owner], "finalizers": ["example.com/hold"]}
    surplus_pod = kube.create_object("pods", "a-surplus", metadata=metadata, spec=pod["spec"])
    kube.finish_pod(surplus_pod, surplus_exit_code)
    kube.delete_objects("pods", "a-surplus")
    kube.finish_pod(pod, counted_exit_code)
    cli.finish_command(process)
    kube.patch_metadata(surplus_pod, finalizers=None)
    assert cli.get_output("work")["exit_code"] == counted_exit_code


def test_error_message_reports_oom_kill(cli, kube):
    process = start_run(cli, make_workflow_file(make_pending_job_step()))
    kube.finish_pod(wait_for_pending_pod(kube), 137, reason="OOMKilled")
    assert "ran out of memory and ended with exit code 137" in cli.finish_command(process, 1).err


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_cancel_deletes_orphaned_jobs(cli, kube, signal_number):
    call = {"name": "call", "workflow": "inner", "for_each": ["a", "b"], "for_each_key": ".", "as": "n"}
    workflow_file = make_workflow_file(
        call, workflows=[{"name": "inner", "steps": [make_pending_job_step()]}], **HANDLERS
    )
    flags = [*grant_permissions(kube), "--namespace", kube.name]
    process = start_run(cli, workflow_file, *build_callback_flags(cli), *flags)
    wait_for_job_created(cli, 2)
    wait_for_cluster(lambda: len(kube.list_pending_pods()) == 2)
    process.send_signal(signal_number)
    cli.finish_command(process, None)
    first = kube.list_names("jobs")
    cli("cancel", "r", "--drain")
    assert kube.list_names("jobs") == first
    result = cli("cancel", "r", env={"KUBECONFIG": "none"}, cwd=cli.dir / "src")
    assert kube.list_objects("jobs") == kube.list_objects("pods") == [] and all(name in result.err for name in first)
    assert set(cli.get_run_statuses().values()) == {"failed"} and cli.read_lines("handlers") == []
    row = cli.get_steps("r-call-a")["work"]
    assert row["status"] == "failed" and row["error"].startswith("cancelled by ")
    assert cli.get_output("work", "r-call-a")["job_name"] in first
    process = cli.start_command("resume", "r")
    for pod in wait_for_cluster(lambda: len(pods := kube.list_pending_pods()) == 2 and pods):
        kube.finish_pod(pod)
    cli.finish_command(process)
    assert len({*first, *kube.list_names("jobs")}) == 4


def test_cancel_preserves_outcome_of_finished_job(cli, kube):
    interrupt_run(cli, make_workflow_file(make_pending_job_step(at_most_once=True)), signal.SIGTERM)
    kube.finish_pod(wait_for_pending_pod(kube))
    wait_for_cluster(lambda: kube.list_objects("jobs")[0]["status"].get("completionTime"))
    cli("cancel", "r")
    cli.resume_run()
    assert kube.list_names("jobs") == [cli.get_output("work")["job_name"]]


def test_forbidden_delete_fails_cancel_and_rewind(cli, kube):
    interrupt_run(
        cli, make_workflow_file(make_pending_job_step()), signal.SIGTERM, *grant_permissions(kube, jobs="create get")
    )
    (name,) = kube.list_names("jobs")
    command = f"kubectl --kubeconfig {cli.dir}/tester.kubeconfig -n {kube.name} delete job {name}"
    for result in (cli("cancel", "r", code=1), cli.resume_run("--rewind", "work", code=1)):
        assert command in result.err and 'cannot delete resource "jobs"' in result.err
    grant_permissions(kube)
    wait_for_cluster(lambda: cli("cancel", "r", code=None).code == 0)
    assert kube.list_objects("jobs") == []


def test_rewind_deletes_previous_job_before_creating_another(cli, kube):
    interrupt_run(cli, make_workflow_file(make_shell_step("first", "true"), make_pending_job_step()), signal.SIGKILL)
    (old_job_name,) = kube.list_names("jobs")
    assert f"the rewind stops Job {kube.name}/{old_job_name}" in cli.resume_run("--rewind", "first", "--dry-run").out
    cli.write_file("src/new", "")
    assert "strict refuses" in cli.resume_run("--rewind", "first", "--source-integrity", "strict", code=1).err
    assert kube.list_names("jobs") == [old_job_name]
    assert_resume_replaces_job(cli, kube, old_job_name, "--rewind", "first")


def test_restarted_handler_deletes_its_previous_job(cli, kube):
    interrupt_run(
        cli, make_workflow_file(make_shell_step("first", "true"), always=[make_pending_job_step()]), signal.SIGTERM
    )
    assert_resume_replaces_job(cli, kube, *kube.list_names("jobs"))


def assert_resume_replaces_job(cli, kube, old_job_name, *arguments):
    wait_for_pending_pod(kube)
    process = cli.start_command("resume", "r", *build_callback_flags(cli), *arguments)
    wait_for_job_created(cli, 2)
    (new_job_name,) = kube.list_names("jobs")
    assert new_job_name != old_job_name and kube.list_objects("pods", f"job-name={old_job_name}") == []
    kube.finish_pod(wait_for_pending_pod(kube))
    assert f"deleted Job {kube.name}/{old_job_name}" in cli.finish_command(process).err


def test_step_polls_without_watch_and_event_permissions(cli, kube):
    process = start_run(
        cli,
        make_workflow_file(make_pending_job_step()),
        *grant_permissions(kube, jobs="create get", pods="list", events=""),
    )
    kube.finish_pod(wait_for_pending_pod(kube))
    cli.finish_command(process)


def test_resume_attaches_to_job_after_forbidden_delete(cli, kube):
    user = grant_permissions(kube, jobs="create get list watch")
    result = interrupt_run(cli, make_workflow_file(make_pending_job_step()), signal.SIGINT, *user)
    assert "could not be deleted" in result.err and 'cannot delete resource "jobs"' in result.err
    kube.finish_pod(wait_for_pending_pod(kube))
    cli.resume_run(*user)
    assert len(kube.list_names("jobs")) == 1


def test_missing_permission_is_reported_and_resume_reuses_the_job(cli, kube):
    result = cli.run_workflow(
        make_workflow_file(make_pending_job_step()), *grant_permissions(kube, jobs="get", pods="", pods_log=""), code=1
    )
    assert (
        f'User "tester" cannot create resource "jobs" in API group "batch" in the namespace "{kube.name}"' in result.err
    )
    assert 'cannot list resource "pods"' in cli.resume_run(*grant_permissions(kube, pods="", pods_log=""), code=1).err
    kube.finish_pod(wait_for_pending_pod(kube))
    assert 'cannot get resource "pods/log"' in cli.resume_run(*grant_permissions(kube, pods_log=""), code=1).err
    cli.resume_run(*grant_permissions(kube))
    assert len(kube.list_names("jobs")) == 1


@pytest.mark.parametrize(
    ("params", "expected_error"),
    [
        ({"pod_spec": {"tolerashuns": []}}, 'unknown field "spec.template.spec.tolerashuns"'),
        ({"resources": {"limits": {"memory": "lots"}}}, "quantities must match"),
        ({"volumes": [{"name": "Not_Valid"}]}, 'volumes[0].name: Invalid value: "Not_Valid"'),
        ({"namespace": "nowhere"}, 'namespaces "nowhere" not found'),
    ],
)
def test_rejected_job_error_includes_server_message(cli, kube, params, expected_error):
    assert expected_error in cli.run_workflow(make_workflow_file(make_job_step("work", params=params)), code=1).err


def test_namespace_precedence_is_step_then_flag_then_file(cli, kube):
    def run_and_get_error(step, *arguments):
        return cli("run", cli.write_source(make_workflow_file(step, namespace="of-file")), *arguments, code=1).err

    assert '"of-step" not found' in run_and_get_error(
        make_pending_job_step(params={"namespace": "of-step"}), "--namespace", "of-flag"
    )
    assert '"of-flag" not found' in run_and_get_error(make_pending_job_step(), "--namespace", "of-flag")
    assert (
        '"of-file" not found'
        in cli.run_workflow(make_workflow_file(make_pending_job_step(), namespace="of-file"), code=1).err
    )
    process = cli.start_command("resume", "r", "--namespace", kube.name)
    kube.finish_pod(wait_for_pending_pod(kube))
    cli.finish_command(process)


def test_exceeded_job_quota_fails_the_step(cli, kube):
    kube.create_object("resourcequotas", "none", spec={"hard": {"count/jobs.batch": "0"}})
    wait_for_cluster(lambda: kube.list_objects("resourcequotas")[0]["status"].get("used"))
    assert "exceeded quota" in cli.run_workflow(make_workflow_file(make_pending_job_step()), code=1).err


def test_start_timeout_does_not_apply_to_pod_waiting_for_capacity(cli, kube):
    kube.create_object("resourcequotas", "none", spec={"hard": {"pods": "0"}})
    wait_for_cluster(lambda: kube.list_objects("resourcequotas")[0]["status"].get("used"))
    process = start_run(cli, make_workflow_file(make_pending_job_step(params={"start_timeout": "1ms"})))
    assert any("waits: " in line and "exceeded quota" in line for line in process.stderr)
    kube.delete_objects("resourcequotas", "none")
    assert any("waits: Unschedulable" in line for line in process.stderr)
    kube.finish_pod(wait_for_pending_pod(kube))
    cli.finish_command(process)


def test_missing_service_account_fails_after_start_timeout(cli, kube):
    result = cli.run_workflow(
        make_workflow_file(make_pending_job_step(params={"service_account": "ghost", "start_timeout": 1})), code=1
    )
    warning, error = (line for line in result.err.splitlines() if line.startswith(("warning", "run r failed")))
    assert 'serviceaccount "ghost" not found' in warning and 'serviceaccount "ghost" not found' in error
    assert kube.list_objects("jobs") == []


def test_concurrent_jobs_share_one_watch(cli, kube):
    wait_for_cluster(lambda: kube.cluster.count_job_watches() == 0)
    process = start_run(
        cli, make_workflow_file(make_pending_job_step(for_each="20 | seq", concurrency=20, **{"as": "n"})), "--quiet"
    )
    pods = wait_for_cluster(lambda: len(pods := kube.list_pending_pods()) == 20 and pods)
    assert wait_for_cluster(kube.cluster.count_job_watches) == 1
    for pod in pods:
        kube.finish_pod(pod)
    warnings = cli.finish_command(process).err.splitlines()
    assert len(warnings) == len({line.partition(" waits: ")[2] for line in warnings})


def create_external_job(kube, name, **spec):
    containers = [{"name": "main", "image": BUSYBOX_IMAGE}]
    template = {"spec": {"restartPolicy": "Never", "containers": containers, **UNSCHEDULABLE_POD_SPEC}}
    kube.create_object("jobs", name, spec={"backoffLimit": 0, "template": template, **spec})


def make_job_wait_step(name, **params):
    return {"name": name, "type": "k8s_job_wait", "params": {"job_name": name, **params}, "ignore_errors": True}


def test_job_wait_completes_for_late_job_with_zero_ttl(cli, kube):
    wait_for_cluster(lambda: kube.cluster.count_job_watches() == 0)
    process = start_run(cli, make_workflow_file(make_job_wait_step("late")), *build_callback_flags(cli))
    wait_for_cluster(kube.cluster.count_job_watches)
    create_external_job(kube, "late", ttlSecondsAfterFinished=0)
    wait_for_job_created(cli)
    kube.finish_pod(wait_for_pending_pod(kube))
    cli.finish_command(process)
    assert cli.get_output("late") == {"job_name": "late", "namespace": kube.name, "status": "completed", "logs": ""}


def test_job_wait_reports_status_and_does_not_delete_the_job(cli, kube):
    create_external_job(kube, "bad")
    kube.finish_pod(wait_for_pending_pod(kube), exit_code=9)
    create_external_job(kube, "slow")
    cli.run_workflow(
        make_workflow_file(
            make_job_wait_step("bad"), make_job_wait_step("slow", timeout=6), make_job_wait_step("absent", timeout=0.5)
        )
    )
    bad, slow, absent = map(cli.get_output, ("bad", "slow", "absent"))
    assert bad["status"] == "failed" and 'container "main" ended with exit code 9' in bad["error"]
    assert slow["status"] == "pending" and f"timed out after 6s: Job {kube.name}/slow is still pending" in slow["error"]
    assert absent["status"] == "pending" and "has not appeared" in absent["error"]
    assert kube.list_names("jobs") == ["bad", "slow"]


def test_multi_pod_job_failure_reports_the_failed_pod(cli, kube):
    create_external_job(kube, "parallel", completions=2)
    for exit_code in (0, 9):
        kube.finish_pod(wait_for_pending_pod(kube), exit_code)
    cli.run_workflow(make_workflow_file(make_job_wait_step("parallel")))
    assert "ended with exit code 9" in cli.get_output("parallel")["error"]


def test_server_accepts_each_credential_type(cli, kube):
    cluster = kube.cluster
    pki = cluster.state_directory / "pki"
    create_external_job(kube, "done")
    kube.finish_pod(wait_for_pending_pod(kube))
    cli.write_file("token", cluster.token + "\n")
    certificate = {"clientCertificateData": (pki / "admin.crt").read_text()}
    cli.write_file(
        "credential", json.dumps({"status": {**certificate, "clientKeyData": (pki / "admin.key").read_text()}})
    )
    tls_settings = {"certificate-authority": str(pki / "ca.crt")}
    for server, user in [
        (tls_settings, {"tokenFile": "token"}),
        ({**tls_settings, "tls-server-name": "kubernetes.default.svc"}, {"token": cluster.token}),
        (tls_settings, {"client-certificate": str(pki / "admin.crt"), "client-key": str(pki / "admin.key")}),
        ({"insecure-skip-tls-verify": True}, {"exec": {"command": "cat", "args": ["credential"]}}),
        (tls_settings, {"token": "wrong"}),
    ]:
        config = cluster.read_kubeconfig("token")
        config["clusters"][0]["cluster"] = {"server": cluster.server, **server}
        config["users"][0]["user"] = user
        flags = ["--kubeconfig", cli.write_file("config", config), "--namespace", kube.name]
        step = {**make_job_wait_step("done"), "ignore_errors": False}
        result = cli("run", cli.write_source(make_workflow_file(step)), *flags, code=int(user == {"token": "wrong"}))
    assert "does not accept the credentials" in result.err
