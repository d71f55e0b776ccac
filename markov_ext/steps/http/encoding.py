"""Encodes URLs and request bodies, escaping each interpolated value so that it cannot change their structure."""

import re
from urllib.parse import quote, unquote_plus

from markov import (
    Interpolation,
    Json,
    RenderedTemplate,
    StepError,
    format_data,
    parse_json,
    parse_json_container,
    to_json,
    to_stored_json,
)
from markov_ext.formats.surrogates import has_surrogates

JSON_TYPE_PATTERN = re.compile(r"(?i)[/+]json\s*(;|$)")
TEXT_TYPE_PATTERN = re.compile(r"(?i)\s*(text/|[^;]*[/+-](json|ndjson|xml|yaml|csv|javascript)\s*(;|$))")
CHARSET_PATTERN = re.compile(r'(?i);\s*charset\s*=\s*"?([^\s";]+)')
FORM_TYPE = "application/x-www-form-urlencoded"
PRE_ESCAPED_FILTERS = ("safe", "urlencode")

type TemplateParts = list[str | Interpolation]


def get_template_parts(text: str) -> TemplateParts:
    return text.parts if isinstance(text, RenderedTemplate) else [text]


def percent_encode(text: str) -> str:
    return quote(text, safe="", errors="surrogateescape")


def get_text_charset(content_type: str) -> str | None:
    """Return the charset of a textual media type, or None for other types, even if they declare a charset."""
    if not TEXT_TYPE_PATTERN.match(content_type):
        return None
    match = CHARSET_PATTERN.search(content_type)
    return match[1] if match else "utf-8"


def join_url(base: str, path: str) -> TemplateParts:
    """Return the parts of `base` and `path`, with exactly one slash between them."""
    path_parts = get_template_parts(path)
    if not path or path[0] == "?" or "?" in base:
        return [*get_template_parts(base), *path_parts]
    separator = "" if path[0] == "/" else "/"
    return [render_url(get_template_parts(base)).strip().rstrip("/"), separator, *path_parts]


def render_url(parts: TemplateParts) -> str:
    """Join `parts`, escaping each value for its URL component. A leading value is unescaped: it can be a full URL."""
    url = ""
    in_query = False
    for index, part in enumerate(parts):
        if isinstance(part, str):
            text = part
        elif part.escaping in PRE_ESCAPED_FILTERS or not url:
            text = part.text
        elif in_query:
            text = percent_encode(format_data(part.value) if isinstance(part.value, bool) else part.text)
        else:
            literal_suffix = "".join(later for later in parts[index:] if isinstance(later, str))
            text = escape_before_query(part.text, url, literal_suffix)
        if not isinstance(part, str) and part.escaping != "safe" and url and not in_query:
            reject_parent_segment(text)
        url += text
        in_query = in_query or "?" in text
    return url


def reject_parent_segment(text: str) -> None:
    """Reject a `..` segment in `text`. A server resolves it even if percent-encoded, which changes the target."""
    if ".." in text.partition("?")[0].split("/"):
        raise StepError('a value in the URL\'s path has a ".." segment; add | safe to allow it')


def escape_before_query(text: str, prefix: str, suffix: str) -> str:
    """Escape a value in the userinfo or the path. `prefix` is the preceding URL, and `suffix` the later literals.

    Userinfo is fully percent-encoded. A path value can start a query only if `suffix` has no `/` or `?`.
    """
    if re.fullmatch(r"\s*\w+://[^/]*", prefix) and re.match(r"[^/?]*@", suffix):
        return percent_encode(text).replace("..", "%2E%2E")  # Keeps reject_parent_segment from matching userinfo.
    text = text.replace("#", "%23")
    return text.replace("?", "%3F") if "/" in suffix or "?" in suffix else text


def split_query(url: str) -> list[str]:
    return [pair for pair in url.partition("#")[0].partition("?")[2].split("&") if pair]


def get_pair_name(pair: str) -> str:
    return unquote_plus(pair.partition("=")[0])


