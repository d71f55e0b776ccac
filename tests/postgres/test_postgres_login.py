"""Connecting and logging in to Postgres: passwords, TLS, schemas, privileges, and their error messages."""

import contextlib
import pwd
import socket
import subprocess
import threading
from pathlib import Path
from urllib.parse import quote

import pytest

import markov
from support.builders import make_failing_step, make_logging_step, make_shell_step, make_workflow_file
from support.built_file import VERSIONS, use_built_file
from support.harness import Cli, require_or_skip
from support.interruption import read_log
from support.postgres_server import PASSWORD, PgBouncer, PostgresServer
from support.servers import Certificates, reserve_refusing_port

USER_PASSWORD = "hunter@2/:?#%é"
WORKFLOW_FILE = make_workflow_file(make_logging_step("first"), make_failing_step())
TLS_IN_USE_QUERY = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


@pytest.fixture(autouse=True)
def isolated_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(scope="module")
def tls_server(certificates):
    """A server with TLS. `app` may log in with or without TLS; each other user is named after its required method."""
    require_or_skip(PostgresServer.is_installed(), "Postgres is not installed")
    names = {"server.crt": certificates.cert, "server.key": certificates.key, "ca.crt": certificates.ca}
    rules = [
        "hostnossl all tls_only all reject",
        "hostssl all plain_only all reject",
        "hostssl all by_certificate all cert",
        "host all by_clear_text all password",
    ]
    files = {name: Path(path).read_text() for name, path in names.items()}
    with PostgresServer({"ssl": "on", "ssl_ca_file": "ca.crt"}, files, rules) as server:
        for user in ("app", "tls_only", "plain_only", "by_certificate", "by_clear_text"):
            server.run_query(server.get_dsn(), f"CREATE USER {user} PASSWORD '{USER_PASSWORD}'")
        yield server


def build_dsn(server, user="app", database="postgres", password=USER_PASSWORD, **parameters):
    query = "&".join(f"{name}={quote(str(value), safe='')}" for name, value in parameters.items())
    return f"postgres://{user}:{quote(password, safe='')}@127.0.0.1:{server.port}/{database}?{query}"


def get_database_name(database_dsn):
    return database_dsn.rpartition("/")[2].partition("?")[0]


def query_scalar(location, sql):
    with contextlib.closing(markov.open_store(location, "read")) as store:
        return next(iter(store.query(sql)[0].values()))


def get_run_error(cli, location):
    """Return the error of a run that cannot use `location`. Asserts one line, no password, and that no step ran."""
    result = cli.run_workflow(WORKFLOW_FILE, "--state-store", location, code=1)
    assert result.err.startswith("Error: ") and result.err.count("\n") == 1 and not result.out, result
    assert "hunter" not in result.err and PASSWORD not in result.err and not read_log(cli)
    return result.err


@pytest.mark.parametrize("version", VERSIONS)
def test_zipapp_connects_with_scram_verified_tls_and_search_path(request, tls_server, certificates, cli, version):
    use_built_file(request, version)
    admin_dsn = tls_server.create_database()
    tls_server.run_query(
        admin_dsn, 'CREATE SCHEMA "Markov\'s" AUTHORIZATION app; CREATE TABLE public.runs (theirs int)'
    )
    settings = {"sslmode": "verify-full", "sslrootcert": certificates.ca, "channel_binding": "require"}
    location = build_dsn(
        tls_server, database=get_database_name(admin_dsn), search_path='"Markov\'s",public', **settings
    )
    assert "mismatch" in get_run_error(cli, f"{location}&host=wrong.test&hostaddr=127.0.0.1")
    failed = cli.run_workflow(WORKFLOW_FILE, "--state-store", location, code=1)
    assert "postgres://app@127.0.0.1" in failed.err and "hunter" not in failed.err
    cli.write_file("ok", "")
    cli.resume_run("--state-store", location)
    assert read_log(cli) == ["first", "fragile"]
    assert tls_server.run_query(admin_dsn, 'SELECT run_id, status FROM "Markov\'s".runs') == [("r", "completed")]
    columns = "SELECT column_name FROM information_schema.columns WHERE table_schema = 'public'"
    assert tls_server.run_query(admin_dsn, columns) == [("theirs",)]


