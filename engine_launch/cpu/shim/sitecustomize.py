"""Lets the stock SGLang wheel run a text model with no GPU. Python loads it in each engine process, by PYTHONPATH.

SGLang imports GPU and vision libraries that a text model on the CPU never calls. Only import statements inside
sglang get a placeholder, so torch and transformers still see these libraries as absent.
"""

import builtins
import gc
import multiprocessing
import threading
from types import SimpleNamespace
from typing import Any

ABSENT = {
    "compressed_tensors",
    "datasets",  # Only the benchmark client imports it.
    "gguf",
    "IPython",
    "sentencepiece",
    "sgl_kernel",
    "sglang.srt.multimodal.exact_gpu_image_preprocess",  # It reaches torchvision through transformers.
    "soundfile",
    "torchvision",
    "triton",
    "tvm_ffi",
    "xgrammar",
}
real_import = builtins.__import__


class Placeholder(type):
    """Serves as a module, base class or decorator, but never silently skips a kernel."""

    __version__ = "3.0.0"  # SGLang parses triton's version.

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__") or name == "driver":  # Without a triton driver, SGLang picks the CPU.
            raise AttributeError(name)
        return Placeholder(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__name__.startswith("sgl_kernel"):
            raise RuntimeError(f"{cls.__name__} is a placeholder and cannot run")
        return cls

    def __getitem__(cls, grid: Any) -> Any:
        raise RuntimeError(f"{cls.__name__} is a placeholder and cannot run")


def adapt_nixl(binding: Any) -> None:
    # SGLang labels the KV pool as VRAM even on the CPU, and NIXL refuses host memory so labelled.
    binding.VRAM_SEG = binding.DRAM_SEG
    # NIXL's Python API sets the poll timeout of its progress thread to 0, which spins a whole core.
    delay = binding.nixlAgentConfig.pthrDelay
    binding.nixlAgentConfig.pthrDelay = property(delay.fget, lambda self, _: delay.fset(self, 100_000))


def skip_pinning(torch: Any) -> None:
    """SGLang's LoRA code asks for pinned memory, which torch has only beside a GPU."""

    def unpinned(make: Any) -> Any:
        return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def murmur_hash32(seeds: Any, positions: Any, columns: Any) -> Any:
    """MurmurHash3 of each (seed, position, column). Seeded sampling needs it, and SGLang's own is in sgl_kernel."""
    seed, position, column = seeds.numpy()[:, None], positions.numpy()[:, None], columns.numpy()
    state: Any = 0
    for word in (seed, seed >> 32, position, column):
        block = word.astype("uint32") * 0xCC9E2D51
        state = state ^ (block << 15 | block >> 17) * 0x1B873593
        state = (state << 13 | state >> 19) * 5 + 0xE6546B64
    state ^= 16  # The hash ends by mixing in the number of bytes.
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return real_import("torch").from_numpy(state ^ state >> 16)


def import_for_cpu(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    importer = (globals or {}).get("__name__", "")
    if name == "nixl_meta_utils":  # A CUDA build of torch would make NIXL ask for a build that is not installed.
        return SimpleNamespace(detect_cuda_major=lambda: None)
    if level or not importer.startswith("sglang"):
        return real_import(name, globals, locals, fromlist, level)
    # openai/protocol.py has its own fallback for a missing xgrammar, and pydantic rejects a placeholder.
    if (name in ABSENT or name.partition(".")[0] in ABSENT) and not importer.endswith("openai.protocol"):
        return Placeholder(name, (), {})
    module: Any = real_import(name, globals, locals, fromlist, level)
    if name == "nixl._api":
        adapt_nixl(module.nixlBind)
    if name == "torch" and importer == "sglang.srt.lora.backend.torch_backend":
        skip_pinning(module)
    if name == "sglang.kernels.ops.sampling.murmur_hash":
        module.murmur_hash32 = murmur_hash32
    if name == "sglang.srt.mem_cache.pool_host.common" and importer == "sglang.srt.state_capturer.base":
        module._cuda_host_register = lambda *args, **kwargs: None  # The real one asks CUDA to pin a buffer.
    return module


def start_process(process: Any) -> Any:
    """SGLang spawns its subprocesses for CUDA's sake, and each then spends seconds on the imports of its parent.

    A fork keeps those imports, and on the CPU it is safe as long as the parent has no other thread.
    """
    context: Any = multiprocessing.get_context("fork" if threading.active_count() == 1 else "spawn")
    return context.Process._Popen(process)


builtins.__import__ = import_for_cpu
multiprocessing.Process._Popen = staticmethod(start_process)  # type: ignore[method-assign, assignment]
gc.set_threshold(100_000)  # With the default, the collector takes a tenth of the time of those imports.
