"""The `fastlb` command."""

import argparse
import re
import sys
from typing import NoReturn

from .args import RouterArgs
from .commands.cli import COMMANDS, run
from .foreign_flags import add_peer_flags, lacks
from .launch import launch_router
from .router import StartupError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse would repeat the value of an ambiguous flag, and that may be a secret."""
        super().error(re.sub(r"^(ambiguous option: [\w-]+)=.*( could match )", r"\1\2", message, flags=re.DOTALL))


class _Version(argparse.Action):
    """argparse's own action needs the version in advance, and reading it would slow every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> NoReturn:
        from . import __version__

        print(f"fastlb {__version__}")
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    # The parser knows the peers' flags too, so none of them can pass for an abbreviation of one of ours.
    usage = f"fastlb [options]\n       fastlb {{{','.join(COMMANDS)}}} [--help] ..."
    parser = _Parser("fastlb", usage=usage, description="A fast prefill/decode router for SGLang.")
    parser.add_argument("-V", "--version", action=_Version, nargs=0, help="Print the version and exit")
    RouterArgs.add_cli_args(parser)
    add_peer_flags(parser, "", RouterArgs)
    return parser


def main(argv: list[str] | None = None) -> None:
    words, parser = sys.argv[1:] if argv is None else argv, make_parser()
    if words and words[0] in COMMANDS:
        run(words[0], words[1:])
        return
    if words[:1] == ["server"]:
        parser.error("fastlb starts no engines: use fastlb-up")
    namespace, unknown = parser.parse_known_args(words[1:] if words[:1] == ["launch"] else words)
    # The message leaves out the flags' values, which may be secrets.
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        parser.error(lacks(flags))
    if unknown:
        parser.error(f"{unknown[0]!r} belongs to no flag")
    try:
        launch_router(RouterArgs.from_cli_args(namespace))
    except ValueError as error:
        parser.error(str(error))
    except (StartupError, OSError) as error:
        sys.exit(f"fastlb: {error}")
