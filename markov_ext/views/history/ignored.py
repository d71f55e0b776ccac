"""Finds the failures that `ignore_errors` suppressed in a run's tree."""

lazy from collections.abc import Iterator

from markov import CheckpointKey, Json, SecretRegistry, Store, Struct

FAILED_RESULT_JSON = '"failed":true'


class IgnoredFailure(Struct):
    """A failure that `ignore_errors` suppressed. The fields are the keys that `status --json` prints."""

    run_id: str
    step_name: str
    error: str
    sub_run_id: str | None  # set for an item of a loop of calls, which has no `steps` row


def get_result_error(result: Json) -> str | None:
    """Return the `error` that `ignore_errors` added to `result`, if any."""
    if isinstance(result, dict) and result.get("failed") is True and isinstance(result.get("error"), str):
        return str(result["error"])
    return None


def find_ignored_steps(store: Store, secrets: SecretRegistry, run_id: str) -> Iterator[IgnoredFailure]:
    """Yield the unmasked failures of steps, calls and typed loop items, in order of start time."""
    for step in sorted(store.list_ignored_failure_candidates(run_id), key=lambda step: step.started_at or ""):
        error = step.error or get_result_error(secrets.loads(step.output_json))
        if error:
            yield IgnoredFailure(run_id=step.run_id, step_name=step.step_name, error=error, sub_run_id=None)


def find_ignored_sub_runs(store: Store, secrets: SecretRegistry, run_id: str) -> Iterator[IgnoredFailure]:
    """Yield the unmasked failures of the items of loops of calls, in order of start time."""
    for run in sorted(store.list_runs_with_result(run_id, FAILED_RESULT_JSON), key=lambda run: run.started_at):
        if error := get_result_error(secrets.loads(run.result_json)[0]):
            parent_id = run.parent_run_id or ""
            item_name = CheckpointKey(run.parent_step).for_item(str(run.for_each_key))
            yield IgnoredFailure(run_id=parent_id, step_name=item_name, error=error, sub_run_id=run.run_id)


def find_ignored_failures(store: Store, secrets: SecretRegistry, run_id: str) -> list[IgnoredFailure]:
    """Return every ignored failure in the tree of `run_id`, with its `error` masked."""
    sub_run_failures = list(find_ignored_sub_runs(store, secrets, run_id))
    # An item with `sources` also has a step record.
    item_keys = {(failure.run_id, failure.step_name) for failure in sub_run_failures}
    step_failures = find_ignored_steps(store, secrets, run_id)
    failures = [failure for failure in step_failures if (failure.run_id, failure.step_name) not in item_keys]
    failures += sub_run_failures
    return [failure.replace_fields(error=secrets.mask_value(failure.error)) for failure in failures]
