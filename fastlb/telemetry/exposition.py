"""Joining the Prometheus text of many workers. Lines are edited as bytes, and no value is parsed."""

import re
from collections.abc import Iterator

import orjson

_PIECE = 2**16
_COMMENT = re.compile(rb"#[ \t]+(HELP|TYPE)[ \t]+(\S+)")
_SAMPLE = re.compile(rb"([a-zA-Z_:][\w:]*)(?:[ \t]*\{(.*)\})?([ \t]+[-+.\w]+(?:[ \t]+-?\d+)?)")
_LABEL = re.compile(rb'(\w+)\s*=\s*"(?:[^"\\]|\\.)*"')
_SUFFIXES = (b"", b"_total", b"_bucket", b"_sum", b"_count", b"_created", b"_info", b"_gsum", b"_gcount")


class Exposition:
    """The metrics of several workers, with each sample labelled by its worker.

    The format wants a family's lines together, and its HELP and TYPE once, so the first worker's stand. A line that is
    neither of those nor a sample is left out, so that one worker cannot spoil the whole scrape.
    """

    def __init__(self) -> None:
        self._comments: dict[bytes, dict[bytes, bytes]] = {}
        self._samples: dict[bytes, bytearray] = {}
        self._families: dict[bytes, bytes] = {}  # This maps the name of a sample to that of its family.

    def add(self, url: str, text: bytes) -> Iterator[None]:
        """Take in one worker's text, a piece at each step."""
        label, at = b"worker_addr=" + orjson.dumps(url), 0
        while at < len(text):
            end = text.find(b"\n", at + _PIECE) + 1 or len(text)
            for line in text[at:end].split(b"\n"):
                self._add_line(line.strip(), label)
            at = end
            yield

    def _add_line(self, line: bytes, label: bytes) -> None:
        if sample := _SAMPLE.fullmatch(line):
            name, labels, value = sample.groups(b"")
            if b"worker_addr" in labels:
                labels = b",".join(each[0] for each in _LABEL.finditer(labels) if each[1] != b"worker_addr")
            family = self._families.get(name, name)
            if family not in self._samples:
                self._samples[family] = bytearray()
            self._samples[family] += b"%b{%b%b%b}%b\n" % (name, label, b"," if labels else b"", labels, value)
        elif comment := _COMMENT.match(line):
            kind, family = comment.groups()
            if family not in self._comments:
                self._comments[family] = {}
                self._samples.setdefault(family, bytearray())
                self._families |= {family + end: family for end in _SUFFIXES if family + end not in self._samples}
                self._families[family] = family
            self._comments[family].setdefault(kind, line + b"\n")

    def pieces(self) -> Iterator[bytes | bytearray]:
        for family, samples in self._samples.items():
            yield from self._comments.get(family, {}).values()
            yield samples
