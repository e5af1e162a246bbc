"""Real processes, on a real pseudo-terminal or stopped by a real signal."""

import contextlib
import os
import pty
import signal
import subprocess

import pytest

from support.chat_server import ChatServer, call


@contextlib.contextmanager
def started(project, *args, **streams):
    with subprocess.Popen(
        project.command(*args), cwd=project.folder, env=os.environ | {"TERM": "xterm"}, **streams
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(descriptor, text):
    seen = b""
    while text.encode() not in seen:
        chunk = os.read(descriptor, 4096)
        assert chunk, seen
        seen += chunk
    return seen.decode()


@pytest.mark.parametrize(
    ("typed", "code", "paid"),
    [
        ("what\ny\n", 0, True),
        pytest.param("n\n", 0, False, marks=pytest.mark.heavy),
        pytest.param("\n", 3, False, marks=pytest.mark.heavy),
        pytest.param("\x04", 3, False, marks=pytest.mark.heavy),
    ],
)
def test_a_terminal_is_asked_on_the_spot(shop, typed, code, paid):
    keyboard, terminal = pty.openpty()
    args = ("run", "pay", "-p", "amount=500", "-p", "why=[red]rent\x1b[2J")
    try:
        with started(shop, *args, stdin=terminal, stdout=terminal, stderr=terminal) as process:
            shown = read_until(keyboard, "Approve?")
            assert "send needs approval: [red]rent\\u001b[2J" in shown
            assert '{"amount": 500}' in shown
            os.write(keyboard, typed.encode())
            read_until(keyboard, "hames approve" if code else " succeeded.")
            assert (process.wait(), (shop.folder / "ledger").exists()) == (code, paid)
    finally:
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.heavy)])
def test_an_interrupted_run_can_be_resumed(shop, number):
    os.mkfifo(shop.folder / "gate")
    with started(shop, "run", "slow_read", "--id", "a", stderr=subprocess.PIPE) as process:
        read_until(process.stderr.fileno(), "holding")
        process.send_signal(number)
        read_until(process.stderr.fileno(), "hames resume a")
        assert process.wait() == 128 + number
    shop.write({"mended": ""})
    assert shop.cli("resume", "a").stdout == "through\n"


@pytest.mark.heavy
@pytest.mark.parametrize(("impatient", "status"), [(False, "succeeded"), (True, "blocked")])
def test_ctrl_c_lets_an_effect_finish_unless_it_is_pressed_again(shop, impatient, status):
    os.mkfifo(shop.folder / "gate")
    with started(shop, "run", "slow_write", "--id", "a", stderr=subprocess.PIPE) as process:
        read_until(process.stderr.fileno(), "holding")
        process.send_signal(signal.SIGINT)
        read_until(process.stderr.fileno(), "effects in flight")
        if impatient:
            process.send_signal(signal.SIGINT)
        else:
            (shop.folder / "gate").write_text("")
        assert process.wait() == 130
    assert shop.cli("resume", "a", "--json").json["status"] == status


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("args", "reply"),
    [
        (
            ("plan", "Write", "--yes"),
            {"tasks": [{"name": "a", "type": "tool", "tool": "slow_write"}], "output": "done"},
        ),
        (("chat", "clerk"), call("slow_write")),
    ],
)
def test_sigterm_lets_the_effect_of_a_plan_or_a_chat_finish(shop, args, reply):
    os.mkfifo(shop.folder / "gate")
    with ChatServer(reply, lambda _: "Done") as model:
        shop.write(
            {
                "hames.toml": f'[models.default]\nmodel = "m"\nbase_url = "{model.url}"',
                "agents/clerk.yaml": "agent: {name: clerk, instructions: Help., tools: [slow_write]}",
            }
        )
        with started(shop, *args, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            os.write(process.stdin.fileno(), b"Write\n")
            read_until(process.stderr.fileno(), "holding")
            process.terminate()
            read_until(process.stderr.fileno(), "effects in flight")
            (shop.folder / "gate").write_text("")
            assert process.wait() == 143
        [run] = shop.cli("list", "--json").json
        assert shop.cli("resume", run["id"], "--json").json["status"] == "succeeded"
