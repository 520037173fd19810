"""SGLang's routes and JSON. Free of I/O."""

from ..native import search_path

__path__[:0] = search_path(__name__)
