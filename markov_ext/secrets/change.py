"""Compares the secret checks of two attempts, and decides where a new value cannot be substituted for the old one."""

import re
from collections.abc import Callable

from markov_ext.secrets.checks import SHORT_TRAIT, get_traits
from markov_ext.secrets.references import EMBEDDED_MARKER, Reference, get_label_variable
from markov_ext.secrets.values import escape_name


def strip_indexes(label: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", "", label)


class SecretChanges:
    """The difference between `old_checks` and `new_checks`, both by label. An empty old check counts as unchanged.

    `restructured_variables` have gained or lost a leaf. `changed_labels` have a new value, or belong to one of those
    variables. `diverged_labels` had equal values, and no longer do.
    """

    def __init__(self, old_checks: dict[str, str], new_checks: dict[str, str]) -> None:
        self.old_checks = old_checks
        self.new_checks = new_checks
        # A variable keeps its stored value when its source gains an embedded secret.
        added = {label for label in new_checks.keys() - old_checks.keys() if EMBEDDED_MARKER not in label}
        removed = old_checks.keys() - new_checks.keys()
        self.restructured_variables = {get_label_variable(label) for label in added | removed}
        self.changed_labels = {
            label
            for label, check in old_checks.items()
            if get_label_variable(label) in self.restructured_variables or (check and new_checks[label] != check)
        }
        successors: dict[str, set[str | None]] = {}
        for label, check in old_checks.items():
            if check and "/" not in get_label_variable(label):  # a workflow's default often equals the run's variable
                successors.setdefault(check, set()).add(new_checks.get(label))
        self.diverged_labels = {label for label, check in old_checks.items() if len(successors.get(check, ())) > 1}

    def find_reordered_label(self) -> str | None:
        """Return the label of a list element whose value has moved from or to another index."""
        old_entries = {(strip_indexes(label), check) for label, check in self.old_checks.items()}
        new_entries = {(strip_indexes(label), check) for label, check in self.new_checks.items()}
        for label, old_check in sorted(self.old_checks.items()):
            new_check = self.new_checks.get(label, old_check)
            if not old_check or new_check == old_check:
                continue
            path = strip_indexes(label)
            if (path, new_check) in old_entries or (path, old_check) in new_entries:
                return label
        return None

    def has_changed(self, name: str) -> bool:
        return escape_name(name) in map(get_label_variable, self.changed_labels)

    def lacks_check(self, name: str) -> bool:
        """Return whether the variable `name` has an empty old check, so that a change is undetectable."""
        variable = escape_name(name)
        return any(not check and get_label_variable(label) == variable for label, check in self.old_checks.items())

    def is_stale(self, reference: Reference, is_secret_name: Callable[[str], bool]) -> bool:
        """Return whether resolving `reference` could give another result than recomputing its string."""
        label = reference.label
        is_changed = label in self.changed_labels
        if is_changed and (reference.encoding or get_label_variable(label) in self.restructured_variables):
            return True
        path = "." + ".".join(map(escape_name, reference.keys))
        if reference.is_whole and path.endswith(f".{label.rpartition('/')[2]}"):
            return False  # the field is the secret itself
        if label in self.diverged_labels:
            return True
        if not is_changed:
            return False
        old_traits = get_traits(self.old_checks[label])
        if old_traits - get_traits(self.new_checks[label]) - {SHORT_TRAIT}:
            return True
        is_secret_field = reference.is_whole and any(map(is_secret_name, reference.keys[-1:]))
        return SHORT_TRAIT in old_traits and not is_secret_field
