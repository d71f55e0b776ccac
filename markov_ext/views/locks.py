"""Describes the locks that a run's steps hold or wait for."""

from markov import Lease
from markov_ext.scheduling.lock_queues import describe_wait, group_by_queue, list_holders
lazy from markov import LockRecord, Store


def describe_lock_requests(store: Store, run_id: str) -> dict[tuple[str, str], str]:
    """Return a phrase by (sub-run ID, checkpoint key) for each request in the tree of the top-level run `run_id`."""
    requests = store.transact(lambda: list_live_requests(store, run_id), write=False)
    descriptions = {}
    for queue in group_by_queue(requests).values():
        holders = list_holders(queue)
        for index, request in enumerate(queue):
            if run_id in (request.run_id, request.sub_run_id):
                text = f'holds lock "{request.name}"' if index < len(holders) else describe_wait(request, holders)
                descriptions[request.sub_run_id, request.step_name] = text
    return descriptions


def list_live_requests(store: Store, run_id: str) -> list[LockRecord]:
    """Return the requests of all owners that may be alive, or none if run `run_id` has no request."""
    requests = store.list_lock_requests()
    if not any(run_id in (request.run_id, request.sub_run_id) for request in requests):
        return []
    live_owners = {
        (control.run_id, control.attempt)
        for control in store.get_lock_owner_controls().values()
        if Lease(store, control).is_owner_alive() is not False
    }
    return [request for request in requests if (request.run_id, request.attempt) in live_owners]
