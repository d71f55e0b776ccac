"""Serializes a large output in parts, so that neither Markov nor the database driver holds several copies of it."""

lazy from collections.abc import Iterator

from markov import Json, SecretRegistry, to_stored_json

PART_SIZE = 2 << 20


def split_output_json(secrets: SecretRegistry, output: Json) -> Iterator[str]:
    """Yield strings of at most PART_SIZE characters whose concatenation is the JSON of `output`."""
    for text in encode_output(secrets, output):
        for start in range(0, len(text), PART_SIZE):
            yield text[start : start + PART_SIZE]


def encode_output(secrets: SecretRegistry, output: Json) -> Iterator[str]:
    if not isinstance(output, dict):
        yield secrets.dumps(output)
        return
    for index, (name, value) in enumerate(output.items()):
        yield "," if index else "{"
        if isinstance(value, str) and len(value) > PART_SIZE:
            yield f'{to_stored_json(name)}:"'
            yield from encode_text(secrets, value)
            yield '"'
        else:
            yield secrets.dumps({name: value})[1:-1]
    yield "}"


def encode_text(secrets: SecretRegistry, text: str) -> Iterator[str]:
    """Yield the JSON encoding of `text` without its quotes, in parts that never split a secret."""
    start = 0
    while start < len(text):
        window = text[start : start + 2 * PART_SIZE]
        part_size = len(window)
        if part_size > PART_SIZE:
            part_size = secrets.find_safe_split(window, PART_SIZE) or part_size
        yield secrets.dumps(window[:part_size])[1:-1]
        start += part_size
