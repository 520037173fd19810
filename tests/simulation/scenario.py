"""What a seed stands for: a fleet, its traffic, the admin's calls and a fault."""

import math
from dataclasses import dataclass, field, replace
from itertools import count
from random import Random

from perf.engine.spec import BLOCK_TOKENS, Request, Spec
from perf.replay.workloads import rollout

FLEETS = ("plain", "plain ranks", "pairs", "pairs", "pair ranks", "dp attention", "pipeline")
TRAFFIC = ("chats", "agents", "rl bursts", "long answers")
CALLS = (
    *("cordon", "remove and add", "pause", "pause one", "update", "direct pause", "direct update"),
    *("abort one", "abort all", "add a misfit", "lose a rank", "stop the router"),
)
FAULTS = ("dies", "hangs", "freezes", "never generates", "errors", "cuts streams")
NEIGHBOUR = "neighbour"
PAIR_FAULTS = ("cannot transfer", "cannot be reached")


@dataclass
class Ask:
    """One request of a client."""

    request: Request
    is_chat: bool = False
    streams: bool = True
    samples: int = 1
    has_rid: bool = False
    headers: dict = field(default_factory=dict)
    patience: float = math.inf  # The client leaves if it has nothing after this long.
    model: str | None = None
    is_poison: bool = False  # Any engine fails it after its first token.
    next_turn: "Ask | None" = None  # This follows `request.at` seconds after the whole answer.


@dataclass
class Scenario:
    seed: int
    fleet: str
    memory: str
    traffic: str
    replicas: int
    workers: list = field(default_factory=list)  # Each has a role and a spec.
    asks: list = field(default_factory=list)
    quirks: list = field(default_factory=list)
    options: dict = field(default_factory=dict)  # The routers have these in each run.
    neighbours: int = 0  # This many plain workers serve another model, which no call or fault is about.
    neighbours_asks: list = field(default_factory=list)
    calls: list = field(default_factory=list)  # Each has a time, a name and the number of a worker.
    fault: tuple | None = None  # The same.

    def __str__(self):
        roles = [role for role, _ in self.workers]
        sizes = ", ".join(f"{roles.count(role)} {role}" for role in dict.fromkeys(roles))
        events = [f"{name} (worker {at}) at {time:.0f} s" for time, name, at in self.events]
        routers = ["two replicas"] * (self.replicas > 1)
        return "; ".join([f"{self.fleet} ({sizes}), {self.memory}", self.traffic, *routers, *self.quirks, *events])

    @property
    def resumes(self):
        """Its cordons then have a deadline."""
        return "resume_streams" in self.options

    @property
    def is_comparable(self):
        """A stopped router is at fault itself, and an abort_all ends other requests in each run."""
        return self.fault is None and not any(name in ("stop the router", "abort all") for _, name, _ in self.calls)

    @property
    def events(self):
        return sorted([*self.calls, *filter(None, [self.fault])])


def draw(seed):
    rng = Random(seed)
    memory, replicas = rng.choice(["roomy", "small memory"]), rng.choice([1, 1, 1, 1, 2])
    scenario = Scenario(seed, rng.choice(FLEETS), memory, rng.choice(TRAFFIC), replicas)
    spec, counts = _draw_engines(rng, scenario.fleet)
    prompts = Prompts(rng)
    first_role = next(iter(counts))
    capacity = counts[first_role] * spec.ranks * spec.tokens_per_second * (0.6 if first_role == "plain" else 1)
    scenario.asks = _TRAFFIC[scenario.traffic](rng, prompts, capacity * rng.choice([0.3, 0.6, 0.8, 0.95]))
    span = max(10, *(ask.request.at for ask in scenario.asks))
    _add_quirks(rng, prompts, scenario, span)
    if memory == "small memory":
        spec = _with_small_memory(rng, spec, scenario.asks, list(counts.values())[-1])
    is_uneven = rng.random() < 0.3
    scenario.quirks += ["uneven speeds"] * is_uneven
    for role, workers in counts.items():
        for _ in range(workers):
            own = replace(spec, stages=1) if role == "decode" else spec
            speed = rng.uniform(0.5, 1.5) if is_uneven else 1
            speeds = {"tokens_per_second": own.tokens_per_second * speed}
            scenario.workers.append((role, replace(own, output_token_seconds=0.02 / speed, **speeds)))
    _draw_events(rng, scenario, counts, span)
    if (scenario.traffic, memory) == ("agents", "small memory") and seed % 2:
        _outgrow_the_caches(scenario)
    if seed % 5 < 2:
        _share_the_fleet(scenario)
    if seed % 7 < 2:
        _add_a_model(scenario, span)
    if seed % 3 and (scenario.fault or any(name == "cordon" for _, name, _ in scenario.calls)):
        scenario.quirks.append("streams are resumed")
        scenario.options["resume_streams"] = True
    return scenario


