"""An RL trainer that takes the fleet for one SGLang server."""

from tests.support import is_whole

BASE = "standin/model"
INIT, DESTROY = "/init_weights_update_group", "/destroy_weights_update_group"
BEGIN, UPDATE, END = "/begin_weight_update", "/update_weights_from_distributed", "/end_weight_update"
DISK = "/update_weights_from_disk"


class Trainer:
    def __init__(self, fleet):
        self.fleet = fleet

    def call(self, path, **body):
        return self.fleet.post(path, body, self.fleet.admin)

    async def must(self, path, **body):
        reply = await self.call(path, **body)
        assert reply.status == 200, reply
        return reply

    def init(self, **fields):
        world_size = 1 + sum(engine.tp_size for engine in self.fleet.engines)
        group = {"master_address": "127.0.0.1", "master_port": 1, "group_name": "g", "backend": "gloo"}
        return self.call(INIT, **group | {"rank_offset": 1, "world_size": world_size} | fields)

    def batch(self, name, **fields):
        """Send one tensor. Stand-ins append "+name" to their weights."""
        tensors = {"names": [name], "dtypes": ["bfloat16"], "shapes": [[2, 2]], "group_name": "g"}
        return self.call(UPDATE, **tensors | fields)

    def from_disk(self, path="/new", **fields):
        return self.call(DISK, model_path=path, **fields)

    async def to_one(self, engine, path, **body):
        return await self.call(f"/workers/{(await self.fleet.worker(engine))['id']}{path}", **body)

    async def is_fenced(self, engine):
        return (await self.fleet.worker(engine))["fenced"]

    async def serving(self, weights):
        """The engines that get traffic, which must all answer with these weights."""
        engines = self.fleet.engines[0].cluster.engines
        seen = [len(engine.generations) for engine in engines]
        for _ in range(6):
            reply = await self.fleet.generate()
            assert is_whole(reply, weights=weights), reply
        return [engine for engine, count in zip(engines, seen, strict=True) if len(engine.generations) > count]


def succeeded(reply):
    return reply.status == 200 and reply.json["success"] is True


def failed(reply, *words):
    return reply.status >= 400 and reply.json["success"] is False and all(w in reply.json["message"] for w in words)
