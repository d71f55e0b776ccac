"""Local test servers: HTTP, HTTPS with a private CA, a proxy, gRPC, and a fake Jev service."""

import contextlib
import json
import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

import pytest

# Only the test proxy resolves this host, so a successful request to it proves that the proxy was used.
PROXIED_HOST = "service.test"


class RequestHandler(BaseHTTPRequestHandler):
    """Handles one connection. The server's handler function receives this object once for each request."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        if self.server.tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        super().setup()
        self.server.connections.append(self.request)

    def dispatch_request(self):
        self.recorded = RecordedRequest(self)
        self.server.requests.append(self.recorded)
        self.server.handler(self)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = dispatch_request

    def send_reply(self, body=b"", status=200, headers=()):
        """Send a complete reply. A `body` that is not bytes or str is serialized as JSON."""
        if not isinstance(body, (bytes, str)):
            body = json.dumps(body)
        if isinstance(body, str):
            body = body.encode()
        if isinstance(headers, dict):
            headers = headers.items()
        data = self.format_head(status, [*headers, ("Content-Length", len(body))])
        if self.command != "HEAD":
            data += body
        self.wfile.write(data)

    def send_chunked_reply(self, chunks, status=200, headers=None):
        """Send a chunked reply, writing each item of `chunks` as it is produced."""
        self.wfile.write(self.format_head(status, [*(headers or {}).items(), ("Transfer-Encoding", "chunked")]))
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def send_raw_and_close(self, data=b""):
        """Write `data` without HTTP framing, and close the connection."""
        self.wfile.write(data)
        self.close_connection = True

    def wait_for_disconnect(self):
        """Block until the client disconnects."""
        self.rfile.read(1)
        self.close_connection = True

    def format_head(self, status, pairs):
        lines = [f"HTTP/1.1 {status} {self.responses[status][0]}", *(f"{name}: {value}" for name, value in pairs)]
        return "\r\n".join([*lines, "", ""]).encode()

    def log_message(self, *args):
        pass


class RecordedRequest:
    """The method, target, headers and body of a received request."""

    def __init__(self, request):
        self.method = request.command
        self.target = request.path
        self.headers = request.headers
        self.path = urlsplit(request.path).path
        self.query = dict(parse_qsl(urlsplit(request.path).query, keep_blank_values=True))
        self.body = request.rfile.read(int(request.headers.get("Content-Length", 0)))

    @property
    def json(self):
        return json.loads(self.body)


class Server(socketserver.ThreadingTCPServer):
    """A context manager for an HTTP server on an ephemeral port. It records its `requests` and `connections`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handler=None, certificates=None):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.handler = handler or (lambda request: request.send_reply({"ok": True}))
        self.tls = certificates and certificates.create_server_context()
        self.requests = []
        self.connections = []
        self.handler_errors = []
        self.port = self.server_address[1]
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        assert not self.handler_errors

    def finish_request(self, request, address):
        try:
            RequestHandler(request, address, self).connection.close()
        except OSError:
            pass  # Tests intentionally disconnect and reject certificates.
        except Exception as error:
            self.handler_errors.append(error)


def make_handler_sequence(*handlers):
    """Return a handler that uses `handlers` in order and repeats the last one. An int is a status code to send."""
    remaining = list(handlers)

    def handle_request(request):
        handler = remaining.pop(0) if len(remaining) > 1 else remaining[0]
        if isinstance(handler, int):
            return request.send_reply(status=handler)
        return handler(request)

    return handle_request


