r"""Replaces input secrets with references in stored JSON, and resolves those references.

A discovered secret (a password in a URL, a header or a DSN) cannot be requested on resume. If a step prints one, it is
stored with every character as a `\u` escape, so that it decodes unchanged and a reader can detect what to mask.
"""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from markov import SECRET_SUFFIXES, Json, SecretRegistry, format_secret_reference, from_stored_json, to_stored_json
from markov_ext.secrets.encodings import generate_short_variants, generate_variants
from markov_ext.secrets.references import (
    EMBEDDED_MARKER,
    ESCAPED_BRACKET,
    NUMBER_REFERENCE,
    STORED_REFERENCE,
    get_label_variable,
    get_secret_name,
    is_inherited,
)
from markov_ext.secrets.search import Occurrence, PatternIndex
from markov_ext.secrets.short_secrets import find_short_secrets
from markov_ext.secrets.values import escape_name, has_content, iterate_leaves

MAX_DISCOVERED_LENGTH = 1024
MAX_SUBSET_VARIABLES = 6  # `list_redactions` enumerates the subsets of at most this many variables
# Also matches an escaped backslash, with no group, so that the second backslash cannot start a match.
ESCAPE_SEQUENCE = r"\\(?:\\|(u[0-9A-F]{4}(?:\\u[0-9A-F]{4}){3,}))"
JSON_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:e[-+][0-9]+)?"


