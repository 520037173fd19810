"""One RL step through fastlb: sample, learn, send the new weights. It is written as if for one SGLang server.

Needs torch, transformers and requests. It uses gloo on loopback, to suit `fastlb-up` on the CPU.
"""

import argparse
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import requests
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--url", default="http://127.0.0.1:30000")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--ranks", type=int, default=2, help="workers times their --tp")
parser.add_argument("--save", help="folder for the new checkpoint")
args = parser.parse_args()
background = ThreadPoolExecutor()


def post(path, **body):
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("FASTLB_ADMIN_API_KEY")) else {}
    reply = requests.post(args.url + path, json=body, headers=headers, timeout=300)
    if not reply.ok:
        raise RuntimeError(f"{path}: {reply.text}")
    return reply.json()


model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).requires_grad_(False)
tokenizer = AutoTokenizer.from_pretrained(args.model)
trained = {name: weight.requires_grad_() for name, weight in model.named_parameters() if "down_proj" in name}

# Sample four continuations, and make those with more different characters more likely.
prompt = tokenizer.encode("Once upon a time")
sampling = {"n": 4, "temperature": 1, "max_new_tokens": 8, "sampling_seed": 1}
samples = post("/generate", input_ids=prompt, sampling_params=sampling, return_logprob=True)
rewards = torch.tensor([float(len(set(sample["text"]))) for sample in samples])
for sample, advantage in zip(samples, rewards - rewards.mean(), strict=True):
    tokens = torch.tensor(prompt + sample["output_ids"])
    logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(1, tokens[len(prompt) :, None])[:, 0]
    sampled = torch.tensor([logprob for logprob, *_ in sample["meta_info"]["output_token_logprobs"]])
    (-advantage * (logprobs - sampled).exp().mean()).backward()
    print(f"logprob gap {(logprobs - sampled).abs().max():.5f} {sample['text']!r}")
torch.optim.Adam(trained.values(), lr=1e-4).step()

# Form a group with the workers. The trainer is rank 0, and the router numbers the others from rank_offset.
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
listener = socket.create_server(("127.0.0.1", 0))
port, world_size, timeout = listener.getsockname()[1], 1 + args.ranks, timedelta(minutes=2)
joining = background.submit(
    post,
    "/init_weights_update_group",
    master_address="127.0.0.1",
    master_port=port,
    rank_offset=1,
    world_size=world_size,
    group_name="rl",
    backend="gloo",
)
store = dist.TCPStore("127.0.0.1", port, world_size, True, timeout, master_listen_fd=listener.detach())
for prefix in ("rl", "rl/", "cpu/"):  # as SGLang names the group's keys
    store = dist.PrefixStore(prefix, store)
group = dist.ProcessGroupGloo(store, 0, world_size, timeout)
joining.result()

# Send the weights in two batches. The one with flush_cache ends the sync.
names = list(trained)
for batch, last in ((names[::2], False), (names[1::2], True)):
    receiving = background.submit(
        post,
        "/update_weights_from_distributed",
        names=batch,
        dtypes=["float32"] * len(batch),
        shapes=[list(trained[name].shape) for name in batch],
        group_name="rl",
        flush_cache=last,
        weight_version="step-1",
    )
    for name in batch:
        group.broadcast(trained[name].detach(), 0).wait()
    receiving.result()
post("/destroy_weights_update_group", group_name="rl")

if args.save:
    model.save_pretrained(args.save)
