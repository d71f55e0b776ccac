"""Reads an artifact file from the running pods of a namespace."""

import functools
import re

from markov import Json, StepContext, StepError, format_size, get_by_path
from markov_ext.http_client.errors import NetworkError
from markov_ext.steps.kubernetes.client import (
    ApiClient,
    ApiError,
    build_resource_path,
    decode_object,
    get_client_and_namespace,
)
from markov_ext.steps.kubernetes.websocket import build_upgrade_headers, iterate_messages

# Channel IDs, each sent as the first byte of a message in the v4.channel.k8s.io protocol.
STDOUT_CHANNEL = 1
STDERR_CHANNEL = 2
STATUS_CHANNEL = 3
# Errors from `cat`, or from the runtime if the container has no `cat` or has exited. Neither reports an errno.
FILE_NOT_FOUND_PATTERN = re.compile(
    "no such file|not a directory|executable file not found|container is in CONTAINER_EXITED", re.IGNORECASE
)


class FileReadError(StepError):
    """A container that may have the file failed to read it."""


def read_pod_file(context: StepContext, path: str) -> bytes | None:
    """Return the file's content from the first ready container that has it, or None if none does."""
    api, namespace = get_client_and_namespace(context)
    pods_path = build_resource_path(namespace, "pods")
    pods = list(api.iterate_objects(context.cancellation, pods_path, fieldSelector="status.phase=Running"))
    error_messages = []
    for pod in pods:
        for container in list_ready_containers(pod):
            send_request = functools.partial(read_container_file, context, api, pod, container, path)
            try:
                content = api.send_with_retries(context.cancellation, send_request)
            except (FileReadError, ApiError) as error:
                has_pod_terminated = isinstance(error, ApiError) and error.status_code in (400, 404)
                if not has_pod_terminated:
                    error_messages.append(f"cannot read {path} in pod {namespace}/{pod['metadata']['name']}: {error}")
            else:
                if content is not None:
                    return content
    if error_messages:
        raise StepError(error_messages[0])
    return None


def list_ready_containers(pod: Json) -> list[str]:
    return [status["name"] for status in get_by_path(pod, "status.containerStatuses") or () if status["ready"]]


def read_container_file(context: StepContext, api: ApiClient, pod: Json, container: str, path: str) -> bytes | None:
    """Run `cat` in the container. Returns None if the file does not exist there."""
    command = ["cat", f"./{path}" if path.startswith("-") else path]
    query = {"container": container, "command": command, "stdout": "true", "stderr": "true"}
    exec_path = build_resource_path(pod["metadata"]["namespace"], "pods", pod["metadata"]["name"], "exec")
    headers = build_upgrade_headers("v4.channel.k8s.io")
    buffers = {STDOUT_CHANNEL: bytearray(), STDERR_CHANNEL: bytearray(), STATUS_CHANNEL: bytearray()}
    with api.open_request(context.cancellation, exec_path, query, headers=headers) as reply:
        if reply.status != 101:
            raise FileReadError("the server, or a proxy before it, did not open a WebSocket")
        for message in filter(None, iterate_messages(reply)):
            channel = message[0]
            payload = message[1:]
            buffers.setdefault(channel, bytearray()).extend(payload)
            if 0 < context.max_output < len(buffers[STDOUT_CHANNEL]):
                raise StepError(f"{path} is over max_output {format_size(context.max_output)}")
            if channel == STATUS_CHANNEL and payload:
                break
    status = decode_object(bytes(buffers[STATUS_CHANNEL]))
    if status is None:
        raise NetworkError(f"the connection closed before the end of {path}", transient=True)
    if status.get("status") == "Success":
        return bytes(buffers[STDOUT_CHANNEL])
    error_message = buffers[STDERR_CHANNEL].decode(errors="replace").strip() or str(status.get("message"))
    if FILE_NOT_FOUND_PATTERN.search(error_message.replace(path, "")):
        return None
    raise FileReadError(error_message)
