"""`markov schema`: prints the JSON Schema of workflow files."""

import argparse
import json

from markov import Command
from markov_ext.diagnostics.json_schema import SCHEMA_PARTS, build_schema


def print_schema(args: argparse.Namespace) -> int:
    print(json.dumps(build_schema(args.part), indent=2))
    return 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = f"a file of a workflow directory instead: {', '.join(SCHEMA_PARTS[1:])}"
    parser.add_argument("--part", choices=SCHEMA_PARTS, default=SCHEMA_PARTS[0], metavar="PART", help=help_text)


SCHEMA: Command = Command(
    print_schema,
    add_arguments,
    "markov schema > markov.schema.json",
    "  then start a workflow with:  # yaml-language-server: $schema=markov.schema.json",
    "markov schema --part workflow > workflow.schema.json    # for the files in workflows/",
)
