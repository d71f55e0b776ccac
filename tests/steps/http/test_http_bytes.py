"""Binary bodies, content codings and other wire formats of the http_request step."""

import contextlib
import errno
import gzip
import itertools
import os
import resource
import zlib
from compression import zstd

import pytest
from hypothesis import given
from hypothesis import strategies as st

from markov import CancellationToken, Interpolation, RenderedTemplate, StepError
from markov_ext.http_client.client import CHUNK_SIZE, Client, NetworkError, Url
from markov_ext.steps.http.compression import decompress_body
from markov_ext.steps.http.encoding import encode_body, render_url
from markov_ext.steps.http.pointers import find_next_link
from support.builders import make_workflow_file
from support.servers import make_handler_sequence, make_http_step

BINARY = b"\xef\xbb\xbf" + bytes(range(256))
COMPRESSORS = [
    ("zstd", zstd.compress),
    ("zstd", lambda data: zstd.compress(data[:1]) + zstd.compress(data[1:])),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-zlib.MAX_WBITS)),
    ("GZIP, identity, zstd", lambda data: zstd.compress(gzip.compress(data))),
]


@pytest.mark.parametrize(
    ("content_type", "data"),
    [
        ("image/png", BINARY),
        ("application/pdf; charset=ISO-8859-1", BINARY),
        ("text/plain", BINARY),
        ("application/octet-stream", b"\xef\xbb\xbfa\r\n"),
    ],
)
def test_binary_reply_is_uploaded_unchanged_after_a_resume(cli_with_each_store, start_server, content_type, data):
    headers = {"Content-Type": content_type}
    server = start_server(make_handler_sequence(lambda request: request.send_reply(data, headers=headers), 500, 200))
    upload = make_http_step("put", server.url, method="PUT", body="{{ get.body }}", headers=headers)
    cli_with_each_store.run_workflow(make_workflow_file(make_http_step("get", server.url), upload), code=1)
    cli_with_each_store.resume_run()
    assert [recorded.body for recorded in server.requests] == [b"", data, data]


def test_non_utf8_bytes_round_trip_through_urls_and_headers(cli, start_server):
    server = start_server(
        lambda request: request.send_raw_and_close(b"HTTP/1.1 200 OK\r\nX-Name: caf\xe9\r\n\r\ncaf\xe9")
    )
    headers = {"X-Name": "{{ get.headers['x-name'] }}"}
    cli.run_workflow(
        make_workflow_file(
            make_http_step("get", server.url),
            make_http_step("use", server.url + "/{{ get.body }}?q={{ get.body }}", headers=headers),
        )
    )
    assert server.requests[1].target == "/caf%E9?q=caf%E9"
    assert server.requests[1].headers["X-Name"].encode("latin-1") == b"caf\xe9"


@pytest.mark.parametrize(("coding", "compress"), COMPRESSORS)
def test_content_coding_is_decoded(cli, start_server, coding, compress):
    server = start_server(
        lambda request: request.send_reply(compress(b'{"id": 7}'), headers={"Content-Encoding": coding})
    )
    cli.run_workflow(
        make_workflow_file(make_http_step("get", server.url), make_http_step("head", server.url, method="HEAD"))
    )
    assert cli.get_output("get")["body"] == {"id": 7}
    assert cli.get_output("head")["body"] == ""


@given(
    st.sampled_from(COMPRESSORS), st.sampled_from([2, CHUNK_SIZE, CHUNK_SIZE + 1, 3 * CHUNK_SIZE]), st.integers(1, 2000)
)
def test_decoding_is_bounded_and_independent_of_chunk_size(compressor, size, chunk_size):
    coding, compress = compressor
    compressed = compress(b"x" * size)
    chunks = list(decompress_body(map(bytes, itertools.batched(compressed, chunk_size, strict=False)), coding))
    assert b"".join(chunks) == b"x" * size and max(map(len, chunks)) <= CHUNK_SIZE
    with pytest.raises(NetworkError, match="cut short"):
        list(decompress_body(iter([compressed[:-1]]), coding))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b"Content-Encoding: br", 'Content-Encoding "br"; set the header Accept-Encoding'),
        (b"Content-Encoding: zstd", "damaged"),
        (b"Transfer-Encoding: gzip, chunked", "Transfer-Encoding"),
    ],
)
def test_undecodable_reply_fails_the_step(cli, start_server, header, message):
    server = start_server(
        lambda request: request.send_raw_and_close(b"HTTP/1.1 200 OK\r\n%s\r\n\r\nsome data" % header)
    )
    assert message in cli.run_workflow(make_workflow_file(make_http_step("get", server.url)), code=1).err