@pytest.mark.parametrize(
    ("user", "mode", "uses_tls"),
    [
        ("app", "disable", False),
        ("app", "allow", False),
        ("tls_only", "allow", True),
        ("app", "prefer", True),
        ("plain_only", "prefer", False),
        ("app", "require", True),
    ],
)
def test_sslmode_selects_tls(tls_server, user, mode, uses_tls):
    assert query_scalar(build_dsn(tls_server, user, sslmode=mode), TLS_IN_USE_QUERY) is uses_tls


def test_default_sslmode_falls_back_to_plain_text(postgres):
    assert query_scalar(postgres.get_dsn().partition("?")[0], TLS_IN_USE_QUERY) is False


def test_verify_ca_checks_authority_but_not_host_name(tls_server, certificates, tmp_path):
    mismatched_host_dsn = build_dsn(tls_server, sslmode="verify-ca", host="wrong.test", hostaddr="127.0.0.1")
    with pytest.raises(markov.StoreError, match="needs sslrootcert"):
        query_scalar(mismatched_host_dsn, TLS_IN_USE_QUERY)
    (tmp_path / ".postgresql").mkdir()
    (tmp_path / ".postgresql/root.crt").symlink_to(certificates.ca)
    assert query_scalar(mismatched_host_dsn, TLS_IN_USE_QUERY) is True


@pytest.mark.parametrize("mode", ["require", "verify-ca", "verify-full"])
def test_certificate_from_other_authority_is_rejected(tls_server, cli, mode):
    location = build_dsn(tls_server, sslmode=mode, sslrootcert=Certificates(cli.dir).ca)
    assert "the server's certificate is not trusted" in get_run_error(cli, location)


def test_client_certificate_authenticates_user(tls_server, certificates, cli):
    cert, key = issue_client_certificate(certificates, cli.dir).values()
    location = build_dsn(tls_server, "by_certificate", password="", sslmode="require")
    assert query_scalar(f"{location}&sslcert={cert}&sslkey={key}", "SELECT current_user") == "by_certificate"
    assert "requires a valid client certificate" in get_run_error(cli, location)
    assert "cannot use sslcert" in get_run_error(cli, f"{location}&sslcert={cert}&sslkey={certificates.key}")


def test_environment_variables_select_unix_socket(tls_server, monkeypatch):
    variables = {
        "HOST": tls_server.directory,
        "PORT": tls_server.port,
        "USER": "app",
        "PASSWORD": USER_PASSWORD,
        "SSLMODE": "require",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"PG{name}", str(value))
    assert (
        query_scalar("postgres:///postgres", "SELECT current_user || ' ' || (inet_client_addr() IS NULL)") == "app true"
    )


def test_options_and_application_name_are_sent_to_server(postgres):
    location = f"{postgres.get_dsn()}&application_name=my%20job&options=-c%20work_mem%3D7MB"
    assert (
        query_scalar(location, "SELECT current_setting('application_name') || current_setting('work_mem')")
        == "my job7MB"
    )


