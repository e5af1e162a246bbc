"""Turns every error into an application/problem+json response (RFC 9457) with a stable `code`."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hames import errors
from hames.journal.values import JsonObject
from hames.server.responses import JsonResponse
from hames.server.state import RETRY_AFTER_S, Full

MEDIA_TYPE = "application/problem+json"
MAX_LISTED_MISTAKES = 5

_STATUSES: dict[type[errors.HamesError], int] = {
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.UsageError: 400,
    errors.StepError: 400,  # In a route, this can only be about a value in the request.
    errors.RunError: 424,  # Clients retry after a 5xx, which would repeat the whole run.
    Full: 429,
    errors.StoreUnavailable: 503,
    errors.ArchiveError: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": str(RETRY_AFTER_S)}}
_HTTP_CODES = {404: "not_found", 405: "method_not_allowed", 413: "too_large"}
_OPENAI_PATHS = ("/v1/chat/", "/v1/models")


def handle_errors(app: FastAPI) -> None:
    for kind in (errors.HamesError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, answer_error)


async def answer_error(request: Request, error: Exception) -> JsonResponse:
    if isinstance(error, errors.HamesError):
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
        extra = {"run": error.run} if isinstance(error, errors.RunError) else {}
        extra |= {"violations": error.details["violations"]} if "violations" in error.details else {}
        return _problem(request, status, error.code, error.message, _HEADERS.get(status), extra)
    if isinstance(error, HTTPException):
        code = _HTTP_CODES.get(error.status_code, errors.UsageError.code)
        return _problem(request, error.status_code, code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        mistakes = [_describe_mistake(each) for each in error.errors()]
        return _problem(request, 400, errors.UsageError.code, "; ".join(mistakes[:MAX_LISTED_MISTAKES]))
    if isinstance(error, ClientDisconnect):
        return _problem(request, 400, errors.UsageError.code, "the body was cut off")
    return _problem(request, 500, "internal", "the server failed; its log says why")


def openai_error(code: str, message: str) -> JsonObject:
    """Put an error in the shape that OpenAI's clients expect."""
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
