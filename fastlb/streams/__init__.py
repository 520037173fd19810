"""Stream processes, which forward tokens on other cores. Every decision stays in the router's own process."""

from ..compiled import search_path

__path__[:0] = search_path(__name__)  # Python tries the compiled modules first, if the install built them.
