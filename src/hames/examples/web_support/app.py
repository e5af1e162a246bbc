"""A support desk with Hames inside. Start it with `uvicorn app:app`."""

import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from fastapi.security import HTTPBasic, HTTPBasicCredentials

import hames

HERE = Path(__file__).parent
PASSWORDS = {"ana": "demo", "bo": "demo"}
TOKENS = {"ana": "token-of-ana", "bo": "token-of-bo"}  # What each user has granted this app at the shop.
ORDERS = {"token-of-ana": {"A17": "a kettle"}, "token-of-bo": {"B52": "a lamp"}}


@dataclass
class Deps:
    token: str


async def load_deps(run: hames.RunInfo) -> Deps:
    return Deps(TOKENS.get(run.user, ""))


@hames.tool(effect="read")
def my_orders(call: hames.ToolCall[Deps]) -> dict[str, str]:
    """List the customer's orders."""
    return ORDERS.get(call.deps.token, {})


@hames.tool(effect="once", key="{{ run.user }}/{{ args.order }}", approval={"message": "Refund {{ args.order }}?"})
def refund(order: str, call: hames.ToolCall[Deps]) -> str:
    """Refund one of the customer's orders."""
    if order not in ORDERS.get(call.deps.token, {}):
        raise hames.ToolError(f"this customer has no order {order}")
    with (HERE / "refunds.log").open("a") as log:
        print(call.user, order, file=log)
    return f"refunded {order}"


support = hames.Agent("support", tools=[my_orders, refund], instructions="Help the customer with their orders.")
runtime = hames.Runtime(HERE, include=[support], deps=load_deps, worker=True)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with runtime:
        yield


def signed_in(given: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())]) -> tuple[str, hames.Session]:
    known = PASSWORDS.get(given.username)
    if not (known and secrets.compare_digest(given.password.encode(), known.encode())):
        raise HTTPException(403, "wrong name or password")
    return given.username, runtime.acting_as(given.username, roles=["customer"])


User = Annotated[tuple[str, hames.Session], Depends(signed_in)]
Text = Annotated[str, Body(embed=True)]
app = FastAPI(lifespan=lifespan)
app.mount("/hames", runtime.asgi())
app.get("/")(lambda: FileResponse(HERE / "index.html"))


@app.exception_handler(hames.UsageError)
async def refused(_: Request, error: hames.UsageError) -> JSONResponse:
    return JSONResponse({"detail": error.message}, {"not_found": 404, "forbidden": 403}.get(error.code, 400))


@app.get("/chat")
async def chat(user: User) -> dict[str, object]:
    name, session = user
    unfinished = [await run.show() async for run in session.list(status=["queued", "running", "waiting", "blocked"])]
    return {"messages": await session.thread(name).messages(), "turn": unfinished[-1] if unfinished else None}


@app.put("/turns/{id}")
async def say(user: User, id: str, text: Text) -> None:
    name, session = user  # The page makes up the id, so a message that is sent twice is one turn.
    await session.start(support.with_args(text), id=id, thread=name)


@app.get("/turns/{id}/events")
async def events(user: User, id: str) -> StreamingResponse:
    run = await user[1].find(id)
    return StreamingResponse(json.dumps(asdict(event)) + "\n" async for event in run.events() if event.seq is None)


@app.post("/turns/{id}/{wait}")
async def answer(user: User, id: str, wait: str, text: Text) -> None:
    run = await user[1].find(id)
    await (run.approve(wait) if text == "yes" else run.reject(wait))
