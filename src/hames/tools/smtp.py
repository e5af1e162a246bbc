"""One SMTP exchange, and what its ending says about the effect."""

import smtplib
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from email.headerregistry import Address
from email.message import EmailMessage

from hames.definitions.tool_settings import SmtpSettings
from hames.errors import ToolError

IMPLICIT_TLS_PORT = 465


def deliver(settings: SmtpSettings, message: EmailMessage, timeout_s: float) -> None:
    """Nothing is sent before DATA, and then only to all recipients. A drop after DATA leaves the outcome unknown."""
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
        if not (settings.username + settings.password).isascii():  # smtplib would raise, and put the email in doubt
            raise ToolError("the username and password under [smtp] must be ASCII", code="email_failed")
        server.login(settings.username, settings.password)


def _expect_ok(answer: tuple[int, bytes], address: Address) -> None:
    code, reply = answer
    if code not in (250, 251):
        raise smtplib.SMTPResponseException(code, f"{address.addr_spec}: ".encode() + reply)


@contextmanager
def _nothing_sent_on(kind: type[OSError]) -> Iterator[None]:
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
