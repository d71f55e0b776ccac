"""Starts a test cluster with cluster.sh, and provides an API client that is independent of Markov's."""

import json
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlencode

CLUSTER_SCRIPT = Path(__file__).with_name("cluster.sh")
BUSYBOX_IMAGE = "localhost/busybox:test"
PYTHON_IMAGE = "localhost/python:test"
API_GROUP_PATHS = {
    "jobs": "apis/batch/v1",
    "deployments": "apis/apps/v1",
    "roles": "apis/rbac.authorization.k8s.io/v1",
    "rolebindings": "apis/rbac.authorization.k8s.io/v1",
}
# A pod with this spec is never scheduled. `Namespace.finish_pod` terminates it, with or without a node.
UNSCHEDULABLE_POD_SPEC = {"nodeSelector": {"held": "true"}}


def can_run_pods():
    if os.geteuid() != 0 or not os.access("/sys/fs/cgroup/memory", os.W_OK) or not shutil.which("dpkg"):
        return False
    return subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"]).returncode == 0


class Cluster:
    """A context manager for a temporary cluster. See cluster.sh for KUBE_LEVEL and KUBE_TOOLS."""

    def __init__(self, level=None):
        self.level = int(level or os.environ.get("KUBE_LEVEL") or (2 if can_run_pods() else 1))
        self.tools_directory = Path(os.environ.get("KUBE_TOOLS", "/var/tmp/markov-kube-tools"))

    def is_available(self):
        return (self.tools_directory / "conda/bin/kubelet").exists() or bool(shutil.which("micromamba"))

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="markov-kube-"))
        self.kubeconfig = self.run_script("up").strip()
        self.state_directory = self.directory / "state"
        config = self.read_kubeconfig("token")
        self.server = config["clusters"][0]["cluster"]["server"]
        self.token = config["users"][0]["user"]["token"]
        tls = ssl.create_default_context(cafile=self.state_directory / "pki/ca.crt")
        self.opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )
        return self

    def __exit__(self, *_):
        self.run_script("down")
        shutil.rmtree(self.directory)

    def run_script(self, command):
        environment = {**os.environ, "KUBE_LEVEL": str(self.level), "KUBE_TOOLS": str(self.tools_directory)}
        environment["KUBE_PYTHON"] = sys.executable
        return subprocess.check_output(["bash", CLUSTER_SCRIPT, command, self.directory], env=environment, text=True)

    def read_kubeconfig(self, name):
        """Parse the kubeconfig with this `name`: admin, token or tester."""
        return json.loads((self.state_directory / f"{name}.kubeconfig").read_text())

    def open_request(self, path, method="GET", body=None, **query):
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.server}/{path}?{urlencode(query)}", data, headers, method=method)
        try:
            return self.opener.open(request, timeout=120)
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{method} {path}: {error.read().decode()}") from None

    def request_json(self, *arguments, **query):
        with self.open_request(*arguments, **query) as reply:
            return json.load(reply)

    def count_job_watches(self):
        """Return the number of open namespace-scoped watches on Jobs, from the server's metrics."""
        with self.open_request("metrics") as reply:
            lines = reply.read().decode().splitlines()
        expected_fragments = ("apiserver_longrunning_requests{", 'resource="jobs"', 'scope="namespace"', 'verb="WATCH"')
        return sum(int(line.split()[-1]) for line in lines if all(fragment in line for fragment in expected_fragments))


class Namespace:
    """Creates a namespace, and reads and modifies its objects."""

    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name
        cluster.request_json("api/v1/namespaces", "POST", {"metadata": {"name": name}})

    def build_path(self, resource, *segments):
        return "/".join([API_GROUP_PATHS.get(resource, "api/v1"), "namespaces", self.name, resource, *segments])

    def list_objects(self, resource, label_selector=""):
        return self.cluster.request_json(self.build_path(resource), labelSelector=label_selector)["items"]

    def list_names(self, resource, label_selector=""):
        return [item["metadata"]["name"] for item in self.list_objects(resource, label_selector)]

    def create_object(self, resource, name, **fields):
        body = {**fields, "metadata": {**fields.get("metadata", {}), "name": name}}
        return self.cluster.request_json(self.build_path(resource), "POST", body, fieldValidation="Strict")

    def delete_objects(self, resource, *name):
        self.cluster.request_json(self.build_path(resource, *name), "DELETE", propagationPolicy="Background")

    def read_log(self, pod, container):
        with self.cluster.open_request(self.build_path("pods", pod, "log"), container=container) as reply:
            return reply.read().decode()

    def list_pending_pods(self):
        return [pod for pod in self.list_objects("pods") if pod["status"]["phase"] == "Pending"]

    def patch_metadata(self, pod, **metadata):
        self.cluster.request_json(self.build_path("pods", pod["metadata"]["name"]), "PATCH", {"metadata": metadata})

    def finish_pod(self, pod, exit_code=0, **details):
        """Set the pod's status to terminated with `exit_code`, as a kubelet would."""
        container = pod["spec"]["containers"][0]
        state = {"terminated": {"exitCode": exit_code, **details}}
        statuses = [{"name": container["name"], "image": container["image"], "state": state}]
        status = {"phase": "Failed" if exit_code else "Succeeded", "containerStatuses": statuses}
        self.cluster.request_json(
            self.build_path("pods", pod["metadata"]["name"], "status"), "PATCH", {"status": status}
        )
