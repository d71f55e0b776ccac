"""Interprets the status of a Job and its pods: the outcome, the cause of a failure, or why a pod has not started."""

import dataclasses
import enum
import re
from collections.abc import Callable

from markov import Json, get_by_path

JOB_UID_LABEL = "batch.kubernetes.io/controller-uid"
DEFAULT_CONTAINER_ANNOTATION = "kubectl.kubernetes.io/default-container"
WORKER_CONTAINER = "worker"
NORMAL_WAITING_REASONS = (None, "ContainerCreating", "PodInitializing")
SELECTOR_FORMATS = {
    "In": "{key} in ({values})",
    "NotIn": "{key} notin ({values})",
    "Exists": "{key}",
    "DoesNotExist": "!{key}",
}
# Kubernetes reports these causes only in message text, under a `reason` that other causes share.
QUOTA_EXCEEDED_PATTERN = re.compile("exceeded quota")
MISSING_CLAIM_PATTERN = re.compile(r'persistentvolumeclaim "\S+" (not found|is being deleted)')
MISSING_VOLUME_PATTERN = re.compile("not found|non-existent")


class JobOutcome(enum.StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"


@dataclasses.dataclass(frozen=True)
class StartBlocker:
    """The reason why a pod has not started."""

    message: str
    is_error: bool  # whether it needs intervention, such as creating a missing Secret, so `start_timeout` applies
    is_permanent: bool = False  # the error cannot be corrected without a new Job


def find_condition(resource: Json, condition_type: str, status: str = "True") -> Json:
    """Return the resource's condition with this type and status, or None."""
    for condition in get_by_path(resource, "status.conditions") or ():
        if condition["type"] == condition_type and condition["status"] == status:
            return condition
    return None


def get_job_outcome(job: Json) -> JobOutcome | None:
    """Return the outcome, or None if `job` is None or has not finished."""
    if find_condition(job, "Complete"):
        return JobOutcome.COMPLETED
    if find_condition(job, "Failed"):
        return JobOutcome.FAILED
    return None


def get_pod_phase(pod: Json) -> str | None:
    phase: str | None = get_by_path(pod, "status.phase")
    return phase


def format_reason(status: Json) -> str:
    """Return "reason: message" for a condition, a pod's status or a container's state."""
    return ": ".join(filter(None, (status.get("reason"), status.get("message", "").strip())))


def get_container_states(pod: Json, state: str) -> dict[str, Json]:
    """Return the details of each container in `state` (waiting, running or terminated), init containers first."""
    return {
        status["name"]: status["state"][state]
        for path in ("status.initContainerStatuses", "status.containerStatuses")
        for status in get_by_path(pod, path) or ()
        if state in status.get("state", ())
    }


def has_container_started(pod: Json, container: str) -> bool:
    return container in get_container_states(pod, "running") or container in get_container_states(pod, "terminated")


def has_status_details(pod: Json) -> bool:
    """Return False if `pod` is new: it is Pending and has no conditions."""
    return bool(get_by_path(pod, "status.conditions")) or get_pod_phase(pod) != "Pending"


def format_pod_selector(job: Json, uid: str | None) -> str:
    """Return the Job's `spec.selector` as a labelSelector query, or the default selector if `job` is None."""
    selector = get_by_path(job, "spec.selector") or {}
    terms = [f"{key}={value}" for key, value in (selector.get("matchLabels") or {}).items()]
    for expression in selector.get("matchExpressions") or ():
        values = ",".join(expression.get("values") or ())
        terms.append(SELECTOR_FORMATS[expression["operator"]].format(key=expression["key"], values=values))
    return ",".join(terms) or f"{JOB_UID_LABEL}={uid}"


def has_watched_pods(job: Json) -> bool:
    """Whether the Job's pods have JOB_UID_LABEL, which the pod watch selects. With `manualSelector` they may not."""
    selector = get_by_path(job, "spec.selector")
    return not selector or JOB_UID_LABEL in (selector.get("matchLabels") or {})


def has_other_controller(pod: Json, job_uid: str | None) -> bool:
    """Whether the pod's controller is an object other than the Job with `job_uid`."""
    owners = pod["metadata"].get("ownerReferences") or ()
    return any(owner.get("controller") and owner["uid"] != job_uid for owner in owners)


def select_primary_pod(job: Json, pods: list[Json]) -> Json:
    """Return the pod that supplies the step's log and exit code, or None.

    For a finished Job, its phase matches the outcome. For an unfinished one, the order of preference is succeeded,
    active, then most recently failed. A pod that is being deleted is last, since it may be a surplus pod that the
    Job controller does not count.
    """
    outcome = get_job_outcome(job)

    def get_priority(pod: Json) -> tuple[bool, bool, bool, str]:
        phase = get_pod_phase(pod)
        metadata = pod["metadata"]
        matches_outcome = (phase == "Failed") == (outcome is JobOutcome.FAILED)
        return "deletionTimestamp" not in metadata, phase == "Succeeded", matches_outcome, metadata["creationTimestamp"]

    if outcome:
        pods = [pod for pod in pods if (get_pod_phase(pod) == "Succeeded") == (outcome is JobOutcome.COMPLETED)]
    return max(pods, key=get_priority, default=None)


def get_main_container(pod: Json) -> str:
    names: list[str] = [container["name"] for container in pod["spec"]["containers"]]
    preferred_name = pod["metadata"].get("annotations", {}).get(DEFAULT_CONTAINER_ANNOTATION, WORKER_CONTAINER)
    return str(preferred_name) if preferred_name in names else names[0]


def list_started_containers(pod: Json) -> list[str]:
    """Return the init containers and the main container of `pod` that have started."""
    names = [container["name"] for container in pod["spec"].get("initContainers", ())]
    names.append(get_main_container(pod))
    return [name for name in names if has_container_started(pod, name)]


def select_primary_container(pod: Json) -> str:
    """Return the container that supplies the log and exit code: one that failed, or else the one that is running."""
    main_container = get_main_container(pod)
    candidates = [name for name, state in get_container_states(pod, "terminated").items() if state["exitCode"]]
    if main_container in candidates:
        return main_container
    if not has_container_started(pod, main_container):
        candidates += get_container_states(pod, "running")
    init_containers = pod["spec"].get("initContainers", ())
    sidecars = {container["name"] for container in init_containers if container.get("restartPolicy") == "Always"}
    return next((name for name in candidates if name not in sidecars), main_container)


def get_exit_code(pod: Json) -> int | None:
    if not pod:
        return None
    state = get_container_states(pod, "terminated").get(select_primary_container(pod))
    return int(state["exitCode"]) if state else None


def describe_container_failure(pod: Json) -> str:
    name = select_primary_container(pod)
    state = get_container_states(pod, "terminated")[name]
    verb = "ran out of memory and ended" if state.get("reason") == "OOMKilled" else "ended"
    message = f'container "{name}" {verb} with exit code {state["exitCode"]}'
    reason = format_reason(state)
    if reason not in ("", "Error"):
        message += f" ({reason})"
    return message


def describe_job_failure(job: Json, pod: Json) -> str:
    """Combine the failure reasons of the container, the pod and the Job."""
    causes = []
    if get_exit_code(pod):
        causes.append(describe_container_failure(pod))
    if pod:
        causes.append(format_reason(pod["status"]) or format_reason(find_condition(pod, "DisruptionTarget") or {}))
    condition = find_condition(job, "Failed")
    if not any(causes) or condition.get("reason") != "BackoffLimitExceeded":
        causes.append(format_reason(condition))
    message = "; ".join(filter(None, causes))
    if not pod:
        message += "; its pod is gone"
    return message


def is_pod_starting(pod: Json) -> bool:
    """Whether the Job has yet to create a pod, replace a failed one, or start a container."""
    phase = get_pod_phase(pod)
    if phase == "Running":
        return bool(get_container_states(pod, "waiting"))
    return phase in (None, "Pending", "Failed")


def find_start_blocker(
    job: Json, pod: Json, find_event_message: Callable[[str, str], str | None]
) -> StartBlocker | None:
    """Return what prevents the Job's pod from starting, or None.

    `find_event_message(reason, uid)` may send a request, so it is called only if the status gives no cause.
    """
    if pod is None:
        message = find_event_message("FailedCreate", job["metadata"]["uid"])
        if not message:
            return None
        return StartBlocker(message.strip(), is_error=not QUOTA_EXCEEDED_PATTERN.search(message))
    if get_pod_phase(pod) == "Failed":
        return None
    for name, state in get_container_states(pod, "waiting").items():
        if state.get("reason") not in NORMAL_WAITING_REASONS:
            return StartBlocker(
                f'container "{name}": {format_reason(state)}'.strip(),
                is_error=state["reason"] != "CrashLoopBackOff",
                is_permanent=state["reason"] == "InvalidImageName",
            )
    if condition := find_condition(pod, "PodScheduled", "False"):
        message = format_reason(condition)
        return StartBlocker(message, is_error=bool(MISSING_CLAIM_PATTERN.search(message)))
    has_started_container = get_container_states(pod, "running") or get_container_states(pod, "terminated")
    if not pod["spec"].get("nodeName") or has_started_container:
        return None
    uid = pod["metadata"]["uid"]
    message = find_event_message("FailedMount", uid)
    if message and not find_event_message("Pulling", uid):  # the kubelet pulls images after it mounts the volumes
        return StartBlocker(message.strip(), is_error=bool(MISSING_VOLUME_PATTERN.search(message)))
    return None
