"""Sends a request to a Jev service, with retries, a timeout and a concurrency limit."""

import hashlib
import time

from markov import (
    CancellationToken,
    Json,
    StepContext,
    StepError,
    TemplateError,
    ValidationError,
    call_with_retries,
    describe_error,
    to_stored_json,
)
from markov_ext.formats.surrogates import replace_surrogates
from markov_ext.steps.jev.connections import get_connection, read_api_key
from markov_ext.steps.jev.wire import normalize_content, parse_reply
from markov_ext.steps.semaphore import CancellableSemaphore

# The HTTP client imports ssl, which validation and runs without a request do not need.
lazy from markov_ext.http_client.client import StatusError, get_shared_client

MAX_TRY_COUNT = 3
BASE_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 30.0
MAX_REPLY_SIZE = 8 * 1024 * 1024


def request_answers(
    context: StepContext, connection_name: str, state: Json, questions: dict[str, Json]
) -> dict[str, Json]:
    """Send `questions` about `state`, and return the validated reply with its `metadata`."""
    connection = get_connection(context.program, connection_name)
    if state is None:
        raise TemplateError("the state to ask about has no value")
    request = {"model": connection["model"], "state": normalize_content(state), "questions": questions}
    body = to_stored_json(replace_surrogates(request)).encode()
    semaphores: dict[str, CancellableSemaphore] = context.get_shared_state(dict)
    semaphore = semaphores.setdefault(connection_name, CancellableSemaphore(connection["concurrency"]))
    try:
        with (
            semaphore.acquire_permit(context.cancellation),
            context.cancellation.create_child(connection["timeout"]) as cancellation,
        ):
            start_time = time.monotonic()
            headers = build_request_headers(context, connection_name, connection)
            data, metadata = post_with_retries(connection["base_url"], headers, body, cancellation)
        reply = parse_reply(data, questions)
    except ValidationError as error:
        raise StepError(f'Jev connection "{connection_name}": malformed reply: {error}') from None
    except StepError as error:
        raise StepError(f'Jev connection "{connection_name}": {error}') from error
    request_fingerprint = hashlib.sha256(context.secrets.dumps(request).encode()).hexdigest()
    metadata.update(elapsed_seconds=time.monotonic() - start_time, request_fingerprint=request_fingerprint)
    return {**reply, "metadata": {"connection": connection_name, "requested_model": connection["model"], **metadata}}


def build_request_headers(context: StepContext, connection_name: str, connection: dict[str, Json]) -> dict[str, str]:
    headers = {"Content-Type": "application/json", "Accept": "application/json"}
    key_source = connection.get("api_key_file") or connection.get("api_key_env")
    if not key_source:
        return headers
    try:
        api_key = read_api_key(connection, context.resolve_path(key_source))
    except OSError as error:
        raise StepError(f"cannot read its key: {describe_error(error)}") from error
    if not api_key:
        raise StepError(f"its key is empty; put it in {key_source}")
    context.secrets.register_secret(f"{connection_name}.api_key", api_key)
    return {**headers, "Authorization": f"Bearer {api_key}"}


def post_with_retries(
    base_url: str, headers: dict[str, str], body: bytes, cancellation: CancellationToken
) -> tuple[bytes, dict[str, Json]]:
    """Return the response body, and the `request_id` and `attempts` fields of `metadata`."""
    metadata: dict[str, Json] = {"request_id": "", "attempts": 0}
    url = f"{base_url}/v1/systemone"

    def send_request() -> bytes:
        metadata["attempts"] += 1
        with get_shared_client().request("POST", url, headers, body, cancellation=cancellation, timeout=None) as reply:
            if reply.status >= 300:
                raise StatusError(reply)
            metadata["request_id"] = reply.headers.get("x-typesafe-request-id", "")
            return reply.read(MAX_REPLY_SIZE)

    return call_with_retries(send_request, compute_retry_delay, cancellation.sleep), metadata


def compute_retry_delay(error: Exception, try_count: int) -> float | None:
    """Return the delay in seconds before the next try, or None if `error` is not retried."""
    if not isinstance(error, StatusError) or not error.transient or try_count >= MAX_TRY_COUNT:
        return None
    if error.retry_after is None:
        return BASE_DELAY_SECONDS * try_count
    return min(error.retry_after, MAX_DELAY_SECONDS)
