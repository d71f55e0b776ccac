"""Validates the params of k8s_job, and builds the Job manifest from them."""

import re

from markov import (
    Json,
    ListOf,
    MapOf,
    OneOf,
    RecordOf,
    ValidationError,
    Validator,
    compute_fingerprint,
    has_template,
    parse_argument,
    parse_boolean,
    parse_map,
    parse_name,
    parse_string,
    validate_value,
)
from markov_ext.formats.surrogates import has_surrogates
from markov_ext.steps.kubernetes.expansion import escape_container
from markov_ext.steps.kubernetes.status import WORKER_CONTAINER

MAX_NAME_LENGTH = 63
POD_SUFFIX_LENGTH = 6  # a hyphen and five random characters
NAME_DIGEST_LENGTH = 12
DEFAULT_TTL_SECONDS = 86400
MIN_TTL_SECONDS = 30  # time to read the log and exit code before Kubernetes deletes a finished Job
FILE_MODE_PATTERN = re.compile(r"0o?[0-7]+|0x[0-9a-fA-F]+")
ARGUMENTS = ListOf(parse_argument)
PULL_POLICY = OneOf("IfNotPresent", "Always", "Never")
VOLUME_SOURCES = {  # by param key: the Volume field, and the key of the source's name within it
    "pvc": ("persistentVolumeClaim", "claimName"),
    "config_map": ("configMap", "name"),
    "secret": ("secret", "secretName"),
}
VOLUME: Validator = RecordOf(
    {"name": parse_name, **dict.fromkeys([*VOLUME_SOURCES, "mount", "type"], parse_string), "read_only": parse_boolean},
    ["name"],
)
MOUNT = RecordOf({"name": parse_name, "mount_path": parse_name, "read_only": parse_boolean}, ["name", "mount_path"])
CONTAINER_FIELDS: dict[str, Validator] = {
    "image": parse_name,
    "command": ARGUMENTS,
    "args": ARGUMENTS,
    "image_pull_policy": PULL_POLICY,
}
INIT_CONTAINER: Validator = RecordOf(
    {"name": parse_name, **CONTAINER_FIELDS, "volume_mounts": ListOf(MOUNT)}, ["name", "image"]
)
RESOURCES: Validator = RecordOf({"requests": MapOf(parse_string), "limits": MapOf(parse_string)})
AFFINITY_TERM = RecordOf({"topology_key": parse_name, "match_labels": MapOf(parse_string)}, ["topology_key"])
AFFINITY: Validator = RecordOf({"pod_affinity": RecordOf({"required": AFFINITY_TERM}, ["required"])})


def build_job_name(prefix: str, run_id: str, step_key: str, identity: Json) -> str:
    """Return a valid Job name: a readable slug, followed by a hash of `identity`."""
    slug = re.sub("[^a-z0-9]+", "-", f"{prefix}-{run_id}-{step_key}".lower()).strip("-")
    suffix = "-" + compute_fingerprint(identity)[:NAME_DIGEST_LENGTH]
    # POD_SUFFIX_LENGTH is reserved so that Kubernetes does not truncate the Job's name in its pods' names.
    slug = slug[: MAX_NAME_LENGTH - len(suffix) - POD_SUFFIX_LENGTH].rstrip("-")
    return (slug or "markov") + suffix


def sanitize_label_value(text: str) -> str:
    """Replace the characters that a label value cannot contain, and truncate it to MAX_NAME_LENGTH."""
    return re.sub("[^A-Za-z0-9_.-]+", "-", text).lstrip("-_.")[:MAX_NAME_LENGTH].rstrip("-_.")


def build_job_manifest(name: str, params: Json, labels: dict[str, str], step_variables: dict[str, str]) -> Json:
    for key, value in params.items():
        if has_surrogates(value):
            problem = "holds bytes that are not UTF-8, which the Kubernetes API would replace"
            raise ValidationError(f"{key} {problem}; pass the value through | b64encode")
    labels = {key: sanitize_label_value(value) for key, value in labels.items()}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "backoffLimit": params.get("backoff_limit", 0),
            "ttlSecondsAfterFinished": max(params.get("ttl_seconds", DEFAULT_TTL_SECONDS), MIN_TTL_SECONDS),
            "template": {"metadata": {"labels": labels}, "spec": build_pod_spec(params, step_variables)},
        },
    }


def build_pod_spec(params: Json, step_variables: dict[str, str]) -> Json:
    volumes = [build_volume(fields) for fields in params.get("volumes", [])]
    spec = {
        "restartPolicy": "Never",
        "serviceAccountName": params.get("service_account") or None,
        "containers": [build_worker_container(params)],
        "initContainers": [
            build_container(fields, fields.get("volume_mounts", [])) for fields in params.get("init_containers", [])
        ],
        "volumes": merge_specs([], volumes),  # deduplicates a volume that is listed once for each mount
        "affinity": build_affinity(params.get("affinity", {})),
    }
    spec = merge_specs(spec, params.get("pod_spec", {}))
    spec["volumes"] = convert_file_modes(spec["volumes"])
    for key in ("containers", "initContainers"):
        containers = validate_value(ListOf(parse_map), spec[key] or [], f"pod_spec {key}")
        spec[key] = [finalize_container(container, step_variables) for container in containers]
    return spec


