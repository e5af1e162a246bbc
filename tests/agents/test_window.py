from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hames.agents.context.memory import Memory
from hames.agents.context.window import MIN_ROOM_TOKENS, Window, clip, page
from hames.models.tokens import estimate, estimate_request

texts = st.builds(str.__mul__, st.text("ab 7,汉字\n\ud800", min_size=1, max_size=8), st.integers(1, 150))
said_by_user = st.builds(lambda text: {"message": {"role": "user", "content": text}, "by_user": True}, texts)


@st.composite
def replies(draw):
    """With up to four calls, of which some may have no result yet."""
    results = draw(st.lists(st.none() | texts, max_size=4))
    calls = [{"id": f"call{number}", "name": "tool", "args": {"text": draw(texts)}} for number in range(len(results))]
    message = {"role": "assistant", "content": draw(texts)} | ({"tool_calls": calls} if calls else {})
    return {"message": message, "results": {str(number): text for number, text in enumerate(results, 1) if text}}


@st.composite
def memories(draw):
    memory = Memory(opening="Never by air.", backbone=draw(st.lists(texts, max_size=3)))
    memory.apply({"add": {"message": {"role": "user", "content": memory.opening}, "by_user": True}})
    for block in draw(st.lists(said_by_user | replies(), max_size=12)):
        if block.get("by_user"):
            memory.apply({"request": block["message"]["content"], "request_at": memory.end})
        memory.apply({"add": block})
    memory.apply({"start": draw(st.integers(0, memory.end)), "summaries": draw(st.lists(texts, max_size=3))})
    return memory


@settings(max_examples=80, deadline=None, derandomize=True, suppress_health_check=["too_slow"])
@given(memories(), st.integers(MIN_ROOM_TOKENS, 6000), texts)
def test_at_every_window_size_a_request_fits_keeps_the_backbone_and_pairs_its_calls(memory, budget, instructions):
    assume(budget - estimate(instructions) - 5 >= MIN_ROOM_TOKENS)
    window = Window(budget, instructions)
    for start in (memory.start, window.compaction_point(memory)):
        assert memory.start <= start <= memory.end
        memory.start = start
        request = window.lay_out(memory)
        assert estimate_request(request.messages) == request.spent["used"] <= budget
        assert request.messages[1]["role"] == "user" and "Never by air." in request.messages[1]["content"]
        unanswered = []
        for message in request.messages:
            if message["role"] == "tool":
                assert message["tool_call_id"] == unanswered.pop(0)
            else:
                assert not unanswered
                unanswered = [call["id"] for call in message.get("tool_calls", ())]
        assert not unanswered


@settings(max_examples=100, deadline=None, derandomize=True, suppress_health_check=["too_slow"])
@given(texts, st.integers(60, 300))
def test_pages_fit_and_add_up_to_the_text(text, tokens):
    assert estimate(clip(text, tokens)) <= tokens
    read = ""
    while len(read) < len(text):
        shown = page(text, "12.1", tokens, len(read))
        assert estimate(shown) <= tokens
        read += shown.partition("\n[Characters")[0]
    assert read == text
