"""Stand-ins for servers that can't run here, after their docs and source. Each swaps its model."""

from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from benchmarks.service import Service


class Swapping(Service):
    """As it is, it tells nothing of what is loaded."""

    def __init__(self, *names, loaded=None):
        super().__init__()
        self.names, self.loaded, self.swaps, self.keys = names, loaded, 0, []

    def pages(self):
        return {"/v1/models": {"data": [{"id": each} for each in self.names]}}

    def missing(self, request):
        return Response(status_code=404)

    def routes(self):
        async def other(request):
            self.keys.append(request.headers.get("authorization"))
            page = self.pages().get(request.url.path)
            return self.missing(request) if page is None else JSONResponse(page)

        chat = Route("/v1/chat/completions", self._complete, methods=["POST"])
        return [chat, Route("/{path:path}", other, methods=["GET", "POST"])]

    async def answer(self, body):
        self.swaps += self.loaded not in (None, body["model"])
        self.loaded = body["model"]
        return await super().answer(body)


class LmStudio(Swapping):
    def pages(self):
        def about(key, kind="llm"):
            is_loaded = key == self.loaded or kind == "embedding"
            instances = [{"id": key, "config": {"context_length": 4096}}] * is_loaded
            return {"type": kind, "key": key, "loaded_instances": instances}

        models = [*map(about, self.names), about("vectors", "embedding")]
        return super().pages() | {"/api/v1/models": {"models": models}}

    def missing(self, request):
        return JSONResponse({"error": f"Unexpected endpoint or method. ({request.url.path})"})


class LlamaSwap(Swapping):
    def pages(self):
        listed = [{"id": each, "owned_by": "llama-swap"} for each in self.names]
        listed.append(
            {"id": "far", "owned_by": "llama-swap", "meta": {"llamaswap": {"peerID": "x"}}}
        )
        running = [{"model": self.loaded, "state": "ready"}] * bool(self.loaded)
        return {
            "/v1/models": {"data": listed},
            "/running": {"running": running},
            "/api/version": {"version": "1"},
        }


class Vllm(Swapping):
    def pages(self):
        listed = [{"id": each, "owned_by": "vllm", "max_model_len": 32_768} for each in self.names]
        return {"/v1/models": {"data": listed}, "/version": {"version": "0.32.0"}}


class Gateway(Swapping):
    """It passes on the list of a vLLM that is behind it, and nothing else of that."""

    def pages(self):
        return {"/v1/models": Vllm.pages(self)["/v1/models"]}
