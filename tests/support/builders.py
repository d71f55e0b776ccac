"""One builder for each kind of step, and for workflows and workflow files."""

PAUSE_UNTIL_GO_RULE = {"name": "hold", "when": "go == false", "action": "pause"}


APPROVAL_RULE = {"name": "ask", "when": "approved != true", "action": "pause"}


def make_shell_step(name, command, **keys):
    return {"name": name, "type": "shell_exec", "params": {"command": command, **keys.pop("params", {})}, **keys}


def make_fact_step(name, **facts):
    return {"name": name, "type": "set_fact", "vars": facts}


def make_workflow_file(*steps, workflows=(), **keys):
    """Return a workflow file with the steps in `main`. `rescue` and `always` go to `main`, other keys to the file."""
    handlers = {key: keys.pop(key) for key in ("rescue", "always") if key in keys}
    return {**keys, "workflows": [{"name": "main", "steps": list(steps), **handlers}, *workflows]}


def make_call_step(name, workflow="child", **keys):
    return {"name": name, "workflow": workflow, **keys}


def make_workflow(name, *steps, **keys):
    return {"name": name, "steps": list(steps), **keys}


def make_gate_step(name="gate", *rules, **keys):
    """Return a gate step. Without `rules`, the gate applies APPROVAL_RULE."""
    return {"name": name, "type": "gate", "rules": list(rules or ["ask"]), **keys}


def make_loop_keys(items, name="item"):
    return {"for_each": items, "as": name}


def make_logging_step(name, text=None, **keys):
    """Return a step that appends a line to the file `log`."""
    return make_shell_step(name, f'echo "{text or name}" >> log', **keys)


def make_capture_step(expression):
    """A set_fact step that stores the values of `expression`, for `get_captured_value`."""
    return {"name": "keep", "type": "set_fact", "vars": {"kept": f"{{{{ [{expression}] }}}}"}}


def get_captured_value(cli, run="r"):
    return cli.get_output("keep", run)["kept"]


def make_wait_script(test):
    """Shell code that polls the command `test`, and exits with code 99 after one minute."""
    return f"tries=0; until {test}; do [ $((tries += 1)) -lt 3000 ] || exit 99; sleep 0.02; done"


def make_failing_step(name="fragile", text=None, needs="ok", **keys):
    """A shell step that fails until the file `needs` exists."""
    return make_shell_step(name, f'test -e {needs} && echo "{text or name}" >> log', **keys)


def make_blocking_step(name="held", until="go", **keys):
    """A shell step that logs its start, blocks until the file `until` exists, and logs its end."""
    wait_script = f"for _ in $(seq 2400); do test -e {until} && break; sleep 0.05; done"
    return make_shell_step(
        name, f"echo $$ > {name}.pid; echo {name} >> log; {wait_script}; echo {name}-end >> log", **keys
    )


def make_gated_workflow_file(*steps, **keys):
    """A file in which `make_gate_step()` pauses until `approved` is true."""
    return make_workflow_file(
        *steps, rules=[APPROVAL_RULE], **{**keys, "vars": {"approved": False, **keys.get("vars", {})}}
    )


def make_serial_loop_keys(items, **keys):
    """The step keys of a keyed loop over `items`, with a concurrency of 1."""
    return {"for_each": items, "as": "item", "for_each_key": ".", "concurrency": 1, **keys}


def make_child_workflow(*steps, name="child", **keys):
    return make_workflow(name, *steps, **keys)
