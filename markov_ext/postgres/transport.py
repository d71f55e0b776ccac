"""Creates the socket and the TLS context that a DSN specifies."""

import os
import pwd
import socket
import struct
lazy import ssl
lazy from collections.abc import Callable

from markov import StoreError
lazy from markov_ext.postgres.dsn import Dsn, Server

TCP_OPTIONS = {
    "keepalives_count": "TCP_KEEPCNT",
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
DEFAULT_TLS_FILES = {
    "sslcert": "postgresql.crt",
    "sslcrl": "root.crl",
    "sslkey": "postgresql.key",
    "sslrootcert": "root.crt",
}


def open_socket(dsn: Dsn, server: Server) -> socket.socket:
    """Connect to `server`, with the DSN's keepalive, timeout and requirepeer settings, which pg8000 lacks."""
    timeout = dsn.get_integer("connect_timeout") or None
    if server.socket_path:
        with socket.socket(socket.AF_UNIX) as unix_socket:
            unix_socket.settimeout(timeout)
            unix_socket.connect(server.socket_path)
            if dsn["requirepeer"]:
                check_peer_user(unix_socket, dsn["requirepeer"])
            return unix_socket.dup()
    sock = socket.create_connection((server.address, server.port), timeout)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, dsn.get_integer("keepalives"))
    for name, option in TCP_OPTIONS.items():
        if dsn.get_integer(name) and hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), dsn.get_integer(name))
    return sock


def check_peer_user(sock: socket.socket, expected_user: str) -> None:
    """Raise StoreError unless the peer of the Unix socket runs as `expected_user`."""
    if not hasattr(socket, "SO_PEERCRED"):
        raise StoreError("requirepeer (PGREQUIREPEER) is not supported on this platform")
    layout = struct.Struct("iII")  # struct ucred: pid, uid, gid
    _, uid, _ = layout.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        raise StoreError(f"requirepeer (PGREQUIREPEER) cannot be checked: user ID {uid} has no name") from None
    if user != expected_user:
        raise StoreError(f'requirepeer (PGREQUIREPEER) is "{expected_user}", but the server runs as "{user}"')


class ContextWithoutSni:
    """An SSLContext for sslsni=0. pg8000 always passes the host name, which `ssl` sends as SNI."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self.context = context

    def wrap_socket(self, sock: socket.socket, server_hostname: str) -> ssl.SSLSocket:
        return self.context.wrap_socket(sock)


def find_tls_file(dsn: Dsn, name: str) -> str:
    """Return the path in the DSN parameter `name`, or else libpq's default path if it exists, or else ""."""
    default = os.path.expanduser(f"~/.postgresql/{DEFAULT_TLS_FILES[name]}")
    return os.path.expanduser(dsn[name]) or (default if os.path.exists(default) else "")


def create_tls_context(dsn: Dsn) -> ssl.SSLContext | ContextWithoutSni:
    """Create the TLS context. As in libpq, every mode checks a root certificate; only verify-full checks the host."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion(dsn.minimum_tls_version)
    if dsn["ssl_max_protocol_version"]:
        context.maximum_version = ssl.TLSVersion(dsn.maximum_tls_version)
    context.check_hostname = dsn["sslmode"] == "verify-full"
    root_path = find_tls_file(dsn, "sslrootcert")
    crl_path = find_tls_file(dsn, "sslcrl")
    certificate_path = find_tls_file(dsn, "sslcert")
    key_path = find_tls_file(dsn, "sslkey")
    if root_path == "system" or (context.check_hostname and not root_path):
        context.load_default_certs()
    elif root_path:
        load_tls_files(f"sslrootcert {root_path}", lambda: context.load_verify_locations(root_path))
    elif dsn["sslmode"] == "verify-ca":
        raise StoreError("sslmode=verify-ca needs sslrootcert, the file of the authority to trust")
    elif dsn["sslcrl"] or dsn["sslcrldir"]:
        raise StoreError("sslcrl and sslcrldir need sslrootcert, without which no certificate is checked")
    else:
        context.verify_mode = ssl.CERT_NONE
    if directory := dsn["sslcrldir"]:
        load_tls_files(f"sslcrldir {directory}", lambda: context.load_verify_locations(capath=directory))
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    if crl_path:
        load_tls_files(f"sslcrl {crl_path}", lambda: context.load_verify_locations(crl_path))
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    if certificate_path and dsn["sslcertmode"] != "disable":
        load_tls_files(
            f"sslcert {certificate_path} with sslkey {key_path or certificate_path}",
            lambda: context.load_cert_chain(certificate_path, key_path or None, dsn["sslpassword"]),
        )
    if dsn["sslsni"] == "0":
        return ContextWithoutSni(context)
    return context


def load_tls_files(description: str, load: Callable[[], None]) -> None:
    """Call `load`, and translate its errors into a StoreError that names the files by `description`."""
    try:
        load()
    except ssl.SSLError:
        cause = "not in PEM form, mismatched, or locked by another sslpassword"
        raise StoreError(f"cannot use {description}: {cause}") from None
    except OSError as error:
        raise StoreError(f"cannot use {description}: {error.strerror}") from None