@contextlib.contextmanager
def reserve_refusing_port():
    """Yield a port that is bound but not listening, so that it refuses connections and cannot be reused."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def make_proxy_handler(server):
    """Return an HTTP proxy handler that forwards every request to `server`, whatever its host."""

    def handle_request(request):
        with socket.create_connection(server.server_address) as upstream:
            if request.command == "CONNECT":
                request.wfile.write(request.format_head(200, []))
            else:
                lines = [f"{request.command} {request.path} HTTP/1.1"]
                lines += [f"{key}: {value}" for key, value in request.headers.items() if key != "Proxy-Authorization"]
                upstream.sendall("\r\n".join([*lines, "", ""]).encode() + request.recorded.body)
            relay_bytes(request.connection, upstream)
        request.close_connection = True

    return handle_request


def relay_bytes(client_socket, upstream_socket):
    while True:
        for source in select.select([client_socket, upstream_socket], [], [])[0]:
            data = source.recv(65536)
            if not data:
                return
            destination = upstream_socket if source is client_socket else client_socket
            destination.sendall(data)


class Certificates:
    """A private CA (`ca`), and a server certificate that it signed for 127.0.0.1 and PROXIED_HOST."""

    def __init__(self, directory):
        self.ca = str(directory / "ca")
        self.cert = str(directory / "cert")
        self.key = str(directory / "key")
        ca_key = str(directory / "ca-key")
        self.issue_certificate("Test authority", self.ca, ca_key)
        names = f"subjectAltName=IP:127.0.0.1,DNS:{PROXIED_HOST}"
        signing_options = ["-CA", self.ca, "-CAkey", ca_key, "-addext", names, "-addext", "basicConstraints=CA:FALSE"]
        self.issue_certificate("Test server", self.cert, self.key, *signing_options)

    @staticmethod
    def issue_certificate(name, cert, key, *options):
        command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        command += ["-subj", f"/CN={name}", "-days", "2", "-out", cert, "-keyout", key, *options]
        subprocess.run(command, check=True, capture_output=True)

    def create_server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.cert, self.key)
        return context


class GrpcReceiver:
    """A context manager for a gRPC callback server. Its first calls fail with the codes named in `failures`."""

    def __init__(self, certificates=None, failures=()):
        os.putenv("GRPC_ENABLE_FORK_SUPPORT", "0")  # gRPC's fork handlers can abort a child process before exec.
        import grpc  # pytest reads every attribute of a plugin module, which would resolve a lazy import at start-up.

        self.messages = []
        self.metadata = []
        self.failures = [grpc.StatusCode[name] for name in failures]
        methods = {"SendEvent": grpc.unary_unary_rpc_method_handler(self.send_event)}
        service = grpc.method_handlers_generic_handler("markov.MarkovCallback", methods)
        self.server = grpc.server(ThreadPoolExecutor(2), handlers=[service])
        if certificates:
            with open(certificates.key, "rb") as key, open(certificates.cert, "rb") as cert:
                credentials = grpc.ssl_server_credentials([(key.read(), cert.read())])
            self.url = f"grpcs://127.0.0.1:{self.server.add_secure_port('127.0.0.1:0', credentials)}"
        else:
            self.url = f"grpc://127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"

    def send_event(self, message, context):
        if self.failures:
            context.abort(self.failures.pop(0), "injected failure")
        self.messages.append(json.loads(message))
        self.metadata.append(dict(context.invocation_metadata()))
        return b"{}"

    def __enter__(self):
        self.server.start()
        return self

    def __exit__(self, *error):
        self.server.stop(0).wait()


def build_jev_answer(question, state):
    """Answer with the last option or level, or for noul, 0.9 if `state` contains "charge" and otherwise 0.1."""
    kind = question["type"]
    criteria = question.get("criteria")
    if kind == "noul":
        return {"type": kind, "noul": 0.9 if "charge" in json.dumps(state) else 0.1}
    keys = list(criteria) if kind == "choice" else [str(level) for level in range(len(criteria))]
    answer = {"type": kind, "confidence": 0.8, "probabilities": {key: float(key == keys[-1]) for key in keys}}
    if kind == "choice":
        return {**answer, "choice": keys[-1]}
    return {**answer, "score": len(keys) - 1.0, "legend": dict(zip(keys, criteria))}


def build_jev_reply(request_body):
    answers = {
        name: build_jev_answer(question, request_body["state"]) for name, question in request_body["questions"].items()
    }
    return {"model": "jev-1.0", "answers": answers, "usage": {"input_tokens": 12, "output_tokens": 3}}


def handle_jev_request(request):
    """Handle a request as the Jev service, validating the request and the reply against the official SDK's models."""
    from typesafe_sdk._schemas.models import SystemOneRequest, SystemOneResponse  # slow to import, and rarely needed

    reply = build_jev_reply(request.recorded.json)
    assert (request.command, request.path) == ("POST", "/v1/systemone")
    SystemOneRequest.model_validate_json(request.recorded.body, strict=True, extra="forbid")
    SystemOneResponse.model_validate_json(json.dumps(reply), strict=True, extra="forbid")
    request.send_reply(reply, headers={"x-typesafe-request-id": f"req-{len(request.server.requests)}"})


@pytest.fixture
def start_server():
    """A factory that starts a Server. Every server is stopped after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(Server(*args, **kwargs))


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    """Remove the proxy variables inherited from the developer's environment."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def make_http_step(name, url=None, step=None, **params):
    """Build an http_request step. `step` contains its keys other than `params`."""
    return {"name": name, "type": "http_request", "params": {"url": url, **params}, **(step or {})}
