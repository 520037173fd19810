"""Who the workers are: the registry, one state for each worker, health, the ledger of weights, and discovery."""

from ..compiled import search_path

__path__[:0] = search_path(__name__)
