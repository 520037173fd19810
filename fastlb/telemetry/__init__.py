"""Counters and logs."""

from ..compiled import search_path

__path__[:0] = search_path(__name__)  # Python tries the compiled modules first, if the install built them.
