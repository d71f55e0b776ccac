"""Draws a program's definition: a subgraph for each workflow, and an edge for each call."""

import itertools

from markov import Program, Step, Workflow, to_text
from markov_ext.views.mermaid.dependencies import draw_dependencies
from markov_ext.views.mermaid.grouping import collapse_steps
from markov_ext.views.mermaid.syntax import Flowchart


def draw_step(chart: Flowchart, step: Step) -> str:
    """Add a node for `step`, and return its ID. Params and literal loop items are omitted, as they may hold secrets."""
    fields = step.fields
    lines = [step.name, f"calls {fields['workflow']}" if "workflow" in fields else step.type_name]
    if "for_each" in fields:
        items = fields["for_each"]
        items_label = f"a list of {len(items)}" if isinstance(items, list) else items
        lines.append(f"for each {fields['as']} in {items_label}")
    if "repeat" in fields:
        lines.append(f"until {to_text(fields['repeat']['until'])}")
    if "when" in fields:
        lines.append(f"when {fields['when']}")
    if "rate" in fields:
        lines.append(f"rate {step.raw['rate']}")
    if "lock" in fields:
        limit = fields["lock"].get("limit", 1)
        lines.append(f"lock {fields['lock']['name']}" + (f", limit {limit}" if limit > 1 else ""))
    if "sources" in fields:
        lines.append(f"sources {', '.join(fields['sources'])}")
    return chart.add_node(lines, "for_each" if "for_each" in fields else step.base_type_name)


def draw_section(
    chart: Flowchart, steps: list[Step], is_collapsed: bool, ids_by_step: dict[Step, str]
) -> dict[str, str]:
    """Draw the nodes of `steps`, and return their IDs by name. A step with its own node is added to `ids_by_step`."""
    groups = [[step] for step in steps]
    if is_collapsed:
        groups = collapse_steps(steps, lambda step: step.is_call or step.is_undoable)
    ids_by_name: dict[str, str] = {}
    for group in groups:
        if len(group) == 1:
            node_id = draw_step(chart, group[0])
            ids_by_step[group[0]] = node_id
        else:
            node_id = chart.add_node([f"{len(group):,} more steps"])
        ids_by_name.update((step.name, node_id) for step in group)
    return ids_by_name


def draw_sequence(chart: Flowchart, ids_by_name: dict[str, str]) -> list[str]:
    """Connect the nodes of a section in order, and return their IDs."""
    node_ids = list(dict.fromkeys(ids_by_name.values()))
    chart.connect_nodes(node_ids)
    return node_ids


def draw_workflow(chart: Flowchart, workflow: Workflow, is_collapsed: bool) -> tuple[str, dict[Step, str]]:
    """Draw a subgraph. Return the target ID for calls of `workflow`, and the node ID of each uncollapsed step."""
    subgraph_id = chart.begin_subgraph(workflow.name)
    ids_by_step: dict[Step, str] = {}
    ids_by_name = draw_section(chart, workflow.steps, is_collapsed, ids_by_step)
    if workflow.is_graph:
        needs = {step.name: [dependency.name for dependency in step.dependencies] for step in workflow.steps}
        sink_ids = draw_dependencies(chart, ids_by_name, needs)
    else:
        sink_ids = draw_sequence(chart, ids_by_name)[-1:]
    rescue_ids = draw_sequence(chart, draw_section(chart, workflow.rescue, is_collapsed, ids_by_step))
    always_ids = draw_sequence(chart, draw_section(chart, workflow.always, is_collapsed, ids_by_step))
    chart.end_subgraph()
    for source_ids, target_ids, label in (
        (sink_ids, rescue_ids[:1], "rescue"),
        (sink_ids, always_ids[:1], "always"),
        (rescue_ids[-1:], always_ids[:1], "always"),
    ):
        for source_id, target_id in itertools.product(source_ids, target_ids):
            chart.add_edge(source_id, target_id, label, is_dotted=True)
    for handler in workflow.undo_handlers:
        if handler in ids_by_step:
            chart.add_edge(ids_by_step[handler], ids_by_name[handler.fields["undoes"]], "undoes", is_dotted=True)
    entry_id = subgraph_id if workflow.is_graph else next(iter(ids_by_name.values()), subgraph_id)
    return entry_id, ids_by_step


def draw_program(program: Program) -> str:
    """Return the Mermaid source for `program`, with its entry workflow first."""
    chart = Flowchart()
    entry_workflow = program.get_entry_workflow()
    entry_ids: dict[str, str] = {}  # keyed by workflow name
    ids_by_step: dict[Step, str] = {}
    for workflow in sorted(program.workflows.values(), key=lambda workflow: workflow is not entry_workflow):
        for is_collapsed in (False, True):
            entry_id, workflow_step_ids = draw_workflow(chart, workflow, is_collapsed)
            if chart.commit_changes():
                entry_ids[workflow.name] = entry_id
                ids_by_step.update(workflow_step_ids)
                break
    is_truncated = len(entry_ids) < len(program.workflows)
    for step, node_id in ids_by_step.items():
        for callee_name in dict.fromkeys([step.fields.get("workflow"), *step.fields.get("workflow_names", ())]):
            if callee_name in entry_ids:
                chart.add_edge(node_id, entry_ids[callee_name], is_dotted=True)
                if not chart.commit_changes():
                    is_truncated = True
    if is_truncated:
        chart.add_node(["More workflows and calls do not fit here."])
    return chart.render_source(with_styles=False)
