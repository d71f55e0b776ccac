"""Unit tests of the redactor: stored JSON round-trips exactly, and masked text contains no secret."""

import base64
import json
import random
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from markov import SecretRegistry
from markov_ext.secrets.search import MAX_LINEAR_PATTERNS, PatternIndex

EDGE_CASE_STRINGS = ["<secret:a_token>", "\\u003Csecret:a_token>", "\\", '"', "\n", "é", "😀", "\0", " ", "\\u0041" * 4]
secret_texts = st.text("ab<\\\"/ \né😀'", min_size=1, max_size=70)


def list_variants(secret):
    data = secret.encode()
    encoded = [base64.encodebytes(b"xyz"[:shift] * 20 + data + b"!").decode() for shift in range(3)]
    return [secret, secret[:5], secret[3:], json.dumps(secret), *encoded]


@given(st.lists(secret_texts, min_size=3, max_size=3), st.data())
def test_stored_json_round_trips_through_another_registry(texts, data):
    pieces = st.sampled_from([*EDGE_CASE_STRINGS, *(form for text in texts for form in list_variants(text))])
    strings = st.lists(pieces, max_size=5).map("".join)
    keys = strings | st.sampled_from(["a_token", "b_password"])
    scalars = strings | st.sampled_from([None, True, 0, 42, "42", 123456789, "123456789", 1.5])
    value = data.draw(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=8))
    writer = SecretRegistry()
    reader = SecretRegistry()
    for secrets in (writer, reader):
        secrets.register_input_secret("a_token", texts[0])
        secrets.register_input_secret("b_password", {"k.>;": [texts[1], 42, 123456789]})
    writer.register_secret("header", texts[2])
    stored = writer.dumps(value)
    assert stored.isascii() and json.dumps(reader.loads(stored)) == json.dumps(value)
    assert len(texts[0]) < 8 or texts[0].isspace() or texts[0] not in json.loads(writer.dumps(f"x{texts[0]}x"))


@given(
    st.lists(st.text("ab", min_size=4, max_size=24), max_size=6 * MAX_LINEAR_PATTERNS, unique=True),
    st.text("abc", max_size=200),
)
def test_index_finds_every_pattern_occurrence(texts, filler):
    index = PatternIndex()
    text = filler + "c".join(texts[::3]) + filler
    for pattern in texts:
        index.add_pattern(pattern, "")
    remaining = list(text)
    for start, end, found, _ in index.find_occurrences(text):
        assert text[start:end] == found
        remaining[start:end] = "_" * len(found)
    assert not any(pattern in "".join(remaining) for pattern in texts)


@pytest.mark.parametrize("seed", range(20))
def test_chunked_masking_equals_whole_text_masking(seed):
    generator = random.Random(seed)
    secrets = SecretRegistry()
    values = [generator.randbytes(size).hex() for size in (5, 20, 150)]
    values.append(f"{values[0][::-1]}\nab\n\ncd\n{values[1][::-1]}")
    for number, value in enumerate(values):
        secrets.register_input_secret(f"s{number}_token", value)
    forms = [form for value in values for form in (value, *list_variants(value)[3:])]
    text = "".join(generator.choice(forms) + generator.choice(["\n", " and\n"]) for _ in range(30))
    masked = ""
    buffer = ""
    chunk_size = generator.choice([1, 7, 77, 300])
    for start in range(0, len(text), chunk_size):
        buffer += text[start : start + chunk_size]
        split_index = secrets.find_safe_split(buffer, buffer.rfind("\n") + 1)
        masked += secrets.mask_value(buffer[:split_index])
        buffer = buffer[split_index:]
    assert masked + secrets.mask_value(buffer) == secrets.mask_value(text)


def test_overlapping_secrets_are_both_masked():
    secrets = SecretRegistry()
    secrets.register_input_secret("a_token", "abcdefgh1234")
    secrets.register_input_secret("b_token", "gh1234ijklmn")
    assert secrets.mask_value("(abcdefgh1234ijklmn)") == "(<secret:a_token>)"
    assert "ijkl" not in secrets.dumps("abcdefgh1234ijklmn")


