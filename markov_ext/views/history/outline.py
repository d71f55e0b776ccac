"""The structure of a workflow, which a run stores because its views have no source."""

lazy from collections.abc import Sequence

from markov import Struct


class Outline(Struct):
    """One value of `Program.build_outlines`. The defaults describe a run that stored none."""

    steps: Sequence[str] = ()  # the names under `steps`, in list order
    needs: dict[str, list[str]] | None = None  # in a graph, each step's direct dependencies
    undoes: dict[str, str] | None = None  # by handler key, the step that it undoes
