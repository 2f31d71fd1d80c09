"""The widget and the pages are built from `frontend/` into `static/`."""

from pathlib import Path

from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from ..backends.interface import Backend
from ..errors import SetupError
from ..settings import Settings

_STATIC = Path(__file__).with_name("static")
HEADERS = {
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
            response.headers.update(HEADERS)
            return response

        return Route(path, endpoint, middleware=[Middleware(GZipMiddleware)])

    names = ["earlyfill.js", "earlyfill-math.js", "icon.svg", "page.css", "status.css"]
    names += ["demo.css", "demo.js"] if demo else []
    names += ["earlyfill-attach.js"] if settings.api else []
    return [*([] if demo else [route("/", "chat.html")]), *(route(f"/{n}", n) for n in names)]


def greeting_route(page: Route, backend: Backend) -> Route:
    """Ollama's clients look for its greeting at `/`. Only a browser asks for HTML."""

    async def endpoint(request: Request) -> Response:
        is_java = request.headers.get("user-agent", "").startswith("Java")  # it asks for HTML too
        if "text/html" in request.headers.get("accept", "") and not is_java:
            response: Response = await page.endpoint(request)
        elif await backend.is_ready():
            response = PlainTextResponse("Ollama is running", headers=HEADERS)
        else:
            response = PlainTextResponse("Ollama can't be reached", 502, HEADERS)
        response.headers.add_vary_header("Accept")
        return response

    return Route("/", endpoint)


def demo_route(settings: Settings, backend: Backend, has_context: bool) -> Route:
    page = (_STATIC / "demo.html").read_text(encoding="utf-8")

    async def endpoint(_: Request) -> Response:
        """The page must know these before its widget connects."""
        facts = {
            "sends-drafts": settings.send_drafts,
            "shares-text": backend.info.shares_text,
            "is-remote": backend.info.relays and not backend.info.bills,
            "has-context": has_context,
        }
        flags = "".join(f' data-{name}="true"' for name, holds in facts.items() if holds)
        attributes = f'data-mode="{settings.chosen_mode}"{flags}'
        return HTMLResponse(page.replace("data-server", attributes), headers=HEADERS)

    return Route("/", endpoint)
