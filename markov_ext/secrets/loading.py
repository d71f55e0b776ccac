"""Registers the secrets that a stored run holds, so that a reader or a resume masks them."""

from markov import SECRET_STEMS, SecretRegistry, Store


def register_stored_secrets(secrets: SecretRegistry, store: Store, run_id: str) -> None:
    """Register the secrets of the whole tree that `run_id` belongs to. The redactor of `secrets` must be active."""
    root = store.get_ancestor_runs(run_id)[-1]
    if control := store.get_run_control(root.run_id):
        secrets.listed_names.update(control.settings.secret_names)
    secrets.redactor.register_embedded_secrets(secrets.loads(root.vars_json))
    for override in store.list_overrides(root.run_id):
        secrets.redactor.register_embedded_secrets({override.name: secrets.loads(override.value_json)})
    register_variable_secrets(secrets, store, root.run_id)
    register_output_secrets(secrets, store, root.run_id)


def register_variable_secrets(secrets: SecretRegistry, store: Store, root_id: str) -> None:
    """Register the secrets in stored run variables: step output passed to sub-runs, and Go Markov's input secrets."""
    if secrets.listed_names:
        runs = store.list_tree_runs(root_id, with_payload=True)
    else:
        runs = store.list_runs_by_variable_substring(root_id, SECRET_STEMS)
    for run in runs:
        for name, value in secrets.filter_secret_variables(secrets.loads(run.vars_json) or {}).items():
            secrets.register_secret(name, value)


def register_output_secrets(secrets: SecretRegistry, store: Store, root_id: str) -> None:
    """Register the values at the secret paths of step outputs, and of the results of loop items."""
    paths_by_loop: dict[tuple[str | None, str | None], list[str]] = {}
    for record in store.list_secret_steps(root_id):
        if record.output_json:
            output = secrets.loads(store.get_output(record))
            secrets.redactor.redact_paths(record.step_name, output, record.secret_paths)
        if record.step_type == "for_each":
            paths_by_loop[record.run_id, record.step_name] = record.secret_paths
    if not paths_by_loop:
        return
    for run in store.list_runs_with_result(root_id):
        paths = paths_by_loop.get((run.parent_run_id, run.parent_step), [])
        secrets.redactor.redact_paths(run.parent_step or "", secrets.loads(run.result_json)[:1], paths)