def convert_file_modes(value: Json) -> Json:
    """Convert `defaultMode` and each item's `mode` from text such as `0644` to the integer that the API requires."""
    if isinstance(value, list):
        return [convert_file_modes(item) for item in value]
    if not isinstance(value, dict):
        return value
    converted = {}
    for key, field in value.items():
        is_mode = key == "defaultMode" or (key == "mode" and "path" in value)
        if key in ("csi", "flexVolume", "ephemeral"):  # these contain maps of arbitrary strings
            converted[key] = field
        elif is_mode and isinstance(field, str) and FILE_MODE_PATTERN.fullmatch(field):
            converted[key] = int(field, 16 if "x" in field else 8)
        else:
            converted[key] = convert_file_modes(field)
    return converted


def build_container(fields: Json, mounts: list[Json]) -> dict[str, Json]:
    return {
        "name": fields.get("name", WORKER_CONTAINER),
        "image": fields["image"].strip(),
        "imagePullPolicy": fields.get("image_pull_policy", "IfNotPresent"),
        "command": fields.get("command", []),
        "args": fields.get("args", []),
        "volumeMounts": [
            {"name": mount["name"], "mountPath": mount["mount_path"], "readOnly": mount.get("read_only", False)}
            for mount in mounts
        ],
    }


def build_worker_container(params: Json) -> dict[str, Json]:
    mounts = [{**volume, "mount_path": volume["mount"]} for volume in params.get("volumes", []) if volume.get("mount")]
    return {
        **build_container(params, mounts),
        "env": [{"name": name, "value": value} for name, value in params.get("env", {}).items()],
        "envFrom": [{"secretRef": {"name": name}} for name in params.get("secrets", [])],
        "resources": params.get("resources", {}),
    }


def build_volume(fields: Json) -> dict[str, Json]:
    name = fields["name"]
    source_keys = [key for key in VOLUME_SOURCES if fields.get(key)]
    if len(source_keys) > 1:
        raise ValidationError(f'volume "{name}" has {" and ".join(source_keys)}; it can have only one of them')
    if not source_keys:
        volume_type = fields.get("type") or "emptyDir"
        if re.sub("[-_]", "", str(volume_type).lower()) != "emptydir":
            remedy = "set pvc, config_map or secret, or remove type for an emptyDir"
            raise ValidationError(f'volume "{name}" has type "{volume_type}" but no source; {remedy}')
        return {"name": name, "emptyDir": {}}
    source_field, name_key = VOLUME_SOURCES[source_keys[0]]
    return {"name": name, source_field: {name_key: fields[source_keys[0]]}}


def check_volumes(params: dict[str, Json]) -> None:
    """At load time, raise ValidationError for an invalid source in a volume that contains no template."""
    volumes = params.get("volumes")
    if not isinstance(volumes, list):
        return
    for fields in volumes:
        if isinstance(fields, dict) and "name" in fields and not has_template(fields):
            build_volume(fields)


def build_affinity(fields: Json) -> Json:
    if "pod_affinity" not in fields:
        return None
    required = fields["pod_affinity"]["required"]
    term = {"topologyKey": required["topology_key"], "labelSelector": {"matchLabels": required.get("match_labels", {})}}
    return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def finalize_container(container: dict[str, Json], step_variables: dict[str, str]) -> dict[str, Json]:
    """Validate and escape a merged container. `step_variables` come first in `env`, so `$(VAR)` can reference them."""
    label = f'container "{container.get("name")}":'
    declared_env = []
    for variable in validate_value(ListOf(parse_map), container.get("env") or [], f"{label} env"):
        if "value" in variable:
            variable = {**variable, "value": validate_value(parse_argument, variable["value"], f"{label} env")}
        declared_env.append(variable)
    declared_names = [variable.get("name") for variable in declared_env]
    step_env = [{"name": name, "value": value} for name, value in step_variables.items() if name not in declared_names]
    command = validate_value(ARGUMENTS, container.get("command") or [], f"{label} command")
    args = validate_value(ARGUMENTS, container.get("args") or [], f"{label} args")
    return escape_container({**container, "command": command, "args": args, "env": step_env + declared_env})


def merge_specs(base: Json, override: Json) -> Json:
    """Merge maps by key, and lists of maps by `mountPath` or `name`. Otherwise `override` replaces `base`."""
    if isinstance(base, dict) and isinstance(override, dict):
        return {**base, **{key: merge_specs(base.get(key), value) for key, value in override.items()}}
    if not isinstance(base, list) or not isinstance(override, list):
        return override
    items = base + override
    if not all(isinstance(item, dict) for item in items):
        return override
    items_by_key: dict[str, Json] = {}
    for index, item in enumerate(items):
        merge_key = str(item.get("mountPath") or item.get("name") or index)
        items_by_key[merge_key] = merge_specs(items_by_key.get(merge_key), item)
    return list(items_by_key.values())
