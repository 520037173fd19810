"""The way in, for all routes: who may call what, and when a request is admitted."""

from ..compiled import search_path

__path__[:0] = search_path(__name__)
