"""Reads a large data file that is plain JSON, about 100 times faster than PyYAML's Python parser."""

import json

from markov import MAX_NESTING, MAX_NODES, Json, parse_float


def read_large_json(data: bytes) -> Json:
    """Return the list or map, or None if the YAML reader must parse `data`: it is YAML, invalid or over a limit."""
    try:
        value = json.loads(data, object_pairs_hook=build_map, parse_float=parse_float, parse_constant=parse_float)
    except ValueError, RecursionError:
        return None
    return value if isinstance(value, (list, dict)) and is_within_limits(value) else None


def build_map(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("duplicate key")
    return fields


def is_within_limits(value: Json) -> bool:
    """Whether `value` is within MAX_NESTING and MAX_NODES. A map entry counts as two nodes, as in YAML."""
    containers = [value]  # the containers at the current depth
    node_count = 1
    for _ in range(MAX_NESTING):
        node_count += sum(len(container) * (2 if isinstance(container, dict) else 1) for container in containers)
        contents = (container.values() if isinstance(container, dict) else container for container in containers)
        containers = [item for items in contents for item in items if isinstance(item, (list, dict))]
    return not containers and node_count <= MAX_NODES
