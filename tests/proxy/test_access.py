"""Who may use the OpenAI routes, and how much."""

import asyncio

import httpx
import pytest
import websockets
from pydantic import ValidationError

from earlyfill import Settings, SetupError, create_app
from tests.support.application import application, asking, in_front_of_a_service
from tests.support.servers import SECRET, ask, eventually, serve

ROUTES = [
    ("GET", "/v1/models"),
    ("POST", "/v1/chat/completions"),
    ("POST", "/v1/chat/hints"),
    ("DELETE", "/v1/chat/hints"),
]


async def statuses(app, **headers):
    asked = (app.http.request(*route, json=asking("why"), headers=headers) for route in ROUTES)
    answers = [await each for each in asked]
    assert all(each.json()["error"]["message"] for each in answers if each.is_client_error)
    return [each.status_code for each in answers]


async def test_without_the_flag_there_is_no_new_route(tiny):
    async with application(serve(tiny)) as app:
        for method, path in [*ROUTES, ("GET", "/earlyfill-attach.js")]:
            assert (await app.http.request(method, path)).status_code == 404
        with pytest.raises(websockets.InvalidStatus):
            await app.typing()


@pytest.mark.parametrize("given", [{"host": "0.0.0.0"}, {"auth_secret": SECRET}])
def test_it_needs_a_key_beyond_loopback_and_beside_sign_in(given):
    with pytest.raises(ValidationError, match="EARLYFILL_API_KEY"):
        Settings(api=True, **given)
    assert Settings(api=True, api_key="key", **given).api


def test_it_needs_a_key_beside_the_hosts_own_sign_in():
    with pytest.raises(SetupError, match="EARLYFILL_API_KEY"):
        create_app(Settings(api=True), authenticate=print)


async def test_every_route_needs_the_key():
    async with in_front_of_a_service(api_key="key") as app:
        assert await statuses(app) == await statuses(app, Authorization="Bearer ke") == [401] * 4
        assert not app.service.requests
        assert await statuses(app, Authorization="Bearer key") == [200, 200, 202, 204]


async def test_without_a_key_a_proxied_client_is_refused(app):
    assert await statuses(app, **{"X-Forwarded-For": "192.0.2.1"}) == [403] * 4


async def test_only_pages_of_an_allowed_origin_get_in():
    async with in_front_of_a_service(allow_origin=["https://ours.example"]) as app:
        for origin in ("https://theirs.example", "null"):
            assert await statuses(app, Origin=origin) == [403] * 4
            with pytest.raises(websockets.InvalidStatus):
                await app.typing(origin=origin)
        assert not app.service.requests
        asked = {"Origin": "https://ours.example", "Access-Control-Request-Method": "POST"}
        preflight = await app.http.options("/v1/chat/hints", headers=asked)
        assert preflight.headers["access-control-allow-origin"] == "https://ours.example"
        assert await statuses(app, Origin="https://ours.example") == [200, 200, 202, 204]


@pytest.mark.parametrize(
    ("allowed", "ours", "theirs"),
    [
        ("vscode-webview://*", "vscode-webview://0a1b-c2", "https://0a1b-c2"),
        ("https://*.a.example", "https://x.y.a.example", "https://x.a.example.b.example"),
        ("https://*.a.example", "https://x.a.example:443", "https://nota.example"),
        ("http://localhost:*", "http://localhost:5173", "http://localhost.b.example"),
    ],
)
async def test_an_origin_may_have_a_star(allowed, ours, theirs):
    async with in_front_of_a_service(allow_origin=[allowed]) as app:
        assert await statuses(app, Origin=ours) == [200, 200, 202, 204]
        assert await statuses(app, Origin=theirs) == [403] * 4


@pytest.mark.parametrize(
    "origin",
    ["https://a.example*", "*://a", "https://a?b", "https://ann@a", "https://bücher.example"],
)
def test_an_origin_that_would_never_match_or_match_too_much_is_refused(origin):
    with pytest.raises(ValidationError, match="write an origin like"):
        Settings(allow_origin=[origin])


