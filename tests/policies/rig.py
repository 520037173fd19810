"""Drives a policy as the relay does."""

import random

from fastlb.policies import Prompt, Target, Traits


class Rig:
    def __init__(self, policy, workers=4, cache_tokens=0, caches=True):
        self.policy = policy
        traits = Traits(caches=caches)
        self.targets = tuple(
            Target(f"w{number}", cache_tokens=cache_tokens, traits=traits) for number in range(workers)
        )

    def start(self, content=b"", among=None, **fields):
        prompt = Prompt(memoryview(content), **fields)
        target = self.policy.choose(among or self.targets, prompt)
        target.load += 1
        prompt.content = b""
        return target, prompt

    def end(self, target, prompt):
        self.policy.prefilled(target, prompt)
        target.load -= 1
        self.policy.finished(target, prompt)

    def hold(self, content=b"", among=None, **fields):
        return self.start(content, among, **fields)[0]

    def send(self, content=b"", among=None, **fields):
        target, prompt = self.start(content, among, **fields)
        self.end(target, prompt)
        return target

    def but(self, excluded):
        return [target for target in self.targets if target is not excluded]


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def text(seed, size):
    return random.Random(seed).randbytes(size).translate(b"etaoin shrdlu cm" * 16)


def chat(*messages):
    return b"[%b]" % b",".join(b'{"role":"user","content":"%b"}' % message for message in messages)
