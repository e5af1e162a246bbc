"""Python tools take what Python programmers write and return."""

import dataclasses
import datetime
import enum
import functools
import itertools
from collections.abc import AsyncIterator, Iterator

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict

import hames
from hames.errors import UsageError
from hames.tools import callables

TOKEN = "a-private-token"


class Mailbox:
    def __init__(self, owner):
        self.owner = owner

    @hames.tool(effect="read")
    async def count(self, folder: str) -> str:
        """Count the mail."""
        return f"{self.owner} has 3 in {folder}"


class LookUp:
    """Look a word up."""

    def __init__(self, token):
        self.token = token

    def __repr__(self):
        return f"LookUp({self.token})"

    async def __call__(self, word: str) -> str:
        return f"{word} with {len(self.token)}"


def search(site: str, query: str, token: str, **filters: str) -> list[str]:
    """Search a site."""
    return [site, query, token[:3]]


async def test_a_method_is_a_tool_of_each_object(desk):
    ann, bob = Mailbox("Ann"), Mailbox("Bob")
    assert ann.count is ann.count and ann.count.identity != bob.count.identity
    await desk.open(bob.count)
    assert list(desk.gate.describe("count").input_schema["properties"]) == ["folder"]
    assert await desk.output("count", {"folder": "spam"}) == await bob.count("spam") == "Bob has 3 in spam"
    with pytest.raises(UsageError, match="is a method"):
        hames.Agent("a", tools=[Mailbox.count])


async def test_a_partial_and_a_callable_object_keep_their_values_to_themselves(desk):
    mine, other = (hames.tool(functools.partial(search, "docs", token=each), effect="read") for each in (TOKEN, "x"))
    await desk.open(mine, hames.tool(LookUp(TOKEN), effect="read"))
    described = [desk.gate.describe(name) for name in ("search", "look_up")]
    assert [(each.description, list(each.input_schema["properties"])) for each in described] == [
        ("Search a site.", ["query"]),
        ("Look a word up.", ["word"]),
    ]
    assert TOKEN not in str(described) and mine.identity != other.identity
    assert await desk.output("search", {"query": "tea", "token": "stolen"}) == ["docs", "tea", "a-p"]
    assert await desk.output("look_up", {"word": "tea"}) == "tea with 15"


@pytest.mark.parametrize(
    "define",
    [
        lambda: hames.tool(functools.partial(search, 1, 2, 3, TOKEN)),
        lambda: hames.tool(functools.partial(lambda token, *rest: None, TOKEN), name="odd").spec,
        lambda: hames.tool(LookUp(TOKEN), sandbox=True),
        lambda: hames.tool({"token": TOKEN}),
        lambda: hames.Agent("a", tools=[{"token": TOKEN}]),
    ],
)
def test_a_refusal_shows_no_value(define):
    with pytest.raises(UsageError) as raised:
        define()
    assert TOKEN not in str(raised.value)


async def test_a_generator_gives_the_list_of_what_it_yields(desk, monkeypatch):
    @hames.tool
    def pages() -> Iterator[int]:
        yield from (1, 2)

    @hames.tool
    async def mails() -> AsyncIterator[str]:
        yield "hello"

    @hames.tool
    def wrapped():
        return LookUp("abc")("tea")

    await desk.open(pages, mails, wrapped, hames.tool(lambda: itertools.count(), name="endless", effect="read"))
    assert [await desk.output(name) for name in ("pages", "mails", "wrapped")] == [[1, 2], ["hello"], "tea with 3"]
    monkeypatch.setattr(callables, "MAX_YIELDED_ITEMS", 10)
    assert "more than 10 items" in (await desk.error("endless"))["message"]


class Size(enum.Enum):
    BIG = "big"


class Order(BaseModel):
    model_config = ConfigDict(strict=True)

    size: Size
    on: datetime.date
    place: tuple[int, int]


async def test_a_strict_model_takes_valid_json_and_nothing_else(desk):
    @hames.tool(effect="read")
    def order(order: Order, at: datetime.datetime) -> list[bool]:
        return [order.size is Size.BIG, order.on.year == 2027, at.tzinfo is None]

    await desk.open(order)
    args = {"order": {"size": "big", "on": "2027-01-04", "place": [1, 2]}, "at": datetime.datetime(2027, 1, 4, 9)}
    assert await desk.output("order", args) == [True] * 3
    args["order"]["place"] = ["1", 2]
    assert (await desk.error("order", args))["code"] == "bad_arguments"


async def test_numpy_values_are_stored(desk):
    class Totals(BaseModel):
        rising: bool
        counts: list[int]

    @hames.tool(effect="read")
    def loose() -> dict:
        return {"ok": np.True_, "n": np.int64(3), "xs": np.ones((1, 2), np.float32), "on": np.datetime64("2027-01-04")}

    @hames.tool(effect="read")
    def typed() -> Totals:
        return {"rising": np.False_, "counts": np.arange(2)}

    await desk.open(loose, typed)
    assert await desk.output("loose") == {"ok": True, "n": 3, "xs": [[1.0, 1.0]], "on": "2027-01-04T00:00:00"}
    assert await desk.output("typed") == {"rising": False, "counts": [0, 1]}


async def test_what_a_generator_yields_is_kept_as_it_was_then(desk):
    @hames.tool(effect="read")
    def pages():
        batch = []
        for number in range(2):
            batch.append({"n": number})
            yield batch
            batch.clear()

    @hames.tool(effect="read")
    async def later():
        for batch in pages.function():
            yield batch

    await desk.open(pages, later)
    assert await desk.output("pages") == await desk.output("later") == [[{"n": 0}], [{"n": 1}]]


class Public(BaseModel):
    name: str


class Private(Public):
    password_hash: str


@dataclasses.dataclass
class Card:
    photo: hames.File
    owner: Public


@dataclasses.dataclass
class KeyCard(Card):
    pin: str


async def test_a_result_has_only_the_fields_of_its_return_type(desk):
    ann = Private(name="Ann", password_hash="HASH")

    @hames.tool(effect="read")
    def user() -> Public | None:
        return ann

    @hames.tool(effect="read")
    def cards() -> dict[str, list[Card]]:
        return {"all": [KeyCard(hames.File(b"abc"), ann, "1234")]}

    @hames.tool(effect="read")
    def anything() -> BaseModel:
        return ann

    await desk.open(user, cards, anything)
    [card] = (await desk.output("cards"))["all"]
    assert await desk.output("user") == card["owner"] == {"name": "Ann"}
    assert (list(card), card["photo"]["size"]) == (["photo", "owner"], 3)
    assert await desk.output("anything") == ann.model_dump()
