"""Reads and deletes one Job, independently of any step."""

from markov import CancellationToken, Json, get_by_path
from markov_ext.steps.kubernetes import status
from markov_ext.steps.kubernetes.client import ApiClient, build_resource_path
lazy from markov_ext.steps.kubernetes.watch import Subscription

DELETE_TIMEOUT_SECONDS = 60.0
DEFAULT_GRACE_PERIOD_SECONDS = 30  # the Kubernetes default for terminationGracePeriodSeconds


class JobHandle:
    """A reference to a Job. `job` and `pod` are the objects last fetched, or None.

    Once `uid` is known, another Job with the same name is ignored.
    """

    def __init__(self, api: ApiClient, namespace: str, name: str, uid: str | None = None) -> None:
        self.api = api
        self.namespace = namespace
        self.name = name
        self.uid = uid
        self.label = f"Job {namespace}/{name}"
        self.path = build_resource_path(namespace, "jobs", name)
        self.job: Json = None
        self.pod: Json = None

    def fetch_job(self, cancellation: CancellationToken, subscription: Subscription | None = None) -> Json:
        """Return the Job. If it does not exist, return the final state that `subscription` received, or None."""
        current_job = self.api.request_object(cancellation, self.path)
        finished_job = subscription.finished_job if subscription else None
        for job in (current_job, finished_job):
            if job and self.uid in (None, job["metadata"]["uid"]):
                self.job = job
                self.uid = job["metadata"]["uid"]
                return job
        return None

    def list_pods(self, cancellation: CancellationToken) -> list[Json]:
        selector = status.format_pod_selector(self.job, self.uid)
        path = build_resource_path(self.namespace, "pods")
        pods = self.api.iterate_objects(cancellation, path, labelSelector=selector)
        return [pod for pod in pods if not status.has_other_controller(pod, self.uid)]

    def refresh_pod(self, cancellation: CancellationToken) -> None:
        self.pod = status.select_primary_pod(self.job, self.list_pods(cancellation))

    def find_log_container(self) -> str | None:
        """Return the container whose log goes in the step's output, or None if it has not started."""
        if not self.pod:
            return None
        container = status.select_primary_container(self.pod)
        return container if status.has_container_started(self.pod, container) else None

    def build_output(self, logs: str) -> Json:
        """Return the output of the k8s_job step that created the Job."""
        exit_code = status.get_exit_code(self.pod)
        if exit_code is None and status.get_job_outcome(self.job) is status.JobOutcome.COMPLETED:
            exit_code = 0
        return {"job_name": self.name, "namespace": self.namespace, "logs": logs, "exit_code": exit_code}

    def delete_job(self, cancellation: CancellationToken) -> None:
        """Request foreground deletion, with which the Job exists until its pods have terminated."""
        with cancellation.create_child(DELETE_TIMEOUT_SECONDS) as request_cancellation:
            self.api.request_object(request_cancellation, self.path, {"propagationPolicy": "Foreground"}, "DELETE")

    def has_remaining_resources(self, cancellation: CancellationToken) -> bool:
        """Whether the Job or a pod of it exists. Foreground deletion can miss a pod that was just created."""
        return bool(self.fetch_job(cancellation) or self.list_pods(cancellation))

    def get_deletion_timeout(self) -> float:
        """Return the seconds to wait for the Job and its pods to be removed after `delete_job`."""
        path = "spec.template.spec.terminationGracePeriodSeconds"
        return DELETE_TIMEOUT_SECONDS + float(get_by_path(self.job, path, DEFAULT_GRACE_PERIOD_SECONDS))
