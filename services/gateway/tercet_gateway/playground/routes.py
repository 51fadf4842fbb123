"""The page at `/`, and its files. They hold no data, so they need no key; the page asks for one."""

from pathlib import Path

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

router = APIRouter(include_in_schema=False)

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATIC = Path(__file__).parent / "static"
_FILES = {
    file.relative_to(_STATIC).as_posix(): (file.read_bytes(), _TYPES[file.suffix])
    for file in _STATIC.rglob("*")
    if file.suffix in _TYPES
}
_HEADERS = {
    # With no trusted types, a browser refuses to turn any string into markup, so a model's output stays text.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.get("/")
async def page() -> Response:
    return await page_file("index.html")


@router.get("/playground/{name:path}")
async def page_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    content, media_type = _FILES[name]
    return Response(content, headers=_HEADERS, media_type=media_type)
