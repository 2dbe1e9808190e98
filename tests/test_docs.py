"""The manual's links lead somewhere, its index is complete, and its commands parse."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import pytest

from rlplatform.cli.arguments import parse
from tests.helpers import ROOT

INDEX = ROOT / "docs/README.md"
MANUAL = [*sorted(ROOT.glob("docs/**/*.md")), ROOT / "clusters/README.md"]
PAGES = [ROOT / "README.md", *MANUAL]
CODE_BLOCK = re.compile(r"^ *```.*?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
# A command starts a line, or follows a shell's prompt or the `--` of `ray job submit`.
COMMAND = re.compile(r"(?:^ *(?:\$ )?| -- +)rlplatform +(.*)", re.MULTILINE)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def links(page: Path) -> Iterator[tuple[Path, str]]:
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path if path else page).resolve(), anchor


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page: Path) -> Iterator[list[str]]:
    """The arguments of each `rlplatform` command in a code block."""
    for block in CODE_BLOCK.findall(page.read_text("utf-8")):
        for arguments in COMMAND.findall(block.replace("\\\n", " ")):
            yield shlex.split(arguments, comments=True)


@for_each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_every_page_is_in_the_index():
    listed = {path for path, _ in links(INDEX)}
    assert [page for page in MANUAL if page != INDEX and page.resolve() not in listed] == []


@for_each_page
def test_every_command_parses(page):
    for arguments in commands(page):
        try:
            parse(arguments)
        except SystemExit as exit:  # Argparse also exits after --help and --version.
            assert exit.code == 0, arguments


def test_links_and_commands_are_found_in_every_form(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A page's `title`\n[here](#a-pages-title), [a\nfile](other.md), [far](https://a.org)\n"
        "1. A step\n   ```sh\n   rlplatform run a \\\n     seed=1  # a [comment](no.md)\n   ```\n"
        "```text\n$ rlplatform ls\nray job submit -- \\\n  rlplatform tune 'b c'\n```\n"
    )
    assert anchors(page) == {"a-pages-title"}
    assert list(links(page)) == [(page, "a-pages-title"), (tmp_path / "other.md", "")]
    assert list(commands(page)) == [["run", "a", "seed=1"], ["ls"], ["tune", "b c"]]
