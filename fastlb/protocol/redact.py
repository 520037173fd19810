"""Keeping keys out of what workers say about themselves."""

import re
from collections.abc import Iterable
from typing import Any

_SECRET_NAME = re.compile(r"api_?key|password|secret|(hf|auth|access)_token$|backend_extra_config|linker_config")
# SGLang's parser takes any unambiguous start of a flag.
_SECRET_FLAG = re.compile(r"(--(?:api|adm|ssl-keyfile-p)[\w-]*(?:=|\s+))('[^']*'|\S+)")


def without_keys(document: Any, keys: Iterable[str]) -> Any:
    """`document` without its secret members, and with no key left in a command line."""
    if isinstance(document, dict):
        return {name: without_keys(value, keys) for name, value in document.items() if not _SECRET_NAME.search(name)}
    if isinstance(document, list):
        return [without_keys(value, keys) for value in document]
    if isinstance(document, str):
        return "<redacted>" if document in keys else _SECRET_FLAG.sub(r"\1<redacted>", document)
    return document
