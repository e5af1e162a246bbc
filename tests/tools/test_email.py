import asyncio
import contextlib
import email
import email.policy
import shutil
import ssl
import subprocess

import pytest

from hames.journal.values import File


class MailServer:
    """Speaks SMTP on loopback. `replies` overrides the answer to a line, or to "." for a message; None hangs up."""

    def __init__(self):
        self.lines, self.messages, self.replies = [], [], {}
        self.tls = None

    async def serve(self, reader, writer):
        writer.write(b"220 ready\r\n")
        while line := (await reader.readline()).decode().strip():
            self.lines.append(line)
            if line.upper() == "DATA":
                writer.write(b"354 go on\r\n")
                self.messages.append(parse((await reader.readuntil(b"\r\n.\r\n"))[:-3].replace(b"\n..", b"\n.")))
                line = "."
            usual = {"ehlo": "250-hello\r\n250 AUTH PLAIN", "auth": "235 in"}.get(line[:4].lower(), "250 ok")
            if (reply := self.replies.get(line.lower(), usual)) is None:
                break
            writer.write(f"{reply}\r\n".encode())
            if line == "STARTTLS":
                with contextlib.suppress(OSError):
                    await writer.start_tls(self.tls)
        writer.close()


def parse(data):
    return email.message_from_bytes(data, policy=email.policy.default)


@pytest.fixture
async def mail(desk):
    server = MailServer()
    async with await asyncio.start_server(server.serve, "127.0.0.1", 0) as listening:
        port = listening.sockets[0].getsockname()[1]
        server.settings = f'[smtp]\nhost = "127.0.0.1"\nport = {port}\nsender = "Reports <reports@example.com>"\n'
        await desk.open(settings=server.settings)
        yield server


async def send(desk, **fields):
    fields = {"to": "ops@example.com", "subject": "Sales", "body": "Hello", "retries": 1, **fields}
    return await desk.rig.run(lambda scope: desk.gate.send_email(scope, "mail", **fields))


async def test_an_email_arrives_whole(desk, mail):
    deck = File(bytes(range(256)), "周报.pptx", "application/zip")
    body = "你好\n.\nMAIL FROM:<x@example.com>\n"
    run = await send(
        desk, to=["ops@example.com", "李 <li@例子.example>"], subject="周报", body=body, attachments=[deck, None]
    )
    [message] = mail.messages
    [attachment] = message.iter_attachments()
    assert (message["Subject"], message["Message-ID"]) == ("周报", run["output"]["message_id"])
    assert message.get_body().get_content().replace("\r\n", "\n") == body
    assert (attachment.get_filename(), attachment.get_content()) == ("周报.pptx", deck.data)
    assert [line for line in mail.lines if line.lower().startswith("rcpt")] == [
        "rcpt TO:<ops@example.com>",
        "rcpt TO:<li@xn--fsqu00a.example>",
    ]


@pytest.mark.parametrize("subject", ["Hi\r\nBcc: x@example.org", "=?utf-8?q?Hi=0D=0ABcc:_x@example.org?=", "字" * 300])
async def test_a_subject_stays_text(desk, mail, subject):
    await send(desk, subject=subject)
    assert (mail.messages[0]["Subject"], mail.messages[0]["Bcc"]) == (subject.replace("\r\n", " "), None)


@pytest.mark.parametrize(
    "to",
    ["a@example.com\r\nBcc: x@example.org", "x@example.org, a@example.com", "x@example.org <a@example.com>", "", [], 7],
)
async def test_one_text_is_one_address(desk, mail, to):
    assert ((await send(desk, to=to))["error"]["code"], mail.lines) == ("bad_arguments", [])


async def test_an_attachment_is_never_a_path(desk, mail):
    assert (await send(desk, attachments="hames.toml"))["error"]["code"] == "bad_arguments"


async def test_one_refused_recipient_sends_to_none(desk, mail):
    mail.replies["rcpt to:<b@example.com>"] = "550 no such user"
    run = await send(desk, to=["a@example.com", "b@example.com"])
    assert "550 b@example.com: no such user" in run["error"]["message"]
    assert mail.messages == []


@pytest.mark.parametrize(
    ("reply", "status", "sent"), [(None, "blocked", 1), ("554 no", "failed", 1), ("451 later", "failed", 2)]
)
async def test_only_the_servers_word_says_that_a_message_was_not_taken(desk, mail, reply, status, sent):
    mail.replies["."] = reply
    assert ((await send(desk))["status"], len(mail.messages)) == (status, sent)


async def test_a_password_is_sent_in_the_clear_only_on_request(desk, mail):
    login = 'username = "u"\npassword = "p"\n'
    await desk.open(settings=mail.settings + login)
    assert "STARTTLS" in (await send(desk))["error"]["message"]
    assert not any(line.startswith("AUTH") for line in mail.lines)
    await desk.open(settings=mail.settings + login + "tls = false")
    assert (await send(desk))["status"] == "succeeded"
    assert "AUTH PLAIN AHUAcA==" in mail.lines


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
async def test_starttls_needs_a_certificate_that_is_trusted(desk, mail, monkeypatch):
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", "key", "-out", "cert"], cwd=desk.folder, check=True, capture_output=True)
    mail.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    mail.tls.load_cert_chain(desk.folder / "cert", desk.folder / "key")
    mail.replies = {"ehlo example.com": "250-hello\r\n250 STARTTLS", "starttls": "220 go on"}
    await desk.open(settings=mail.settings + "tls = true")
    assert "CERTIFICATE_VERIFY_FAILED" in (await send(desk))["error"]["message"]
    monkeypatch.setenv("SSL_CERT_FILE", str(desk.folder / "cert"))
    assert ((await send(desk))["status"], len(mail.messages)) == ("succeeded", 1)


async def test_an_outbox_gets_one_file_for_each_email(desk):
    await desk.open(settings='smtp.outbox = "out/box"')
    await send(desk, body={"total": 3})
    [path] = (desk.folder / "out/box").iterdir()
    assert (path.suffix, parse(path.read_bytes())["To"]) == (".eml", "ops@example.com")


async def test_with_no_mail_settings_it_says_what_to_set(desk):
    await desk.open()
    assert "[smtp]" in (await send(desk))["error"]["message"]


async def test_a_login_that_cannot_be_encoded_puts_nothing_in_doubt(desk, mail, monkeypatch):
    monkeypatch.setenv("MAIL_PASSWORD", "pässword")
    await desk.open(settings=mail.settings + 'username = "u"\npassword = "${MAIL_PASSWORD}"\ntls = false')
    run = await send(desk)
    assert run["status"] == "failed" and "ASCII" in run["error"]["message"]
