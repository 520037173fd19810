"""Starts real SGLang servers, with a router in front: the `fastlb-up` command, from Python."""

from engine_launch.args import SMALL_MODEL, LaunchArgs, LaunchError
from engine_launch.engines import Engines, dry_run, start_engines
from engine_launch.stack import Stack, up

__all__ = ["SMALL_MODEL", "Engines", "LaunchArgs", "LaunchError", "Stack", "dry_run", "start_engines", "up"]
