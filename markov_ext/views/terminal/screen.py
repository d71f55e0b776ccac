"""Writes scrollback lines to the terminal, and redraws the live rows below them. No terminal mode stays changed."""

import contextlib
import os
import sys

from markov import write_to_stream

type Line = list[tuple[str, str]]  # (style, text) segments

SGR_CODES = {"completed": "32", "failed": "31", "paused": "33", "running": "36", "faint": "2", "strong": "1"}
UNICODE_GLYPHS = {"completed": "✓", "failed": "✗", "paused": "‖", "spinner": "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏", "full": "━", "empty": "─"}
ASCII_GLYPHS = {"completed": "+", "failed": "x", "paused": "=", "spinner": "|/-\\", "full": "#", "empty": "."}
MAX_LIVE_ROWS = 16
STDERR_DESCRIPTOR = 2
# Erases from the second column, because tmux copies the screen to its history on an erase from the top left corner.
ERASE_BELOW = "\r \x1b[J\r"
DISABLE_AUTOWRAP = "\x1b[?7l"
ENABLE_AUTOWRAP = "\x1b[?7h"


class Screen:
    """The terminal on standard error.

    Between frames the cursor is on an empty line above the live rows. Erasing them therefore needs no line count,
    which a resize, an echoed ^C or an Enter key press would invalidate.
    """

    def __init__(self) -> None:
        self.is_coloured = not os.environ.get("NO_COLOR")
        locale = os.environ.get("LC_ALL") or os.environ.get("LANG")
        supports_unicode = sys.stderr.encoding == "utf-8" and locale not in ("C", "POSIX")
        self.glyphs = UNICODE_GLYPHS if supports_unicode else ASCII_GLYPHS
        self._displayed_rows: list[Line] = []

    def get_live_area_size(self) -> tuple[int, int]:
        """Return the width and height available for live rows, or (0, 0) in a background process group."""
        try:
            width, height = os.get_terminal_size(STDERR_DESCRIPTOR)
        except OSError:
            return 0, 0
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(STDERR_DESCRIPTOR) != os.getpgrp():
                self._displayed_rows = []
                return 0, 0
        return (width or 80) - 1, min((height or 24) // 2, MAX_LIVE_ROWS)

    def _format_segment(self, style: str, text: str) -> str:
        if self.is_coloured and style in SGR_CODES:
            return f"\x1b[{SGR_CODES[style]}m{text}\x1b[m"
        return text

    def _format_line(self, line: Line) -> str:
        return "".join(self._format_segment(style, text) for style, text in line)

    def draw_frame(self, scrollback_lines: list[Line], live_rows: list[Line]) -> None:
        """Append `scrollback_lines`, and replace the previous frame's live rows with `live_rows`."""
        if not scrollback_lines and live_rows == self._displayed_rows:
            return
        frame = []
        if self._displayed_rows or live_rows:
            frame.append(ERASE_BELOW)
        frame += [f"{self._format_line(line)}\n" for line in scrollback_lines]
        if live_rows:
            # Terminals differ on some character widths, and a wrapped row would invalidate the cursor-up count.
            frame.append(DISABLE_AUTOWRAP)
            frame += [f"\n{self._format_line(row)}" for row in live_rows]
            frame += [f"\r\x1b[{len(live_rows)}A", ENABLE_AUTOWRAP]
        self._displayed_rows = live_rows
        write_to_stream(sys.stderr, "".join(frame))
