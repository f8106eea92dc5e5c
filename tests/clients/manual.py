"""The set-ups in docs/clients.md. The tests run them as they are printed, so that the page cannot go stale."""

import os
from pathlib import Path

URL = os.environ["TAILRACE_URL"]
ROOT = Path(__file__).resolve().parents[2]


def block(heading: str) -> str:
    """The first code block under a heading, pointed at the server under test."""
    section = (ROOT / "docs/clients.md").read_text().split(f"# {heading}\n")[1]
    return section.split("```")[1].partition("\n")[2].replace("http://127.0.0.1:8080", URL)
