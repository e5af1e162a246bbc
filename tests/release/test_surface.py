from release.surface import SNAPSHOT, describe

RENEW = "in tests/, run `python -m release.surface`"


def test_the_public_surface_is_as_released():
    kept, today = (set(text.splitlines()) for text in (SNAPSHOT.read_text("utf-8"), describe()))
    lost, added = sorted(kept - today), sorted(today - kept)
    changes = "\n".join([*(f"- {line}" for line in lost), *(f"+ {line}" for line in added)])
    assert not lost, f"this removes or changes what users rely on. If it only widens it, {RENEW}\n{changes}"
    assert not added, f"this will be kept for good. If it must be public, {RENEW}\n{changes}"
