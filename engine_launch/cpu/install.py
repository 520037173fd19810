"""One virtual environment per engine version, installed once into the user's cache.

Each holds little but SGLang. It finds torch and the other common packages in one more environment, which all share.
"""

import asyncio
import fcntl
import hashlib
import os
import sys
import sysconfig
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import IO

from engine_launch.args import SMALL_MODEL, LaunchError
from engine_launch.process import POLL_SECS, log, run

HTTP_VERSION, GRPC_VERSION = VERSIONS = ("1.0.1", "0.5.23")
TORCH = "torch==2.13.0"
HERE = Path(__file__).parent
COMMON = HERE / "common.txt"
SHIM = str(HERE / "shim")
# Pinned packages must go into the new environment even where the caller's PYTHONPATH offers them.
CLEAN_PATH = {"PYTHONPATH": "", "PYTHONSAFEPATH": "1"}
# Without this import, every engine of the first launch would byte-compile the same modules at the same time.
FIRST_IMPORT = "import sglang.srt.entrypoints.http_server, sglang.srt.models.registry"
IMPORT_ENV = {"PYTHONPATH": SHIM, "PYTHONDONTWRITEBYTECODE": "", "SGLANG_USE_CPU_ENGINE": "1"}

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


def pin_file(version: str) -> Path:
    if version not in VERSIONS:
        raise LaunchError(f"--engine-version must be {' or '.join(VERSIONS)}, not {version!r}")
    return HERE / f"sglang-{version}.txt"


def home_for(name: str, *pins: Path) -> Path:
    """The folder of an environment. Other pins, or another Python, get another folder."""
    recipe = TORCH + sys.version + "".join(file.read_text() for file in pins)
    return cache_dir() / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"


def engine_python(version: str = HTTP_VERSION) -> Path:
    """Where `install` puts this version's interpreter."""
    return home_for(f"sglang-{version}", COMMON, pin_file(version)) / "bin" / "python"


async def install(version: str = HTTP_VERSION) -> Path:
    """Install this SGLang version unless it is there, and return its interpreter."""
    python, shared = engine_python(version), home_for("common", COMMON)
    size = "1.3 GB, or 4 GB more if pip finds only torch's CUDA build"
    await once("installing torch and SGLang's other dependencies", size, shared, install_common)
    fill = partial(install_sglang, version, shared)
    await once(f"installing SGLang {version} for the CPU", "0.2 GB", python.parents[1], fill)
    return python


async def once(doing: str, size: str, home: Path, fill: Callable[[str, Path], Awaitable[None]]) -> None:
    """Fill an environment's folder, unless this or another process has done so."""
    home.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{home}.lock", "w") as lock:
        await acquire(lock)
        if not (home / "complete").exists():
            log.info("%s with pip, once, in %s (%s)", doing, home, size)
            await fill(doing, home)
            (home / "complete").touch()


async def install_common(doing: str, home: Path) -> None:
    await run(doing, [sys.executable, "-m", "venv", "--clear", str(home)], CLEAN_PATH)
    # torch comes with its dependencies, because pip may find only a CUDA build, which does not load without them.
    await pip_install("installing torch", home, TORCH, "-c", str(COMMON))
    await pip_install("installing SGLang's other dependencies", home, "--no-deps", "-r", str(COMMON))


async def install_sglang(version: str, shared: Path, doing: str, home: Path) -> None:
    await run(doing, [sys.executable, "-m", "venv", "--clear", "--without-pip", str(home)], CLEAN_PATH)
    (site_packages(home) / "common.pth").write_text(f"import site; site.addsitedir({str(site_packages(shared))!a})\n")
    await pip_install(doing, home, "--no-deps", "-r", str(pin_file(version)))
    await run("byte-compiling SGLang", [str(home / "bin" / "python"), "-c", FIRST_IMPORT], CLEAN_PATH | IMPORT_ENV)


async def pip_install(doing: str, home: Path, *arguments: str) -> None:
    # Engines import a small part of these packages, and Python byte-compiles that part when it first does.
    command = [str(home / "bin" / "python"), "-m", "pip", "install", "--no-compile", *arguments]
    await run(doing, command, CLEAN_PATH)


def site_packages(home: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": home}))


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
        size = " (260 MB)" if model == SMALL_MODEL else ""
        log.info("fetching %s%s from the Hugging Face hub, unless it is in the cache", model, size)
        await run(f"fetching {model}", [str(python), "-c", DOWNLOAD, model], CLEAN_PATH)
