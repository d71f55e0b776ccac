"""A receive-only WebSocket client (RFC 6455), for reading the output of `pods/exec`."""

import base64
import os
from collections.abc import Iterator
from io import BufferedIOBase

from markov_ext.http_client.connection import Reply
from markov_ext.http_client.errors import WIRE_ERRORS, describe_network_error

CLOSE_OPCODE = 8
PING_OPCODE = 9
PONG_OPCODE = 10
OPCODE_MASK = 0x0F
FIN_BIT = 0x80  # in the first byte of a frame
MASK_BIT = 0x80  # in the second byte of a frame


def build_upgrade_headers(protocol: str) -> dict[str, str]:
    return {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
        "Sec-WebSocket-Protocol": protocol,
    }


def read_exact_bytes(reader: BufferedIOBase, size: int) -> bytes:
    data = reader.read(size)
    if len(data) < size:
        raise ConnectionError("the connection closed before the end of the output")
    return data


def build_pong_frame(payload: bytes) -> bytes:
    mask = os.urandom(4)
    masked_payload = bytes(byte ^ mask[index % 4] for index, byte in enumerate(payload))
    return bytes([FIN_BIT | PONG_OPCODE, MASK_BIT | len(payload)]) + mask + masked_payload


def iterate_messages(reply: Reply) -> Iterator[bytes]:
    """Yield the server's messages until it sends a close frame."""
    sock, reader = reply.get_upgraded_socket()
    message = b""
    try:
        while True:
            flags, size = read_exact_bytes(reader, 2)
            if size >= 126:  # an extended length of 16 or 64 bits follows
                size = int.from_bytes(read_exact_bytes(reader, 2 if size == 126 else 8), "big")
            opcode = flags & OPCODE_MASK
            payload = read_exact_bytes(reader, size)
            if opcode == CLOSE_OPCODE:
                return
            if opcode == PING_OPCODE:
                sock.sendall(build_pong_frame(payload))
            elif opcode != PONG_OPCODE:
                message += payload
                if flags & FIN_BIT:
                    yield message
                    message = b""
    except WIRE_ERRORS as error:
        raise describe_network_error(error, reply.connection.description, reply.connection.timeout) from error
