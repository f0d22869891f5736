import csv
import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

import dtp
from datamodules import InputError
from dtp.evaluation.results import write_rollout
from tests.evaluation.benchmarks import Lottery

HOSTILE = '<img src=x onerror="document.title=1"></script> & $x$'


@pytest.fixture(scope="module")
def page(results, expert, tmp_path_factory):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("needs Chromium or Chrome")
    folder = tmp_path_factory.mktemp("report")
    copy = shutil.copytree(results.path, folder / "<i>mine")
    rollout = results.rollout(2)
    rollout.tasks[0]["instruction"] = HOSTILE
    write_rollout(copy, rollout)
    dtp.report(copy, expert.path, out=folder / "report.html", clips=3, workers=1)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_context(offline=True).new_page()
        troubles = []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or troubles.append(request.url))
        page.goto((folder / "report.html").as_uri())
        yield page
        assert troubles == []


def shown(page):
    return page.locator("[data-cause]:not([hidden])")


def test_the_filters_narrow_the_episodes(page, results):
    cause, count = next(results.causes.failures.items())
    assert shown(page).count() == 7

    page.select_option("[name=task]", "lift")
    assert shown(page).evaluate_all("all => all.map(each => each.dataset.task)") == ["lift"] * 3
    page.click(f'.causes button[value="{cause}"]')
    assert shown(page).count() == count
    page.click("button[value=fixed]")
    assert shown(page).count() == 4
    page.fill("[name=text]", "ONERROR")
    assert shown(page).count() == 1
    page.reload()


def test_the_clips_play_and_jump_to_the_deciding_step(page):
    button = page.locator("button[data-seconds]").first
    button.scroll_into_view_if_needed()
    page.wait_for_function("document.querySelector('video').currentTime > 0.2")

    button.click()

    video = page.locator("video").first
    assert video.evaluate("video => [video.paused, video.videoWidth]") == [True, 64]
    assert video.evaluate("video => video.currentTime") == pytest.approx(float(button.get_attribute("data-seconds")))


def test_html_in_an_instruction_or_a_name_stays_text(page):
    assert HOSTILE in page.text_content("body")
    assert "<i>mine" in page.text_content("#scores")
    assert page.locator("img, i").count() == 0
    assert page.title() == "tabletop results"


def test_the_page_compares_and_warns(page):
    assert "Better: success rate +100.0%" in page.text_content("body")
    assert "execute: was 5, now null" in page.text_content("p.notice")


def test_chains_make_one_table_and_unfinished_results_are_marked(tabletop_run, results, tmp_path):
    for name, episodes in [("a_1", 6), ("b", 4)]:
        chains = dtp.evaluate(Lottery(), tabletop_run, tmp_path / name / "results", episodes=episodes, workers=1)
    manifest = json.loads((chains.path / "dtp.json").read_text())
    (chains.path / "dtp.json").write_text(json.dumps(manifest | {"complete": False}))
    (chains.path / "episodes" / "000003.npz").unlink()
    both = [tmp_path / "a_1" / "results", chains.path]

    for suffix in ("csv", "tex", "html"):
        dtp.report(*both, out=tmp_path / f"table.{suffix}", clips=0, trust=True)

    first, second = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert (first["results"], second["episodes"]) == ("a_1/results", "3")
    assert float(first["average_length"]) == pytest.approx(float(first["in_a_row_1"]) + float(first["in_a_row_2"]))
    assert second["notes"].startswith("Partial: 3 of 4 episodes")
    assert r"a\_1/results" in (tmp_path / "table.tex").read_text()
    assert "Partial: 3 of 4" in (tmp_path / "table.tex").read_text()
    assert '<div class="notice">partial</div>' in (tmp_path / "table.html").read_text()
    with pytest.raises(InputError, match="results of one benchmark"):
        dtp.report(results.path, chains.path, out=tmp_path / "both.html")


def test_the_page_says_that_chunks_were_ensembled(tabletop_run, tmp_path):
    results = dtp.evaluate("tabletop", tabletop_run, tmp_path / "results", episodes=1, ensemble=0.5, workers=1)

    dtp.report(results, out=tmp_path / "report.html", clips=0)

    assert "ensembled at 0.5" in (tmp_path / "report.html").read_text()
