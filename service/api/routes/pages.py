"""The playground and the API reference. Neither loads anything from another host."""

from importlib import resources
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

router = APIRouter(include_in_schema=False)

_PLAYGROUND = Path(__file__).parents[2] / "playground"
_SWAGGER_UI = Path(str(resources.files("fastapi_offline"))) / "static"
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ASSETS = {
    path.name: path
    for path in (*_PLAYGROUND.iterdir(), *_SWAGGER_UI.glob("swagger-ui*"))
    if path.suffix in _MEDIA_TYPES
}

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; img-src 'self'"
)
_REVALIDATE = {"Cache-Control": "no-cache"}


@router.api_route("/", methods=["GET", "HEAD"])
async def playground() -> Response:
    # With Trusted Types and no policy, the browser refuses to parse any string as markup.
    return _page("index.html", f"{_POLICY}; require-trusted-types-for 'script'")


@router.api_route("/docs", methods=["GET", "HEAD"])
async def docs() -> Response:
    return _page("docs.html", f"{_POLICY} data:")


@router.get("/assets/{name}")
async def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    path = _ASSETS[name]
    return FileResponse(path, headers=_REVALIDATE, media_type=_MEDIA_TYPES[path.suffix])


def _page(name: str, policy: str) -> Response:
    headers = {
        "Content-Security-Policy": policy,
        # A page that opened this one could otherwise keep steering it through the URL.
        "Cross-Origin-Opener-Policy": "same-origin",
        **_REVALIDATE,
    }
    return FileResponse(_PLAYGROUND / name, headers=headers, media_type="text/html")
