"""1,000 requests to one local server: markov.pyz against a bare http.client loop that commits once a request."""

import argparse
import socketserver
import tempfile
import threading
from pathlib import Path

from timing import ROOT, create_command_trial, create_virtual_environment, measure_medians, print_header, print_row
from workloads import make_workflow_file, save_documents

REQUEST_COUNT = 1000
REPLY = b'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 11\r\n\r\n{"ok":true}'
BASELINE_PROGRAM = """
import http.client, json, sqlite3, sys
server = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
store = sqlite3.connect("bare.db")
store.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE steps (name PRIMARY KEY, output)")
for n in range(int(sys.argv[2])):
    server.request("GET", f"/items/{n}")
    body = json.loads(server.getresponse().read())
    with store:
        store.execute("INSERT INTO steps VALUES (?, ?)", (n, json.dumps(body)))
"""


class FixedReplyHandler(socketserver.StreamRequestHandler):
    """Replies without parsing the request, so that server time does not dominate the measurement."""

    disable_nagle_algorithm = True
    connection_count = 0

    def handle(self) -> None:
        FixedReplyHandler.connection_count += 1
        for line in self.rfile:
            if line == b"\r\n":
                self.wfile.write(REPLY)


def run_benchmark(port: int, rounds: int, scratch_directory: Path) -> None:
    def make_request_step(name: str, item: object) -> dict[str, object]:
        return {"name": name, "type": "http_request", "params": {"url": f"http://127.0.0.1:{port}/items/{item}"}}

    loop = {**make_request_step("get", "{{ n }}"), "for_each": f"{REQUEST_COUNT} | seq", "as": "n", "concurrency": 1}
    workflow_files = {
        "loop": make_workflow_file([loop]),
        "chain": make_workflow_file([make_request_step(f"get{n}", n) for n in range(REQUEST_COUNT)]),
    }
    python = str(create_virtual_environment(scratch_directory / "python") / "python")
    trials = {"bare": create_command_trial([python, "-c", BASELINE_PROGRAM, str(port), str(REQUEST_COUNT)])}
    for name, path in save_documents(scratch_directory / "flows", workflow_files).items():
        trials[name] = create_command_trial([python, str(ROOT / "markov.pyz"), "run", path])
    samples = measure_medians(trials, rounds, scratch_directory)
    print_header(f"{REQUEST_COUNT:,} requests", "seconds", "ratio to bare")
    for name in trials:
        print_row(name, f"{samples[name].seconds:.3f}", f"{samples[name].seconds / samples['bare'].seconds:.2f}x")
    print(f"\nConnections a run: {FixedReplyHandler.connection_count / rounds / len(trials):g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with (
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), FixedReplyHandler) as server,
        tempfile.TemporaryDirectory() as scratch_directory,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            run_benchmark(server.server_address[1], rounds, Path(scratch_directory))
        finally:
            server.shutdown()


if __name__ == "__main__":
    main()
