"""Deletes orphaned Jobs: those that an earlier runner left running, and that no step tracks."""

import os
from collections.abc import Callable

from markov import CancellationToken, CleanupRequest, MarkovError, StepRecord, quote_for_shell
from markov_ext.steps.kubernetes.client import ApiClient, ApiError
from markov_ext.steps.kubernetes.config import load_cluster
from markov_ext.steps.kubernetes.handle import DELETE_TIMEOUT_SECONDS, JobHandle
from markov_ext.steps.kubernetes.state import get_job_state
from markov_ext.steps.kubernetes.status import get_job_outcome

POLL_INTERVAL_SECONDS = 0.25


def clean_up_jobs(request: CleanupRequest) -> str:
    """The `cleanup` hook of k8s_job."""
    cleanup = JobCleanup(request.settings.kubeconfig, request.emit_warning, request.cancellation)
    return cleanup.delete_jobs(request.records)


class JobCleanup:
    """Deletes the Jobs that step records name. A Job that has already finished is kept, to preserve its outcome."""

    def __init__(
        self, kubeconfig: str | None, emit_warning: Callable[[str], object], cancellation: CancellationToken
    ) -> None:
        self.kubeconfig = kubeconfig
        self.emit_warning = emit_warning
        self.cancellation = cancellation
        self.deleted_jobs: list[JobHandle] = []
        self.missing_records: list[StepRecord] = []  # records whose Job is not in the cluster
        self.last_error = ""

    def delete_jobs(self, records: list[StepRecord]) -> str:
        """Delete the Jobs and wait for their pods. Returns a message that names the Jobs that remain, or ""."""
        remaining_records = []
        processed_count = 0
        try:
            api = ApiClient(load_cluster(self.kubeconfig), dict(os.environ), self.emit_warning)
            for record in records:
                if not self.delete_job_if_running(api, record):
                    remaining_records.append(record)
                processed_count += 1
        except MarkovError as error:  # the cluster is unreachable, so the other requests would fail too
            self.last_error = str(error)
        remaining_records += records[processed_count:]
        if self.missing_records:
            problem = f"{api.cluster.server} has no {summarize_jobs(self.missing_records)}"
            commands = self.format_delete_commands(self.missing_records)
            self.emit_warning(f"{problem}; if the run used another cluster, there run: {commands}")
        self.wait_for_pod_deletion()
        if not remaining_records:
            return ""
        commands = self.format_delete_commands(remaining_records)
        return f"{summarize_jobs(remaining_records)} may still be running ({self.last_error}); to delete: {commands}"

    def delete_job_if_running(self, api: ApiClient, record: StepRecord) -> bool:
        """Delete the Job of `record` if it is running. Returns False on a 403, which may be namespace-specific."""
        state = get_job_state(record)
        handle = JobHandle(api, state.namespace, state.job, state.uid)
        try:
            with self.cancellation.create_child(DELETE_TIMEOUT_SECONDS) as cancellation:
                job = handle.fetch_job(cancellation)
            if not job:
                self.missing_records.append(record)
            elif not get_job_outcome(job):
                self.delete_job(record, handle)
        except ApiError as error:
            if error.status_code != 403:
                raise
            self.last_error = str(error)
            return False
        return True

    def delete_job(self, record: StepRecord, handle: JobHandle) -> None:
        handle.delete_job(self.cancellation)
        self.deleted_jobs.append(handle)
        self.emit_warning(
            f'step "{record.step_name}": deleted {handle.label}, which an earlier runner had left running'
        )

    def wait_for_pod_deletion(self) -> None:
        """Block until the pods of `deleted_jobs` are gone, so that later steps do not run concurrently with them."""
        timeout_seconds = max((handle.get_deletion_timeout() for handle in self.deleted_jobs), default=0)
        try:
            with self.cancellation.create_child(timeout_seconds) as cancellation:
                for handle in self.deleted_jobs:
                    while handle.has_remaining_resources(cancellation):
                        cancellation.sleep(POLL_INTERVAL_SECONDS)
        except MarkovError as error:
            self.emit_warning(f"the pods of the deleted Jobs may not have ended yet: {error}")

    def format_delete_commands(self, records: list[StepRecord]) -> str:
        """Return the kubectl commands that delete the Jobs of `records`, one for each namespace."""
        names_by_namespace: dict[str, list[str]] = {}
        for state in map(get_job_state, records):
            names_by_namespace.setdefault(state.namespace, []).append(state.job)
        kubectl = ["kubectl"]
        if self.kubeconfig:
            kubectl += ["--kubeconfig", self.kubeconfig]
        return "; ".join(
            quote_for_shell([*kubectl, "-n", namespace, "delete", "job", *job_names])
            for namespace, job_names in names_by_namespace.items()
        )


def summarize_jobs(records: list[StepRecord]) -> str:
    """Return the label of the first record's Job, and the count of the others."""
    label = get_job_state(records[0]).label
    if len(records) == 1:
        return label
    return f"{label} and {len(records) - 1} more"
