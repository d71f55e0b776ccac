"""Loads a step's artifacts from the local file system or from a Kubernetes pod."""

import functools
import os
import stat

from markov import INFINITY, Json, MarkovError, StepContext, StepError, describe_error, format_size
from markov_ext.formats.artifacts import parse_artifact
lazy from markov_ext.steps.kubernetes.config import is_cluster_configured
lazy from markov_ext.steps.kubernetes.files import read_pod_file


def load_artifact_files(context: StepContext, specifications: dict[str, Json]) -> dict[str, Json]:
    """Return each artifact's value, by name. Raises StepError if the files total more than `max_output` bytes."""
    values: dict[str, Json] = {}
    remaining_size = context.max_output or INFINITY
    emit_warning = functools.partial(emit_step_warning, context)
    for name, specification in specifications.items():
        try:
            data = fetch_artifact(context, specification, remaining_size)
            if data is not None:
                remaining_size -= len(data)
                check_remaining_size(context, specification["path"], remaining_size)
                values[name] = parse_artifact(data, specification, emit_warning)
            elif specification.get("optional"):
                values[name] = None
            else:
                raise StepError(f"{specification['path']} does not exist; optional: true would make it null")
        except (MarkovError, OSError) as error:
            raise StepError(f'artifact "{name}": {describe_error(error)}') from None
    return values


def emit_step_warning(context: StepContext, message: str) -> None:
    context.emit_warning(f'step "{context.key}": {message}')


def check_remaining_size(context: StepContext, path: str, remaining_size: float) -> None:
    if remaining_size < 0:
        raise StepError(f"{path} is over max_output {format_size(context.max_output)}")


def fetch_artifact(context: StepContext, specification: dict[str, Json], remaining_size: float) -> bytes | None:
    """Return the file's bytes, or None if it does not exist.

    Without `source`, the local file takes precedence, and the cluster is the fallback if one is configured.
    """
    path = specification["path"]
    source = specification.get("source")
    if source == "k8s":
        return read_pod_file(context, path)
    data = read_local_file(context, path, remaining_size)
    if data is None and source is None and context.settings.namespace and is_cluster_configured(context):
        return read_pod_file(context, path)
    return data


def read_local_file(context: StepContext, path: str, remaining_size: float) -> bytes | None:
    try:
        absolute_path = context.resolve_path(path)
        file_status = os.stat(absolute_path)
    except FileNotFoundError, NotADirectoryError:
        return None
    except ValueError as error:
        raise StepError(f"its path cannot name a file ({error})") from None
    if stat.S_ISDIR(file_status.st_mode):
        raise StepError(f"{absolute_path} is a directory")
    if not stat.S_ISREG(file_status.st_mode):  # reading a FIFO or a device might never reach EOF
        raise StepError(f"{absolute_path} is not a regular file")
    check_remaining_size(context, path, remaining_size - file_status.st_size)
    with open(absolute_path, "rb") as file:
        return file.read()
