"""Decides which stored waits the views show, and describes them."""

lazy from collections.abc import Callable

from markov import StepRecord, StepStatus, Struct, format_timestamp


class WaitState(Struct):
    """A wait whose deadline has not passed. The fields are the keys that `status --json` prints."""

    run_id: str
    step_name: str
    kind: str
    description: str
    started_at: str
    deadline: str
    interrupted: bool  # no process is waiting, and a resume waits for the remainder


def create_wait_state(record: StepRecord, live_attempt: int | None) -> WaitState | None:
    """Return the unexpired wait of `record`, unmasked. `live_attempt` is the attempt of the run's live owner."""
    wait = record.wait
    if wait is None or not wait.remaining_seconds or record.is_rolled_back:
        return None
    is_executing = record.attempt == live_attempt and record.status is not StepStatus.FAILED
    return WaitState(
        run_id=record.run_id,
        step_name=record.step_name,
        kind=wait.kind,
        description=wait.description,
        started_at=format_timestamp(wait.started_at),
        deadline=format_timestamp(wait.deadline),
        interrupted=not is_executing and record.status is not StepStatus.PAUSED,  # a pause needs no process
    )


def describe_wait(wait: WaitState, format_time: Callable[[str], str]) -> str:
    """Return a phrase whose subject is the step. `format_time` formats a stored timestamp."""
    if wait.interrupted:
        return f"was interrupted while waiting for {wait.description} (deadline {format_time(wait.deadline)})"
    return f"waits for {wait.description} until {format_time(wait.deadline)}"
