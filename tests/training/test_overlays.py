import dataclasses
import itertools
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import dtp
from datamodules import ShardDataModule
from datamodules.errors import InputError
from datamodules.images import decode_depth, encode_depth
from datamodules.window import Window
from dtp import Policy
from dtp.inspection.describe import describe
from dtp.policy.saved import SavedPolicy, read_torch_file
from dtp.training.commands import Job
from dtp.training.config import as_arguments
from tests.conftest import QUICK, fit
from tests.generated import counting_episode, write_shards

OVERLAYS = [
    *("wrist", "state", "depth", "one-frame", "flow", "head-mlp", "head-discrete", "paper"),
    *("ema", "ensemble", "constant-rate", "lora"),
]
ONE_STEP = {"trainer__max_steps": 1, "trainer__limit_val_batches": 0, "data__batch_size": 4}
DINO = {
    "class_path": "Dinov2",
    "init_args": {"pretrained": None, "width": 16, "layers": 1, "heads": 2, "patch_size": 16},
}


def with_depth(number, length, **changes):
    depths = 0.5 + 0.01 * np.arange(length)[:, None, None] + np.linspace(0, 0.2, 16)[:, None] * np.ones(16)
    return counting_episode(number, length, views=("primary", "wrist"), depths={"primary": depths}, **changes)


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    folder, cameras = tmp_path_factory.mktemp("mixture") / "rich", {"primary": [1], "wrist": [1]}
    write_shards(folder, [with_depth(n, 6, held_out=n == 3) for n in range(4)], cameras=cameras, depth=["primary"])
    return folder


@pytest.fixture(scope="module")
def mixture(rich):
    write_shards(
        rich.parent / "bare", [counting_episode(n, 6, state=None) for n in range(3)], name="bare", state_size=0
    )
    return rich.parent


@pytest.fixture(scope="module")
def origin(rich, tmp_path_factory):
    return fit(rich, tmp_path_factory.mktemp("origin"))


def observation(seed=0, **changes):
    random = np.random.default_rng(seed)
    images = {camera: random.integers(256, size=(16, 16, 3), dtype=np.uint8) for camera in ("primary", "wrist")}
    depths = {"primary": random.uniform(0.3, 1, (16, 16))}
    return {"images": images, "instruction": "do task 1", "state": random.normal(size=2), "depths": depths} | changes


def actions_of(policy, steps=2, **changes):
    policy = policy if isinstance(policy, Policy) else Policy.load(policy)
    policy.reset(0)
    return np.array([policy.act(**observation(step, **changes)) for step in range(steps)])


def covering_sets():
    """Few sets of overlays, in which every pair meets. Two heads cannot both apply: `test_the_last_head_wins`."""
    heads = ("flow", "head-mlp", "head-discrete")
    others = [name for name in OVERLAYS if name not in heads]
    return [
        [*others],
        *([head, *(name for name in others if (head, name) != ("head-discrete", "paper"))] for head in heads),
    ]


def trains_exports_and_acts(shards, origin, folder, overlays):
    run = fit(shards, folder / "run", *overlays, init_from=origin if "lora" in overlays else None, **ONE_STEP)
    dtp.export(run, folder / "policy")
    actions = actions_of(folder / "policy")
    assert actions.shape == (2, 7)
    np.testing.assert_array_equal(actions, actions_of(run))


@pytest.mark.parametrize("overlays", covering_sets(), ids=lambda overlays: overlays[0])
def test_overlays_train_export_and_act_all_together(rich, origin, tmp_path, overlays):
    trains_exports_and_acts(rich, origin, tmp_path, overlays)


@pytest.mark.slow
@pytest.mark.parametrize("pair", list(itertools.combinations(OVERLAYS, 2)), ids="+".join)
def test_every_pair_of_overlays_works_or_is_refused_at_once(rich, origin, tmp_path, pair):
    if pair == ("head-discrete", "paper"):
        with pytest.raises(InputError, match=r"draws.*give that overlay before"):
            trains_exports_and_acts(rich, origin, tmp_path, pair)
        assert not list(tmp_path.iterdir())
    else:
        trains_exports_and_acts(rich, origin, tmp_path, pair)


def test_the_last_head_wins_and_keeps_the_settings_that_it_shares(rich, tmp_path):
    head = Policy.load(fit(rich, tmp_path, "head-mlp", "flow", **ONE_STEP)).config.head

    assert head == dtp.model.Flow(prediction="action", learned_tokens=True, draws=2, steps=2)


