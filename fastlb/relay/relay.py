"""All running exchanges."""

from collections.abc import Callable, Iterable

from ..args import RouterArgs
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.ticket import Demand
from ..front.admission import Admission
from ..front.entry import RouteHandler
from ..http.client import Body, ClientConnection
from ..http.errors import HttpError, ShutdownError
from ..protocol import samples
from ..protocol.bodies import BadRequestError
from ..protocol.dialects import DIALECTS, read_request
from .aborts import SendAbort, SentAborts
from .exchange import Exchange, Owner, RankCheckingExchange
from .request import Request
from .sample import Sample

STOPPING = ShutdownError().message


class Relay(Owner):
    """Starts an exchange for each generation request, and reaches the live ones for aborts, timeouts and shutdown."""

    def __init__(self, args: RouterArgs, dispatcher: Dispatcher) -> None:
        self.admission = Admission(args)
        self.live: dict[Exchange, None] = {}  # The oldest comes first.
        self.stopping = False
        # Each rid leads to the exchanges that have it, and to its place in their batch, or to None for the whole.
        self._by_rid: dict[str, dict[Exchange, int | None]] = {}
        self._named = 0  # This many live exchanges have a rid.
        self._lend: Callable[[Exchange], None] | None = None
        self._dispatcher = dispatcher
        self.sent_aborts = SentAborts()
        self._timeout = args.request_timeout_secs
        self._keepalive_secs = args.sse_keepalive_secs
        self._checks_ranks = args.test_external_dp_routing

    def serve(self, handler: RouteHandler, client: ClientConnection, data: Body, id: bytes) -> None:
        try:
            dialect, info, body = read_request(handler.dialect, data)
            demand = self._dispatcher.demand(info, body, handler.served_by, handler.routing_key, handler.authorization)
            if body.copied_prompt:
                client.charge_copy(body.copied_prompt)
            if demand.split:
                samples.check(info, body, dialect.max_samples)
        except BadRequestError as error:
            handler.reject(client, id, HttpError(400, str(error)))
        except HttpError as error:
            handler.reject(client, id, error)
        else:
            request = Request(id, handler, dialect, info, body, demand.split or self._checks_ranks)
            self._start(handler, client, request, demand)

    def serve_named(self, handler: RouteHandler, client: ClientConnection, data: Body, id: bytes, url: str) -> None:
        """Relay an admin's request to one worker, untouched."""
        dialect, info, body = read_request(DIALECTS["opaque"], data)
        demand = self._dispatcher.demand_of(url, info, body)
        self._start(handler, client, Request(id, handler, dialect, info, body, False), demand)

    def _start(self, handler: RouteHandler, client: ClientConnection, request: Request, demand: Demand) -> None:
        dispatcher, aborts = self._dispatcher, self.sent_aborts
        if self._checks_ranks:
            exchange: Exchange = RankCheckingExchange(self, dispatcher, aborts, handler, client, request, demand)
        else:
            exchange = Exchange(self, dispatcher, aborts, handler, client, request, demand)
        client.attach(exchange)
        self.live[exchange] = None
        if request.info.rids:
            self._index(exchange)
        if demand.named is None:
            self.admission.enter(exchange)
        else:
            exchange.on_admitted()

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

    def ended(self, exchange: Exchange) -> None:
        del self.live[exchange]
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

        def tell(url: str, name: str) -> None:
            self.sent_aborts.note(url, name)
            send(url, name)

        found = list(self._by_rid.get(rid, {}).items())
        for exchange, place in found:
            exchange.make_samples()
            for sample in exchange.samples:
                if place is not None:
                    sample.abort_item(sample.rids[place], tell)
                else:
                    for url in sample.running_urls:
                        for name in sample.rids:
                            tell(url, name)
            if place is None:
                exchange.abort()
        if not found and len(self.live) > self._named:
            for url in busy_urls:
                tell(url, rid)
        return bool(found)

    def running(self, on: str | None) -> list[Exchange]:
        """The requests that run on the worker at this URL or, with None, on any.

        One that waits for prefill or memory counts for the fleet, since it would otherwise be in an engine's queue.
        """

        def runs(sample: Sample) -> bool:
            return on in sample.running_urls if on else bool(sample.running_urls) or sample.phase in ("turn", "memory")

        return [exchange for exchange in self.live if any(map(runs, exchange.samples))]

    def abort_all(self, exchanges: Iterable[Exchange]) -> None:
        """Abort those of them that are still live. The caller tells the workers."""
        for exchange in list(exchanges):
            if exchange in self.live:
                exchange.abort()

    def sweep(self, now: float) -> None:
        while self.live and now - (oldest := next(iter(self.live))).started > self._timeout:
            oldest.end_with_error(504, "The request took longer than --request-timeout-secs.", "timeout")
        if self._keepalive_secs:
            for exchange in self.live:
                exchange.keep_alive(now, self._keepalive_secs)

    def stop(self) -> None:
        """Turn unready. Requests that still arrive are served."""
        self.stopping = True

    def close(self) -> None:
        for exchange in list(self.live):
            exchange.end_with_error(503, STOPPING, "shutdown")