class Codec:
    """Encodes and decodes stored JSON. `find_occurrences(index, text)` returns the occurrences that may be replaced."""

    def __init__(
        self, secrets: SecretRegistry, find_occurrences: Callable[[PatternIndex, str], list[Occurrence]]
    ) -> None:
        self.used_labels: set[str] = set()  # labels of the secrets on whose values stored data depends
        self._secrets = secrets
        self._find_occurrences = find_occurrences
        self._input_index = PatternIndex()
        self._discovered_index = PatternIndex()
        self._texts_by_label: dict[str, str] = {}
        self._labels_by_leaf_json: dict[str, str] = {}
        self._embedded_labels: dict[str, dict[str, str]] = {}  # by variable, then by the text of its embedded secret
        self._backslash_placeholder = os.urandom(16).hex()  # replaced after JSON encoding, which would escape it

    def register_input_secret(self, label: str, leaf: Json, min_length: int) -> None:
        """Register a string or a number. Equal secrets resolve to the first label that is not inherited."""
        text = str(leaf)
        self._texts_by_label[label] = text
        leaf_json = to_stored_json(leaf)
        if self._takes_precedence(label, self._labels_by_leaf_json.get(leaf_json, ""), text):
            self._labels_by_leaf_json[leaf_json] = label
        embedded_labels: dict[str, str] = {}
        if EMBEDDED_MARKER in label:
            embedded_labels = self._embedded_labels.setdefault(get_label_variable(label), {})
        index = self._input_index
        for tag, variant in generate_short_variants(text, min_length):
            self._texts_by_label[label + tag] = variant
            embedded_labels.setdefault(variant, label + tag)
            if self._takes_precedence(label, index.short_labels.get(variant, ""), variant):
                index.short_labels[variant] = label + tag
        for tag, variant in generate_variants(text, min_length):
            self._texts_by_label[label + tag] = variant
            embedded_labels.setdefault(variant, label + tag)
            existing_label = index.labels.get(variant, "")
            is_replaceable = self._takes_precedence(label, existing_label, variant)
            index.add_pattern(variant, label + tag, existing_label if is_replaceable else None)

    def _takes_precedence(self, label: str, existing_label: str, text: str) -> bool:
        if self._texts_by_label.get(existing_label) != text:
            return True
        return is_inherited(existing_label) and not is_inherited(label)

    def get_input_texts(self) -> dict[str, str]:
        """Return the unencoded text of each input secret, by label."""
        return {label: text for label, text in self._texts_by_label.items() if ";" not in label}

    def register_discovered_secret(self, text: str, min_length: int) -> None:
        if len(text) > MAX_DISCOVERED_LENGTH:
            return
        for _, variant in generate_variants(text, min_length):
            self._discovered_index.add_pattern(variant, "")
        for _, variant in generate_short_variants(text, min_length):
            self._discovered_index.short_labels[variant] = ""

    # ---- Encoding ----

    def dumps(self, value: Json) -> str:
        """Return the stored JSON of `value`, and add the labels that it refers to to `used_labels`."""
        if not (self._texts_by_label or self._discovered_index.labels or self._discovered_index.short_labels):
            return to_stored_json(value)
        return to_stored_json(self._encode_value(value, "", {})).replace(self._backslash_placeholder, "\\")

    def list_redactions(self, value: Json) -> Iterator[Json]:
        """Yield `value` with all of its secrets replaced by references, and then with each subset replaced.

        An earlier attempt may have registered fewer secrets, so a hash that it stored is the hash of one of these
        redactions.
        """
        stored_json = self.dumps(value)
        yield json.loads(stored_json)
        labels = (match[1] for match in re.finditer(STORED_REFERENCE, stored_json) if match[1])
        variables = sorted(set(map(get_label_variable, labels)))
        subsets: Iterable[Iterable[str]] = [filter(self._is_format_1_secret, variables), ()]
        if len(variables) <= MAX_SUBSET_VARIABLES:
            sizes = range(len(variables))
            subsets = itertools.chain.from_iterable(itertools.combinations(variables, size) for size in sizes)
        for subset in subsets:
            yield self._resolve_other_variables(stored_json, set(subset))

    def _is_format_1_secret(self, variable: str) -> bool:
        return not is_inherited(variable) and is_format_1_name(get_secret_name(variable), self._secrets)

    def _create_reference(self, label: str) -> str:
        self.used_labels.add(label.partition(";")[0])
        return f"{self._backslash_placeholder}{ESCAPED_BRACKET[1:]}secret:{label}>"

    def _encode_value(self, value: Json, secret_key: str, embedded_labels: dict[str, str]) -> Json:
        """Return `value` with references in it.

        `secret_key` is the outermost enclosing key that is a secret name, or "". `embedded_labels` has the secrets that
        are embedded in the enclosing variable.
        """
        if isinstance(value, dict):
            return dict(self._encode_field(key, item, secret_key, embedded_labels) for key, item in value.items())
        if isinstance(value, list):
            return [self._encode_value(item, secret_key, embedded_labels) for item in value]
        if not has_content(value):
            return value
        is_string = isinstance(value, str)
        if secret_key or (not is_string and repr(value) in self._input_index.labels):
            text = str(value)
            label = self._labels_by_leaf_json.get(to_stored_json(value), "") or self._input_index.labels.get(text, "")
            # `secret_key` is tried first, so that two secrets with equal values keep their own labels.
            for candidate in (escape_name(secret_key), self._choose_label(label, text, embedded_labels)):
                if self._texts_by_label.get(candidate) == text:
                    return self._create_reference(candidate if is_string else f"{candidate};number")
        return self._encode_string(value, embedded_labels) if is_string else value

    def _encode_field(self, key: str, item: Json, secret_key: str, embedded_labels: dict[str, str]) -> tuple[str, Json]:
        if not self._secrets.is_secret_name(key):
            if self._embedded_labels:
                embedded_labels = self._embedded_labels.get(escape_name(key), embedded_labels)
            return self._encode_string(key, {}), self._encode_value(item, secret_key, embedded_labels)
        label = escape_name(key)
        if label in self._texts_by_label and item != format_secret_reference(key):
            self.used_labels.add(label)  # a `--var` overrides a fact of this name only if the secret has changed
        return key, self._encode_value(item, secret_key or key, embedded_labels)

    def _choose_label(self, label: str, text: str, embedded_labels: dict[str, str]) -> str:
        """Prefer the enclosing variable's label, so that variables with equal passwords can change independently."""
        embedded_label = embedded_labels.get(text, "")
        if self._texts_by_label.get(embedded_label) == text and (EMBEDDED_MARKER in label or "/" in label):
            return embedded_label
        return label

    def _encode_string(self, text: str, embedded_labels: dict[str, str]) -> str:
        parts = []
        position = 0
        for start, end, pattern, offset in self._find_occurrences(self._input_index, text):
            label = self._choose_label(self._input_index.get_label(pattern), pattern, embedded_labels)
            if end <= position or self._texts_by_label[label] != pattern:
                continue
            overlap = max(0, position - start)
            if end - start - overlap != len(pattern):
                label += f";{offset + overlap}:{offset + end - start}"
            parts += [self._escape_discovered_secrets(text[position:start]), self._create_reference(label)]
            position = end
        return "".join([*parts, self._escape_discovered_secrets(text[position:])])

    def _escape_discovered_secrets(self, text: str) -> str:
        parts = []
        position = 0
        for start, end, _, _ in self._find_occurrences(self._discovered_index, text):
            if end > position:
                data = text[max(start, position) : end].encode("utf-16-be", "surrogatepass")
                parts.append(text[position:start])
                parts += [f"{self._backslash_placeholder}u{unit}" for unit in data.hex(" ", 2).upper().split()]
                position = end
        return "".join([*parts, text[position:]])

    # ---- Decoding ----

    def loads(self, stored_json: str) -> Json:
        """Decode `stored_json`. A reference to an unregistered secret becomes `<secret:NAME>`."""
        if ';number>"' in stored_json:
            stored_json = re.sub(NUMBER_REFERENCE, self._resolve_number, stored_json)
        if ESCAPED_BRACKET in stored_json:
            stored_json = re.sub(STORED_REFERENCE, self._resolve_string, stored_json)
        return from_stored_json(stored_json)

    def _resolve_other_variables(self, stored_json: str, redacted_variables: set[str]) -> Json:
        """Decode `stored_json`, but leave the references to `redacted_variables` unresolved."""

        def resolve_number(match: re.Match[str]) -> str:
            return match[0] if get_label_variable(match[1]) in redacted_variables else self._resolve_number(match)

        def resolve_string(match: re.Match[str]) -> str:
            return match[0] if get_label_variable(match[1] or "") in redacted_variables else self._resolve_string(match)

        stored_json = re.sub(NUMBER_REFERENCE, resolve_number, stored_json)
        return json.loads(re.sub(STORED_REFERENCE, resolve_string, stored_json))

    def _resolve_number(self, match: re.Match[str]) -> str:
        text = self._get_referenced_text(match[1], slice(None))
        return text if re.fullmatch(JSON_NUMBER, text) else to_stored_json(text)

    def _resolve_string(self, match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        bounds = slice(int(match[2]), int(match[3])) if match[2] else slice(None)
        return to_stored_json(self._get_referenced_text(match[1], bounds))[1:-1]

    def _get_referenced_text(self, label: str, bounds: slice) -> str:
        # A rotated value that needs no escaping has no variant with the stored tag.
        text = self._texts_by_label.get(label) or self._texts_by_label.get(label.partition(";")[0])
        return text[bounds] if text else format_secret_reference(get_secret_name(label))


def is_format_1_name(name: str, secrets: SecretRegistry) -> bool:
    """Return whether store format 1 treated a variable called `name` as secret."""
    return name in secrets.listed_names or name.lower().endswith(SECRET_SUFFIXES)


def find_escaped_secrets(stored_json: str) -> list[tuple[str, bool]]:
    """Return (secret, is_always_prefixed) for each discovered secret in `stored_json`.

    `is_always_prefixed` is true if `find_short_secrets` finds every escaped occurrence of it.
    """
    if "\\u00" not in stored_json:
        return []
    sequences = filter(None, re.findall(ESCAPE_SEQUENCE, stored_json))
    escaped_counts = Counter(json.loads(f'"\\{sequence}"') for sequence in sequences)
    # No other JSON encoder escapes ASCII letters or digits.
    secrets = {text for text in escaped_counts if len(text) >= 4 and re.search("[A-Za-z0-9]", text)}
    prefixed_counts: Counter[str] = Counter()
    if any(len(secret) < 8 for secret in secrets):
        for _, leaf in iterate_leaves([json.loads(stored_json)]):
            text = str(leaf)
            prefixed_counts.update(text[start:end] for start, end in find_short_secrets(text, secrets))
    return [(secret, prefixed_counts[secret] >= escaped_counts[secret]) for secret in secrets]
