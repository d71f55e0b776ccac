"""Draws the `needs` edges of a step graph."""

lazy from collections.abc import Iterable, Mapping

from markov_ext.views.mermaid.syntax import Flowchart

MAX_DEPENDENCY_EDGES = 400  # of MAX_EDGE_COUNT; the remainder is for handlers and calls
MAX_SINKS = 10


def draw_dependencies(
    chart: Flowchart, ids_by_name: Mapping[str, str], needs: Mapping[str, Iterable[str]]
) -> list[str]:
    """Add an edge to each step from each that it `needs`. Return the IDs of the last MAX_SINKS nodes that none needs.

    Collapsed steps share a node ID, and a step that is not in `ids_by_name` has no edges. If there are more than
    MAX_DEPENDENCY_EDGES edges, a node that says so replaces them.
    """
    edges = {
        (ids_by_name[dependency], node_id): None
        for name, node_id in ids_by_name.items()
        for dependency in needs.get(name, ())
        if ids_by_name.get(dependency, node_id) != node_id
    }
    if len(edges) > MAX_DEPENDENCY_EDGES:
        chart.add_node([f"{len(edges):,} needs edges do not fit here."])
    else:
        for source_id, target_id in edges:
            chart.add_edge(source_id, target_id)
    source_ids = {source_id for source_id, _ in edges}
    return [node_id for node_id in dict.fromkeys(ids_by_name.values()) if node_id not in source_ids][-MAX_SINKS:]
