"""Fetches the pages of a paginated resource and concatenates their items."""

from urllib.parse import unquote_plus

from markov import MISSING, Json, StepError, format_value, get_by_path, is_truthy
from markov_ext.secrets.credentials import CREDENTIAL_HEADER
from markov_ext.steps.http.encoding import get_pair_name, split_query
from markov_ext.steps.http.exchange import Exchange
from markov_ext.steps.http.pointers import build_next_request, check_pointer_path, get_page_number, set_query_param
from markov_ext.steps.http.request import Request

DEFAULT_PAGE_LIMIT = 1000
MAX_DISPLAYED_PAIR_LENGTH = 200


def fetch_pages(exchange: Exchange, request: Request, settings: dict[str, Json]) -> dict[str, Json]:
    """Return the output of the last page, with the items of all pages as its body."""
    context = exchange.context
    paginator: Paginator | None = context.retry_state
    if paginator is None or not paginator.can_continue():
        paginator = Paginator(request, settings)
    context.retry_state = paginator
    output = paginator.fetch_remaining_pages(exchange)
    context.retry_state = None  # If failed_when rejects this output, the next try restarts at the first page.
    return output


class Paginator:
    """The state of one paginated read. A failed page adds no items, so that a retry can request it again."""

    def __init__(self, request: Request, settings: dict[str, Json]) -> None:
        self.settings = settings
        self.page_param = settings.get("page_param")
        self.first_request = request
        self.pending_request = request
        if self.page_param:
            self.pending_request = set_query_param(request, self.page_param, get_page_number(request, self.page_param))
        self.items: list[Json] = []
        self.previous_items: list[Json] = []
        self.page_number_by_url: dict[str, int] = {}
        self.page_count = 0
        self.received_bytes = 0
        self.failed_status: int | None = None
        self.baseline_error_fields: dict[str, Json] = {}  # error fields of the last page that had items

    def can_continue(self) -> bool:
        """Return whether a retry can continue at `pending_request` instead of restarting.

        A 4xx status other than 408 and 429 can mean that the pointer expired. A cursor that has not yet changed can
        be a server-side scroll, which the failed request may have advanced.
        """
        if self.failed_status in range(400, 500):
            return self.failed_status in (408, 429)
        distinct_urls = {*self.page_number_by_url, self.pending_request.url_text}
        return "cursor" not in self.settings or len(distinct_urls) > 2

    def fetch_remaining_pages(self, exchange: Exchange) -> dict[str, Json]:
        context = exchange.context
        exchange.received_bytes = self.received_bytes
        while True:
            context.partial_output = None
            self.failed_status = None
            try:
                if output := self.fetch_page(exchange):
                    return output
            except StepError as error:
                self.failed_status = get_by_path(error.output, "status_code")
                cause = str(error).removeprefix(f"{self.pending_request}: ")
                raise StepError(f"{self.describe_pending_page(context.is_secret)}: {cause}", error.output) from error

    def fetch_page(self, exchange: Exchange) -> dict[str, Json] | None:
        """Fetch `pending_request`. Return the step's output if it is the last page, and otherwise None."""
        final_request, output = exchange.fetch_output(self.pending_request)
        if output["status_code"] >= 400:  # a status that ignore_status covers
            is_past_last_page = self.page_param and output["status_code"] == 404
            if self.page_count and not is_past_last_page:
                raise exchange.create_status_error(final_request, output)
            body = self.items if self.page_count else output["body"]
            return {**output, "body": body, "pages": self.page_count + 1, "truncated": False}
        items_path = self.settings.get("items", ".")
        page_items = extract_items(output, items_path, self.baseline_error_fields, exchange.context.is_secret)
        if page_items:
            self.baseline_error_fields = get_error_fields(output["body"])
        if not self.page_count:
            check_pointer_path(output["body"], self.settings)
        next_request = build_next_request(self.pending_request, final_request, output, self.settings, bool(page_items))
        self.check_progress(page_items, next_request)
        self.items += page_items
        self.previous_items = page_items
        self.page_count += 1
        self.received_bytes = exchange.received_bytes
        self.page_number_by_url[self.pending_request.url_text] = self.page_count
        if next_request is None or self.page_count == self.settings.get("max_pages"):
            return {**output, "body": self.items, "pages": self.page_count, "truncated": next_request is not None}
        self.pending_request = next_request
        return None

    def check_progress(self, page_items: list[Json], next_request: Request | None) -> None:
        """Raise StepError if pagination is in a cycle, or exceeds DEFAULT_PAGE_LIMIT without max_pages."""
        current_url = self.pending_request.url_text
        has_pointer_changed = not self.page_param and (next_request is None or next_request.url_text != current_url)
        if page_items and page_items == self.previous_items and not has_pointer_changed:
            raise self.create_cycle_error(f"it has the same items as page {self.page_count}")
        if next_request is None or self.page_count + 1 == self.settings.get("max_pages"):
            return
        next_url = next_request.url_text
        if next_url == current_url:
            if "cursor" not in self.settings:  # A scroll cursor is constant and returns new items on each request.
                raise self.create_cycle_error("it points to itself")
        elif next_url in self.page_number_by_url:
            raise self.create_cycle_error(f"it points back to page {self.page_number_by_url[next_url]}")
        request_limit = DEFAULT_PAGE_LIMIT
        if self.page_param:
            request_limit += 1  # page_param detects the end by requesting one empty page.
        if "max_pages" not in self.settings and self.page_count + 1 >= request_limit:
            raise StepError(f"there are more than {DEFAULT_PAGE_LIMIT:,} pages; set max_pages to read more or fewer")

    def create_cycle_error(self, symptom: str) -> StepError:
        names = [name for name in ("cursor_param", "page_param", "cursor", "next") if name in self.settings]
        if names:
            subject = "paginate's " + " and ".join(f'{name} "{self.settings[name]}"' for name in names)
        else:
            subject = "the server's Link header"
        return StepError(f"{symptom}, so the pages do not advance; check {subject}")

    def describe_pending_page(self, is_secret: bool) -> str:
        """Describe the pending page by only the query pairs that identify it, since a query can contain credentials."""
        description = f"page {self.page_count + 1}, {self.pending_request}"
        pairs = [pair for pair in split_query(self.pending_request.url_text) if self.is_displayable_pair(pair)]
        if pairs and not is_secret:
            description += "?" + "&".join(pairs)
        return description

    def is_displayable_pair(self, pair: str) -> bool:
        if pair in split_query(self.first_request.url_text) or len(pair) > MAX_DISPLAYED_PAIR_LENGTH:
            return False
        decoded_pair = unquote_plus(pair)
        if self.first_request.secrets.mask_value(decoded_pair) != decoded_pair:
            return False
        name = get_pair_name(pair)
        if position_param := self.page_param or self.settings.get("cursor_param"):
            return bool(name == position_param)
        return pair.partition("=")[2].isdigit() and not CREDENTIAL_HEADER.search(name)


