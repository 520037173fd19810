"""What outlives the router's process, and what its replicas share."""

from .state import Change, State

__all__ = ["Change", "State"]
