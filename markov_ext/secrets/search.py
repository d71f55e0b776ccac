"""Multi-pattern substring search, whose time depends on the length of the text and not on the number of patterns."""

import itertools
import re
from collections.abc import Iterator
lazy from bisect import bisect_right

from markov_ext.secrets.short_secrets import find_short_secrets
from markov_ext.secrets.wrapped_base64 import LINE_BREAK, find_wrapped_blocks, has_base64_line

# (start, end, pattern, offset): text[start:end] equals the part of `pattern` that begins at `offset`.
type Occurrence = tuple[int, int, str, int]

MAX_LINEAR_PATTERNS = 24  # up to this count, one `str.find` for each pattern is faster than the n-gram index


class NgramIndex:
    """Patterns of at least `min_length` characters.

    The text is sampled every `stride` characters, so the first `min_length` characters of each occurrence contain one
    sampled n-gram of `gram_length` characters.
    """

    def __init__(self, min_length: int, gram_length: int) -> None:
        self.min_length = min_length
        self.gram_length = gram_length
        self.stride = min_length - gram_length + 1
        self.patterns: set[str] = set()
        self._linear_patterns: tuple[str, ...] = ()
        self._offset_masks: dict[str, int] = {}  # by n-gram, one bit for each offset at which a pattern contains it
        self._lengths_by_prefix: dict[str, tuple[int, ...]] = {}

    def add_pattern(self, pattern: str) -> None:
        prefix = pattern[: self.min_length]
        lengths = self._lengths_by_prefix.get(prefix, ())
        if len(pattern) not in lengths:
            self._lengths_by_prefix[prefix] = (*lengths, len(pattern))
        for offset in range(self.stride):
            gram = pattern[offset : offset + self.gram_length]
            self._offset_masks[gram] = self._offset_masks.get(gram, 0) | 1 << offset
        self.patterns.add(pattern)
        if len(self.patterns) <= MAX_LINEAR_PATTERNS:
            self._linear_patterns = (*self._linear_patterns, pattern)
        else:
            self._linear_patterns = ()

    def find_occurrences(self, text: str) -> Iterator[Occurrence]:
        linear_patterns = self._linear_patterns  # read once, as another thread may replace the list
        for pattern in linear_patterns:
            start = text.find(pattern)
            while start >= 0:
                yield start, start + len(pattern), pattern, 0
                start = text.find(pattern, start + len(pattern))
        if not linear_patterns and len(self.patterns) > MAX_LINEAR_PATTERNS:
            yield from self._search_by_ngram(text)

    def _search_by_ngram(self, text: str) -> Iterator[Occurrence]:
        offset_masks = self._offset_masks
        gram_length = self.gram_length
        last_end = 0
        for position in range(0, len(text) - gram_length + 1, self.stride):
            mask = offset_masks.get(text[position : position + gram_length])
            if not mask:
                continue
            for start in range(max(0, position - mask.bit_length() + 1), position + 1):
                for length in self._lengths_by_prefix.get(text[start : start + self.min_length], ()):
                    end = start + length
                    if last_end < end <= len(text) and (candidate := text[start:end]) in self.patterns:
                        last_end = end
                        yield start, end, candidate, 0


class PatternIndex:
    """Patterns with a label for each. One thread at a time may add patterns, while any number of threads search.

    The keys of `labels` have at least 4 characters and match anywhere. The keys of `short_labels` match only where
    `find_short_secrets` accepts them.
    """

    def __init__(self) -> None:
        self.labels: dict[str, str] = {}
        self.short_labels: dict[str, str] = {}
        self.max_pattern_length = 0
        self._tiers = (NgramIndex(16, 10), NgramIndex(8, 4), NgramIndex(4, 4))

    def add_pattern(self, pattern: str, label: str, replaceable_label: str | None = None) -> None:
        """Add `pattern`. If it is already present, it keeps its label unless that equals `replaceable_label`."""
        existing_label = self.labels.get(pattern)
        if existing_label in (None, replaceable_label):
            self.labels[pattern] = label
        if existing_label is None:
            self.max_pattern_length = max(self.max_pattern_length, len(pattern))
            next(tier for tier in self._tiers if len(pattern) >= tier.min_length).add_pattern(pattern)

    def get_label(self, pattern: str) -> str:
        return self.labels[pattern] if pattern in self.labels else self.short_labels[pattern]

    def find_occurrences(self, text: str) -> list[Occurrence]:
        """Return the occurrences in `text`, sorted by start and then longest first. They may overlap."""
        occurrences = self._find_contiguous(text)
        short_labels = self.short_labels
        if len(short_labels) > MAX_LINEAR_PATTERNS or any(pattern in text for pattern in tuple(short_labels)):
            occurrences += [(start, end, text[start:end], 0) for start, end in find_short_secrets(text, short_labels)]
        if self.labels and len(text) > 61 and self._may_have_wrapped_occurrence(text):
            for block in find_wrapped_blocks(text):
                occurrences += self._find_wrapped(block[0], block.start())
        return sorted(occurrences, key=lambda occurrence: (occurrence[0], -occurrence[1]))

    def _find_contiguous(self, text: str) -> list[Occurrence]:
        return [
            occurrence
            for tier in self._tiers
            if tier.patterns and len(text) >= tier.min_length
            for occurrence in tier.find_occurrences(text)
        ]

    def _may_have_wrapped_occurrence(self, text: str) -> bool:
        """A fast pre-check, since a line-by-line search of megabytes of base64 is slow and rarely matches."""
        if not has_base64_line(text):
            return False
        for separator in ("\n", "\r", " ", "\\n", "\\r"):
            text = text.replace(separator, "")
        return bool(self._find_contiguous(text))

    def _find_wrapped(self, block: str, block_start: int) -> Iterator[Occurrence]:
        """Yield one occurrence for each line of the wrapped base64 `block` that a pattern overlaps."""
        lines = re.split(LINE_BREAK, block)
        joined_starts = [0, *itertools.accumulate(map(len, lines))]
        line_starts = [0, *(match.end() for match in re.finditer(LINE_BREAK, block))]
        for start, end, pattern, _ in self._find_contiguous("".join(lines)):
            line_index = bisect_right(joined_starts, start) - 1
            position = start
            while position < end:
                shift = block_start + line_starts[line_index] - joined_starts[line_index]
                segment_end = min(end, joined_starts[line_index + 1])
                yield position + shift, segment_end + shift, pattern, position - start
                line_index += 1
                position = segment_end
