"""Reports the share of one core that the runner uses while its shell steps are all idle. Requires Linux."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import ROOT, print_header, print_row
from workloads import make_shell_step, make_workflow_file, save_documents

START_TIMEOUT_SECONDS = 300
SETTLING_SECONDS = 2  # lets the last steps finish starting before the measurement


def read_cpu_seconds(pid: int) -> float:
    """Return the user and system time of all threads of the process `pid`, without its children."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def wait_for_steps(process: subprocess.Popen[bytes], marker_path: Path, step_count: int) -> None:
    """Wait until `step_count` steps have each appended one byte to `marker_path`."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while (started_count := marker_path.stat().st_size) < step_count:
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit(
                f"only {started_count} of {step_count} steps started; check the limits on open files and processes"
            )
        time.sleep(0.1)


def measure_idle_steps(directory: Path, step_count: int, seconds: float, **step_keys: str) -> tuple[float, int]:
    """Return the runner's CPU share over `seconds`, and its thread count, with `step_count` sleeping steps."""
    loop_keys = {"for_each": f"{step_count} | seq", "as": "item", "concurrency": step_count}
    step = make_shell_step("idle", "printf x >> started; exec sleep 3600", **loop_keys, **step_keys)
    path = save_documents(directory / "source", {"flow": make_workflow_file([step])})["flow"]
    marker_path = directory / "started"
    marker_path.touch()
    command = [sys.executable, str(ROOT / "markov.pyz"), "run", path, "--quiet", "--state-store", "state.db"]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for_steps(process, marker_path, step_count)
            time.sleep(SETTLING_SECONDS)
            initial_cpu_seconds = read_cpu_seconds(process.pid)
            time.sleep(seconds)
            cpu_share = (read_cpu_seconds(process.pid) - initial_cpu_seconds) / seconds
            return cpu_share, len(os.listdir(f"/proc/{process.pid}/task"))
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="default: 2000")
    parser.add_argument("--seconds", type=float, default=10, help="duration of each measurement; default: 10")
    options = parser.parse_args()
    print_header("Case", "CPU (share of one core)", "Threads")
    for label, step_keys in {"without a timeout": {}, "with a timeout": {"timeout": "1h"}}.items():
        with tempfile.TemporaryDirectory() as directory:
            cpu_share, thread_count = measure_idle_steps(Path(directory), options.steps, options.seconds, **step_keys)
        print_row(f"{options.steps:,} idle steps {label}", f"{cpu_share:.1%}", thread_count)


if __name__ == "__main__":
    main()
