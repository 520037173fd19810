"""Whether a worker's cache has room for another conversation. docs/routing.md explains the rule. It does no I/O."""

import logging
import random
from collections.abc import Callable
from time import monotonic
from typing import Final

from xxhash import xxh3_64_intdigest

from ..fleet.lineup import Lineup, Targets
from ..fleet.worker import Endpoint, Worker
from ..formats.gossip import TurnBegan, TurnEnded
from ..policies import Prompt, Target
from ..policies.cache_aware.work import ID_BYTES_PER_TOKEN, TEXT_BYTES_PER_TOKEN, Rates
from ..protocol.counts import Counts
from ..roles import ROLE_NAMES
from .caches import IDLE, RUNNING, Cache, Conversation
from .chooser import Chooser
from .queue import Line, Queue
from .thrashing import SOON_SECS, Thrashing
from .ticket import Ticket

log: Final = logging.getLogger("fastlb.dispatch")

_FILL: Final = 0.75  # Where every conversation returns, cold turns fill a cache this far. The rest is for growth.
_DEEP: Final = 0.05  # A queue is deep when its prompts would fill this share of the caches.
_SMALLEST: Final = 1 / 2048  # A prompt under this share of a cache is not followed: too many would have to run at once.
_SAME: Final = 0.8  # A prompt continues a conversation if it repeats this share of that one's last prompt.
_GENERATION: Final = 2**15  # Conversations are forgotten after this many others, at the earliest.
_NEVER: Final = 2**62


