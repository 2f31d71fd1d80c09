"""One person needs no salt, which would change at each launch, and keeps nobody else waiting."""

from ..backends.http.backend import HttpBackend
from ..backends.http.profiles import PROFILES
from ..metrics import Metrics
from ..settings import Settings


def backend_for_one(settings: Settings) -> HttpBackend | None:
    if profile := PROFILES.get(settings.backend):
        profile = profile._replace(salts_cache=False, piece_seconds=1.5, tells_address=True)
        return HttpBackend(settings, Metrics(), profile)
    return None
