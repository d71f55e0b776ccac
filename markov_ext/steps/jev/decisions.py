"""Evaluates decisions in conditions and gate facts. Each reply is stored as a receipt, which a resume replays."""

import hashlib

from markov import Json, StepContext, StepError, TemplateError, ValidationError, to_canonical_json, to_text
from markov_ext.steps.jev.connections import get_connection
from markov_ext.steps.jev.definitions import parse_decision, resolve_answer_field
from markov_ext.steps.jev.service import request_answers


def resolve_decision(context: StepContext, select: str | None, name: Json, state: Json, refresh: Json = None) -> Json:
    """Return the field `select` of the answer to decision `name`. Calls the service only if there is no receipt."""
    program = context.program
    name = to_text(name)
    try:
        field = resolve_answer_field(program, name, select)
    except ValidationError as error:
        raise TemplateError(f"it {error}") from None
    decision = parse_decision(program, program.decisions[name])
    connection = get_connection(program, decision["connection"])
    identity = [context.key, name, decision, connection["base_url"], connection["model"], state, refresh]
    digest = compute_receipt_digest(context, identity)

    def request_decision(receipt_context: StepContext) -> Json:
        reply = request_answers(receipt_context, decision["connection"], state, {"result": decision["question"]})
        origin = {"name": name, "version": decision["version"], "fingerprint": digest, "parent_step": context.key}
        return {**reply, "decision": origin}

    is_secret_gate = context.step.base_type_name == "gate" and context.step.secret_paths
    try:
        receipt = context.execute_once(digest, "jev", request_decision, ["answers"] if is_secret_gate else [])
    except StepError as error:
        raise type(error)(f'decision "{name}": {error.reason}') from error
    return receipt["answers"]["result"][field]


def compute_receipt_digest(context: StepContext, identity: Json) -> str:
    """Hash `identity` without its secrets, unless an earlier attempt stored the receipt under another digest."""
    redactions = context.secrets.list_redactions(identity)
    digests = [hashlib.sha256(to_canonical_json(redaction).encode()).hexdigest() for redaction in redactions]
    return next(filter(context.has_receipt, digests), digests[0])
