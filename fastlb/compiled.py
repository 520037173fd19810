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
    "dispatch": "caches capacity chooser direct_aborts dispatcher dispatchers gauges gossip labels lease matcher memory"
    " queue rooms scheduler shares signal thrashing ticket",
    "fleet": "bootstrap lineup meter worker",
    "fleet/health": "breaker evidence outliers",
    "front": "admission entry tenants",
    "http": "acceptor body chunks client fetch limits outbox pipe request response server template transcript upstream",
    "policies": "prompt simple target",
    "policies/cache_aware": "account affinity job least_context pace placer policy prefix_index ranking work",
    "protocol": "arrays counts dialects events faults fields join merge namespace needs request splice steps values",
    "relay": "aborts attempt bill buffers exchange joiner lifecycle output pump relay request sample",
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
    modules = (import_module(".".join(source.relative_to(ROOT.parent).with_suffix("").parts)) for source in SOURCES)
    return all(str(module.__file__).endswith(tuple(EXTENSION_SUFFIXES)) for module in modules)


def search_path(package: str) -> list[str]:
    """Where to look for a package's modules before its own folder."""
    return [str(folder() / package.partition(".")[2].replace(".", "/"))] if is_wanted() else []
