"""What to launch."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class LaunchError(Exception):
    """The launch cannot go on. The message is written for the user."""


@dataclass(frozen=True, kw_only=True)
class LaunchArgs:
    """The options of `fastlb-up` that concern the engines; `fastlb-up --help` describes them."""

    model: str = SMALL_MODEL
    prefill: int | None = None
    decode: int | None = None
    plain: int = 0
    tp: int = 1
    dp: int = 1
    grpc: bool = False
    gpus: int | None = None  # With None, torch counts the GPUs. With 0, the engines run on the CPU.
    python: str | None = None
    engine_version: str | None = None
    engine_flags: Sequence[str] = ()
    worker_host: str | None = None
    worker_port: int = 31000
    worker_log_dir: str | None = None
    load_timeout_secs: float = 1800
    join: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, least in {"prefill": 0, "decode": 0, "plain": 0, "gpus": 0, "tp": 1, "dp": 1}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise LaunchError(f"--{name} must be at least {least}, not {value}")
        if not 0 < self.worker_port < 65536:
            raise LaunchError(f"--worker-port must be from 1 to 65535, not {self.worker_port}")
        counts = self.counts
        if not any(counts.values()):
            raise LaunchError("no worker to start: give --prefill and --decode, or --plain")
        if not self.join and bool(counts["prefill"]) != bool(counts["decode"]):
            raise LaunchError("prefill and decode workers need each other; only --join takes one kind alone")

    @property
    def routers(self) -> list[str]:
        return [self.join] if isinstance(self.join, str) else list(self.join or ())

    @property
    def served_name(self) -> str:
        """The name by which routers will know the model."""
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("--served-model-name", nargs="?")
        return str(parser.parse_known_args(self.engine_flags)[0].served_model_name or self.model)

    @property
    def counts(self) -> dict[str, int]:
        """Workers per role. A count left out is 1, unless the others already say all that is wanted."""
        pair_named = self.prefill is not None or self.decode is not None
        default = int(not self.join) if pair_named else int(not self.plain)
        return {
            "prefill": default if self.prefill is None else self.prefill,
            "decode": default if self.decode is None else self.decode,
            "plain": self.plain,
        }
