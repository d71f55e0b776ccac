"""Parsing a Postgres DSN, with its environment variables, service file and password file."""

import os
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from markov import StoreError
from markov_ext.postgres.dsn import Dsn, parse_url


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)


def summarize_dsn(text):
    dsn = Dsn(text)
    return dsn.user, dsn.find_password(dsn.servers[0]), ",".join(map(str, dsn.servers)), dsn.database


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgres://u:p@h:6/d", ("u", "p", "h:6", "d")),
        ("postgresql://u@h", ("u", None, "h:5432", "u")),
        (" postgres://u:p@h/d\r\n", ("u", "p", "h:5432", "d")),
        ("postgres://u%40x:p%40%2F%3F+%25@h/d%20%C3%A9", ("u@x", "p@/?+%", "h:5432", "d é")),
        ("postgres://u:p@s:s#w@h/d", ("u", "p@s:s#w", "h:5432", "d")),
        ("postgres://u@[::1]:6/d", ("u", None, "[::1]:6", "d")),
        ("postgres://u@[2001:db8::1]/d", ("u", None, "[2001:db8::1]:5432", "d")),
        ("postgres://u@/d?host=/run/pg&port=6", ("u", None, "/run/pg/.s.PGSQL.6", "d")),
        ("postgres://u@%2Frun%2Fpg/d", ("u", None, "/run/pg/.s.PGSQL.5432", "d")),
        ("postgres://u@a:6,b,[::1]:7/d", ("u", None, "a:6,b:5432,[::1]:7", "d")),
        ("postgres://u@/d?host=a,b&port=6", ("u", None, "a:6,b:6", "d")),
        ("postgres://u:p@h:6/d?user=me@corp&password=q&dbname=e&", ("me@corp", "q", "h:6", "e")),
    ],
)
def test_dsn_parses_into_user_password_servers_and_database(text, expected):
    assert summarize_dsn(text) == expected


def test_environment_variables_supply_missing_parameters(monkeypatch):
    for name, value in {"HOST": "eh", "PORT": "7", "USER": "eu", "PASSWORD": "ep", "DATABASE": "ed"}.items():
        monkeypatch.setenv(f"PG{name}", value)
    monkeypatch.setenv("PGSSLMODE", "require")
    assert summarize_dsn("postgres://") == ("eu", "ep", "eh:7", "ed")
    assert summarize_dsn("postgres://u@h/d") == ("u", "ep", "h:7", "d")
    assert Dsn("postgres://")["sslmode"] == "require"
    assert Dsn("postgres://?sslmode=disable")["sslmode"] == "disable"


def test_service_file_overrides_environment_but_not_dsn(monkeypatch, tmp_path):
    (tmp_path / ".pg_service.conf").write_text("# shared\n[state]\nhost=sh\nuser=su\npassword=100%\ndbname=sd\n")
    monkeypatch.setenv("PGHOST", "eh")
    monkeypatch.setenv("PGPORT", "7")
    assert summarize_dsn("postgres:///d?service=state") == ("su", "100%", "sh:7", "d")
    with pytest.raises(StoreError, match='has no service "other"'):
        Dsn("postgres://?service=other")


def test_password_file_is_matched_unescaped_and_ignored_unless_private(tmp_path):
    file = tmp_path / ".pgpass"
    file.write_bytes(b"# note\r\nshort:line\r\nh:6:*:u:wrong-port\r\nh:*:d:u:a\\:b\\\\c\r\n\\:\\:1:*:*:*:six\r\n")
    file.chmod(0o600)
    assert summarize_dsn("postgres://u@h/d")[1] == "a:b\\c"
    assert summarize_dsn("postgres://u@[::1]/d")[1] == "six"
    assert summarize_dsn("postgres://u:given@h/d")[1] == "given"
    assert summarize_dsn("postgres://other@h/d")[1] is None
    file.chmod(0o644)
    assert summarize_dsn("postgres://u@h/d")[1] is None


