"""The jsonl:// callback: one line of JSON for each event."""

import os
from urllib.parse import unquote

from markov import Event, Listener, MarkovError, describe_error
from markov_ext.callbacks.delivery_queue import DeliveryQueue, encode_json, report_dropped_events, write_all_bytes

# Reopening a stream that is redirected to a file creates a second file offset, so writes would overwrite each other.
STREAM_DESCRIPTORS = {"/dev/stdout": 1, "/dev/stderr": 2}


def open_jsonl_listener(target: str, buffer_size: int) -> Listener:
    if not target:
        raise MarkovError("it needs a path, as in jsonl:///var/log/events.jsonl")
    path = os.path.abspath(unquote(target, errors="surrogateescape"))
    if path in STREAM_DESCRIPTORS or is_special_file(path):
        return JsonlPipeListener(path, buffer_size)
    return JsonlFileListener(path)


def is_special_file(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


class JsonlFileListener(Listener):
    """Appends each batch of lines in one unbuffered write, so that concurrent runs can share a file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self.dropped_count = 0
        self.last_error = ""
        self.needs_newline_check = True

    def receive_events(self, events: list[Event]) -> None:
        data = b"".join([encode_json(event) + b"\n" for event in events])
        try:
            if self.needs_newline_check and self.has_partial_last_line():
                data = b"\n" + data
            write_all_bytes(self.descriptor, data)
        except OSError as error:
            self.dropped_count += len(events)
            self.last_error = describe_error(error)
            self.needs_newline_check = True
        else:
            self.needs_newline_check = False

    def has_partial_last_line(self) -> bool:
        """Return whether the file lacks a final newline, as after a crash or ENOSPC."""
        size = os.fstat(self.descriptor).st_size
        return size > 0 and os.pread(self.descriptor, 1, size - 1) != b"\n"

    def close(self) -> None:
        os.close(self.descriptor)
        report_dropped_events(f"jsonl://{self.path}", self.dropped_count, self.last_error)


class JsonlPipeListener(DeliveryQueue):
    """Writes to a pipe or a device from the delivery thread, because both `open` and `write` can block."""

    def __init__(self, path: str, buffer_size: int) -> None:
        super().__init__(f"jsonl://{path}", buffer_size)
        self.pipe_path = path
        self.descriptor = STREAM_DESCRIPTORS.get(path)

    def send_message(self, message: bytes) -> None:
        if self.descriptor is None:
            self.descriptor = os.open(self.pipe_path, os.O_WRONLY)
        write_all_bytes(self.descriptor, message + b"\n")
