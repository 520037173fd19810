"""The dispatcher of each model."""

from typing import Final

from ..fleet.fleet import Fleet
from ..fleet.names import Names
from ..fleet.registry import Registry
from ..formats.gossip import OfModel
from ..http.errors import HttpError
from ..protocol.dialects import Models
from ..protocol.request import ModelChoice
from ..protocol.splice import decode
from ..telemetry.counters import Counters
from .dispatcher import Dispatcher

_MOST_CHOICES: Final = 4096
_MAX_NAME: Final = 2048


class Dispatchers(Models):
    """Gives each fleet a dispatcher, and finds the one for a request.

    `base` is that of a router's only model. Among several it serves no request, and has the gossip that concerns all.
    """

    def __init__(self, registry: Registry, counters: Counters) -> None:
        self.of: dict[str, Dispatcher] = {}  # The key is the fleet's name.
        self._registry, self._counters = registry, counters
        self._names = Names(registry)
        self._choices: dict[bytes, ModelChoice] = {}  # The key is a name as a request has spelled it.
        registry.watch(self._founded)
        self.base: Final = self.of[""]
        self.base.gossip.listen(OfModel, self._hear_replica)

    def _founded(self, fleet: Fleet) -> None:
        self.of[fleet.name] = Dispatcher(fleet, self._counters.of_model(fleet.name))

    def _hear_replica(self, replica: str, notice: OfModel) -> None:
        if notice.model and (dispatcher := self.of.get(notice.model)) is not None:
            dispatcher.gossip.hear(replica, notice.message)

    @property
    def names(self) -> Names:
        if self._names.revision != self._registry.revision:
            self._names, self._choices = Names(self._registry), {}
        return self._names

    def choose(self, model: bytes, otherwise: bytes) -> ModelChoice:
        """Raises HttpError."""
        names, spelled = self.names, otherwise if model in (b"", b"null", b'""') else model
        if (choice := self._choices.get(spelled)) is None:
            given = decode(spelled or b'""') if len(spelled) <= _MAX_NAME else None
            if not isinstance(given, str):
                raise HttpError(400, f"model must be a string of at most {_MAX_NAME} bytes.")
            if len(self._choices) >= _MOST_CHOICES:
                self._choices.clear()
            choice = self._choices[spelled] = names.choose(given)
        return choice

    async def close(self) -> None:
        for dispatcher in self.of.values():
            await dispatcher.close()
