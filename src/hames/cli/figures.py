"""Figures for a table. One that is unknown leaves its cell empty."""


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
