"""No passage crosses a user, a tenant or a permission, in an application or over HTTP."""

import contextlib

import pytest

import hames
from hames.testing import ScriptedModel
from support.server import Served

BASES = """
[knowledge.managers]
path = "managers"
permission = "docs:managers"
[knowledge.acme]
path = "acme"
tenants = ["acme"]
"""
FILES = {
    "docs/open.md": "The budget for tea is OPEN.",
    "managers/pay.md": "The budget for pay is RESTRICTED.",
    "acme/plan.md": "The budget for rockets is ACME.",
    "agents/ask.toml": '[agent]\nname = "ask"\nknowledge = ["handbook", "managers", "acme"]\nmemory = "user"',
    "workflows/peek.yaml": "dag: {name: peek}\ntasks: [{name: t, type: knowledge, knowledge: managers, query: pay}]",
}


def repeat_all(request):
    if request.messages[-1]["role"] != "tool":
        return ScriptedModel.call("search_knowledge", query="budget")
    return " ".join(message["content"] for message in request.messages)


@pytest.fixture(params=["application", "http"])
async def session_of(request, library):
    library.configure(BASES)
    library.project.write(FILES)
    models = library.project.models
    models["default"] = ScriptedModel(repeat_all)
    async with contextlib.AsyncExitStack() as opened:
        if request.param == "http":
            server = await opened.enter_async_context(Served(library.project))
        else:
            runtime = await opened.enter_async_context(hames.Runtime(library.project.folder, models=models))

        async def session_of(user, role, tenant="default"):
            if request.param == "http":
                return hames.Client(server.url, await server.engine.store.keys.create(tenant, user, [role]))
            return runtime.acting_as(user, [role], tenant)

        yield session_of


async def refusal(call):
    with pytest.raises(hames.UsageError) as raised:
        await call
    return raised.value.code


async def test_documents_reach_only_those_who_may_read_them(session_of):
    staff, manager = await session_of("ana", "staff"), await session_of("mia", "manager")
    customer = await session_of("cy", "staff", "acme")
    for session, expected in [(manager, {"OPEN", "RESTRICTED"}), (staff, {"OPEN"}), (customer, {"OPEN", "ACME"})]:
        answer = await session.run("ask", message="What is the budget?")
        assert {word for word in ("OPEN", "RESTRICTED", "ACME") if word in answer} == expected
    assert [each["source"] for each in await manager.knowledge("managers").search("budget")] == ["pay.md"]
    assert [each["source"] for each in await staff.knowledge("handbook").search("budget for pay")] == ["open.md"]
    assert await refusal(staff.knowledge("managers").search("budget")) == "forbidden"
    assert await refusal(manager.knowledge("acme").search("budget")) == "not_found"
    assert await refusal(staff.knowledge("handbook").index()) == "forbidden"
    assert await refusal(staff.knowledge("handbook").search("budget", limit=0)) == "bad_request"
    assert (await (await session_of("root", "admin")).knowledge("handbook").index())["done"]
    with pytest.raises(hames.RunError, match="docs:managers"):
        await staff.run("peek")


async def test_facts_and_messages_reach_only_their_user(session_of):
    ana, bob = await session_of("a/na", "staff"), await session_of("bob", "staff")
    namesake, reader = await session_of("a/na", "admin", "acme"), await session_of("rita", "reader")
    fact = await ana.memory("a/na").add("Her budget is PRIVATE.")
    await ana.thread("t").append([{"role": "user", "content": "My budget is PRIVATE."}])
    await namesake.thread("t").append([{"role": "user", "content": "My budget is small."}])
    assert "PRIVATE" in await ana.run("ask", message="What is my budget?")
    assert "PRIVATE" not in await bob.run("ask", message="What is my budget?")
    assert "PRIVATE" not in await namesake.run("ask", message="What is my budget?")
    assert [each["content"] for each in await namesake.thread("t").search("private budget")] == ["My budget is small."]
    assert await refusal(bob.thread("t").search("budget")) == "not_found"
    assert (await namesake.memory("a/na").list(), await reader.memory("a/na").list()) == ([], [fact])
    assert not await namesake.memory("a/na").forget(fact) and not await bob.memory("bob").forget(fact)
    assert await refusal(bob.memory("a/na").list()) == "forbidden"
    for other in (bob, reader):
        assert await refusal(other.memory("a/na").add("She owes Bob.")) == "forbidden"
        assert await refusal(other.memory("a/na").forget(fact)) == "forbidden"
    newer = await ana.memory("a/na").add("Her budget is spent.", replaces=fact["id"])
    assert await ana.memory("a/na").list() == [newer] and await ana.memory("a/na").forget(newer)


async def test_a_stricter_rule_is_never_served_under_the_old_one_and_holds_after_a_reload(library):
    project = library.project
    project.write({"docs/a.md": "Salary day is Friday.", "hr/b.md": "SECRET salary"})
    staff = await library.knowledge(caller=await project.caller("ana", ["staff"]))
    assert await staff.search("salary")
    settings = project.folder / "hames.toml"
    settings.write_text(settings.read_text().replace('path = "docs"', 'path = "hr"\npermission = "hr:read"'))
    async with hames.Runtime(project.folder) as newer:
        await newer.knowledge("handbook").index()
        assert await library.count("collections") == 1
    assert [each["source"] for each in await staff.search("salary")] == ["a.md"]
    await (await project.engine()).reload()
    assert await refusal(staff.search("salary")) == "forbidden"


async def test_a_base_leaves_out_a_restricted_base_inside_it(library):
    library.project.write({"docs/a.md": "Salary day", "docs/hr/b.md": "SECRET salary"})
    (library.project.folder / "docs/link.md").symlink_to("hr/b.md")
    assert len(await library.sources("salary")) == 3
    library.configure('[knowledge.hr]\npath = "docs/hr"\npermission = "hr:read"')
    await (await library.project.engine()).reload()
    assert await library.sources("salary") == ["a.md"]


async def test_a_passage_is_not_verified_for_a_user_who_has_lost_its_permission(library):
    project = library.project
    library.configure(BASES)
    project.write(FILES)
    answer = "It is restricted [managers/pay.md#1]."
    project.models["default"] = ScriptedModel(ScriptedModel.call("search_knowledge", query="pay"), lambda _: answer)
    for role, verified in [("manager", True), ("staff", False)]:
        run = await project.run("ask", message="Pay?", thread="t", caller=await project.caller("mia", [role]))
        assert [(each["verified"], bool(each["text"])) for each in run["citations"]] == [(verified, verified)]


async def test_a_guest_in_a_thread_brings_no_facts_into_it(library):
    project = library.project
    project.write({"agents/aide.yaml": "agent: {name: aide, memory: user}"})
    remember = ScriptedModel.call("remember", fact="Max has a doctor.")
    model = project.models["default"] = ScriptedModel("Hello", remember, lambda _: "OK")
    await (await library.memory("max")).add("Max has a HERNIA, says his doctor.")
    for user, role in [("ana", "staff"), ("max", "admin"), ("ana", "staff")]:
        await project.run("aide", message="Hello", thread="t", caller=await project.caller(user, [role]))
    assert len(model.requests) == 4 and "HERNIA" not in str([request.messages for request in model.requests])
    assert await refusal((await library.memory("max", await project.caller("eve", ["staff"]))).list()) == "forbidden"
