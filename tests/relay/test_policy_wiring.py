"""What policies are told, and that their choice is obeyed."""

import itertools

import pytest

from fastlb.policies import Policy
from tests.standin import Hold, Refuse
from tests.support import BODIES, CHAT, GENERATE, STREAMED, is_whole, sampling, until


class Recorder(Policy):
    """Takes the last target, and notes every call."""

    def __init__(self):
        self.calls, self.prompts = [], []

    def choose(self, targets, prompt):
        self.prompts.append((prompt.scope, bytes(prompt.content), prompt.token_ids))
        self.calls.append(("choose", targets[-1].url))
        return targets[-1]

    def prefilled(self, target, prompt):
        self.calls.append(("prefilled", target.url))

    def finished(self, target, prompt):
        self.calls.append(("finished", target.url))

    def forget(self, target):
        self.calls.append(("forget", target.url))

    def heard(self, engine, ignoring="forget"):
        return [name for name, url in self.calls if url == engine.url and name != ignoring]


def long_text(seed):
    return " ".join(f"{seed}-{i}" for i in range(300))


def chat(*turns, **fields):
    return {**CHAT, "messages": [{"role": "user", "content": turn} for turn in turns], **fields}


async def test_policy_object_chooses_for_both_roles(deploy):
    policy = Recorder()
    fleet = await deploy(2, 2, policy=policy)
    assert is_whole(await fleet.generate())
    chosen = {url for name, url in policy.calls if name == "choose"}
    assert len(chosen) == 2 and chosen == {engine.url for engine in fleet.engines if engine.generations}


@pytest.mark.parametrize("outcome", ["served", "retried", "refused", "left", "n"])
async def test_each_choice_is_prefilled_then_finished_once(deploy, outcome):
    policy = Recorder()
    pair = await deploy(policy=policy)
    if outcome == "left":
        hold = pair.prefill.inject(Hold())
        connection = await pair.send("/generate", GENERATE)
        await hold.hit.wait()
        connection.close()
    else:
        pair.decode.inject(Refuse(500 if outcome == "retried" else 400), times=int(outcome in ("retried", "refused")))
        await pair.generate(**sampling(n=2 if outcome == "n" else 1))
    await pair.settled()
    for engine in pair.engines:
        heard = policy.heard(engine)
        assert heard[0] == "choose" and heard[-1] == "finished"
        assert heard.count("choose") == heard.count("prefilled") == heard.count("finished")


async def test_prefills_load_is_released_when_prefill_ends(deploy):
    policy = Recorder()
    pair = await deploy(policy=policy)
    pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", STREAMED)
    await until(lambda: "finished" in policy.heard(pair.prefill))
    assert [(await pair.worker(engine))["load"] for engine in pair.engines] == [0, 1]


async def test_plain_worker_is_prefilled_at_its_first_token(deploy):
    policy = Recorder()
    router = await deploy(0, 0, 1, policy=policy)
    router.plain.inject(Hold(after=3))
    await router.stream("/generate", STREAMED)
    assert policy.heard(router.plain) == ["choose", "prefilled"]


async def prompts_of(deploy, path, *bodies):
    policy = Recorder()
    router = await deploy(0, 0, 1, policy=policy)
    router.plain.adapters.update(a="/a", b="/b")
    for body in bodies:
        assert (await router.post(path, body)).status == 200
    return policy.prompts


@pytest.mark.parametrize(
    ("path", "field", "one", "other"),
    [
        ("/generate", "text", "one", "other"),
        ("/generate", "text", ["one", "x"], ["other", "x"]),
        ("/generate", "lora_path", "a", "b"),
        ("/generate", "cache_salt", "a", "b"),
        ("/generate", "extra_key", "a", "b"),
        ("/v1/completions", "prompt", [1, 2], [1, 3]),
        ("/v1/chat/completions", "messages", chat("same", "one")["messages"], chat("same", "other")["messages"]),
        ("/v1/chat/completions", "tools", [{"name": "a"}], [{"name": "b"}]),
        ("/v1/chat/completions", "model", "m:a", "m:b"),
        ("/v1/chat/completions", "lora_path", "a", "b"),
        ("/v1/chat/completions", "cache_salt", "a", "b"),
        ("/v1/messages", "system", "one", "other"),
        ("/v1/messages", "tools", [{"name": "a"}], [{"name": "b"}]),
        ("/v1/responses", "instructions", "one", "other"),
        ("/v1/responses", "input", "one", "other"),
        ("/invocations", "messages", chat("one")["messages"], chat("other")["messages"]),
        ("/vertex_generate", "instances", [{"text": "one"}], [{"text": "other"}]),
    ],
)
async def test_prefix_key_covers(deploy, path, field, one, other):
    first, second = await prompts_of(deploy, path, {**BODIES[path], field: one}, {**BODIES[path], field: other})
    assert first != second


async def test_prefix_key_of_token_ids(deploy):
    bodies = {"input_ids": [1, 2]}, {"text": None, "input_ids": [1, 3]}, GENERATE
    first, second, text = await prompts_of(deploy, "/generate", *bodies)
    assert first != second
    assert [prompt[2] for prompt in (first, second, text)] == [True, True, False]


async def test_prefix_key_ignores_sampling_and_key_order(deploy):
    tools = [{"name": "a"}]
    bodies = {**CHAT, "tools": tools}, {"temperature": 1, "tools": tools, "stream": True, **CHAT}
    first, second = await prompts_of(deploy, "/v1/chat/completions", *bodies)
    assert first == second


