import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine_launch.cpu.install import engine_python

from .answers import answer, assert_same
from .harness import engines, router
from .pair.test_answers import LOGPROBS, TEXT, generate

REQUEST = generate(text=TEXT, **LOGPROBS)
# NIXL cannot switch roles, and a former prefill worker's radix cache fails SGLang's own leak check.
FLAGS = ["--enable-pd-role-switch", "--disaggregation-transfer-backend=mooncake_tcp", "--disable-radix-cache"]


@pytest.fixture
def fleet():
    probe = subprocess.run([engine_python(), "-c", "import mooncake.engine"], capture_output=True, text=True)
    assert probe.returncode == 0, f"Mooncake needs libibverbs, libnuma and libcurl:\n{probe.stderr}"
    with engines(prefill=2, decode=1, engine_flags=FLAGS) as fleet:
        yield fleet


def test_workers_swap_roles_and_swap_back_under_traffic(fleet):
    (_, prefill), [decode] = fleet.urls("prefill"), fleet.urls("decode")
    with router(fleet, policy="round_robin", disable_retries=True) as http, ThreadPoolExecutor() as pool:
        expected = answer(http, *REQUEST)
        assert expected["content"]["text"] == " Paris. Paris"

        def ask(times):
            for _ in range(times):
                assert_same(answer(http, *REQUEST), expected)

        for url, role in [(prefill, "decode"), (decode, "prefill"), (decode, "decode"), (prefill, "prefill")]:
            traffic = pool.submit(ask, 3)
            body = {"worker_url": url, "new_role": role, "decode_cuda_graph_memory_gb": 0}
            reply = http.post("/pd_role_switch", json=body)
            assert reply.status_code == 200 and reply.json()["success"], reply.text
            traffic.result()
            assert {each["url"]: each["worker_type"] for each in http.get("/workers").json()["workers"]}[url] == role
            ask(2)  # Two requests reach every worker, each on the bootstrap port that it was launched with.
