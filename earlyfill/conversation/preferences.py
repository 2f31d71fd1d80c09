"""What a client asked for in its hello, within what the server allows."""

import hashlib
import secrets
from dataclasses import dataclass, field

from ..backends.interface import Sampling
from ..protocol import MODES, Hello, Mode, Options
from ..settings import Settings


@dataclass
class Preferences:
    mode: Mode
    _options: Options
    _settings: Settings
    _entropy: int = field(default_factory=lambda: secrets.randbits(64))

    @classmethod
    def negotiate(cls, hello: Hello, settings: Settings) -> "Preferences":
        mode = min(hello.mode or settings.mode, settings.mode, key=MODES.index)
        return cls(mode, hello.options or Options(), settings)

    def prefix(self, asked: str | None) -> str:
        return asked or self._settings.reply_prefix or ""

    def sampling(self, position: int, prefix: str | None) -> Sampling:
        """For the turn at `position`. It stays the same until `renew`."""
        asked, server = self._options, self._settings
        seed = self._entropy if asked.seed is None else asked.seed
        # Each turn draws its own noise, or a seeded conversation would keep making the same picks.
        digest = hashlib.sha256(f"{seed:x} {position}".encode()).digest()
        return Sampling(
            max_tokens=min(asked.max_tokens or server.max_tokens, server.max_tokens),
            temperature=server.temperature if asked.temperature is None else asked.temperature,
            top_p=asked.top_p or server.top_p,
            seed=int.from_bytes(digest[:8]),
            stop=tuple(asked.stop or ()),
            prefix=self.prefix(prefix).rstrip(),
        )

    def renew(self) -> None:
        """Called at each submit, so that without a seed a retry gives another reply."""
        self._entropy = secrets.randbits(64)
