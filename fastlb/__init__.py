"""A fast prefill/decode router for SGLang."""

from .args import RouterArgs
from .launch import launch_router, serve
from .policies import Policy, Prompt, Target
from .router import Router, StartupError

__all__ = ["Policy", "Prompt", "Router", "RouterArgs", "StartupError", "Target", "launch_router", "serve"]
