"""Chooses where a stream can be split into chunks that are masked independently."""

from markov_ext.secrets.search import PatternIndex
from markov_ext.secrets.wrapped_base64 import ends_with_base64_line, find_wrapped_line_start

MAX_BUFFERED_LENGTH = 1 << 16  # maximum characters buffered because they may be the prefix of a secret
LINE_SUFFIX_LENGTH = 8


class StreamSplitter:
    """Finds split positions that are inside no occurrence of a pattern of `index`."""

    def __init__(self, index: PatternIndex) -> None:
        self._index = index
        self._non_final_suffixes: set[str] = set()  # suffixes of each non-final line of a multi-line secret

    def register_lines(self, secret: str) -> None:
        """Record the line suffixes after which `secret` continues on another line."""
        if len(secret) <= MAX_BUFFERED_LENGTH:
            self._non_final_suffixes.update(map(get_line_suffix, secret.strip().splitlines()[:-1]))

    def find_safe_split(self, text: str, position: int) -> int:
        """Return the last index up to `position` that splits no secret, including one that later text completes."""
        margin = min(self._index.max_pattern_length * 2, MAX_BUFFERED_LENGTH)  # doubled for line breaks in base64
        if not position or not margin:
            return position
        if text[position - 1] in "\r\n":
            position = self._exclude_continued_lines(text, position, len(text) - margin)
        elif position == len(text):
            position = max(0, position - margin)
        while (start := self._find_enclosing_start(text, position, margin)) < position:
            position = start
        return position

    def _exclude_continued_lines(self, text: str, position: int, min_position: int) -> int:
        """Move `position` back past each trailing line after which a secret may continue."""
        while position > max(min_position, 0):
            line_start = text.rfind("\n", 0, position - 1) + 1
            line = text[line_start:position]
            if get_line_suffix(line) not in self._non_final_suffixes and not ends_with_base64_line(line):
                break
            position = line_start
        return position

    def _find_enclosing_start(self, text: str, position: int, margin: int) -> int:
        """Return the start of the secret or the line of wrapped base64 that contains `position`, else `position`."""
        window_start = max(0, position - margin - 160)
        window = text[window_start : position + margin + 80]
        line_start = window_start + find_wrapped_line_start(window, position - window_start)
        if line_start < position:
            return line_start
        for start, end, _, offset in self._index.find_occurrences(window):
            if offset:  # the occurrence began on the previous line
                start -= 1
            if start < position - window_start < end:
                return window_start + start
        return position


def get_line_suffix(line: str) -> str:
    return line.strip()[-LINE_SUFFIX_LENGTH:]
