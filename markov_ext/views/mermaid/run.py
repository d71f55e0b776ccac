"""Draws a stored run: a subgraph for each sub-run, and counts for the nodes that exceed the size limits."""

from collections import deque

from markov import CheckpointKey, StepStatus, format_duration
from markov_ext.views.history.nodes import RunNode, StepNode, format_iteration_count, format_status_counts
from markov_ext.views.history.times import format_utc_time
from markov_ext.views.mermaid.dependencies import draw_dependencies
from markov_ext.views.mermaid.grouping import collapse_steps
from markov_ext.views.mermaid.syntax import Flowchart

type NodeIds = dict[StepNode, str]  # the chart's node ID for each step that is not collapsed

MAX_EXPANDED_ITEMS = 10  # a loop with at most this many items has all of them drawn
MAX_HIGHLIGHTED_ITEMS = 5  # the number of highlighted items that are drawn for a larger loop
MAX_OMITTED_NODES = 10  # drawing stops after more than this many nodes have exceeded the size limits


def draw_step(chart: Flowchart, step: StepNode) -> str:
    """Add a node for `step`, and return its ID."""
    summary = step.status_label
    seconds = step.duration_seconds
    if seconds is not None and step.status is not StepStatus.SKIPPED:
        summary += f" {format_duration(seconds)}"
    lines = [step.name, summary]
    if step.step_type != "workflow" and (children := step.children):
        lines += [format_iteration_count(step), format_status_counts(children)]
    if step.undone_by:
        lines.append(f"undone by {step.undone_by}")
    if step.wait is not None and not step.wait.interrupted:
        lines += [f"waits for {step.wait.description}", f"until {format_utc_time(step.wait.deadline)}"]
    return chart.add_node(lines, step.step_type, step.display_status)


def is_stale_handler(step: StepNode) -> bool:
    """Return whether `step` is a handler from an earlier attempt, that is, a regular step started after it."""
    if not step.name.is_handler:
        return False
    steps = step.run.steps
    return any(later.record.started_at and not later.name.is_handler for later in steps[steps.index(step) :])


def order_steps(run: RunNode) -> list[StepNode]:
    """Return the steps of `run` in list order and then its handlers, or by start time if it has no outline."""
    indexes = {name: index for index, name in enumerate(run.outline.steps)}
    return sorted(run.steps, key=lambda step: indexes.get(step.name, len(indexes)))


def draw_edges(chart: Flowchart, run: RunNode, ids_by_step: NodeIds, stale_ids: set[str]) -> None:
    """Connect the steps of `run`. Collapsed steps share an ID in `ids_by_step`, and `stale_ids` join no sequence."""
    outline = run.outline
    ids_by_name: dict[str, str] = {step.name: node_id for step, node_id in ids_by_step.items()}
    sequence_ids = [node_id for node_id in dict.fromkeys(ids_by_step.values()) if node_id not in stale_ids]
    if outline.needs is not None:
        graph_ids = {name: node_id for name, node_id in ids_by_name.items() if not CheckpointKey(name).is_handler}
        sink_ids = draw_dependencies(chart, graph_ids, outline.needs)
        excluded_ids = set(graph_ids.values())
        sequence_ids = [node_id for node_id in sequence_ids if node_id not in excluded_ids]
        for sink_id in sink_ids if sequence_ids else ():
            chart.add_edge(sink_id, sequence_ids[0])
    chart.connect_nodes(sequence_ids)
    for handler_key, name in (outline.undoes or {}).items():
        if handler_key in ids_by_name and name in ids_by_name:
            chart.add_edge(ids_by_name[handler_key], ids_by_name[name], "undoes", is_dotted=True)


def draw_subgraph(chart: Flowchart, run: RunNode, groups: list[list[StepNode]]) -> tuple[str, NodeIds]:
    """Draw `run` with one node for each of `groups`. Return the target ID for edges to it, and its steps' IDs."""
    subtitle = run.status_label if run.ignored_error else ""
    if run.undone_by:
        subtitle = f"undone by {run.undone_by}"
    subgraph_id = chart.begin_subgraph(f"{run.run_id} ({run.workflow_name})", subtitle)
    ids_by_step = {}
    group_ids: NodeIds = {}
    for group in groups:
        if len(group) == 1:
            node_id = draw_step(chart, group[0])
            ids_by_step[group[0]] = node_id
        else:
            node_id = chart.add_node([f"{len(group):,} more steps", format_status_counts(group)])
        group_ids.update(dict.fromkeys(group, node_id))
    stale_ids = {node_id for step, node_id in ids_by_step.items() if is_stale_handler(step)}
    draw_edges(chart, run, group_ids, stale_ids)
    chart.end_subgraph()
    entry_id = next(iter(group_ids.values()), subgraph_id) if run.outline.needs is None else subgraph_id
    return entry_id, ids_by_step


def draw_child(chart: Flowchart, child: RunNode | StepNode, parent_id: str) -> NodeIds | None:
    """Draw an item or a sub-run, collapsing its steps if necessary. Return None if it exceeds the size limits."""
    if isinstance(child, StepNode):
        chart.add_edge(parent_id, draw_step(chart, child), is_dotted=True)
        return {} if chart.commit_changes() else None
    steps = order_steps(child)
    expanded_groups = [[step] for step in steps]
    collapsed_groups = collapse_steps(steps, lambda step: step.is_highlighted or bool(step.children))
    for groups in (expanded_groups, collapsed_groups):
        entry_id, ids_by_step = draw_subgraph(chart, child, groups)
        if parent_id:
            chart.add_edge(parent_id, entry_id, is_dotted=True)
        if chart.commit_changes():
            return ids_by_step
    return None


def select_children(step: StepNode) -> list[RunNode | StepNode]:
    """Return the children to draw. For a large loop, open items take precedence over ignored failures."""
    children = step.children
    if len(children) <= MAX_EXPANDED_ITEMS:
        return children
    highlighted = [child for child in children if child.is_highlighted]
    highlighted.sort(key=lambda child: child.is_ignored or not child.is_open)
    return highlighted[:MAX_HIGHLIGHTED_ITEMS]


def draw_run(run: RunNode) -> str:
    """Return the Mermaid source for the tree of `run`."""
    chart = Flowchart()
    omitted_count = 0
    queue: deque[tuple[RunNode | StepNode, str]] = deque([(run, "")])
    while queue and omitted_count <= MAX_OMITTED_NODES:
        ids_by_step = draw_child(chart, *queue.popleft())
        if ids_by_step is None:
            omitted_count += 1
            continue
        for step, node_id in ids_by_step.items():
            children = select_children(step)
            # Highlighted children go to the front of the queue, so that they are drawn before a limit is reached.
            queue.extendleft((child, node_id) for child in reversed(children) if child.is_highlighted)
            queue.extend((child, node_id) for child in children if not child.is_highlighted)
    if omitted_count:
        chart.add_node(["More sub-runs and items do not fit here.", "Give a sub-run's id to draw that one."])
    return chart.render_source(with_styles=True)
