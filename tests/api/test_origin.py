import socket
from urllib.parse import urlsplit

import httpx
import pytest
import websockets

from earlyfill import Settings
from tests.support.servers import serve


async def handshake(server, origin, host=None):
    """The HTTP status. It always connects to loopback; `host` only goes in the header."""
    address = urlsplit(server.http)
    connection = socket.create_connection((address.hostname, address.port))
    url = f"ws://{host or address.netloc}/ws"
    try:
        async with websockets.connect(url, sock=connection, origin=origin, proxy=None):
            return 101
    except websockets.InvalidStatus as refusal:
        return refusal.response.status_code


async def test_only_the_servers_own_pages_may_connect(server):
    assert await handshake(server, None) == 101
    assert await handshake(server, server.http) == 101
    for origin in ("https://evil.example", "null", "http://127.0.0.1:1", f"{server.http}.example"):
        assert await handshake(server, origin) == 403


async def test_a_rebound_name_is_refused(server):
    assert await handshake(server, "http://evil.example", "evil.example") == 403
    assert await handshake(server, "http://localhost:9", "localhost:9") == 101
    async with httpx.AsyncClient(base_url=server.http, trust_env=False) as http:
        assert (await http.get("/healthz")).status_code == 200
        for host in ("evil.example", "[", "127.0.0.1.example"):
            assert (await http.get("/healthz", headers={"host": host})).status_code == 403


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("https://site.example", None, 101),
        ("http://site.example", None, 403),
        ("https://chat.example", "chat.example", 101),
        ("https://site.example", "other.example", 403),
    ],
)
async def test_the_operator_can_allow_more(tiny, origin, host, status):
    allowed = {"allow_origin": ["https://Site.example:443/"], "allow_host": ["chat.example"]}
    async with serve(tiny, **allowed) as server:
        assert await handshake(server, origin, host) == status


@pytest.mark.parametrize("origin", ["null", "file://"])
async def test_the_advice_for_a_page_opened_as_a_file_can_be_followed(server, origin, caplog):
    assert await handshake(server, origin) == 403
    advised = caplog.text.partition("--allow-origin ")[2].strip(".\n")
    assert Settings(allow_origin=[advised]).allow_origin == ("http://127.0.0.1:8001",)
    with pytest.raises(ValueError, match="serve the page's folder"):
        Settings(allow_origin=[origin])
