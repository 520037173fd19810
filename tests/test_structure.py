"""No object writes another's fields. import-linter checks the layers: see pyproject.toml."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1] / "fastlb"
# These variables hold plain data, which has no behaviour and belongs to the one class that writes them.
PLAIN = {
    "args.py": {"args"},
    "cli.py": {"parser"},
    "http/tls.py": {"context"},
    "http/upstream.py": {"failure"},
    "fleet/ledger.py": {"entry", "earlier", "sync"},
    "telemetry/log.py": {"logging"},
    "fleet/worker.py": {"self.target"},
    **{
        f"policies/cache_aware/{name}.py": {"account", "job", "job.account", "prefix"}
        for name in ("affinity", "placer", "prefix_index", "ranking")
    },
    "policies/cache_aware/least_context.py": {"chosen", "context"},
}
# The bridge fills in protobuf messages and the JSON of its answers.
SOURCES = [path for path in sorted(ROOT.rglob("*.py")) if path.parent.name != "grpc"]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_only_an_object_itself_writes_its_fields(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    owners = {
        ast.unparse(node.value) for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    assert owners - {"self"} <= PLAIN.get(str(path.relative_to(ROOT)), set())
