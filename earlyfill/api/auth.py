"""Tokens: who a `hello` is from."""

import jwt
from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError

from ..core.request import User
from ..errors import EarlyfillError


class _Claims(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    sub: str = Field(min_length=1)
    exp: float
    # Any constraint makes pydantic refuse a lone surrogate, which would crash the tokenizer.
    tenant: str | None = Field(None, min_length=0)
    system: str | None = Field(None, min_length=0)


def expired() -> EarlyfillError:
    return EarlyfillError("unauthorized", "The token has expired. Reconnect with a fresh one.")


def read_token(token: str | None, secret: SecretStr) -> User:
    if not token:
        raise EarlyfillError("unauthorized", "Send a token in hello.")
    try:
        # The signer's clock may be ahead of ours, and its user ids may be numbers.
        fields = jwt.decode(
            token,
            secret.get_secret_value(),
            algorithms=["HS256"],
            options={"verify_iat": False, "verify_sub": False},
        )
        claims = _Claims.model_validate(fields)
    except jwt.ExpiredSignatureError:
        raise expired() from None
    except (jwt.InvalidTokenError, ValidationError, TypeError, OverflowError):
        advice = "Send a JWT with sub and exp, signed with HS256 and this server's secret."
        raise EarlyfillError("unauthorized", advice) from None
    return User(claims.sub, claims.tenant, claims.system, claims.exp)
