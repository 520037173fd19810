"""HTTP/1.1, towards clients and workers. Knows nothing of SGLang."""

from ..native import search_path

__path__[:0] = search_path(__name__)
