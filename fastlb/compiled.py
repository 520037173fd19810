"""Finds the compiled form of the hot path, if the install could build one. It is the same source, through mypyc.

The folder's name holds a checksum of that source, so after an edit Python runs the edited files, not a stale build.
"""

import os
import zlib
from functools import cache
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

ROOT = Path(__file__).parent
# This is the only list of compiled modules: setup.py and the Makefile read it. Each package that it names must put
# `search_path(__name__)` at the front of its `__path__`.
MODULES = {
    "dispatch": "admission choice chooser direct_aborts dispatcher lease news queue rooms signal ticket turns",
    "fleet": "breaker evidence lineup outliers worker",
    "http": "backlog body chunks client fetch limits outbox request response server template upstream",
    "policies": "account affinity cache_aware job least_context pace placer prefix_index prompt ranking scheduler"
    " simple target work",
    "protocol": "arrays counts dialects events faults fields join merge needs request splice steps values",
    "relay": "aborts attempt buffers entry exchange joiner labels pump relay request sample state",
    "streams": "forwarder",
    "telemetry": "access counters timeline",
}
SOURCES = [ROOT / package / f"{name}.py" for package, names in MODULES.items() for name in names.split()]


@cache
def folder() -> Path:
    return ROOT / f"_compiled_{zlib.crc32(b''.join(source.read_bytes() for source in SOURCES)):08x}"


def is_wanted() -> bool:
    return os.environ.get("FASTLB_COMPILED") != "0"


def is_active() -> bool:
    """Whether this process imports every module of the hot path in its compiled form."""
    modules = (import_module(f"{__package__}.{source.parent.name}.{source.stem}") for source in SOURCES)
    return all(str(module.__file__).endswith(tuple(EXTENSION_SUFFIXES)) for module in modules)


def search_path(package: str) -> list[str]:
    """Where to look for a package's modules before its own folder."""
    return [str(folder() / package.rpartition(".")[2])] if is_wanted() else []
