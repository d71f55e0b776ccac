"""libpq's `require_auth`, and its treatment of SCRAM passwords."""

lazy from scramp import ScramException
lazy from scramp.core import saslprep

from markov import StoreError

AUTH_OK = 0
AUTH_CLEARTEXT = 3
AUTH_MD5 = 5
AUTH_SASL = 10
AUTH_SASL_CONTINUE = 11
AUTH_SASL_FINAL = 12
METHOD_BY_REQUEST = {AUTH_CLEARTEXT: "password", AUTH_MD5: "md5", AUTH_SASL: "scram-sha-256"}
METHODS = ("password", "md5", "gss", "sspi", "scram-sha-256", "oauth", "none")


def parse_require_auth(text: str) -> set[str]:
    """Return the methods that the `require_auth` value `text` allows: those listed, or all except those with `!`."""
    if not text:
        return set(METHODS)
    entries = text.split(",")
    names = {entry.removeprefix("!") for entry in entries}
    negations = {entry.startswith("!") for entry in entries}
    if not names <= set(METHODS) or len(negations) > 1:
        expected = f"a list of {', '.join(METHODS)}, with ! before all or none"
        raise StoreError(f"invalid Postgres DSN: require_auth (PGREQUIREAUTH) must be {expected}")
    if True in negations:
        return set(METHODS) - names
    return names


def is_saslprep_valid(password: bytes) -> bool:
    """Return whether SASLprep accepts `password`. If not, libpq and the server hash its raw bytes."""
    try:
        return bool(saslprep(password.decode()))
    except ScramException, UnicodeDecodeError:
        return False
