import numpy as np
from PIL import Image

from datamodules.mixture import open_mixture
from dtp.inspection.contact_sheet import write_contact_sheet
from dtp.inspection.describe import describe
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
