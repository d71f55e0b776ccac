"""The live display of a run on a terminal."""

import contextlib
import threading
lazy from collections.abc import Iterator

from markov import Event, Listener
from markov_ext.views.terminal.board import Board
from markov_ext.views.terminal.screen import Screen

FRAME_INTERVAL_SECONDS = 0.1
MAX_PENDING_LINES = 2000


class LiveDisplay(Listener):
    """Events update the board and a render thread draws it, so the frame rate is independent of the event rate."""

    shows_output = True

    def __init__(self) -> None:
        self._screen = Screen()
        self._board = Board(self._screen.glyphs)
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._suspension_count = 0
        self._render_thread: threading.Thread | None = None

    def receive_events(self, events: list[Event]) -> None:
        with self._lock:
            for event in events:
                self._board.apply_event(event)
            # The thread starts only with the run, because a process with PID 1 forks before that.
            if self._render_thread is None and self._board.is_active:
                self._render_thread = threading.Thread(target=self._run_render_loop, daemon=True)
                self._render_thread.start()
            if not self._board.is_active or len(self._board.pending_lines) > MAX_PENDING_LINES:
                self._draw_frame()

    def _run_render_loop(self) -> None:
        while not self._closed.wait(FRAME_INTERVAL_SECONDS):
            self._draw_frame()

    def _draw_frame(self, with_live_rows: bool = True) -> None:
        with self._lock:
            if self._suspension_count:
                return
            live_rows = []
            if with_live_rows and not self._closed.is_set():
                live_rows = self._board.render_live_rows(*self._screen.get_live_area_size())
            self._screen.draw_frame(self._board.take_pending_lines(), live_rows)

    @contextlib.contextmanager
    def suspend_output(self) -> Iterator[None]:
        with self._lock:
            self._draw_frame(with_live_rows=False)
            self._suspension_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._suspension_count -= 1

    def close(self) -> None:
        self._closed.set()
        self._draw_frame()
