"""Keeps a model call within the run's budgets. The call reserves its maximum cost, and its reply is capped to match."""

import math
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from hames.errors import ModelError, StepError
from hames.journal.values import Usage, encode
from hames.kernel.limits import Budget, BudgetExceeded
from hames.models.endpoint import ModelEndpoint
from hames.models.failures import failure
from hames.models.prices import how_to_price
from hames.models.provider import Request
from hames.models.tokens import FILE_TOKENS

DEFAULT_MAX_TOKENS = 4096
MIN_OUTPUT_TOKENS = 64
TEMPLATE_TOKENS = 512  # What a provider may add to a prompt, such as its instructions for tools.


@asynccontextmanager
async def reserved(
    budget: Budget, endpoint: ModelEndpoint, request: Request, estimated: int
) -> AsyncIterator[StepError | None]:
    """Reserve budget for a request. If it has no `max_tokens`, set one and yield the error for a reply that reaches it.

    The caller did not ask for a short reply, so a truncated reply must not be taken for a complete one.
    """
    _require_price(budget, endpoint)
    wanted = request.max_tokens
    async with AsyncExitStack() as stack:
        while True:
            input_tokens = endpoint.expected_input(estimated)
            request.max_tokens = wanted or _affordable_output(budget, endpoint, input_tokens)
            needed = priced(endpoint, input_tokens, request.max_tokens)
            fitted = _fits(budget, needed)
            amount = _worst_case(budget, endpoint, request) if fitted else needed
            try:
                await stack.enter_async_context(budget.reserve(amount))
                break
            except BudgetExceeded:
                if not fitted:  # If it did fit, other calls spent the budget meanwhile, so try a shorter reply.
                    raise
        yield None if wanted else _cut_off_error(budget, endpoint, input_tokens, request.max_tokens)


def reserved_for_input(budget: Budget, endpoint: ModelEndpoint, estimated: int) -> AbstractAsyncContextManager[None]:
    """Reserve budget for a call that has no output tokens, such as an embedding."""
    _require_price(budget, endpoint)
    return budget.reserve(priced(endpoint, estimated, 0))


def _require_price(budget: Budget, endpoint: ModelEndpoint) -> None:
    if endpoint.pricer is None and budget.left("usd") < math.inf:
        raise ModelError(f"a budget in dollars needs its price: {how_to_price()}", code="no_price")


def _cut_off_error(budget: Budget, endpoint: ModelEndpoint, input_tokens: int, max_tokens: int) -> StepError:
    if max_tokens >= _longest_output(endpoint, input_tokens):
        return failure("cut_off", f"under a budget, a reply ends at {max_tokens} tokens unless max_tokens is set")
    most = priced(endpoint, input_tokens, max_tokens)
    tightest = max(budget.allowances, key=lambda each: (each.spent + each.measure(most)) / each.limit)
    return BudgetExceeded(
        f"the budget of {tightest.limit:g} {tightest.unit} ran out in the middle of a reply",
        details={"unit": tightest.unit, "scope": tightest.scope},
    )


def _longest_output(endpoint: ModelEndpoint, input_tokens: int) -> int:
    return min(DEFAULT_MAX_TOKENS + endpoint.spec.thinking_tokens, endpoint.spec.window - input_tokens)


def _affordable_output(budget: Budget, endpoint: ModelEndpoint, input_tokens: int) -> int:
    most = min(_longest_output(endpoint, input_tokens), budget.left("tokens") - input_tokens)
    if endpoint.pricer and (usd_per_token := endpoint.pricer(0, 1000, 0, 0) / 1000) > 0:
        most = min(most, (budget.left("usd") - (endpoint.highest_cost(input_tokens, 0) or 0)) / usd_per_token - 1)
    return max(int(most), MIN_OUTPUT_TOKENS)


def _worst_case(budget: Budget, endpoint: ModelEndpoint, request: Request) -> Usage:
    """Count one token per byte, capped at the remaining budget. Near the limit, calls therefore run one at a time."""
    sent = encode([request.messages, request.tools, request.output_schema])
    most = priced(endpoint, len(sent) + TEMPLATE_TOKENS + FILE_TOKENS * len(request.files), request.max_tokens or 0)
    usd = min(most.usd or 0.0, budget.left("usd") * (1 - 1e-9))  # A rounding error must not overdraw it.
    return Usage(int(min(most.tokens, budget.left("tokens"))), 0, usd)


def priced(endpoint: ModelEndpoint, input_tokens: int, output_tokens: int) -> Usage:
    return Usage(input_tokens, output_tokens, endpoint.highest_cost(input_tokens, output_tokens))


def _fits(budget: Budget, usage: Usage) -> bool:
    return all(each.spent + each.measure(usage) <= each.limit for each in budget.allowances)
