import time
from contextlib import asynccontextmanager

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from starlette.responses import JSONResponse
from starlette.routing import Route

from earlyfill import Settings
from tests.support.servers import SECRET, serve_function, site, token

KEYS = {
    "RS256": rsa.generate_private_key(65537, 2048),
    "ES256": ec.generate_private_key(ec.SECP256R1()),
}


async def agent(request):
    yield "Yes."


async def refusal(server, token):
    async with server.raw(token=token) as wire:
        return wire.ready.get("code"), wire.ready.get("message", "")


def signed(algorithm, kid=None, **claims):
    claims = {"sub": "ann", "exp": time.time() + 600, "aud": "chat", **claims}
    return jwt.encode(claims, KEYS[algorithm], algorithm, {"kid": kid or algorithm})


class Provider:
    def __init__(self):
        self.published, self.status, self.fetches = ["RS256"], 200, 0

    async def keys(self, _):
        self.fetches += 1
        keys = [
            jwt.get_algorithm_by_name(name).to_jwk(KEYS[name].public_key(), True) | {"kid": name}
            for name in self.published
        ]
        return JSONResponse({"keys": keys}, self.status)


@asynccontextmanager
async def behind(provider, **settings):
    async with (
        site(Route("/keys", provider.keys)) as url,
        serve_function(
            agent, auth_jwks_url=f"{url}/keys", auth_audience="chat", **settings
        ) as server,
    ):
        yield server


async def test_the_audience_the_issuer_and_a_clock_that_is_ahead():
    settings = {"auth_secret": SECRET, "auth_audience": "chat", "auth_issuer": "us"}
    async with serve_function(agent, **settings) as server:
        for claims, advice in (
            ({"aud": ["mail", "chat"], "nbf": time.time() + 2, "iat": time.time() + 2}, ""),
            ({"aud": "mail"}, "--auth-audience"),
            ({"aud": None}, "--auth-audience"),
            ({"aud": None, "client_id": "chat", "token_use": "access"}, ""),
            ({"aud": None, "client_id": "mail"}, "--auth-audience"),
            ({"aud": "mail", "client_id": "chat"}, "--auth-audience"),
            ({"iss": "them"}, "--auth-issuer"),
            ({"nbf": time.time() + 3600}, "nbf"),
            ({"exp": time.time() - 2}, "expired"),
        ):
            code, message = await refusal(server, token(**{"aud": "chat", "iss": "us", **claims}))
            assert (code, advice in message) == ("unauthorized" if advice else None, True)


async def test_a_token_for_some_audience_is_refused_with_advice_until_one_is_set():
    async with serve_function(agent, auth_secret=SECRET) as server:
        assert "--auth-audience" in (await refusal(server, token(aud="mail")))[1]
    with pytest.raises(ValueError, match="--auth-jwks-url"):
        Settings(auth_audience="chat")


async def test_only_the_providers_keys_sign_in_and_unknown_ones_cause_no_flood():
    async with behind(provider := Provider()) as server:
        assert (await refusal(server, signed("RS256")))[0] is None
        for bad in (
            None,
            signed("ES256"),
            signed("ES256", kid="RS256"),
            signed("RS256", aud="mail"),
            jwt.encode({"sub": "ann", "aud": "chat"}, SECRET, headers={"kid": "RS256"}),
            token(aud="chat", secret=None, algorithm="none"),
        ):
            assert (await refusal(server, bad))[0] == "unauthorized"
    assert provider.fetches == 1


async def test_keys_are_rotated_and_outlast_an_outage(monkeypatch):
    monkeypatch.setattr("earlyfill.chat.socket.tokens._RETRY_SECONDS", 0)
    monkeypatch.setattr("earlyfill.chat.socket.tokens._REFRESH_SECONDS", 0)
    async with behind(provider := Provider(), auth_secret=SECRET) as server:
        for provider.status, provider.published, algorithm, code in (
            (500, ["RS256"], "RS256", "backend_error"),
            (200, ["RS256"], "RS256", None),
            (500, ["RS256"], "RS256", None),
            (200, ["ES256"], "ES256", None),
            (200, ["ES256"], "RS256", "unauthorized"),
        ):
            assert (await refusal(server, signed(algorithm)))[0] == code
        assert (await refusal(server, token(aud="chat")))[0] is None
