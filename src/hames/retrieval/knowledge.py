"""A knowledge base: a folder of documents, and the index that follows it.

- Only a file whose content has changed is split again, and only its changed passages are embedded again.
- Each file is committed by itself, so an interrupted pass loses nothing, and two processes may index at once.
- Each base has its own collection. A caller who may not search a base never has its passages ranked.
- The collection's name covers the base's folder and its readers. So a process with older settings never serves what
  was indexed under a stricter rule.
- A base leaves out the folder of any restricted base inside it.
"""

import asyncio
import hashlib
import logging
import math
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from hames.errors import Forbidden, HamesError, ModelError, NotFound, StepError, UsageError
from hames.journal.values import Json, JsonObject, encode
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.retrieval import splitting
from hames.retrieval.documents import READERS, Unreadable, read_document
from hames.retrieval.embedder import NO_EXTRA, NoVectors
from hames.retrieval.engine import Query, Retrieval
from hames.retrieval.results import Found, IndexReport, Unread
from hames.store.search.collections import Collection, Owner, PassageRow
from hames.tools.untrusted import add_mark

MAX_FILE_BYTES = 100 * 2**20
MAX_FOUND = 100
MAX_QUERY_CHARS = 10_000
PROGRESS_EVERY_S = 1
WATCH_EVERY_S = 2
WATCH_SHARE = 0.05  # The most of its time that a server spends looking for changes in a large folder.
LEASE_S = 30
REFUSED = "the embedding model refuses a part of it, which only keywords find"

log = logging.getLogger("hames.retrieval")


@dataclass(slots=True)
class Listing:
    stamps: dict[str, list[int]] = field(default_factory=dict)  # Each document's size and times.
    skipped: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # Files and folders that could not be looked at.


