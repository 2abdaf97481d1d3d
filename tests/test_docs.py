"""Every snippet in the manual runs."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ROOT, finish, snippets_of, start_python

SNIPPETS = {
    f"{page.stem}-{index}": code
    for page in sorted((ROOT / "docs").glob("*.md"))
    for index, code in enumerate(snippets_of(page))
}
assert SNIPPETS, "pytest would only skip a test that has no cases"


@pytest.fixture(scope="module")
def runs(cluster, request):
    """Starts the chosen snippets two at a time, as each spends most of its time importing."""

    def run(name):
        return finish(start_python(cluster, ["-c", SNIPPETS[name]]))

    chosen = [i for i in request.session.items if i.function is test_a_snippet_runs]
    pool = ThreadPoolExecutor(2)
    yield {(name := item.callspec.params["name"]): pool.submit(run, name) for item in chosen}
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs(runs, name):
    assert "assert" in SNIPPETS[name]
    runs[name].result()


def test_links_between_pages_lead_somewhere():
    links = [
        (page, target)
        for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md"))
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert links
    for page, target in links:
        assert (page.parent / target).exists(), f"{page.name} links to {target}"