@pytest.mark.parametrize("vision", [{}, {"model__network__vision": DINO}], ids=["convolutional", "dinov2"])
def test_added_inputs_start_from_exactly_the_policys_outputs_and_are_then_learned(rich, tmp_path, vision):
    before = fit(rich, tmp_path / "before", **ONE_STEP, **vision)
    more = ("wrist", "state", "depth")
    # The rate is below the smallest float32, so the run's weights are those that it started from.
    start = fit(rich, tmp_path / "start", *more, init_from=before, model__optimizer__lr=1e-60, **ONE_STEP, **vision)
    for steps in (1, 2):
        after = fit(
            rich, tmp_path / "after", *more, init_from=before, **ONE_STEP | {"trainer__max_steps": steps}, **vision
        )

    np.testing.assert_array_equal(actions_of(start), actions_of(before))
    policy, usual, other = Policy.load(after), observation(0), observation(5)
    changes = {"images": usual["images"] | {"wrist": other["images"]["wrist"]}}
    for name, value in (changes | {"state": other["state"], "depths": other["depths"]}).items():
        assert not np.array_equal(actions_of(policy, 1), actions_of(policy, 1, **{name: value})), name


@pytest.mark.parametrize("pretrained", [False, True])
def test_what_a_dataset_lacks_is_masked_and_not_asked_for(mixture, origin, tmp_path, pretrained):
    run = fit(mixture, tmp_path, "wrist", "state", "depth", init_from=origin if pretrained else None)
    bare = Policy.load(run, dataset="bare")
    data = ShardDataModule(str(mixture), window=bare.saved.spec.window, batch_size=8, clip_windows=1)
    batch = next(iter(data.train_dataloader()))
    has, network = batch.present["wrist"], bare.network
    images = {
        camera: network.normalise_images(own[:, 0].permute(0, 3, 1, 2) / 255) for camera, own in batch.images.items()
    }
    summary, depths = torch.randn(8, 64), {"primary": batch.depths["primary"][:, 0]}
    state = batch.state[:, 0] + 1

    mixed = network.frame_tokens(images, summary, state, depths, batch.present)
    alone = network.frame_tokens({"primary": images["primary"]}, summary)
    whole = network.frame_tokens(images, summary, state, depths)

    assert has.tolist() == batch.present["state"].tolist() == (batch.origin[:, 0] == 1).tolist()
    assert 0 < has.sum() < 8
    torch.testing.assert_close(mixed[~has], alone[~has])
    torch.testing.assert_close(mixed[has], whole[has])
    assert not torch.allclose(mixed[has], alone[has], atol=1e-3)
    assert "Masked in bare, which lacks them: camera 'wrist', depth of 'primary', robot state." in describe(run).text
    assert bare.act({"primary": observation()["images"]["primary"]}, "go").shape == (7,)
    with pytest.raises(InputError, match="Camera 'wrist' is missing"):
        Policy.load(run, dataset="counting").act({"primary": observation()["images"]["primary"]}, "go")


def test_training_and_acting_see_the_same_depth(rich, tmp_path):
    policy = Policy.load(fit(rich, tmp_path, "depth", **ONE_STEP))
    data = ShardDataModule(str(rich), window=policy.window, batch_size=4, clip_windows=1)
    batch = next(iter(data.train_dataloader()))
    _, segment, step = batch.origin[0].tolist()
    episode, memory = with_depth(segment, 6), policy.begin(0)

    policy.observe(
        memory, {"primary": episode.images["primary"][step]}, "go", depths={"primary": episode.depths["primary"][step]}
    )

    torch.testing.assert_close(memory.history[-1].frames[-1][0], batch.depths["primary"][0, -1], atol=0, rtol=0)
    assert batch.depths["primary"][0, -1, 0, 0] == pytest.approx(0.5 + 0.01 * step)
    holes = np.where(np.eye(16), 0, 1.0)
    for no_reading in (np.nan, 100.0):
        given = np.where(holes, 1.0, no_reading)
        np.testing.assert_array_equal(*(actions_of(policy, depths={"primary": own}) for own in (holes, given)))
        np.testing.assert_array_equal(decode_depth(encode_depth(given, (16, 16))), holes)
    for depths, message in [
        (None, "Pass depths="),
        ({"primary": np.full((16, 16), 700, np.uint16)}, "floats in metres"),
        ({"primary": np.full((16, 16), 700.0)}, "in metres, from 0 to 65"),
        ({"primary": np.ones((8, 8))}, "one for each pixel"),
    ]:
        with pytest.raises(InputError, match=message):
            actions_of(policy, depths=depths)


def test_an_input_that_no_dataset_has_is_refused(shards, tmp_path):
    with pytest.raises(InputError, match=r"counting has no depth of 'primary'.*--depth"):
        fit(shards, tmp_path, "depth")
    with pytest.raises(InputError, match="depth must be among the cameras"):
        Window(depth=("wrist",))


