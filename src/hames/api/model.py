"""`hames.Model`: one hardened call, with no project."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, overload

from hames.api.standalone import Standalone
from hames.context import Context, Duration
from hames.definitions.keywords import from_keywords
from hames.definitions.models import ModelSpec, OnOverflow
from hames.errors import UsageError
from hames.journal.values import File
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope, refuse_in_workflow_body
from hames.models.provider import Provider
from hames.services import Services

T = TypeVar("T")


class Model:
    """Takes the keys of a `[models.NAME]` entry, but its `fallback` is another `Model`.

    Calls on one object share its connections, rate limits and breaker.
    """

    _stand_in: Provider | None = None

    def __init__(self, model: str | None = None, *, fallback: "Model | None" = None, **entry: Any) -> None:
        if not isinstance(fallback, Model | None):
            raise UsageError("fallback must be another hames.Model")
        self.spec = from_keywords(ModelSpec, entry if model is None else entry | {"model": model}, "hames.Model")
        self.fallback = fallback
        self._standalone = Standalone({"default": self})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.spec.model!r}, provider={self.spec.provider!r})"

    @overload
    async def ask(
        self, prompt: str, values: Mapping[str, Any] | None = None, *, output: type[T], **options: Any
    ) -> T: ...

    @overload
    async def ask(self, prompt: str, values: Mapping[str, Any] | None = None, **options: Any) -> Any: ...

    async def ask(  # type: ignore[misc]
        self,
        prompt: str,
        values: Mapping[str, Any] | None = None,
        *,
        output: Any = None,
        system: str | None = None,
        files: Sequence[File] = (),
        temperature: float | None = None,
        max_tokens: int | None = None,
        on_overflow: OnOverflow = "fail",
        timeout: Duration | None = None,
        retries: int | None = None,
    ) -> Any:
        """With `values`, the prompt is a template. Gives text, or an `output`: a type, or a JSON Schema."""
        refuse_in_workflow_body("model.ask", "ctx.llm")
        answers: list[Any] = []  # beside the finish, which holds only JSON

        async def body(services: Services, scope: Scope) -> Finish:
            answer = await Context(services, scope).llm(
                prompt,
                values,
                output=output,
                system=system,
                files=files,
                temperature=temperature,
                max_tokens=max_tokens,
                on_overflow=on_overflow,
                timeout=timeout,
                retries=retries,
                name="ask",
            )
            answers.append(answer)
            return Finish(None)

        finish, _ = await self._standalone.run(body)
        if finish.error:
            raise finish.error
        return answers[-1]
