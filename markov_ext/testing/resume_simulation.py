"""Predicts a resume by executing it on an in-memory copy of the run."""

import contextlib
import copy
from dataclasses import dataclass

from markov import (
    EventStream,
    InvalidAnswerError,
    Lease,
    PreparedResume,
    apply_resume_plan,
    create_resumed_frame,
    describe_owner,
)
from markov_ext.testing.memory_store import RunCopyStore
from markov_ext.testing.simulation import NullListener, Prediction, simulate_attempt


@dataclass
class ResumePrediction:
    """The predicted result of a resume. If `refusals` is non-empty, the run is not claimed and `attempt` is None."""

    refusals: list[str]
    attempt: Prediction | None


def simulate_resume(resume: PreparedResume) -> ResumePrediction:
    """Return the prediction for `resume`, without writing to the session's store or emitting an event."""
    run_id = resume.snapshot.run_id
    refusals = list_claim_refusals(resume)
    session = copy.copy(resume.session)
    session.events = EventStream(session.secrets, NullListener())
    with contextlib.closing(RunCopyStore(session.store, run_id)) as store:
        control = store.get_run_control(run_id)  # a live owner has renewed its lease since the snapshot
        resume = resume.replace_fields(session=session, snapshot=resume.snapshot.replace_fields(control=control))
        number = resume.snapshot.next_attempt_number
        attempt = session.create_attempt(run_id, number, resume.program, resume.plan.settings, store=store)
        try:
            store.transact(lambda: apply_resume_plan(attempt, resume))
        except InvalidAnswerError as error:
            refusals.append(str(error))
        if refusals:
            return ResumePrediction(refusals, None)
        return ResumePrediction([], simulate_attempt(create_resumed_frame(attempt, resume)))


def list_claim_refusals(resume: PreparedResume) -> list[str]:
    """Return the errors detectable before the plan is applied, in the order in which a resume checks them."""
    snapshot = resume.snapshot
    refusals = []
    if Lease(resume.session.store, snapshot.control).is_owner_alive():
        refusals.append(describe_owner(snapshot.run_id, snapshot.control))
    refusals += resume.plan.refusals
    if resume.plan.is_unanswered:
        refusals.append("the run is paused, and needs a --var, an approval or a rewind")
    return refusals
