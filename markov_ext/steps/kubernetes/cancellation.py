"""Job cleanup for `markov cancel`, which also saves each Job's log and fails its step."""

import dataclasses
import os
from collections.abc import Callable

from markov import (
    CancellationToken,
    ControlRecord,
    Json,
    MarkovError,
    SecretRegistry,
    StepRecord,
    StepStatus,
    Store,
    get_utc_timestamp,
    parse_json_container,
    to_stored_json,
)
from markov_ext.steps.kubernetes.cleanup import JobCleanup
from markov_ext.steps.kubernetes.handle import JobHandle
from markov_ext.steps.kubernetes.logs import DEFAULT_LOG_SIZE, FINAL_LOG_TIMEOUT_SECONDS, read_log_tail
from markov_ext.steps.kubernetes.state import JobEnd, JobState, find_secret_names, get_job_state

VARIABLE_PREFIX = "MARKOV_VAR_"


class JobCancellation(JobCleanup):
    """Deletes the Jobs of a cancelled run that has no owner, and updates the step records as the owner would."""

    def __init__(self, store: Store, control: ControlRecord, emit_warning: Callable[[str], object]) -> None:
        super().__init__(control.settings.kubeconfig, emit_warning, CancellationToken())
        self.store = store
        self.control = control
        self.secrets = SecretRegistry()
        self.secrets.redactor.load_stored_secrets(store, control.run_id)
        for password in store.list_passwords():
            self.secrets.register_secret("state_store", password)
        stored_values = [store.get_run(control.run_id).vars_json]
        stored_values += [override.value_json for override in store.list_overrides(control.run_id)]
        self.input_secret_names = find_secret_names(" ".join(stored_values))

    def delete_jobs(self, records: list[StepRecord]) -> str:
        error_message = super().delete_jobs(records)
        for record in self.missing_records:
            # The state keeps `end` None, so a resume attaches to the Job or reports that its outcome is unknown.
            self.fail_step(record, get_job_state(record), None)
        return error_message

    def delete_job(self, record: StepRecord, handle: JobHandle) -> None:
        logs = self.read_final_log(record, handle)
        super().delete_job(record, handle)
        state = dataclasses.replace(get_job_state(record), end=JobEnd.GONE)
        self.fail_step(record, state, handle.build_output(logs))

    def read_final_log(self, record: StepRecord, handle: JobHandle) -> str:
        """Return the tail of the Job's log. If the log cannot be read or masked, warn and return ""."""
        try:
            with self.cancellation.create_child(FINAL_LOG_TIMEOUT_SECONDS) as cancellation:
                handle.refresh_pod(cancellation)
                if container := handle.find_log_container():
                    for name in [*self.input_secret_names, *get_job_state(record).secret_names]:
                        self.register_secret_from_environment(name)
                    return read_log_tail(
                        self.secrets, handle.api, cancellation, handle.pod, container, DEFAULT_LOG_SIZE
                    )
        except MarkovError as error:
            self.emit_warning(f'step "{record.step_name}": the log of {handle.label} is not saved: {error}')
        return ""

    def register_secret_from_environment(self, name: str) -> None:
        """Register the value of an input secret, which is never stored. Raises MarkovError if it is not available."""
        if name.startswith("$"):
            variable = name.removeprefix("$")
            if not os.environ.get(variable):
                raise MarkovError(f"it may show the secret {variable}, which is not set in the environment")
            self.secrets.redactor.register_inherited_secrets({variable: os.environ[variable]})
            return
        if "/" in name:
            raise MarkovError(f"it may show the secret {name}, a default that only the workflow file has")
        text = find_environment_input(name)
        if not text:
            raise MarkovError(f"it may show the secret {name}, and {VARIABLE_PREFIX}{name} is not set")
        self.secrets.redactor.register_input_variables({name: parse_json_container(text)}, {})

    def fail_step(self, record: StepRecord, state: JobState, output: Json) -> None:
        """Store the step as failed, unless the run has been resumed or pruned since `control` was read."""

        def update_record() -> None:
            control = self.store.lock_run(self.control.run_id)
            if control is None or control.attempt != self.control.attempt:
                return
            stored = self.store.get_checkpoint(*record.row_key)
            stored.status = StepStatus.FAILED
            stored.error = stored.error or f"cancelled by {self.control.cancelled_by}"
            stored.completed_at = stored.completed_at or get_utc_timestamp()
            stored.memo_json = to_stored_json(state.to_json())
            if output:
                stored.output_json = self.secrets.dumps(output)
            self.store.save_records([stored])

        self.store.transact(update_record)


def find_environment_input(name: str) -> str | None:
    """Return the value of MARKOV_VAR_<name>. If there is no exact match, `name` is matched case-insensitively."""
    values_by_lowercase_name = {
        variable.removeprefix(VARIABLE_PREFIX).lower(): value
        for variable, value in os.environ.items()
        if variable.startswith(VARIABLE_PREFIX)
    }
    return os.environ.get(VARIABLE_PREFIX + name) or values_by_lowercase_name.get(name.lower())
