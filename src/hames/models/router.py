"""From a model's name to its endpoint and those of its fallbacks. To add a provider, extend `_open`."""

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
from hames.models.provider import Provider

DEFAULT = "default"


class GivenModel(Protocol):
    """A model that is a Python object, not an entry of hames.toml."""

    spec: ModelSpec
    _stand_in: Provider | None  # A scripted model answers in place of the provider that its spec names.

    @property
    def fallback(self) -> "GivenModel | None": ...


class ModelRouter:
    """A process has one, so that its runs share connections, rate limits and breakers."""

    def __init__(
        self, host: Host, entries: Mapping[str, ModelSpec], folder: Path, given: Mapping[str, GivenModel] | None = None
    ) -> None:
        self._host = host
        self._folder = folder
        self._specs = dict(entries)
        self._stand_ins: dict[str, Provider | None] = {}
        self._endpoints: dict[tuple[str, str], ModelEndpoint] = {}  # By the entry's name and its model.
        self._generated_names: dict[tuple[str, str, int], str] = {}
        self._opened: list[Provider] = []
        self._embedded = EmbeddedModels()
        for name, model in (given or {}).items():
            self._specs[name], self._stand_ins[name] = self._linked(model), model._stand_in

    async def close(self) -> None:
        for provider in self._opened:
            await provider.close()
        await self._embedded.close()

    def names(self) -> set[str]:
        return {name for name in self._specs if "#" not in name}

    def name_of(self, given: GivenModel, stem: str | None = None) -> str:
        """Add a model under a name of its own. What follows `#` depends on the order of use, so no request holds it."""
        spec = self._linked(given)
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
        """An entry and its fallbacks. With none named, an embedded default gives way to the model for this work."""
        self.spec(model)
        names = fallback_chain(self._specs, model or DEFAULT)
        if work not in ("chat", "vision") and any(map(self._stand_ins.get, names)):
            raise UsageError(f"a scripted model gives no {work}; name an entry of hames.toml for it")
        return [self._endpoint(name, suited_to(work, self._specs[name], was_named=model is not None)) for name in names]

    def slot(
        self, scope: Scope, model: str | None, work: Work
    ) -> Callable[[], AbstractAsyncContextManager[None]] | None:
        """What a step holds while it uses an embedded model. An unknown model has none, and fails inside its step."""
        spec = self._specs.get(model or DEFAULT)
        return self._embedded.slot(scope, suited_to(work, spec, was_named=model is not None)) if spec else None

    async def embedded_url(self, spec: ModelSpec, work: Work) -> str | None:
        """Start the embedded server for this work, if the model is an embedded one."""
        if spec.provider != "local":
            return None
        return await self._embedded.endpoint(spec, self._folder, DEFAULTS[work][0])

    def _linked(self, given: GivenModel) -> ModelSpec:
        if given.fallback is None:
            return given.spec
        return given.spec.model_copy(update={"fallback": self.name_of(given.fallback)})

    def _endpoint(self, name: str, spec: ModelSpec) -> ModelEndpoint:
        if (name, spec.model) not in self._endpoints:
            provider = self._stand_ins.get(name) or self._open(spec)
            self._endpoints[name, spec.model] = ModelEndpoint(self._host, name.partition("#")[0], spec, provider)
        return self._endpoints[name, spec.model]

    def _open(self, spec: ModelSpec) -> Provider:
        """Providers are imported here, since aiohttp alone would slow every command down."""
        if spec.provider in ("openai", "local"):
            from hames.models.providers.chat import ChatClient

            embedded = (lambda: self._embedded.endpoint(spec, self._folder)) if spec.provider == "local" else None
            self._opened.append(ChatClient(spec, self._host.clock, embedded))
        else:
            from hames.models.providers.adapter import Adapter

            self._opened.append(Adapter(spec, self._host.clock))
        return self._opened[-1]
