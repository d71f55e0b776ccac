"""Measures step completion latency, and the resource usage of 500 concurrent Jobs, on the test cluster."""

import argparse
import datetime
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timing import ROOT, print_header, print_row

sys.path.insert(0, str(ROOT / "tests/kube"))
from cluster import BUSYBOX_IMAGE, UNSCHEDULABLE_POD_SPEC, Cluster, Namespace


def start_run(namespace: Namespace, count: int, concurrency: int, **params: object) -> subprocess.Popen[bytes]:
    """Start a loop of `count` Jobs. Its events go to `<namespace>.jsonl` in the cluster's directory."""
    base_path = namespace.cluster.directory / namespace.name
    step = {"name": "work", "type": "k8s_job", "for_each": f"{count} | seq", "as": "n", "concurrency": concurrency}
    document = {"workflows": [{"name": "main", "steps": [{**step, "params": {"image": BUSYBOX_IMAGE, **params}}]}]}
    base_path.mkdir()
    (base_path / "flow.yaml").write_text(json.dumps(document))
    flags = ["--kubeconfig", namespace.cluster.kubeconfig, "--namespace", namespace.name, "--quiet"]
    flags += ["--state-store", f"{base_path}.db", "--callback", f"jsonl://{base_path}.jsonl"]
    return subprocess.Popen(
        [sys.executable, ROOT / "markov.py", "run", base_path / "flow.yaml", *flags], stdout=subprocess.DEVNULL
    )


def wait_for_exit(process: subprocess.Popen[bytes]) -> None:
    if process.wait(900):
        sys.exit(f"the run exited with {process.returncode}")


def watch_objects(namespace: Namespace, resource: str) -> Iterator[Any]:
    """Yield each changed object. The watch is cluster-scoped, so `count_job_watches` excludes it."""
    path = namespace.build_path(resource).replace(f"namespaces/{namespace.name}/", "")
    with namespace.cluster.open_request(path, watch=1, fieldSelector=f"metadata.namespace={namespace.name}") as stream:
        for line in stream:
            yield json.loads(line)["object"]


def measure_latency(count: int) -> None:
    """Measure the time from a Job's Complete condition, as a second client receives it, to step_completed."""
    with Cluster() as cluster:
        namespace = Namespace(cluster, "latency")
        completion_times = {}
        process = start_run(namespace, count, 1, command=["echo", "hello"])
        for job in watch_objects(namespace, "jobs"):
            if any(condition["type"] == "Complete" for condition in job["status"].get("conditions", ())):
                completion_times.setdefault(job["metadata"]["name"], time.time())
            elif cluster.level == 1:
                for pod in namespace.list_pending_pods():
                    namespace.finish_pod(pod)
            if len(completion_times) == count:
                break
        wait_for_exit(process)
        events = map(json.loads, (cluster.directory / "latency.jsonl").read_text().splitlines())
        completion_events = [
            event for event in events if event["event_type"] == "step_completed" and event["step_name"] != "work"
        ]
    delays_ms = [
        1000 * (parse_timestamp(event["timestamp"]) - completion_times[event["output"]["job_name"]])
        for event in completion_events
    ]
    print_header("Jobs, one at a time", "pods", "condition to end of step, median", "worst")
    print_row(
        count,
        "real" if cluster.level == 2 else "none",
        f"{statistics.median(delays_ms):.0f} ms",
        f"{max(delays_ms):.0f} ms",
    )


def parse_timestamp(timestamp: str) -> float:
    return datetime.datetime.fromisoformat(timestamp).timestamp()


def read_resource_usage(pid: int) -> tuple[float, float]:
    """Return a running process's peak resident memory in megabytes, and its CPU time in seconds."""
    peak_kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
    return int(peak_kilobytes) * 1024 / 1e6, sum(map(int, ticks)) / 100


def measure_concurrent_jobs(count: int) -> None:
    with Cluster(level=1) as cluster:
        namespace = Namespace(cluster, "many")
        pods = {}
        process = start_run(namespace, count, count, pod_spec=UNSCHEDULABLE_POD_SPEC)
        for pod in watch_objects(namespace, "pods"):
            pods[pod["metadata"]["name"]] = pod
            if len(pods) == count:
                break
        watch_count = cluster.count_job_watches()
        *other_pods, last_pod = pods.values()
        for pod in other_pods:
            namespace.finish_pod(pod)
        while (cluster.directory / "many.jsonl").read_text().count('"step_completed"') < len(
            other_pods
        ) and process.poll() is None:
            time.sleep(0.5)
        megabytes, cpu_seconds = read_resource_usage(process.pid)
        namespace.finish_pod(last_pod)
        wait_for_exit(process)
        print_header("Jobs in flight", "Jobs made", "watches on Jobs", "runner's peak memory", "runner's CPU")
        print_row(
            count, len(namespace.list_objects("jobs")), watch_count, f"{megabytes:.0f} MB", f"{cpu_seconds:.1f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=15, help="number of latency samples (15)")
    parser.add_argument("--jobs", type=int, default=500, help="Jobs in flight at once (500)")
    args = parser.parse_args()
    measure_latency(args.samples)
    measure_concurrent_jobs(args.jobs)


if __name__ == "__main__":
    main()
