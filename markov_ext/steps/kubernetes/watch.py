"""One watch on a namespace's Jobs and one on their pods, which notify the steps that subscribe to them.

A notified step fetches the current state itself, so the order of watch events and responses does not matter.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from markov import CancellationToken, Json, MarkovError
from markov_ext.http_client.errors import start_thread
from markov_ext.steps.kubernetes.client import (
    IDLE_TIMEOUT_SECONDS,
    ApiClient,
    ApiError,
    build_resource_path,
    decode_object,
)
from markov_ext.steps.kubernetes.locks import CancellableSemaphore
from markov_ext.steps.kubernetes.status import JOB_UID_LABEL, get_job_outcome, has_status_details

type ChangeHandler = Callable[[str, Json], None]  # receives a watch event's type and object

WATCH_TIMEOUT_SECONDS = 60  # server-side watch timeout; a longer idle period indicates a dead connection
MIN_REQUEST_INTERVAL_SECONDS = 1.0
MAX_POLLS_PER_SECOND = 25  # across all Jobs, while a watch is unavailable
EVENT_CACHE_TTL_SECONDS = 2.0


class Subscription:
    """One step's subscription to the changes of a Job and its pods."""

    def __init__(self) -> None:
        self.changed = threading.Event()
        self.finished_job: Json = None  # from the watch, since a short TTL can delete a Job before the step reads it

    def wait_for_change(self, cancellation: CancellationToken, timeout_seconds: float | None) -> bool:
        """Block until a notification arrives. Returns False if `timeout_seconds` expires first."""
        with cancellation.call_on_cancel(self.changed.set):
            has_changed = self.changed.wait(timeout_seconds)
        cancellation.raise_if_cancelled()
        if has_changed:
            self.changed.clear()
        return has_changed


