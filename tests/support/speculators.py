"""A Speculator on a served backend, with no socket in between."""

import asyncio
from contextlib import closing

from earlyfill.backends.interface import Owner
from earlyfill.predictors.interface import Typing
from earlyfill.speculation.speculator import Speculator


def speculator_on(server, **arguments):
    services = server.services
    owner = Owner("conversation", "user", "")
    return closing(
        Speculator(services.backend, owner, services.settings, services.metrics, **arguments)
    )


def type_in(speculator, request):
    typing = Typing(request.messages[-1].text, asyncio.get_running_loop().time())
    speculator.update(request, typing, "draft")
