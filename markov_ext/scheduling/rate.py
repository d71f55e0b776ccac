"""The `rate` of a loop: limits the start rate of its items, and suspends starts during a Retry-After delay."""

import collections
import contextlib
import threading
import time
from datetime import UTC, datetime

from markov import CancellationToken, NotStarted, StepExecution

HOLD_WAIT = "retry-after"  # the kind of the Wait in the loop's own record
MAX_HOLD_SECONDS = 86400.0


class RateLimiter:
    """Admits starts at least `interval_seconds` apart, in the order of the requests. It is thread-safe.

    The interval counts from the actual previous start, so a late start causes no burst, and a request that is
    withdrawn delays no other. A resume continues from the latest start in the store, and from an unexpired hold.
    """

    def __init__(self, loop: StepExecution) -> None:
        self._loop = loop
        self._interval_seconds: float = loop.step.fields["rate"]
        self._stop = CancellationToken()
        self._lock = threading.Lock()
        self._waiters: collections.deque[threading.Event] = collections.deque()
        self._held_until = time.monotonic()
        if loop.wait is not None and loop.wait.kind == HOLD_WAIT:
            self._held_until += loop.wait.remaining_seconds
        self._next_start = max(self._held_until, time.monotonic() + self._compute_initial_delay())

    def _compute_initial_delay(self) -> float:
        loop = self._loop
        start_times = [run.started_at for run in loop.sub_runs.values()]
        for record in loop.frame.checkpoints.values():
            if record.started_at and record.tries and record.step_name.get_item_key(loop.key) is not None:
                start_times.append(record.started_at)
                if record.tries > 1 and record.completed_at:  # an upper bound on the start of its last retry
                    start_times.append(record.completed_at)
        if not start_times:
            return 0
        elapsed = datetime.now(UTC) - datetime.fromisoformat(max(start_times)).astimezone(UTC)
        return self._interval_seconds - max(elapsed.total_seconds(), 0)

    def wait_for_slot(self, execution: StepExecution, is_retry: bool) -> None:
        """Block until `execution` may start.

        A cancellation or a drain raises its reason for a retry, and otherwise NotStarted, which writes no record.
        """
        tokens = [execution.cancellation]
        if not execution.in_handler:
            tokens.append(execution.frame.attempt.drain)
        if is_retry:
            self._wait_in_queue(tokens)
            for token in tokens:
                token.raise_if_cancelled()
        elif self._wait_in_queue([*tokens, self._stop]):
            execution.restart_clock()
        else:
            raise NotStarted from next((token.reason for token in tokens if token.reason is not None), None)

    def _wait_in_queue(self, tokens: list[CancellationToken]) -> bool:
        """Return True after taking a slot, or False as soon as one of `tokens` is cancelled."""
        waiter = threading.Event()
        with contextlib.ExitStack() as stack:
            for token in tokens:
                stack.enter_context(token.call_on_cancel(waiter.set))
            with self._lock:
                self._waiters.append(waiter)
            stack.callback(self._remove_waiter, waiter)
            while all(token.reason is None for token in tokens):
                with self._lock:
                    now = time.monotonic()
                    delay_seconds = self._next_start - now if self._waiters[0] is waiter else None
                    if delay_seconds is not None and delay_seconds <= 0:
                        self._next_start = now + self._interval_seconds
                        return True
                waiter.wait(delay_seconds and min(delay_seconds, threading.TIMEOUT_MAX))
                waiter.clear()
        return False

    def _remove_waiter(self, waiter: threading.Event) -> None:
        with self._lock:
            self._waiters.remove(waiter)
            if self._waiters:
                self._waiters[0].set()

    def hold_starts(self, seconds: float) -> None:
        """Start no item or retry for `seconds`, at most MAX_HOLD_SECONDS, and store that deadline."""
        seconds = min(seconds, MAX_HOLD_SECONDS)
        with self._lock:
            deadline = time.monotonic() + seconds
            if deadline <= self._held_until:
                return
            self._held_until = deadline
            self._next_start = max(self._next_start, deadline)
            self._loop.end_wait()
            self._loop.begin_wait(HOLD_WAIT, "a Retry-After delay", seconds)

    def stop_starting_items(self) -> None:
        """Make every item that waits for its first start raise NotStarted."""
        self._stop.cancel(NotStarted())
