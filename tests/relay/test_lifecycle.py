"""The table of a sample's life, and the objects that run it, with no sockets."""

import asyncio
import itertools
import json
import random
from collections import Counter
from typing import get_args

import pytest

from fastlb import Policy, RouterArgs
from fastlb.dispatch.dispatchers import Dispatchers
from fastlb.fleet.connect import Dialer
from fastlb.fleet.ledger import Label, Process
from fastlb.fleet.reasons import Reason
from fastlb.fleet.registry import Registry
from fastlb.fleet.worker import Worker
from fastlb.front.entry import HandlerFactory
from fastlb.front.tenants import Tenants
from fastlb.http.address import Address
from fastlb.http.chunks import LAST_CHUNK, chunk
from fastlb.http.server import Server
from fastlb.relay.lifecycle import STEPS, Action, Event, Stage
from fastlb.relay.relay import Relay
from fastlb.telemetry.access import AccessLog
from fastlb.telemetry.counters import Counters
from tests.support import request_bytes

# Each stage holds these. An action must account for the difference between two stages.
HOLDS = {
    "waiting": {"ticket"},
    "prefilling": {"prefill", "main"},
    "decoding": {"main"},
    "overlapping": {"prefill", "main"},
    "overlapping_batch": {"prefill", "main"},
    "streaming": {"main"},
    "ended": set(),
}
HAS_OUTPUT = {"overlapping", "overlapping_batch", "streaming"}
ROWS = [(stage, event, step) for stage, steps in STEPS.items() for event, step in steps.items()]


def test_every_state_event_and_action_is_used():
    assert {step.stage for _, _, step in ROWS} == {*STEPS, "ended"} == set(get_args(Stage))
    assert {event for _, event, _ in ROWS} == set(get_args(Event))
    assert {step.action for _, _, step in ROWS} == set(get_args(Action))


@pytest.mark.parametrize(("stage", "event", "step"), ROWS, ids=[f"{stage}-{event}" for stage, event, _ in ROWS])
def test_each_action_gives_up_exactly_what_the_next_state_does_not_hold(stage, event, step):
    held = HOLDS[stage]
    after = {
        "send": {"prefill", "main"} if event == "pair" else {"main"},
        "finish_prefill": held - {"prefill"},
        "drop_prefill": held - {"prefill"},
        "commit": held,
        "retry": {"ticket"},
        "resume": {"ticket"},
    }
    assert after.get(step.action, set()) == HOLDS[step.stage]
    assert stage not in HAS_OUTPUT or step.action != "retry"  # A retry would repeat what the client has.


class Wire:
    """A transport that keeps what is written to it."""

    def __init__(self, protocol):
        self.protocol, self.written, self.closing, self.phase = protocol, b"", False, "idle"
        protocol.connection_made(self)

    def write(self, data):
        self.written += data

    def writelines(self, pieces):
        self.write(b"".join(pieces))

    def abort(self):
        if not self.closing:
            self.closing = True
            asyncio.get_running_loop().call_soon(self.protocol.connection_lost, None)

    def is_closing(self):
        return self.closing

    def get_write_buffer_size(self):
        return 0

    close = abort
    pause_reading = resume_reading = get_write_buffer_size


class Tally(Policy):
    def __init__(self, rng):
        self.rng, self.open = rng, {}

    def choose(self, targets, prompt):
        target = self.rng.choice(targets)
        self.open[target, prompt] = ["prefilled", "finished"]
        return target

    def prefilled(self, target, prompt):
        assert self.open[target, prompt].pop(0) == "prefilled"

    def finished(self, target, prompt):
        assert self.open.pop((target, prompt)) == ["finished"]


def result(reason=None, **meta):
    return json.dumps({"text": "a", "meta_info": {"finish_reason": reason, "completion_tokens": 1, **meta}}).encode()


def whole(status, body):
    return b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)


STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
TOKEN, END = chunk(b"data: %b\n\n" % result()), chunk(b"data: [DONE]\n\n") + LAST_CHUNK
EVENTS = [
    *[TOKEN] * 6,
    *(chunk(b"data: %b\n\n" % result({"type": "abort", "status_code": status})) for status in (None, 400, 500)),
    chunk(b"data: {oops\n\n"),
]
WHOLE = [
    *[whole(200, result({"type": "length"}))] * 8,
    *(whole(status, b"{}") for status in (200, 400, 500, 503)),
    whole(200, result({"type": "abort"})),
    whole(500, b"Decode handshake failed: Aborted by AbortReq"),
    whole(500, b"Aborted by decode-side abort notification"),
]
SHAPES = [{}, {"text": ["a", "b"]}, {"sampling_params": {"n": 3}}, {"return_logprob": True, "logprob_start_len": 0}] * 3
SHAPES += [{"text": "long " * 9000}, {"text": "long " * 500, "sampling_params": {"n": 40}}]


