"""Runs native requests: checks them, meets the other half of the pair, and makes tokens."""

import asyncio
import itertools
import uuid
from contextlib import ExitStack
from typing import NamedTuple

from . import model, speller
from .faults import Failure

SEED_STEP = 0x9E3779B97F4A7C15
SAMPLING_KEYS = {
    "n",
    "min_new_tokens",
    "regex",
    "presence_penalty",
    "stop_regex",
    "max_new_tokens",
    "temperature",
    "top_p",
    "top_k",
    "stop",
    "ignore_eos",
    "sampling_seed",
}
NO_PARALLEL_SAMPLING = (
    "Parallel sampling (n > 1) is not supported under PD disaggregation; send n separate requests instead."
)
PER_ITEM = (
    *("text", "input_ids", "sampling_params", "lora_path", "return_logprob", "logprob_start_len"),
    *("top_logprobs_num", "bootstrap_host", "bootstrap_port", "bootstrap_room", "rid"),
)


class Invalid(Exception):
    """The request was refused before it reached the scheduler."""


class Aborted(Exception):
    pass


class KV(NamedTuple):
    weights: str
    first_token: int
    cached_tokens: int
    rank: int
    ranks: int


class Sequence:
    def __init__(self, engine, fields, index):
        self.engine, self.fields, self.index = engine, fields, index
        self.rid = fields.get("rid") or uuid.uuid4().hex
        self.params = fields.get("sampling_params") or {}
        self.prompt = model.encode(fields["text"]) if fields.get("text") is not None else fields["input_ids"]
        self.identity = model.digest(self.prompt, fields.get("lora_path"))
        self.limit = 8 if self.params.get("max_new_tokens") is None else self.params["max_new_tokens"]
        self.output = []
        self.is_aborted = False
        self.rank = self.kv = self.finish_reason = None

    def next_token(self, kv_weights):
        seed = None if self.params.get("temperature") == 0 else self.params.get("sampling_seed")
        return model.sample(self.identity, seed, kv_weights, self.engine.weights, len(self.output))

    def text(self, output, since):
        return model.decode(output[since:])

    def result(self, since=0):
        """What /generate reports now; `since` makes the output a delta."""
        meta = {"id": self.rid, "finish_reason": self.finish_reason, "prompt_tokens": len(self.prompt)}
        meta["weight_version"] = self.engine.weight_version
        if self.fields.get("return_logprob"):
            meta |= self._logprobs(since)
        output = self.output if self.engine.role == "prefill" else self.output[: self.limit]
        meta |= {"completion_tokens": len(output), "cached_tokens": self.kv.cached_tokens if self.kv else 0}
        meta["dp_rank"] = self.rank if self.engine.dp_size > 1 else None
        if self.fields.get("return_routed_experts") and self.finish_reason and (rows := self._expert_rows()):
            meta["routed_experts"] = model.experts(rows)
        return {"text": self.text(output, since), "output_ids": output[since:], "meta_info": meta}

    def _expert_rows(self):
        rows = list(enumerate(self.prompt + self.output[:-1]))
        if self.engine.role == "decode":
            junk = [] if self.engine.version >= "1" else [0] * len(self.prompt)  # as 0.5.22 and 0.5.23 send
            return junk + rows[len(self.prompt) :]
        return rows[self.fields.get("routed_experts_start_len") or 0 :]

    def _logprobs(self, since):
        is_decode, start = self.engine.role == "decode", self.fields.get("logprob_start_len")
        inputs = [] if is_decode or start in (None, -1) else list(enumerate(self.prompt))[start:]
        outputs = list(enumerate(self.output, len(self.prompt)))[since:]

        def entry(position, token):
            text = model.piece(token) if self.fields.get("return_text_in_logprobs") else None
            return [model.logprob(self.identity, position, token), token, text]

        def alternatives(places, tokens, first_missing):
            rows = [[entry(position, token) for token in tokens] for position, _ in places]
            return [None, *rows[1:]] if rows and first_missing else rows

        found = {"input_token_logprobs": [entry(*place) for place in inputs]}
        if inputs:
            found["input_token_logprobs"][0][0] = None
        reported = self.limit or self.engine.role != "plain"  # a pair reports its one token even when none is wanted
        found["output_token_logprobs"] = [entry(*place) for place in outputs if reported]
        found["output_token_logprobs_length"] = len(self.output) if reported else 0
        if top := self.fields.get("top_logprobs_num"):
            found["input_top_logprobs"] = alternatives(inputs, range(256, 256 + top), True)
            found["output_top_logprobs"] = alternatives(outputs, range(256, 256 + top), False)
        if tokens := self.fields.get("token_ids_logprob"):
            found["input_token_ids_logprobs"] = alternatives(inputs, tokens, True)
            found["output_token_ids_logprobs"] = alternatives(outputs, tokens, is_decode and not since)
        return found


