"""What a run has spent itself, which is what charts add up. It differs from the run's usage in two ways.

- A fork's usage includes the calls that it inherited, which its source has paid for.
- A usage has no cost once a single call had no price, although the other calls cost money.
"""

from typing import NamedTuple

from hames.journal.values import NO_USAGE, JsonObject, Usage


class Spending(NamedTuple):
    priced: Usage = NO_USAGE
    unpriced: Usage = NO_USAGE

    @classmethod
    def of(cls, fields: JsonObject) -> "Spending":
        """Read it from a run's summary, or from the event that begins a generation."""
        if "spent" in fields:
            return cls(*(Usage(**part) for part in fields["spent"]))
        return cls().plus(Usage(**fields["usage"]))

    @property
    def total(self) -> Usage:
        return self.priced + self.unpriced

    def plus(self, *charges: Usage) -> "Spending":
        priced, unpriced = self
        for charge in charges:
            if charge.usd is None:
                unpriced += charge
            else:
                priced += charge
        return Spending(priced, unpriced)

    def beside(self, usage: Usage) -> JsonObject:
        """The field to store next to a run's usage. Most runs need none, since their usage says the same."""
        if usage is NO_USAGE or self == Spending().plus(usage):
            return {}
        return {"spent": [part.to_json() for part in self]}


NOTHING_SPENT = Spending()
