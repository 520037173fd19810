"""A tiny random mixture-of-experts model, on a plain server and on a pair with two data-parallel ranks."""

import subprocess

import pytest

from engine_launch import SMALL_MODEL
from engine_launch.cpu.install import engine_python

from ..harness import client, engines

MAKE_MODEL = """
import sys, torch, transformers
torch.manual_seed(0)
config = transformers.Qwen3MoeConfig(
    vocab_size=49152, hidden_size=64, intermediate_size=128, moe_intermediate_size=32, num_hidden_layers=2,
    num_attention_heads=2, num_key_value_heads=2, head_dim=32, num_experts=8, num_experts_per_tok=2,
    norm_topk_prob=True, initializer_range=0.2)
transformers.Qwen3MoeForCausalLM(config).save_pretrained(sys.argv[1])
transformers.AutoTokenizer.from_pretrained(sys.argv[2]).save_pretrained(sys.argv[1])
"""


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    subprocess.run([engine_python(), "-c", MAKE_MODEL, folder, SMALL_MODEL], check=True)
    return {"model": str(folder), "engine_flags": ["--enable-return-routed-experts"]}


@pytest.fixture(scope="package")
def plain(model):
    with engines(plain=1, **model) as fleet, client(fleet.urls("plain")[0]) as http:
        yield http


@pytest.fixture(scope="package")
def fleet(model):
    with engines(dp=2, **model) as fleet:
        yield fleet
