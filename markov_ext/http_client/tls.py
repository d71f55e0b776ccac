"""Cached TLS contexts for https requests."""

import functools
import ssl
import threading

from markov_ext.http_client.errors import NetworkError

TLS_LOCK = threading.Lock()


def create_tls_context(ca_file: str | None = None, insecure: bool = False) -> ssl.SSLContext:
    """Return a context that trusts the system CAs and `ca_file`. With `insecure`, it verifies no certificate."""
    with TLS_LOCK:  # Loading the CAs is slow, so concurrent callers wait for one cached context.
        return build_cached_tls_context(ca_file, insecure)


@functools.cache
def build_cached_tls_context(ca_file: str | None, insecure: bool) -> ssl.SSLContext:
    if insecure:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return context
    context = ssl.create_default_context()
    # VERIFY_X509_STRICT, the default since Python 3.13, rejects many private CAs that other clients accept.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if ca_file:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise NetworkError(f"cannot use the CA file {ca_file}: {cause}") from error
    return context
