"""Draws the table of fastlb/relay/lifecycle.py into docs/architecture.md. `make docs` runs it."""

import re
from collections import defaultdict
from pathlib import Path

from fastlb.relay.lifecycle import FROM_ANYWHERE, TABLE

PAGE = Path(__file__).with_name("architecture.md")


def diagram() -> str:
    arrows = defaultdict(list)
    for stage, event, following, action in TABLE:
        arrows[stage, following, action].append(event)
    lines = [
        f"    {one} --> {other}: {', '.join(events)} / {action}" for (one, other, action), events in arrows.items()
    ]
    lines += [f"    any_stage --> {following}: {event} / {action}" for event, following, action in FROM_ANYWHERE]
    return "\n".join(["```mermaid", "stateDiagram-v2", "    [*] --> waiting", *lines, "```"])


def page() -> str:
    return re.sub(r"```mermaid\n.*?```", diagram(), PAGE.read_text(), count=1, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(page())
