"""Carries notifications between the processes that share one SQLite file.

Each process listens on a Unix socket in a private temporary folder, since a socket's path must be short, and puts a
link to it beside the store. A new process connects to every link. Where sockets do not work, processes only poll.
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
        self._readers: set[asyncio.Task[None]] = set()
        self._unsent: list[tuple[str, Json]] = []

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
        for task in self._readers:
            task.cancel()
        await asyncio.gather(*self._readers, return_exceptions=True)

    async def _listen(self) -> None:
        self._folder.mkdir(exist_ok=True)
        private = Path(tempfile.mkdtemp(prefix="hames-"))
        link = self._folder / f"{private.name}.hints"
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(private.rmdir)
            on_failure.callback((private / "s").unlink, missing_ok=True)
            self._server = await asyncio.start_unix_server(self._accept, private / "s", limit=MAX_LINE_BYTES)
            link.symlink_to(private / "s")  # Link only after listening, or a new process would think this one is dead.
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
        task = asyncio.create_task(self._read_from_peer(reader, writer, peer))
        self._readers.add(task)
        task.add_done_callback(self._readers.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _read_from_peer(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str | None
    ) -> None:
        with contextlib.suppress(OSError, ValueError):  # The peer died, perhaps in the middle of a line.
            peer = peer or str(decode(await reader.readline()))
            # Two processes that start together connect twice. Each reads both connections and writes to one.
            self._peers.setdefault(peer, writer)
            while line := await reader.readline():
                for topic, payload in decode(line):
                    self._notifications.deliver(topic, payload)
        if peer and self._peers.get(peer) is writer:
            del self._peers[peer]

    def _send_soon(self, topic: str, payload: Json) -> None:
        if self._peers:
            if not self._unsent:
                asyncio.get_running_loop().call_soon(self._send)
            self._unsent.append((topic, payload))

    def _send(self) -> None:
        if not self._unsent:
            return
        line, self._unsent = encode(self._unsent) + b"\n", []
        for writer in self._peers.values():
            # A peer that does not read loses notifications, so that it cannot slow this process down.
            if not writer.is_closing() and writer.transport.get_write_buffer_size() < MAX_UNSENT_BYTES:
                writer.write(line)


def _remove(link: Path) -> None:
    with contextlib.suppress(OSError):
        target = link.readlink()
        link.unlink()
        if target.is_socket():
            target.unlink()
        target.parent.rmdir()
