"""The docs' links lead somewhere, and their Python runs as printed."""

import re
import shlex

import numpy as np
import pytest

import dtp
from datamodules import convert, read_episodes
from dtp.cli.main import main
from tests.conftest import REPOSITORY
from tests.generated import write_bridge
from tests.lerobot_data import write_lerobot
from tests.serving.parts import OpenpiClient

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
QUICKER = {
    "collect": "--episodes 20 --workers 1",
    "convert": "--workers 1",
    "fit": "--trainer.max_steps 3 --trainer.accelerator cpu --data.validation_windows 8",
    "eval": "--episodes 3 --workers 1",
    "report": "--workers 1",
}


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


def test_the_snippets_run_and_the_example_parts_go_through_every_command(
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
    guide = (REPOSITORY / "docs" / "extending.md").read_text()
    for text, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", guide, re.DOTALL):
        (tmp_path / name).write_text(text)
    for line in re.findall(r"^dtp (.*)", guide, re.MULTILINE):
        main([*shlex.split(line), *QUICKER.get(line.split()[0], "").split()])

    assert dtp.load_results("results/reach").rollout(0).actions.shape[1] == 2
    assert "go to the centre" in (tmp_path / "reach.html").read_text()
    network = dtp.Policy.load("policy-reach", trust=True).network
    assert [type(part).__name__ for part in (network.vision["primary"], network.head)] == [
        "PatchEncoder",
        "RegressionHead",
    ]


def test_the_guide_goes_from_a_lerobot_folder_to_a_served_policy(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lerobot(tmp_path / "recordings" / "pick_cube")
    dtp.export(run, "pretrained")
    *lines, serve = re.findall(
        r"^dtp (.*)", (REPOSITORY / "docs/your-robot.md").read_text().split("```")[1], re.MULTILINE
    )
    for line in lines:
        main([*shlex.split(line), *QUICKER.get(line.split()[0], "").split()])
    episode, policy = next(read_episodes("shards/pick_cube")), dtp.Policy.load(serve.split()[1])
    images = {camera: frames[0] for camera, frames in episode.images.items()}

    with dtp.Server(serve.split()[1], port=0) as server, OpenpiClient(server) as client:
        actions = client.infer(images | {"state": episode.state[0], "prompt": "pick up the cube", "noise_seed": 3})

    policy.reset(3)
    np.testing.assert_array_equal(actions[0], policy.act(images, "pick up the cube", episode.state[0]))
    assert actions.shape[1] == episode.actions.shape[1] != 7
