"""Some programs import the router from here. As a program, this module points to `fastlb-up`, which starts engines."""

from fastlb import RouterArgs, launch_router
from fastlb.cli import main

__all__ = ["RouterArgs", "launch_router"]

if __name__ == "__main__":
    main(["server"])
