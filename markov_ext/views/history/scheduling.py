"""Describes a node's rollback, cache hit, wait, lock and approval, for `status` and the report."""

lazy from collections.abc import Callable, Iterator

from markov import StepStatus, to_text
from markov_ext.views.history.nodes import Node, StepNode
from markov_ext.views.history.waits import describe_wait

type TimeFormatter = Callable[[str], str]  # formats a stored timestamp


def describe_approval(step: StepNode, format_time: TimeFormatter) -> Iterator[str]:
    """Yield the message of an unanswered approval, or else its approver and comment. A rejection is its `error`."""
    output = step.output
    if not step.is_approval or not isinstance(output, dict):
        return
    if step.status is StepStatus.PAUSED and output.get("message"):
        yield f"message: {to_text(output['message']).rstrip()}"
    if output.get("approved_by"):
        yield f"approved by {output['approved_by']} ({format_time(output['approved_at'])})"
        if output.get("comment"):
            yield f"comment: {output['comment']}"


def describe_scheduling(node: Node, format_time: TimeFormatter) -> Iterator[str]:
    """Yield one phrase for each fact that applies. A message or a comment may have several lines."""
    if node.undone_by:
        yield f"undone by {node.undone_by}"
    if node.cached_from:
        yield f"cached from run {node.cached_from}"
    if isinstance(node, StepNode):
        yield from describe_approval(node, format_time)
    if node.lock_description:
        yield node.lock_description
    if node.wait is not None:
        yield describe_wait(node.wait, format_time)
