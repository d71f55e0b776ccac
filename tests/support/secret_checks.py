"""Generates secret values, and asserts that they occur in no output and no stored row."""

import base64
import hashlib
import json
from urllib.parse import quote

import markov
from support.builders import make_shell_step

READ_COMMANDS = (
    ("status", "r", "--steps"),
    ("status", "r", "--steps", "--json"),
    ("logs", "r"),
    ("diagram", "r"),
    ("report", "r", "-o", "report.html"),
    ("list", "--all", "--json"),
)
ALL_OUTPUT_FLAGS = ("--verbose", "--callback", "jsonl://events.jsonl")
FRAGMENT_LENGTH = 10
STOP_STEP = make_shell_step("stop", "test -e go")  # fails until the file `go` exists


def generate_secret(seed, suffix=""):
    """Return 28 pseudo-random characters derived from `seed`, followed by `suffix`."""
    return base64.b32encode(hashlib.sha256(seed.encode()).digest()).decode().lower()[:28] + suffix


def make_save_step(name, template):
    """Return a step that writes the rendered `template` to the file `name`."""
    return make_shell_step(name, f"cat > {name}", params={"stdin": template})


def assert_no_secrets(text, *secrets):
    """Assert that `text` has no FRAGMENT_LENGTH consecutive characters of any of `secrets`, in any encoding."""
    for secret in secrets:
        base64_forms = [base64.b64encode(bytes(offset) + secret.encode()).decode()[4:-4] for offset in range(3)]
        encoded_forms = [quote(secret, safe=""), json.dumps(secret)[1:-1], *base64_forms]
        for form in (secret, *(form for form in encoded_forms if len(form) >= FRAGMENT_LENGTH)):
            for start in range(max(1, len(form) - FRAGMENT_LENGTH + 1)):
                index = text.find(form[start : start + FRAGMENT_LENGTH])
                assert index < 0, f"{secret!r} occurs in: {text[max(0, index - 150) : index + 80]}"


def collect_output(cli, *results):
    """Return the output of `results` and of READ_COMMANDS, the event log and the HTML report as one string."""
    results = [*results, *(cli(*command) for command in READ_COMMANDS)]
    files = [cli.read_file(name) for name in ("events.jsonl", "report.html") if (cli.dir / name).exists()]
    return "\n".join([*(result.out + result.err for result in results), *files])


def collect_stored_text(cli):
    """Return every stored value, and the raw bytes of the SQLite files, as one string."""
    values = [
        str(value)
        for table in markov.TABLES
        for row in cli.query_store(f"SELECT * FROM {table}")
        for value in row.values()
    ]
    return "\n".join([*values, *(path.read_bytes().decode("latin-1") for path in cli.dir.glob("markov-state.db*"))])
