"""The settings that a prefill and a decode engine must share for a KV cache to pass between them."""

from typing import Any

# Each setting has the value that an engine stands for if it does not report one. Between engines that differ in any of
# them the transfer is refused, and for most of them the decode engine exits.
_DEFAULTS = {
    "page_size": 1,
    "kv_cache_dtype": "auto",
    "disaggregation_transfer_backend": "mooncake",
    "disaggregation_decode_allocation_policy": "early",
    "disaggregation_max_top_logprobs_num": 128,
    "sampling_mask_max_tokens": 4096,
    "dsv4_attn_backend": "auto",
}
_SHARED_DRAFTS = ("DFLASH", "DSPARK")  # With these, decode reads the KV cache of prefill's draft model.

Settings = tuple[tuple[str, str], ...]  # Each flag comes with its value.


def settings_in(info: dict[str, Any]) -> Settings:
    """Read them from /server_info."""
    values = {name: info.get(name) or default for name, default in _DEFAULTS.items()}
    algorithm = str(info.get("speculative_algorithm")).upper()
    values["speculative_algorithm"] = algorithm if algorithm in _SHARED_DRAFTS else "none with a shared draft"
    return tuple((f"--{name.replace('_', '-')}", _spelled(value)) for name, value in values.items())


def _spelled(value: object) -> str:
    """gRPC reports every number as a float, and mooncake_tcp is Mooncake with one of its transports chosen."""
    return str(int(value)) if isinstance(value, float) else str(value).removesuffix("_tcp")