class Memory:
    """Follows the conversations on one role's workers. While those thrash, a cold turn waits for a cache with room.

    A ticket gets its conversation from `line_for`, which is then passed to `begin` and `end`, or else to `drop`. Other
    replicas' turns pass through the same steps. `line_for` and `due` work as the scheduler's do.
    """

    def __init__(self, chooser: Chooser, queue: Queue[Ticket], is_on: bool) -> None:
        self.thrashing = Thrashing(decodes=chooser.role == "regular")
        self.least_length = _NEVER  # No shorter prompt is followed.
        self._chooser, self._queue = chooser, queue
        self._is_on = is_on and (chooser.goes_by_key or chooser.placer is not None)  # Other policies scatter the turns.
        self._caches: dict[Target, Cache] = {}
        self._on_offer: dict[Cache, None] = {}
        self._anywhere: Line = "memory" if chooser.role == "regular" else "prefill memory"
        self._may_have_room: dict[Cache, None] = {}
        self._due: Ticket | None = None
        self._young: dict[int, Conversation] = {}
        self._old: dict[int, Conversation] = {}
        self._next_id = random.Random().getrandbits(62)
        self._rates = Rates()
        self._sends_all = self._may_have_waiters = False
        self._still_until = 0.0
        self._tell: Callable[[TurnBegan | TurnEnded], None] | None = None

    def offer(self, lineup: Lineup) -> None:
        """Conversations can be followed only where the router chooses the cache, and knows roughly how large it is."""
        endpoints = [each for worker in lineup.workers(self._chooser.role) for each in worker.endpoints]
        earlier, self._caches = self._caches, {}
        for each in endpoints:
            self._caches[each.target] = earlier.pop(each.target) if each.target in earlier else Cache(each)
        targets = lineup.prefill if self._chooser.role == "prefill" else lineup.alone["regular"]
        offered, self._on_offer = self._on_offer, dict.fromkeys([self._caches[target] for target in targets])
        for cache in offered:
            for ticket in self._queue.in_line(cache) if cache not in self._on_offer else []:
                self._queue.put(ticket, self._anywhere, ticket.patience + 0.003)
        read = [each for each in endpoints if each.worker.process is not None]
        is_known = all(
            each.prefix_tokens and each.target.traits.caches and not each.target.traits.pooled for each in read
        )
        smallest = min([each.prefix_tokens for each in read], default=0) if self._is_on and is_known else 0
        self.least_length = max(int(smallest * _SMALLEST * TEXT_BYTES_PER_TOKEN), 1) if smallest else _NEVER
        self._may_have_room = dict(self._on_offer)

    def flush(self, worker: Worker) -> None:
        for cache in [self._caches[each.target] for each in worker.endpoints if each.target in self._caches]:
            cache.flush()

    # A turn's life

    def _arrive(self, prompt: Prompt) -> Conversation | None:
        """The conversation that a prompt continues or begins. None means that it is not followed."""
        length = len(prompt.content)
        key, placer = prompt.routing_key, self._chooser.placer
        if prompt.items > 1 or prompt.recomputes or not (key or placer):
            return None
        id, matched = placer.conversation_of(prompt) if placer else (xxh3_64_intdigest(key or b"") >> 2, 0)
        found = self._find(id)
        if found is not None and found.stage == IDLE and (self._chooser.goes_by_key or matched >= _SAME * found.length):
            tokens = found.tokens * length // found.length
        else:
            tokens = int(self._rates.of(prompt, length).tokens_in(length, prompt.attachments))
            if found is not None or not self._chooser.goes_by_key:
                id = self._next_id = self._next_id + 1
            found = self._remember(Conversation(id, self._chooser.role, tokens * matched // length))
        self._note_arrival(found, length, tokens, monotonic() - found.ended_at)
        return found

    def _note_arrival(self, conversation: Conversation, length: int, tokens: int, gap: float) -> None:
        is_soon = conversation.stage == IDLE and gap < SOON_SECS
        conversation.arrive(length, tokens, is_soon)
        if is_soon:
            self.thrashing.returned(gap)

    def begin(self, conversation: Conversation, target: Target) -> None:
        cache = self._caches.get(target)
        if cache is not None and not (conversation.stage == RUNNING and conversation.cache is cache):
            self._run(conversation, cache)
            if self._tell is not None:
                sizes = conversation.length, conversation.tokens, conversation.shared
                self._tell(TurnBegan(conversation.id, target.url, target.rank, *sizes, bool(conversation.reusable)))

    def _run(self, conversation: Conversation, cache: Cache) -> None:
        conversation.run(cache, self.thrashing.mean_output if self._chooser.role == "regular" else 0, monotonic())

    def end(self, conversation: Conversation, counts: Counts) -> None:
        """What the reply has not counted is estimated."""
        cache, shared, reusable = conversation.cache, conversation.shared, conversation.reusable
        if cache is None or conversation.stage != RUNNING:
            return
        tokens, output = counts.prompt or conversation.tokens, counts.output or self.thrashing.mean_output
        cached = min(counts.cached if counts.cached >= 0 else shared + reusable * conversation.was_cached, tokens)
        recomputed = min(max(shared + reusable - cached, 0), reusable)
        hit, now = 2 * recomputed < reusable, monotonic()
        if counts.cached >= 0 and reusable and conversation.is_back and self.thrashing.shows_size(hit, now):
            cache.learn(conversation.was_cached, hit)
        self.thrashing.ended(tokens, cached, output, recomputed, now - conversation.began_at)
        conversation.rest(tokens, cached, output if self._chooser.role == "regular" else 0, now)
        if cache in self._on_offer:
            self._may_have_room[cache] = None
        if self._tell is not None:
            self._tell(TurnEnded(conversation.id, counts.prompt, counts.cached, counts.output))

    def learn_rate(self, prompt: Prompt, length: int, tokens: int) -> None:
        if tokens and not prompt.attachments and length < tokens * 4 * ID_BYTES_PER_TOKEN:  # Otherwise it has media.
            (self._rates.ids if prompt.token_ids else self._rates.text).learn(length, 0, tokens)

    def drop(self, conversation: Conversation) -> None:
        """Its turn was not served, so nothing is known of what the worker keeps."""
        if conversation.stage == RUNNING and conversation.cache is not None and self._tell is not None:
            self._tell(TurnEnded(conversation.id, -1, -1, 0))
        conversation.leave()
        self._young.pop(conversation.id, None)
        self._old.pop(conversation.id, None)

    def _find(self, id: int) -> Conversation | None:
        found = self._young.get(id)
        return self._remember(self._old.pop(id)) if found is None and id in self._old else found

    def _remember(self, conversation: Conversation) -> Conversation:
        if len(self._young) >= _GENERATION:
            self._old, self._young = self._young, {}
        self._young[conversation.id] = conversation
        return conversation

    # Other replicas

    def share(self, tell: Callable[[TurnBegan | TurnEnded], None] | None) -> None:
        self._tell = tell

    def adopt(self, began: TurnBegan, endpoint: Endpoint) -> Conversation | None:
        conversation = self._find(began.id) or self._remember(Conversation(began.id, self._chooser.role, began.shared))
        if (cache := self._caches.get(endpoint.target)) is None or (conversation.stage != IDLE and conversation.length):
            return None
        gap = min(monotonic() - conversation.ended_at, SOON_SECS / 2) if began.is_soon else SOON_SECS
        self._note_arrival(conversation, began.length, began.tokens, gap)
        self._run(conversation, cache)
        return conversation

    def end_adopted(self, conversation: Conversation, ended: TurnEnded | None) -> None:
        tell, self._tell = self._tell, None
        if ended is None or ended.prompt < 0:
            self.drop(conversation)
        else:
            self.end(conversation, Counts(ended.prompt, ended.cached, ended.output))
        self._tell = tell

    # The test for room

    def line_for(self, ticket: Ticket, prompt: Prompt, targets: Targets) -> Line | None:
        """Give the ticket its conversation. None means that the turn may go."""
        if (conversation := ticket.conversation or self._arrive(prompt)) is None:
            return None
        ticket.join(conversation)
        prompt.join(conversation.id)
        # A request whose other samples run may not wait, since an update of the weights waits for it.
        if not self.thrashing.is_holding or ticket.job is not None or ticket.demand.weights is not None:
            return None
        cache, is_free = conversation.cache, not self._chooser.goes_by_key
        if not is_free:
            targets = (self._chooser.policy.choose(targets, prompt),)
        if cache is None or cache.endpoint.target not in targets:
            if conversation.shared >= _SAME * conversation.tokens:  # It is a copy of another's prompt, and joins that.
                return None
            cache = min([self._caches[each] for each in targets], key=self._share_in_use)
            line = self._anywhere if len(targets) == len(self._on_offer) and is_free else cache
            is_first = ticket is self._due or not self._queue.has(line)
            if not (self._sends_all or ticket.patience <= 0 or (is_first and self._has_room(cache, conversation))):
                if ticket is self._due and self._queue.places[ticket].line == line:  # It may not use the room.
                    self._may_have_room.pop(next(iter(self._may_have_room)))
                self._due, self._may_have_waiters = None, True
                return line
        self._due = None
        self.begin(conversation, cache.endpoint.target)
        prompt.send_to(cache.endpoint.target)
        return None

    def _in_use(self, cache: Cache) -> float:
        """The engine's own figure counts what the router does not follow, such as short prompts and long answers."""
        endpoint = cache.endpoint
        return (
            max(cache.running, endpoint.usage.tokens_at(endpoint.target.load)) + self.thrashing.return_rate * cache.due
        )

    def _share_in_use(self, cache: Cache) -> float:
        return self._in_use(cache) / max(cache.capacity, 1.0)

    def _has_room(self, cache: Cache, conversation: Conversation) -> bool:
        endpoint, limit = cache.endpoint, cache.capacity * (1 - (1 - _FILL) * self.thrashing.return_rate)
        if not (cache.running or cache.due):
            return True
        needed = self._in_use(cache) + conversation.tokens - conversation.shared
        return needed <= limit and not endpoint.usage.is_full(endpoint.target.load)

    def due(self) -> Ticket | None:
        """The first in order among those who wait for a cache that has room for them."""
        if monotonic() < self._still_until:
            return None
        if self._sends_all or not self.thrashing.is_holding or self.least_length == _NEVER or not self._on_offer:
            ticket = self._first_waiter()
            self._may_have_waiters = ticket is not None
            self._sends_all = self._sends_all and ticket is not None
            return ticket
        while self._may_have_room:
            cache = next(iter(self._may_have_room))
            ticket = self._due = self._queue.first([self._anywhere, cache])
            if ticket is not None and ticket.conversation is not None and self._has_room(cache, ticket.conversation):
                return ticket
            del self._may_have_room[cache]
        self._due = None
        return None

    def _first_waiter(self) -> Ticket | None:
        return self._queue.first([self._anywhere, *self._caches.values()]) if self._may_have_waiters else None

    def send_all(self) -> None:
        self._sends_all, self._still_until = self._may_have_waiters, 0.0

    def stand_still(self, seconds: float) -> None:
        self._still_until = monotonic() + seconds

    def sweep(self, queued: int, now: float) -> None:
        """`queued` prompts wait in the router for these workers' compute."""
        caches, thrashing = list(self._on_offer), self.thrashing
        if self.least_length == _NEVER and not thrashing.is_holding:
            return
        for cache in caches:
            cache.stop_expecting(now - thrashing.horizon)
        workers = {cache.endpoint.worker for cache in caches}
        running, capacity = sum([cache.running for cache in caches]), sum([cache.capacity for cache in caches])
        waiting = (queued + sum([worker.waiting for worker in workers])) * thrashing.mean_tokens
        if self._chooser.role == "regular" and any(worker.report is None for worker in workers):
            waiting = running - capacity
        was_holding = thrashing.is_holding
        thrashing.sweep(
            running > 0, waiting > _DEEP * capacity, self._first_waiter() is not None, _FILL * capacity, now
        )
        if thrashing.is_holding != was_holding:
            change = "recompute what they evict, so cold turns wait" if thrashing.is_holding else "take all turns again"
            log.info("The %s workers %s", ROLE_NAMES[self._chooser.role], change)
        if thrashing.is_holding:
            self._may_have_room = dict.fromkeys(caches)
