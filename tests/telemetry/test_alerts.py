import email

import pytest

from hames.definitions.settings import load_settings
from hames.errors import DefinitionError
from hames.runtime.engine import Engine
from hames.telemetry import alerts, observer
from support.watched import furnish

DOWN = {"name": "tool_down", "severity": "critical", "subject": "pay", "message": "<b> is down", "resolved": False}


@pytest.fixture
async def sound(project, model, receiver):
    furnish(project, model, f'[alerts]\nwebhook = "{receiver.url}/hook"\n')

    async def sound(engine=None, **changes):
        engine = engine or await project.engine()
        engine.store.notifications.publish("alert", DOWN | changes)
        await engine.telemetry.flush()
        return [alert["resolved"] for alert in receiver.alerts]

    return sound


async def test_an_alert_is_sent_once_by_all_processes_until_it_is_resolved_or_old(project, receiver, sound):
    assert await sound(resolved=True) == await sound(name="trifle", severity="info") == []
    assert await sound() == [False]
    async with Engine(project.folder) as other:
        assert await sound(other) == [False]
    project.clock.advance("61m")
    assert await sound() == [False, False]
    assert await sound(resolved=True) == await sound(resolved=True) == [False, False, True]
    assert await sound() == [False, False, True, False]
    assert receiver.alerts[0]["text"] == "[hames] critical: tool_down (pay): &lt;b&gt; is down"


async def test_a_secret_in_an_alert_is_neither_stored_nor_sent(project, model, receiver, sound, monkeypatch):
    monkeypatch.setenv("HOOK_TOKEN", "open-sesame")
    settings = f'[alerts]\nwebhook = "{receiver.url}/hook"\nwebhook_headers = {{ Token = "${{HOOK_TOKEN}}" }}\n'
    furnish(project, model, settings)
    assert await sound(subject="open-sesame", message="open-sesame is down") == [False]
    stored = await (await project.engine()).store.shared.get(alerts.KEY)
    assert stored and "sesame" not in str([stored, receiver.alerts])
    assert await sound(subject="open-sesame", resolved=True) == [False, True]


async def test_an_alert_that_did_not_get_through_goes_when_it_is_next_raised(receiver, sound, caplog):
    receiver.statuses = [404]
    assert await sound() == []
    assert "HTTP 404" in caplog.text and "/hook" not in caplog.text
    assert await sound() == [False]


async def test_an_alert_that_an_exit_cut_off_goes_when_it_is_next_raised(project, receiver, sound, monkeypatch):
    monkeypatch.setattr(observer, "CLOSE_GRACE_S", 0.05)
    receiver.open.clear()
    hints = (await project.engine()).store.notifications
    for subject in ("look", "pay"):
        hints.publish("alert", DOWN | {"subject": subject})
    await receiver.asked.wait()
    await project.restart()
    receiver.open.set()
    await sound(subject="pay")
    assert "pay" in [alert["subject"] for alert in receiver.alerts]


async def test_doubts_and_failures_are_mailed_once_for_each_workflow(project, model, flush):
    furnish(project, model, '[alerts]\nemail = "ops@example.com"\n[smtp]\noutbox = "mail"\n')
    for number, order in enumerate(("dropped", "lost", "dropped", "lost", "fine")):
        await project.run("order", {"order": order}, id=f"r{number}")
        await flush()
    mails = [email.message_from_bytes(file.read_bytes()) for file in (project.folder / "mail").iterdir()]
    assert sorted((mail["Subject"], mail.get_payload().strip()) for mail in mails) == [
        ("[hames] critical: effect_in_doubt (order)", "run r0 of order has an effect in doubt at charge"),
        ("[hames] warning: run_failed (order)", "run r1 of order failed with tool_failed"),
    ]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ('[alerts]\nemail = "ops@example.com"', "set host or outbox"),
        ('[alerts]\nemail = "a@example.com, b@example.com"', "not one email address"),
        ('[telemetry]\notlp_endpoint = "localhost:4318"', "http://"),
        ("[telemetry]\nsample_rate = 5", "sample_rate"),
    ],
)
def test_mistaken_settings_are_named(project, settings, complaint):
    project.write({"hames.toml": settings})
    with pytest.raises(DefinitionError, match=complaint):
        load_settings(project.folder)
