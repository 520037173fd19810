"""Stand-ins for SGLang 1.0.1 servers: real sockets and the real rules, with a hash in place of a model.

async with Cluster() as cluster:
    prefill, decode = await cluster.start("prefill"), await cluster.start("decode")
    decode.inject(Refuse(503))  # the next generation request
    ...
    assert decode.generations[0].json["bootstrap_port"] == prefill.bootstrap_port
    assert not cluster.violations
"""

from .cluster import Cluster
from .engine import Engine
from .faults import Cut, FailInside, Fault, Flood, Hold, LateReply, Raw, Refuse, Reset, Stall
from .wire import Call

NO_CACHE = {"extra_info": {"disable_radix_cache": True}}  # Only such a prefill engine survives a switch to decode.

__all__ = [
    "NO_CACHE",
    "Call",
    "Cluster",
    "Cut",
    "Engine",
    "FailInside",
    "Fault",
    "Flood",
    "Hold",
    "LateReply",
    "Raw",
    "Refuse",
    "Reset",
    "Stall",
]
