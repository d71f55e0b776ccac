"""Validates Jev questions and replies against the wire format."""

from markov import (
    Json,
    OneOf,
    RecordOf,
    ValidationError,
    Validator,
    is_template,
    parse_any,
    parse_json,
    parse_map,
    raise_validation_error,
    to_text,
)

MAX_OPTION_COUNT = 255
PROBABILITY_SUM_TOLERANCE = 0.03 + 1e-9
QUESTION_TYPES = ("noul", "choice", "score")
QUESTION_KEYS: dict[str, Validator] = {"type": OneOf(*QUESTION_TYPES), "instructions": parse_any, "criteria": parse_any}


def normalize_content(value: Json) -> Json:
    """Convert a number or a boolean to a string, since the service accepts only strings, maps and lists."""
    return value if value is None or isinstance(value, (dict, list)) else to_text(value)


def parse_criteria(question_type: str, criteria: Json) -> Json:
    if question_type == "score":
        if not isinstance(criteria, list) or not criteria or None in criteria:
            raise_validation_error(criteria, "a list of at least one level")
        return [normalize_content(level) for level in criteria]
    if question_type == "noul" and criteria is None:
        return None
    if question_type == "noul" and not (
        isinstance(criteria, dict) and sorted(map(str.lower, criteria)) == ["false", "true"]
    ):
        raise_validation_error(criteria, "left out, or a map with the keys true and false")
    if (
        not isinstance(criteria, dict)
        or not 1 <= len(criteria) <= MAX_OPTION_COUNT
        or not all(map(str.strip, criteria))
    ):
        raise_validation_error(criteria, f"a map of 1 to {MAX_OPTION_COUNT} named options")
    return {key.lower() if question_type == "noul" else key: normalize_content(text) for key, text in criteria.items()}


class Question(RecordOf):
    """Validates a question, and converts it to the wire format."""

    def __init__(self) -> None:
        super().__init__(QUESTION_KEYS, ("type",))

    def __call__(self, value: Json, static: bool = False) -> dict[str, Json]:
        question = super().__call__(value, static)
        question_type = question["type"]
        criteria = question.get("criteria")
        if static and (is_template(question_type) or is_template(criteria)):
            return question
        try:
            criteria = parse_criteria(question_type, criteria)
        except ValidationError as error:
            raise ValidationError(f"criteria of a {question_type} question {error}") from None
        fields = {
            "type": question_type,
            "instructions": normalize_content(question.get("instructions")),
            "criteria": criteria,
        }
        return {key: field for key, field in fields.items() if field is not None}


def require_condition(condition: object, problem: str) -> None:
    if not condition:
        raise ValidationError(problem)


def is_in_range(value: Json, maximum: float) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value <= maximum


def has_exact_keys(value: Json, keys: list[str]) -> bool:
    return isinstance(value, dict) and value.keys() == set(keys)


def parse_reply(data: bytes, questions: dict[str, Json]) -> dict[str, Json]:
    """Parse a reply that must answer exactly `questions`. Raises ValidationError, which never quotes `data`."""
    try:
        reply = parse_map(parse_json(data))
    except ValueError, ValidationError:
        raise ValidationError("it is not a JSON object") from None
    require_condition(isinstance(reply.get("model"), str) and reply["model"], "it names no model")
    usage = reply.get("usage")
    token_counts = [usage.get(key) for key in ("input_tokens", "output_tokens")] if isinstance(usage, dict) else [None]
    require_condition(all(type(count) is int and count >= 0 for count in token_counts), "its usage has no token counts")
    require_condition(
        has_exact_keys(reply.get("answers"), list(questions)), "it does not answer exactly the questions asked"
    )
    for name, question in questions.items():
        try:
            check_answer(reply["answers"][name], question)
        except ValidationError as error:
            raise ValidationError(f'the answer to "{name}" {error}') from None
    return reply


def check_answer(answer: Json, question: dict[str, Json]) -> None:
    question_type = question["type"]
    require_condition(
        isinstance(answer, dict) and answer.get("type") == question_type, f"is not of type {question_type}"
    )
    if question_type == "noul":
        require_condition(is_in_range(answer.get("noul"), 1), "has no noul from 0 to 1")
        return
    if question_type == "choice":
        keys = list(question["criteria"])
        require_condition(answer.get("choice") in keys, "has no choice that is one of the options")
    else:
        keys = [str(level) for level in range(len(question["criteria"]))]
        require_condition(is_in_range(answer.get("score"), len(keys) - 1), f"has no score from 0 to {len(keys) - 1}")
        require_condition(has_exact_keys(answer.get("legend"), keys), "has no legend of the levels")
    require_condition(is_in_range(answer.get("confidence"), 1), "has no confidence from 0 to 1")
    require_condition(
        has_exact_keys(answer.get("probabilities"), keys), "does not have one probability for each option or level"
    )
    probabilities = answer["probabilities"].values()
    require_condition(
        all(is_in_range(probability, 1) for probability in probabilities), "has a probability outside 0 to 1"
    )
    require_condition(
        abs(sum(probabilities) - 1) <= PROBABILITY_SUM_TOLERANCE, "has probabilities that do not sum to 1"
    )
