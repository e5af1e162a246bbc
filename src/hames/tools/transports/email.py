"""Sends email over SMTP, or writes it to an outbox folder. No field's value can inject a header or a recipient."""

import asyncio
import os
import re
import smtplib
import ssl
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from email import policy
from email.header import Header
from email.headerregistry import Address
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from functools import partial
from pathlib import Path

from hames.definitions.settings import SmtpSettings
from hames.definitions.templates.engine import as_text
from hames.errors import ToolError
from hames.journal.secrets import shorten
from hames.journal.values import File, Json, JsonObject, is_file
from hames.kernel.steps import Attempt, Step
from hames.store.archive.buckets import sync_folder
from hames.tools.contract import BadArguments, preparing_to_send

MAX_RECIPIENTS = 100
MAX_SUBJECT_CHARS = 900
NOTICE_TIMEOUT_S = 10
IMPLICIT_TLS_PORT = 465
_POLICY = policy.SMTP.clone(cte_type="7bit", refold_source="none")
_ADDRESS = re.compile(r"(?P<local>[A-Za-z0-9#$&'*+/=^_`{|}~.-]{1,64})@(?P<domain>[\w-]+(\.[\w-]+)*)")
_NAMED = re.compile(r"(?P<name>[^<>@\x00-\x1f]{0,200})<(?P<address>[^<>]*)>")
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]+")


def email_step(settings: SmtpSettings, folder: Path, fields: JsonObject) -> Step:
    outbox = folder / settings.outbox if settings.outbox else None

    def receipt(attempt: Attempt) -> JsonObject:
        return {"message_id": f"<{attempt.key}@{_address(settings.sender).domain}>"}

    async def send(attempt: Attempt) -> JsonObject:
        if not (outbox or settings.host):
            raise ToolError("to send email, set host or outbox under [smtp] in hames.toml", code="no_smtp")
        with preparing_to_send():
            files = [await attempt.run.read_file(file) for file in _attachments(fields["attachments"])]
            message = await asyncio.to_thread(_compose, settings.sender, fields, files)
        message.set_raw("Message-ID", receipt(attempt)["message_id"])
        message["Date"] = formatdate(attempt.run.clock.now(), usegmt=True)
        if outbox:
            await attempt.in_thread(partial(_write, outbox / f"{attempt.key}.eml", message))
        else:
            await attempt.in_thread(partial(deliver, settings, message, step.timeout_s or NOTICE_TIMEOUT_S))
        return receipt(attempt)

    async def look_in_outbox(attempt: Attempt) -> JsonObject:
        assert outbox
        return {"happened": (outbox / f"{attempt.key}.eml").exists(), "output": receipt(attempt)}

    step = Step("email_send", fields, send, effect="once", reconcile=look_in_outbox if outbox else None)
    step.needs_thread = True
    return step


def send_notice(settings: SmtpSettings, folder: Path, to: list[str], subject: str, body: str) -> None:
    """Send an email from the runtime itself, outside any run. This function blocks."""
    message = _compose(settings.sender, {"to": to, "subject": subject, "body": body}, [])
    message["Message-ID"] = make_msgid(domain=_address(settings.sender).domain)
    message["Date"] = formatdate(usegmt=True)
    if settings.outbox:
        _write(folder / settings.outbox / f"notice-{uuid.uuid4().hex}.eml", message)
    else:
        deliver(settings, message, NOTICE_TIMEOUT_S)


def _compose(sender: str, fields: JsonObject, files: list[File]) -> EmailMessage:
    recipients = fields["to"] if isinstance(fields["to"], list) else [fields["to"]]
    if not 1 <= len(recipients) <= MAX_RECIPIENTS:
        raise BadArguments(f"an email takes 1 to {MAX_RECIPIENTS} recipients, not {len(recipients)}")
    message = EmailMessage(_POLICY)
    message["From"] = _address(sender)
    message["To"] = [_address(recipient) for recipient in recipients]
    subject = _one_line(as_text(fields["subject"]))[:MAX_SUBJECT_CHARS]
    if "=?" in subject:  # Mail readers would otherwise decode this text as an RFC 2047 encoded word.
        message.set_raw("Subject", Header(subject, "utf-8", header_name="Subject").encode())
    else:
        message["Subject"] = subject
    message.set_content(as_text(fields["body"]).encode("utf-8", "replace").decode())
    for file in files:
        kind = re.match(r"(?!multipart/|message/)([\w.+-]+)/([\w.+-]+)", file.content_type, re.ASCII)
        maintype, subtype = kind.groups() if kind else ("application", "octet-stream")
        message.add_attachment(file.data, maintype, subtype, filename=_one_line(file.name).replace("=?", "=_"))
    return message


