"""Who a connection belongs to."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class User:
    id: str
    tenant: str | None = None
    system: str | None = None
    """This user's system prompt, instead of the server's."""
    expires: float | None = None
    """A Unix time, after which their messages are refused."""


def owner_of(user: User | None) -> str:
    """Users of two tenants may have the same id. Without authentication, the owner is empty."""
    return json.dumps([user.tenant, user.id]) if user else ""