class Knowledge:
    def __init__(self, retrieval: Retrieval, name: str) -> None:
        if name not in (bases := retrieval.settings.knowledge):
            raise NotFound(f"there is no knowledge base {name!r}")
        self.name = name
        self.settings = bases[name]
        self._retrieval = retrieval
        folders = {other: (retrieval.folder / Path(base.path).expanduser()).resolve() for other, base in bases.items()}
        self._folder = folder = folders[name]
        restricted = (folders[other] for other, base in bases.items() if base.is_restricted)
        self._left_out = sorted(each for each in restricted if each != folder and each.is_relative_to(folder))
        rule = [
            self.settings.model_dump(exclude={"description"}),
            [str(each.relative_to(folder)) for each in self._left_out],
        ]
        self._owner = Owner("knowledge", name=f"{name} {hashlib.sha256(encode(rule)).hexdigest()[:16]}")

    def admits(self, tenant: str, may: Callable[[str], bool]) -> bool:
        tenants, permission = self.settings.tenants, self.settings.permission
        return (tenants is None or tenant in tenants) and (permission is None or may(permission))

    def require(self, tenant: str, may: Callable[[str], bool]) -> None:
        if not self.admits(tenant, lambda _: True):
            raise NotFound(f"there is no knowledge base {self.name!r}")
        if not self.admits(tenant, may):
            raise Forbidden(f"searching {self.name} needs the permission {self.settings.permission}")

    async def index(
        self, progress: Callable[[IndexReport], object] = lambda _: None, wait_s: float = math.inf
    ) -> IndexReport:
        """After `wait_s` the report is not `done`, and another call goes on from there."""
        clock = self._retrieval.host.clock
        deadline = clock.now() + wait_s
        collection, report = await self._follow_folder(progress, deadline)
        await collection.delete_others(f"{self.name} ")
        report["to_embed"] = await collection.count_to_embed()
        try:
            while report["passages"]:
                progress(report)
                is_embedded = await self._retrieval.embed(collection, PROGRESS_EVERY_S)
                report["to_embed"] = await collection.count_to_embed()
                if is_embedded and not report["to_embed"]:
                    break
                if clock.now() > deadline:
                    return report
        except NoVectors as reason:
            if str(reason) != NO_EXTRA:
                message = f"{self.name} is indexed for keywords only: {reason}"
                raise ModelError(message, code="vectors_unavailable", details={"report": report}) from reason
        if self._retrieval.settings.retrieval.model:
            refused = dict.fromkeys(data["fields"]["source"] for data in await collection.never_embedded())
            report["unreadable"] += [Unread(source=source, reason=REFUSED) for source in refused]
        return report | {"done": report["checked"] == report["files"]}

    async def search(self, text: str, limit: int, attempt: Attempt | None = None) -> list[tuple[float, Found]]:
        """Scores and passages, best first. A process's first search brings the index up to date."""
        if not (isinstance(text, str) and len(text) <= MAX_QUERY_CHARS):
            raise UsageError(f"search takes a text of up to {MAX_QUERY_CHARS:,} characters")
        if not (type(limit) is int and 0 < limit <= MAX_FOUND):
            raise UsageError(f"search takes a limit from 1 to {MAX_FOUND}")
        collection = await self._retrieval.open(self._owner)
        if not collection or self._owner not in self._retrieval.followed:
            if collection and not self._folder.is_dir():  # A worker on another machine may have only the index.
                log.warning(
                    "the folder %s is missing, so %s is searched as it was last indexed", self._folder, self.name
                )
                self._retrieval.followed.add(self._owner)
            else:
                collection, report = await self._follow_folder(lambda _: None, math.inf)
                _log_unreadable(self.name, report["unreadable"])
        if not (text.strip() and collection.state.size):
            return []
        scores = (await self._retrieval.rank(collection, Query(text, limit, attempt))).scores
        stored = await collection.read(scores)
        found = {number: cast(Found, data["fields"] | {"knowledge": self.name}) for number, data in stored.items()}
        return [(score, found[number]) for number, score in scores.items() if number in found]

    async def keep_current(self) -> None:
        """Index the folder whenever it changes, until its settings do. One process at a time does this."""
        host = self._retrieval.host
        me, indexed, reported = host.token(), None, list[Unread]()

        def take_lease(held: Json) -> tuple[Json, bool]:
            is_mine = held is None or held[0] == me or held[1] < host.clock.now()
            return [me, host.clock.now() + LEASE_S] if is_mine else held, is_mine

        while self._is_current():
            pause_s: float = LEASE_S
            try:
                began_at = host.clock.now()
                listing = await asyncio.to_thread(_list_folder, self.name, self._folder, self._left_out)
                pause_s = max(WATCH_EVERY_S, (host.clock.now() - began_at) / WATCH_SHARE)
                if listing != indexed and await host.store.shared.update(f"indexer:{self.name}", take_lease, LEASE_S):
                    report = await self.index(wait_s=LEASE_S / 2)
                    _log_unreadable(self.name, [each for each in report["unreadable"] if each not in reported])
                    indexed, reported = listing if report["done"] else None, report["unreadable"]
            except HamesError as error:
                log.warning("cannot keep the knowledge base %s current: %s", self.name, error.message)
                pause_s = LEASE_S
            await host.clock.sleep(pause_s)

    def _is_current(self) -> bool:
        retrieval = self._retrieval
        return self.name in retrieval.settings.knowledge and Knowledge(retrieval, self.name)._owner == self._owner

    async def _follow_folder(
        self, progress: Callable[[IndexReport], object], deadline: float
    ) -> tuple[Collection, IndexReport]:
        """Make the passages and their terms match the folder."""
        async with self._retrieval.indexing[self.name]:
            listing = await asyncio.to_thread(_list_folder, self.name, self._folder, self._left_out)
            collection = await self._retrieval.open(self._owner, create=True)
            assert collection  # Only a thread's collection can lack its owner.
            known = await collection.sources()
            unseen = tuple(f"{path}/" for path in listing.failures)
            gone = [path for path in known if path not in listing.stamps and not f"{path}/".startswith(unseen)]
            for path in gone:
                await collection.delete_sources([path])
            report = IndexReport(
                files=len(listing.stamps),
                checked=0,
                indexed=0,
                removed=len(gone),
                passages=collection.state.size,
                to_embed=0,
                unreadable=[Unread(source=path, reason=reason) for path, reason in listing.failures.items()],
                skipped=listing.skipped,
                done=False,
            )
            for path, stamp in listing.stamps.items():
                state = known.get(path) or {}
                if state.get("stamp") != stamp:
                    state, is_new = await self._index_file(collection, path, stamp, state)
                    report["indexed"] += is_new and not state["problem"]
                    report["passages"] = collection.state.size
                    progress(report)
                if state["problem"]:
                    report["unreadable"].append(Unread(source=path, reason=state["problem"]))
                report["checked"] += 1
                if report["indexed"] and self._retrieval.host.clock.now() > deadline:
                    break
            self._retrieval.followed.add(self._owner)
        return collection, report

    async def _index_file(
        self, collection: Collection, path: str, stamp: list[int], old: JsonObject
    ) -> tuple[JsonObject, bool]:
        """The file's new state, and whether its content has changed."""

        def read() -> tuple[JsonObject, list[PassageRow] | None]:
            data = (self._folder / path).read_bytes()
            state = {"stamp": stamp, "digest": f"{splitting.VERSION}:{hashlib.sha256(data).hexdigest()}"}
            if state["digest"] == old.get("digest"):
                return old | state, None
            try:
                passages = splitting.split(path, read_document(Path(path).suffix.lower(), data))
            except Unreadable as problem:
                return state | {"problem": str(problem)}, []
            rows = [passage.to_row(number) for number, passage in enumerate(passages)]
            return state | {"problem": None if rows else "it has no text"}, rows

        try:
            state, rows = await asyncio.to_thread(read)
        except (OSError, UsageError) as error:  # These may pass while the file stays as it is, so they are not stored.
            return {"problem": str(error)}, False
        await (collection.update_source(path, state) if rows is None else collection.put_source(path, rows, state))
        return state, rows is not None


