import hames

from ..tools.shop import charge


@hames.workflow
async def python(ctx: hames.Context, order: str) -> list[object]:
    started_at = ctx.now()
    invoice, rated = await ctx.gather(
        ctx.tool("invoice", {"order": order}), ctx.llm("Rate {{ order }}", {"order": order}, output=dict[str, str])
    )
    await ctx.map(lambda each: ctx.tool("reserve", {"order": each}), [order])
    charged = await ctx.step("charge", charge, order, effect="once")
    papers = await ctx.wait("papers", schema={"type": "string"}) if "signal" in order else None
    if "timer" in order:
        await ctx.sleep("3d")
    shipped = await ctx.tool("ship", {"order": order})
    if "twice" in order:
        papers = [papers, await ctx.wait("papers")]
    return [invoice["scan"], len(invoice["terms"]), rated["tone"], charged, papers, shipped, started_at, ctx.user]