@pytest.mark.parametrize("counts", [(4, 1, 0), (0, 0, 4)], ids=["prefill", "plain"])
async def test_by_default_chats_spread_out_and_each_stays_where_it_is_warm(deploy, counts):
    fleet, path = await deploy(*counts), "/v1/chat/completions"
    homes = [await fleet.served_by(chat(long_text(i)), path) for i in range(4)]
    assert len(set(homes)) == 4
    for i in (2, 2, 0, 3, 1):
        assert await fleet.served_by(chat(long_text(i), "an answer", "and more?"), path) is homes[i]


async def test_token_id_prompt_stays_where_it_is_warm(deploy):
    fleet, ids = await deploy(3), list(range(1000, 1600))
    home = await fleet.served_by({"input_ids": ids})
    for i in range(3):
        assert await fleet.served_by({"input_ids": [*ids, i]}) is home


@pytest.mark.parametrize("change", ["flush", "flush one", "weights", "remove", "switch", "restart"])
async def test_policy_forgets_a_worker_whose_cache_is_gone(deploy, change):
    policy = Recorder()
    fleet = await deploy(2, policy=policy, health_check_interval_secs=0.02)
    engine = await fleet.served_by()
    await fleet.settled()
    policy.calls.clear()
    match change:
        case "flush":
            await fleet.post("/flush_cache")
        case "flush one":
            await fleet.post(f"/workers/{(await fleet.worker(engine))['id']}/flush_cache")
        case "weights":
            await fleet.post("/update_weights_from_disk", {"model_path": "/new"})
        case "remove":
            await fleet.remove(engine)
        case "switch":
            body = {"worker_url": engine.url, "new_role": "decode", "decode_cuda_graph_memory_gb": 0}
            await fleet.post("/pd_role_switch?force=true", body)
        case "restart":
            await engine.restart()
    await until(lambda: ("forget", engine.url) in policy.calls)


async def test_round_robin_takes_turns_in_each_role(deploy):
    fleet = await deploy(3, 2, policy="round_robin")
    for _ in range(6):
        await fleet.generate()
    assert [len(engine.generations) for engine in fleet.engines] == [2, 2, 2, 3, 3]


@pytest.mark.parametrize("options", [{"policy": "random"}, {"mini_lb": True}])
async def test_random_ignores_the_cache_and_the_order(deploy, options):
    fleet = await deploy(2, **options)
    picks = [fleet.prefills.index(await fleet.served_by({"text": long_text(0)})) for _ in range(40)]
    assert set(picks) == {0, 1}
    assert any(one == other for one, other in itertools.pairwise(picks))


async def test_power_of_two_avoids_the_busy_worker(deploy):
    fleet = await deploy(0, 0, 2, policy="power_of_two")
    for engine in fleet.plains:
        engine.inject(Hold(after=3))
    await fleet.stream("/generate", STREAMED)
    (idle,) = (engine for engine in fleet.plains if not engine.generations)
    idle.heal()
    assert {await fleet.served_by() for _ in range(8)} == {idle}


async def test_manual_sticks_by_header(deploy):
    fleet = await deploy(3, policy="manual", assignment_mode="min_group")
    homes = [await fleet.served_by(headers={"X-SMG-Routing-Key": key}) for key in "abc"]
    assert len(set(homes)) == 3
    for i, key in enumerate("cabbac"):
        assert await fleet.served_by({"text": str(i)}, headers={"x-smg-routing-key": key}) is homes["abc".index(key)]


async def test_each_role_has_its_own_policy(deploy):
    fleet = await deploy(2, 2, policy="random", prefill_policy="manual", decode_policy="round_robin")
    for _ in range(12):
        await fleet.generate({"x-smg-routing-key": "a"})
    assert sorted(len(engine.generations) for engine in fleet.prefills) == [0, 12]
    assert [len(engine.generations) for engine in fleet.decodes] == [6, 6]


@pytest.mark.parametrize(("options", "stays"), [({}, True), ({"balance_abs_threshold": 0}, False)])
async def test_options_reach_the_policy(deploy, options, stays):
    fleet, body = await deploy(0, 0, 2, **options), {"text": long_text(0)}
    home = await fleet.served_by(body)
    home.inject(Hold(after=3))
    await fleet.stream("/generate", {**body, "stream": True})
    assert (await fleet.served_by(body) is home) is stays


async def test_policy_that_raises_costs_one_request_and_leaks_nothing(deploy, caplog):
    class Moody(Recorder):
        def choose(self, targets, prompt):
            if prompt.routing_key:
                raise LookupError("no idea")
            return super().choose(targets, prompt)

    pair = await deploy(decode_policy=Moody(), max_concurrent_requests=1)
    assert (await pair.generate({"x-smg-routing-key": "a"})).status == 500
    assert is_whole(await pair.generate())
    assert "no idea" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("hook", ["prefilled", "finished", "forget"])
async def test_policy_that_raises_in_a_hook_costs_no_request_and_no_worker(deploy, caplog, hook):
    def fail(*_):
        raise LookupError("no idea")

    pair = await deploy(policy=type("Moody", (Recorder,), {hook: fail})(), health_check_interval_secs=0.02)
    assert is_whole(await pair.generate())
    await pair.decode.restart()
    assert is_whole(await pair.generate())
    assert (await pair.post("/update_weights_from_disk", {"model_path": "/new"})).status == 200  # This waits for load.
    assert "no idea" in caplog.text
    await pair.settled()
    caplog.clear()
