"""The page at `/docs`, and its files. They hold no data, so they need no key; the page asks for one."""

from importlib import resources

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

router = APIRouter(include_in_schema=False)

_OWN, _SWAGGER_UI = resources.files(__package__) / "docs_page", resources.files("fastapi_offline") / "static"
_FOLDERS = {"main.js": _OWN, "swagger-ui-bundle.js": _SWAGGER_UI, "swagger-ui.css": _SWAGGER_UI}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.get("/docs")
async def page() -> Response:
    return FileResponse(str(_OWN / "index.html"), headers=_HEADERS)


@router.get("/docs/{name}")
async def page_file(name: str) -> Response:
    if name not in _FOLDERS:
        raise HTTPException(404)
    return FileResponse(str(_FOLDERS[name] / name), headers=_HEADERS)
