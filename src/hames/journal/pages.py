"""Stores the lists that mostly repeat from step to step, such as a conversation's messages, in pages that steps share.

A list's reference is a list of pages. Each is a blob's digest, but for the newest items, which are too few for a blob
of their own and stand in the reference itself. Older items share larger pages, so a long list needs few digests.
Boundaries depend on content, so a change at one place does not shift the later pages.
"""

import itertools
import operator
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from hames.journal.blobs import REFERENCES, Blob
from hames.journal.chat_form import SUFFIX, chat_form
from hames.journal.frozen import Frozen, once_if_frozen
from hames.journal.values import Json, JsonObject, encode_item, encode_items

# A blob takes about 500 bytes of rows and indexes, which a smaller page would not repay.
SMALLEST_PAGE_BYTES = 2048
LARGEST_PAGE_BYTES = 256 * 1024
PAGES_PER_MERGE = 6
LEVELS = 3
# The lists that are replaced whole, and do not grow.
_STEADY = ("tools",)


class _Page(NamedTuple):
    blob: Blob
    later_items: list[Json]  # The first item may keep the page, and leaving it out avoids a reference cycle.
    level: int = 0


class Split(NamedTuple):
    data: JsonObject
    pages: list[Blob]


def split(data: JsonObject, itemized: Sequence[str]) -> Split:
    """Replace the lists of these names, in the request and in the detail, by references."""
    small, references, blobs = dict(data), dict(data.get(REFERENCES, {})), list[Blob]()
    for name, holder in itertools.product(itemized, ("request", "detail")):
        if small.get(holder, {}).get(name):
            small[holder] = dict(small[holder])
            items = small[holder].pop(name)
            if name == "sent" and items == list(map(chat_form, data.get("request", {}).get("messages", ()))):
                references[f"{holder}.{name}{SUFFIX}"] = references["request.messages"]
                continue
            pages, newest = ([Blob.of(encode_items(items))], []) if name in _STEADY else _paginate(items)
            # Copies keep the event from holding all that was worked out from these items.
            newest = [dict(item) if type(item) is Frozen else item for item in newest]
            references[f"{holder}.{name}"] = [*(page.digest for page in pages), *([newest] if newest else [])]
            blobs += pages
    return Split(small | {REFERENCES: references} if references else small, blobs)


def _paginate(items: list[Json]) -> tuple[list[Blob], list[Json]]:
    """The first item gets its own page, because it is a system prompt that may change."""
    pages: list[tuple[Json, _Page]] = []
    start = 1
    while start < len(items) and (page := _kept_page(items, start) or _new_page(items, start)):
        pages.append((items[start], page))
        start += 1 + len(page.later_items)
        _keep(*pages[-1])
        while _merge_last(pages):
            _keep(*pages[-1])
    return [_own_page(items[0]), *(page.blob for _, page in pages)], items[start:]


@once_if_frozen
def _own_page(item: Json) -> Blob:
    return Blob.of(encode_items([item]))


def _new_page(items: list[Json], start: int) -> _Page | None:
    """Return None if the items from `start` on do not fill a page."""
    size = 0
    for end in range(start, len(items)):
        size += len(encoded := encode_item(items[end]))
        if size >= 2 * SMALLEST_PAGE_BYTES or (size >= SMALLEST_PAGE_BYTES and zlib.crc32(encoded) % 2):
            return _Page(Blob.of(encode_items(items[start : end + 1])), items[start + 1 : end + 1])
    return None


def _merge_last(pages: list[tuple[Json, _Page]]) -> bool:
    """Merge the last pages of one level into a page of the next, if there are enough of them."""
    last = pages[-1][1]
    group = [*itertools.takewhile(lambda each: each[1].level == last.level, reversed(pages))][::-1]
    is_boundary = len(group) >= 2 * PAGES_PER_MERGE or (len(group) >= PAGES_PER_MERGE and last.blob.digest < "8")
    if not is_boundary or last.level + 1 == LEVELS:
        return False
    group = group[-2 * PAGES_PER_MERGE :]
    if sum(len(page.blob.data) for _, page in group) > LARGEST_PAGE_BYTES:
        return False
    first, *later = (item for first, page in group for item in (first, *page.later_items))
    blob = Blob.of(b"[%b]" % b",".join(page.blob.data[1:-1] for _, page in group))
    pages[-len(group) :] = [(first, _Page(blob, later, last.level + 1))]
    return True


def _keep(first: Json, page: _Page) -> None:
    is_new = type(first) is Frozen and first.derived.get(_Page) is not page
    if is_new and all(type(item) is Frozen for item in page.later_items):
        first.derived[_Page] = page


def _kept_page(items: list[Json], start: int) -> _Page | None:
    """The page that began with this item in an earlier step, if the same items still follow it."""
    page: _Page | None = items[start].derived.get(_Page) if type(items[start]) is Frozen else None
    if page is None or len(page.later_items) >= len(items) - start:
        return None
    return page if all(map(operator.is_, page.later_items, itertools.islice(items, start + 1, None))) else None
