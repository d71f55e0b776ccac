"""Validates a program's connections and decisions, and the steps that use them."""

from markov import (
    MISSING,
    Json,
    Program,
    RecordOf,
    SourceParser,
    Step,
    ValidationError,
    format_suggestion,
    format_value,
    is_template,
    parse_name,
    parse_string,
    to_text,
)
from markov_ext.steps.jev.connections import CONNECTION
from markov_ext.steps.jev.wire import QUESTION_KEYS, Question

DECISION = RecordOf({**QUESTION_KEYS, "connection": parse_name, "version": parse_string}, ("connection", "type"))


def check_connection(_program: Program, raw: Json) -> None:
    if {"api_key_env", "api_key_file"} <= CONNECTION(raw).keys():
        raise ValidationError("takes only one of api_key_env and api_key_file")


def check_connection_name(program: Program, name: str) -> None:
    if name not in program.connections:
        raise ValidationError(f'names an unknown connection "{name}"{format_suggestion(name, program.connections)}')


def parse_decision(program: Program, raw: Json) -> dict[str, Json]:
    """Validate a decision, and return its `connection`, `version` and `question`."""
    fields = DECISION(raw)
    connection_name = fields.pop("connection")
    version = fields.pop("version", "")
    check_connection_name(program, connection_name)
    return {"connection": connection_name, "version": version, "question": Question()(fields)}


def resolve_answer_field(program: Program, name: str, select: str | None) -> str:
    """Return the answer field that `select` names, which defaults to the question type of decision `name`."""
    if name not in program.decisions:
        raise ValidationError(f'asks for an unknown decision "{name}"{format_suggestion(name, program.decisions)}')
    question_type: str = DECISION(program.decisions[name])["type"]
    fields = [question_type]
    if question_type != "noul":
        fields += ["confidence", "probabilities"]
    if select and select not in fields:
        problem = f'decision "{name}" is a {question_type}, which gives {", ".join(fields)}'
        raise ValidationError(f"asks for {format_value(select)}, but {problem}")
    return select or question_type


def check_step_references(program: Program, step: Step, invalid_names: set[str]) -> None:
    """Check the connection and the decisions that `step` names, except `invalid_names`, which are already reported."""
    if step.base_type_name == "jev":
        connection_name = step.raw_params.get("connection")
        if connection_name is not None and not is_template(connection_name):
            check_connection_name(program, to_text(connection_name))
    for usage, argument in step.decisions:
        if usage == "fact":
            name = argument["decision"]
            select = argument.get("select")
            if argument.get("state") is None:
                raise ValidationError(f'gives decision "{name}" no "state"')
        else:
            name = argument
            select = usage
        if name is not MISSING and to_text(name) not in invalid_names:
            resolve_answer_field(program, to_text(name), select)


def check_jev_definitions(parser: SourceParser) -> None:
    """Append every validation error to `parser.errors`."""
    program = parser.program
    invalid_names: set[str] = set()
    sections = (("connection", program.connections, check_connection), ("decision", program.decisions, parse_decision))
    for kind, definitions, check_definition in sections:
        for name, raw in definitions.items():
            try:
                check_definition(program, raw)
            except ValidationError as error:
                parser.errors.append(f'{parser.definition_locations[kind, name]}: {kind} "{name}" {error}')
                invalid_names.add(name)
    for step in program.iterate_steps():
        try:
            check_step_references(program, step, invalid_names)
        except ValidationError as error:
            parser.report_error(step.raw, "name", f'step "{step.name}" {error}')
