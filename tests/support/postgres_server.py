"""A private Postgres server for tests, and a PgBouncer that proxies it."""

import glob
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

lazy from pg8000.native import Connection, Error

PASSWORD = "pg-test-password"
STOP_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}


def find_program(name):
    """Search for the program `name` in Debian's Postgres directories, PATH and /usr/sbin."""
    directories = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(directories))


def find_free_port():
    """Return an unused port below the ephemeral range, so that no client socket binds it during a restart."""
    while True:
        port = 10000 + int.from_bytes(os.urandom(2), "big") % 20000
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


class Daemon:
    """A server process with its own directory and port, run as `nobody` when the tests run as root."""

    def __init__(self):
        nobody = pwd.getpwnam("nobody")
        self.account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []} if os.geteuid() == 0 else {}
        self.port = find_free_port()
        self.directory = None
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        self.stop()

    def create_directory(self):
        # Not under tmp_path: `nobody` has no access to it, and a socket path has a length limit.
        self.directory = Path(tempfile.mkdtemp(prefix="markov-pg-", dir="/tmp"))
        self.change_owner(self.directory)

    def change_owner(self, path):
        if self.account:
            os.chown(path, self.account["user"], self.account["group"])

    def write_file(self, name, text):
        """Write `text` to the file `name`, readable only by the server."""
        path = self.directory / name
        path.write_text(text)
        path.chmod(0o600)
        self.change_owner(path)
        return path

    def start_process(self, program, *arguments):
        with open(self.directory / "log", "ab") as log:
            return subprocess.Popen(
                [find_program(program), *map(str, arguments)],
                cwd=self.directory,
                env={"PATH": os.environ["PATH"], "LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self.account,
            )

    def read_log(self):
        return (self.directory / "log").read_text(errors="replace")

    def get_dsn(self, database="postgres"):
        return f"postgres://markov:{PASSWORD}@127.0.0.1:{self.port}/{database}?sslmode=disable"

    def wait_until_ready(self):
        deadline = time.monotonic() + 120
        while True:
            try:
                return self.run_query(self.get_dsn(), "SELECT 1")
            except Error, OSError:
                assert self.process.poll() is None and time.monotonic() < deadline, self.read_log()
                time.sleep(0.05)

    def shut_down(self, mode="immediate"):
        """Stop the process as `pg_ctl stop -m MODE` does, and keep its files."""
        if self.process:
            self.process.send_signal(STOP_SIGNALS[mode])
            self.process.wait()
            self.process = None

    def stop(self):
        """Stop the process and delete its files."""
        self.shut_down()
        if self.directory:
            shutil.rmtree(self.directory)
            self.directory = None

    @staticmethod
    def connect(dsn):
        """Open a plain pg8000 connection, which shares no code with the product."""
        url = urlsplit(dsn)
        return Connection(
            unquote(url.username),
            password=unquote(url.password),
            host=url.hostname,
            port=url.port,
            database=unquote(url.path[1:]),
            ssl_context=False,
            startup_params={name: value for name, value in parse_qsl(url.query) if name == "search_path"},
        )

    @classmethod
    def run_query(cls, dsn, query, **parameters):
        """Run SQL, with `:name` for parameters, and return its rows as tuples."""
        with closing(cls.connect(dsn)) as connection:
            return [tuple(row) for row in connection.run(query, **parameters) or []]


class PostgresServer(Daemon):
    """Postgres on loopback. The superuser `markov` logs in by password, other users as `hba` specifies or by SCRAM."""

    def __init__(self, settings=None, files=None, hba=()):
        super().__init__()
        self.settings = settings or {}
        self.files = files or {}
        # SCRAM costs every test process tens of milliseconds, so only the login tests use it.
        self.hba = [*hba, "host all markov 127.0.0.1/32 password", "host all all all scram-sha-256"]
        self.name_counter = itertools.count(1)

    @staticmethod
    def is_installed():
        return bool(find_program("initdb") and find_program("postgres"))

    def start(self):
        """Start the server. The first call creates the data directory, which is kept by `shut_down`."""
        if self.directory is None:
            self.initialize_data_directory()
        settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": self.directory,
            "hba_file": self.directory / "hba.conf",
            "shared_buffers": "32MB",
            "max_connections": 200,
            "password_encryption": "scram-sha-256",
            "fsync": "off",  # tests crash only the process, so the page cache survives
            **self.settings,
        }
        self.process = self.start_process(
            "postgres", "-D", "data", *(f"--{name}={value}" for name, value in settings.items())
        )
        self.wait_until_ready()
        return self

    def initialize_data_directory(self):
        self.create_directory()
        self.write_file("password", PASSWORD)
        self.write_file("hba.conf", "\n".join([*self.hba, "local all all scram-sha-256", ""]))
        arguments = ["-D", "data", "-U", "markov", "--pwfile=password", "--auth=md5", "--encoding=UTF8", "--no-sync"]
        assert self.start_process("initdb", *arguments).wait() == 0, self.read_log()
        for name, text in self.files.items():
            self.write_file(f"data/{name}", text)

    def restart(self, mode="fast"):
        self.shut_down(mode)
        self.start()

    def create_schema(self):
        """Create an empty schema, which costs far less than a database, and return a DSN that uses it."""
        name = f"test_{next(self.name_counter)}"
        self.run_query(self.get_dsn(), f"CREATE SCHEMA {name}")
        return f"{self.get_dsn()}&search_path={name}"

    def create_database(self, options=""):
        """Create an empty database and return its DSN."""
        name = f"test_{next(self.name_counter)}"
        self.run_query(self.get_dsn(), f"CREATE DATABASE {name} {options}")
        return self.get_dsn(name)


class PgBouncer(Daemon):
    """PgBouncer in transaction mode, with so few server connections that its clients must share them."""

    def __init__(self, server):
        super().__init__()
        self.server = server

    @staticmethod
    def is_installed():
        return bool(find_program("pgbouncer"))

    def start(self):
        self.create_directory()
        self.write_file("users", f'"markov" "{PASSWORD}"\n')
        lines = [
            "[databases]",
            f"* = host=127.0.0.1 port={self.server.port}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = plain",
            "auth_file = users",
            "pool_mode = transaction",
            "default_pool_size = 3",
            "server_login_retry = 1",
            "max_client_conn = 300",
        ]
        self.process = self.start_process("pgbouncer", self.write_file("pgbouncer.ini", "\n".join([*lines, ""])))
        self.wait_until_ready()
        return self

    def rewrite_dsn(self, dsn):
        """Replace the server's port in `dsn` with PgBouncer's."""
        return dsn.replace(f":{self.server.port}/", f":{self.port}/")
