"""Markdown pages, with sections that a program writes."""

import pathlib
import re
from collections.abc import Callable, Iterable

# Such as <!-- report.py: listing ^tree/ -->, and all up to <!-- end -->.
_SECTION = re.compile(r"(?s)(<!-- report\.py: (\w+) ?([^\n]*?) -->\n).*?(<!-- end -->)")


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def rewrite(page: pathlib.Path, write: Callable[[str, str], str | None]) -> None:
    """`write(kind, argument)` gives a section's new text, or None to leave it."""

    def section(found: re.Match[str]) -> str:
        start, kind, argument, end = found.groups()
        text = write(kind, argument)
        return found[0] if text is None else f"{start}\n{text}\n\n{end}"

    page.write_text(_SECTION.sub(section, page.read_text()))
