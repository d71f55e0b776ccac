"""Collapses a long sequence of steps, so that its flowchart fits Mermaid's size limits."""

import itertools
lazy from collections.abc import Callable, Sequence

BOUNDARY_STEP_COUNT = 25
MAX_HIGHLIGHTED_STEPS = 15


def collapse_steps[T](steps: Sequence[T], is_highlighted: Callable[[T], bool]) -> list[list[T]]:
    """Partition `steps` into consecutive groups, each of which is drawn as one node.

    The first and last BOUNDARY_STEP_COUNT steps, and the first MAX_HIGHLIGHTED_STEPS that satisfy `is_highlighted`,
    each form a group of one. Each range between them forms one group.
    """
    highlighted_indexes = (index for index, step in enumerate(steps) if is_highlighted(step))
    single_indexes = {
        *range(BOUNDARY_STEP_COUNT),
        *range(len(steps) - BOUNDARY_STEP_COUNT, len(steps)),
        *itertools.islice(highlighted_indexes, MAX_HIGHLIGHTED_STEPS),
    }
    groups: list[list[T]] = []
    for index, step in enumerate(steps):
        if index in single_indexes or index - 1 in single_indexes:
            groups.append([])
        groups[-1].append(step)
    return groups
