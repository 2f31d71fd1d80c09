"""A JWT names a user, and is signed with the server's secret or an identity provider's key."""

import asyncio
import logging
import math
import time

import httpx
import jwt
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...core import User
from ...errors import EarlyfillError
from ...outbound import transport_to
from ...settings import Settings

log = logging.getLogger(__name__)

_CLOCK_SECONDS = 60  # how far the signer's clock may be ahead of ours
_FETCH_SECONDS = 5
_REFRESH_SECONDS = 300  # so a key that was withdrawn stops working
_RETRY_SECONDS = 5  # between two fetches, however many tokens name an unknown key


class _Claims(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    sub: str = Field(min_length=1)
    exp: float
    # Any constraint makes pydantic refuse a lone surrogate, which would crash the tokenizer.
    tenant: str | None = Field(None, min_length=0)
    system: str | None = Field(None, min_length=0)


def expired() -> EarlyfillError:
    return EarlyfillError("unauthorized", "The token has expired. Reconnect with a fresh one.")


class TokenReader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._keys = _PublicKeys(settings.auth_jwks_url) if settings.auth_jwks_url else None

    async def read(self, token: str | None) -> User:
        if not token:
            raise EarlyfillError("unauthorized", "Send a token in hello.")
        try:
            key, algorithm = await self._key(jwt.get_unverified_header(token))
            # Amazon Cognito's access tokens name their client in place of an audience.
            unchecked = jwt.decode(token, options={"verify_signature": False})
            audience = self._settings.auth_audience
            is_for_client = "aud" not in unchecked and unchecked.get("client_id") == audience
            fields = jwt.decode(
                token,
                key,
                algorithms=[algorithm],
                audience=None if is_for_client else audience,
                issuer=self._settings.auth_issuer,
                leeway=_CLOCK_SECONDS,
                options={"verify_iat": False, "verify_sub": False},  # user ids may be numbers
            )
            claims = _Claims.model_validate(fields)
        except jwt.ExpiredSignatureError:
            raise expired() from None
        except (jwt.PyJWTError, ValidationError, TypeError, OverflowError) as error:
            raise EarlyfillError("unauthorized", _advice(error)) from None
        if claims.exp <= time.time():  # with no leeway: a client can simply get a fresh one
            raise expired()
        return User(claims.sub, claims.tenant, claims.system, claims.exp)

    async def _key(self, header: dict[str, object]) -> tuple[str | jwt.PyJWK, str]:
        """The key decides the algorithm, so that a public key is never taken for a secret."""
        secret = self._settings.auth_secret
        if secret and header.get("alg") == "HS256":
            return secret.get_secret_value(), "HS256"
        if not (self._keys and (key := await self._keys.find(header.get("kid")))):
            raise jwt.InvalidKeyError
        return key, key.algorithm_name


def _advice(error: Exception) -> str:
    missing = error.claim if isinstance(error, jwt.MissingRequiredClaimError) else None
    if isinstance(error, jwt.InvalidAudienceError) or missing == "aud":
        return "The token's aud, or else its client_id, must be this server's --auth-audience."
    if isinstance(error, jwt.InvalidIssuerError) or missing == "iss":
        return "The token's iss must be this server's --auth-issuer."
    if isinstance(error, jwt.ImmatureSignatureError):
        return "The token isn't valid yet. Check its nbf, and the signer's clock."
    return "Send a JWT with sub and exp, signed with this server's secret (HS256) or a JWKS key."


class _PublicKeys:
    """PyJWT's own client blocks, and has no keys at all while the provider is down."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._keys: list[jwt.PyJWK] = []
        self._fetched = self._tried = -math.inf
        self._fetching = asyncio.Lock()

    async def find(self, id: object) -> jwt.PyJWK | None:
        is_old = time.monotonic() - self._fetched > _REFRESH_SECONDS
        if not self._known(id) or (is_old and not self._fetching.locked()):
            async with self._fetching:
                if time.monotonic() - self._tried > _RETRY_SECONDS:
                    await self._fetch()
        if not self._keys:  # a passing fault, after which clients try again by themselves
            raise EarlyfillError("backend_error", "Signing in failed. Try again soon.")
        return self._known(id)

    def _known(self, id: object) -> jwt.PyJWK | None:
        """A token needn't name the key if there is just one."""
        if id is None and len(self._keys) == 1:
            return self._keys[0]
        return next((key for key in self._keys if key.key_id == id), None)

    async def _fetch(self) -> None:
        try:
            async with (
                asyncio.timeout(_FETCH_SECONDS),
                httpx.AsyncClient(transport=transport_to(self._url)) as http,
            ):
                answer = (await http.get(self._url)).raise_for_status()
            keys = jwt.PyJWKSet(answer.json()["keys"]).keys
            self._keys = [k for k in keys if k.key_type != "oct" and k.public_key_use != "enc"]
            self._fetched = time.monotonic()
        except Exception as error:
            log.warning("Can't get the keys from --auth-jwks-url: %r", error)
        self._tried = time.monotonic()
