import shutil

import pytest

import dtp


@pytest.fixture(scope="package", autouse=True)
def small_clips():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dtp.inspection.clips.SIZE", 64)
        yield


@pytest.fixture(scope="session")
def folder(tabletop_shards, tabletop_run, tmp_path_factory):
    """Laid out like the demo's output."""
    folder = tmp_path_factory.mktemp("study") / "demo"
    shutil.copytree(tabletop_shards, folder / "shards")
    shutil.copytree(tabletop_run, folder / "run", symlinks=True)
    dtp.evaluate("tabletop", folder / "run", folder / "results", episodes=4, execute=5, workers=1, device="cpu")
    return folder


@pytest.fixture(scope="session")
def results(folder):
    return dtp.load_results(folder / "results")


@pytest.fixture(scope="session")
def expert(tmp_path_factory):
    return dtp.evaluate("tabletop", "scripted", tmp_path_factory.mktemp("expert") / "expert", episodes=4, workers=1)
