"""Large inputs, and workloads beyond those of run.py, through markov.pyz on a Python that has no packages."""

import argparse
import base64
import contextlib
import http.server
import json
import random
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from timing import (
    ROOT,
    Sample,
    Trial,
    create_command_trial,
    create_virtual_environment,
    measure_command,
    measure_medians,
    print_header,
    print_row,
    start_postgres,
)
from workloads import Map, make_fact_step, make_items, make_shell_step, make_workflow_file, save_documents

MEGABYTE = 1_000_000


class Benchmark:
    """Creates and measures trials of markov.pyz. `stores` maps a name to a function that returns a new store."""

    def __init__(self, scratch_directory: Path, round_count: int, stores: dict[str, Callable[[], str]]) -> None:
        self.scratch_directory = scratch_directory
        self.round_count = round_count
        self.stores = stores
        self.markov = [str(create_virtual_environment(scratch_directory / "bare") / "python"), str(ROOT / "markov.pyz")]

    def save_source(self, name: str, content: Map) -> str:
        return save_documents(self.scratch_directory / name, {"flow": content})["flow"]

    def create_run_trial(self, path: str, *flags: str, store: str = "SQLite") -> Trial:
        command = [*self.markov, "run", path, "--run-id", "r", *flags]
        return lambda directory: measure_command([*command, "--state-store", self.stores[store]()], directory)

    def print_samples(self, trials: dict[str, Trial]) -> dict[str, Sample]:
        samples = measure_medians(trials, self.round_count, self.scratch_directory)
        for name in trials:
            print_row(
                name,
                f"{samples[name].seconds / samples['S'].seconds:.3f}",
                round(samples[name].peak_memory_bytes / MEGABYTE),
            )
        return samples

    def print_ratio(self, samples: dict[str, Sample], name: str, other: str) -> None:
        print_row(f"ratio of *{name}* to *{other}*", f"{samples[name].seconds / samples[other].seconds:.2f}x", "")


def measure_fan_out(benchmark: Benchmark) -> None:
    loop = {"name": "fan", "for_each": "count | seq", "as": "n", "workflow": "one", "register": "results"}
    item_workflow = {"name": "one", "steps": [make_fact_step("f", label="item-{{ n }}")]}
    path = benchmark.save_source("fan_out", make_workflow_file([loop], {"count": 1}, [item_workflow]))
    for store in benchmark.stores:
        sizes = {f"fan-out of {n:,} facts, {store}": n for n in (100_000, 10_000)}
        samples = benchmark.print_samples(
            {name: benchmark.create_run_trial(path, f"--var=count={n}", store=store) for name, n in sizes.items()}
        )
        benchmark.print_ratio(samples, *sizes)


def measure_many_runs(benchmark: Benchmark) -> None:
    directory = benchmark.scratch_directory / "many_runs"
    benchmark.create_run_trial(benchmark.save_source("many_runs", make_workflow_file([make_shell_step("s", "true")])))(
        directory
    )
    with contextlib.closing(sqlite3.connect(directory / "state.db")) as store, store:
        for table in ("runs", "steps", "run_controls", "attempts"):
            other_columns = [row[1] for row in store.execute(f"PRAGMA table_info({table})")][1:]
            numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100000)"
            store.execute(
                f"{numbers} INSERT INTO {table} SELECT 'run' || i, {', '.join(other_columns)} FROM n, {table}"
            )
    flag = ["--state-store", str(directory / "state.db")]
    commands = (["status", "run50000"], ["list", "--limit", "20"])
    benchmark.print_samples(
        {
            f"`{words[0]}` among 100,000 runs": create_command_trial([*benchmark.markov, *words, *flag])
            for words in commands
        }
    )


def measure_output(benchmark: Benchmark) -> None:
    step = make_shell_step("big", f"yes 'a line of a long log' | head -c {200 * MEGABYTE}", register="out")
    path = benchmark.save_source("output", make_workflow_file([step]))
    benchmark.print_samples(
        {
            f"200 MB of output, {name}": benchmark.create_run_trial(path, "--max-output=1G", store=name)
            for name in benchmark.stores
        }
    )


def measure_digest(benchmark: Benchmark) -> None:
    path = benchmark.save_source("digest", make_workflow_file([make_fact_step("f", x=1)]))
    rng = random.Random(1)
    for index in range(10_000):
        file = Path(path).parent / f"d{index % 100}" / f"f{index}.txt"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(rng.randbytes(rng.randrange(8192)))
    baseline = create_command_trial(["sh", "-c", 'find "$0" -type f | xargs sha256sum', str(Path(path).parent)])
    trials = {
        "a whole run, in a tree of 10,000 files": benchmark.create_run_trial(path),
        "find, then sha256sum": baseline,
    }
    benchmark.print_ratio(benchmark.print_samples(trials), *trials)


