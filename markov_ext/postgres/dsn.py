"""Parses a postgres:// DSN, with libpq's environment variables, service file and password file as fallbacks.

A password that is not percent-encoded can be parsed as other parts of the DSN, so no error message quotes a part that
could contain some of it.
"""

import getpass
import os
import re
from urllib.parse import unquote
lazy import configparser

from markov import StoreError, format_suggestion
from markov_ext.http_client.url_target import is_idna_ambiguous
from markov_ext.postgres.authentication import parse_require_auth

# Each DSN parameter, and the environment variable that supplies its default.
PARAMETERS = {
    "application_name": "PGAPPNAME",
    "channel_binding": "PGCHANNELBINDING",
    "client_encoding": "PGCLIENTENCODING",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "dbname": "PGDATABASE",
    "fallback_application_name": "",
    "gssdelegation": "PGGSSDELEGATION",
    "gssencmode": "PGGSSENCMODE",
    "gsslib": "PGGSSLIB",
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "keepalives": "",
    "keepalives_count": "",
    "keepalives_idle": "",
    "keepalives_interval": "",
    "krbsrvname": "PGKRBSRVNAME",
    "load_balance_hosts": "PGLOADBALANCEHOSTS",
    "max_protocol_version": "PGMAXPROTOCOLVERSION",
    "min_protocol_version": "PGMINPROTOCOLVERSION",
    "options": "PGOPTIONS",
    "passfile": "PGPASSFILE",
    "password": "PGPASSWORD",
    "port": "PGPORT",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "search_path": "",
    "service": "PGSERVICE",
    "ssl_max_protocol_version": "PGSSLMAXPROTOCOLVERSION",
    "ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION",
    "sslcert": "PGSSLCERT",
    "sslcertmode": "PGSSLCERTMODE",
    "sslcompression": "PGSSLCOMPRESSION",
    "sslcrl": "PGSSLCRL",
    "sslcrldir": "PGSSLCRLDIR",
    "sslkey": "PGSSLKEY",
    "sslmode": "PGSSLMODE",
    "sslnegotiation": "PGSSLNEGOTIATION",
    "sslpassword": "",
    "sslrootcert": "PGSSLROOTCERT",
    "sslsni": "PGSSLSNI",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
    "tcp_user_timeout": "",
    "user": "PGUSER",
}
# The first choice is the default. The libpq values that pg8000 does not support are omitted.
CHOICES = {
    "channel_binding": ("prefer", "disable", "require"),
    "gssencmode": ("prefer", "disable"),
    "load_balance_hosts": ("disable", "random"),
    "max_protocol_version": ("3.0", "3.2", "latest"),
    "min_protocol_version": ("3.0",),
    "sslcertmode": ("allow", "disable"),
    "sslmode": ("prefer", "disable", "allow", "require", "verify-ca", "verify-full"),
    "sslnegotiation": ("postgres",),
    "sslsni": ("1", "0"),
    "target_session_attrs": ("any", "read-write", "read-only", "primary", "standby", "prefer-standby"),
}
# Each value of ssl_min_protocol_version and ssl_max_protocol_version, in lower case, and its version on the wire.
TLS_VERSIONS = {"tlsv1": 0x0301, "tlsv1.1": 0x0302, "tlsv1.2": 0x0303, "tlsv1.3": 0x0304}
# With these defaults an unreachable server is detected within 30 seconds. libpq's own take hours.
INTEGER_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives": 1,
    "keepalives_count": 4,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
SOCKET_DIRECTORIES = ("/var/run/postgresql", "/tmp")
ENCODING_HINT = "in a user name or password, write / ? @ & % as %2F %3F %40 %26 %25"


def create_dsn_error(cause: str) -> StoreError:
    return StoreError(f"invalid Postgres DSN: {cause}")


class Server:
    """One endpoint. `host` is a name, an IP address or a socket directory; `address` is `hostaddr`, or else `host`."""

    def __init__(self, host: str, address: str, port: str) -> None:
        if not re.fullmatch(r"[0-9]{0,5}", port) or not 0 < int(port or 5432) < 65536:
            raise create_dsn_error(f"the port must be a number from 1 to 65535 ({ENCODING_HINT})")
        self.port = int(port or 5432)
        self.host = host or address or self.find_default_host()
        if not self.host.startswith("/") and is_idna_ambiguous(self.host):
            raise create_dsn_error("a host differs between IDNA 2003 and IDNA 2008; write its ASCII form (xn--...)")
        self.address = address or self.host
        self.socket_path = self.get_socket_path(self.address) if self.address.startswith("/") else None

    def get_socket_path(self, directory: str) -> str:
        return os.path.join(directory, f".s.PGSQL.{self.port}")

    def find_default_host(self) -> str:
        for directory in SOCKET_DIRECTORIES:
            if os.path.exists(self.get_socket_path(directory)):
                return directory
        return "localhost"

    def __str__(self) -> str:
        if self.socket_path:
            return self.socket_path
        if ":" in self.host:
            return f"[{self.host}]:{self.port}"
        return f"{self.host}:{self.port}"


