import hames


@hames.workflow
async def shipment(ctx: hames.Context, order: str) -> object:
    if "child" in order:
        await ctx.wait("papers")
    return await ctx.tool("ship", {"order": order})


@hames.workflow(concurrency={"limit": 1, "key": "{{ params.order }}"})
async def together(ctx: hames.Context, order: str, is_invoiced: bool = False) -> list[object]:
    """Its second generation is a saga, with a child and a race."""
    if not is_invoiced:
        await ctx.tool("invoice", {"order": order})
        await ctx.continue_as_new({"order": order, "is_invoiced": True})
    async with ctx.saga() as saga:
        await ctx.tool("reserve", {"order": order})
        charged = await saga.do(
            ctx.tool("charge", {"order": order}), undo=lambda _: ctx.tool("remind", {"order": order})
        )
        child = await ctx.start("shipment", {"order": order}, id=f"{order}/shipment")
        shipped = await child.result()
        raced = await ctx.race(papers=ctx.wait("papers"), late=ctx.sleep("9000d")) if "signal" in order else None
    return [charged, shipped, raced]
