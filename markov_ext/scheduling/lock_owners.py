"""Removes the lock requests of owners that have exited, or whose lease has expired."""

import functools
lazy from collections.abc import Iterable

from markov import Lease, terminate_processes
lazy from markov import ControlRecord, LockRecord, RunAttempt

POLL_SECONDS = 0.1


class OwnerMonitor:
    """Tracks the heartbeats of the runs that have lock requests. Each instance belongs to one thread.

    Polls are counted, not timed: while this process cannot reach the store, another owner may not be able to either.
    """

    def __init__(self, attempt: RunAttempt) -> None:
        self._attempt = attempt
        self._store = attempt.store
        self._controls: dict[str, ControlRecord] = {}
        self._silent_poll_counts: dict[str, int] = {}

    def record_poll(self, controls: dict[str, ControlRecord]) -> None:
        """Record the control records by run ID. Calls must be at least POLL_SECONDS apart."""
        self._silent_poll_counts = {
            run_id: self._silent_poll_counts[run_id] + 1 if control == self._controls.get(run_id) else 0
            for run_id, control in controls.items()
        }
        self._controls = controls

    def evict_dead_owners(self, requests: Iterable[LockRecord]) -> None:
        """Delete all requests of each dead owner of one of `requests`, which were read with the latest poll."""
        owners = {(request.run_id, request.attempt): request for request in requests}
        owners.pop((self._attempt.run_id, self._attempt.number), None)
        for request in owners.values():
            if self._fence_if_dead(request):
                self._evict_owner(request)

    def _fence_if_dead(self, request: LockRecord) -> bool:
        """Return True if the owner of `request` can no longer write to the store, and so can start no step."""
        control = self._controls.get(request.run_id)
        if control is None or control.attempt != request.attempt:
            return True
        lease = Lease(self._store, control)
        if lease.owner is None or lease.is_fenced or lease.has_owner_exited():
            return True
        if not lease.has_expired(self._silent_poll_counts[request.run_id] * POLL_SECONDS):
            return False
        is_fenced = self._store.transact(functools.partial(self._store.fence_owner, control))
        if is_fenced:
            owner = f"run {request.run_id} (pid {lease.owner.pid} on {lease.owner.host})"
            self._attempt.events.emit_warning(f'the lease of {owner} has expired, so it loses lock "{request.name}"')
        return is_fenced

    def _evict_owner(self, request: LockRecord) -> None:
        """Evict a dead owner. Delete its requests last, so the lock stays held if this process dies meanwhile."""
        store = self._store
        owner = (request.run_id, request.attempt)
        keys = set(store.list_idempotency_keys(request.run_id))
        keys.update(row.idempotency_key for row in store.list_lock_requests() if (row.run_id, row.attempt) == owner)
        # A resume of that run reuses the keys, so select the processes by their runner's pid too.
        if terminate_processes([f"{key}@{request.pid}" for key in keys]):
            warning = f'terminated the processes that run {request.run_id} left running, to free lock "{request.name}"'
            self._attempt.events.emit_warning(warning)
        store.transact(functools.partial(store.delete_run_lock_requests, *owner))
