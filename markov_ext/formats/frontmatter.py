"""Splits a Markdown document into its YAML frontmatter and its content."""

import re

from markov import InvalidWorkflowError, Json, read_yaml

FRONTMATTER = re.compile(r"(\s*---[ \t]*\n)(.*?)^(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
FIRST_KEY = re.compile(r"(?:[ \t]*(?:#.*)?\n)*[ \t]*[\w\"'.-]+ *:")


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_document(text: str, path: str) -> dict[str, Json]:
    """Return `{frontmatter, content}`. Prose between two horizontal rules is content, and invalid YAML is an error."""
    text = normalize_newlines(text)
    if match := FRONTMATTER.match(text):
        line_offset = match[1].count("\n")
        try:
            fields = read_yaml(b"\n" * line_offset + match[2].encode(), path)
        except InvalidWorkflowError:
            if FIRST_KEY.match(match[2]):
                raise
        else:
            if fields is None or isinstance(fields, dict):
                return {"frontmatter": fields or {}, "content": text[match.end() :]}
            if FIRST_KEY.match(match[2]):
                remedy = 'write "key: value", with a space'
                raise InvalidWorkflowError(f"{path}:{line_offset + 1}: the frontmatter is not a map; {remedy}")
    return {"frontmatter": None, "content": text}


def erase_frontmatter(text: str) -> str:
    """Replace the frontmatter with blank lines, which preserves line numbers."""
    if (match := FRONTMATTER.match(text)) and FIRST_KEY.match(match[2]):
        return "\n" * match[0].count("\n") + text[match.end() :]
    return text