def test_sslrootcert_system_implies_verify_full():
    assert Dsn("postgres://u@h/d?sslrootcert=system")["sslmode"] == "verify-full"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("u:hunter2@h:port/d", "the port must be a number"),
        ("u:hunter2@h:65536/d", "the port must be a number"),
        ("u:hunter2", "the port must be a number"),
        ("u:hunter2@::1/d", "[IPv6 address]"),
        ("u:hunter2@[::1/d", "[IPv6 address]"),
        ("u:hunter/2@h/d", "%2F"),
        ("u:12/hunter@h/d", "%2F"),
        ("u:12?user=hunter@h/d", "%3F"),
        ("u:a@hunter/2@h/d", "%2F"),
        ("u:a@b?hunter=2@h/d", "%3F"),
        ("u:hunter%zz@h/d", "%25"),
        ("u:hunter%00@h/d", "%25"),
        ("u@h/d?password=a&hunter=2", "%26"),
        ("u@h/d?password=a&hunter", "%26"),
        ("u:hunter2@h/d?sslmod=require", 'unknown parameter "sslmod" (did you mean "sslmode"?)'),
        ("u:hunter2@h/d?statement_timeout=5", "options=-c%20NAME%3DVALUE"),
        ("u:hunter2@h/d?sslmode=on", "sslmode must be one of"),
        ("u:hunter2@h/d?connect_timeout=5s", "connect_timeout must be a whole number"),
        ("u:hunter2@h/d?sslrootcert=system&sslmode=require", "needs sslmode=verify-full"),
        ("u:hunter2@h/d?require_auth=md5,!password", "with ! before all or none"),
        ("u:hunter2@h/d?ssl_max_protocol_version=TLSv1.1", "is above ssl_max_protocol_version"),
        ("u:hunter2@h/d?sslsni=0&sslmode=verify-full", "remove sslsni"),
        ("u:hunter2@faß.test/d", "xn--"),
        ("u:hunter2@/d?host=a,b&port=1,2,3", "different numbers of servers"),
    ],
)
def test_malformed_dsn_error_names_cause_without_password(text, cause):
    with pytest.raises(StoreError) as exception_info:
        Dsn(f"postgres://{text}")
    assert cause in str(exception_info.value)
    assert "hunter" not in str(exception_info.value)


@settings(derandomize=True, deadline=None, database=None)
@given(*[st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1)] * 4)
def test_percent_encoded_text_round_trips(user, password, database, options):
    parts = [quote(part, safe="") for part in (user, password, database, options)]
    expected = {"user": user, "password": password, "host": "h", "dbname": database, "options": options}
    assert parse_url("postgres://{}:{}@h/{}?options={}".format(*parts)) == expected


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("PGGSSENCMODE", "require"),
        ("PGMINPROTOCOLVERSION", "3.2"),
        ("PGREQUIREAUTH", "scram"),
        ("PGSSLCERTMODE", "require"),
        ("PGSSLMINPROTOCOLVERSION", "1.3"),
        ("PGSSLNEGOTIATION", "direct"),
    ],
)
def test_unsupported_variable_value_is_rejected_by_name(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(StoreError, match=variable):
        Dsn("postgres://u@h/d")


def test_requiressl_has_libpq_precedence(monkeypatch):
    assert Dsn("postgres://u@h/d?requiressl=1")["sslmode"] == "require"
    monkeypatch.setenv("PGREQUIRESSL", "1")
    assert Dsn("postgres://u@h/d")["sslmode"] == "require"
    monkeypatch.setenv("PGSSLMODE", "verify-full")
    assert Dsn("postgres://u@h/d")["sslmode"] == "verify-full"


def test_system_service_file_is_used_as_fallback(monkeypatch, tmp_path):
    (tmp_path / "pg_service.conf").write_text("[a]\nhost=system\n[b]\nhost=system\n")
    (tmp_path / ".pg_service.conf").write_text("[a]\nhost=user\n")
    monkeypatch.setenv("PGSYSCONFDIR", str(tmp_path))
    assert [Dsn(f"postgres://u@/?service={name}")["host"] for name in "ab"] == ["user", "system"]
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "missing"))
    with pytest.raises(StoreError, match="cannot read PGSERVICEFILE"):
        Dsn("postgres://u@/?service=b")
