"""Continuing an answer on another worker, and making one stream of the two. No I/O: a tokenizer is passed in."""

from collections.abc import Callable

from ..protocol.dialects import DIALECTS, Dialect
from ..protocol.splice import Members
from ..protocol.style import Style
from .generate import GenerateSeam
from .openai import ChatSeam, CompletionSeam
from .seam import Seam

SEAMS: dict[Dialect, Callable[[Members, Style], Seam]] = {
    DIALECTS["generate"]: GenerateSeam,
    DIALECTS["completions"]: CompletionSeam,
    DIALECTS["chat"]: ChatSeam,
}
