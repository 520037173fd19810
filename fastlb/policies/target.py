"""What a policy sees of a worker."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Traits:
    """How an engine takes in prompts. The defaults stand for a prefill or plain worker that does not say."""

    chunk: int = 8192  # It computes at most this many prompt tokens in one step.
    caches: bool = True  # It keeps a prefix cache.
    pooled: bool = False  # Several ranks stand behind the target, and the engine chooses among them.
    shortest_first: bool = False  # It lets short prompts past a long one that has begun, which no router can.
    in_lockstep: bool = False  # Its ranks or its pipeline's stages share each step, which is full only under a backlog.
    priority_sign: int = 0  # This is 1 if low values of `priority` go first, -1 if high ones do, and 0 if none counts.
    default_priority: int | None = None


@dataclass(slots=True, eq=False)
class Target:
    """A worker, or one data-parallel rank of it, that a policy may choose.

    The router keeps the fields current, and a policy only reads them. Targets compare and hash by identity.
    """

    url: str
    rank: int | None = None
    load: int = 0  # The router counts the requests in flight here.
    cache_tokens: int = field(default=0, kw_only=True)  # The prefix cache holds this many tokens; 0 means unknown.
    traits: Traits = field(default_factory=Traits, kw_only=True)
