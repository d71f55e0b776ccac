"""Fixtures for a real cluster. It has a node if the host can run pods, and otherwise only a control plane."""

import itertools
import shutil
import tempfile
from pathlib import Path

import pytest
from cluster import Cluster, Namespace
from jobs import wait_for_cluster

from support.harness import require_or_skip

NAMESPACE_COUNTER = itertools.count(1)


def pytest_report_header():
    return f"cluster: {'with real pods' if Cluster().level == 2 else 'the control plane alone'}"


@pytest.fixture(scope="session")
def cluster():
    cluster = Cluster()
    require_or_skip(cluster.is_available(), "installing Kubernetes needs micromamba")
    with cluster:
        yield cluster


@pytest.fixture
def kube(cluster, cli):
    """A new namespace, which is the default in the KUBECONFIG of `cli`."""
    namespace = Namespace(cluster, f"test-{next(NAMESPACE_COUNTER)}")
    wait_for_cluster(lambda: namespace.list_objects("serviceaccounts") and namespace.list_objects("configmaps"))
    for name in ("admin", "tester"):
        config = cluster.read_kubeconfig(name)
        config["contexts"][0]["context"]["namespace"] = namespace.name
        cli.write_file(f"{name}.kubeconfig", config)
    cli.env.pop("KUBERNETES_SERVICE_HOST", None)
    cli.env["KUBECONFIG"] = str(cli.dir / "admin.kubeconfig")
    yield namespace
    for resource in ("deployments", "jobs", "pods"):
        namespace.delete_objects(resource)


@pytest.fixture
def shared_directory(cluster):
    """A host directory that pods can mount. Skips the test if the cluster has no node."""
    if cluster.level < 2:
        pytest.skip("this machine cannot run pods")
    directory = Path(tempfile.mkdtemp(dir=cluster.directory))
    directory.chmod(0o777)
    yield directory
    shutil.rmtree(directory)
