"""Embeds texts for search by meaning. If that is not possible, callers use keywords only and record the reason."""

import asyncio
import functools
import logging
import threading
from collections.abc import Callable, Sequence

from hames.kernel.host import Host

log = logging.getLogger("hames.agents")

MAX_CHARS = 2000  # This is more than the model reads.
LOAD_WAIT_S = 60
_NO_EXTRA = "the memory extra is not installed"
_loading = threading.Lock()


class NoVectors(Exception):
    """Search by meaning is not available. The message says why."""


async def embed(host: Host, texts: Sequence[str]) -> list[bytes]:
    loop = asyncio.get_running_loop()
    try:
        model = await asyncio.wait_for(loop.run_in_executor(host.threads["io"].executor, _load_once), LOAD_WAIT_S)
    except TimeoutError:
        model = f"the embedding model has not loaded within {LOAD_WAIT_S} s"
    if isinstance(model, str):
        if model != _NO_EXTRA:
            host.store.notifications.alert("vectors_unavailable", "warning", "memory", model)
        raise NoVectors(model)
    return await loop.run_in_executor(host.threads["cpu"].executor, lambda: [model(text[:MAX_CHARS]) for text in texts])


async def embed_query(host: Host, text: str, *, enabled: bool) -> bytes:
    if not enabled:
        raise NoVectors("context.vectors is off")
    if not _is_latin(text):
        raise NoVectors("the embedding model does not read this script")
    return (await embed(host, [text]))[0]


def _is_latin(text: str) -> bool:
    """The model was trained on English, so it gives similar vectors for any two texts in Chinese, for example."""
    letters = [char for char in text[:MAX_CHARS] if char.isalpha()]
    return sum(char < "\u0250" for char in letters) > 0.7 * len(letters)


def _load_once() -> Callable[[str], bytes] | str:
    with _loading:
        return _load()


@functools.cache
def _load() -> Callable[[str], bytes] | str:
    """Return the model, or the reason why it cannot be loaded. All runs in a process share the result."""
    try:
        from hames.retrieval.embedder import load_embedder

        return load_embedder()
    except ModuleNotFoundError:
        return _NO_EXTRA
    except Exception as error:
        reason = f"the embedding model cannot be loaded ({type(error).__name__}: {str(error)[:200]})"
        log.warning("%s; searching by keywords only", reason)
        return reason