@pytest.mark.parametrize(
    "data", [b"", b"[]", b"\xff", b'{"a": NaN}', b'{"a": "\\ud800"}', b'{"a":' * 5000]
)
async def test_a_hint_that_is_no_json_object_is_a_400(app, data):
    answer = await app.http.post("/v1/chat/hints", content=data)
    assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")


async def test_an_unknown_route_or_method_gets_openais_error(app):
    assert "--pass-route" in (await app.http.post("/v1/files")).json()["error"]["message"]
    assert (await app.http.get("/v1/chat/hints")).status_code == 405


async def test_a_large_body_is_refused_with_or_without_a_length():
    async def endless():
        for _ in range(100):
            yield b" " * 1000

    async with in_front_of_a_service(max_body_size=2000, max_hint_size=1000) as app:
        assert (await app.hint(asking("x" * 1500))).status_code == 413
        assert (await app.complete(asking("x" * 1500))).status_code == 200
        assert (await app.complete(asking("x" * 2500))).status_code == 413
        assert (await app.http.post("/v1/chat/completions", content=endless())).status_code == 413


async def test_a_flood_of_hints_is_refused_and_spares_other_channels():
    async with in_front_of_a_service(hints_per_second=1) as app:
        answers = [await app.hint(asking("x" * n), "flood") for n in range(1, 20)]
        assert {each.status_code for each in answers} == {202, 429}
        assert (await app.hint(asking("why"), "calm")).status_code == 202
        answers = [await app.hint(asking("x"), str(n)) for n in range(300)]
        assert {each.status_code for each in answers} == {202, 429}
        assert (await app.complete(asking("why"))).status_code == 200
        assert (await app.withdraw("flood")).status_code == 204


async def test_channels_are_limited():
    async with in_front_of_a_service(max_channels=2) as app:
        assert [(await app.hint(asking("x"), c)).status_code for c in "abca"] == [
            202,
            202,
            429,
            202,
        ]
        await app.withdraw("a")
        assert (await app.hint(asking("x"), "c")).status_code == 202


async def test_completions_count_among_the_replies():
    async with in_front_of_a_service(max_replies=1) as app:
        app.service.flowing.clear()
        first = asyncio.create_task(app.complete(asking("one")))
        await eventually(lambda: app.service.requests)
        assert (await app.complete(asking("two"))).status_code == 503
        app.service.flowing.set()
        await first
        assert (await app.complete(asking("two"))).status_code == 200


@pytest.mark.parametrize("frame", [b"{}", "[", '{"type": "hello"}', '{"type":"input","keep":-1}'])
async def test_a_bad_frame_closes_the_typing_socket(app, frame):
    async with app.typing() as socket:
        await socket.send(frame)
        with pytest.raises(websockets.ConnectionClosed, match="bad_message"):
            await socket.recv()


async def test_typing_sockets_are_limited_and_leave_the_chat_its_connections():
    async with in_front_of_a_service(max_connections=1) as app, app.typing(), app.typing() as extra:
        with pytest.raises(websockets.ConnectionClosed, match="overloaded"):
            await extra.recv()
        async with app.server.connect() as chat:
            assert chat.ready.session


async def test_a_hint_needs_messages_but_not_too_many(app):
    for messages in (None, [], [7], asking(*"a" * 1001)["messages"]):
        assert (await app.hint({"messages": messages})).status_code == 400


async def test_an_idle_connection_outlasts_the_time_for_which_clients_keep_one(app):
    limits = httpx.Limits(keepalive_expiry=None)
    async with httpx.AsyncClient(base_url=app.server.http, limits=limits, trust_env=False) as http:
        first = await http.get("/v1/models")
        await asyncio.sleep(httpx.Limits().keepalive_expiry + 0.5)
        second = await http.get("/v1/models")
    assert first.extensions["network_stream"] is second.extensions["network_stream"]


async def test_the_key_guards_the_websocket_chat_too():
    async with in_front_of_a_service(api_key="key", model="small") as app:
        for given in (None, "", "ke", "kéy"):
            async with app.server.raw(token=given) as wire:
                assert wire.ready["code"] == "unauthorized"
        assert not app.service.requests
        for way in ({"token": "key"}, {"additional_headers": {"Authorization": "Bearer key"}}):
            async with app.server.connect(**way) as chat:
                assert (await ask(chat, "why")).text
