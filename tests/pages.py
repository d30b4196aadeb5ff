"""The README and the docs, taken apart."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))
}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
SIGNATURE = re.compile(r"([\w.]+)\((.*)\)(?: -> .+)?")


def prose(page):
    return FENCE.sub("", PAGES[page])


def blocks(page):
    """Each with its language. Python that is nothing but bare calls counts as "signatures"."""
    for language, text in FENCE.findall(PAGES[page]):
        yield "signatures" if all(map(SIGNATURE.fullmatch, text.splitlines())) else language, text


def lines_of(script):
    """A shell script's commands, as words, without what they redirect."""
    lines = (
        shlex.split(re.split(" [<>] ", line)[0], comments=True)
        for line in script.replace("\\\n", "").splitlines()
    )
    return [words for words in lines if words]


def commands(page):
    return [words for language, text in blocks(page) if language == "sh" for words in lines_of(text)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
