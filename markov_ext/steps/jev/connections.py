"""The settings and the API key of a Jev connection."""

import contextlib
import os

from markov import (
    Json,
    OneOf,
    Program,
    RecordOf,
    SecretRegistry,
    TemplateError,
    ValidationError,
    format_suggestion,
    parse_count,
    parse_duration,
    parse_name,
    parse_string,
)

CONNECTION_DEFAULTS = {"model": "jev-latest", "timeout": 120.0, "concurrency": 1}


def parse_base_url(value: Json) -> str:
    url = parse_string(value).strip().rstrip("/")
    scheme, _, address = url.partition("://")
    has_host = address[:1] not in ("", "/")
    if scheme.lower() not in ("http", "https") or not has_host or any(character in address for character in "@?#{ "):
        raise ValidationError("must be an http:// or https:// URL, with no login, query or template")
    return url


CONNECTION = RecordOf(
    {
        "type": OneOf("jev"),
        "base_url": parse_base_url,
        **dict.fromkeys(("model", "api_key_env", "api_key_file"), parse_name),
        "timeout": parse_duration,
        "concurrency": parse_count,
    },
    ("type", "base_url"),
)


def get_connection(program: Program, name: str) -> dict[str, Json]:
    """Return the settings of connection `name`. A setting that is absent or 0 has its default."""
    if name not in program.connections:
        raise TemplateError(f'unknown connection "{name}"{format_suggestion(name, program.connections)}')
    settings = {key: value for key, value in CONNECTION(program.connections[name]).items() if value}
    return {**CONNECTION_DEFAULTS, **settings}


def read_api_key(connection: dict[str, Json], path: str) -> str:
    """Read the current key from `api_key_env`, or from `path`, which is the resolved `api_key_file`."""
    if "api_key_file" not in connection:
        return os.environ.get(connection.get("api_key_env", ""), "").strip()
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read().strip()


def register_connection_keys(program: Program, secrets: SecretRegistry) -> None:
    """Register the API keys as secrets before the first step runs, since any step might print them."""
    for name in program.connections:
        connection = get_connection(program, name)
        path = os.path.expanduser(connection.get("api_key_file", ""))
        if not path or os.path.isfile(path):  # reading a FIFO here would consume the key before the request
            with contextlib.suppress(OSError):
                secrets.register_secret(f"{name}.api_key", read_api_key(connection, path))
