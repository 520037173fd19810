"""One request's life: entry, admission, legs, retries and exit."""

from ..native import search_path

__path__[:0] = search_path(__name__)
