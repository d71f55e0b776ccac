"""Finds the credentials in URLs and headers, so that they are masked like any other secret."""

import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import unquote

from markov import SecretRegistry

type Credential = tuple[str, str]  # the name in its `<secret:NAME>` mask, and its text

CREDENTIAL_HEADER = re.compile(r"(?i)auth(?!or\b)|token|secret|passw|cookie|credential|signature|(?<!idempotency-)key")
NON_SECRET_HEADER = re.compile(
    r"(?i)accept(-(charset|encoding|language))?|content-(type|encoding|language|length)|cache-control|connection|date"
    r"|from|host|origin|pragma|prefer|traceparent|user-agent|via"
)
URL_PASSWORD = re.compile(r"://[^/?#:]*:([^/?#]+)@")


def register_credentials(secrets: SecretRegistry, credentials: Iterable[Credential]) -> None:
    for name, text in credentials:
        secrets.register_secret(name, str(text))


def find_url_credentials(url: str) -> list[Credential]:
    """Return the password in the userinfo of `url`, both as written and percent-decoded."""
    match = URL_PASSWORD.search(url)
    return [("url_password", match[1]), ("url_password", unquote(match[1]))] if match else []


def find_header_credentials(headers: Mapping[str, object]) -> Iterator[Credential]:
    """Yield the values of the `headers` whose names match CREDENTIAL_HEADER."""
    return extract_header_values({name: value for name, value in headers.items() if CREDENTIAL_HEADER.search(name)})


def find_callback_header_credentials(headers: Mapping[str, object]) -> Iterator[Credential]:
    """Yield the values of all `headers` except NON_SECRET_HEADER, since a receiver may use any header name."""
    return extract_header_values(
        {name: value for name, value in headers.items() if not NON_SECRET_HEADER.fullmatch(name)}
    )


def extract_header_values(headers: Mapping[str, object]) -> Iterator[Credential]:
    """Yield each string value without its authentication scheme: `abc` for `Bearer abc`."""
    for name, value in headers.items():
        if isinstance(value, str):
            yield name, re.sub(r"(?i)^(bearer|basic|token) +", "", value.strip())
