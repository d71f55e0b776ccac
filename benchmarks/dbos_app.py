"""The workloads for DBOS, on SQLite in the working directory. Usage: dbos_app.py WORKLOAD"""

import subprocess
import sys
from typing import Any

from dbos import DBOS, SetWorkflowID

DBOS(
    config={
        "name": "bench",
        "system_database_url": "sqlite:///state.db",
        "enable_otlp": False,
        "run_admin_server": False,
        "log_level": "WARNING",
    }
)


@DBOS.step()
def run_shell_command(command: str) -> str:
    return subprocess.run(["bash", "-c", command], capture_output=True, text=True, check=True).stdout


@DBOS.step()
def set_fact(value: Any) -> Any:
    return value


@DBOS.step()
def evaluate_gate(score: int, env: str) -> dict[str, bool]:
    return {f"hit{index}": True for index in range(10) if score > index * 10 and env == "prod"}


@DBOS.workflow()
def process_item(item: dict[str, Any]) -> None:
    set_fact(item["key"] + "-x")
    run_shell_command("true")


def run_fan_out(count: int) -> None:
    handles: list[Any] = []
    for index in range(count):
        if len(handles) == 8:
            handles.pop(0).get_result()
        item = {
            "key": f"K{index:05d}",
            "n": index,
            "title": f"Item number {index}",
            "owner": f"user{index % 17}",
            "priority": index % 5,
        }
        with SetWorkflowID(f"r-{item['key']}"):
            handles.append(DBOS.start_workflow(process_item, item))
    for handle in handles:
        handle.get_result()


@DBOS.workflow()
def run_workload(workload: str) -> None:
    if workload in ("hello", "chain"):
        for _ in range(500 if workload == "chain" else 1):
            run_shell_command("true hi")
    elif workload == "facts":
        value = 0
        for _ in range(2000):
            value = set_fact(value + 1)
    elif workload == "gates":
        for _ in range(300):
            evaluate_gate(45, "prod")
    else:
        run_fan_out(int(workload.removeprefix("fanout")))


DBOS.launch()
with SetWorkflowID("r"):
    run_workload(sys.argv[1])
DBOS.destroy()
