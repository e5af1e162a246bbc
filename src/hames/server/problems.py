"""Every error leaves as application/problem+json (RFC 9457), with a stable `code`."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hames.errors import (
    ArchiveError,
    Conflict,
    Forbidden,
    HamesError,
    NotFound,
    RunError,
    StepError,
    StoreUnavailable,
    Unauthorized,
    UsageError,
)
from hames.journal.values import JsonObject
from hames.server.pressure import RETRY_AFTER_S, Full
from hames.server.responses import JsonResponse

MEDIA_TYPE = "application/problem+json"
MAX_LISTED_MISTAKES = 5

_STATUSES: dict[type[HamesError], int] = {
    Unauthorized: 401,
    Forbidden: 403,
    NotFound: 404,
    Conflict: 409,
    UsageError: 400,
    StepError: 400,  # here it can only be about a value in the request
    RunError: 424,  # not 5xx, which clients answer by running it all again
    Full: 429,
    StoreUnavailable: 503,
    ArchiveError: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": str(RETRY_AFTER_S)}}
_HTTP_CODES = {404: "not_found", 405: "method_not_allowed", 413: "too_large"}
_OPENAI_PATHS = ("/v1/chat/", "/v1/models")


def handle_errors(app: FastAPI) -> None:
    for kind in (HamesError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, answer_error)


async def answer_error(request: Request, error: Exception) -> JsonResponse:
    if isinstance(error, HamesError):
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
        extra = {"run": error.run} if isinstance(error, RunError) else {}
        extra |= {"violations": error.details["violations"]} if "violations" in error.details else {}
        return _problem(request, status, error.code, error.message, _HEADERS.get(status), extra)
    if isinstance(error, HTTPException):
        code = _HTTP_CODES.get(error.status_code, UsageError.code)
        return _problem(request, error.status_code, code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        mistakes = [_describe_mistake(each) for each in error.errors()]
        return _problem(request, 400, UsageError.code, "; ".join(mistakes[:MAX_LISTED_MISTAKES]))
    if isinstance(error, ClientDisconnect):
        return _problem(request, 400, UsageError.code, "the body was cut off")
    return _problem(request, 500, "internal", "the server failed; its log says why")


def openai_error(code: str, message: str) -> JsonObject:
    """Where OpenAI's clients look for an error."""
    return {"error": {"message": message, "type": code, "code": code}}


def _describe_mistake(mistake: JsonObject) -> str:
    if mistake["type"] == "json_invalid":
        return f"the body is not JSON: {mistake['ctx']['error']} (char {mistake['loc'][-1]})"
    return f"{'.'.join(map(str, mistake['loc']))}: {mistake['msg']}"


def _problem(
    request: Request,
    status: int,
    code: str,
    detail: str,
    headers: Mapping[str, str] | None = None,
    extra: JsonObject | None = None,
) -> JsonResponse:
    body = {"title": HTTPStatus(status).phrase, "status": status, "code": code, "detail": detail, **(extra or {})}
    if request.scope["path"].startswith(_OPENAI_PATHS):
        body |= openai_error(code, detail)
    return JsonResponse(body, status, headers, MEDIA_TYPE)
