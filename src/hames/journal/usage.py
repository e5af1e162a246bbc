"""What model calls consumed."""

from dataclasses import dataclass

from hames.journal.values import JsonObject


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None  # None: some call had no price, which is not a price of 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        costs = [part.usd for part in (self, other) if part.tokens or part.usd is not None]
        usd = None if not costs or None in costs else sum(cost or 0.0 for cost in costs)
        return Usage(self.input_tokens + other.input_tokens, self.output_tokens + other.output_tokens, usd)

    def to_json(self) -> JsonObject:
        return {"input_tokens": self.input_tokens, "output_tokens": self.output_tokens, "usd": self.usd}


NO_USAGE = Usage()
