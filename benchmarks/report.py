"""Print a benchmark's results. With `--write`, also update its section of docs/figures.md."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

FIGURES_PATH = Path(__file__).parents[1] / "docs" / "figures.md"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish_section(module_name: str, title: str, *paragraphs: str) -> None:
    """Print the section of the benchmark `module_name`. `paragraphs` give method and results."""
    body = "\n\n".join([f"## {title}", f"`python -m benchmarks.{module_name}`", *paragraphs])
    print(body)
    if "--write" in sys.argv:
        section = f"<!-- {module_name} -->\n{body}\n<!-- /{module_name} -->"
        page = FIGURES_PATH.read_text()
        pattern = f"(?s)<!-- {module_name} -->.*<!-- /{module_name} -->"
        page, replacement_count = re.subn(pattern, lambda _: section, page)
        FIGURES_PATH.write_text(page if replacement_count else f"{page}\n{section}\n")
