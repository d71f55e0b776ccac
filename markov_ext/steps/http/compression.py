"""Decodes a reply's Content-Encoding in bounded chunks, so that max_output also limits a decompression bomb."""

import itertools
import zlib
from collections.abc import Iterator
lazy from compression import zstd

from markov import format_value
from markov_ext.http_client.client import CHUNK_SIZE, NetworkError

MAX_CODINGS = 5
GZIP_MAGIC = b"\x1f\x8b"
GZIP_OR_ZLIB_WINDOW = zlib.MAX_WBITS | 32
RAW_DEFLATE_WINDOW = -zlib.MAX_WBITS


def decompress_body(chunks: Iterator[bytes], content_encoding: str) -> Iterator[bytes]:
    """Decode the codings in reverse order. An empty body, as in a HEAD reply, is valid for any coding."""
    names = [name.strip() for name in content_encoding.lower().split(",")]
    codings = [name for name in names if name not in ("", "identity")]
    if len(codings) > MAX_CODINGS:
        raise NetworkError(f"the reply's Content-Encoding lists more than {MAX_CODINGS} codings")
    for coding in reversed(codings):
        chunks = decompress_coding(chunks, coding)
    return chunks


def decompress_coding(chunks: Iterator[bytes], coding: str) -> Iterator[bytes]:
    prefix = b""
    for chunk in chunks:
        prefix += chunk
        if len(prefix) >= len(GZIP_MAGIC):
            break
    if not prefix:
        return
    body = itertools.chain([prefix], chunks)
    if coding == "zstd":
        yield from decompress_zstd(body)
    elif coding == "deflate" and not has_zlib_or_gzip_header(prefix):
        yield from decompress_zlib(body, RAW_DEFLATE_WINDOW)
    elif coding in ("gzip", "x-gzip", "deflate"):
        yield from decompress_zlib(body, GZIP_OR_ZLIB_WINDOW)
    else:
        remedy = "set the header Accept-Encoding to gzip, deflate, zstd or identity"
        raise NetworkError(f"cannot decode the reply's Content-Encoding {format_value(coding)}; {remedy}")


def has_zlib_or_gzip_header(prefix: bytes) -> bool:
    """Return whether a deflate stream starts with a zlib (RFC 1950) or gzip header. Some servers send neither."""
    is_zlib = prefix[0] & 0x0F == zlib.DEFLATED and int.from_bytes(prefix[:2]) % 31 == 0
    return is_zlib or prefix.startswith(GZIP_MAGIC)


def decompress_zlib(chunks: Iterator[bytes], window_bits: int) -> Iterator[bytes]:
    decompressor = zlib.decompressobj(window_bits)
    try:
        for data in chunks:
            has_pending_output = False
            while data or has_pending_output:
                if decompressor.eof:
                    decompressor = zlib.decompressobj(window_bits)
                output = decompressor.decompress(data, CHUNK_SIZE)
                yield output
                data = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
                has_pending_output = len(output) == CHUNK_SIZE and not decompressor.eof
    except zlib.error as error:
        raise NetworkError(f"the compressed reply is damaged: {error}") from None
    if not decompressor.eof:
        raise NetworkError("the compressed reply is cut short")


def decompress_zstd(chunks: Iterator[bytes]) -> Iterator[bytes]:
    try:
        decompressor = zstd.ZstdDecompressor()
    except ImportError:
        raise NetworkError('cannot decode Content-Encoding "zstd": this Python has no compression.zstd') from None
    try:
        for data in chunks:
            while data or not (decompressor.eof or decompressor.needs_input):
                if decompressor.eof:
                    decompressor = zstd.ZstdDecompressor()
                yield decompressor.decompress(data, CHUNK_SIZE)
                data = decompressor.unused_data if decompressor.eof else b""
    except zstd.ZstdError as error:
        raise NetworkError(f"the compressed reply is damaged: {error}") from None
    if not decompressor.eof:
        raise NetworkError("the compressed reply is cut short")
