"""sglang-router defines RouterArgs in this module."""

from fastlb import RouterArgs, launch_router

__all__ = ["RouterArgs", "launch_router"]
