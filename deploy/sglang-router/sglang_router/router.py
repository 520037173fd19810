"""Programs that are built on RLinf or verl start the router through this class."""

from fastlb import RouterArgs, launch_router

__all__ = ["Router", "RouterArgs"]


class Router:
    def __init__(self, args: RouterArgs) -> None:
        """Raises ValueError now, as sglang-router does, if an option is wrong."""
        args.resolved()
        self._args = args

    @staticmethod
    def from_args(args: RouterArgs) -> "Router":
        return Router(args)

    def start(self) -> None:
        """Run the router. Blocks."""
        launch_router(self._args)
