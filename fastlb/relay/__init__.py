"""One request's bytes: its samples and their attempts. The relay sees the dispatcher, and never the fleet."""

from ..compiled import search_path

__path__[:0] = search_path(__name__)  # Python tries the compiled modules first, if the install built them.
