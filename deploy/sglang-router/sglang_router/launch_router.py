"""Trainers import the router from here. As a program, this module is the `fastlb` command."""

from fastlb import RouterArgs, launch_router
from fastlb.cli import main

__all__ = ["RouterArgs", "launch_router"]

if __name__ == "__main__":
    main()
