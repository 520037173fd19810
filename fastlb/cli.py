"""The `fastlb` command."""

import argparse
import sys

from .args import RouterArgs
from .launch import launch_router
from .router import StartupError


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    # Abbreviations are off, so that a flag which only sglang-router has cannot pass for the start of one of ours.
    parser = argparse.ArgumentParser("fastlb", usage="fastlb [options]", allow_abbrev=False)
    parser.description = "A fast prefill/decode router for SGLang."
    RouterArgs.add_cli_args(parser)
    if words[:1] == ["server"]:
        parser.error("fastlb starts no engines: use fastlb-up")
    namespace, unknown = parser.parse_known_args(words[1:] if words[:1] == ["launch"] else words)
    # The message leaves out the flags' values, which may be secrets.
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        parser.error(f"fastlb has no {', '.join(flags)}; docs/migration.md lists what it lacks of sglang-router")
    if unknown:
        parser.error(f"{unknown[0]!r} belongs to no flag")
    try:
        launch_router(RouterArgs.from_cli_args(namespace))
    except ValueError as error:
        parser.error(str(error))
    except (StartupError, OSError) as error:
        sys.exit(f"fastlb: {error}")