def test_body_is_encoded_for_its_content_type():
    assert encode_body({"a": "x y", "b": [1, True]}, "application/x-www-form-urlencoded") == b"a=x%20y&b=1&b=true"
    assert encode_body("café", "text/plain; charset=ISO-8859-1") == b"caf\xe9"
    with pytest.raises(StepError, match="charset"):
        encode_body("✗", "text/plain; charset=ISO-8859-1")


@pytest.mark.parametrize(
    ("prefix", "value", "suffix", "expected"),
    [
        ('{"a": ', "hello", "}", b'{"a": "hello"}'),
        ('{"a": ', '1, "b": 2', "}", rb'{"a": "1, \"b\": 2"}'),
        ('{"a": ', "5", "}", b'{"a": 5}'),
        ("[", "hello", "]", b'["hello"]'),
        ("[", "1,2", "]", b"[1,2]"),
        ('{"a": 1, ', '"b": 2', "}", b'{"a": 1, "b": 2}'),
    ],
)
def test_value_outside_json_string_produces_valid_json(prefix, value, suffix, expected):
    assert (
        encode_body(RenderedTemplate.from_parts([prefix, Interpolation(value), suffix]), "application/json") == expected
    )


def test_parent_segment_in_a_path_value_is_rejected():
    for interpolation in (Interpolation("../admin"), Interpolation("..", "urlencode")):
        with pytest.raises(StepError, match=r"add \| safe"):
            render_url(["http://host/users/", interpolation])
    assert (
        render_url(["http://host/", Interpolation("../a", "safe"), "/", Interpolation("b..c")])
        == "http://host/../a/b..c"
    )
    assert Url(render_url(["http://me:", Interpolation(".."), "@host"])).credentials == ("me", "..")


def test_redirect_to_get_drops_the_content_type(cli, start_server):
    server = start_server(
        make_handler_sequence(lambda request: request.send_reply(status=303, headers={"Location": "/end"}), 200)
    )
    cli.run_workflow(
        make_workflow_file(
            make_http_step("post", server.url, method="POST", body="a", headers={"content-type": "text/plain"})
        )
    )
    assert [recorded.headers["Content-Type"] for recorded in server.requests] == ["text/plain", None]


def test_host_with_ambiguous_idna_encoding_is_rejected():
    for host in ("faß.example", "βόλος.example", "a\u200cb.example"):
        with pytest.raises(NetworkError, match="xn--"):
            Url(f"https://{host}/")
    assert Url("https://BÜCHER.example/").host == "xn--bcher-kva.example"


def test_link_with_anchor_of_other_resource_is_ignored():
    header = '</a>; rel=next; anchor="/other", </b>; rel=next; anchor="/list"'
    assert find_next_link(header, "http://host/list") == "/b"


@pytest.mark.parametrize("header", ['/a; rel="next"', '</a>; title="5" disk"; rel="next"'])
def test_malformed_link_header_fails_step(cli, start_server, header):
    server = start_server(lambda request: request.send_reply([1], headers={"Link": header}))
    assert (
        "malformed"
        in cli.run_workflow(make_workflow_file(make_http_step("get", server.url, paginate=True)), code=1).err
    )


def test_connect_error_at_descriptor_limit_has_emfile_cause(start_server):
    url = Url(start_server().url)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as cleanup:
        free_descriptor = os.open(os.devnull, os.O_RDONLY)
        os.close(free_descriptor)
        cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (free_descriptor, limits[1]))
        with pytest.raises(NetworkError) as caught:
            Client().open_connection(url, CancellationToken(), 5)
    assert caught.value.__cause__.errno == errno.EMFILE


def test_write_file_reproduces_a_binary_reply(cli, start_server):
    server = start_server(lambda request: request.send_reply(BINARY, headers={"Content-Type": "image/png"}))
    save = {"name": "save", "type": "write_file", "params": {"path": "image.png", "content": "{{ get.body }}"}}
    cli.run_workflow(make_workflow_file(make_http_step("get", server.url), save))
    assert (cli.dir / "image.png").read_bytes() == BINARY
