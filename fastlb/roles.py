"""What a worker does for a request."""

from typing import Literal

Role = Literal["prefill", "decode", "regular"]

# Messages and docs use these words. The API keeps "regular", which is sglang-router's word.
ROLE_NAMES: dict[Role, str] = {"prefill": "prefill", "decode": "decode", "regular": "plain"}
ROLES_BY_WORD: dict[str, Role] = {word: role for role, name in ROLE_NAMES.items() for word in (role, name)}
