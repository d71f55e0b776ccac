"""Parses and formats stored timestamps."""

import operator
import re
import time
from datetime import datetime
lazy from collections.abc import Collection

from markov import RunRecord, StepRecord

UTC_SUFFIX = "+00:00"
TIMESTAMP_LENGTH = len("2025-01-15 10:30:00.000000+00:00")
GO_TIMESTAMP_PATTERN = r"(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d)(\.\d+)? ?(?:([-+]\d\d):?(\d\d)?)?"


def parse_time(timestamp: str | None) -> float | None:
    """Convert a stored timestamp to Unix time. Return None if it is missing or has an unknown format.

    Go Markov's timestamps may end in a zone name and a monotonic clock reading, which `fromisoformat` rejects.
    """
    if not timestamp:
        return None
    if len(timestamp) == TIMESTAMP_LENGTH and timestamp.endswith(UTC_SUFFIX):
        return datetime.fromisoformat(timestamp).timestamp()
    match = re.match(GO_TIMESTAMP_PATTERN, timestamp)
    if match is None:
        return None
    date_and_time, fraction, offset_hours, offset_minutes = match.groups()
    truncated = datetime.fromisoformat(f"{date_and_time}{offset_hours or '+00'}:{offset_minutes or '00'}")
    return truncated.timestamp() + float(fraction or 0)


def compute_duration(start_time: float | None, end_time: float | None) -> float | None:
    """Return the non-negative seconds between two Unix times, or None if either is None."""
    if start_time is None or end_time is None:
        return None
    return max(end_time - start_time, 0.0)


def format_unix_time(unix_time: float | None) -> str:
    """Format `unix_time` in the local time zone, or return "-" for None."""
    if unix_time is None:
        return "-"
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def format_local_time(timestamp: str | None) -> str:
    return format_unix_time(parse_time(timestamp))


def format_utc_time(timestamp: str | None) -> str:
    """Format a stored timestamp in UTC, or return "" if it is missing."""
    unix_time = parse_time(timestamp)
    if unix_time is None:
        return ""
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_time))


def sort_by_start_time[R: RunRecord | StepRecord](records: Collection[R]) -> list[R]:
    """Sort by `started_at`. Markov's own timestamps sort as text, whereas Go Markov's must be parsed."""
    for record in records:
        if not (record.started_at or "").endswith(UTC_SUFFIX):
            return sorted(records, key=lambda record: parse_time(record.started_at) or 0.0)
    return sorted(records, key=operator.attrgetter("started_at"))
