"""An https address is reached through the user's proxy, however its variable is spelt."""

import asyncio

import httpx
import pytest

from earlyfill import SetupError
from earlyfill.outbound import transport_to


@pytest.fixture(autouse=True)
def _no_proxy_from_outside(monkeypatch):
    for name in ("https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.mark.parametrize(
    ("scheme", "greeting"), [("socks://", b"\x05"), ("socks5://", b"\x05"), ("", b"C")]
)
async def test_the_proxy_is_spoken_to_in_its_protocol(monkeypatch, scheme, greeting):
    async def greet(reader, writer):
        heard.append(await reader.read(1))
        writer.write(b"\x05\xff")  # a refusal
        writer.close()

    heard, url = [], "https://engine.invalid"
    async with await asyncio.start_server(greet, "127.0.0.1") as proxy:
        monkeypatch.setenv("ALL_PROXY", f"{scheme}127.0.0.1:{proxy.sockets[0].getsockname()[1]}/")
        async with httpx.AsyncClient(transport=transport_to(url)) as http:
            with pytest.raises(httpx.TransportError):
                await http.get(url)
    assert heard == [greeting]


def test_a_proxy_of_an_unknown_kind_is_named_only_where_it_would_be_used(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks4://ann:sesame@127.0.0.1:9")
    monkeypatch.setenv("NO_PROXY", ".exempt.invalid")
    for url in ("http://engine.invalid", "https://localhost", "https://a.exempt.invalid"):
        transport_to(url)
    with pytest.raises(SetupError, match="ALL_PROXY") as refusal:
        transport_to("https://engine.invalid")
    assert "sesame" not in str(refusal.value)