def _add_a_model(scenario, span):
    """Its few short chats go on beyond the calls, and must each be served at once."""
    rng = Random(f"models {scenario.seed}")
    prompts, scenario.neighbours = Prompts(rng, first=10**8), rng.choice([1, 2])
    scenario.quirks.append("a second model")
    scenario.options["enable_igw"] = True
    times = [rng.uniform(0, span + 60) for _ in range(30)]
    scenario.neighbours_asks = [Ask(prompts.request(at, (), 200, 20), True, model=NEIGHBOUR) for at in times]


def _share_the_fleet(scenario):
    """The traffic is all bulk, has two classes, or is that of some tenants."""
    rng = Random(f"tenants {scenario.seed}")
    way = rng.choice(["all bulk", "two classes", "one tenant", "three tenants"])
    choices = {
        "all bulk": [{"x-smg-priority": "bulk"}],
        "two classes": [{"x-smg-priority": "bulk"}, {"x-smg-priority": "interactive"}],
        "one tenant": [{"x-smg-tenant-id": "a"}],
        "three tenants": [{"x-smg-tenant-id": name} for name in "abc"],
    }[way]
    scenario.quirks.append(way)
    scenario.options = {"trust_tenant_header": True, "tenants": {"a": {"weight": 3}}} if "tenant" in way else {}
    for first in scenario.asks:
        headers = rng.choice(choices)
        for ask in all_turns([first]):
            ask.headers = headers


def _draw_engines(rng, fleet):
    speed = rng.choice([8000, 20_000, 20_000, 60_000])
    spec = Spec(speed, rng.choice([2048, 8192, 8192, 16_384]), handshake_seconds=rng.choice([0.01, 0.03, 0.1]))
    spec, most = replace(spec, event_seconds=4), 6
    if "ranks" in fleet or fleet == "dp attention":
        spec, most = replace(spec, ranks=rng.choice([2, 4, 8]), dp_attention=fleet == "dp attention"), 2
    if fleet == "pipeline":
        spec, most = replace(spec, stages=rng.choice([2, 4, 8])), 3
    if fleet.startswith("plain"):
        return spec, {"plain": rng.randint(1, most)}
    return spec, {"prefill": rng.randint(1, most), "decode": rng.randint(1, min(most, 4))}


def _with_small_memory(rng, spec, asks, workers):
    """The workers that decode have room for a few percent to a third of the requests at once."""
    sizes = [each.request.tokens + each.request.output_tokens + BLOCK_TOKENS for each in all_turns(asks)]
    tokens = int(max(2 * max(sizes), sum(sizes) * rng.choice([0.08, 0.15, 0.3]) / workers / spec.ranks))
    return replace(spec, decode_tokens=tokens, cache_tokens=max(tokens, 2 * spec.chunk_tokens))


def asks_of(requests, streams=False, is_keyed=False):
    """A request with a pause follows the last one of its session."""
    asks, last = [], {}
    for request in requests:
        ask = Ask(
            request,
            is_chat=streams,
            streams=streams,
            headers={"x-smg-routing-key": request.session} if is_keyed else {},
        )
        if request.pause is None:
            asks.append(ask)
        else:
            ask.request, last[request.session].next_turn = request._replace(at=request.pause), ask
        last[request.session] = ask
    return asks


