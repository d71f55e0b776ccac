"""Escapes interpolated values in a container's command, arguments and environment.

Kubernetes expands `$(VAR)` in these fields and replaces `$$` with `$`, and a shell may parse the result. Both apply
to a template's literal text, and neither to its interpolated values.
"""

import os
import re

from markov import MAX_ARGUMENT_SIZE, SHELLS, Interpolation, Json, RenderedTemplate, TemplateError, render_shell_script

# During escaping, a literal `$(VAR)` is encoded as an alphanumeric word. The random marker cannot occur in a value.
REFERENCE_MARKER = f"x{os.urandom(8).hex()}x"
ENCODED_REFERENCE = re.compile(f"{REFERENCE_MARKER}([0-9a-f]+){REFERENCE_MARKER}")
MAX_ENCODED_REFERENCE_LENGTH = 1000
SHELL_SYNTAX = re.compile(r"""['"`$;&|<>\\\n]""")


def encode_reference(match: re.Match[str]) -> str:
    """Replace a literal `$$` with `$`, and a literal `$(VAR)` with its encoded form."""
    if match[0] == "$$":
        return "$"
    if re.fullmatch(r"[-.\w]+", match[1]):
        return f"{REFERENCE_MARKER}{match[1].encode().hex()}{REFERENCE_MARKER}"
    return match[0]


def encode_literal_references(template: RenderedTemplate) -> RenderedTemplate:
    """Return the text that the container should receive, with each literal `$(VAR)` encoded."""
    if "\0" in template:
        raise TemplateError("a container's command, arguments and environment cannot hold a NUL character")
    literal_text = "".join(part if isinstance(part, str) else "\0" for part in template.parts)
    first_literal, *other_literals = re.sub(r"\$\$|\$\(([^)]*)\)", encode_reference, literal_text).split("\0")
    interpolations = [part for part in template.parts if not isinstance(part, str)]
    parts: list[str | Interpolation] = [first_literal]
    for interpolation, literal in zip(interpolations, other_literals):
        parts += [interpolation, literal]
    return RenderedTemplate.from_parts(parts, template.is_lone)


def escape_expansions(text: str) -> str:
    """Escape `text` so that Kubernetes expands only its encoded references."""
    escaped = re.sub(rf"\$(?=[$(]|{REFERENCE_MARKER})", "$$", text)
    return ENCODED_REFERENCE.sub(lambda match: f"$({bytes.fromhex(match[1]).decode()})", escaped)


def escape_values(text: str) -> str:
    """Escape the interpolated values in `text`. A string that is not a RenderedTemplate counts as one value."""
    if not isinstance(text, RenderedTemplate):
        text = RenderedTemplate.from_parts([Interpolation(text)])
    if all(isinstance(part, str) for part in text.parts):
        return text
    return escape_expansions(encode_literal_references(text))


def find_script_index(argv: list[str]) -> int | None:
    """Return the index of SCRIPT if `argv` runs `sh -c SCRIPT`, with any shell options and any wrapper program."""
    is_in_shell_options = False
    has_command_option = False
    pending_value_count = 0
    for index, argument in enumerate(argv):
        if pending_value_count:
            pending_value_count -= 1
        elif is_in_shell_options and re.fullmatch(r"--[-a-z]*", argument):
            if argument in ("--rcfile", "--init-file"):
                pending_value_count = 1
        elif is_in_shell_options and re.fullmatch(r"[-+][A-Za-z]*", argument):
            has_command_option = has_command_option or "c" in argument
            pending_value_count = argument.lower().count("o")  # -o and -O each take a value
        elif has_command_option:
            return index
        else:
            is_in_shell_options = argument.rpartition("/")[2] in SHELLS
    return None


def build_script_argument(script: str, env: list[Json]) -> str:
    """Return the argument that runs `script`. Above MAX_ARGUMENT_SIZE, it is passed in variables appended to `env`."""
    if len(script.encode(errors="replace")) <= MAX_ARGUMENT_SIZE:
        return escape_expansions(script)
    names = []
    for index, chunk in enumerate(split_script(script)):
        names.append(f"_markov_script{index}")
        env.append({"name": names[-1], "value": escape_expansions(chunk)})
    expansions = "".join(f"${name}" for name in names)
    return f'eval "unset {" ".join(names)}; {expansions}"'


def split_script(script: str) -> list[str]:
    """Split `script` into chunks that each fit in an environment variable, never inside an encoded reference."""
    chunks = []
    start = 0
    while start < len(script):
        end = start + MAX_ARGUMENT_SIZE // 4  # a character takes at most 4 bytes in UTF-8
        for match in ENCODED_REFERENCE.finditer(script, start, end + MAX_ENCODED_REFERENCE_LENGTH):
            if match.start() < end < match.end():
                end = match.end()
                break
        chunks.append(script[start:end])
        start = end
    return chunks


def reject_ambiguous_script(args: list[str]) -> None:
    """Reject `-c SCRIPT` in `args` without `command`: a shell entrypoint would execute a value as code."""
    if len(args) < 2 or not re.fullmatch("-[a-z]*c", args[0]) or not isinstance(args[1], RenderedTemplate):
        return
    parts = args[1].parts
    if not any(isinstance(part, str) and part.strip() for part in parts):
        return
    for part in parts:
        if not isinstance(part, str) and not part.escaping and SHELL_SYNTAX.search(part.text.removesuffix("\n")):
            problem = "a value in the script after -c has shell syntax, and the image's entrypoint is unknown"
            raise TemplateError(f"{problem}; set command to the interpreter, as in command: [sh]")


def escape_container(container: dict[str, Json]) -> dict[str, Json]:
    """Return a copy of `container` whose interpolated values reach its program unchanged."""
    env = [dict(variable) for variable in container["env"]]
    for variable in env:
        if "value" in variable:
            variable["value"] = escape_values(variable["value"])
    command = container.get("command", [])
    argv = command + container.get("args", [])
    script_argument_index = find_script_index(argv)
    if not command and script_argument_index is None:
        reject_ambiguous_script(argv)
    escaped_argv = []
    for index, argument in enumerate(argv):
        if index == script_argument_index and isinstance(argument, RenderedTemplate):
            script = render_shell_script(encode_literal_references(argument))
            escaped_argv.append(build_script_argument(script, env))
        else:
            escaped_argv.append(escape_values(argument))
    return {**container, "command": escaped_argv[: len(command)], "args": escaped_argv[len(command) :], "env": env}
