"""What a worker says about itself."""

import re
from dataclasses import dataclass, replace
from typing import Any

from ..policies import Traits
from ..protocol.style import Style
from ..roles import Role
from .ledger import DEFAULT, Label
from .transfer import Settings, settings_in

_ROLES: dict[object, Role] = {"prefill": "prefill", "decode": "decode", "null": "regular"}
# With any of these settings, the prefix cache outgrows the GPU's memory.
_LARGER_CACHES = ("enable_hierarchical_cache", "enable_lmcache", "enable_flexkv", "radix_cache_backend")
_MAX_TOP_LOGPROBS = 128  # An engine that does not state its limit for pairs has this one, and dies past it.
# From this version on, an update leaves the top level of /server_info alone, and tells the schedulers its label.
_KEEPS_LAUNCH_LABEL = (0, 5, 23)


@dataclass(frozen=True)
class ServerInfo:
    """The settings of one engine process. The defaults stand for a worker that cannot be read."""

    role: Role | None = None
    launch_role: Role | None = None
    model: str | None = None  # Clients know the model by this name.
    launch: Label = Label(None, None)  # noqa: RUF009
    scheduler_label: Label = Label(None, None)  # noqa: RUF009
    version: tuple[int, ...] = ()
    host: str = ""  # The engine listens on this address.
    bootstrap_port: int | None = None
    transfer: Settings = settings_in({})  # noqa: RUF009
    ranks: int = 1
    is_elastic: bool = False  # Its ranks may fail or be retired while it runs.
    gpus: int = 1  # This many ranks join a weight-update group.
    joins_groups: bool = True  # Replicas of the model, and the stages of a pipeline, would take the same ranks.
    tokenizers: int = 1
    rust_frontend: bool = False
    cache_tokens: int = 0  # Each rank's cache holds this many tokens; 0 means unknown.
    prefix_tokens: int = 0  # With its host memory, it holds at least this many.
    traits: Traits = Traits()  # noqa: RUF009
    style: Style = Style()  # noqa: RUF009
    caches_on_decode: bool = False
    has_shared_cache: bool = False  # Its hierarchical cache ends in a store that other workers may use too.
    max_top_logprobs: int = _MAX_TOP_LOGPROBS
    has_lora: bool = False
    launch_adapters: frozenset[str] = frozenset()
    keyed: bool = False
    reports_hits: bool = False  # The usage of each answer counts its cached tokens.
    streams_usage: bool = False  # Streams end with their usage even if the client does not ask.
    answers_alone: bool = False
    stores_responses: bool = False
    started: float | None = None  # The process started at this time, by its own clock.
    startup_times: str | None = None  # The durations of a start are as good as a serial number.
    seed: object = None  # The seed differs after a restart, unless it was given.

    @classmethod
    def of(cls, info: dict[str, Any], started: float | None) -> "ServerInfo":
        """Read /server_info, whose top level keeps its launch values while `internal_states` follows changes."""
        states = info.get("internal_states") or [{}]
        dp_size, tokenizers = int(info.get("dp_size") or 1), int(info.get("tokenizer_worker_num") or 1)
        version = tuple(map(int, re.findall(r"\d+", str(info.get("version") or ""))[:3]))
        version = version if version >= (0, 1) else ()  # A build from source says 0.0.0.
        launch, scheduler_label = Label.of(info), Label.of(states[0])
        if version and version < _KEEPS_LAUNCH_LABEL:
            # The tokenizer's path is all that is left of the launch, and most engines are launched with no label.
            launch = Label(launch.version and DEFAULT, info.get("tokenizer_path") or launch.path)
            scheduler_label = Label(None, None)
        port = info.get("disaggregation_bootstrap_port")
        return cls(
            role=_ROLES.get(states[0].get("disaggregation_mode") or info.get("disaggregation_mode")),
            launch_role=_ROLES.get(info.get("disaggregation_mode")),
            model=info.get("served_model_name") or info.get("model_path"),
            launch=launch,
            scheduler_label=scheduler_label,
            version=version,
            host=str(info.get("host") or ""),
            bootstrap_port=int(port) if port else None,
            transfer=settings_in(info),
            ranks=max(len(states), dp_size * int(info.get("attn_dp_size") or 1)),
            is_elastic=info.get("elastic_ep_backend") not in (None, "", "none"),
            gpus=int(info.get("tp_size") or 1),
            joins_groups=int(info.get("pp_size") or 1) == 1 and (dp_size == 1 or bool(info.get("enable_dp_attention"))),
            tokenizers=tokenizers,
            rust_frontend=info.get("frontend") == "rust",
            cache_tokens=0 if any(map(info.get, _LARGER_CACHES)) else int(info.get("max_total_num_tokens") or 0),
            prefix_tokens=int(int(info.get("max_total_num_tokens") or 0) * _host_ratio(info | states[0])),
            traits=_traits_of(info | states[0]),
            style=Style.of(info, version),
            caches_on_decode=bool(info.get("disaggregation_decode_enable_radix_cache")),
            has_shared_cache=bool((info | states[0]).get("hicache_storage_backend")),
            max_top_logprobs=int(info.get("disaggregation_max_top_logprobs_num") or _MAX_TOP_LOGPROBS),
            has_lora=bool(info.get("enable_lora") or info.get("lora_paths")),
            launch_adapters=frozenset(map(_adapter_name, info.get("lora_paths") or ())),
            keyed=bool(info.get("api_key") or info.get("admin_api_key")),
            reports_hits=bool(info.get("enable_cache_report")),
            streams_usage=bool(info.get("stream_response_default_include_usage")),
            answers_alone=bool(info.get("prefill_answers_alone")),
            stores_responses=bool(info.get("enable_response_store", True)),
            started=started if tokenizers == 1 else None,  # Each tokenizer process would give its own time.
            startup_times=str(info["startup_time"]) if info.get("startup_time") else None,
            seed=info.get("random_seed"),
        )

    @property
    def takes_ranks(self) -> bool:
        """Whether a request can name its data-parallel rank."""
        return not self.older_than(0, 5, 10)

    def traits_as(self, role: Role, pooled: bool) -> Traits:
        caches = self.caches_on_decode if role == "decode" else self.traits.caches
        return replace(self.traits, caches=caches, pooled=pooled)

    def older_than(self, *version: int) -> bool:
        return bool(self.version) and self.version < version

    def restarted_since(self, earlier: "ServerInfo", suspected: bool) -> bool:
        """Where the engine gives no proof either way, a restart that was `suspected` counts."""
        if self.started is not None and earlier.started is not None:
            return self.started != earlier.started
        if self.startup_times and earlier.startup_times:
            return self.startup_times != earlier.startup_times
        return suspected or (None not in (self.seed, earlier.seed) and self.seed != earlier.seed)