class Rig:
    """A router whose workers and clients are wires in memory."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.policy, self.counters, self.legs, self.clients = Tally(rng), Counters(None), [], []
        limits = {"max_concurrent_requests": rng.choice([-1, 3]), "queue_size": 2, "retry_initial_backoff_ms": 0}
        policy = rng.choice([self.policy, "cache_aware"])
        args = RouterArgs(pd_disaggregation=True, policy=policy, cb_failure_threshold=3, **limits).resolved()
        dispatchers = Dispatchers(registry := Registry(args), self.counters)
        self.fleet, self.dispatcher = fleet, _ = registry.fleet, dispatchers.base
        self.relay = Relay(args, dispatchers)
        tenants = Tenants(args, self.counters, self.dispatcher.gossip, str)
        routes = HandlerFactory(args, self.counters, AccessLog(), tenants, self.relay.serve, None, None)
        self.server = Server(routes.handler_for, 30, 2**20)
        for port, role in enumerate(["prefill", "prefill", "decode", "decode", "regular"], 1):
            worker = Worker(Address("http", "127.0.0.1", port), role, Dialer(self.connect), args, fleet)
            fleet.workers[worker.url], process = worker, Process(worker.url, port, Label(None, None), 0)
            fleet.ledger.join(process, Label(None, None))
            worker.begin(process)
            worker.mark(Reason.DOWN, None)

    async def connect(self, protocol):
        if self.rng.random() < 0.03:
            raise ConnectionRefusedError
        self.legs.append(Wire(protocol()))

    def arrive(self):
        body = {"text": "a", "stream": self.rng.random() < 0.6, "rid": "mine", **self.rng.choice(SHAPES)}
        self.clients.append(client := Wire(self.server.new_connection()))
        client.protocol.data_received(request_bytes("POST", "/generate", body))

    def worker_speaks(self):
        self.legs = [leg for leg in self.legs if not leg.closing]
        if not (busy := [leg for leg in self.legs if leg.written]):
            return
        leg, luck = self.rng.choice(busy), self.rng.random()
        if luck < 0.05:
            return leg.abort()
        if leg.phase == "streaming":
            data = END if luck < 0.5 else self.rng.choice(EVENTS)
        else:
            data = STREAM + self.rng.choice(EVENTS) if b'"stream": true' in leg.written else self.rng.choice(WHOLE)
        leg.phase = "idle" if data is END or data in WHOLE else "streaming"
        leg.written = leg.written if leg.phase == "streaming" else b""
        leg.protocol.data_received(data)

    def client_leaves(self):
        if self.clients:
            self.rng.choice(self.clients[-4:]).abort()

    def abort(self):
        self.relay.abort(self.rng.choice(["mine", "mine_1", "other"]), lambda url, rid: None, [])

    def fleet_changes(self):
        worker, reason = self.rng.choice(list(self.fleet.workers.values())), self.rng.choice(list(Reason)[:-2])
        for lifted in [each for each in worker.reasons if each is not Reason.FAILING]:
            worker.mark(lifted, None)
        worker.mark(reason, "test" if self.rng.random() < 0.4 else None)

    def gate_moves(self):
        self.fleet.gate.close(self, "test") if self.rng.random() < 0.3 else self.fleet.gate.open(self)

    def weights_are_updated(self):
        ledger, processes = self.fleet.ledger, [worker.process for worker in self.fleet.workers.values()]
        ledger.take_batch(sync := ledger.begin(None), dict.fromkeys(processes, ("took", None)), [], Label(None, None))
        ledger.finish(sync, complete=True)

    async def recover(self):
        """With the gate open and every worker answering, all requests must end by themselves."""
        self.fleet.gate.open(self)
        for _ in range(20_000):
            for worker in self.fleet.workers.values():
                for reason in list(worker.reasons):
                    worker.mark(reason, None)
            self.worker_speaks()
            await asyncio.sleep(0 if any(leg.written for leg in self.legs) else 0.001)
            if not self.relay.live:
                return
        raise AssertionError("a request hangs")


async def test_every_request_ends_once_and_everything_taken_is_released_once(caplog, monkeypatch):
    monkeypatch.setattr("fastlb.relay.attempt.HEARSAY_SECS", 0.002)
    uncaught, endings, turns = [], Counter(), 0
    asyncio.get_running_loop().set_exception_handler(lambda _, context: uncaught.append(context))
    for seed in range(120):
        rig = Rig(seed)
        moves = [rig.arrive, rig.worker_speaks, rig.client_leaves, rig.abort, rig.fleet_changes, rig.gate_moves]
        moves += [rig.weights_are_updated]
        for move in rig.rng.choices(moves, [10, 70, 2, 1, 3, 2, 1], k=300):
            move()
            await asyncio.sleep(0)
        if seed % 4:
            await rig.recover()
        rig.relay.close()
        await rig.fleet.close()
        await asyncio.sleep(0)  # The last answers leave the outbox.

        assert not uncaught and not [record for record in caplog.records if record.exc_info], seed
        assert rig.counters.completed + rig.counters.endings.total() == len(rig.clients), seed
        assert all(client.written.count(b"HTTP/1.1 ") <= 1 for client in rig.clients), seed
        assert all(client.written or client.closing for client in rig.clients), seed
        assert not (rig.relay.live or rig.dispatcher.leases or rig.dispatcher.queue.places or rig.policy.open), seed
        assert not any(worker.load for worker in rig.fleet.workers.values()), seed
        assert not (rig.dispatcher.scheduler.waiting or rig.relay.admission.queue.places or rig.relay.admission.running)
        endings.update(itertools.chain.from_iterable(key[1:] for key in rig.counters.endings))
        turns += sum(rig.counters.queue_wait["turn"].counts)
    causes = {"refused", "worker_failed", "client_left", "aborted", "rejected", "shutdown"}
    assert endings.keys() >= causes | {"queue", "hold", "backoff", "prefill", "decode", "stream"}
    assert turns > 1000
