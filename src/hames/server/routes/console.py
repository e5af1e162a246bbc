"""Serves the console's static files. They hold no data, so they need no key."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.staticfiles import StaticFiles

from hames.errors import NotFound

router = APIRouter(include_in_schema=False)

_FILES = StaticFiles(directory=Path(__file__).parents[2] / "console")
# The system's table of types is not used, because on Windows it may list scripts as plain text.
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # An upgrade must never mix cached old modules with new ones.
}


@router.get("/")
async def open_console(request: Request) -> Response:
    return await get_console_file(request, "index.html")


@router.get("/console/{path:path}")
async def get_console_file(request: Request, path: str) -> Response:
    content_type = _TYPES.get(Path(path).suffix)
    if content_type is None:
        raise NotFound(f"the console has no file {path!r}")
    response = await _FILES.get_response(path, request.scope)
    response.headers.update({**_HEADERS, "Content-Type": f"{content_type}; charset=utf-8"})
    return response
