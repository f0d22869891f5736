"""The docs' links lead somewhere, and their Python runs as printed."""

import re

import pytest

import dtp
from datamodules import convert
from tests.conftest import REPOSITORY, fit
from tests.generated import write_bridge

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_snippets_run_and_the_example_benchmark_goes_through_every_command(
    run, tabletop_run, tabletop_shards, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    convert(write_bridge(tmp_path / "rlds"), "shards/bridge", workers=1)
    dtp.export(run, "policy")
    dtp.export(tabletop_run, "runs/tabletop")
    (tmp_path / "shards" / "tabletop").symlink_to(tabletop_shards)
    dtp.evaluate("tabletop", "scripted", "results/tabletop", episodes=1)

    for page in PAGES:
        names = {}
        for code in snippets(page):
            exec(code, names)
    (tmp_path / "reach.py").write_text(snippets(REPOSITORY / "docs" / "evaluation.md")[-1])
    dtp.collect("reach.Reach", "shards/reach", episodes=20, workers=1)
    results = dtp.evaluate("reach.Reach", fit("shards/reach", "runs/reach"), "results/reach", episodes=3, device="cpu")
    dtp.report(results.path, out="reach.html", trust=True, workers=1)

    assert results.rollout(0).actions.shape[1] == 2
    assert "go to the centre" in (tmp_path / "reach.html").read_text()
