"""Step builders and wait functions for the cluster tests."""

import functools

from cluster import BUSYBOX_IMAGE, UNSCHEDULABLE_POD_SPEC

from support.harness import wait_until

DEFAULT_PERMISSIONS = {
    "jobs": "create get list watch delete",
    "pods": "list watch",
    "pods/log": "get",
    "events": "list",
}
# Each poll costs the API server a TLS handshake, and its controllers can lag by a minute.
wait_for_cluster = functools.partial(wait_until, timeout=240, interval=0.1)


def make_job_step(name, script=None, params=None, **keys):
    command = {"command": ["sh", "-c", script]} if script else {}
    return {"name": name, "type": "k8s_job", "params": {"image": BUSYBOX_IMAGE, **command, **(params or {})}, **keys}


def make_pending_job_step(name="work", params=None, **keys):
    """Return a k8s_job step whose pod stays Pending until the test calls `finish_pod`."""
    return make_job_step(name, params={"pod_spec": UNSCHEDULABLE_POD_SPEC, **(params or {})}, **keys)


def make_mount_params(directory, grace_period_seconds=1):
    """Return params that mount the host's `directory` at /shared, and set the termination grace period."""
    worker = {"name": "worker", "volumeMounts": [{"name": "shared", "mountPath": "/shared"}]}
    volume = {"name": "shared", "hostPath": {"path": str(directory)}}
    return {
        "pod_spec": {"containers": [worker], "volumes": [volume], "terminationGracePeriodSeconds": grace_period_seconds}
    }


def start_run(cli, content, *arguments, **options):
    return cli.start_command("run", cli.write_source(content), "--run-id", "r", *arguments, **options)


def wait_for_pending_pod(kube):
    return wait_for_cluster(kube.list_pending_pods, "a pending pod")[0]


def wait_for_text(cli, name, text):
    wait_for_cluster(lambda: text in "\n".join(cli.read_lines(name)), f"{text!r} in {name}")


def wait_for_job_created(cli, count=1):
    """Wait for `count` job_created events in total. The run must have the flags of `build_callback_flags`."""
    wait_for_cluster(lambda: sum('"job_created"' in line for line in cli.read_lines("events")) >= count, "job_created")


def build_callback_flags(cli):
    return "--callback", f"jsonl://{cli.dir}/events"


def grant_permissions(kube, **overrides):
    """Grant the user "tester" DEFAULT_PERMISSIONS with `overrides`. Returns the flags that select that user."""
    permissions = {**DEFAULT_PERMISSIONS, **{name.replace("_", "/"): verbs for name, verbs in overrides.items()}}
    rules = [
        {"apiGroups": ["", "batch"], "resources": [resource], "verbs": verbs.split()}
        for resource, verbs in permissions.items()
        if verbs
    ]
    name = f"tester-{len(kube.list_objects('roles'))}"
    kube.create_object("roles", name, rules=rules)
    role_reference = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name}
    kube.create_object("rolebindings", name, roleRef=role_reference, subjects=[{"kind": "User", "name": "tester"}])
    return "--kubeconfig", "tester.kubeconfig"