def test_first_reachable_host_matching_target_session_attrs_is_used(postgres, tls_server):
    tls_server.run_query(tls_server.get_dsn(), "CREATE DATABASE standby")
    tls_server.run_query(tls_server.get_dsn(), "ALTER DATABASE standby SET default_transaction_read_only = on")
    postgres.run_query(postgres.get_dsn(), "CREATE DATABASE standby")
    with reserve_refusing_port() as closed_port:
        hosts = ",".join(f"127.0.0.1:{port}" for port in (closed_port, tls_server.port, postgres.port))
        location = f"postgres://markov:{PASSWORD}@{hosts}/standby?sslmode=disable"
        assert query_scalar(location, "SELECT inet_server_port()") == tls_server.port
        assert query_scalar(f"{location}&target_session_attrs=read-write", "SELECT inet_server_port()") == postgres.port


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"password": "hunter3"}, 'password authentication failed for user "app"'),
        ({"password": "hunter3", "user": "tls_only", "sslmode": "allow"}, "password authentication failed"),
        ({"password": ""}, "the server asks for a password"),
        ({"database": "nowhere"}, 'database "nowhere" does not exist'),
        ({"user": "tls_only", "sslmode": "disable"}, "pg_hba.conf rejects connection"),
        ({"sslmode": "verify-full"}, "the server's certificate is not trusted"),
        ({"sslmode": "verify-full", "sslrootcert": "missing.crt"}, "sslrootcert missing.crt: No such file"),
        ({"sslmode": "verify-full", "sslrootcert": "src/flow.yaml"}, "not in PEM form"),
        ({"user": "by_clear_text", "channel_binding": "require"}, "channel_binding=require needs"),
        ({"sslmode": "disable", "channel_binding": "require"}, "channel_binding=require needs"),
        ({"search_path": "missing"}, "names no schema that exists"),
        ({"search_path": "information_schema"}, "permission denied for schema information_schema"),
        ({"options": "-c default_transaction_read_only=on"}, "read-only transaction"),
        ({"sslmod": "require"}, 'did you mean "sslmode"'),
    ],
)
def test_connection_error_names_cause(tls_server, cli, changes, cause):
    assert cause in get_run_error(cli, build_dsn(tls_server, **changes))


def test_password_parameter_is_omitted_from_error(tls_server, cli):
    location = f"{build_dsn(tls_server, password='', search_path='missing')}&password={quote(USER_PASSWORD, safe='')}"
    assert "?search_path=missing: " in get_run_error(cli, location)


def test_sslmode_require_rejects_server_without_tls(postgres, cli):
    assert "the server has no TLS" in get_run_error(cli, postgres.get_dsn().replace("disable", "require"))


def test_refused_connection_is_reported(cli):
    with reserve_refusing_port() as port:
        assert f"at 127.0.0.1:{port}: Connection refused" in get_run_error(
            cli, f"postgres://u:hunter2@127.0.0.1:{port}/d"
        )


def test_unresolvable_host_is_reported(monkeypatch):
    def fail_resolution(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail_resolution)
    with pytest.raises(markov.StoreError, match=r"at db\.test:5432: cannot resolve the host name"):
        query_scalar("postgres://u:hunter2@db.test/d", "SELECT 1")


@pytest.mark.parametrize("mode", ["disable", "prefer"])
@pytest.mark.parametrize(
    ("greeting", "cause"),
    [(b"", "timed out"), (b"\xff" * 9, "not from a Postgres server")],
)
def test_unresponsive_or_non_postgres_server_is_reported(cli, mode, greeting, cause):
    def send_greetings():
        with contextlib.suppress(OSError), contextlib.ExitStack() as clients:
            while True:
                clients.enter_context(listener.accept()[0]).sendall(greeting)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_greetings, daemon=True).start()
        location = f"postgres://u:hunter2@127.0.0.1:{listener.getsockname()[1]}/d?connect_timeout=1&sslmode={mode}"
        assert cause in get_run_error(cli, location)
        listener.shutdown(socket.SHUT_RDWR)


def test_pooler_login_error_is_reported(postgres, cli):
    require_or_skip(PgBouncer.is_installed(), "PgBouncer is not installed")
    with PgBouncer(postgres) as pooler:
        assert "authentication failed" in get_run_error(cli, pooler.get_dsn().replace(PASSWORD, "hunter2"))
        assert 'database "nowhere" does not exist' in get_run_error(cli, pooler.get_dsn("nowhere"))