class Dsn:
    """Connection settings. The DSN overrides the service file, which overrides the PG* variables.

    The constructor validates them, and raises StoreError. `dsn[name]` is a parameter's value, or "" if it is unset.
    """

    def __init__(self, text: str) -> None:
        url_settings = parse_url(text.strip())
        self.label = remove_passwords(text.strip())
        settings = {name: os.environ[variable] for name, variable in PARAMETERS.items() if os.environ.get(variable)}
        if service := url_settings.get("service") or settings.get("service"):
            settings.update(read_service(service))
        settings.update(url_settings)
        self.settings = settings
        if os.environ.get("PGREQUIRESSL", "").startswith("1") and settings.get("sslrootcert") != "system":
            settings.setdefault("sslmode", "require")
        self.has_explicit_target = "target_session_attrs" in settings
        if settings.get("sslrootcert") == "system" and settings.setdefault("sslmode", "verify-full") != "verify-full":
            raise create_dsn_error("sslrootcert=system needs sslmode=verify-full")
        for name, choices in CHOICES.items():
            if settings.setdefault(name, choices[0]) not in choices:
                raise create_dsn_error(
                    f"{name} must be one of: {', '.join(choices)} (its variable is {PARAMETERS[name]})"
                )
        if self["sslsni"] == "0" and self["sslmode"] == "verify-full":
            raise create_dsn_error("sslsni=0 (PGSSLSNI) cannot be combined with sslmode=verify-full; remove sslsni")
        self.minimum_tls_version = self.parse_tls_version("ssl_min_protocol_version", "TLSv1.2")
        self.maximum_tls_version = self.parse_tls_version("ssl_max_protocol_version", "TLSv1.3")
        if self.minimum_tls_version > self.maximum_tls_version:
            raise create_dsn_error("ssl_min_protocol_version (TLSv1.2 by default) is above ssl_max_protocol_version")
        self.allowed_methods = parse_require_auth(self["require_auth"])
        for name, default in INTEGER_DEFAULTS.items():
            if not re.fullmatch(r"-?[0-9]{1,9}", settings.setdefault(name, str(default))):
                raise create_dsn_error(f"{name} must be a whole number")
        self.user = settings.get("user") or get_login_name()
        self.database = settings.get("dbname") or self.user
        self.servers = list_servers(self["host"], self["hostaddr"], self["port"])

    def __getitem__(self, name: str) -> str:
        return self.settings.get(name, "")

    def get_integer(self, name: str) -> int:
        return max(0, int(self[name]))

    def parse_tls_version(self, name: str, default: str) -> int:
        version = (self[name] or default).lower()
        if version not in TLS_VERSIONS:
            raise create_dsn_error(f"{name} ({PARAMETERS[name]}) must be one of: TLSv1, TLSv1.1, TLSv1.2, TLSv1.3")
        return TLS_VERSIONS[version]

    def list_targets(self, is_writer: bool) -> list[str]:
        """Return the target_session_attrs of each pass over the servers. By default, a writer skips standbys."""
        target = self["target_session_attrs"]
        if not is_writer:
            return ["standby", "any"] if target == "prefer-standby" else [target]
        if target == "prefer-standby" or (not self.has_explicit_target and len(self.servers) > 1):
            return ["read-write"]
        return [target]

    def get_passfile_path(self) -> str:
        return self["passfile"] or os.path.expanduser("~/.pgpass")

    def describe_missing_password(self) -> str:
        path = self.get_passfile_path()
        if os.path.isfile(path) and (mode := os.stat(path).st_mode & 0o777) & 0o077:
            return f"the password file {path} is ignored because its permissions are {mode:04o}; run chmod 0600 on it"
        return "neither the DSN, PGPASSWORD nor ~/.pgpass has one"

    def find_password(self, server: Server) -> str | None:
        """Return the configured password, or else the first password file entry that matches `server` and the login."""
        if self["password"]:
            return self["password"]
        host = "localhost" if server.host in SOCKET_DIRECTORIES else server.host
        login = (host, str(server.port), self.database, self.user)
        for *patterns, password in read_password_file(self.get_passfile_path()):
            if all(pattern == "*" or unescape_field(pattern) == part for pattern, part in zip(patterns, login)):
                return unescape_field(password)
        return None


