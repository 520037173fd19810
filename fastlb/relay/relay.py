"""All running exchanges."""

from asyncio import Semaphore
from collections.abc import Callable, Iterable
from functools import partial

from ..args import RouterArgs
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.dispatchers import Dispatchers
from ..dispatch.queue import FOR_WORKERS
from ..dispatch.ticket import Demand
from ..front.admission import Admission
from ..front.entry import RouteHandler
from ..front.tenants import Tenant
from ..http.client import Body, ClientConnection
from ..http.errors import HttpError, ShutdownError
from ..protocol import samples
from ..protocol.bodies import BadRequestError
from ..protocol.dialects import DIALECTS, Dialect, read_request
from ..resume import SEAMS
from .aborts import SendAbort, SentAborts
from .bill import Bill, Speed
from .exchange import Exchange, Owner, RankCheckingExchange
from .request import Request
from .sample import Sample

STOPPING = ShutdownError().message
_SEAMS_AT_ONCE = 8  # All streams of a worker break together, and each needs some parsing and a few calls.


class Relay(Owner):
    """Starts an exchange for each generation request, and reaches the live ones for aborts, timeouts and shutdown."""

    def __init__(self, args: RouterArgs, dispatchers: Dispatchers) -> None:
        self.admission = Admission(args)
        self.live: dict[Exchange, None] = {}  # The oldest comes first.
        self.stopping = False
        # Each rid leads to the exchanges that have it, and to its place in their batch, or to None for the whole.
        self._by_rid: dict[str, dict[Exchange, int | None]] = {}
        self._by_engine_id: dict[str, Exchange] = {}
        self._named = 0  # This many live exchanges have a rid.
        self._lend: Callable[[Exchange], None] | None = None
        self._dispatchers = dispatchers
        self._models = dispatchers if args.enable_igw else None
        self.sent_aborts = SentAborts()
        self._args = args
        self._speed = Speed()
        self._resumption = Semaphore(_SEAMS_AT_ONCE) if args.resume_streams and args.retries_enabled else None
        self._checks_ranks = args.test_external_dp_routing

    def serve(self, handler: RouteHandler, client: ClientConnection, data: Body, id: bytes) -> None:
        try:
            namespace = handler.tenant.namespace if handler.has_tenants else None
            dialect, info, body = read_request(handler.dialect, data, namespace, self._models, handler.model)
            dispatcher, share = self._dispatchers.base, handler.share
            if info.choice is not None:
                dispatcher, share = self._dispatchers.of[info.choice.model], share.of_model(info.choice.model)
            demand = dispatcher.demand(info, body, handler.served_by, handler.routing_key, handler.authorization, share)
            if body.copied_prompt:
                client.charge_copy(body.copied_prompt)
            if demand.split:
                samples.check(info, body, dialect.max_samples)
            bill = None
            if handler.has_tenants:
                bill = Bill(handler.tenant, demand, self._speed, generates=handler.served_by == "pair")
        except BadRequestError as error:
            handler.reject(client, id, HttpError(400, str(error)))
        except HttpError as error:
            handler.reject(client, id, error)
        else:
            joined = demand.split or info.is_renamed or self._checks_ranks
            request = Request(id, handler, dialect, body, demand, joined, dispatcher.counters)
            if self._resumption is not None and _may_be_resumed(dialect, demand, handler):
                request.resume_with(self._resumption)
            self._start(dispatcher, handler, client, request, demand, bill)

    def serve_named(
        self, handler: RouteHandler, client: ClientConnection, data: Body, id: bytes, model: str, url: str
    ) -> None:
        """Relay an admin's request to one worker, untouched."""
        (dialect, info, body), dispatcher = read_request(DIALECTS["opaque"], data), self._dispatchers.of[model]
        demand = dispatcher.demand_of(url, info, body, handler.share)
        request = Request(id, handler, dialect, body, demand, False, dispatcher.counters)
        self._start(dispatcher, handler, client, request, demand, None)

    def _start(
        self,
        dispatcher: Dispatcher,
        handler: RouteHandler,
        client: ClientConnection,
        request: Request,
        demand: Demand,
        bill: Bill | None,
    ) -> None:
        aborts = self.sent_aborts
        if self._checks_ranks:
            exchange: Exchange = RankCheckingExchange(self, dispatcher, aborts, handler, client, request, demand, bill)
        else:
            exchange = Exchange(self, dispatcher, aborts, handler, client, request, demand, bill)
        client.attach(exchange)
        self.live[exchange] = None
        if request.info.rids:
            self._index(exchange)
        if demand.named is not None:
            exchange.on_admitted()
            return
        if self.admission.is_limited:
            exchange.give_urgency(dispatcher.urgency_of(demand))
        self.admission.enter(exchange)

    def _index(self, exchange: Exchange) -> None:
        info = exchange.request.info
        items = info.engine_rids
        places = {rid: place for place, rid in reversed(list(enumerate(items)))} if len(items) > 1 else {}
        self._named += 1
        for rid in info.rids:
            self._by_rid.setdefault(rid, {})[exchange] = places.get(rid)

    def offer_streams_to(self, lend: Callable[[Exchange], None]) -> None:
        self._lend = lend

    def offer(self, exchange: Exchange) -> None:
        """From now on, this exchange needs only forwarding."""
        if self._lend is not None:
            self._lend(exchange)

    def identified(self, exchange: Exchange) -> None:
        self._by_engine_id[exchange.engine_id] = exchange

    def ended(self, exchange: Exchange) -> None:
        del self.live[exchange]
        if exchange.engine_id:
            self._by_engine_id.pop(exchange.engine_id, None)
        self.admission.leave(exchange)
        if rids := exchange.request.info.rids:
            self._named -= 1
            for rid in set(rids):
                del self._by_rid[rid][exchange]
                if not self._by_rid[rid]:
                    del self._by_rid[rid]

    def abort(self, rid: str, send: SendAbort, busy_urls: Iterable[str]) -> bool:
        """Abort the requests, or the prompts of a batch, that have this rid. Only legs that still run are told.

        An engine makes up a rid for a request that has none, and the client may have seen that. So while there are such
        requests, an unknown rid goes to all of `busy_urls`. Returns whether the rid is known.
        """
        tell, found = partial(self._tell, send), list(self._by_rid.get(rid, {}).items())
        if rid in self._by_engine_id:
            found.append((self._by_engine_id[rid], None))
        for exchange, place in found:
            if place is None:
                _abort_whole(exchange, tell)
            else:
                exchange.make_samples()
                for sample in exchange.samples:
                    sample.abort_item(sample.rids[place], tell)
        if not found and len(self.live) > self._named:
            for url in busy_urls:
                tell(url, rid)
        return bool(found)

    def abort_own(self, tenant: Tenant, rid: str | None, model: str, send: SendAbort) -> bool:
        """As `abort`, but only among a tenant's requests. None stands for all that are `of_model`."""
        if rid is None:
            found = [exchange for exchange in self.of_model(model) if exchange.share.tenant == tenant.name]
        elif (exchange := self._by_engine_id.get(rid)) is not None and exchange.share.tenant == tenant.name:
            found = [exchange]
        else:
            return self.abort(tenant.namespace.own(rid), send, ())
        for exchange in found:
            if exchange in self.live:
                _abort_whole(exchange, partial(self._tell, send))
        return bool(found)

    def _tell(self, send: SendAbort, url: str, rid: str) -> None:
        self.sent_aborts.note(url, rid)
        send(url, rid)

    def of_model(self, model: str) -> list[Exchange]:
        """The live requests for this model. The empty name stands for all."""
        return [exchange for exchange in self.live if not model or exchange.model == model]

    def running(self, model: str, on: str | None) -> list[Exchange]:
        """A model's requests that run on the worker at this URL or, with None, on any.

        One that waits for room on workers counts for the fleet, since it would otherwise be in an engine's queue.
        """

        def runs(sample: Sample) -> bool:
            if on:
                return on in sample.running_urls
            is_resuming = sample.has_output and sample.stage == "waiting"
            return bool(sample.running_urls) or sample.phase in FOR_WORKERS or is_resuming

        return [exchange for exchange in self.of_model(model) if any(map(runs, exchange.samples))]

    def abort_all(self, exchanges: Iterable[Exchange]) -> None:
        """Abort those of them that are still live. The caller tells the workers."""
        for exchange in list(exchanges):
            if exchange in self.live:
                exchange.abort()

    def sweep(self, now: float) -> None:
        timeout, keepalive_secs = self._args.request_timeout_secs, self._args.sse_keepalive_secs
        self.admission.sweep(now)
        while self.live and now - (oldest := next(iter(self.live))).started > timeout:
            oldest.end_with_error(504, "The request took longer than --request-timeout-secs.", "timeout")
        if keepalive_secs:
            for exchange in self.live:
                exchange.keep_alive(now, keepalive_secs)
        room = self._args.resume_buffer_bytes
        for exchange in self.live if self._resumption is not None else ():
            room -= exchange.keep_within(room)

    def stop(self) -> None:
        """Turn unready. Requests that still arrive are served."""
        self.stopping = True

    def close(self) -> None:
        for exchange in list(self.live):
            exchange.end_with_error(503, STOPPING, "shutdown")


def _may_be_resumed(dialect: Dialect, demand: Demand, handler: RouteHandler) -> bool:
    """Each leg must give one answer, with no ids that a header has asked for. The body is judged if it breaks."""
    info = demand.info
    is_single = info.stream and demand.answers == 1 and not info.batch
    return is_single and dialect in SEAMS and demand.is_free and b"\nx-sglext-" not in handler.upstream_head


def _abort_whole(exchange: Exchange, tell: SendAbort) -> None:
    """A request that its workers cannot be told of by any name is ended by closing its legs."""
    exchange.make_samples()
    is_single = len(exchange.samples) == 1 and exchange.request.answers == 1
    made_up = (exchange.engine_id,) if exchange.engine_id and is_single else ()
    for sample in exchange.samples:
        for url in sample.running_urls:
            for name in sample.rids or made_up:
                tell(url, name)
    exchange.abort(at_once=not (made_up or exchange.request.info.rids))
