"""The widget and the pages, which are built from `frontend/` into `static/`."""

from pathlib import Path

from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from ..errors import SetupError

_STATIC = Path(__file__).with_name("static")
_HEADERS = {
    "Access-Control-Allow-Origin": "*",  # browsers fetch a module script with CORS
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
}


def page_routes(demo: bool, attach: bool) -> list[Route]:
    if not (_STATIC / "earlyfill.js").is_file():
        raise SetupError("The widget hasn't been built. Run make install.")
    files = StaticFiles(directory=_STATIC)

    def route(path: str, name: str) -> Route:
        async def endpoint(request: Request) -> Response:
            response = await files.get_response(name, request.scope)
            response.headers.update(_HEADERS)
            return response

        return Route(path, endpoint, middleware=[Middleware(GZipMiddleware)])

    names = ["earlyfill.js", "earlyfill-math.js", "icon.svg", "page.css"]
    names += ["demo.css", "demo.js"] if demo else []
    names += ["earlyfill-attach.js"] if attach else []
    home = route("/", "demo.html" if demo else "chat.html")
    return [home, *(route(f"/{name}", name) for name in names)]
