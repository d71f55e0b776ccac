"""One connection to a server, and the reply that is read from it."""

import http.client
import math
import select
import socket
import ssl
import time
from collections.abc import Iterator
lazy import email.utils
lazy from io import BufferedIOBase

from markov_ext.http_client.errors import WIRE_ERRORS, NetworkError, ResponseTooLargeError, describe_network_error
from markov_ext.http_client.message import Url, encode_basic_auth, encode_headers
from markov_ext.http_client.proxy import find_proxy

CHUNK_SIZE = 256 * 1024


class FinalResponse(http.client.HTTPResponse):
    """Skips every interim response. http.client skips only 100, and would treat 103 as the final status."""

    def _read_status(self) -> tuple[str, int, str]:
        version, status, reason = super()._read_status()  # type: ignore[misc]
        if 101 < status < 200:
            status = 100
        return version, status, reason


class Connection:
    """One socket to a server, direct or through a proxy."""

    sock: socket.socket

    def __init__(self, url: Url, timeout: float | None) -> None:
        self.origin = url.origin
        self.proxy = find_proxy(url.scheme, url.host, url.port)
        self.description = url.origin  # the prefix of error messages
        if self.proxy:
            self.description += f" (through the proxy {self.proxy.origin})"
        self.timeout = timeout
        self.idle_since = 0.0
        peer = self.proxy or url
        self.http = http.client.HTTPConnection(peer.host, peer.port, timeout=timeout)
        self.http.response_class = FinalResponse
        self.http.auto_open = 0
        self.proxy_headers: dict[str, str] = {}
        if self.proxy and self.proxy.credentials:
            self.proxy_headers["Proxy-Authorization"] = encode_basic_auth(*self.proxy.credentials)

    def connect(self, url: Url, tls: ssl.SSLContext | None, server_name: str | None) -> None:
        """Resolve the host, connect (http.client sets TCP_NODELAY), open any proxy tunnel and do the TLS handshake."""
        if self.proxy and tls:
            self.http.set_tunnel(url.host, url.port, self.proxy_headers)
        self.http.connect()
        self.http.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if tls:
            self.http.sock = tls.wrap_socket(self.http.sock, server_hostname=server_name or url.host)
        self.sock = self.http.sock

    def close(self) -> None:
        self.http.close()

    def set_timeout(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.sock.settimeout(timeout)

    def send_request(self, method: str, url: Url, headers: dict[str, bytes], body: bytes | None) -> Reply:
        """Send a request and read the status line and headers of its reply."""
        target = url.target
        if self.proxy and url.scheme == "http":
            target = url.origin + target
            headers = {**encode_headers(self.proxy_headers), **headers}
        try:
            self.http.request(method, target, body, headers)
        except BrokenPipeError, ConnectionResetError:
            pass  # A server that rejects a large body can reply before it has read the whole request.
        return Reply(self.http.getresponse(), self)

    def is_stale(self) -> bool:
        """Return whether the idle socket is readable, which means that the server is closing the connection."""
        poll = select.poll()
        poll.register(self.sock, select.POLLIN)
        return bool(poll.poll(0))

    def interrupt_io(self) -> None:
        """Unblock the thread that is reading from or writing to this connection."""
        try:
            # SSLSocket.shutdown would also discard the TLS state that the blocked thread is using.
            socket.socket.shutdown(self.sock, socket.SHUT_RDWR)
        except OSError:
            pass


class Reply:
    """A reply whose headers have been received. Read its body once, inside the `with` block."""

    def __init__(self, response: http.client.HTTPResponse, connection: Connection) -> None:
        self.status = response.status
        self.reason = response.reason
        self.headers = response.headers
        self.response = response
        self.connection = connection
        self.is_fully_read = False

    def allows_connection_reuse(self) -> bool:
        return self.is_fully_read and not self.response.will_close and self.status != 101

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the chunks of the body as they are received."""
        coding = ", ".join(self.headers.get_all("Transfer-Encoding", ())).lower()
        if coding not in ("", "identity") and not self.response.chunked:
            # http.client would return the chunk framing as part of the body.
            raise NetworkError(f"{self.connection.description}: cannot decode the reply's Transfer-Encoding {coding!r}")
        try:
            while chunk := self.response.read1(CHUNK_SIZE):
                yield chunk
            if self.response.length:
                raise http.client.IncompleteRead(b"")
        except WIRE_ERRORS as error:
            raise describe_network_error(error, self.connection.description, self.connection.timeout) from error
        self.is_fully_read = True

    def read(self, limit: int = 0) -> bytes:
        """Return the body. Raises ResponseTooLargeError as soon as it exceeds `limit` bytes (0 means no limit)."""
        body = bytearray()
        for chunk in self.iter_chunks():
            body += chunk
            self.check_size(len(body), limit, "the reply")
        return bytes(body)

    def iter_lines(self, limit: int = 0) -> Iterator[bytes]:
        """Yield the lines of the body without newlines. `limit` bounds the buffered part of a line, in bytes."""
        pending = bytearray()
        for chunk in self.iter_chunks():
            *terminated_parts, remainder = chunk.split(b"\n")
            for part in terminated_parts:
                yield bytes(pending + part)
                pending.clear()
            pending += remainder
            self.check_size(len(pending), limit, "a line of the reply")
        if pending:
            yield bytes(pending)

    def check_size(self, size: int, limit: int, subject: str) -> None:
        if limit and size > limit:
            raise ResponseTooLargeError(f"{self.connection.description}: {subject} is larger than {limit:,} bytes")

    def get_upgraded_socket(self) -> tuple[socket.socket, BufferedIOBase]:
        """After status 101, return the socket for writing and the reader, which may already have buffered data."""
        return self.connection.sock, self.response.fp

    def get_retry_after(self) -> float | None:
        """Return the delay in seconds from `retry-after-ms` or `Retry-After` (a number or a date), or None."""
        for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
            try:
                seconds = float(self.headers.get(name, "")) * scale
            except ValueError:
                continue
            if 0 <= seconds < math.inf:
                return seconds
        try:
            date = email.utils.parsedate_tz(self.headers.get("retry-after", ""))
            return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None
        except ValueError, OverflowError:
            return None
