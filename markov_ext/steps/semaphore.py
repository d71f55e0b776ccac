"""A semaphore for steps, whose waits must end on cancellation."""

import contextlib
import threading
lazy from collections.abc import Iterator

lazy from markov import CancellationToken


class CancellableSemaphore:
    """A counting semaphore whose waiters block without polling until a permit is free or they are cancelled."""

    def __init__(self, permit_count: int) -> None:
        self._permit_count = permit_count
        self._condition = threading.Condition()

    @contextlib.contextmanager
    def acquire_permit(self, cancellation: CancellationToken) -> Iterator[None]:
        """Hold one permit during the block. Raises the reason of `cancellation` if it is cancelled first."""
        with cancellation.call_on_cancel(self._notify_waiters), self._condition:
            self._condition.wait_for(lambda: self._permit_count or cancellation.reason)
            cancellation.raise_if_cancelled()
            self._permit_count -= 1
        try:
            yield
        finally:
            with self._condition:
                self._permit_count += 1
                self._condition.notify_all()

    def _notify_waiters(self) -> None:
        with self._condition:
            self._condition.notify_all()
