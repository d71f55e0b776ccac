"""A semaphore whose wait ends when a CancellationToken is cancelled."""

import collections
import contextlib
import threading
from collections.abc import Iterator

from markov import CancellationToken


class CancellableSemaphore:
    """Grants at most `permit_count` permits at a time, in request order. With one permit, it is a mutex."""

    def __init__(self, permit_count: int = 1) -> None:
        self._free_count = permit_count
        self._lock = threading.Lock()
        self._waiters: collections.deque[threading.Event] = collections.deque()

    @contextlib.contextmanager
    def acquire_permit(self, cancellation: CancellationToken) -> Iterator[None]:
        """Hold a permit during the block. Raises the reason of `cancellation` if that ends the wait."""
        self._wait_for_permit(cancellation)
        try:
            yield
        finally:
            self._release_permit()

    def _wait_for_permit(self, cancellation: CancellationToken) -> None:
        with self._lock:
            if self._free_count:
                self._free_count -= 1
                return
            waiter = threading.Event()
            self._waiters.append(waiter)
        with cancellation.call_on_cancel(waiter.set):
            waiter.wait()
        with self._lock:
            if waiter in self._waiters:  # `_release_permit` dequeues the waiter that receives the permit
                self._waiters.remove(waiter)
                cancellation.raise_if_cancelled()

    def _release_permit(self) -> None:
        with self._lock:
            if self._waiters:
                self._waiters.popleft().set()
            else:
                self._free_count += 1
