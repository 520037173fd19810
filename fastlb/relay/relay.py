"""All running exchanges."""

from ..args import RouterArgs
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.ticket import Demand
from ..http.client import Body, ClientConnection
from ..http.errors import RETRY_AFTER, HttpError, ShutdownError
from ..protocol import samples
from ..protocol.dialects import DIALECTS, read_request
from ..protocol.fields import BadRequestError
from .aborts import SendAbort, SentAborts
from .entry import RouteHandler
from .exchange import Exchange, RankCheckingExchange
from .request import Request

STOPPING = ShutdownError().message


class Relay:
    """Starts an exchange for each generation request, and reaches the live ones for aborts, timeouts and shutdown."""

    def __init__(self, args: RouterArgs, dispatcher: Dispatcher) -> None:
        self.live: dict[Exchange, None] = {}  # The oldest comes first.
        self.stopping = False
        self._dispatcher = dispatcher
        self._sent_aborts = SentAborts()
        self._timeout = args.request_timeout_secs
        self._checks_ranks = args.test_external_dp_routing

    def serve(self, handler: RouteHandler, client: ClientConnection, data: Body, id: bytes) -> None:
        try:
            if self.stopping:
                raise HttpError(503, STOPPING, RETRY_AFTER)
            dialect, info, body = read_request(handler.dialect, data)
            demand = self._dispatcher.demand(info, body, handler.served_by, handler.routing_key, handler.authorization)
            if demand.split:
                samples.check(info, body, dialect.max_samples)
        except BadRequestError as error:
            handler.reject(client, id, HttpError(400, str(error)))
        except HttpError as error:
            handler.reject(client, id, error)
        else:
            self._start(handler, client, Request(id, handler.upstream_head, dialect, info, body), demand)

    def serve_named(self, handler: RouteHandler, client: ClientConnection, data: Body, id: bytes, url: str) -> None:
        """Relay an admin's request to one worker, untouched."""
        dialect, info, body = read_request(DIALECTS["opaque"], data)
        demand = self._dispatcher.demand_of(url, info, body)
        self._start(handler, client, Request(id, handler.upstream_head, dialect, info, body), demand)

    def _start(self, handler: RouteHandler, client: ClientConnection, request: Request, demand: Demand) -> None:
        dispatcher, aborts = self._dispatcher, self._sent_aborts
        if self._checks_ranks:
            exchange: Exchange = RankCheckingExchange(self, dispatcher, aborts, handler, client, request, demand)
        else:
            exchange = Exchange(self, dispatcher, aborts, handler, client, request, demand)
        client.attach(exchange)
        self.live[exchange] = None
        exchange.start()

    def ended(self, exchange: Exchange) -> None:
        del self.live[exchange]

    def abort(self, rid: str, send: SendAbort) -> None:
        """Abort the requests, or the prompts of a batch, that have this rid. Only legs that still run are told."""

        def tell(url: str, name: str) -> None:
            self._sent_aborts.note(url, name)
            send(url, name)

        found = [exchange for exchange in self.live if rid in exchange.request.info.rids]
        for exchange in found:
            items = exchange.request.info.engine_rids
            for sample in exchange.samples:
                if rid in items and len(items) > 1:
                    sample.abort_item(sample.rids[items.index(rid)], tell)
                else:
                    for url in sample.running_urls:
                        for name in sample.rids:
                            tell(url, name)
            if rid not in items or len(items) == 1:
                exchange.abort()
        if not found:  # An engine makes up a rid for a request that has none, and the client may have seen that.
            unnamed = [sample for each in self.live if not each.request.info.rids for sample in each.samples]
            for url in dict.fromkeys([url for sample in unnamed for url in sample.running_urls]):
                tell(url, rid)

    def abort_all(self, waiting_too: bool, on: str | None = None) -> None:
        """Abort all requests, or those that run `on` the worker at this URL. The caller tells the workers."""
        for exchange in list(self.live):
            urls = [url for sample in exchange.samples for url in sample.running_urls]
            if exchange.samples and (waiting_too or (urls if on is None else on in urls)):
                exchange.abort()

    def sweep(self, now: float) -> None:
        while self.live and now - (oldest := next(iter(self.live))).started > self._timeout:
            oldest.end_with_error(504, "The request took longer than --request-timeout-secs.", "timeout")

    def stop(self) -> None:
        """Refuse new generation from now on."""
        self.stopping = True

    def close(self) -> None:
        for exchange in list(self.live):
            exchange.end_with_error(503, STOPPING, "shutdown")