def test_the_average_is_what_validation_and_export_use_and_it_resumes(rich, tmp_path):
    every = {"checkpoints__every": 1, "checkpoints__keep": 9}
    plain = fit(rich, tmp_path / "plain", trainer__max_steps=4, **every)
    for steps in (1, 4):
        run = fit(rich, tmp_path / "ema", model__ema=0.25, trainer__max_steps=steps, trainer__val_check_interval=2)
        if steps == 1:
            expected = SavedPolicy.read(run).weights["head.output.weight"].clone()
    for step, decay in [(2, 2 / 11), (3, 3 / 12), (4, 0.25)]:
        expected.lerp_(
            SavedPolicy.read(plain / f"checkpoints/step-{step:08d}.ckpt").weights["head.output.weight"], 1 - decay
        )

    torch.testing.assert_close(SavedPolicy.read(run).weights["head.output.weight"], expected, atol=1e-7, rtol=0)
    trained = read_torch_file(run / "checkpoints/last.ckpt")["training_state"]
    torch.testing.assert_close(trained, read_torch_file(plain / "checkpoints/last.ckpt")["state_dict"], atol=0, rtol=0)
    scores = Job("validate", [f"--config={run / 'config.yaml'}"]).validate()["counting"]
    assert pd.read_csv(run / "metrics.csv")["val/loss"].dropna().iloc[-1] == pytest.approx(scores["loss"], rel=1e-6)


def test_an_ensemble_is_the_weighted_mean_of_the_chunks_that_cover_a_step(origin):
    plain, blended = Policy.load(origin, execute=2), Policy.load(origin, execute=2, ensemble=0.5)
    memory, chunks = plain.begin(0), []
    for step in range(10):
        plain.observe(memory, **observation(step))
        chunks += [plain.plan([memory])[0]] if step % 2 == 0 else []

    for step, action in enumerate(actions_of(blended, 10)):
        covering = [n for n in range(step // 2 + 1) if step - 2 * n < 7]
        expected = np.average([chunks[n][step - 2 * n] for n in covering], 0, [2.0**n for n in covering])
        np.testing.assert_allclose(action, expected, atol=1e-5)
    with pytest.raises(InputError, match="overlap"):
        Policy.load(origin, execute=7, ensemble=0.5)


def test_lora_trains_few_weights_resumes_and_merges_to_the_same_actions(rich, origin, tmp_path):
    options = {"data.root": rich, "trainer.default_root_dir": tmp_path / "whole", "init_from": origin}
    job = Job("fit", as_arguments(["tiny", "lora"], options | QUICK | {"model.optimizer.lr": 0.02}))
    job.fit()
    for steps in (3, 8):
        run = fit(
            rich, tmp_path / "parts", "lora", init_from=origin, trainer__max_steps=steps, model__optimizer__lr=0.02
        )
    merged, before = Policy.load(run), SavedPolicy.read(origin).weights
    inputs = torch.randn(3, 2, 3, 64, 64), torch.randn(3, 5, 64), torch.randn(3, 8, 7)

    torch.testing.assert_close(
        merged.network.sample(*inputs), job.module.network.eval().sample(*inputs), atol=1e-5, rtol=0
    )
    assert merged.saved.digest == SavedPolicy.read(tmp_path / "whole").digest
    assert merged.saved.weights.keys() == before.keys()
    change = merged.saved.weights["trunk.blocks.0.qkv.weight"] - before["trunk.blocks.0.qkv.weight"]
    assert 0 < torch.linalg.matrix_rank(change, rtol=1e-4) <= 32
    assert torch.equal(merged.saved.weights["trunk.norm.weight"], before["trunk.norm.weight"])
    with pytest.raises(InputError, match="Give --init_from"):
        fit(rich, tmp_path / "scratch", "lora")


def test_finetune_adapts_the_policys_own_network_to_other_cameras_and_actions(origin, tmp_path):
    episodes = [counting_episode(n, 6, views=("side", "top")) for n in range(3)]
    episodes = [dataclasses.replace(episode, actions=np.tile(episode.actions, 2)) for episode in episodes]
    action = {"names": [f"joint{n}" for n in range(14)], "absolute": True}
    write_shards(tmp_path / "shards", episodes, cameras={"side": [1], "top": [1]}, action=action, name="arms")
    dtp.export(origin, tmp_path / "origin")
    options = {"data.root": tmp_path / "shards", "trainer.default_root_dir": tmp_path / "run", **QUICK}
    options |= {"init_from": tmp_path / "origin", "model.optimizer.lr": 1e-60}
    dtp.fit("finetune", overrides=options | {"trainer.max_steps": 1})
    shutil.rmtree(tmp_path / "origin")

    policy = Policy.load(dtp.fit("finetune", overrides=options | {"trainer.max_steps": 2}))

    old, new = SavedPolicy.read(origin).weights, policy.saved.weights
    assert policy.window == Window(cameras=("side", "top"), image_size=64, state=True, horizon=7)
    assert (policy.saved.step, policy.saved.spec.added_cameras) == (2, ("top",))
    assert torch.equal(new["head.output.weight"][:7], old["head.output.weight"])
    assert torch.equal(new["vision.top.cells.weight"], old["vision.primary.cells.weight"])
    frames = {camera: episodes[0].images[camera][0] for camera in ("side", "top")}
    assert policy.act(frames, "go", [0, 0]).shape == (14,)
    data = ShardDataModule(str(tmp_path / "shards"), window=policy.window, batch_size=4, clip_windows=1)
    actions = next(iter(data.train_dataloader())).actions
    assert torch.equal(actions[:, 0, -1, 1], torch.ones(4)), "past the end, an absolute action holds the last one"
