"""The `fastlb-up` command."""

import argparse
import asyncio
import logging
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack

import uvloop

from engine_launch import demo
from engine_launch.args import SMALL_MODEL, LaunchArgs, LaunchError
from engine_launch.cpu.install import VERSIONS
from engine_launch.engines import dry_run
from engine_launch.join import JOIN_OPTIONS
from engine_launch.process import log
from engine_launch.stack import up
from fastlb import RouterArgs, StartupError
from fastlb.tuning import tuned


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastlb-up",
        usage="%(prog)s [options] [fastlb's options] [-- SGLang's flags]",
        description="Start SGLang servers with a router in front, and serve until Ctrl-C.",
        epilog="Every other flag is the router's (fastlb --help), such as --port, --policy, --api-key and --log-dir.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--model", "--model-path", help=f"Folder or hub name (default: {SMALL_MODEL})")
    add("--prefill", type=int, metavar="N", help="Prefill workers (default: 1)")
    add("--decode", type=int, metavar="N", help="Decode workers (default: 1)")
    add("--plain", type=int, metavar="N", help="Plain workers, alone or beside --prefill and --decode")
    add("--tp", "--tp-size", type=int, metavar="N", help="Tensor-parallel size of each worker (default: 1)")
    add("--dp", "--dp-size", type=int, metavar="N", help="Data-parallel size of each worker (default: 1)")
    add("--grpc", action="store_true", help="Start gRPC scheduler workers, which SGLang 0.5 has")
    add("--gpus", type=int, metavar="N", help="Plan for N GPUs without asking torch")
    add("--cpu", action="store_const", dest="gpus", const=0, help="Run on the CPU even if there are GPUs")
    add("--python", metavar="PATH", help="The Python that has SGLang for GPUs (default: this one)")
    add("--engine-version", choices=VERSIONS, help="SGLang for the CPU (default: the newest that fits)")
    add("--worker-host", metavar="ADDRESS", help="Where workers listen (default: loopback, or the way to --join)")
    add("--worker-port", type=int, metavar="N", help=f"Lowest port for workers (default: {LaunchArgs.worker_port})")
    add("--load-timeout-secs", type=float, metavar="N", help="Time that a worker may take to start (default: 1800)")
    add(
        "--join",
        nargs="+",
        action="extend",
        metavar="URL",
        help="Add the workers to these routers instead of starting one",
    )
    add("--dry-run", action="store_true", default=False, help="Print the workers' commands and exit")
    add("--demo", action="store_true", default=False, help="Stream one answer first; with no --model, on the CPU")
    return parser


def parse_router_flags(flags: Sequence[str], *, joining: bool) -> RouterArgs:
    parser = argparse.ArgumentParser(prog="fastlb-up", usage=make_parser().usage, allow_abbrev=False)
    RouterArgs.add_cli_args(parser)
    given, unknown = parser.parse_known_args(flags)
    if unknown:
        parser.error(f"unknown option {unknown[0].partition('=')[0]}; SGLang's own flags go after --")
    for name, value in vars(given).items():
        if joining and name not in JOIN_OPTIONS and value != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} is a router's option, and --join starts no router")
    return RouterArgs.from_cli_args(given)


async def serve(args: LaunchArgs, router_args: RouterArgs, *, show_demo: bool) -> None:
    task, serving, stop = asyncio.current_task(), asyncio.Event(), asyncio.Event()
    assert task

    def on_signal() -> None:
        if serving.is_set() and not stop.is_set():
            log.info("stopping once running requests end; Ctrl-C again stops now")
            stop.set()
        else:
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    with ExitStack() as quiet:
        if show_demo:
            quiet.enter_context(demo.access_lines_held())
        async with up(args, router_args) as stack:
            if show_demo:
                await asyncio.to_thread(demo.stream_answer, stack.client, args.model)
            serving.set()
            page = f"Status page: {stack.status_url}\n" if stack.status_url else ""
            curl = demo.curl_line(stack.url, args.model, keyed=bool(router_args.resolved().api_key))
            print(f"{page}Serving at {stack.url} until Ctrl-C. Try:\n{curl}", flush=True)
            quiet.close()
            await stop.wait()


def show_progress(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("fastlb-up: %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(level.upper())


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words else len(words)
    given, router_flags = make_parser().parse_known_args(words[:end])
    options = vars(given)
    dry, show_demo = options.pop("dry_run"), options.pop("demo")
    if show_demo and "model" not in options:
        options.setdefault("gpus", 0)  # The demo is then the same on every machine, whatever it has installed.
    try:
        args = LaunchArgs(**options, engine_flags=words[end + 1 :])
        router_args = parse_router_flags(router_flags, joining=bool(args.join))
        show_progress(router_args.log_level or "info")
        if dry:
            print(uvloop.run(dry_run(args)))
        else:
            with tuned():
                uvloop.run(serve(args, router_args, show_demo=show_demo))
    except (LaunchError, StartupError, ValueError, OSError) as error:
        print(f"fastlb-up: {error}", file=sys.stderr)
        return 1
    except (asyncio.CancelledError, KeyboardInterrupt):
        return 130
    return 0
