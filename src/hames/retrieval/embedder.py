"""Turns texts into vectors, with the embedded English model or an entry of `[models]`."""

import asyncio
import functools
import hashlib
import importlib.util
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from hames.errors import HamesError, ModelError
from hames.journal.values import encode
from hames.kernel.host import Host
from hames.kernel.steps import Attempt
from hames.models.media.calls import MediaModels, read_vectors
from hames.models.pipeline import ModelPipeline
from hames.retrieval.requests import patience_s, post_to_model

ENGLISH_MODEL = "Xenova/all-MiniLM-L6-v2"
ENGLISH_MAX_TOKENS = 256
MAX_CHARS = 3000  # No passage of a document is longer. Of a longer message, only keywords cover the rest.
CACHED_TEXTS = 4096
TEXTS_AT_ONCE = 32
LOAD_WAIT_S = 60
NO_EXTRA = "the memory extra is not installed"
SAMPLE = "A sample."
_PASSING = ("throttled", "timeout", "unreachable")  # These say nothing about the text.

log = logging.getLogger("hames.retrieval")
_loading = threading.Lock()


class NoVectors(Exception):
    """Search by meaning is not available. The message says why."""


class Embedder:
    def __init__(self, host: Host, models: ModelPipeline, entry: str | None) -> None:
        self._host = host
        self._models = models
        self._entry = entry
        self._cache: dict[bytes, bytes] = {}

    def name_for(self, vector: bytes) -> str:
        """Tells this model's vectors from all others. Its length counts, since a server may swap its model."""
        model = self._models.router.chain(self._entry, "text embedding")[0].origin if self._entry else ENGLISH_MODEL
        return f"{model}:{len(vector)}"

    def reads(self, text: str) -> bool:
        """The English model gives similar vectors for any two texts in Chinese, for example."""
        if self._entry or text.isascii():
            return bool(text.strip())
        letters = [char for char in text[:MAX_CHARS] if char.isalpha()]
        return sum(char < "\u0250" for char in letters) > 0.7 * len(letters)

    async def embed(self, texts: Sequence[str], attempt: Attempt | None = None) -> list[bytes]:
        """With an `attempt`, the call counts toward that step's usage and budget."""
        clipped = [text[:MAX_CHARS] for text in texts]
        keys = [hashlib.sha256(encode(text)).digest() for text in clipped]
        known = {key: self._cache[key] for key in keys if key in self._cache}
        missing = [(key, text) for key, text in dict(zip(keys, clipped, strict=True)).items() if key not in known]
        for start in range(0, len(missing), TEXTS_AT_ONCE):
            batch = dict(missing[start : start + TEXTS_AT_ONCE])
            made = dict(zip(batch, await self._make(list(batch.values()), attempt), strict=True))
            known |= made
            self._cache |= made
            while len(self._cache) > CACHED_TEXTS:
                del self._cache[next(iter(self._cache))]
        return [known[key] for key in keys]

    async def embed_promptly(self, texts: Sequence[str], attempt: Attempt | None = None) -> list[bytes]:
        """For a search, which is better done by keywords than late."""
        try:
            async with self._host.clock.timeout(patience_s(self._models, self._entry) if self._entry else None):
                return await self.embed(texts, attempt)
        except TimeoutError:
            reason = f"the embedding model {self._entry!r} gave no reply in time"
            log.warning("%s; searching by keywords only", reason)
            self._host.store.notifications.alert("vectors_unavailable", "warning", "memory", reason)
            raise NoVectors(reason) from None

    async def embed_accepted(self, texts: Sequence[str]) -> list[bytes | None]:
        """Gives None for a text that the model refuses while it accepts others, so that one text blocks no more."""
        try:
            return list(await self.embed(texts))
        except NoVectors as reason:
            if not isinstance(cause := reason.__cause__, ModelError) or cause.code in _PASSING:
                raise
        await self._make([SAMPLE], None)  # This raises if the model refuses everything.
        if (half := len(texts) // 2) == 0:
            return [None]
        return [*await self.embed_accepted(texts[:half]), *await self.embed_accepted(texts[half:])]

    async def _make(self, texts: list[str], attempt: Attempt | None) -> list[bytes]:
        if importlib.util.find_spec("numpy") is None:
            raise NoVectors(NO_EXTRA)
        try:
            return await (self._ask(self._entry, texts, attempt) if self._entry else self._run_english(texts))
        except NoVectors as reason:
            if str(reason) != NO_EXTRA:
                self._host.store.notifications.alert("vectors_unavailable", "warning", "memory", str(reason))
            raise

    async def _ask(self, entry: str, texts: list[str], attempt: Attempt | None) -> list[bytes]:
        from hames.retrieval.vectors import compress

        try:
            if attempt:
                return list(map(compress, await MediaModels(self._models).embed(attempt, texts, entry)))
            read = functools.partial(read_vectors, len(texts))
            found, _ = await post_to_model(self._host, self._models, entry, "/embeddings", {"input": texts}, read)
        except HamesError as error:
            if attempt and not isinstance(error, ModelError):  # A spent budget must stop the step.
                raise
            raise NoVectors(f"the embedding model {entry!r} failed: {error.message}") from error
        return list(map(compress, found))

    async def _run_english(self, texts: list[str]) -> list[bytes]:
        loop, threads = asyncio.get_running_loop(), self._host.threads
        try:
            model = await asyncio.wait_for(loop.run_in_executor(threads["io"].executor, _load_once), LOAD_WAIT_S)
        except TimeoutError:
            model = f"the embedding model has not loaded within {LOAD_WAIT_S} s"
        if isinstance(model, str):
            raise NoVectors(model)
        return await loop.run_in_executor(threads["cpu"].executor, lambda: list(map(model, texts)))


def _load_once() -> Callable[[str], bytes] | str:
    with _loading:
        return _load()


@functools.cache
def _load() -> Callable[[str], bytes] | str:
    """Return the English model, or the reason why it cannot be loaded. All runs in a process share the result."""
    try:
        from hames.embedded.sentences import SentenceModel
        from hames.retrieval.vectors import compress

        files = _fetch("onnx/model_quantized.onnx"), _fetch("tokenizer.json")
        # More threads would busy-wait and compete with the worker for the CPU.
        model = SentenceModel(*files, threads=1, max_tokens=ENGLISH_MAX_TOKENS)
    except ModuleNotFoundError:
        return NO_EXTRA
    except Exception as error:
        reason = f"the embedding model cannot be loaded ({type(error).__name__}: {str(error)[:200]})"
        log.warning("%s; searching by keywords only", reason)
        return reason
    return lambda text: compress(model.embed(text))


def _fetch(name: str) -> Path:
    from hames.embedded.cache import cache_folder
    from hames.embedded.sources import find_file

    return find_file(f"{ENGLISH_MODEL}/{name}", cache_folder(), log.info, lambda _: ())
