"""Network error types, and the translation of socket, TLS and HTTP exceptions into one-line messages."""

import errno
import http.client
import socket
import ssl
lazy from threading import Thread

from markov import StepError

WIRE_ERRORS = (OSError, ValueError, http.client.HTTPException)


class NetworkError(StepError):
    """A request could not be sent or completed. `transient` is true if a retry can succeed."""

    def __init__(self, message: str, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


class ResponseTooLargeError(NetworkError):
    """A reply, or one line of it, exceeded the caller's size limit."""


def start_thread(thread: Thread) -> None:
    """Start a thread. At the thread limit, raise a NetworkError whose cause is pthread_create's EAGAIN."""
    try:
        thread.start()
    except RuntimeError as error:
        cause = OSError(errno.EAGAIN, str(error))
        cause.__cause__ = error
        raise NetworkError(f'cannot start the thread "{thread.name}": {error}', transient=True) from cause


def is_descriptor_limit(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def find_root_cause(error: BaseException) -> BaseException:
    """Return EMFILE or ENFILE if it caused the gaierror `error`, which the resolver reports as an unknown host."""
    if isinstance(error, socket.gaierror):
        try:
            socket.socket().close()
        except OSError as probe_error:
            if is_descriptor_limit(probe_error):
                return probe_error
    return error


def describe_network_error(error: BaseException, prefix: str, timeout: float | None) -> NetworkError:
    """Translate a socket, TLS or HTTP exception into a NetworkError whose message starts with `prefix`."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return NetworkError(f"{prefix}: the certificate is not trusted: {error.verify_message}")
    if isinstance(error, ssl.SSLError):
        cause = "TLS failed: " + (error.reason or str(error)).lower().replace("_", " ")
    elif isinstance(error, socket.timeout) and timeout:
        cause = f"timed out after {timeout:g}s of silence"
    elif isinstance(error, socket.gaierror):
        cause = f"cannot resolve the host name: {error.strerror}"
    elif isinstance(error, http.client.RemoteDisconnected):
        cause = "the server closed the connection without a reply"
    elif isinstance(error, http.client.IncompleteRead):
        cause = "the connection closed before the end of the reply"
    elif isinstance(error, (http.client.BadStatusLine, http.client.UnknownProtocol)):
        cause = "the reply is not HTTP"
    elif isinstance(error, OSError) and error.strerror:
        cause = error.strerror.lower()
    else:
        cause = str(error)
    return NetworkError(f"{prefix}: {cause}", transient=True)
