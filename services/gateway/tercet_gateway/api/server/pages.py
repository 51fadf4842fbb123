"""The playground at `/` and the API page at `/docs`. They hold no data, so they need no key; each asks for one."""

from importlib import resources
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

router, playground_router = APIRouter(include_in_schema=False), APIRouter(include_in_schema=False)

_DOCS, _SWAGGER_UI = resources.files(__package__) / "docs_page", resources.files("fastapi_offline") / "static"
_DOCS_FOLDERS = {"main.js": _DOCS, "swagger-ui-bundle.js": _SWAGGER_UI, "swagger-ui.css": _SWAGGER_UI}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PLAYGROUND = Path(__file__).parents[2] / "playground" / "static"
_PLAYGROUND_FILES = {
    file.relative_to(_PLAYGROUND).as_posix(): (file.read_bytes(), _TYPES[file.suffix])
    for file in _PLAYGROUND.rglob("*")
    if file.suffix in _TYPES
}
_HEADERS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer", "Cache-Control": "no-cache"}
_DOCS_HEADERS = _HEADERS | {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
}
_PLAYGROUND_HEADERS = _HEADERS | {
    # With no trusted types, a browser refuses to turn any string into markup, so a model's output stays text.
    # A blob is the preview of a file that the user has attached.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "media-src blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
}


@router.get("/docs")
async def docs() -> Response:
    return FileResponse(str(_DOCS / "index.html"), headers=_DOCS_HEADERS)


@router.get("/docs/{name}")
async def docs_file(name: str) -> Response:
    if name not in _DOCS_FOLDERS:
        raise HTTPException(404)
    return FileResponse(str(_DOCS_FOLDERS[name] / name), headers=_DOCS_HEADERS)


@playground_router.get("/")
async def playground() -> Response:
    return await playground_file("index.html")


@playground_router.get("/playground/{name:path}")
async def playground_file(name: str) -> Response:
    if name not in _PLAYGROUND_FILES:
        raise HTTPException(404)
    content, media_type = _PLAYGROUND_FILES[name]
    return Response(content, headers=_PLAYGROUND_HEADERS, media_type=media_type)
