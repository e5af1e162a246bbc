"""The one path of every model call. A call is one durable step, with its retries, fallbacks and repairs inside."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from hames.definitions.models import ModelSpec, OnOverflow, fallback_chain
from hames.errors import ModelError, UsageError
from hames.journal.values import Json, JsonObject
from hames.kernel.host import Host
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.models import overflow
from hames.models.call import ModelCall
from hames.models.entry import Entry
from hames.models.exchange import Provider
from hames.models.local import LocalModels
from hames.models.local.defaults import Work, suited_to
from hames.models.media.attachments import attached_to, is_picture, read_attached
from hames.models.media.calls import MediaModels
from hames.models.messages import Message, Reply, Tool, system_message, user_message
from hames.models.outputs import Check
from hames.models.question import Question
from hames.models.record import CallRecord
from hames.models.tokens import estimate, estimate_request

DEFAULT = "default"
MAX_REFITS = 6
LEAST_ROOM_TOKENS = 32
_ITEMIZED = ("messages", "tools", "sent")


class GivenModel(Protocol):
    """A model that is a Python object, and no entry of hames.toml."""

    spec: ModelSpec
    _stand_in: Provider | None  # for the provider that the spec names; hidden from users

    @property
    def fallback(self) -> "GivenModel | None": ...


class ModelLayer:
    def __init__(
        self, host: Host, entries: Mapping[str, ModelSpec], folder: Path, given: Mapping[str, GivenModel] | None = None
    ) -> None:
        self._host = host
        self._folder = folder
        self._specs = dict(entries)
        self._stand_ins: dict[str, Provider | None] = {}
        self._entries: dict[tuple[str, str], Entry] = {}  # by name and model
        self._given: dict[tuple[str, str, int], str] = {}  # the names that `name_of` has made
        self._aliases: dict[str, str] = {}
        self._only: str | None = None
        self._opened: list[Provider] = []
        self._local = LocalModels()
        self.media = MediaModels(self._chain, self._local, folder)
        for name, model in (given or {}).items():
            self._specs[name], self._stand_ins[name] = self._linked(model), model._stand_in

    def name_of(self, given: GivenModel, stem: str | None = None) -> str:
        """Add a model under a name of its own. What follows `#` depends on the order of use, so no request holds it."""
        spec = self._linked(given)
        identity = stem or spec.model, repr(dict(spec)), id(given._stand_in)
        if identity not in self._given:
            name = self._given[identity] = f"{identity[0]}#{len(self._given) + 1}"
            self._specs[name], self._stand_ins[name] = spec, given._stand_in
        return self._given[identity]

    def with_model(self, name: str, given: GivenModel) -> "ModelLayer":
        """A view of this layer in which `name` means `given`. Other runs may mean another model by that name."""
        view = copy.copy(self)
        view._aliases = self._aliases | {name: self.name_of(given, name)}
        return view

    def answering_with(self, name: str) -> "ModelLayer":
        """A view of this layer that puts every question to one model. Speech and embeddings keep their own."""
        view = copy.copy(self)
        view._only = name
        return view

    def names(self) -> set[str]:
        return {name for name in self._specs if "#" not in name} | self._aliases.keys()

    def context_window(self, model: str | None = None) -> int:
        return self._spec(self._resolved(model) or DEFAULT).window

    async def close(self) -> None:
        for provider in self._opened:
            await provider.close()
        await self._local.close()

    async def ask(
        self,
        scope: Scope,
        name: str,
        prompt: str,
        *,
        model: str | None = None,
        system: str | None = None,
        output_schema: JsonObject | None = None,
        check: Check | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        on_overflow: OnOverflow = "fail",
        timeout_s: float | None = None,
        retries: int | None = None,
        files: Sequence[JsonObject] = (),
    ) -> Json:
        """Text, or checked JSON under `output_schema`. What `check` finds is fed back like a schema's violations."""

        def question(text: str) -> Question:
            messages = [system_message(system), user_message(text, files)] if system else [user_message(text, files)]
            return Question(messages, (), output_schema, check, temperature, max_tokens, timeout_s, retries)

        async def summarize(scope: Scope, name: str, text: str, length: int) -> str:
            messages = [system_message(overflow.SUMMARY_INSTRUCTIONS), user_message(text)]
            piece = Question(messages, max_tokens=length, timeout_s=timeout_s, retries=retries)
            return (await self._step(scope, name, model, piece)).text

        if on_overflow == "fail":
            return (await self._step(scope, name, model, question(prompt))).output
        room, step = (
            scope.decide(f"{name}:room", lambda: self._room(self._resolved(model) or DEFAULT, question(""))),
            name,
        )
        refits = 0
        while True:
            try:
                if on_overflow == "truncate":
                    fitted = overflow.truncate(prompt, room)
                else:
                    fitted = await overflow.summarize(scope, step, prompt, room, summarize)
                return (await self._step(scope, step, model, question(fitted))).output
            except ModelError as error:
                # The server has less room than its entry says, or counts more tokens than the estimate.
                refits += 1
                room, step = min(room, estimate(prompt)) // 2, f"{name}:refit{refits}"
                was_refused = error.code == "context_overflow" and error.path is not None
                if not was_refused or refits > MAX_REFITS or room < LEAST_ROOM_TOKENS:
                    raise

    async def chat(
        self,
        scope: Scope,
        name: str,
        messages: Sequence[Message],
        *,
        model: str | None = None,
        tools: Sequence[Tool] = (),
        output_schema: JsonObject | None = None,
        check: Check | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        timeout_s: float | None = None,
        retries: int | None = None,
        detail: JsonObject | None = None,
    ) -> Reply:
        """`detail` is added to the step's record, and is not compared on resume."""
        offered = [{key: tool[key] for key in ("name", "description", "input_schema")} for tool in tools]
        question = Question(list(messages), offered, output_schema, check, temperature, max_tokens, timeout_s, retries)
        question.detail = detail or {}
        return await self._step(scope, name, model, question)

    async def _step(self, scope: Scope, name: str, named: str | None, question: Question) -> Reply:
        named = self._resolved(named)
        model = named or DEFAULT
        # A lone prompt is cheaper to store whole. A conversation repeats itself, so its items are stored once each.
        itemized = len(question.messages) > 2 or bool(question.tools)

        async def execute(attempt: Attempt) -> JsonObject:
            entries = self._chain(named, "chat")
            if attached_to(question.messages):
                max_edge = min(entry.spec.max_image_edge for entry in entries)
                question.messages, question.files = await read_attached(scope, question.messages, max_edge)
                if any(map(is_picture, attached_to(question.messages))):
                    entries = self._chain(named, "vision")
            call = ModelCall(attempt, question, CallRecord(attempt.detail, itemized=itemized))
            return await call.through(entries)

        optional = {
            "tools": question.tools or None,
            "output_schema": question.output_schema,
            "temperature": question.temperature,
            "max_tokens": question.max_tokens,
        }
        request: JsonObject = {"model": model.partition("#")[0], "messages": question.messages}
        request |= {key: value for key, value in optional.items() if value is not None}
        step = Step("model", request, execute, itemized=_ITEMIZED if itemized else (), error_class=ModelError)
        step.slot = self._local.slot(scope, self._specs[model]) if model in self._specs else None
        return Reply.from_json(await scope.step(name, step))

    def _room(self, model: str, empty: Question) -> int:
        """The tokens that a prompt may have."""
        spec = self._spec(model)
        for_reply = empty.max_tokens or spec.max_tokens or min(spec.window // 4, 4096)
        room = spec.window - for_reply - estimate_request(empty.messages) - estimate(empty.output_schema)
        if room < LEAST_ROOM_TOKENS:
            message = f"the system prompt, schema and max_tokens leave no room in a window of {spec.window:,} tokens"
            raise ModelError(message, code="context_overflow")
        return room

    def _linked(self, given: GivenModel) -> ModelSpec:
        return (
            given.spec.model_copy(update={"fallback": self.name_of(given.fallback)}) if given.fallback else given.spec
        )

    def _resolved(self, name: str | None) -> str | None:
        name = self._only or name
        return self._aliases.get(name, name) if name else None

    def _spec(self, name: str) -> ModelSpec:
        if name not in self._specs:
            raise UsageError(
                f"unknown model {name!r}; there are {', '.join(sorted(self.names()))}", code="unknown_model"
            )
        return self._specs[name]

    def _chain(self, model: str | None, work: Work) -> list[Entry]:
        """An entry and its fallbacks. With none named, an embedded default gives way to the model for this work."""
        self._spec(first := model or DEFAULT)
        names = fallback_chain(self._specs, first)
        if work not in ("chat", "vision") and any(map(self._stand_ins.get, names)):
            raise UsageError(f"a scripted model gives no {work}; name an entry of hames.toml for it")
        return [self._entry(name, suited_to(work, self._specs[name], was_named=model is not None)) for name in names]

    def _entry(self, name: str, spec: ModelSpec) -> Entry:
        if (name, spec.model) not in self._entries:
            provider = self._stand_ins.get(name) or self._open(spec)
            self._entries[name, spec.model] = Entry(self._host, name.partition("#")[0], spec, provider)
        return self._entries[name, spec.model]

    def _open(self, spec: ModelSpec) -> Provider:
        """Providers are imported here, since aiohttp alone would slow every command down."""
        if spec.provider in ("openai", "local"):
            from hames.models.providers.chat_client import ChatClient

            embedded = (lambda: self._local.endpoint(spec, self._folder)) if spec.provider == "local" else None
            self._opened.append(ChatClient(spec, self._host.clock, embedded))
        else:
            from hames.models.providers.adapter import Adapter

            self._opened.append(Adapter(spec, self._host.clock))
        return self._opened[-1]
