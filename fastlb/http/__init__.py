"""HTTP/1.1, towards clients and workers. Knows nothing of SGLang."""

from ..compiled import search_path

__path__[:0] = search_path(__name__)  # Python tries the compiled modules first, if the install built them.
