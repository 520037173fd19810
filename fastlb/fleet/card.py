"""What a worker says about itself."""

import re
from dataclasses import dataclass
from typing import Any

from ..policies import Role

_ROLES: dict[object, Role] = {"prefill": "prefill", "decode": "decode", "null": "regular"}
# With these the prefix cache outgrows the GPU's memory.
_LARGER_CACHES = ("enable_hierarchical_cache", "enable_lmcache", "enable_flexkv", "radix_cache_backend")


@dataclass(frozen=True)
class Card:
    role: Role | None = None
    model: str | None = None
    version: tuple[int, ...] = ()
    bootstrap_port: int | None = None
    ranks: int = 1
    gpus: int = 1  # that join a weight-update group
    replicated: bool = False  # several copies of the model, which cannot join such a group
    cache_tokens: int = 0  # of each rank; 0 if unknown
    keyed: bool = False
    answers_alone: bool = False
    stores_responses: bool = False
    started: object = None  # when its process did
    seed: object = None  # differs after a restart, unless it was given

    @classmethod
    def of(cls, info: dict[str, Any], started: object) -> "Card":
        """From /server_info, whose top level keeps its launch values after a role switch."""
        states = info.get("internal_states") or [{}]
        dp_size = int(info.get("dp_size") or 1)
        version = tuple(map(int, re.findall(r"\d+", str(info.get("version") or ""))[:3]))
        port = info.get("disaggregation_bootstrap_port")
        return cls(
            role=_ROLES.get(states[0].get("disaggregation_mode") or info.get("disaggregation_mode")),
            model=info.get("served_model_name") or info.get("model_path"),
            version=version if version >= (0, 1) else (),  # a build from source says 0.0.0
            bootstrap_port=int(port) if port else None,
            ranks=max(len(states), dp_size * int(info.get("attn_dp_size") or 1)),
            gpus=int(info.get("tp_size") or 1),
            replicated=dp_size > 1 and not info.get("enable_dp_attention"),
            cache_tokens=0 if any(map(info.get, _LARGER_CACHES)) else int(info.get("max_total_num_tokens") or 0),
            keyed=bool(info.get("api_key") or info.get("admin_api_key")),
            answers_alone=bool(info.get("prefill_answers_alone")),
            stores_responses=bool(info.get("enable_response_store", True)),
            started=started,
            seed=info.get("random_seed"),
        )

    def older_than(self, *version: int) -> bool:
        return bool(self.version) and self.version < version

    def restarted_since(self, earlier: "Card", was_down: bool) -> bool:
        if self.started is not None and earlier.started is not None:
            return self.started != earlier.started
        return was_down or (None not in (self.seed, earlier.seed) and self.seed != earlier.seed)
