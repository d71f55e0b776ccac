"""Parses a text/event-stream body as specified by the HTML standard."""

import codecs
import io
from collections.abc import Iterable, Iterator

from markov import Json


def read_lines(chunks: Iterable[bytes]) -> Iterator[str]:
    """Yield the complete lines of `chunks`. A line terminator is CR, LF or CRLF."""
    utf8_decoder = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
    decoder = io.IncrementalNewlineDecoder(utf8_decoder, translate=True)
    pending: list[str] = []
    for chunk in chunks:
        *terminated_parts, remainder = decoder.decode(chunk).split("\n")
        for part in terminated_parts:
            yield "".join([*pending, part])
            pending.clear()
        pending.append(remainder)
    if decoder.decode(b"", final=True).endswith("\n"):
        yield "".join(pending)


def read_events(chunks: Iterable[bytes]) -> Iterator[dict[str, Json]]:
    """Yield `{event, data}` at each terminating blank line. An unterminated final event is discarded."""
    event_name = ""
    data_lines: list[str] = []
    for line in read_lines(chunks):
        field, _, value = line.partition(":")
        if not line:
            if data_lines:
                yield {"event": event_name or "message", "data": "\n".join(data_lines)}
            event_name = ""
            data_lines = []
        elif field == "event":
            event_name = value.removeprefix(" ")
        elif field == "data":
            data_lines.append(value.removeprefix(" "))
