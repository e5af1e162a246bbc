"""Lists that grow from step to step are stored in shared pages, and read back exactly."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hames.journal import blobs, pages
from hames.journal.compression import compress_event, decode_event
from hames.journal.events import Event, Kind, PackedEvent, stored_data, unmasked
from hames.journal.frozen import Frozen
from hames.journal.secrets import Secrets
from hames.journal.values import decode, encode, to_json


def conversation(length):
    words = random.Random(length).randbytes
    return [Frozen({"role": "user", "content": words(150).hex()}) for _ in range(length)]


def stored(messages):
    small, new = pages.split({"request": {"messages": messages}}, ["messages"])
    return decode(encode(small)), {page.digest: page.data for page in new}


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 400), st.booleans()), max_size=6))
def test_a_list_reads_back_as_it_was_however_it_changed_between_steps(edits):
    history = conversation(400)
    for start, stop, is_replaced in edits:
        history[start : start + is_replaced] = conversation(int(is_replaced))
        shown = [history[0], *history[min(start, stop) : max(start, stop)]]
        assert blobs.restore(*stored(shown)) == {"request": {"messages": shown}}


def test_a_growing_list_stores_each_item_a_few_times_and_needs_few_references():
    history, contents, most = conversation(2000), {}, 0
    for length in range(2, len(history), 2):
        small, new = stored(history[:length])
        contents |= new
        most = max(most, len(list(blobs.referenced(small))))
    assert sum(map(len, contents.values())) < pages.LEVELS * len(encode(history)) and most < 32


def test_a_resumed_run_works_out_the_same_pages_as_the_run_that_grew_the_list():
    history = conversation(600)
    for length in range(2, len(history), 7):
        assert stored(history[:length]) == stored(to_json(history[:length]))


def test_a_copy_of_a_frozen_message_may_be_changed():
    [copy] = to_json([original := Frozen({"calls": [{"id": 1}]})])
    copy["calls"][0]["id"] = 2
    assert type(copy) is dict and original == {"calls": [{"id": 1}]}


@pytest.mark.parametrize("text", ["", "你好 \ud83d" * 500])
def test_an_event_reads_back_whether_or_not_it_is_compressed(text):
    assert decode_event(compress_event(encode({"output": text}))) == {"output": text}


ASKED = [
    {"role": "system", "content": "Be brief."},
    {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "name": "shop.find", "args": {"名": [1.5, None]}}]},
    {"role": "tool", "content": "Found", "tool_call_id": "1", "name": "shop.find"},
]
FUNCTION = {"name": "shop__find", "arguments": '{"名":[1.5,null]}'}
SENT = [
    {"role": "system", "content": "Be brief."},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": FUNCTION}]},
    {"role": "tool", "content": "Found", "tool_call_id": "1"},
]


@pytest.mark.parametrize(
    ("sent", "is_shared"), [(SENT * 40, True), (SENT * 39, False), ([each | {"x": 1} for each in SENT * 40], False)]
)
def test_what_was_sent_reads_back_exactly_and_shares_pages_only_in_its_usual_form(sent, is_shared):
    data = {"request": {"messages": ASKED * 40}, "detail": {"sent": sent}}
    small, new = pages.split(data, ["messages", "sent"])
    contents = {page.digest: page.data for page in new}
    assert encode(blobs.restore(blobs.only(small, "detail"), contents)) == encode({"detail": {"sent": sent}})
    assert (contents == stored(ASKED * 40)[1]) == is_shared


@pytest.mark.parametrize("said", ["hello", "the key is hunter2-secret", "${KEY} only looks like one"])
def test_a_packed_event_reads_as_it_would_after_a_resume(said):
    secrets = Secrets({"KEY": "hunter2-secret"})
    masked = secrets.mask({"type": "model", "output": said})
    packed = PackedEvent(unmasked(Event(7, Kind.STEP_DONE, "turn#1", 1.0, masked), secrets), secrets)
    assert (packed.data, stored_data(packed)) == ({"type": "model", "output": said}, masked)
    assert not hasattr(packed, "other")
