"""The settings of an engine that shape its streams."""

from typing import Any, NamedTuple

import orjson


class Style(NamedTuple):
    """A stream can go on only on a worker with the same style."""

    is_incremental: bool = False  # An event of /generate holds only what is new.
    reasoning_parser: str = ""
    sampling_defaults: bytes = b"{}"  # /generate takes what a request leaves out from this JSON object.
    continues_chats: bool = False  # It appends a continued message to the prompt just as it is.
    returns_ids: bool = False  # Each chat ends with its input or output ids.

    @classmethod
    def of(cls, info: dict[str, Any], version: tuple[int, ...]) -> "Style":
        defaults = info.get("preferred_sampling_params") or {}
        return cls(
            bool(info.get("incremental_streaming_output")),
            str(info.get("reasoning_parser") or "").lower(),
            defaults.encode() if isinstance(defaults, str) else orjson.dumps(defaults),
            (not version or version >= (0, 5, 23)) and info.get("frontend") != "rust",
            bool(info.get("return_input_ids") or info.get("return_output_ids")),
        )