def parse_url(text: str) -> dict[str, str]:
    """Parse `text`, of the form `postgres://user:password@host:port,host:port/dbname?name=value`, into parameters."""
    location, _, query = text.partition("://")[2].partition("?")
    authority, slash, database = location.partition("/")
    if "@" in database or ("@" in query and not slash and ":" in authority.rpartition("@")[2]):
        raise create_dsn_error(f'it has an "@" after the host ({ENCODING_HINT})')
    login, _, hosts = authority.rpartition("@")
    user, _, password = login.partition(":")
    names, ports = zip(*map(split_host, hosts.split(",")))
    parts = {"user": user, "password": password, "host": ",".join(names), "port": ",".join(ports), "dbname": database}
    parts.update(parse_query(query))
    return {name: decode_percent_escapes(value) for name, value in parts.items() if value}


def remove_passwords(text: str) -> str:
    """Return a valid DSN without its `password` and `sslpassword`, for use in messages."""
    location, _, query = text.partition("?")
    pairs = [pair for pair in query.split("&") if pair and not pair.startswith(("password=", "sslpassword="))]
    location = re.sub(r"(://[^:]*):.*@", r"\1@", location, flags=re.DOTALL)
    if not pairs:
        return location
    return f"{location}?{'&'.join(pairs)}"


def split_host(text: str) -> tuple[str, str]:
    """Split `host:port`, where either may be missing and an IPv6 address is in brackets."""
    match = re.fullmatch(r"(?:\[([^\[\]]+)\]|([^\[\]:]*))(?::([^:]*))?", text)
    if not match:
        raise create_dsn_error("a host must read name, name:port or [IPv6 address]:port")
    return match[1] or match[2], match[3] or ""


def parse_query(query: str) -> dict[str, str]:
    """Parse `query`. An unknown parameter is an error, as a misspelled sslmode could send the password unencrypted."""
    parameters = {}
    for pair in filter(None, query.split("&")):
        name, equals, value = ("sslmode=require" if pair == "ssl=true" else pair).partition("=")
        if equals and name == "requiressl":
            parameters["sslmode"] = "require" if value.startswith("1") else "prefer"
        elif equals and name in PARAMETERS:
            parameters[name] = value
        elif not equals or "@" in query or "password=" in query:
            hint = format_suggestion(name, PARAMETERS)
            raise create_dsn_error(f"a parameter is unknown or has no value{hint}; {ENCODING_HINT}")
        else:
            hint = f"{format_suggestion(name, PARAMETERS)}; a server setting is written options=-c%20NAME%3DVALUE"
            raise create_dsn_error(f'unknown parameter "{name}"{hint}')
    return parameters


def decode_percent_escapes(value: str) -> str:
    if re.search(r"%(?![0-9A-Fa-f]{2})|%00", value):
        raise create_dsn_error(f'it has a "%" that encodes no character ({ENCODING_HINT})')
    return unquote(value, errors="surrogateescape")


def list_servers(hosts: str, addresses: str, ports: str) -> list[Server]:
    """Zip the comma-separated `hosts`, `addresses` and `ports`. A single port applies to every host."""
    server_count = len((hosts or addresses).split(","))
    columns = [text.split(",") if text else [""] * server_count for text in (hosts, addresses)]
    columns.append(ports.split(",") if "," in ports else [ports] * server_count)
    if any(len(column) != server_count for column in columns):
        raise create_dsn_error("host, hostaddr and port list different numbers of servers")
    return [Server(*parts) for parts in zip(*columns)]


def get_login_name() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:
        raise create_dsn_error("it names no user, and this process has no login name") from None


def read_service(service: str) -> dict[str, str]:
    """Return the parameters of the section `service` in the user's service file, or else in PGSYSCONFDIR."""
    paths = [os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf")]
    if directory := os.environ.get("PGSYSCONFDIR"):
        paths.append(os.path.join(directory, "pg_service.conf"))
    for path in paths:
        sections = configparser.ConfigParser(interpolation=None, strict=False, delimiters=["="])
        try:
            if not sections.read(path, encoding="utf-8-sig") and path == os.environ.get("PGSERVICEFILE"):
                raise create_dsn_error(f"cannot read PGSERVICEFILE {path}")
        except configparser.Error, UnicodeError:
            raise create_dsn_error(f"{path} is not a service file") from None
        if sections.has_section(service):
            break
    else:
        raise create_dsn_error(f'{" or ".join(paths)} has no service "{service}"')
    for name in sections[service].keys() - PARAMETERS.keys():
        raise create_dsn_error(f'{path}: unknown parameter "{name}"{format_suggestion(name, PARAMETERS)}')
    return dict(sections[service])


def read_password_file(path: str) -> list[list[str]]:
    """Return the five-field entries of the file `path`. As in libpq, a missing or non-private file is ignored."""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                return []
            lines = file.read().split("\n")
    except OSError:
        return []
    rows = [re.findall(r"((?:\\.|[^:])*):", f"{line}:")[:5] for line in lines if not line.startswith("#")]
    return [row for row in rows if len(row) == 5]


def unescape_field(field: str) -> str:
    return re.sub(r"\\(.)", r"\1", field)
