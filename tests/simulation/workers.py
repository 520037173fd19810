"""The model's engines, with chats, the admin routes and ways to be sick."""

from functools import partial

from perf.engine.engine import Engine
from perf.engine.rank import Ending
from perf.engine.server import Connection, Server

DONE = {"success": True, "message": "Success"}
POISONED = Ending("abort", "Grammar accept_token failed", 500)


class Worker:
    """One address, at which one process after another serves."""

    def __init__(self, run, port, role, spec, **settings):
        self.run, self.port, self.role, self.spec, self.settings = run, port, role, spec, settings
        self.url = f"http://127.0.0.1:{port}"
        self.fault = None
        self.hit_at = None  # The fault first met a request at this time.
        self.start()

    def start(self):
        self.server = self.run.process_class(self, Engine(self.role, self.spec, self.run.network))
        self.engine = self.server.engine
        self.run.world.listeners[self.port] = self.server.accept

    def kill(self):
        del self.run.world.listeners[self.port]
        self.server.stop()
        for connection in self.server.connections:
            connection.transport.abort()

    def fall_sick(self, fault):
        self.fault = fault
        self.engine.is_reachable, self.engine.can_transfer = fault != "cannot be reached", fault != "cannot transfer"
        if fault == "dies" or (fault in ("hangs", "freezes") and self.engine.jobs):
            self.hit()
        if fault == "dies":
            self.kill()
        elif fault in ("hangs", "freezes"):
            self.server.stop()

    def recover(self):
        fault, self.fault = self.fault, None
        self.engine.is_reachable = self.engine.can_transfer = True
        if fault in ("dies", "freezes", "never generates"):
            if fault != "dies":
                self.kill()
            self.start()
            self.server.load(self.run.weights)
        elif not self.server.is_paused:
            self.server.resume()

    def hit(self):
        self.hit_at = self.hit_at or self.run.world.time()


class TimedConnection(Connection):
    """Notes when each leg has been answered or closed."""

    _ends = None

    def begin_leg(self):
        self._ends = []
        return self._ends

    def end_leg(self):
        if self._ends is not None:
            self._ends.append(self._server.engine.timeline.now)
            self._ends = None

    def connection_lost(self, error):
        self.end_leg()
        super().connection_lost(error)


class Process(Server):
    def __init__(self, worker, engine):
        super().__init__(engine, self.request_in, reports_loads=True)
        self.worker, self.connections = worker, []
        self.label["model_path"] = self.settings()["model_path"]
        engine.weights = "w0" if "model_path" not in worker.settings else "w99"

    def request_in(self, body):
        return self._record(body).ask.request

    def accept(self):
        self.connections = [each for each in self.connections if not each.transport.is_closing()]
        self.connections.append(TimedConnection(self))
        return self.connections[-1]

    def settings(self):
        return super().settings() | self.worker.settings

    def _record(self, body):
        return self.worker.run.records[int(body["user"])]

    def serve(self, connection, path, body):
        worker = self.worker
        if path in ("/generate", "/v1/chat/completions"):
            self._record(body).legs.append((worker, self.engine.timeline.now, connection.begin_leg()))
            if worker.fault is not None and not (worker.fault == "never generates" and self.engine.jobs):
                worker.hit()
            if worker.fault == "errors":
                connection.reply({"object": "error", "message": "CUDA error", "code": 500}, 500)
            elif worker.fault not in ("freezes", "never generates"):
                self.generate(connection, body)
        elif worker.fault == "freezes" or (worker.fault, path) == ("hangs", "/server_info"):
            pass
        elif handler := getattr(self, f"on_{path[1:]}", None):
            connection.on_close = lambda: None
            worker.run.world.spawn(self._administer(connection, handler, body))
        else:
            super().serve(connection, path, body)

    # Generation

    def tell(self, connection, body, job):
        record, decodes = self._record(body), self.engine.role != "prefill"
        if connection.transport.is_closing():
            return
        if job.ending is not None:
            connection.end_leg()
        if job.ending is not None and job.ending.reason == "abort":
            record.note_abort(self.worker, job.ending)
        elif decodes:
            record.note_token(job)
        if "messages" in body and body["stream"]:
            connection.send_events(self._chunks(body, job), is_last=job.ending is not None)
        else:
            super().tell(connection, body, job)
        if decodes and job.ending is None and record.ask.is_poison:
            self.engine.timeline.at(self.engine.timeline.now + 0.1, partial(self.engine.end, job, POISONED))
        elif decodes and job.ending is None and self.worker.fault == "cuts streams":
            self.worker.hit()
            self.engine.timeline.at(self.engine.timeline.now + 0.01, connection.transport.abort)

    def answer(self, body, job):
        native = super().answer(body, job)
        meta = native["meta_info"]
        if "messages" not in body:
            samples = body["sampling_params"]["n"]  # Only a plain engine gets n > 1, and runs it as one job here.
            return [native] * samples if samples > 1 and not body["stream"] else native
        choice = {"index": 0, "message": {"content": native["text"]}, "finish_reason": job.ending and job.ending.reason}
        usage = {"usage": {"prompt_tokens": meta["prompt_tokens"], "completion_tokens": meta["completion_tokens"]}}
        cached = {"sglext": {"cached_tokens_details": {"device": job.cached, "host": 0}}}
        return {
            "id": "chat",
            "choices": [choice],
            **usage,
            **(cached if "return_cached_tokens_details" in body else {}),
        }

    def _chunks(self, body, job):
        if job.ending is not None and job.ending.status:
            return [{"error": {"message": job.ending.message, "code": job.ending.status}}]
        whole = self.answer(body, job)
        chunk = {"id": "chat", "choices": whole["choices"]}
        counts = [{"id": "chat", "choices": [], name: whole[name]} for name in ("sglext", "usage") if name in whole]
        return [chunk, *[each for each in counts if job.ending and ("sglext" in each or "stream_options" in body)]]

    # Administration

    def _administer(self, connection, handler, body):
        while self.worker.fault == "hangs":
            yield 1
        yield from handler(body) or ()
        connection.reply(DONE)

    def stop(self):
        for scheduler in self.engine.schedulers:
            scheduler.stop()

    def resume(self):
        for scheduler in self.engine.schedulers:
            scheduler.resume()

    def load(self, number):
        if number:
            self.label |= {"weight_version": f"v{number}", "model_path": f"/v{number}"}
            self.engine.weights = f"w{number}"
            self.on_flush_cache({})

    def on_abort_request(self, body):
        for job in list(self.engine.jobs):
            if body.get("abort_all") and job.ending is None:
                self.engine.abort(job)

    def on_pause_generation(self, body):
        self.on_abort_request({"abort_all": body.get("mode", "abort") == "abort"})
        self.is_paused = True
        self.stop()

    def on_continue_generation(self, body):
        self.is_paused = False
        if self.worker.fault not in ("hangs", "freezes", "dies"):
            self.resume()

    def on_flush_cache(self, body):
        for rank in self.engine.ranks:
            rank.pool.flush()

    def on_update_weights_from_disk(self, body):
        while self.engine.jobs and not self.is_paused:
            yield 0.1
        yield 3
        self.load(int(body["model_path"][2:]))
        self.label["weight_version"] = body["weight_version"]

    def on_update_weight_version(self, body):
        self.label["weight_version"] = body["new_version"]
