"""The widget and the pages are built from `frontend/` into `static/`."""

from pathlib import Path

from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from ..errors import SetupError
from ..settings import Settings

_STATIC = Path(__file__).with_name("static")
_HEADERS = {
    "Access-Control-Allow-Origin": "*",  # browsers fetch a module script with CORS
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
}


def page_routes(settings: Settings, demo: bool) -> list[Route]:
    if not (_STATIC / "earlyfill.js").is_file():
        raise SetupError("The widget hasn't been built. Run make install.")
    files = StaticFiles(directory=_STATIC)

    def route(path: str, name: str) -> Route:
        async def endpoint(request: Request) -> Response:
            response = await files.get_response(name, request.scope)
            response.headers.update(_HEADERS)
            return response

        return Route(path, endpoint, middleware=[Middleware(GZipMiddleware)])

    async def demo_page(_: Request) -> Response:
        """It must know these before its widget connects."""
        facts = {"mode": settings.mode, "backend": settings.backend}
        attributes = [f'data-{name}="{value}"' for name, value in facts.items()]
        attributes += ['data-sends-drafts="true"'] * settings.send_drafts
        return HTMLResponse(page.replace("data-server", " ".join(attributes)), headers=_HEADERS)

    page = (_STATIC / "demo.html").read_text(encoding="utf-8")
    names = ["earlyfill.js", "earlyfill-math.js", "icon.svg", "page.css"]
    names += ["demo.css", "demo.js"] if demo else []
    names += ["earlyfill-attach.js"] if settings.api else []
    home = Route("/", demo_page) if demo else route("/", "chat.html")
    return [home, *(route(f"/{name}", name) for name in names)]
