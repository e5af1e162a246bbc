"""Starting a run from a signed webhook. The delivery's id is in the run's id, so a redelivery is the same run."""

import hashlib
import json
import logging
from collections.abc import Mapping
from typing import NoReturn
from urllib.parse import unquote_to_bytes

from hames.definitions.templates.render import guard, off_loop, render
from hames.definitions.webhooks import Scheme, WebhookSpec
from hames.definitions.workflow.spec import WorkflowSpec
from hames.errors import Conflict, NotFound, StoreUnavailable, UsageError
from hames.journal.values import Json, checked_json, is_label
from hames.permissions import EVERYTHING
from hames.runs.caller import Caller
from hames.runs.service import Admit, RunService
from hames.runtime.engine import Engine
from hames.runtime.signatures import verify
from hames.store.records import DEFAULT_TENANT, RunRecord

_GITHUB_FORM = b"payload="

log = logging.getLogger("hames.webhooks")


async def receive_webhook(
    engine: Engine, name: str, headers: Mapping[str, str], raw_body: bytes, admit: Admit | None = None
) -> RunRecord | None:
    """Returns None for a genuine delivery that is not meant to start a run. Header names are in lower case."""
    webhook = await _find(engine, name)
    verify(webhook.scheme, webhook.secret, headers, raw_body, engine.host.clock.now())
    if webhook.scheme == "github" and headers.get("x-github-event") == "ping":
        return None
    body = _parse(webhook.scheme, raw_body)
    delivery = _delivery_id(webhook.scheme, headers, body) or hashlib.sha256(raw_body).hexdigest()
    if not is_label(id := f"webhook:{name}:{delivery}"):
        id = f"webhook:{name}:{hashlib.sha256(ascii(delivery).encode()).hexdigest()[:32]}"
    # A redelivery may give other params, since the definition may have changed and Stripe alters the body.
    if run := await engine.store.runs.find(DEFAULT_TENANT, id):
        return run
    names = {"body": body, "headers": dict(headers)}
    if not await off_loop(guard, webhook.when, names):
        return None
    params = body if webhook.params is None else await off_loop(render, webhook.params, names)
    if not isinstance(params, dict):
        raise UsageError("a run's params must be an object; shape them with the webhook's `params`", code="bad_params")
    runs = RunService(engine, _caller(engine, name, webhook), admit)
    try:
        return await runs.start(name, params, id=id, context={"webhook": webhook.scheme})
    except Conflict:  # A redelivery was stored meanwhile.
        return await engine.store.runs.get(DEFAULT_TENANT, id)


async def _find(engine: Engine, name: str) -> WebhookSpec:
    try:
        catalog = await engine.catalog()
    except UsageError as error:  # The caller is not known yet, so the problems go to the log alone.
        log.error("could not take a webhook: %s", error)
        raise StoreUnavailable("the server cannot load its definitions", code=error.code) from None
    spec: WorkflowSpec | None = None if "@" in name else catalog.project.workflows.get(name)
    if spec is None or spec.dag.webhook is None:
        raise NotFound("there is no webhook of this name")
    return spec.dag.webhook


def _parse(scheme: Scheme, raw_body: bytes) -> Json:
    if scheme == "github" and raw_body.startswith(_GITHUB_FORM):  # GitHub sends a form unless it is told otherwise.
        raw_body = unquote_to_bytes(raw_body.removeprefix(_GITHUB_FORM).replace(b"+", b" "))
    try:
        return checked_json(json.loads(raw_body, parse_constant=_refuse_constant), "body")
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the body is not JSON: {error}") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")


def _delivery_id(scheme: Scheme, headers: Mapping[str, str], body: Json) -> str | None:
    if scheme == "stripe":
        return str(body["id"]) if isinstance(body, dict) and body.get("id") else None
    return headers.get("webhook-id" if scheme == "standard" else "x-github-delivery")


def _caller(engine: Engine, name: str, webhook: WebhookSpec) -> Caller:
    """The signature is the right to start the workflow. The roles limit what the run may then do."""
    roles = webhook.roles
    granted = (EVERYTHING,) if roles is None else (*engine.settings.permissions_of(roles), f"run:{name}")
    return Caller(webhook.user, DEFAULT_TENANT, tuple(roles or ()), granted, is_at_machine=False)