def _outgrow_the_caches(scenario):
    """Replace the traffic with agents that need a few times the memory that the caches have."""
    rng, (first_role, spec) = Random(-scenario.seed), scenario.workers[0]
    caches = sum(spec.ranks for role, _ in scenario.workers if role == first_role)
    made = rollout(min(14 * caches, 56), (12, 18), 12_000, 40, rng.choice([0.3, 1, 5]), seed=scenario.seed).requests
    made = [each._replace(blocks=tuple(block + 10**7 for block in each.blocks)) for each in made]
    scenario.traffic, scenario.asks = "thrashing agents", asks_of(made, streams=rng.random() < 0.5)
    largest = max(each.tokens for each in made)
    tokens = max(len(scenario.asks) * 20_000 // rng.choice([2, 3]) // caches, 2 * largest)
    small = {"cache_tokens": tokens, "decode_tokens": 10**7}
    scenario.workers = [(role, replace(own, **small)) for role, own in scenario.workers]
    scenario.quirks = [each for each in scenario.quirks if each == "uneven speeds"]
    scenario.calls = [(at + 40, name, number) for at, name, number in scenario.calls]


def all_turns(asks):
    for ask in asks:
        while ask is not None:
            yield ask
            ask = ask.next_turn


class Prompts:
    def __init__(self, rng, first=0):
        self._rng, self._blocks = rng, count(first)

    def blocks(self, tokens):
        return tuple(next(self._blocks) for _ in range(math.ceil(tokens / BLOCK_TOKENS)))

    def size(self, mean, spread=0.7):
        return 8 + min(int(mean * self._rng.lognormvariate(-(spread**2) / 2, spread)), 8 * mean, 100_000)

    def answer_size(self, mean):
        return min(self.size(mean), 2 * mean)

    def request(self, at, prefix, tokens, output_tokens):
        return Request(at, len(prefix) * BLOCK_TOKENS + tokens, prefix + self.blocks(tokens), output_tokens)


def _arrivals(rng, prompts, tokens_per_second, mean_tokens, mean_output, requests):
    """Requests come at random, at the rate that gives prefill this much to do. They last for 10 to 150 s."""
    system, at, asks = prompts.blocks(rng.choice([0, 0, 512, 2048])), 0, []
    while len(asks) < requests and at < 150:
        request = prompts.request(at, system, prompts.size(mean_tokens), prompts.answer_size(mean_output))
        asks.append(Ask(request, is_chat=rng.random() < 0.5, streams=rng.random() < 0.8))
        at += rng.expovariate(min(tokens_per_second / mean_tokens / (1 + mean_tokens / 70_000), requests / 10))
    return asks


def _chats(rng, prompts, tokens_per_second):
    return _arrivals(rng, prompts, tokens_per_second, rng.choice([500, 2000, 4000, 8000, 16_000]), 150, 700)


def _long_answers(rng, prompts, tokens_per_second):
    return _arrivals(rng, prompts, tokens_per_second / 2, rng.choice([500, 2000, 8000]), 1200, 300)


def _agents(rng, prompts, tokens_per_second):
    system, asks, streams = prompts.blocks(4096), [], rng.random() < 0.5
    agents, step = 80, rng.choice([1, 2, 6])
    think = min(agents * step * BLOCK_TOKENS * 2 / tokens_per_second, 10)
    for _ in range(agents):
        blocks, turns = system + prompts.blocks(prompts.size(4000)), []
        for turn in range(rng.randint(3, 9)):
            blocks += prompts.blocks(rng.randint(1, step) * BLOCK_TOKENS)
            at = rng.uniform(0, think * (2 if turn else 4))
            turns.append(Ask(Request(at, len(blocks) * BLOCK_TOKENS, blocks, prompts.answer_size(80)), True, streams))
            if turn:
                turns[-2].next_turn = turns[-1]
        asks.append(turns[0])
    return asks


def _rl_bursts(rng, prompts, tokens_per_second):
    group, mean_tokens = rng.choice([1, 4, 8]), rng.choice([300, 2000, 8000])
    uses_n, has_rid, streams, asks = rng.random() < 0.4, rng.random() < 0.5, rng.random() < 0.3, []
    for burst in range(2):
        for number in range(192 // group):
            request = prompts.request(
                burst * 30 + number * 0.002, (), prompts.size(mean_tokens), prompts.answer_size(400)
            )
            copies, samples = (1, group) if uses_n else (group, 1)
            asks += [Ask(request, False, streams, samples, has_rid) for _ in range(copies)]
    return asks


_TRAFFIC = dict(zip(TRAFFIC, (_chats, _agents, _rl_bursts, _long_answers), strict=True))


def _add_quirks(rng, prompts, scenario, span):
    asks = scenario.asks
    if rng.random() < 0.25:
        scenario.quirks.append("slow media")
        for like in rng.sample(asks, min(rng.choice([1, 4, 12]), len(asks))):  # Each is about another's document.
            at = rng.choice([max(like.request.at - 0.5, 0), span + 20])
            request = prompts.request(at, like.request.blocks[: like.request.tokens // BLOCK_TOKENS], 50, 50)
            asks.append(Ask(request._replace(media_seconds=rng.choice([3, 14, 40])), is_chat=rng.random() < 0.7))
    if rng.random() < 0.2:
        scenario.quirks.append("impatient clients")
        for ask in asks:
            ask.patience = rng.choice([4, math.inf]) if ask.streams else math.inf
    if rng.random() < 0.25:
        form = rng.choice(["equal", "alike", "unrelated"])
        scenario.quirks.append(f"a client whose {form} requests fail")
        prefix, gap = prompts.blocks(0 if form == "unrelated" else 2048), rng.choice([0.001, span / 64])
        for burst in range(4):
            first = prompts.request(burst * span / 4, prefix, 200, 100)
            for number in range(16):
                request = first if form == "equal" else prompts.request(0, prefix, 200, 100)
                asks.append(Ask(request._replace(at=first.at + number * gap), is_chat=True, is_poison=True))


def _draw_events(rng, scenario, counts, span):
    """A call that takes a worker out of service names one that has a peer, besides any that is sick."""
    workers = list(enumerate(role for role, _ in scenario.workers))
    if rng.random() < 0.4 and (with_peers := [each for each in workers if counts[each[1]] > 1]):
        sick, role = rng.choice(with_peers)
        faults = {"plain": FAULTS, "prefill": FAULTS[:-1] + PAIR_FAULTS, "decode": FAULTS + PAIR_FAULTS}[role]
        scenario.fault = rng.uniform(0, span), rng.choice(faults), sick
        counts = counts | {role: counts[role] - 1}
        del workers[sick]
    spare = [number for number, role in workers if counts[role] > 1]
    at = 0
    for name in rng.sample(CALLS, rng.choice([0, 0, 1, 2])):
        at = max(at, rng.uniform(0, span))
        if name in ("cordon", "remove and add", "pause one"):
            scenario.calls += [(at, name, rng.choice(spare))] if spare else []
        else:
            scenario.calls.append((at, name, rng.choice(workers)[0]))
