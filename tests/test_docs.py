"""Every snippet in the manual runs."""

import re

import pytest

from tests.support import ROOT, finish, start_python

SNIPPETS = {
    f"{page.stem}-{index}": code
    for page in sorted((ROOT / "docs").glob("*.md"))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
assert SNIPPETS, "pytest would only skip a test that has no cases"


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs(cluster, name):
    assert "assert" in SNIPPETS[name]
    finish(start_python(cluster, ["-c", SNIPPETS[name]]))


def test_links_between_pages_lead_somewhere():
    links = [
        (page, target)
        for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert links
    for page, target in links:
        assert (page.parent / target).exists(), f"{page.name} links to {target}"
