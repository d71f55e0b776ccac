"""The jev step type: any number of questions about one state."""

from markov import Json, MapOf, StepContext, StepType, ValidationError, Validator, parse_any, parse_name
from markov_ext.steps.jev.service import request_answers
from markov_ext.steps.jev.wire import Question


class Questions(MapOf):
    """Validates a non-empty map of questions, by name."""

    def __call__(self, value: Json, static: bool = False) -> dict[str, Json]:
        if value == {}:
            raise ValidationError("must hold at least one question")
        return super().__call__(value, static)


def execute_jev(context: StepContext) -> Json:
    params = context.params
    return request_answers(context, params["connection"], params["state"], params["questions"])


PARAMS: dict[str, Validator] = {"connection": parse_name, "state": parse_any, "questions": Questions(Question())}
# The output fields are not declared, since the service may add fields to its reply.
JEV: StepType = StepType(execute_jev, PARAMS, required=list(PARAMS), outputs=None)