class SpelledSequence(Sequence):
    def __init__(self, engine, fields, index):
        super().__init__(engine, fields, index)
        self.identity = None  # A logprob then follows from its position and its token alone.

    def next_token(self, kv_weights):
        seed, engine, room = self.params.get("sampling_seed"), self.engine, self.limit - len(self.output)
        return speller.next_byte(self.prompt + self.output, engine.weights, seed, engine.reasons, room)

    def text(self, output, since):
        earlier = speller.text_of(self.prompt, output[:since])
        return speller.text_of(self.prompt, output)[len(earlier) :]


class Job:
    """One native request. Constructing it validates it."""

    def __init__(self, engine, call, body):
        self.engine, self.call = engine, call
        self.waits_for_partner = False
        items, is_batch = _split_batch(body)
        self.n = (items[0].get("sampling_params") or {}).get("n", 1)
        if not isinstance(self.n, int) or not 1 <= self.n <= 4096:
            raise Invalid(f"n must be in [1, 4096], got {self.n}")
        if self.n > 1 and engine.role != "plain":
            raise Invalid(NO_PARALLEL_SAMPLING)
        self.is_single = not is_batch and self.n == 1
        samples = [_sample(item, i) if self.n > 1 else item for item in items for i in range(self.n)]
        kind = SpelledSequence if engine.spells else Sequence
        self.sequences = [kind(engine, fields, index) for index, fields in enumerate(samples)]
        for sequence in self.sequences:
            self._check(sequence)
        self._aborted = asyncio.get_running_loop().create_future()

    def _check(self, sequence):
        engine, fields = self.engine, sequence.fields
        if unknown := sequence.params.keys() - SAMPLING_KEYS:
            raise Invalid(f"unknown sampling_params: {sorted(unknown)}")
        if not sequence.prompt:
            raise Invalid("The prompt must not be empty")
        if len(sequence.prompt) > engine.context_length:
            raise Invalid(f"The input ({len(sequence.prompt)} tokens) is longer than the model's context length")
        if any(sequence.rid in job.rids for job in engine.jobs):
            raise Invalid(f"Duplicate request ID detected: {sequence.rid}")
        if fields.get("lora_path") and fields["lora_path"] not in engine.adapters:
            raise Invalid(f"Got LoRA adapter that has never been loaded: {fields['lora_path']}")
        if not 0 <= (fields.get("routed_dp_rank") or 0) < engine.dp_size:
            raise Invalid(f"routed_dp_rank={fields['routed_dp_rank']} out of range [0, {engine.dp_size})")
        if (session := (fields.get("session_params") or {}).get("id")) and session not in engine.sessions:
            raise Invalid(f"Invalid request: session id {session} does not exist")
        if engine.role == "plain":
            return
        if fields.get("return_logprob") and (fields.get("top_logprobs_num") or 0) > 128 and not engine.extra_info:
            engine.cluster.violations.append("more than 128 top logprobs end a prefill engine before 1.0")
        host, port, room = (fields.get(f"bootstrap_{name}") for name in ("host", "port", "room"))
        if room is None:
            raise Invalid("Disaggregated request received without bootstrap room id")
        if not (isinstance(host, str) and type(room) is int and 0 < room < 2**63 and isinstance(port, int | None)):
            engine.cluster.violations.append(f"bootstrap values that end or hang an engine: {host}, {port}, {room}")
            raise Invalid("the engine would not survive this request")

    @property
    def rids(self):
        return [sequence.rid for sequence in self.sequences]

    def abort(self, why="Aborted by AbortReq."):
        if not self._aborted.done():
            self._aborted.set_result(why)

    def abort_item(self, rid):
        """Before its transfer, one aborted prompt fails a whole batch."""
        (sequence,) = (each for each in self.sequences if each.rid == rid)
        if sequence.kv:
            sequence.is_aborted = True
        else:
            self.abort()

    async def _wait(self, awaitable):
        """Wait, unless an abort comes first."""
        task = asyncio.ensure_future(awaitable)
        try:
            await asyncio.wait([task, self._aborted], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise Aborted
            return task.result()
        finally:
            task.cancel()

    async def _wait_for_partner(self, event):
        self.waits_for_partner = True
        await self._wait(event.wait())
        self.waits_for_partner = False

    async def _step(self, tokens):
        if self.call.fault is not self.engine.no_fault:
            await self._wait(self.call.fault.on_step(tokens))
        await asyncio.sleep(self.engine.token_delay)
        self.engine.steps += 1
        if not self.engine.unpaused.is_set():
            await self._wait(self.engine.unpaused.wait())
        if self._aborted.done():
            raise Aborted

    async def run(self):
        """Yield a sequence whenever it has gossip. Close the generator when done with it."""
        engine = self.engine
        await engine.admit()
        if engine.memory_released:
            engine.cluster.violations.append("a generation reached an engine whose memory is released")
        engine.jobs.add(self)
        for rid in engine.pending_aborts.intersection(self.rids):
            engine.pending_aborts.remove(rid)
            self.abort()
        try:
            try:
                await self._prefill()
                async for sequence in self._decode():
                    yield sequence
                return
            except Aborted:
                reason = {"type": "abort", "message": "Aborted"}
                if engine.role != "plain" and not self.sequences[0].kv:
                    stage = "Decode handshake" if engine.role == "decode" else "Prefill bootstrap"
                    message = f"{stage} failed for request with exception {self._aborted.result()}"
                    reason |= {"message": message, "status_code": 500, "err_type": None}
            except Failure as failure:
                reason = {"type": "abort", "message": failure.message, "status_code": failure.status, "err_type": None}
            for sequence in self.sequences:
                if not sequence.finish_reason:
                    sequence.finish_reason = reason
                    yield sequence
        finally:
            engine.jobs.discard(self)

    async def _prefill(self):
        engine = self.engine
        for sequence in self.sequences:
            sequence.rank = self._rank(sequence.fields)
        if engine.role == "plain":
            await self._step(0)
            for sequence in self.sequences:
                sequence.kv = self._compute(sequence)
            return
        with ExitStack() as stack:
            rooms = [stack.enter_context(self._room(sequence.fields)) for sequence in self.sequences]
            for sequence, room in zip(self.sequences, rooms, strict=True):
                await (self._send if engine.role == "prefill" else self._receive)(sequence, room)

    def _rank(self, fields):
        engine, rank = self.engine, fields.get("routed_dp_rank")
        if engine.role != "prefill":
            return next(engine.turns) % engine.dp_size if rank is None else rank
        by_room = fields["bootstrap_room"] % engine.dp_size
        if rank not in (None, by_room) and fields.get("disagg_prefill_dp_rank") is None:
            raise Failure(500, "follow_bootstrap_room conflict")
        return by_room if rank is None else rank

    def _room(self, fields):
        engine = self.engine
        host, port = engine.host, engine.bootstrap_port
        if engine.role == "decode":
            host, port = fields["bootstrap_host"], fields.get("bootstrap_port") or port
            host = host.rpartition("@")[2]  # Decode puts the host in a URL, where a user name may precede it.
        return engine.cluster.room(host, port, fields["bootstrap_room"], engine.role)

    async def _send(self, sequence, room):
        room.prefill_job = self
        await self._wait_for_partner(room.decode_arrived)
        await self._step(0)
        sequence.kv = room.kv = self._compute(sequence)
        room.transferred.set()

    async def _receive(self, sequence, room):
        if self.engine.bootstrap_blocked or self.engine.cluster.is_blocked(sequence.fields["bootstrap_port"]):
            self.abort()  # A real engine gives up after 15 s, in the very words of an abort.
        await self._step(0)
        room.decode_arrived.set()
        try:
            await self._wait_for_partner(room.transferred)
        except Aborted:
            if room.prefill_job:
                room.prefill_job.abort("Aborted by decode-side abort notification.")
            raise
        sequence.kv, asked = room.kv, sequence.fields.get("disagg_prefill_dp_rank")
        if room.kv.rank != (sequence.fields["bootstrap_room"] % room.kv.ranks if asked is None else asked):
            self.engine.cluster.violations.append("decode waits on another prefill rank than the one that computed")

    def _compute(self, sequence):
        """A prompt that is still cached keeps the KV of the weights that computed it."""
        cache, prompt = self.engine.cache, tuple(sequence.prompt)
        recent = itertools.islice(reversed(cache), 32)
        cached = max((_shared(prompt[:-1], known) for known in recent), default=0)
        weights = cache.setdefault(prompt, self.engine.weights)
        return KV(weights, sequence.next_token(weights), cached, sequence.rank, self.engine.dp_size)

    async def _decode(self):
        role = self.engine.role
        for sequence in self.sequences:
            sequence.output.append(sequence.kv.first_token)
            if role == "prefill" or sequence.limit <= 1:
                sequence.finish_reason = {"type": "length", "length": 0 if role == "prefill" else sequence.limit}
            if role != "decode" or sequence.finish_reason:  # decode's first event holds two tokens
                yield sequence
        while running := [sequence for sequence in self.sequences if not sequence.finish_reason]:
            await self._step(len(running[0].output))
            for sequence in reversed(running):  # events need not come in index order
                sequence.output.append(sequence.next_token(sequence.kv.weights))
                if sequence.is_aborted:
                    sequence.finish_reason = {"type": "abort", "message": "Aborted"}
                elif len(sequence.output) == sequence.limit:
                    sequence.finish_reason = {"type": "length", "length": sequence.limit}
                yield sequence


def _shared(first, second):
    return len(list(itertools.takewhile(bool, map(int.__eq__, first, second))))


def _split_batch(body):
    prompts = body["text"] if body.get("text") is not None else body.get("input_ids")
    if not (prompts and isinstance(prompts, str | list)):
        raise Invalid("Either text, input_ids or input_embeds should be provided.")
    if isinstance(prompts, str) or isinstance(prompts[0], int):
        if any(isinstance(body.get(name), list) for name in ("sampling_params", "rid")):
            raise Invalid("a single prompt takes no lists")
        return [body], False
    items = [dict(body) for _ in prompts]
    for name in PER_ITEM:
        value = body.get(name)
        if isinstance(value, list) and len(value) != len(items):
            raise Invalid(f"The length of {name} should be equal to the batch size.")
        for i, item in enumerate(items):
            if isinstance(value, list):
                item[name] = value[i]
            elif name == "bootstrap_room" and isinstance(value, int):
                item[name] = value + i
            elif name == "rid" and value:
                item[name] = f"{value}_{i}"
    return items, True


def _sample(item, i):
    params = dict(item.get("sampling_params") or {})
    if params.get("sampling_seed") is not None:
        params["sampling_seed"] = (params["sampling_seed"] + i * SEED_STEP + 2**63) % 2**64 - 2**63
    return {**item, "sampling_params": params, "rid": None}
