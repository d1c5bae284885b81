"""The examples in the docs."""

import re

from harness.paths import ROOT


def examples(page="recipes"):
    """Each fenced block, by its section's heading and its language."""
    found = {}
    for section in (ROOT / f"docs/{page}.md").read_text().split("\n## ")[1:]:
        heading = section.partition("\n")[0]
        for language, text in re.findall(r"^```(\w+)\n(.*?)^```", section, re.M | re.S):
            found.setdefault((heading, language), []).append(text)
    return found
