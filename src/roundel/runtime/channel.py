"""Authenticated connections that carry bounded JSON messages and file descriptors.

They are Unix sockets in the abstract namespace, which any local user can connect to. So both
ends prove that they know the job's secret, and nothing is parsed until they have:

    listener -> caller   a nonce
    caller -> listener   a nonce, and HMAC(secret, "caller" + both nonces)
    listener -> caller   HMAC(secret, "listener" + both nonces)
"""

import array
import contextlib
import errno
import hmac
import json
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from roundel.runtime.descriptors import close_all

MAX_MESSAGE_BYTES = 64 * 1024
MAX_DESCRIPTORS = 253  # The kernel's limit for one message.
_NONCE_BYTES = 32
_PROOF_BYTES = 32
_CALL_ATTEMPTS = 10

Message = dict[str, Any]


class WrongSecretError(ConnectionError):
    """The two ends do not share a secret."""


class Channel:
    """One end of a connection whose other end has proved the secret."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._owner = os.getpid()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(
        self,
        message: Mapping[str, object],
        descriptors: Sequence[int] = (),
        cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        data = json.dumps(message).encode()
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"A control message has {len(data)} bytes; {MAX_MESSAGE_BYTES} fit.")
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        while True:
            try:
                self._socket.sendmsg([data], rights if descriptors else [], socket.MSG_NOSIGNAL)
                return
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:
                    raise
            if cancelled():
                raise ConnectionAbortedError("the message was cancelled")
            # The kernel limits a user's descriptors in flight, and a large job exceeds that.
            # No event tells when other ranks have taken theirs.
            time.sleep(0.002)

    def receive(self) -> tuple[Message, list[int]]:
        """The next message and its descriptors, which the caller then owns.

        Raises ConnectionError if the other end has closed or has sent something malformed.
        """
        rights = array.array("i")
        data, ancillary, flags, _ = self._socket.recvmsg(
            MAX_MESSAGE_BYTES,
            socket.CMSG_SPACE(MAX_DESCRIPTORS * rights.itemsize),
            socket.MSG_CMSG_CLOEXEC,
        )
        for _, _, payload in ancillary:
            rights.frombytes(payload)
        try:
            return _decode(data, flags), list(rights)
        except BaseException:
            close_all(rights)
            raise

    def close(self) -> None:
        """End the connection. In a forked child, drop only the child's reference to it."""
        if os.getpid() == self._owner:
            # Takes effect at once, even while some child still holds the descriptor.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def listen(address: str) -> socket.socket:
    """A non-blocking listener. Wrap whatever it accepts in a `Stranger`."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind("\0" + address)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


class Stranger:
    """An accepted connection that has been challenged. None of its methods blocks."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._nonce = os.urandom(_NONCE_BYTES)
        connection.setblocking(False)
        # If the caller has gone already, the socket is readable and `admit` finds that out.
        with contextlib.suppress(OSError):
            connection.send(self._nonce, socket.MSG_NOSIGNAL)

    def fileno(self) -> int:
        return self._socket.fileno()

    def admit(self, secret: bytes) -> Channel | None:
        """Judge the answer, once the socket is readable. A wrong one closes the connection."""
        with contextlib.suppress(OSError):
            answer = self._socket.recv(_NONCE_BYTES + _PROOF_BYTES + 1)
            nonces = self._nonce + answer[:_NONCE_BYTES]
            if hmac.compare_digest(answer[_NONCE_BYTES:], _proof(secret, b"caller", nonces)):
                self._socket.send(_proof(secret, b"listener", nonces), socket.MSG_NOSIGNAL)
                return Channel(self._socket)
            self._socket.send(b"no", socket.MSG_NOSIGNAL)
        self.close()
        return None

    def close(self) -> None:
        self._socket.close()


def call(address: str, secret: bytes) -> Channel:
    """Connect to the listener at `address`. The channel blocks."""
    # A listener that is crowded with strangers hangs up on the oldest, which may be us.
    for _ in range(_CALL_ATTEMPTS - 1):
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            return _call_once(address, secret)
    return _call_once(address, secret)


def _call_once(address: str, secret: bytes) -> Channel:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.setblocking(True)  # Whatever the program gave socket.setdefaulttimeout.
        connection.connect("\0" + address)
        ours = os.urandom(_NONCE_BYTES)
        nonces = connection.recv(_NONCE_BYTES) + ours
        connection.send(ours + _proof(secret, b"caller", nonces), socket.MSG_NOSIGNAL)
        answer = connection.recv(_PROOF_BYTES + 1)
        if not answer:
            raise ConnectionResetError("the connection was closed")
        if not hmac.compare_digest(answer, _proof(secret, b"listener", nonces)):
            raise WrongSecretError("the secrets differ")
    except BaseException:
        connection.close()
        raise
    return Channel(connection)


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")


def _decode(data: bytes, flags: int) -> Message:
    if flags & socket.MSG_CTRUNC:
        raise ConnectionError("this process has too many open files; raise `ulimit -n`")
    if not data:
        raise ConnectionError("the connection was closed")
    if not flags & socket.MSG_TRUNC:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(message := json.loads(data), dict):
                return message
    raise ConnectionError("a message was malformed")
