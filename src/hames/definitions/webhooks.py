"""Webhooks in both directions: a workflow's `webhook` table, and the `[[notify]]` entries of hames.toml."""

import base64
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from hames.definitions.base import Spec, as_list, check_url
from hames.definitions.templates.render import Guard, Template, references
from hames.definitions.wording import unknown
from hames.journal.values import is_label

Scheme: TypeAlias = Literal["standard", "github", "stripe"]
Occasion: TypeAlias = Literal["approval", "question", "blocked", "failed", "succeeded"]

TEMPLATE_NAMES = ("body", "headers")
_SECRET_PREFIX = "whsec_"


def standard_key(secret: str) -> bytes:
    """The key of a Standard Webhooks secret, which is base64 after an optional prefix. Other text is its own key."""
    encoded = secret.removeprefix(_SECRET_PREFIX)
    try:
        if key := base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True):
            return key
    except ValueError:
        pass
    if encoded != secret:
        raise ValueError(f"a secret that starts with {_SECRET_PREFIX} must go on in base64")
    return secret.encode()


class WebhookSpec(Spec):
    scheme: Scheme = Field("standard", description="How the sender signs a delivery")
    secret: str = Field(min_length=1, repr=False)
    params: Template = Field(None, description="It sees `body` and `headers`. By default, the body is the params")
    when: Guard = Field(True, description="A delivery for which this is false is acknowledged, and starts nothing")
    user: str = "webhook"
    roles: Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=str | list[str])] | None = Field(
        None, description="By default, it has every permission"
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scheme == "standard":
            standard_key(self.secret)
        if not is_label(self.user):
            raise ValueError("user must be text of 1 to 200 characters, with no control characters")
        if strange := {name for name, *_ in references([self.params, self.when])} - set(TEMPLATE_NAMES):
            raise ValueError(unknown("name", min(strange), TEMPLATE_NAMES))
        return self


class NotifySpec(Spec):
    url: Annotated[str, AfterValidator(check_url)] = Field(repr=False)
    secret: str | None = Field(None, min_length=1, repr=False, description="Signs each post, as Standard Webhooks do")
    on: Annotated[list[Occasion], BeforeValidator(as_list, json_schema_input_type=Occasion | list[Occasion])] = Field(
        ["approval", "question", "blocked", "failed"], min_length=1
    )
    format: Literal["standard", "slack"] = "standard"
    include_data: bool = Field(False, description="Add the wait's details, the error's message or the output")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.secret:
            standard_key(self.secret)
        return self