def measure_templates(benchmark: Benchmark) -> None:
    rows = {"rows": make_items(20_000)}
    (benchmark.scratch_directory / "rows.json").write_text(json.dumps(rows))
    flag = f"--var-file={benchmark.scratch_directory / 'rows.json'}"
    body = "{{ loop.index }} {{ r.title | upper | truncate:12 }}\n"
    line = "{% for r in rows %}{% if r.priority > 1 %}" + body + "{% endif %}{% endfor %}"
    filters = "{{ rows | pluck:'owner' | unique | sort | join:',' }}"
    steps = [make_fact_step(f"t{index}", text=line, owners=filters) for index in range(10)]
    reads = [make_fact_step(f"f{index}", x=f"{{{{ rows[{index}].n + 1 }}}}") for index in range(500)]
    load = {
        "name": "load",
        "type": "load_artifact",
        "artifacts": {"a": {"path": flag.partition("=")[2], "format": "json"}},
    }
    trials = {
        "500 facts beside a 2 MB JSON var file": benchmark.create_run_trial(
            benchmark.save_source("large", make_workflow_file(reads, {"rows": []})), flag
        ),
        "10 template loops over its 20,000 rows": benchmark.create_run_trial(
            benchmark.save_source("loops", make_workflow_file(steps, {"rows": []})), flag
        ),
        "that file as an artifact": benchmark.create_run_trial(
            benchmark.save_source("artifact", make_workflow_file([load]))
        ),
    }
    benchmark.print_samples(trials)


def measure_secrets(benchmark: Benchmark) -> None:
    token = base64.b64encode(random.Random(1).randbytes(24)).decode()
    step = make_shell_step("big", f"yes 'a line of a long log' | head -c {20 * MEGABYTE}; echo {{{{ value }}}}")
    path = benchmark.save_source("secrets", make_workflow_file([step], {"value": token}))
    events = "--callback=jsonl:///dev/null"
    trials = {
        "20 MB of output with a secret, to jsonl": benchmark.create_run_trial(path, events, f"--var=api_token={token}"),
        "the same without a secret": benchmark.create_run_trial(path, events),
    }
    benchmark.print_ratio(benchmark.print_samples(trials), *trials)


class CallbackHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.1 204 No Content\r\n\r\n")


@contextlib.contextmanager
def serve_callbacks() -> Iterator[str]:
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), CallbackHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def measure_observers(benchmark: Benchmark) -> None:
    loop = {"name": "fan", "for_each": "3000 | seq", "as": "n", "workflow": "one"}
    item_workflow = {"name": "one", "steps": [make_fact_step(f"f{index}", label="item-{{ n }}") for index in range(4)]}
    path = benchmark.save_source("observers", make_workflow_file([loop], {}, [item_workflow]))
    benchmark.create_run_trial(path)(benchmark.scratch_directory)
    flag = ["--state-store", str(benchmark.scratch_directory / "state.db")]
    with serve_callbacks() as url:
        trials = {
            "12,000 facts in 3,000 sub-runs": benchmark.create_run_trial(path),
            "the same, with events to jsonl": benchmark.create_run_trial(path, "--callback=jsonl:///dev/null"),
            "the same, with its 30,000 events to HTTP": benchmark.create_run_trial(path, f"--callback={url}"),
            "`status --steps` of it": create_command_trial([*benchmark.markov, "status", "r", "--steps", *flag]),
            "`logs` of it": create_command_trial([*benchmark.markov, "logs", "r", *flag]),
            "`report` of it": create_command_trial([*benchmark.markov, "report", "r", "-o", "report.html", *flag]),
        }
        benchmark.print_samples(trials)


CASES = {
    case.__name__.removeprefix("measure_"): case
    for case in (
        measure_fan_out,
        measure_many_runs,
        measure_output,
        measure_digest,
        measure_templates,
        measure_secrets,
        measure_observers,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory, start_postgres() as create_database:
        stores = {"SQLite": lambda: "state.db", **({"Postgres": create_database} if create_database else {})}
        benchmark = Benchmark(Path(scratch_directory), options.rounds, stores)
        print_header("Case", "Time (S)", "Peak memory (MB)")
        for name in options.cases or CASES:
            CASES[name](benchmark)


if __name__ == "__main__":
    main()
