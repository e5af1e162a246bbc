"""Carries hints between the processes that share one SQLite file.

Each listens on a Unix socket in a private temporary folder, since a socket's path must be short, and links to it from
beside the store. A newcomer connects to all that it finds. Where that cannot work, polling is all there is.
"""

import asyncio
import contextlib
import logging
import socket
import tempfile
from pathlib import Path

from hames.journal.values import Json, decode, encode
from hames.store.notifications.hub import Notifications

MAX_UNSENT_BYTES = 2**20
MAX_LINE_BYTES = 2**24

log = logging.getLogger("hames.store")


class SocketChannel:
    def __init__(self, notifications: Notifications, folder: Path) -> None:
        self._notifications = notifications
        self._folder = folder
        self._link: Path | None = None
        self._server: asyncio.Server | None = None
        self._peers: dict[str, asyncio.StreamWriter] = {}
        self._conversations: set[asyncio.Task[None]] = set()
        self._outbox: list[tuple[str, Json]] = []

    async def start(self) -> None:
        if not hasattr(socket, "AF_UNIX"):
            return
        try:
            await self._listen()
        except OSError as error:
            log.info("other processes will see this one's work by polling: %s", error)
            return
        self._notifications.forward = self._send_soon
        for link in self._folder.glob("*.hints"):
            if link != self._link:
                await self._connect(link)

    async def close(self) -> None:
        self._notifications.forward = None
        self._send()
        if self._link:
            _remove(self._link)
        if self._server:
            self._server.close()
        for conversation in self._conversations:
            conversation.cancel()
        await asyncio.gather(*self._conversations, return_exceptions=True)

    async def _listen(self) -> None:
        self._folder.mkdir(exist_ok=True)
        private = Path(tempfile.mkdtemp(prefix="hames-"))
        link = self._folder / f"{private.name}.hints"
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(private.rmdir)
            on_failure.callback((private / "s").unlink, missing_ok=True)
            self._server = await asyncio.start_unix_server(self._accept, private / "s", limit=MAX_LINE_BYTES)
            link.symlink_to(private / "s")  # only now, or a newcomer would take this process for dead
            on_failure.pop_all()
        self._link = link

    async def _connect(self, link: Path) -> None:
        assert self._link
        try:
            reader, writer = await asyncio.open_unix_connection(link.readlink(), limit=MAX_LINE_BYTES)
        except (ConnectionRefusedError, FileNotFoundError):
            _remove(link)
        except OSError as error:
            log.info("cannot reach the process at %s: %s", link, error)
        else:
            writer.write(encode(self._link.name) + b"\n")
            self._peers.setdefault(link.name, writer)
            self._accept(reader, writer, link.name)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str | None = None) -> None:
        conversation = asyncio.create_task(self._converse(reader, writer, peer))
        self._conversations.add(conversation)
        conversation.add_done_callback(self._conversations.discard)
        conversation.add_done_callback(lambda _: writer.close())

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str | None) -> None:
        with contextlib.suppress(OSError, ValueError):  # it died, perhaps in the middle of a line
            peer = peer or str(decode(await reader.readline()))
            # Two that start together connect twice. Each reads both connections and writes to one.
            self._peers.setdefault(peer, writer)
            while line := await reader.readline():
                for topic, payload in decode(line):
                    self._notifications.deliver(topic, payload)
        if peer and self._peers.get(peer) is writer:
            del self._peers[peer]

    def _send_soon(self, topic: str, payload: Json) -> None:
        if self._peers:
            if not self._outbox:
                asyncio.get_running_loop().call_soon(self._send)
            self._outbox.append((topic, payload))

    def _send(self) -> None:
        if not self._outbox:
            return
        line, self._outbox = encode(self._outbox) + b"\n", []
        for writer in self._peers.values():
            # A peer that does not read loses hints, and slows nobody.
            if not writer.is_closing() and writer.transport.get_write_buffer_size() < MAX_UNSENT_BYTES:
                writer.write(line)


def _remove(link: Path) -> None:
    with contextlib.suppress(OSError):
        target = link.readlink()
        link.unlink()
        if target.is_socket():
            target.unlink()
        target.parent.rmdir()
