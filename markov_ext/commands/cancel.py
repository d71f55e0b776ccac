"""`markov cancel`: ask a run's owner to stop, or fail a run that has no owner."""

import contextlib
import functools
import sys
lazy import argparse

from markov import (
    CancelMode,
    Command,
    ControlRecord,
    Lease,
    MarkovError,
    RunStatus,
    StepRecord,
    Store,
    add_store_flag,
    describe_external_work,
    escape_control_characters,
    get_user_name,
    is_control_unchanged,
    open_store,
    sanitize_for_storage,
    terminate_processes,
    write_to_stream,
)
lazy from markov_ext.steps.kubernetes.cancellation import JobCancellation


def execute_cancel(args: argparse.Namespace) -> int:
    mode = CancelMode.DRAIN if args.drain else CancelMode.STOP
    with contextlib.closing(open_store(args.state_store, "write")) as store:
        root_run_id = store.get_root_run_id(sanitize_for_storage(args.run))
        if root_run_id != args.run:
            raise MarkovError(f"{args.run} is a sub-run, and only a whole run can be cancelled: {root_run_id}")
        print(escape_control_characters(cancel_run(store, root_run_id, mode)), flush=True)
        delete_orphaned_jobs(store, root_run_id)
    return 0


def cancel_run(store: Store, run_id: str, mode: CancelMode) -> str:
    """Cancel a top-level run, and return the message for the user.

    Blocks until the owner has renewed its lease, and so has read the request, or until the lease has expired.
    """
    control = store.transact(lambda: record_cancel_request(store, run_id, mode))
    while control.owner:
        previous_control = control
        has_expired = Lease(store, control).wait_for_lease_expiry(print_warning)
        if has_expired and store.transact(functools.partial(revoke_expired_lease, store, control)):
            terminate_processes(store.list_idempotency_keys(run_id))
            store.transact(functools.partial(store.delete_run_lock_requests, run_id, control.attempt))
            return f"run {run_id} cancelled; its owner was gone, so no handlers ran"
        control = store.transact(lambda: record_cancel_request(store, run_id, mode))
        owner = control.owner
        if owner and control.attempt == previous_control.attempt:
            message = f"run {run_id} cancelled; pid {owner.pid} on {owner.host}"
            if control.cancel_mode is CancelMode.DRAIN:
                return f"{message} lets the steps in flight finish"
            return f"{message} is stopping it"
    return f"run {run_id} cancelled"


def record_cancel_request(store: Store, run_id: str, mode: CancelMode) -> ControlRecord:
    """Within a transaction, store the request and return the control record. A run with no owner fails at once."""
    control = store.lock_or_create_control(run_id)
    if store.get_run(run_id).status is RunStatus.COMPLETED:
        raise MarkovError(f"run {run_id} is already completed, so there is nothing to cancel")
    if control.cancel_mode is not CancelMode.STOP:  # a later --drain does not downgrade a stop
        control.cancel_mode = mode
    control.cancelled_by = control.cancelled_by or get_user_name()
    store.save_records([control])
    if not control.owner:
        fail_run(store, control)
    return control


def revoke_expired_lease(store: Store, control: ControlRecord) -> bool:
    """Within a transaction, revoke the lease and fail the run. Returns False if `control` is out of date."""
    if not is_control_unchanged(store.lock_run(control.run_id), control):
        return False
    store.revoke_lease(control.run_id)
    fail_run(store, control)
    return True


def fail_run(store: Store, control: ControlRecord) -> None:
    """Fail the run's tree. A step that has a Job stays `running` until the Job is deleted or a resume attaches."""
    job_steps = list_job_steps(store, control.run_id)
    store.fail_unfinished(control.run_id, f"cancelled by {control.cancelled_by}", except_steps=job_steps)


def list_job_steps(store: Store, run_id: str) -> list[StepRecord]:
    """Return the steps in a run's tree that have recorded a Kubernetes Job."""
    records = store.list_steps_with_external_state(run_id, [], [run_id])
    return [record for record in records if record.step_type == "k8s_job"]


def delete_orphaned_jobs(store: Store, run_id: str) -> None:
    """Delete the unfinished Jobs of a run that has no owner. With --drain they keep running."""
    control = store.get_run_control(run_id)
    if control is None or control.owner or control.cancel_mode is not CancelMode.STOP:
        return
    records = list(filter(describe_external_work, list_job_steps(store, run_id)))
    if records and (error_message := JobCancellation(store, control, print_warning).delete_jobs(records)):
        raise MarkovError(error_message)


def print_warning(message: str) -> None:
    write_to_stream(sys.stderr, escape_control_characters(f"warning: {message}\n"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's id")
    parser.add_argument("--drain", action="store_true", help="let the steps in flight finish, and start no others")
    add_store_flag(parser)


CANCEL = Command(execute_cancel, add_arguments, "markov cancel a1b2c3d4", "markov cancel a1b2c3d4 --drain")
