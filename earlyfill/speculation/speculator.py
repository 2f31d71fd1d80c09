"""A Speculator holds what all text boxes share: the backend, the budget and the timings."""

from typing import Any, Self
from uuid import uuid4
from weakref import WeakSet

from ..backends.interface import Backend, Function, Owner
from ..backends.registry import start_backend
from ..core import User
from ..metrics import Metrics
from ..predictors.fitted import default_predictor
from ..predictors.interface import Predictor
from ..settings import Settings
from .box import Listener, Shared, TextBox
from .budget import BUDGETS
from .load import LoopLoad


class Speculator:
    """A Speculator runs earlyfill in your own process. It opens no port, and stores nothing.

    Use it with `async with`, and take a `box` for each text box.

    Args:
        settings: The settings. By default they come from EARLYFILL_ variables.
        backend: An async generator function that answers a `Request`. Without one, the settings
            name an engine. With one, the mode is `off` until you set it.
        predictor: An async function that replaces the default predictor.

    Raises:
        SetupError: The model can't be loaded, or the arguments don't go together.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        backend: Function | Backend | None = None,
        predictor: Predictor | None = None,
    ) -> None:
        settings = settings or Settings()
        if not isinstance(backend, Backend):
            settings = settings.for_function_backend() if backend else settings
            backend = start_backend(settings, Metrics(), backend, is_verbatim=True)
        self.settings, self.backend = settings, backend
        self.budget = BUDGETS[backend.info.paid_in](settings)
        self._shared = Shared(settings, backend, self.budget, predictor, LoopLoad())
        self._boxes: WeakSet[TextBox] = WeakSet()
        default_predictor()  # loads it, so that no key has to wait for that

    async def __aenter__(self) -> Self:
        await self.backend.is_ready()
        return self

    async def __aexit__(self, *_: object) -> None:
        for box in list(self._boxes):
            box.close()
        await self.backend.close()

    def box(self, *, state: Any = None, user: User | None = None) -> TextBox:
        """Return a new text box. Its requests have this `state` and this `user`."""
        id = uuid4().hex
        name, tenant = (repr((user.tenant, user.id)), user.tenant or "") if user else (id, "")
        box = self.open(Owner(id, name, tenant, is_stored=False))
        box.state, box.user = state, user
        return box

    def open_cost(self) -> tuple[int, int]:
        """Return the early requests and tokens of all messages that haven't been answered."""
        costs = [box.drafts.open_cost for box in self._boxes if not box.is_closed]
        return sum(each[0] for each in costs), sum(each[1] for each in costs)

    def open(self, owner: Owner, listener: Listener | None = None) -> TextBox:
        """Return a new text box for one of earlyfill's own callers, which builds its requests."""
        self._boxes.add(box := TextBox(self._shared, owner, listener or Listener()))
        return box
