"""The model of every run here. As an agent it works through an order, and then lists those that it remembers."""

from hames.testing import ScriptedModel

ROUNDS = [["invoice", "reserve"], ["charge"], ["ship"]]


def reply(request):
    if request.prompt.startswith("Rate"):
        return {"tone": "good"}
    orders, rounds_done = [], 0
    for message in request.messages:
        if message["role"] == "user" and message["content"].startswith("Order "):
            orders, rounds_done = [*orders, message["content"].split()[1]], 0
        rounds_done += message["role"] == "assistant"
    if rounds_done < len(ROUNDS):
        return [ScriptedModel.call(tool, order=orders[-1]) for tool in ROUNDS[rounds_done]]
    return f"Done: {', '.join(orders)}"
