"""A text box on a served backend, with no socket in between."""

from contextlib import closing

from earlyfill import Speculator


def box_on(server, **arguments):
    services = server.services
    return closing(Speculator(services.settings, backend=services.backend, **arguments).box())


def type_in(box, request):
    box.follow(request, request.last_text, "draft")
