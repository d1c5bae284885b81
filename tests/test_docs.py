"""Every relative link in the docs leads to a file, and every anchor to a heading."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest

from harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them: a heading that repeats gets a number."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.M):
        name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def resolves(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    if not url.fragment:
        return target.exists()
    return target.is_file() and url.fragment in anchors(target)


def broken_links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)", text) if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "b.md").write_text("# A `run`'s size\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    good = ["b.md", "b.md#a-runs-size", "b.md#twice-1", "#top", "https://example.com/#x"]
    bad = ["c.md", "c.md#top", "b.md#twice-2", "b.md#comment", "#twice"]
    page = tmp_path / "a.md"
    page.write_text("# Top\n`f[0](x)`\n" + "".join(f"[`text`]({link})\n" for link in good + bad))
    assert broken_links(page) == bad
