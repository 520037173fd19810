"""The classes of requests. Each is known by its index here, and a lower index goes first."""

from typing import Final

CLASSES: Final = ("system", "interactive", "default", "bulk")
DEFAULT_CLASS: Final = 2
BULK: Final = 3
