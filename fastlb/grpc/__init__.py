"""A bridge that makes a gRPC scheduler look like an SGLang HTTP worker to the rest of the router."""

from .bridge import Bridge

__all__ = ["Bridge"]