def _address(text: Json) -> Address:
    """Parse exactly one address, so that a guard that checks how the text ends has seen the only recipient."""
    bare = text.strip() if isinstance(text, str) else ""
    named = _NAMED.fullmatch(bare)
    found = _ADDRESS.fullmatch(named["address"] if named else bare)
    with suppress(UnicodeError):
        if found and "=?" not in bare:
            name = _one_line(named["name"]).strip('"') if named else ""
            return Address(name, found["local"], found["domain"].encode("idna").decode())
    raise BadArguments(f"{shorten(as_text(text), 200)!r} is not one email address; give several as a list")


def _attachments(value: Json) -> Iterator[JsonObject]:
    if isinstance(value, list):
        for item in value:
            yield from _attachments(item)
    elif is_file(value):
        yield value
    elif value is not None:
        raise BadArguments(
            f"an attachment must be a file that a task or a param gave, not {shorten(as_text(value), 200)!r}"
        )


def _one_line(text: str) -> str:
    return _CONTROLS.sub(" ", text).strip()


def _write(path: Path, message: EmailMessage) -> None:
    draft = path.with_name(f".{path.stem}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(message.as_bytes())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise ToolError(f"cannot write to the outbox: {error}", code="email_failed") from None
    with suppress(OSError):  # Not every system can sync a folder.
        sync_folder(path.parent)


def deliver(settings: SmtpSettings, message: EmailMessage, timeout_s: float) -> None:
    """Send to all recipients or to none. Only a connection lost after DATA begins leaves the outcome unknown."""
    sender = message["From"].addresses[0]
    with _nothing_sent_on(OSError):
        server = _connect(settings, sender.domain, timeout_s)
    with closing(server):
        with _nothing_sent_on(OSError):
            _log_in(server, settings)
            _expect_ok(server.mail(sender.addr_spec), sender)
            for recipient in message["To"].addresses:
                _expect_ok(server.rcpt(recipient.addr_spec), recipient)
        with _nothing_sent_on(smtplib.SMTPDataError):
            code, reply = server.data(message.as_bytes())
            if 400 <= code < 600:
                raise smtplib.SMTPDataError(code, reply)
            if code != 250:
                raise smtplib.SMTPServerDisconnected("the server's reply to the message was unreadable")
        with suppress(OSError):
            server.quit()


def _tls(settings: SmtpSettings) -> str | None:
    if isinstance(settings.tls, str):
        return settings.tls
    if settings.tls or (settings.tls is None and (settings.username or settings.port == IMPLICIT_TLS_PORT)):
        return "implicit" if settings.port == IMPLICIT_TLS_PORT else "starttls"
    return None


def _connect(settings: SmtpSettings, domain: str, timeout_s: float) -> smtplib.SMTP:
    host, tls = settings.host or "", _tls(settings)
    if tls == "implicit":
        port = settings.port or IMPLICIT_TLS_PORT
        return smtplib.SMTP_SSL(host, port, domain, timeout=timeout_s, context=ssl.create_default_context())
    return smtplib.SMTP(host, settings.port or (587 if tls else 25), domain, timeout_s)


def _log_in(server: smtplib.SMTP, settings: SmtpSettings) -> None:
    if _tls(settings) == "starttls":
        server.starttls(context=ssl.create_default_context())
    server.ehlo_or_helo_if_needed()
    if settings.username and settings.password:
        if not (settings.username + settings.password).isascii():  # smtplib's error would put the email in doubt.
            raise ToolError("the username and password under [smtp] must be ASCII", code="email_failed")
        server.login(settings.username, settings.password)


def _expect_ok(answer: tuple[int, bytes], address: Address) -> None:
    code, reply = answer
    if code not in (250, 251):
        raise smtplib.SMTPResponseException(code, f"{address.addr_spec}: ".encode() + reply)


@contextmanager
def _nothing_sent_on(kind: type[OSError]) -> Iterator[None]:
    """Turn errors of this kind into a `ToolError`, which tells the kernel that no email was sent."""
    try:
        yield
    except kind as error:
        if isinstance(error, smtplib.SMTPResponseException):
            reply = error.smtp_error
            reason = f"{error.smtp_code} {reply.decode(errors='replace') if isinstance(reply, bytes) else reply}"
            is_temporary = 400 <= error.smtp_code < 500
        else:
            reason, is_temporary = str(error), not isinstance(error, smtplib.SMTPNotSupportedError | ssl.SSLError)
        message = f"the mail server took no message: {reason}"
        raise ToolError(message, code="email_failed", retryable=is_temporary) from None
