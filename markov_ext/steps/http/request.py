"""An HTTP request, and the rules for deriving another one from a link or a redirect."""

from urllib.parse import urljoin

from markov import SecretRegistry, StepError, format_value
from markov_ext.http_client.client import NetworkError, Url, add_default_headers, encode_basic_auth

# A redirect that removes the body also removes these headers (RFC 9110, section 15.4).
BODY_HEADERS = ("content-type", "content-encoding", "content-language", "content-location", "digest", "last-modified")


class Request:
    """One request. `headers` contains the step's headers and credentials, and is never sent to another origin."""

    def __init__(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        body: bytes | None,
        content_type: str,
        secrets: SecretRegistry,
    ) -> None:
        self.method = method
        self.url_text = url
        self.url = Url(url)
        self.headers = headers
        self.body = body
        self.content_type = content_type
        self.secrets = secrets
        if self.url.credentials:
            self.headers = add_default_headers(headers, {"Authorization": encode_basic_auth(*self.url.credentials)})

    def __str__(self) -> str:
        """Format the request without its query. Mask first, since a secret truncated at a `?` would no longer match."""
        masked_url = self.secrets.mask_value(self.url.origin + self.url.target)
        return f"{self.method} {masked_url.partition('?')[0]}"

    def replace_url(self, link: str) -> Request:
        """Return a copy for `link`, which can be relative. A different origin gets none of `headers`."""
        try:
            url = urljoin(self.url_text, link)
            headers = self.headers if Url(url).origin == self.url.origin else {}
        except (NetworkError, ValueError) as error:
            raise StepError(f"{self}: cannot follow the link {format_value(link)}: {error}") from None
        return Request(self.method, url, headers, self.body, self.content_type, self.secrets)

    def apply_redirect(self, status: int, location: str) -> Request:
        """Return the request for `location`, converted to a GET without a body where `status` requires it."""
        request = self.replace_url(location)
        if (status == 303 and self.method != "HEAD") or (status in (301, 302) and self.method == "POST"):
            request.method = "GET"
            request.body = None
            request.headers = {key: value for key, value in request.headers.items() if key.lower() not in BODY_HEADERS}
        return request
