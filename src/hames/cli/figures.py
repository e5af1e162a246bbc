"""Figures as people read them. One that is unknown is empty, and so is its cell in a table."""


def percent(rate: float | None) -> str:
    return "" if rate is None else f"{rate * 100:.3g}%"


def spread(interval: list[float]) -> str:
    return f"{interval[0]:.0%} to {interval[1]:.0%}"


def tokens(count: float | None) -> str:
    return f"{count:,.0f}" if count else ""


def dollars(usd: float | None) -> str:
    return "" if usd is None else f"${usd:.4f}"


def seconds(duration_s: float | None) -> str:
    return "" if duration_s is None else f"{duration_s:.2f} s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
