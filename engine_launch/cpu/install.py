"""One virtual environment per engine version, installed once into the user's cache."""

import asyncio
import fcntl
import hashlib
import os
import sys
from pathlib import Path
from typing import IO

from engine_launch.args import LaunchError
from engine_launch.process import POLL_SECS, log, run

HTTP_VERSION, GRPC_VERSION = VERSIONS = ("1.0.1", "0.5.23")
TORCH = "torch==2.13.0"
HERE = Path(__file__).parent
# Pinned packages must go into the new environment even where the caller's PYTHONPATH offers them.
CLEAN_PATH = {"PYTHONPATH": "", "PYTHONSAFEPATH": "1"}

DOWNLOAD = """
import sys
from huggingface_hub import snapshot_download
patterns = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
try:
    snapshot_download(sys.argv[1], allow_patterns=patterns, ignore_patterns=["*/*"])
except Exception as error:
    sys.exit(f"It is not a folder, and the hub does not give it: {error}")
"""


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastlb"


def pin_files(version: str) -> list[Path]:
    if version not in VERSIONS:
        raise LaunchError(f"--engine-version must be {' or '.join(VERSIONS)}, not {version!r}")
    return [HERE / "common.txt", HERE / f"sglang-{version}.txt"]


def engine_python(version: str = HTTP_VERSION) -> Path:
    """Where `install` puts this version's interpreter. Other pins, or another Python, get another folder."""
    recipe = "".join(file.read_text() for file in pin_files(version)) + TORCH + sys.version
    return cache_dir() / f"sglang-{version}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}" / "bin" / "python"


async def install(version: str = HTTP_VERSION) -> Path:
    """Install this SGLang version unless it is there, and return its interpreter."""
    python = engine_python(version)
    home = python.parent.parent
    complete = home / "complete"
    home.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{home}.lock", "w") as lock:
        await acquire(lock)
        if not complete.exists():
            doing = f"installing SGLang {version} for the CPU"
            log.info("%s, once, in %s", doing, home)
            pip = [str(python), "-m", "pip", "install"]
            common, engine = map(str, pin_files(version))
            await run(doing, [sys.executable, "-m", "venv", "--clear", str(home)], CLEAN_PATH)
            # With its dependencies, because pip may find only a CUDA build, which does not load without them.
            await run(doing, [*pip, TORCH, "-c", common], CLEAN_PATH)
            await run(doing, [*pip, "--no-deps", "-r", common, "-r", engine], CLEAN_PATH)
            complete.touch()
    return python


async def acquire(lock: IO[str]) -> None:
    announced = False
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not announced:
                log.info("waiting for another fastlb-up to finish installing")
            announced = True
            await asyncio.sleep(POLL_SECS)


async def download(python: Path | str, model: str) -> None:
    """Fetch a hub model once, so that the engines can run offline."""
    if not Path(model).is_dir():
        log.info("fetching %s", model)
        await run(f"fetching {model}", [str(python), "-c", DOWNLOAD, model], CLEAN_PATH)
