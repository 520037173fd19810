"""Control calls to a router that has several models: which of them a call is for, and their list."""

from contextlib import suppress

import msgspec

from ..fleet.fleet import Fleet
from ..http.address import Address
from ..http.errors import HttpError
from ..http.fetch import Reply
from .membership import worker_named
from .request import AdminRequest

_BY_BODY = ("any_worker", "open_session", "close_session")  # The bodies of these may name their model.
_BY_HOME = ("stored_response", "close_session")
_BY_NOBODY = ("named_only", "websocket")
_OF_NO_MODEL = ("/", "/openapi.json", "/docs", "/redoc")  # Any worker's answer will do for these.


class _Names(msgspec.Struct):
    model: msgspec.Raw = msgspec.Raw()
    worker_url: object = None
    session_id: object = None


def fleets_for(request: AdminRequest) -> list[Fleet]:
    """The fleet that a call for one model means. Where a name's home is unknown, these are all that may have it.

    Raises HttpError.
    """
    registry, route = request.registry, request.handler.route
    if not registry.args.enable_igw or route.handler in _BY_NOBODY:
        return [registry.fleet]
    if route.handler == "named_worker":
        return [registry.all.of(worker_named(registry, request.params["id"]))]
    body = request.read(_Names) if route.handler in (*_BY_BODY, "switch_role") else _Names()
    if route.handler == "switch_role":
        with suppress(ValueError, KeyError):
            return [registry.all.of(registry.workers[str(Address.parse(str(body.worker_url)))])]
        return [registry.fleet]
    served = request.dispatchers.names.served
    if body.model or request.handler.model:
        return [registry.fleets[request.dispatchers.choose(bytes(body.model), request.handler.model).model]]
    if route.handler in _BY_HOME and served:
        name = request.handler.tenant.namespace.own(request.params.get("id") or str(body.session_id))
        able = [each for each in served if route.handler == "close_session" or each.lineup.workers("regular")]
        return [each for each in served if each.sessions.home_of(name)] or able or served[:1]
    if route.path in _OF_NO_MODEL and served:
        return [max(served, key=lambda each: each.is_ready)]
    return [request.dispatchers.names.only(is_change=route.access == "admin")]


async def models(request: AdminRequest) -> Reply:
    """The list is made from what the workers have said before, so that no model's fault can delay it."""
    names, wanted = request.dispatchers.names, request.params.get("path")
    if wanted is not None:
        choice = names.choose(wanted)
        cards = _cards_of(request.registry.fleets[choice.model])
        if (card := cards.get(choice.adapter or choice.model)) is None:
            raise HttpError(404, f"The model {choice.model!r} has no such adapter.", code="model_not_found")
        return Reply.of(card)
    fleets = [fleet for fleet in request.fleets.each if fleet in names.served]
    return Reply.of({"object": "list", "data": [card for fleet in fleets for card in _cards_of(fleet).values()]})


def _cards_of(fleet: Fleet) -> dict[str, dict[str, object]]:
    own = next((worker.card for worker in fleet.workers.values() if worker.card), {})
    card = {"object": "model", "created": 0, "owned_by": "sglang", **own, "id": fleet.name}
    adapters = {name: card | {"id": name, "root": name, "parent": fleet.name} for name in sorted(fleet.lineup.adapters)}
    return {fleet.name: card} | adapters
