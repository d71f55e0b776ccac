"""Pure functions over lock requests: which of them hold their lock, and which are deadlocked.

A grant is not stored. The holders of a lock are the longest prefix of its queue that exceeds no member's limit.
Requests are only appended and deleted, so a holder stays one until its own request is deleted.
"""

import collections
lazy from collections.abc import Iterable

from markov import format_limited_list
lazy from markov import LockRecord

type QueueKey = tuple[str, str]

MAX_LISTED_HOLDERS = 3


def group_by_queue(requests: Iterable[LockRecord]) -> dict[QueueKey, list[LockRecord]]:
    queues: dict[QueueKey, list[LockRecord]] = {}
    for request in requests:
        queues.setdefault(request.queue_key, []).append(request)
    return queues


def list_holders(queue: Iterable[LockRecord]) -> list[LockRecord]:
    holders: list[LockRecord] = []
    limit = float("inf")
    for request in queue:
        limit = min(limit, request.holder_limit)
        if len(holders) >= limit:
            break
        holders.append(request)
    return holders


def find_deadlocked_requests(requests: list[LockRecord]) -> list[LockRecord]:
    """Return the requests that remain after every holder that can finish has released its lock.

    A holder can finish once no request of its own steps remains.
    """
    queues = {
        key: {request.request_id: request for request in queue} for key, queue in group_by_queue(requests).items()
    }
    queue_keys = {request.request_id: request.queue_key for request in requests}
    child_counts = collections.Counter(request.parent_id for request in requests)
    changed_keys = set(queues)
    while changed_keys:
        key = changed_keys.pop()
        for holder in list_holders(queues[key].values()):
            if child_counts[holder.request_id]:
                continue
            del queues[key][holder.request_id]
            child_counts[holder.parent_id] -= 1
            changed_keys.add(key)
            if holder.parent_id in queue_keys:
                changed_keys.add(queue_keys[holder.parent_id])
    return [request for request in requests if request.request_id in queues[request.queue_key]]


def describe_deadlock(request: LockRecord, deadlocked: list[LockRecord]) -> str:
    """Name the shortest cycle from `request` through `deadlocked` back to a call that encloses it."""
    holders_by_queue = {key: list_holders(queue) for key, queue in group_by_queue(deadlocked).items()}
    children: dict[str | None, list[LockRecord]] = {}
    for other in deadlocked:
        children.setdefault(other.parent_id, []).append(other)
    visited_ids = {request.request_id}
    paths = collections.deque([(request, "deadlock: this step")])
    while paths:
        current, text = paths.popleft()
        if current.request_id == request.parent_id:
            return f"{text}, which encloses this step"
        holders = holders_by_queue[current.queue_key]
        if current in holders:
            edges = [
                (child, "" if child in holders_by_queue[child.queue_key] else f', whose step "{child.step_name}"')
                for child in children.get(current.request_id, ())
            ]
        else:
            edges = [(holder, f" {describe_wait(current, [holder])}") for holder in holders]
        for successor, label in edges:
            if successor.request_id not in visited_ids:
                visited_ids.add(successor.request_id)
                paths.append((successor, text + label))
    return f"deadlock: this step {describe_wait(request, holders_by_queue[request.queue_key])}"


def describe_holders(holders: list[LockRecord]) -> str:
    names = [f'run {holder.sub_run_id} step "{holder.step_name}"' for holder in holders]
    return format_limited_list(names, MAX_LISTED_HOLDERS)


def describe_wait(request: LockRecord, holders: list[LockRecord]) -> str:
    text = f'waits for lock "{request.name}"'
    return f"{text}, held by {describe_holders(holders)}" if holders else text
