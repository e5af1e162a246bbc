"""Keeps an attempt inside the run's budgets: it reserves its most, and its reply is limited to what it reserved."""

import math
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from hames.errors import ModelError, StepError
from hames.journal.usage import Usage
from hames.journal.values import encode
from hames.kernel.budget import Budget, BudgetExceeded
from hames.models.entry import Entry
from hames.models.exchange import Request
from hames.models.failures import failure
from hames.models.prices import how_to_price
from hames.models.tokens import FILE_TOKENS

DEFAULT_MAX_TOKENS = 4096
FEWEST_OUTPUT_TOKENS = 64
TEMPLATE_TOKENS = 512  # what a provider may add to a prompt, such as its instructions for tools


@asynccontextmanager
async def reserved(budget: Budget, entry: Entry, request: Request, estimated: int) -> AsyncIterator[StepError | None]:
    """Sets the request's `max_tokens` if it has none, and then yields the error for a reply that reaches it.

    Nobody asked for a short reply, so a short one must not pass for whole.
    """
    _require_price(budget, entry)
    wanted = request.max_tokens
    async with AsyncExitStack() as stack:
        while True:
            input_tokens = entry.expected_input(estimated)
            request.max_tokens = wanted or _affordable_output(budget, entry, input_tokens)
            needed = priced(entry, input_tokens, request.max_tokens)
            fitted = _fits(budget, needed)
            try:
                await stack.enter_async_context(budget.reserve(_padded(budget, entry, request) if fitted else needed))
                break
            except BudgetExceeded:
                if not fitted:  # otherwise other calls spent while this one waited, and less may still do
                    raise
        yield None if wanted else _cut_off(budget, entry, input_tokens, request.max_tokens)


def reserved_for_input(budget: Budget, entry: Entry, estimated: int) -> AbstractAsyncContextManager[None]:
    """For a call that writes no tokens, such as an embedding."""
    _require_price(budget, entry)
    return budget.reserve(priced(entry, estimated, 0))


def _require_price(budget: Budget, entry: Entry) -> None:
    if entry.pricer is None and budget.left("usd") < math.inf:
        raise ModelError(f"a budget in dollars needs its price: {how_to_price()}", code="no_price")


def _cut_off(budget: Budget, entry: Entry, input_tokens: int, max_tokens: int) -> StepError:
    if max_tokens >= _longest_output(entry, input_tokens):
        return failure("cut_off", f"under a budget, a reply ends at {max_tokens} tokens unless max_tokens is set")
    most = priced(entry, input_tokens, max_tokens)
    tightest = max(budget.allowances, key=lambda each: (each.spent + each.measure(most)) / each.limit)
    return BudgetExceeded(
        f"the budget of {tightest.limit:g} {tightest.unit} ran out in the middle of a reply",
        details={"unit": tightest.unit, "scope": tightest.scope},
    )


def _longest_output(entry: Entry, input_tokens: int) -> int:
    """However much of the budget is left."""
    return min(DEFAULT_MAX_TOKENS, entry.spec.window - input_tokens)


def _affordable_output(budget: Budget, entry: Entry, input_tokens: int) -> int:
    most = min(_longest_output(entry, input_tokens), budget.left("tokens") - input_tokens)
    if entry.pricer and (each_usd := entry.pricer(0, 1000, 0, 0) / 1000) > 0:
        most = min(most, (budget.left("usd") - entry.pricer(input_tokens, 0, 0, 0)) / each_usd - 1)
    return max(int(most), FEWEST_OUTPUT_TOKENS)


def _padded(budget: Budget, entry: Entry, request: Request) -> Usage:
    """No token is shorter than a byte. Near the end of a budget that is all of it, so calls go one at a time."""
    sent = encode([request.messages, request.tools, request.output_schema])
    most = priced(entry, len(sent) + TEMPLATE_TOKENS + FILE_TOKENS * len(request.files), request.max_tokens or 0)
    usd = min(most.usd or 0.0, budget.left("usd") * (1 - 1e-9))  # a rounding error must not overdraw it
    return Usage(int(min(most.tokens, budget.left("tokens"))), 0, usd)


def priced(entry: Entry, input_tokens: int, output_tokens: int) -> Usage:
    return Usage(input_tokens, output_tokens, entry.pricer(input_tokens, output_tokens, 0, 0) if entry.pricer else None)


def _fits(budget: Budget, usage: Usage) -> bool:
    return all(each.spent + each.measure(usage) <= each.limit for each in budget.allowances)
