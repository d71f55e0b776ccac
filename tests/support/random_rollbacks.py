"""Generates workflows whose steps create resources, and whose handlers with `undoes` remove them.

They use the step types `apply` and `revert`, which test_crash_rollback.py provides. A step with the outcome "broken"
fails until the file `fixed` exists, and one with "flaky" fails only once, so every run can complete.
"""

import random

from support.random_workflows import DELAYS, WAIT_STEPS, choose_dependencies, make_lock_name

CALL_PROBABILITY_BY_DEPTH = (0.35, 0.2, 0)
REVERT_PARAM_NAMES = ("run_id", "target", "item_key", "result", "outcome")
REVERT_WORKFLOW = {
    "name": "revert",
    "steps": [{"name": "act", "type": "revert", "params": {name: f"{{{{ {name} }}}}" for name in REVERT_PARAM_NAMES}}],
    "vars": dict.fromkeys(REVERT_PARAM_NAMES, ""),
}


class RollbackGenerator:
    """Generates one workflow file, deterministically from `seed`. Each step reads the results of all its ancestors."""

    def __init__(self, seed):
        self.seed = seed
        self.rng = random.Random(seed)
        self.workflows = {}
        self.ancestors = {}  # by step name, which is unique in the file, the names of its ancestors
        self.step_count = 0
        self.entrypoint = self.generate_workflow([], 0)

    def draw_boolean(self, probability):
        return self.rng.random() < probability

    def get_file(self):
        return {"entrypoint": self.entrypoint, "workflows": [*self.workflows.values(), REVERT_WORKFLOW]}

    def generate_workflow(self, inherited_names, depth):
        """Add a workflow whose last step waits for all the others, and return its name."""
        is_graph = self.draw_boolean(0.5)
        step_count = self.rng.randint(2, 3) + (depth == 0 and self.draw_boolean(0.5))
        ancestors_by_name = {}
        steps = []
        for index in range(step_count):
            self.step_count += 1
            step = {"name": f"s{self.step_count}"}
            is_last = index == step_count - 1
            ancestors = set(ancestors_by_name)
            if is_graph and not is_last:
                step["needs"], ancestors = choose_dependencies(self.rng, ancestors_by_name)
            ancestors_by_name[step["name"]] = ancestors
            results = [other["register"] for other in steps if other["name"] in ancestors and "register" in other]
            if index and not is_last and self.draw_boolean(0.25):
                step.update(self.rng.choice(WAIT_STEPS))
            else:
                self.add_work(step, inherited_names + results, depth, is_last)
            steps.append(step)
        self.ancestors.update(ancestors_by_name)
        workflow = {"name": f"w{len(self.workflows)}", "steps": steps}
        for step in reversed(steps[:-1]):
            if "register" in step and self.draw_boolean(0.7):
                section = self.rng.choice(["rescue", "rescue", "always"])
                workflow.setdefault(section, []).append(self.generate_handler(step))
        self.workflows[workflow["name"]] = workflow
        return workflow["name"]

    def add_work(self, step, input_names, depth, is_last):
        """Make `step` an `apply` step or a call, and possibly a loop."""
        step["register"] = f"{step['name']}_result"
        if not is_last and self.draw_boolean(0.35):
            step.update({"for_each": ["a", "b"], "as": f"{step['name']}_item", "for_each_key": "."})
            step["concurrency"] = self.rng.choice([1, 2])
            input_names = [*input_names, step["as"]]
        if self.draw_boolean(0.15):
            step["lock"] = make_lock_name(self.seed, depth)
        if not is_last and self.draw_boolean(CALL_PROBABILITY_BY_DEPTH[depth]):
            step["workflow"] = self.generate_workflow(input_names, depth + 1)
            if self.draw_boolean(0.4):
                step["retry"] = {"attempts": 2, "delay": self.rng.choice(DELAYS)}
            return
        outcome = self.rng.choice(["broken", "flaky", "ok"] if is_last else ["ok"] * 8 + ["broken", "flaky"])
        if "as" in step and self.draw_boolean(0.3):
            outcome = f"{{{{ 'broken' if {step['as']} == 'b' else 'ok' }}}}"
        inputs = f"{{{{ [{', '.join(['markov_current_run_id', *input_names])}] }}}}"
        step.update(type="apply", params={"inputs": inputs, "outcome": outcome})
        if self.draw_boolean(0.2):
            step["sources"] = ["fixed.json"]

    def generate_handler(self, step):
        params = {
            "run_id": "{{ markov_current_run_id }}",
            "target": step["name"],
            "item_key": f"{{{{ {step['as']} }}}}" if "as" in step else "",
            "result": f"{{{{ {step['register']} }}}}",
            "outcome": self.rng.choice(["ok"] * 6 + ["broken", "flaky"]),
        }
        action = {"workflow": "revert", "vars": params}
        if self.draw_boolean(0.75):
            action = {"type": "revert", "params": params}
        return {"name": f"undo_{step['name']}", "undoes": step["name"], **action}

    def list_resources(self, workflow_name, run_id, is_temporary=False):
        """Yield the row key of each `apply` step of a run, and whether an `always` handler removes its resource."""
        workflow = self.workflows[workflow_name]
        temporary_names = {handler["undoes"] for handler in workflow.get("always", ())}
        for step in workflow["steps"]:
            name = step["name"]
            is_removed = is_temporary or name in temporary_names
            for item in step.get("for_each", [""]):
                if "workflow" in step:
                    sub_run_id = "-".join(filter(None, [run_id, name, item]))
                    yield from self.list_resources(step["workflow"], sub_run_id, is_removed)
                elif step["type"] == "apply":
                    yield (run_id, f"{name}[{item}]" if item else name), is_removed
