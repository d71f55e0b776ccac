"""The shared HTTP client: TLS, proxies, connection pooling, bounded reads and cancellation.

    client = Client(tls_context)  # thread-safe; it owns the connection pool
    with client.request("GET", url, headers, cancellation=cancellation) as reply:
        data = reply.read(limit)

Every status code is returned as a Reply, and the caller handles redirects. Any other failure raises NetworkError.
"""

import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from markov import CancellationToken
from markov_ext.http_client.connection import CHUNK_SIZE, Connection, Reply
from markov_ext.http_client.errors import (
    WIRE_ERRORS,
    NetworkError,
    ResponseTooLargeError,
    describe_network_error,
    find_root_cause,
    is_descriptor_limit,
    start_thread,
)
from markov_ext.http_client.message import (
    TOKEN_PATTERN,
    Url,
    add_default_headers,
    build_standard_headers,
    encode_basic_auth,
    encode_headers,
)
from markov_ext.http_client.proxy import find_proxy
from markov_ext.http_client.tls import create_tls_context

__all__ = [
    "CHUNK_SIZE",
    "IDLE_TIMEOUT_SECONDS",
    "WIRE_ERRORS",
    "Client",
    "NetworkError",
    "Reply",
    "ResponseTooLargeError",
    "StatusError",
    "Url",
    "add_default_headers",
    "create_tls_context",
    "describe_network_error",
    "encode_basic_auth",
    "encode_headers",
    "find_proxy",
    "get_shared_client",
    "start_thread",
]

IDLE_TIMEOUT_SECONDS = 300.0
MAX_POOL_SIZE = 64
MAX_POOLED_SECONDS = 60.0
# A server can close an idle connection while a request is in transit. A request that cannot be resent therefore
# reuses a connection only if its idle time is below every common keep-alive timeout.
MAX_POOLED_SECONDS_UNREPEATABLE = 1.0
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})


class StatusError(NetworkError):
    """Raised by callers for a reply with an error status. The message excludes the body, which can be secret."""

    def __init__(self, reply: Reply) -> None:
        self.code = reply.status
        super().__init__(f"status {self.code}", transient=self.code in (408, 429) or self.code >= 500)
        self.retry_after = reply.get_retry_after()


class Client:
    """Sends requests with one TLS context (by default the system trust store), and pools their connections."""

    def __init__(self, tls: ssl.SSLContext | None = None, server_name: str | None = None) -> None:
        self.tls = tls
        self.server_name = server_name
        self.pool: list[Connection] = []
        self.lock = threading.Lock()

    @contextmanager
    def request(
        self,
        method: str,
        url: str | Url,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        *,
        cancellation: CancellationToken,
        timeout: float | None = IDLE_TIMEOUT_SECONDS,
        repeatable: bool = False,
    ) -> Iterator[Reply]:
        """Send one request, and yield its reply.

        `timeout` limits each socket operation. `cancellation` interrupts at any point, including reads in the block.
        If the server has closed a pooled connection, only a safe method or a `repeatable` request is resent.
        """
        if isinstance(url, str):
            url = Url(url)
        if not TOKEN_PATTERN.fullmatch(method):
            raise NetworkError(f"{method!r} is not a valid HTTP method")
        encoded_headers = encode_headers(add_default_headers(headers or {}, build_standard_headers(url)))
        repeatable = repeatable or method in SAFE_METHODS
        cancellation.raise_if_cancelled()
        max_idle_seconds = MAX_POOLED_SECONDS if repeatable else MAX_POOLED_SECONDS_UNREPEATABLE
        pooled_connection = self.acquire_pooled_connection(url, max_idle_seconds, timeout)
        while True:
            connection = pooled_connection or self.open_connection(url, cancellation, timeout)
            reply = None
            try:
                with cancellation.call_on_cancel(connection.interrupt_io):
                    try:
                        reply = connection.send_request(method, url, encoded_headers, body)
                    except WIRE_ERRORS as error:
                        if pooled_connection and repeatable and isinstance(error, (ConnectionError, ssl.SSLError)):
                            pooled_connection = None
                            continue
                        raise describe_network_error(error, connection.description, timeout) from error
                    yield reply
                return
            finally:
                self.release_connection(connection, reply, cancellation)
                # An interrupted read appears as a network error or EOF, so raise the cancellation reason instead.
                cancellation.raise_if_cancelled()

    def open_connection(self, url: Url, cancellation: CancellationToken, timeout: float | None) -> Connection:
        """Connect on a daemon thread that is abandoned on cancellation, because getaddrinfo cannot be interrupted."""
        connection = Connection(url, timeout)
        finished_event = threading.Event()
        tls = None
        if url.scheme == "https":
            tls = self.tls or create_tls_context()
        errors: list[BaseException] = []

        def connect_in_background() -> None:
            try:
                connection.connect(url, tls, self.server_name)
            except WIRE_ERRORS as error:
                errors.append(find_root_cause(error))
            if errors or cancellation.reason:
                connection.close()
            finished_event.set()

        start_thread(threading.Thread(target=connect_in_background, name="connect", daemon=True))
        with cancellation.call_on_cancel(finished_event.set):
            finished_event.wait()
        cancellation.raise_if_cancelled()
        if errors:
            if is_descriptor_limit(errors[0]):
                self.close()  # Release the file descriptors of pooled connections for the next try.
            raise describe_network_error(errors[0], f"cannot connect to {connection.description}", timeout) from errors[
                0
            ]
        return connection

    def acquire_pooled_connection(self, url: Url, max_idle_seconds: float, timeout: float | None) -> Connection | None:
        """Remove and return the most recently used connection to the origin of `url`, closing any stale ones."""
        with self.lock:
            candidates = [connection for connection in self.pool if connection.origin == url.origin]
            for connection in reversed(candidates):
                self.pool.remove(connection)
                if time.monotonic() - connection.idle_since < max_idle_seconds and not connection.is_stale():
                    connection.set_timeout(timeout)
                    return connection
                connection.close()
        return None

    def release_connection(self, connection: Connection, reply: Reply | None, cancellation: CancellationToken) -> None:
        """Return `connection` to the pool if `reply` was read completely, and otherwise close it."""
        if reply:
            reply.response.close()
        if not reply or not reply.allows_connection_reuse() or cancellation.reason:
            connection.close()
            return
        connection.idle_since = time.monotonic()
        with self.lock:
            self.pool.append(connection)
            if len(self.pool) > MAX_POOL_SIZE:
                self.pool.pop(0).close()

    def close(self) -> None:
        """Close the pooled connections."""
        with self.lock:
            while self.pool:
                self.pool.pop().close()


SHARED_CLIENTS: dict[tuple[str | None, bool], Client] = {}


def get_shared_client(ca_file: str | None = None, insecure: bool = False) -> Client:
    """Return the process-wide client for `ca_file` and `insecure`."""
    tls = None
    if ca_file or insecure:
        tls = create_tls_context(ca_file, insecure)
    return SHARED_CLIENTS.setdefault((ca_file, insecure), Client(tls))