def test_row_privileges_suffice_after_tables_exist(tls_server, tmp_path):
    admin_dsn = tls_server.create_database()
    database = get_database_name(admin_dsn)
    tls_server.run_query(admin_dsn, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    tls_server.run_query(admin_dsn, f"REVOKE TEMP ON DATABASE {database} FROM PUBLIC")
    location = build_dsn(tls_server, database=database, sslmode="disable")
    with Cli(tmp_path, location) as cli:
        assert "permission denied for schema public" in get_run_error(cli, location)
        cli("run", cli.write_source(make_workflow_file(make_shell_step("nothing", "true"))), "--state-store", admin_dsn)
        tls_server.run_query(admin_dsn, "GRANT SELECT ON ALL TABLES IN SCHEMA public TO app")
        assert "completed" in cli("list").out
        assert "permission denied for table runs" in get_run_error(cli, location)
        tls_server.run_query(admin_dsn, "GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app")
        cli.run_workflow(WORKFLOW_FILE, code=1)
        cli.write_file("ok", "")
        cli.resume_run("--rewind", "first")
        assert read_log(cli) == ["first", "first", "fragile"]
        cli("prune", "--keep", "1")
        assert cli.get_run_statuses() == {"r": "completed"}


def test_writer_skips_a_standby_by_default(postgres):
    def get_port(access, query=""):
        hosts = f"127.0.0.1:{standby.port},127.0.0.1:{postgres.port}"
        location = postgres.create_schema().replace(f"127.0.0.1:{postgres.port}", hosts) + query
        with contextlib.closing(markov.open_store(location, access)) as store:
            return store.query("SELECT inet_server_port() AS port")[0]["port"]

    with PostgresServer() as standby:
        standby.shut_down("fast")
        standby.write_file("data/standby.signal", "")
        standby.start()
        assert get_port("write") == postgres.port
        assert get_port("write", "&target_session_attrs=prefer-standby") == postgres.port
        assert get_port("read", "&target_session_attrs=primary") == postgres.port
        for target in ("prefer-standby", "standby", "read-only"):
            assert get_port("read", f"&target_session_attrs={target}") == standby.port
    assert query_scalar(f"{postgres.get_dsn()}&target_session_attrs=prefer-standby", "SELECT 1") == 1
    with pytest.raises(markov.StoreError, match="not a standby"):
        query_scalar(f"{postgres.get_dsn()}&target_session_attrs=standby", "SELECT 1")


def test_pgrequiressl_rejects_a_server_without_tls(postgres, monkeypatch):
    monkeypatch.setenv("PGREQUIRESSL", "1")
    with pytest.raises(markov.StoreError, match="the server has no TLS"):
        query_scalar(postgres.get_dsn().partition("?")[0], "SELECT 1")


def test_pgrequirepeer_checks_the_server_user(tls_server, monkeypatch):
    location = build_dsn(tls_server, host=tls_server.directory)
    monkeypatch.setenv("PGREQUIREPEER", pwd.getpwuid(tls_server.directory.stat().st_uid).pw_name)
    assert query_scalar(location, "SELECT 1") == 1
    monkeypatch.setenv("PGREQUIREPEER", "someone-else")
    with pytest.raises(markov.StoreError, match='is "someone-else", but the server runs as'):
        query_scalar(location, "SELECT 1")


def test_tls_version_bounds_are_enforced(tls_server, monkeypatch):
    version_query = "SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    assert query_scalar(build_dsn(tls_server, ssl_max_protocol_version="TLSv1.2"), version_query) == "TLSv1.2"
    monkeypatch.setenv("PGSSLMINPROTOCOLVERSION", "TLSv1.3")
    assert query_scalar(build_dsn(tls_server), version_query) == "TLSv1.3"
    with PostgresServer({**tls_server.settings, "ssl_max_protocol_version": "TLSv1.2"}, tls_server.files) as old_server:
        for query in ("", "?sslmode=require"):
            with pytest.raises(markov.StoreError, match="TLS failed"):
                query_scalar(old_server.get_dsn().partition("?")[0] + query, version_query)


@pytest.mark.parametrize(
    ("user", "methods", "is_allowed"),
    [
        ("app", "scram-sha-256", True),
        ("app", "!password,!none", True),
        ("app", "none", False),
        ("by_clear_text", "md5,password", True),
        ("by_clear_text", "scram-sha-256", False),
        ("by_clear_text", "!password", False),
        ("by_certificate", "none", True),
        ("by_certificate", "scram-sha-256", False),
    ],
)
def test_pgrequireauth_limits_the_method(tls_server, certificates, tmp_path, monkeypatch, user, methods, is_allowed):
    location = build_dsn(tls_server, user, **issue_client_certificate(certificates, tmp_path))
    monkeypatch.setenv("PGREQUIREAUTH", methods)
    if is_allowed:
        assert query_scalar(location, "SELECT current_user") == user
    else:
        with pytest.raises(markov.StoreError, match="does not allow the server's authentication method"):
            query_scalar(location, "SELECT 1")


def issue_client_certificate(certificates, directory):
    files = {"sslcert": directory / "client.crt", "sslkey": directory / "client.key"}
    ca_key = Path(certificates.ca).with_name("ca-key")
    Certificates.issue_certificate("by_certificate", *files.values(), "-CA", certificates.ca, "-CAkey", ca_key)
    return files


def test_sslcertmode_disable_sends_no_certificate(tls_server, certificates, tmp_path):
    files = issue_client_certificate(certificates, tmp_path)
    with pytest.raises(markov.StoreError, match="requires a valid client certificate"):
        query_scalar(
            build_dsn(tls_server, "by_certificate", sslmode="require", sslcertmode="disable", **files), "SELECT 1"
        )


def test_pgsslcrldir_rejects_a_revoked_certificate(tls_server, certificates, tmp_path, monkeypatch):
    def run_openssl(*arguments):
        subprocess.run(["openssl", *arguments], cwd=tmp_path, check=True, capture_output=True)

    def publish_crl():
        run_openssl(*authority, "-gencrl", "-crldays", "2", "-out", "crls/list.pem")
        run_openssl("rehash", "crls")

    (tmp_path / "crls").mkdir()
    (tmp_path / "index").touch()
    (tmp_path / "ca.conf").write_text("[ca]\ndefault_ca=test\n[test]\ndatabase=index\ndefault_md=sha256\n")
    ca_key = Path(certificates.ca).with_name("ca-key")
    authority = ["ca", "-config", "ca.conf", "-cert", certificates.ca, "-keyfile", ca_key]
    monkeypatch.setenv("PGSSLCRLDIR", str(tmp_path / "crls"))
    location = build_dsn(tls_server, sslmode="verify-ca", sslrootcert=certificates.ca)
    publish_crl()
    assert query_scalar(location, TLS_IN_USE_QUERY) is True
    run_openssl(*authority, "-revoke", certificates.cert)
    publish_crl()
    with pytest.raises(markov.StoreError, match="certificate revoked"):
        query_scalar(location, TLS_IN_USE_QUERY)
    with pytest.raises(markov.StoreError, match="need sslrootcert"):
        query_scalar(build_dsn(tls_server, sslmode="require"), TLS_IN_USE_QUERY)


@pytest.mark.parametrize("settings", [{"client_encoding": "LATIN1"}, {"sslsni": 0}, {"load_balance_hosts": "random"}])
def test_other_libpq_parameters_are_accepted(tls_server, settings):
    assert query_scalar(build_dsn(tls_server, sslmode="require", **settings), "SELECT chr(10007)") == "✗"


@pytest.mark.parametrize("password", ["key🔑", "line\n", "\u00ad", "ﬁ\u00a0x"])
def test_scram_accepts_any_password(tls_server, password):
    tls_server.run_query(
        tls_server.get_dsn(), f"DROP USER IF EXISTS unusual; CREATE USER unusual PASSWORD '{password}'"
    )
    assert query_scalar(build_dsn(tls_server, "unusual", password=password), "SELECT current_user") == "unusual"


def test_readable_passfile_error_names_its_permissions(tls_server, cli):
    passfile = cli.dir / cli.write_file("passfile", "*:*:*:*:hunter2\n")
    passfile.chmod(0o644)
    assert "permissions are 0644; run chmod 0600" in get_run_error(
        cli, build_dsn(tls_server, password="", passfile=passfile)
    )


def test_writer_rejects_a_latin1_database(postgres, cli):
    assert "encoding LATIN1" in get_run_error(cli, postgres.create_database("ENCODING 'LATIN1' TEMPLATE template0"))
