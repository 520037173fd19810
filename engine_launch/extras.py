"""The optional packages that a launch needs. The router starts last, so it would miss them only after the loading."""

from importlib import import_module

from engine_launch.args import LaunchArgs, LaunchError
from fastlb import RouterArgs


def require(flag: str, extra: str, module: str) -> None:
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        advice = f"run `pip install '.[{extra}]'` in fastlb's source folder"
        raise LaunchError(f"{flag} needs {error.name}: {advice}") from None


def require_for_router(args: LaunchArgs, options: RouterArgs) -> None:
    if args.grpc:
        require("--grpc", "grpc", "fastlb.grpc")
    if str(options.state).lower().startswith(("redis://", "rediss://")):
        require("--state", "redis", "fastlb.state.redis_store")
    if options.enable_trace:
        require("--enable-trace", "trace", "fastlb.telemetry.tracing")
    if options.service_discovery:
        require("--service-discovery", "kubernetes", "fastlb.fleet.kubernetes")
