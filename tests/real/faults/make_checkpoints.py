"""`make_checkpoints.py FOLDER COUNT` writes tiny random Llama checkpoints, named 0, 1 and so on, and a LoRA adapter.

It runs under the engines' Python. It uses no torch, whose import would take longer than all the rest.
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

VOCABULARY, WIDTH, RANK = 49152, 64, 8
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8192,
}
ADAPTER = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["o_proj"]}
LAYER = "model.layers.0"


def noise(*shape):
    return random.normal(0, 0.2, shape).astype("float32")


def model():
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    norms = [f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm", "model.norm"]
    return (
        {f"{LAYER}.{name}": noise(WIDTH, WIDTH) for name in matrices}
        | {name: np.ones(WIDTH, "float32") for name in norms}
        | {name: noise(VOCABULARY, WIDTH) for name in ("model.embed_tokens", "lm_head")}
    )


def adapter():
    name = f"base_model.model.{LAYER}.self_attn.o_proj"
    return {f"{name}.lora_A": noise(RANK, WIDTH), f"{name}.lora_B": noise(WIDTH, RANK)}


def save(folder, prefix, config, tensors):
    folder.mkdir()
    (folder / f"{prefix}config.json").write_text(json.dumps(config))
    save_file({f"{name}.weight": tensor for name, tensor in tensors.items()}, folder / f"{prefix}model.safetensors")


random = np.random.default_rng(0)
for step in range(int(sys.argv[2])):
    save(Path(sys.argv[1], str(step)), "", CONFIG, model())
save(Path(sys.argv[1], "adapter"), "adapter_", ADAPTER, adapter())
