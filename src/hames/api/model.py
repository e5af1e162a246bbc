"""`hames.Model`: one hardened call, with no project."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, get_args, overload

from pydantic import ValidationError

from hames.api.standalone import Standalone
from hames.context import refuse_in_workflow_body
from hames.definitions.base import seconds
from hames.definitions.models import ModelSpec, OnOverflow
from hames.definitions.templates import render_text
from hames.errors import UsageError
from hames.journal.values import File, to_json
from hames.kernel.run import Finish
from hames.kernel.scope import Scope
from hames.models.exchange import Provider
from hames.models.output_types import output_type
from hames.services import Services

T = TypeVar("T")


class Model:
    """Takes the keys of a `[models.NAME]` entry, but its `fallback` is another `Model`.

    Calls on one object share its connections, rate limits and breaker.
    """

    provider: Provider | None = None

    def __init__(self, model: str | None = None, *, fallback: "Model | None" = None, **entry: Any) -> None:
        if not isinstance(fallback, Model | None):
            raise UsageError("fallback must be another hames.Model")
        try:
            self.spec = ModelSpec.model_validate(entry if model is None else entry | {"model": model})
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}".lstrip(": ") for each in error.errors())
            raise UsageError(f"hames.Model: {'; '.join(problems)}") from None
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
        timeout: float | str | None = None,
        retries: int | None = None,
    ) -> Any:
        """With `values`, the prompt is a template. Gives text, or an `output`: a type, or a JSON Schema."""
        refuse_in_workflow_body("model.ask", "ctx.llm")
        if on_overflow not in get_args(OnOverflow):
            raise UsageError(f"on_overflow must be one of {', '.join(get_args(OnOverflow))}")
        kind = output_type(output)
        text = prompt if values is None else render_text(prompt, to_json(values, "values"))
        timeout_s = None if timeout is None else seconds(timeout)

        async def body(services: Services, scope: Scope) -> Finish:
            answer = await services.models.ask(
                scope,
                "ask",
                text,
                system=system,
                output_schema=kind.schema,
                check=kind.problems,
                temperature=temperature,
                max_tokens=max_tokens,
                on_overflow=on_overflow,
                timeout_s=timeout_s,
                retries=retries,
                files=scope.run.recorder.to_json(files, "files"),
            )
            return Finish(answer)

        finish, _ = await self._standalone.run(body)
        if finish.error:
            raise finish.error
        return kind.build(finish.output)
