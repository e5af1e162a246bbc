"""Starts, changes and ends rollouts, and checks their names and versions against today's definitions."""

from hames.definitions.wording import unknown
from hames.errors import Conflict, NotFound, UsageError
from hames.evals.rollouts import Rollout
from hames.journal.values import JsonObject
from hames.runtime.engine import Engine

BY_HAND = "decided by hand"


async def hold(engine: Engine, name: str, version: str | None, *, tool: bool = False) -> None:
    """Keep new runs on one version, so that a higher version can be added without getting any runs."""
    kind, versions = await _versions(engine, name, tool, version)
    await engine.rollouts.begin(await _new_rollout(engine, name, kind, version, versions))


async def start(
    engine: Engine,
    name: str,
    canary: str,
    share: float,
    *,
    stable: str | None = None,
    sticky: str = "user",
    tool: bool = False,
) -> None:
    """Send a share of new runs to `canary`. `stable` defaults to the version that is held, or the highest other one."""
    kind, versions = await _versions(engine, name, tool, canary, stable)
    others = [version for version in versions if version != canary]
    if not others or stable == canary:
        raise UsageError(f"a rollout needs two versions of {name}, each in a definition of its own")
    rollout = await _new_rollout(engine, name, kind, stable, others)
    rollout.canary, rollout.state, rollout.share, rollout.sticky = canary, "running", share, sticky
    await engine.rollouts.begin(rollout)


async def set_share(engine: Engine, name: str, share: float) -> None:
    def change(rollout: Rollout) -> None:
        if rollout.state != "running":
            raise Conflict(f"{name} has no rollout under way")
        rollout.share = share

    await engine.rollouts.change(name, change)


async def conclude(engine: Engine, name: str, state: str) -> None:
    """Promote or roll back the canary. Either decision can be reversed later."""

    def change(rollout: Rollout) -> None:
        if rollout.canary is None:
            raise Conflict(f"{name} is held at version {rollout.stable}, and has no canary")
        if rollout.state != state:  # A rollback by hand must not erase why it had already happened.
            rollout.state, rollout.reason = state, BY_HAND

    await engine.rollouts.change(name, change)


async def report(engine: Engine, tenant: str | None = None) -> list[JsonObject]:
    """Each rollout, with the versions that new runs really get. A version whose definition is gone cannot be served."""
    rollouts = await engine.rollouts.report(tenant)
    try:
        catalog = await engine.catalog()
    except UsageError:  # Broken files, or an MCP server that is away, must not prevent a rollback.
        return [rollout | _serving(rollout, None) for rollout in rollouts]
    return [each | _serving(each, catalog.versions(each["name"], tool=each["kind"] == "tool")) for each in rollouts]


def _serving(rollout: JsonObject, versions: list[str] | None) -> JsonObject:
    """`versions` are the project's, lowest first, or None if they are not known."""

    def in_place_of(version: str) -> str | None:
        return version if versions is None or version in versions else next(reversed(versions), None)

    serving: dict[str, float] = {}
    warnings = []
    for arm, share in ((rollout["stable"], round(1 - rollout["share"], 6)), (rollout["canary"], rollout["share"])):
        if not share:
            continue
        if served := in_place_of(arm["version"]):
            serving[served] = round(serving.get(served, 0) + share, 6)
        if served != arm["version"]:
            instead = f", so its runs get version {served}" if served else ""
            warnings.append(f"the project has no version {arm['version']} of {rollout['name']}{instead}")
    return {"serves": in_place_of(rollout["serves"]), "serving": serving, "warnings": warnings}


async def _new_rollout(engine: Engine, name: str, kind: str, stable: str | None, choices: list[str]) -> Rollout:
    if not stable:
        current = await engine.rollouts.current()
        stable = next((each.serves for each in current if each.name == name and each.serves in choices), choices[-1])
    return Rollout(engine.host.token(), name, kind, stable, engine.host.clock.now())


async def _versions(engine: Engine, name: str, tool: bool, *needed: str | None) -> tuple[str, list[str]]:
    catalog = await engine.catalog()
    kinds = dict.fromkeys(catalog.services.tools.names(), "tool")
    kinds |= {} if tool else {entry.name: entry.kind for entry in catalog.entries()}
    if name not in kinds:
        raise NotFound(unknown("tool" if tool else "workflow, agent or tool", name, kinds))
    if not (versions := catalog.versions(name, tool=kinds[name] == "tool")):
        raise UsageError(
            f"{name} has no versions: a rollout is between tools or definition files that give a `version`"
        )
    if missing := next((version for version in needed if version not in (None, *versions)), None):
        raise NotFound(f"{name} has no version {missing!r}; it has {', '.join(versions)}")
    return kinds[name], versions
