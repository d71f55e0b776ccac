"""Translates the errors of the server, the socket, TLS and pg8000 into one-line StoreErrors.

pg8000 and PgBouncer give some conditions no code or class, so this module, and no other, compares their messages.
"""

import socket
lazy import ssl

import pg8000.native

from markov import StoreError, StoreUnavailableError

INVALID_AUTHORIZATION = "28000"  # pg_hba.conf rejects the connection
READ_ONLY_TRANSACTION = "25006"
INVALID_SCHEMA_NAME = "3F000"
# Prefixes of the SQLSTATEs after which a retry may succeed: a connection failure, a deadlock or serialization failure,
# too many connections, a lock timeout, a statement timeout, shutdown or start-up, and an idle transaction timeout.
TRANSIENT_SQLSTATES = ("08", "40", "53300", "55P03", "57", "25P03")
# Too many connections, and start-up or shutdown. These are retried even on the first connection.
BUSY_SQLSTATES = ("53300", "57P03")
# PgBouncer reports these permanent login errors under 08P01, which it also uses for a lost server connection.
POOLER_TLS_REQUIRED = "SSL required"
POOLER_LOGIN_ERRORS = (
    "authentication failed",
    "no such database",
    "no such user",
    "unsupported startup",
    POOLER_TLS_REQUIRED,
)
# The `args` of two of pg8000's InterfaceErrors.
TLS_UNSUPPORTED_ARGS = ("Server refuses SSL",)
CONNECTION_CLOSED_ARGS = ("network error",)


def get_server_field(error: BaseException | None, field_code: str) -> str:
    """Return the field `field_code` of the server's ErrorResponse, or "" if `error` is not a server error."""
    if not isinstance(error, pg8000.native.DatabaseError):
        return ""
    return str(error.args[0].get(field_code, ""))


def get_sqlstate(error: BaseException | None) -> str:
    return get_server_field(error, "C")


def is_tls_unsupported(error: BaseException) -> bool:
    return error.args == TLS_UNSUPPORTED_ARGS


def may_depend_on_tls(error: BaseException) -> bool:
    """Whether a login that raised `error` might succeed with TLS switched on or off."""
    if isinstance(error, OSError):
        return isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLCertVerificationError)
    if is_tls_unsupported(error) or get_sqlstate(error) == INVALID_AUTHORIZATION:
        return True
    return POOLER_TLS_REQUIRED in get_server_field(error, "M")


def translate_error(error: BaseException) -> StoreError:
    """Return a new one-line error: a StoreUnavailableError if a retry may succeed, and a StoreError otherwise."""
    if isinstance(error, StoreError):
        return type(error)(str(error))
    if isinstance(error, pg8000.native.DatabaseError):
        return translate_server_error(error)
    if is_tls_unsupported(error):
        return StoreError("the server has no TLS, which sslmode asks for")
    if isinstance(error.__cause__, OSError):
        return translate_error(error.__cause__)
    if isinstance(error, OSError):
        return translate_socket_error(error)
    if error.args == CONNECTION_CLOSED_ARGS:
        return StoreUnavailableError("the server closed the connection")
    if isinstance(error, UnicodeError) and getattr(error, "encoding", "") != "ascii":
        return StoreError("the host, user, database or password is not valid text")
    if isinstance(error, (KeyError, ValueError)):
        return StoreUnavailableError("the reply is not from a Postgres server")
    return StoreError(str(error))


def translate_server_error(error: BaseException) -> StoreError:
    message = " ".join(get_server_field(error, "M").split())
    is_login_error = any(text in message for text in POOLER_LOGIN_ERRORS)
    if get_sqlstate(error).startswith(TRANSIENT_SQLSTATES) and not is_login_error:
        return StoreUnavailableError(message)
    return StoreError(message)


def translate_socket_error(error: OSError) -> StoreError:
    """Translate a socket `error`. TLS errors are detected by attribute, so a non-TLS connection never imports `ssl`."""
    if verify_message := getattr(error, "verify_message", None):
        return StoreError(f"the server's certificate is not trusted: {verify_message}")
    if isinstance(error, TimeoutError):
        return StoreUnavailableError("timed out")
    if isinstance(error, socket.gaierror):
        return StoreUnavailableError(f"cannot resolve the host name: {error.strerror}")
    if tls_reason := getattr(error, "reason", None):
        return StoreUnavailableError(f"TLS failed: {tls_reason.lower().replace('_', ' ')}")
    return StoreUnavailableError(error.strerror or str(error))