def merge_query(url: str, query: dict[str, Json]) -> str:
    """Return `url` with the names in `query` replaced. A list repeats its name, and None removes it."""
    if not query:
        return url
    pairs = [pair for pair in split_query(url) if get_pair_name(pair) not in query]
    return re.split(r"[?#]", url, maxsplit=1)[0] + "?" + "&".join(pairs + encode_pairs(query))


def encode_pairs(fields: dict[str, Json]) -> list[str]:
    """Return the `name=value` pairs of a query or a form."""
    pairs = []
    for name, value in fields.items():
        values = value if isinstance(value, list) else [value]
        pairs += [f"{percent_encode(name)}={percent_encode(format_data(item))}" for item in values if item is not None]
    return pairs


def encode_text(text: str, content_type: str) -> bytes:
    """Encode text in the charset that `content_type` declares. Binary data keeps its bytes."""
    charset = get_text_charset(content_type)
    if charset is None or has_surrogates(text):
        return text.encode(errors="surrogateescape")
    try:
        return text.encode(charset)
    except LookupError:
        return text.encode()
    except UnicodeError:
        raise StepError(f'the body cannot be encoded in the Content-Type\'s charset "{charset}"; use utf-8') from None


def encode_body(body: Json, content_type: str) -> bytes:
    """Encode `body` as a form or as text if `content_type` and its type call for it, and otherwise as JSON."""
    is_form = content_type.lower().startswith(FORM_TYPE)
    if isinstance(body, dict) and is_form:
        return "&".join(encode_pairs(body)).encode()
    if isinstance(body, str) and not JSON_TYPE_PATTERN.search(content_type):
        return encode_text(render_form(get_template_parts(body)) if is_form else body, content_type)
    if isinstance(body, str):
        document = render_json(get_template_parts(body))
        if not isinstance(parse_json_container(document), str):  # The template is a JSON object or array.
            return document.encode(errors="backslashreplace")
    return to_json(body).encode(errors="backslashreplace")


def render_form(parts: TemplateParts) -> str:
    """Join `parts` into form data, percent-encoding each interpolated value that follows an `=`."""
    texts = []
    in_value = False
    for part in parts:
        if isinstance(part, str):
            in_value = "=" in part.rpartition("&")[2] or (in_value and "&" not in part)
            texts.append(part)
        elif in_value and part.escaping not in PRE_ESCAPED_FILTERS:
            texts.append(percent_encode(part.text))
        else:
            texts.append(part.text)
    return "".join(texts)


def render_json(parts: TemplateParts) -> str:
    """Join `parts` into JSON. A value inside a string literal is escaped, and any other value keeps its type."""
    texts: list[str] = []
    in_string = False
    for index, part in enumerate(parts):
        if isinstance(part, str):
            unescaped_quote_count = re.findall(r'\\.|"', part).count('"')
            if unescaped_quote_count % 2 == 1:
                in_string = not in_string
            texts.append(part)
        elif in_string and part.escaping != "safe":
            texts.append(to_stored_json(part.text)[1:-1])
        elif needs_quotes(part, texts[-1] if texts else "", parts[index + 1 : index + 2]):
            texts.append(to_stored_json(part.text))
        else:
            texts.append("null" if part.value is None else format_data(part.value))
    return "".join(texts)


def needs_quotes(interpolation: Interpolation, prefix: str, next_parts: TemplateParts) -> bool:
    """Return whether `interpolation` is an entire member value or element, and is not valid JSON there."""
    if interpolation.escaping == "safe" or not isinstance(interpolation.value, str):
        return False
    if not next_parts or not isinstance(next_parts[0], str) or not re.match(r"\s*[,}\]]", next_parts[0]):
        return False
    if prefix.rstrip().endswith(":"):
        return not is_valid_json(interpolation.text)
    # After a bracket or a comma, the text may be several elements or members, as from `join`.
    return (
        prefix.rstrip().endswith(("[", ","))
        and not is_valid_json(f"[{interpolation.text}]")
        and not is_valid_json(f"{{{interpolation.text}}}")
    )


def is_valid_json(text: str) -> bool:
    try:
        parse_json(text)
    except ValueError:
        return False
    return True