async def keep_all_current(retrieval: Retrieval) -> None:
    """Watch every knowledge base, including those that a reload of hames.toml adds or changes."""
    watchers: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as group:
        while True:
            for name in retrieval.settings.knowledge:
                if name not in watchers or watchers[name].done():
                    watchers[name] = group.create_task(Knowledge(retrieval, name).keep_current())
            await retrieval.host.clock.sleep(WATCH_EVERY_S)


async def search_in_step(
    retrieval: Retrieval, attempt: Attempt, names: Sequence[str], text: str, limit: int
) -> list[Found]:
    """The best passages of these bases. If there are several, each id begins with its base's name."""
    run, found = attempt.run, list[tuple[float, Found]]()
    for name in names:
        try:
            knowledge = Knowledge(retrieval, name)
            knowledge.require(run.record.tenant, run.may)
            passages = await knowledge.search(run.secrets.redact(text), limit, attempt)
        except UsageError as error:
            raise StepError(error.message, code=error.code) from None
        prefix = f"{name}/" if len(names) > 1 else ""
        found += [(score, passage | {"id": prefix + passage["id"]}) for score, passage in passages]
    return [passage for _, passage in sorted(found, key=lambda each: -each[0])[:limit]]


async def search_step(
    retrieval: Retrieval,
    scope: Scope,
    step_name: str,
    name: str,
    text: str,
    limit: int,
    *,
    timeout_s: float | None = None,
    retries: int | None = None,
) -> list[Found]:
    """A search by a workflow, as a recorded step."""
    if (settings := retrieval.settings.knowledge.get(name)) and settings.untrusted:
        add_mark(scope, {"tool": "search_knowledge", "was_read": False})
    step = Step(
        "knowledge",
        {"knowledge": name, "query": text, "limit": limit},
        lambda attempt: search_in_step(retrieval, attempt, [name], text, limit),
        timeout_s=timeout_s,
        retries=retries or 0,
    )
    found: list[Found] = await scope.step(step_name, step)
    return found


def _list_folder(name: str, folder: Path, left_out: Sequence[Path]) -> Listing:
    """Hidden files, Word's lock files and links to folders are left out."""
    if not (folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)):
        raise UsageError(f"the knowledge base {name} needs the folder {folder}, which is missing or cannot be read")
    listing, root = Listing(), folder.resolve()

    def is_own(file: Path) -> bool:
        return file.is_relative_to(root) and not any(map(file.is_relative_to, left_out))

    def note_failure(error: OSError) -> None:
        listing.failures[Path(error.filename).relative_to(root).as_posix()] = error.strerror or str(error)

    for parent, folders, files in os.walk(root, onerror=note_failure):
        folders[:] = sorted(each for each in folders if not (each.startswith(".") or Path(parent, each) in left_out))
        for file in (Path(parent, each) for each in sorted(files) if not each.startswith((".", "~$"))):
            path = file.relative_to(root).as_posix()
            try:
                facts = file.stat()
            except OSError as error:
                note_failure(error)
                continue
            if file.suffix.lower() not in READERS or not stat.S_ISREG(facts.st_mode):
                listing.skipped.append(path)
            elif file.is_symlink() and not is_own(file.resolve()):
                listing.failures[path] = "it is a link to a file outside the folder"
            elif facts.st_size > MAX_FILE_BYTES:
                listing.failures[path] = f"it is over the limit of {MAX_FILE_BYTES // 2**20} MiB"
            else:
                listing.stamps[path] = [splitting.VERSION, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns]
    return listing


def _log_unreadable(name: str, unreadable: Sequence[Unread]) -> None:
    for each in unreadable:
        log.warning("the knowledge base %s lacks %s: %s", name, each["source"], each["reason"])
