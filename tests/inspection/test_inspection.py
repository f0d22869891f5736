import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

import dtp
from datamodules import InputError
from datamodules.mixture import open_mixture
from dtp.inspection.contact_sheet import write_contact_sheet
from dtp.inspection.describe import describe
from tests.evaluation.benchmarks import Lottery
from tests.generated import counting_episode, write_shards


def test_describe_finds_an_outlier_and_plans_the_passes(tmp_path):
    episodes = [counting_episode(n, 30) for n in range(8)]
    episodes[5].actions[17, 3] = -400
    write_shards(tmp_path / "a", episodes, name="a")
    write_shards(tmp_path / "b", episodes[:2], name="b")

    description = describe(tmp_path, weights={"a": 1, "b": 3}, windows=2400)

    first, second = description.facts["datasets"].values()
    assert [(each["column"], each["value"], each["place"]) for each in first["outliers"]] == [
        ("droll", -400, "train-00001-000001, step 17")
    ]
    assert (first["training"], first["passes"], second["passes"]) == ({"episodes": 8, "frames": 240}, 2.5, 30)
    assert "75.00%" in description.text


def test_describe_tells_a_run_and_its_checkpoint(run):
    facts = describe(run).facts

    assert (facts["kind"], facts["complete"], facts["policy"]["step"]) == ("run", True, 8)
    assert describe(run / "checkpoints" / "last.ckpt").facts == facts["policy"]


def test_the_contact_sheet_shows_each_view_in_its_colours(shards, tmp_path):
    write_contact_sheet(open_mixture(shards), tmp_path / "sheet.png")

    sheet = np.array(Image.open(tmp_path / "sheet.png"))
    np.testing.assert_allclose(sheet[[90, 240], 20], [[8, 0, 0], [8, 0, 60]], atol=3)


def test_the_report_is_self_contained_and_keeps_instructions_as_text(tabletop_run, tmp_path):
    results = dtp.evaluate(Lottery(), tabletop_run, tmp_path / "results", episodes=12, workers=1, device="cpu")

    dtp.report(results.path, out=tmp_path / "report.html", trust=True, workers=1)

    page = (tmp_path / "report.html").read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert f"<strong>{results.score.rate:.1%}</strong>" in page
    assert "&lt;b&gt;second&lt;/b&gt;" in page
    assert "<b>" not in page
    assert sources
    for source in sources:
        assert Image.open(io.BytesIO(base64.b64decode(source.removeprefix("data:image/webp;base64,")))).n_frames in (
            8,
            15,
        )
    scripted = dtp.evaluate("tabletop", "scripted", tmp_path / "scripted", episodes=1)
    with pytest.raises(InputError, match="results of one benchmark"):
        dtp.report(results.path, scripted.path, out=tmp_path / "both.html")