def extract_items(
    output: dict[str, Json], path: str, baseline_error_fields: dict[str, Json], is_secret: bool
) -> list[Json]:
    """Return the list at `path` in the body, or raise StepError.

    An error field with the same value as in `baseline_error_fields` is ignored: some servers send `"error": "OK"`.
    """
    body = output["body"]
    if output["status_code"] == 204:
        return []
    if isinstance(body, str):
        content_type = output["headers"].get("content-type", "missing")
        raise StepError(f"the reply is {'text' if body else 'empty'}, not JSON (its content type is {content_type})")
    items = get_by_path(body, path, MISSING)
    error_keys = [key for key, value in get_error_fields(body).items() if value != baseline_error_fields.get(key)]
    if error_keys and (items is MISSING or not items):
        message = f'the page has no items at "{path}", and reports an error in "{error_keys[0]}"'
        if not is_secret:
            message += f": {format_value(body[error_keys[0]])}"
        raise StepError(message)
    if items is None or isinstance(items, list):  # Go serializes a nil slice as null.
        return items or []
    message = "the page is not a list; set paginate's items" if path == "." else f'the page has no list at "{path}"'
    if isinstance(body, dict):
        message += f" (it has the keys {format_value(list(body))})"
    raise StepError(message)


def get_error_fields(body: Json) -> dict[str, Json]:
    """Return the fields of `body` that can report a failure despite a 2xx status."""
    if not isinstance(body, dict):
        return {}
    keys = [key for key in ("error", "errors") if is_truthy(body.get(key))]
    keys += [key for key in ("ok", "success") if body.get(key) is False]
    return {key: body[key] for key in keys}
