"""The child run of a checkout. The warehouse can find it by its parent, and signal it."""

import hames

PACKED_BY_HAND = {"piano"}


@hames.workflow(rate={"limit": 60, "per": "1m"})  # The courier takes no more bookings than this.
async def shipment(ctx: hames.Context, order: str, item: str, country: str) -> str:
    """Books a courier, once the item is packed."""
    if item in PACKED_BY_HAND:
        ctx.progress("being packed")
        first, _ = await ctx.race(packed=ctx.wait("packed"), late=ctx.sleep("2d"))
        if first == "late":
            raise hames.StepError(f"order {order} was not packed within two days", code="not_packed")
    async with ctx.saga() as saga:  # A cancel may come while the courier is being booked.
        book = ctx.tool("book_courier", {"order": order, "country": country})
        booking = await saga.do(book, undo=lambda _: ctx.tool("recall_parcel", {"order": order}))
    ctx.progress("shipped")
    return f"Order {order} is on its way as {booking['tracking']}"
