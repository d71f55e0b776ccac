"""Builds the request for the next page from a page number, a cursor, a URL in the body or a Link header."""

import re
from urllib.parse import urljoin

from markov import (
    MISSING,
    Json,
    StepError,
    format_key_suggestion,
    format_value,
    get_by_path,
    parse_count,
    to_text,
    validate_value,
)
from markov_ext.http_client.client import NetworkError, Url
from markov_ext.steps.http.encoding import get_pair_name, merge_query, split_query
from markov_ext.steps.http.misspelling import find_similar_pointer_paths
from markov_ext.steps.http.request import Request

LINK_PATTERN = re.compile(r'<([^<>]*)>((?:[^,"<]|"(?:[^"\\]|\\.)*")*)')
LINK_PARAMETER_PATTERN = re.compile(r';\s*([\w*-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s;]*))')
NEXT_RELATION_PATTERN = re.compile(r"""(?i)\brel\s*=\s*["']?next(?![\w-])""")


def get_page_number(request: Request, name: str) -> int:
    """Return the page number in the query parameter `name`. The default is 1."""
    values = [pair.partition("=")[2] for pair in split_query(request.url_text) if get_pair_name(pair) == name]
    if not values:
        return 1
    number: int = validate_value(parse_count, values[-1], f'the query\'s "{name}"')
    return number


def set_query_param(request: Request, name: str, value: Json) -> Request:
    return request.replace_url(merge_query(request.url_text, {name: value}))


def check_pointer_path(body: Json, settings: dict[str, Json]) -> None:
    """Raise StepError if the `next` or `cursor` path is missing from `body` and a similar path exists."""
    strategy = "next" if "next" in settings else "cursor"
    path = settings.get(strategy)
    if path and get_by_path(body, path, MISSING) is MISSING and (candidates := find_similar_pointer_paths(body, path)):
        suggestion = format_key_suggestion(path, candidates[:3])
        raise StepError(f'paginate\'s {strategy} "{path}" is not in the reply{suggestion}')


def build_next_request(
    sent_request: Request, final_request: Request, output: dict[str, Json], settings: dict[str, Json], has_items: bool
) -> Request | None:
    """Return the next page's request, or None after the last page. Relative links resolve against `final_request`."""
    if page_param := settings.get("page_param"):
        if not has_items:
            return None
        return set_query_param(sent_request, page_param, get_page_number(sent_request, page_param) + 1)
    path = settings.get("next") or settings.get("cursor")
    if path:
        pointer = get_by_path(output["body"], path)
    else:
        pointer = find_next_link(output["headers"].get("link", ""), final_request.url_text)
    if pointer is None or pointer is False or pointer == "":
        return None
    if "cursor" in settings:
        next_request = set_query_param(sent_request, settings["cursor_param"], to_text(pointer))
    elif isinstance(pointer, str):
        next_request = final_request.replace_url(pointer)
    else:
        raise StepError(f'"{path}" must hold the next page\'s URL, not {format_value(pointer)}')
    if not has_items and next_request.url_text == sent_request.url_text:
        return None  # Some servers always send a pointer, and mark the end by repeating it on an empty page.
    return next_request


def find_next_link(header: str, url: str = "") -> str | None:
    """Return the target of `rel="next"` in the Link header (RFC 8288) of the page at `url`."""
    for link in LINK_PATTERN.finditer(header):
        relations: list[str] = []
        anchor = ""
        for name, quoted, unquoted in LINK_PARAMETER_PATTERN.findall(link[2]):
            value = re.sub(r"\\(.)", r"\1", quoted) or unquoted.strip("'")
            if name.lower() == "rel":
                relations += value.lower().split()
            elif name.lower() == "anchor":
                anchor = value
        if "next" in relations and is_same_resource(anchor, url):
            return link[1]
    if NEXT_RELATION_PATTERN.search(header) and LINK_PATTERN.sub("", header).strip(", \t"):
        raise StepError('the Link header has rel="next" but is malformed; use paginate\'s next, cursor or page_param')
    return None


def is_same_resource(anchor: str, url: str) -> bool:
    """Return whether `anchor` resolves to `url`. A link with any other anchor belongs to another resource."""
    if not anchor:
        return True
    try:
        resolved_anchor = urljoin(url, anchor)
        if "#" in resolved_anchor:
            return False
        anchor_url = Url(resolved_anchor)
        page_url = Url(url)
    except NetworkError, ValueError:
        return False
    return (anchor_url.origin, anchor_url.target) == (page_url.origin, page_url.target)
