"""The external state of a k8s_job step, which its checkpoint stores in `memo_json`."""

import dataclasses
import enum
import re

from markov import Json, StepRecord


class JobEnd(enum.StrEnum):
    FINISHED = "finished"  # the step has read the Job's outcome
    GONE = "gone"  # the Job was deleted, or its creation was rejected


@dataclasses.dataclass(frozen=True)
class JobState:
    """A step's latest Job. The field names are the stored JSON keys.

    The state is committed before the Job is created, and again with `uid` once the Job exists. While `end` is None,
    every later try attaches to this Job.
    """

    job: str
    namespace: str
    number: int  # the count of Job names that the step has used, including this one
    uid: str | None
    end: JobEnd | None
    secret_names: list[str]  # the input secrets in the params, which `markov cancel` must mask in the saved log

    @classmethod
    def from_json(cls, fields: Json) -> JobState:
        end = JobEnd(fields["end"]) if fields["end"] else None
        return cls(**{"secret_names": [], **fields, "end": end})

    def to_json(self) -> Json:
        return {**dataclasses.asdict(self), "end": self.end.value if self.end else None}

    @property
    def label(self) -> str:
        return f"Job {self.namespace}/{self.job}"


def get_job_state(record: StepRecord) -> JobState:
    return JobState.from_json(record.external_state)


def describe_unfinished_job(record: StepRecord) -> str | None:
    """Return "Job namespace/name" if the step recorded a Job that has no known end."""
    if not record.external_state:
        return None
    state = get_job_state(record)
    return state.label if state.end is None else None


def find_secret_names(stored_json: str) -> list[str]:
    """Return the names of the input secrets that `stored_json` references."""
    return sorted(set(re.findall(r"(?:<|\\u003C)secret:([^>.;]+)", stored_json)))
