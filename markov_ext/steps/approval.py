"""The approval step type: pauses the run until `markov approve` passes or rejects it, or until it expires."""

import time

from markov import (
    Json,
    Paused,
    StepContext,
    StepError,
    StepType,
    Wait,
    parse_duration,
    parse_string,
    raise_validation_error,
)

APPROVAL_WAIT = "approval"  # the kind of its Wait
APPROVAL_OUTPUTS = ("approved_by", "approved_at", "rejected_by", "rejected_at", "comment")


def parse_expiry(value: Json) -> float:
    if not (seconds := parse_duration(value)):
        raise_validation_error(value, "a duration greater than 0")
    return seconds


def enforce_deadline(context: StepContext) -> None:
    """Set the deadline when the step first pauses, and raise StepError once it has expired.

    An expiry also fails every retry in the same attempt, of the step or of an enclosing call. The next attempt asks
    again, because the failed record has no wait.
    """
    expired_waits: dict[str, Wait] = context.get_shared_state(dict)  # by idempotency key
    wait = expired_waits.get(context.idempotency_key, context.wait)
    now = time.time()
    if wait is None or wait.kind != APPROVAL_WAIT:
        context.end_wait()
        if seconds := context.params.get("expires_after"):
            context.wait = Wait(kind=APPROVAL_WAIT, description="an approval", started_at=now, deadline=now + seconds)
    elif wait.deadline <= now:
        expired_waits[context.idempotency_key] = wait
        context.end_wait()
        message = f"expired after {round(wait.deadline - wait.started_at, 3):g}s without an answer"
        raise StepError(message, dict.fromkeys(APPROVAL_OUTPUTS))


def execute_approval(context: StepContext) -> Json:
    """`approve` refuses an answer after the deadline, so a recorded answer counts however late the resume is."""
    if context.in_handler:
        raise StepError("an approval may not pause in a rescue or always handler")
    context.external_state = None  # clear the explanation of the step's pause
    answer = context.approval
    if answer is None:
        enforce_deadline(context)
        message = context.secrets.mask_value(context.params.get("message", ""))
        context.partial_output = {"message": message}  # a paused record with an output is one that `approve` answers
        raise Paused(context.key, {"fired_rules": [], "facts": {}, "message": message}, {"message": message})
    context.end_wait()
    output: dict[str, Json] = {**dict.fromkeys(APPROVAL_OUTPUTS), "comment": answer.comment or ""}
    if answer.is_rejected:
        output.update(rejected_by=answer.given_by, rejected_at=answer.given_at)
        raise StepError(answer.describe_rejection(), output)
    return {**output, "approved_by": answer.given_by, "approved_at": answer.given_at}


APPROVAL = StepType(
    execute_approval, {"message": parse_string, "expires_after": parse_expiry}, outputs=APPROVAL_OUTPUTS, is_pure=True
)
