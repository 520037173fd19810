"""The names by which requests choose among several models. This module does no I/O."""

from collections import defaultdict
from collections.abc import Callable

from ..formats.records import Weights
from ..http.errors import RETRY_AFTER, HttpError
from ..protocol.request import ModelChoice
from .fleet import Fleet
from .records import split_name
from .registry import Registry

_MAX_SHOWN = 100


class Names:
    """A snapshot of the names. A name is looked up in this order, first as it is spelled and then in any letter case:

    1. the models that have workers
    2. the aliases of --model-alias, and then those of POST /workers
    3. the models that have no worker now
    4. the names that workers serve, where they were given another
    5. the adapters
    6. any of the first four, with `:adapter` after it
    """

    def __init__(self, registry: Registry) -> None:
        self.revision = registry.revision
        self._registry = registry
        self.served = [fleet for fleet in registry.fleets.values() if fleet.name and fleet.workers]
        # A stray may belong to any model that the store knows.
        stored = {split_name(name)[0] for name in registry.records.all(Weights)} if registry.strays else set()
        self._expected = sorted(stored - {"", *(fleet.name for fleet in self.served)})
        members = [(fleet.name, worker) for fleet in self.served for worker in fleet.workers.values()]
        spellings = {_folded(model): model for model in registry.models}
        aliases = registry.args.model_aliases.items()
        self._kinds = [
            _table([(fleet.name, fleet.name) for fleet in self.served]),
            _table(
                [
                    (each, name if name in registry.models else spellings.get(_folded(name), name))
                    for each, name in aliases
                ]
            ),
            _table([(alias, model) for model, each in members for alias in registry.given[each.url].aliases]),
            _table([(model, model) for model in (*registry.models, *self._expected)]),
            _table([(each.info.model, model) for model, each in members if each.info.model]),
        ]
        self._adapters = _table([(name, model) for model, each in members for name in each.adapters])

    def choose(self, given: str) -> ModelChoice:
        """Raises HttpError. An empty name stands for the only model."""
        if not given.strip():
            return ModelChoice("", self.only().name, "")
        for spell in (str, _folded):
            if (choice := self._find(given, spell)) is not None:
                if choice.model not in self._registry.fleets:
                    raise HttpError(503, f"The model {choice.model!r} has no worker.", RETRY_AFTER)
                return choice
        self._check_known(self._registry.fleet.is_read)
        unread = " Some workers have not yet said which model they serve." * bool(self._registry.strays)
        message = f"The model {given[:_MAX_SHOWN]!r} does not exist. The router serves {self._listed}.{unread}"
        raise HttpError(404, message, b"x-smg-error-code: model_not_found\r\n", "model_not_found")

    def only(self, is_change: bool = False) -> Fleet:
        """Raises HttpError unless there is just one model. For a change to its workers, there must be no stray."""
        self._check_known(True)
        if len(self.served) > 1 or self._expected or (is_change and self._registry.strays):
            raise HttpError(400, f"Name a model, in `model` or with ?model=. The router serves {self._listed}.")
        return self.served[0]

    def _check_known(self, is_read: bool) -> None:
        if not (self.served and is_read) or self._registry.fleet.gate.reasons:  # That gate is closed at the start.
            raise HttpError(503, "The router has yet to learn its workers' models: see /workers.", RETRY_AFTER)

    @property
    def _listed(self) -> str:
        return ", ".join([*(fleet.name for fleet in self.served), *self._expected])

    def _find(self, given: str, spell: Callable[[str], str]) -> ModelChoice | None:
        if model := _one(given, self._kinds, spell):
            return ModelChoice(given, model, "")
        if model := _one(given.strip(), [self._adapters], str):
            return ModelChoice(given, model, given.strip())
        for base, _, adapter in (given.rpartition(":"), given.partition(":")):
            if base and (model := _one(base, self._kinds, spell)):
                return ModelChoice(given, model, adapter.strip())
        return None


def _table(pairs: list[tuple[str, str]]) -> dict[str, set[str]]:
    models = defaultdict(set)
    for name, model in pairs:
        models[name].add(model)
    return models


def _folded(name: str) -> str:
    return name.strip().casefold()


def _one(name: str, kinds: list[dict[str, set[str]]], spell: Callable[[str], str]) -> str | None:
    """The model of this name, by the first kind that has it. Raises HttpError if that has several."""
    wanted = spell(name)
    for kind in kinds:
        models = {model for each, its in kind.items() if spell(each) == wanted for model in its}
        if len(models) > 1:
            raise HttpError(400, f"{name!r} may mean any of the models {', '.join(sorted(models))}: name one of them.")
        if models:
            return models.pop()
    return None
