"""Creates listeners from the --callback flags. The module of a scheme is imported only if a URL uses it."""

lazy from argparse import Namespace

from markov import Listener, MarkovError, SecretRegistry, describe_error, format_suggestion
lazy from markov_ext.callbacks.grpc import GrpcListener
lazy from markov_ext.callbacks.jsonl import open_jsonl_listener
lazy from markov_ext.callbacks.tty import open_tty_listener
lazy from markov_ext.callbacks.webhook import WebhookListener
lazy from markov_ext.secrets.credentials import (
    find_callback_header_credentials,
    find_url_credentials,
    register_credentials,
)

SCHEMES = ("jsonl", "tty", "http", "https", "grpc", "grpcs")


def parse_header_flag(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator or len(name.split()) != 1 or ":" in name:
        raise MarkovError("--callback-header must be written Name=value")
    return name.strip(), value.strip()


def open_callbacks(args: Namespace, secrets: SecretRegistry) -> list[Listener]:
    """Return one listener for each --callback. An invalid flag raises MarkovError here, before the run starts."""
    headers = dict(map(parse_header_flag, args.callback_header or ()))
    if headers or any("@" in url for url in args.callback):
        register_credentials(secrets, find_callback_header_credentials(headers))
        for url in args.callback:
            register_credentials(secrets, find_url_credentials(url))
    return [open_callback(url.strip(), headers, args) for url in args.callback]


def open_callback(url: str, headers: dict[str, str], args: Namespace) -> Listener:
    scheme, separator, target = url.partition("://")
    if not separator or scheme.lower() not in SCHEMES:
        prefixes = ", ".join(f"{name}://" for name in SCHEMES)
        raise MarkovError(f"--callback must start with one of {prefixes}{format_suggestion(scheme, SCHEMES)}")
    try:
        return create_listener(scheme.lower(), target, headers, args)
    except (MarkovError, OSError) as error:
        raise MarkovError(f"--callback {scheme}://: {describe_error(error)}") from error


def create_listener(scheme: str, target: str, headers: dict[str, str], args: Namespace) -> Listener:
    """Create the listener for `scheme`, which is one of SCHEMES. `target` is the part of the URL after `://`."""
    buffer_size = args.callback_buffer_size
    ca_file = args.callback_tls_cert
    is_insecure = args.callback_tls_insecure
    match scheme:
        case "jsonl":
            return open_jsonl_listener(target, buffer_size)
        case "tty":
            return open_tty_listener(target, buffer_size)
        case "http" | "https":
            return WebhookListener(f"{scheme}://{target}", headers, ca_file, is_insecure, buffer_size)
        case _:
            return GrpcListener(scheme, target, headers, ca_file, is_insecure, buffer_size)
