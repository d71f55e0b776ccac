"""Selects a proxy from the http_proxy, https_proxy and no_proxy environment variables."""

import functools
import os
lazy import ipaddress
lazy import urllib.request

from markov_ext.http_client.errors import NetworkError
from markov_ext.http_client.message import Url


@functools.lru_cache(maxsize=256)
def find_proxy(scheme: str, host: str, port: int) -> Url | None:
    """Return the proxy URL for a server, or None for a direct connection."""
    if not any(name.lower() == f"{scheme}_proxy" for name in os.environ):
        return None
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(scheme)
    no_proxy_entries = proxies.get("no", "").replace(",", " ").split()
    if not proxy or any(matches_no_proxy_entry(entry, host, port) for entry in no_proxy_entries):
        return None
    if "://" in proxy and not proxy.lower().startswith("http://"):
        raise NetworkError(f"{scheme}_proxy must name an http:// proxy")
    try:
        return Url(proxy if "://" in proxy else f"http://{proxy}")
    except NetworkError as error:
        raise NetworkError(f"{scheme}_proxy: {error}") from None


def matches_no_proxy_entry(entry: str, host: str, port: int) -> bool:
    """Return whether `entry` (`*`, a domain, an address or a network) matches `host` and `port`."""
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        suffix = "." + entry.lower().lstrip("*.")
        return entry == "*" or f".{host}".endswith(suffix) or f".{host}:{port}".endswith(suffix)
