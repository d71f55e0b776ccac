"""A request's URL and headers, validated and encoded for transmission."""

import base64
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

from markov import __version__
from markov_ext.http_client.errors import NetworkError
from markov_ext.http_client.url_target import encode_target, is_idna_ambiguous

DEFAULT_PORTS = {"http": 80, "https": 443}
TOKEN_PATTERN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


class Url:
    """A parsed and percent-encoded http or https URL. `origin` contains no credentials, so messages can include it."""

    def __init__(self, text: str) -> None:
        try:
            # urlsplit would silently drop tabs and line breaks.
            parts = urlsplit(re.sub(r"[\t\r\n]", lambda match: quote(match[0]), text.strip()))
            port = parts.port
            self.host = (parts.hostname or "").encode("idna").decode()
        except ValueError:
            raise NetworkError("the URL has an invalid host or port") from None
        if is_idna_ambiguous(parts.hostname or ""):
            raise NetworkError("the URL's host differs between IDNA 2003 and IDNA 2008; write its ASCII form (xn--...)")
        if parts.scheme not in DEFAULT_PORTS:
            raise NetworkError("the URL must start with http:// or https://")
        if not self.host or re.search(r"[\x00-\x20\x7f]", self.host):
            raise NetworkError("the URL has no valid host")
        self.scheme = parts.scheme
        self.port = DEFAULT_PORTS[self.scheme] if port is None else port
        self.authority = f"[{self.host}]" if ":" in self.host else self.host
        if self.port != DEFAULT_PORTS[self.scheme]:
            self.authority += f":{self.port}"
        self.origin = f"{self.scheme}://{self.authority}"
        target = parts.path or "/"
        if parts.query:
            target += f"?{parts.query}"
        self.target = encode_target(target.encode(errors="surrogateescape"))
        self.credentials: tuple[str, str] | None = None
        if "@" in parts.netloc:
            username = unquote(parts.username or "", errors="surrogateescape")
            password = unquote(parts.password or "", errors="surrogateescape")
            self.credentials = (username, password)


def encode_basic_auth(username: str, password: str) -> str:
    """Return the value of an Authorization header for HTTP basic authentication."""
    return "Basic " + base64.b64encode(f"{username}:{password}".encode(errors="surrogateescape")).decode()


def build_standard_headers(url: Url) -> dict[str, str]:
    headers = {"Host": url.authority, "User-Agent": f"markov/{__version__}"}
    if url.credentials:
        headers["Authorization"] = encode_basic_auth(*url.credentials)
    return headers


def add_default_headers(headers: Mapping[str, str], defaults: Mapping[str, str]) -> dict[str, str]:
    """Merge `headers` over `defaults`, comparing names case-insensitively."""
    header_names = {name.lower() for name in headers}
    return {**{name: value for name, value in defaults.items() if name.lower() not in header_names}, **headers}


def encode_headers(headers: Mapping[str, str]) -> dict[str, bytes]:
    """Encode the header values. An invalid header raises NetworkError, whose message excludes the value."""
    encoded = {}
    for name, value in headers.items():
        value = value.strip()
        if not TOKEN_PATTERN.fullmatch(name):
            raise NetworkError(f"{name!r} is not a valid header name")
        if "\n" in value or "\r" in value or "\0" in value:
            raise NetworkError(f'the value of header "{name}" holds a line break or a NUL')
        try:
            encoded[name] = value.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            raise NetworkError(f'the value of header "{name}" is not valid Unicode') from None
    return encoded