def _traits_of(settings: dict[str, Any]) -> Traits:
    chunk = int(settings.get("chunked_prefill_size") or 0)  # This is -1 where prompts are not cut into chunks.
    sign = 1 if settings.get("schedule_low_priority_values_first") else -1
    return Traits(
        chunk=chunk if chunk > 0 else int(settings.get("max_prefill_tokens") or Traits().chunk),
        caches=not settings.get("disable_radix_cache"),
        shortest_first=settings.get("schedule_policy") in ("shortest-prefill-first", "uniboost"),
        in_lockstep=_is_in_lockstep(settings),
        priority_sign=sign if settings.get("enable_priority_scheduling") else 0,
        default_priority=settings.get("default_priority_value"),
    )


def _host_ratio(settings: dict[str, Any]) -> float:
    """The host's tier has a copy of the GPU's, so their sizes do not add up. One given in gigabytes has no ratio."""
    is_by_ratio = settings.get("enable_hierarchical_cache") and not settings.get("hicache_size")
    return max(float(settings.get("hicache_ratio") or 1), 1) if is_by_ratio else 1


def _is_in_lockstep(settings: dict[str, Any]) -> bool:
    """Before `attn_dp_size`, DP attention was a switch on `dp_size`."""
    ranks = settings.get("dp_size") if settings.get("enable_dp_attention") else 1
    return any(int(size or 1) > 1 for size in (ranks, settings.get("attn_dp_size"), settings.get("pp_size")))


def _adapter_name(entry: object) -> str:
    """An entry of --lora-paths is NAME=PATH, a path that is its own name, or an object."""
    return str(entry["lora_name"]) if isinstance(entry, dict) else str(entry).partition("=")[0]