def test_unregistered_reference_resolves_to_secret_name():
    writer = SecretRegistry()
    reader = SecretRegistry()
    writer.register_input_secret("db_credentials", {"key": "p@ss word/1", "pin": 12345678})
    assert reader.redactor.loads(writer.dumps(["p%40ss%20word%2F1", 12345678])) == ["<secret:db_credentials>"] * 2


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["."], {"rows": [{"id": "X", "key": "X"}, {"id": "X", "key": "X"}], "text": "X", "ok": True}),
        (["rows.*.key"], {"rows": [{"id": 1, "key": "X"}, {"id": 2, "key": "X"}]}),
        (["rows.1.key", "absent.key"], {"rows": [{"id": 1, "key": "first-key"}, {"id": 2, "key": "X"}]}),
        (["text.key"], {"text": '{"key":"X","id":3}'}),
    ],
)
def test_redact_paths_masks_and_registers_selected_parts(paths, expected):
    rows = [{"id": 1, "key": "first-key"}, {"id": 2, "key": "second-key"}]
    secrets = SecretRegistry()
    output = {"rows": rows, "text": '{"key": "third-key", "id": 3}', "ok": True}
    original = json.dumps(output)
    redacted = json.dumps(secrets.redactor.redact_paths("login", output, paths))
    assert json.loads(redacted.replace("<secret:login>", "X")) == {**output, **expected}
    assert json.dumps(output) == original
    for key in ("first-key", "second-key", "third-key"):
        assert secrets.mask_value(key) == (key if key in redacted else "<secret:login>")


def test_concurrent_registration_and_masking_miss_no_secret():
    secrets = SecretRegistry()
    unmasked = []

    def register_and_mask(thread_index):
        for number in range(300):
            secrets.register_secret("token", value := f"value-{thread_index}-{number:04d}")
            if secrets.mask_value(f"({value})") != "(<secret:token>)":
                unmasked.append(value)

    threads = [threading.Thread(target=register_and_mask, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not unmasked and secrets.mask_value("value-0-0000 value-5-0299") == "<secret:token> <secret:token>"


def test_wrapped_base64_starting_mid_line_is_buffered():
    secrets = SecretRegistry()
    token = "k3v9-long-enough-to-be-cut-in-two"
    secrets.register_secret("token", token)
    first, rest = base64.encodebytes(b"0" * 45 + token.encode()).decode().split("\n", 1)
    received = f"earlier\nkey: {first}\n"
    split_index = secrets.find_safe_split(received, len(received))
    assert received[:split_index] == "earlier\n"
    assert secrets.mask_value(received[split_index:] + rest).startswith(f"key: {first[:60]}<secret:token>")


@pytest.mark.parametrize("label", ["", "key: ", 'step "fail": exit code 1: '])
@pytest.mark.parametrize("end", ["\n", "\r\n", " ", "\\n"])
def test_safe_split_of_wrapped_base64_preserves_masking(label, end):
    secrets = SecretRegistry()
    token = "ziapzt5ubcmj5xoeaedcytisdgtk"
    secrets.register_secret("token", token)
    for padding in range(25, 120, 7):
        block = base64.encodebytes(b"0" * padding + token.encode() + b"0" * 200).decode().replace("\n", end)
        text = f"earlier\n{label}{block}\n"
        line_ends = [(index + 1, index + 1) for index, character in enumerate(text) if character == "\n"]
        for received_length, position in line_ends + [(len(text), index) for index in range(len(text))]:
            split_index = secrets.find_safe_split(text[:received_length], position)
            masked = secrets.mask_value(text[:split_index]) + secrets.mask_value(text[split_index:])
            assert masked == secrets.mask_value(text), (padding, received_length, position)
