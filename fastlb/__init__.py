"""A fast prefill/decode router for SGLang."""

from typing import TYPE_CHECKING

from .args import RouterArgs
from .launch import launch_router, serve
from .policies import Policy, Prompt, Target
from .router import Router, StartupError

__all__ = ["Policy", "Prompt", "Router", "RouterArgs", "StartupError", "Target", "launch_router", "serve"]

__version__: str

if not TYPE_CHECKING:  # A type checker that saw this function would accept any misspelt name.

    def __getattr__(name: str) -> str:
        """Read `__version__` from the installed metadata on demand, because importing that reader is slow."""
        if name != "__version__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib.metadata import version

        return version("fastlb")
