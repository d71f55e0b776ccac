"""Translates the `secret` paths of a call or a loop into paths within a step's output."""

from collections.abc import Sequence

from markov import Step, Workflow, find_misspelling


def inherit_secret_paths(step: Step, call_paths: Sequence[str], workflow: Workflow) -> list[str]:
    """Return the secret paths of `step`, including the `call_paths` that select its part of the call's result."""
    paths = list(step.secret_paths)
    for path in call_paths:
        name, dot, rest = path.lstrip(".").partition(".")
        if name and name != step.name and name != step.register:
            name = correct_misspelled_name(name, step, workflow)
        if not name or name[0] == "=" or step.base_type_name == "set_fact":
            paths.append(path or ".")
        elif name == step.register or (name == step.name and step.is_returned):
            paths.append(dot + rest or ".")
    return paths


def correct_misspelled_name(name: str, step: Step, workflow: Workflow) -> str:
    """Return the name or register of `step` that `name` misspells, unless `workflow` has a step or register `name`."""
    correction = find_misspelling(name, [step.register or step.name]) or find_misspelling(name, [step.name])
    if correction is None or any(name in (other.name, other.register) for other in workflow.steps_by_key.values()):
        return name
    return correction


def get_loop_secret_paths(step: Step, item_paths: Sequence[str]) -> list[str]:
    """Return `item_paths` relative to the output of the loop `step`, which is a list of item results."""
    if step.is_call:
        return [f"*.{path}" for path in item_paths]
    output_paths = [f"*.{step.register or step.name}.{path}" for path in item_paths]
    return output_paths + [f"*.{path}" for path in item_paths if path.partition(".=")[0].strip(".")]