class Watcher:
    """The watches, Event cache and emitted warnings that all steps in one namespace share. Thread-safe."""

    def __init__(self, api: ApiClient, namespace: str) -> None:
        self.api = api
        self.namespace = namespace
        self.cancellation = CancellationToken()  # never cancelled: a watch thread exits when it has no subscribers
        self.lock = threading.Lock()
        self.subscriptions: dict[str, list[Subscription]] = {}  # by Job name
        self.watched_resources: set[str] = set()
        self.reported_causes: set[str] = set()
        self.event_cache_mutex = CancellableSemaphore()
        self.event_cache: dict[str, tuple[float, dict[str, str]]] = {}  # by reason: fetch time, and messages by UID

    @contextlib.contextmanager
    def subscribe_to_job(self, job_name: str) -> Iterator[Subscription]:
        """Yield a subscription that is notified of every change to the Job during the block."""
        subscription = Subscription()
        with self.lock:
            self.start_watch("jobs", "", self.handle_job_change)
            self.start_watch("pods", JOB_UID_LABEL, self.handle_pod_change)
            self.subscriptions.setdefault(job_name, []).append(subscription)
        try:
            yield subscription
        finally:
            with self.lock:
                self.subscriptions[job_name].remove(subscription)
                if not self.subscriptions[job_name]:
                    del self.subscriptions[job_name]

    def start_watch(self, resource: str, selector: str, handle_change: ChangeHandler) -> None:
        """Start the watch thread for `resource`, unless it is running. The caller holds `lock`."""
        if resource not in self.watched_resources:
            arguments = (resource, selector, handle_change)
            start_thread(threading.Thread(target=self.run_watch_loop, args=arguments, name="watch", daemon=True))
            self.watched_resources.add(resource)

    def release_watch_if_unused(self, resource: str) -> bool:
        """If there are no subscriptions, unregister the watch and return True. The next subscriber restarts it."""
        with self.lock:
            if self.subscriptions:
                return False
            self.watched_resources.remove(resource)
            return True

    def notify_subscribers(self, job_name: str, finished_job: Json = None) -> None:
        with self.lock:
            for subscription in self.subscriptions.get(job_name, ()):
                subscription.finished_job = finished_job or subscription.finished_job
                subscription.changed.set()

    def notify_all_subscribers(self) -> None:
        for job_name in list(self.subscriptions):
            self.notify_subscribers(job_name)

    def handle_job_change(self, event_type: str, job: Json) -> None:
        if get_job_outcome(job):
            self.notify_subscribers(job["metadata"]["name"], finished_job=job)
        elif event_type != "MODIFIED" or job["metadata"].get("deletionTimestamp"):
            self.notify_subscribers(job["metadata"]["name"])

    def handle_pod_change(self, event_type: str, pod: Json) -> None:
        if event_type == "DELETED" or has_status_details(pod):
            for owner in pod["metadata"].get("ownerReferences", ()):
                self.notify_subscribers(owner["name"])

    def run_watch_loop(self, resource: str, selector: str, handle_change: ChangeHandler) -> None:
        """Watch `resource` while there are subscriptions. After a 403, poll for WATCH_TIMEOUT_SECONDS instead."""
        path = build_resource_path(self.namespace, resource)
        query = {"labelSelector": selector}
        resource_version = ""
        forbidden_time = -math.inf
        while not self.release_watch_if_unused(resource):
            start_time = time.monotonic()
            if start_time - forbidden_time < WATCH_TIMEOUT_SECONDS:
                self.trigger_poll()
                continue
            try:
                resource_version = resource_version or self.fetch_resource_version(path, query)
                resource_version = self.stream_changes(path, query, resource_version, handle_change)
            except Exception as error:  # subscribers would block forever if any error ended this thread
                resource_version = ""
                is_forbidden = isinstance(error, ApiError) and error.status_code == 403
                if is_forbidden and self.api.is_server_ready(self.cancellation):
                    forbidden_time = start_time
                self.trigger_poll()
            time.sleep(max(0.0, start_time + MIN_REQUEST_INTERVAL_SECONDS - time.monotonic()))

    def trigger_poll(self) -> None:
        """Sleep for one poll interval, then make every subscriber fetch its Job."""
        time.sleep(max(MIN_REQUEST_INTERVAL_SECONDS, len(self.subscriptions) / MAX_POLLS_PER_SECOND))
        self.notify_all_subscribers()

    def fetch_resource_version(self, path: str, query: dict[str, str]) -> str:
        """Return the collection's current resourceVersion, and notify subscribers to fetch any earlier change."""
        page = self.api.send_with_retries(
            self.cancellation, lambda: self.api.request_object_once(self.cancellation, path, {**query, "limit": 1})
        )
        self.notify_all_subscribers()
        return str(page["metadata"]["resourceVersion"])

    def stream_changes(self, path: str, query: Json, resource_version: str, handle_change: ChangeHandler) -> str:
        """Read one watch response. Returns the resourceVersion to continue from, or "" if that has expired."""
        query = {
            **query,
            "watch": 1,
            "allowWatchBookmarks": 1,
            "timeoutSeconds": WATCH_TIMEOUT_SECONDS,
            "resourceVersion": resource_version,
        }
        timeout_seconds = WATCH_TIMEOUT_SECONDS + IDLE_TIMEOUT_SECONDS
        with self.api.open_request(self.cancellation, path, query, timeout=timeout_seconds) as reply:
            for line in reply.iter_lines():
                event = decode_object(line)
                if not event or event["type"] == "ERROR":
                    return ""
                resource_version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    handle_change(event["type"], event["object"])
        return resource_version

    def register_warning(self, cause: str) -> bool:
        """Return True on the first call for `cause`, so that a cause shared by many Jobs is reported once."""
        with self.lock:
            is_first_report = cause not in self.reported_causes
            self.reported_causes.add(cause)
        return is_first_report

    def find_event_message(self, cancellation: CancellationToken, reason: str, uid: str) -> str | None:
        """Return the message of the latest Event with `reason` for the object with `uid`, from the shared cache."""
        with self.event_cache_mutex.acquire_permit(cancellation):
            fetch_time, messages = self.event_cache.get(reason, (-math.inf, {}))
            if time.monotonic() - fetch_time > EVENT_CACHE_TTL_SECONDS:
                messages = self.fetch_event_messages(cancellation, reason)
                self.event_cache[reason] = (time.monotonic(), messages)
            return messages.get(uid)

    def fetch_event_messages(self, cancellation: CancellationToken, reason: str) -> dict[str, str]:
        path = build_resource_path(self.namespace, "events")
        try:
            events = list(self.api.iterate_objects(cancellation, path, fieldSelector=f"reason={reason}"))
        except MarkovError:
            return {}  # Events are only diagnostic, and the Role may lack permission to list them
        events.sort(key=lambda event: event.get("lastTimestamp") or "")
        return {event["involvedObject"].get("uid"): event.get("message", reason) for event in events}


_watchers: dict[tuple[ApiClient, str], Watcher] = {}


def get_watcher(api: ApiClient, namespace: str) -> Watcher:
    return _watchers.setdefault((api, namespace), Watcher(api, namespace))
