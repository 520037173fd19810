"""Who goes where, and when: the one queue, leases, load, and what follows from a failure."""

from ..compiled import search_path

__path__[:0] = search_path(__name__)
