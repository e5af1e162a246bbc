"""Resolves a model's name to its endpoint and its fallback endpoints. To add a provider, extend `_open`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from hames.definitions.models import ModelSpec, fallback_chain
from hames.embedded.job import DEFAULTS, Work, suited_to
from hames.embedded.processes import EmbeddedModels
from hames.errors import UsageError
from hames.kernel.host import Host
from hames.kernel.scope import Scope
from hames.models.endpoint import ModelEndpoint
from hames.models.provider import ProviderClient

DEFAULT = "default"


class GivenModel(Protocol):
    """A model that is a Python object, not an entry of hames.toml."""

    spec: ModelSpec
    _stand_in: ProviderClient | None  # A scripted model answers in place of the provider that its spec names.

    @property
    def fallback(self) -> "GivenModel | None": ...


class ModelRouter:
    """Each process has one router, so that its runs share connections, rate limits and circuit breakers."""

    def __init__(
        self, host: Host, entries: Mapping[str, ModelSpec], folder: Path, given: Mapping[str, GivenModel] | None = None
    ) -> None:
        self._host = host
        self._folder = folder
        self._specs = dict(entries)
        self._stand_ins: dict[str, ProviderClient | None] = {}
        self._endpoints: dict[tuple[str, str], ModelEndpoint] = {}  # Keyed by entry name and model.
        self._generated_names: dict[tuple[str, str, int], str] = {}
        self._opened: list[ProviderClient] = []
        self._embedded = EmbeddedModels()
        for name, model in (given or {}).items():
            self._specs[name], self._stand_ins[name] = self._spec_with_fallback(model), model._stand_in

    async def close(self) -> None:
        for provider in self._opened:
            await provider.close()
        await self._embedded.close()

    def names(self) -> set[str]:
        return {name for name in self._specs if "#" not in name}

    def name_of(self, given: GivenModel, stem: str | None = None) -> str:
        """Register a model under a unique name. The part after `#` depends on call order, so steps never record it."""
        spec = self._spec_with_fallback(given)
        identity = stem or spec.model, repr(dict(spec)), id(given._stand_in)
        if identity not in self._generated_names:
            name = self._generated_names[identity] = f"{identity[0]}#{len(self._generated_names) + 1}"
            self._specs[name], self._stand_ins[name] = spec, given._stand_in
        return self._generated_names[identity]

    def spec(self, model: str | None) -> ModelSpec:
        if (name := model or DEFAULT) not in self._specs:
            known = ", ".join(sorted(self.names()))
            raise UsageError(f"unknown model {name!r}; there are {known}", code="unknown_model")
        return self._specs[name]

    def chain(self, model: str | None, work: Work) -> list[ModelEndpoint]:
        """Return an entry's endpoint and its fallbacks. `suited_to` picks the embedded model for this kind of work."""
        self.spec(model)
        names = fallback_chain(self._specs, model or DEFAULT)
        if work not in ("chat", "vision") and any(map(self._stand_ins.get, names)):
            raise UsageError(f"a scripted model gives no {work}; name an entry of hames.toml for it")
        return [self._endpoint(name, suited_to(work, self._specs[name], was_named=model is not None)) for name in names]

    def slot(
        self, scope: Scope, model: str | None, work: Work
    ) -> Callable[[], AbstractAsyncContextManager[None]] | None:
        """Return the slot that a step holds to use an embedded model. An unknown name fails later, in the step."""
        spec = self._specs.get(model or DEFAULT)
        return self._embedded.slot(scope, suited_to(work, spec, was_named=model is not None)) if spec else None

    async def embedded_url(self, spec: ModelSpec, work: Work) -> str | None:
        """Start the embedded server for this work and return its URL, or return None if the model is not embedded."""
        if spec.provider != "local":
            return None
        return await self._embedded.endpoint(spec, self._folder, DEFAULTS[work][0])

    def _spec_with_fallback(self, given: GivenModel) -> ModelSpec:
        if given.fallback is None:
            return given.spec
        return given.spec.model_copy(update={"fallback": self.name_of(given.fallback)})

    def _endpoint(self, name: str, spec: ModelSpec) -> ModelEndpoint:
        if (name, spec.model) not in self._endpoints:
            if (provider := self._stand_ins.get(name)) is None:
                self._opened.append(provider := self._open(spec))
            self._endpoints[name, spec.model] = ModelEndpoint(self._host, name.partition("#")[0], spec, provider)
        return self._endpoints[name, spec.model]

    def _open(self, spec: ModelSpec) -> ProviderClient:
        """Providers are imported here, because importing aiohttp alone would slow down every command."""
        if spec.provider in ("openai", "local"):
            from hames.models.providers.chat import ChatClient

            embedded = (lambda: self._embedded.endpoint(spec, self._folder)) if spec.provider == "local" else None
            return ChatClient(spec, self._host.clock, embedded)
        from hames.models.providers.adapter import Adapter

        return Adapter(spec, self._host.clock)
