import io
import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from dtp.configs import find_config
from PIL import Image
from scipy.spatial.transform import Rotation
from tensorflow_datasets.core import features

from datamodules import InputError, convert, load_recipe, read_episodes
from datamodules.images import decode
from datamodules.recipes import transforms
from datamodules.recipes.table import built_in_recipes
from tests.conftest import fit, shared
from tests.generated import bridge_schema, flat_image, make_schema, random_episode, tensor, write_rlds

EXPECTED = json.loads((Path(__file__).parents[1] / "data" / "synthetic_actions.json").read_text())
WRAPPED = ("bridge_orig", "bridge_oxe", "nyu_franka_play_dataset_converted_externally_to_rlds")
SCHEMA_FOLDERS = {"bridge_oxe": "bridge", "libero_10_no_noops": "libero_no_noops"}


def expected_actions(name):
    """The authors' actions, with the fixes that docs/recipes.md lists."""
    actions = np.array(EXPECTED[name]["action"])
    if name in WRAPPED:
        actions[:, 3:6] = (actions[:, 3:6] + np.pi) % (2 * np.pi) - np.pi
    if name == "toto":
        matrices = Rotation.from_euler("xyz", actions[:, 3:6]).as_matrix()
        turns = Rotation.from_matrix(matrices[1:] @ matrices[:-1].transpose(0, 2, 1)).as_euler("xyz")
        actions = np.hstack([np.diff(actions[:, :3], axis=0), turns, actions[:-1, 6:]])
    return actions


@pytest.mark.parametrize("name", EXPECTED)
def test_actions_equal_the_authors_apart_from_the_listed_fixes(name):
    actions = load_recipe(name).actions(EXPECTED[name]["raw"])

    assert actions.dtype == np.float32
    np.testing.assert_allclose(actions, expected_actions(name), atol=1e-5)


def test_every_published_schema_is_recognised_converts_and_trains_in_the_papers_mixture(tmp_path):
    for name in EXPECTED:
        declared = SCHEMA_FOLDERS.get(name, name)
        folders = (
            [shared("open-x/rlds/bridge_dataset/1.0.0")]
            if name == "bridge_orig"
            else shared("open-x/schemas").glob(f"*/{declared}")
        )
        (schema,) = [features.FeatureConnector.from_config(str(folder)) for folder in folders]
        episodes = [random_episode(schema, 8, seed, **EXPECTED[name]["raw"]) for seed in range(2)]
        is_named = load_recipe(name).common_schema
        source = write_rlds(tmp_path / "rlds" / name, schema, {"train": [episodes]}, name if is_named else "anonymous")

        shards = convert(source, tmp_path / "shards" / name, workers=1)

        episode = next(read_episodes(shards.location))
        assert shards.conventions.name == name
        assert episode.instruction == ("move the cüp" if name == "language_table" else "move the cup")
        np.testing.assert_allclose(episode.actions, expected_actions(name), atol=1e-5, err_msg=name)
        red, _, blue = episode.images["primary"].mean((0, 1, 2))
        assert (red < blue) == ("hydra" in name or "fanuc" in name)
    table = yaml.safe_load(find_config("oxe").read_text())["data"]["mixture"]
    run = fit(tmp_path / "shards", tmp_path / "run", data__mixture=table, data__window__state=True)
    header = (run / "metrics.csv").read_text().splitlines()[0].split(",")
    assert len(table) == 15
    assert {f"val/action_error/{name}" for name in table} <= set(header)


def test_gripper_rules_on_hand_computed_cases():
    def apply(transform, values):
        return transform(np.array(values, float)[:, None])[:, 0].tolist()

    assert apply(transforms.latch, [0, 0.05, 1, 0, -1, np.float32(0.1)]) == [1, 1, 0, 0, 1, 1]
    assert apply(transforms.latch, [0, -1, 0]) == [0, 1, 1]
    assert apply(transforms.latch, [0, 0]) == [1, 1]
    assert apply(transforms.binarise, [1, 0.6, 0.3, 0, 0.5, 0.99, 0.7, 0.4]) == [1, 0, 0, 0, 1, 1, 0.4, 0.4]


def test_the_panda_rests_where_it_should():
    pose = transforms.panda_pose(np.radians([[0, -45, 0, -135, 0, 90, 45]]))

    np.testing.assert_allclose(pose[0, :3], [0.3069, 0, 0.5903], atol=1e-4)


def test_an_angle_that_crosses_pi_is_a_small_turn():
    state = np.zeros((3, 7))
    state[:, 5] = [0, 3.1, -3.1]

    actions = load_recipe("bridge_orig").actions({"observation/state": state, "action": np.ones((3, 7))})

    assert actions[0, 5] == pytest.approx(2 * np.pi - 6.2, abs=1e-6)


def hydra(folder, size):
    images = {f"observation/{name}": features.Image(shape=(*size, 3)) for name in ("image", "wrist_image")}
    schema = make_schema(
        {"action": tensor(7), "observation/state": tensor(27), "language_instruction": features.Text(), **images}
    )
    episode = random_episode(schema, 2, 0, **{"observation/image": [flat_image(size, (250, 0, 0), "PNG")] * 2})
    return write_rlds(folder, schema, {"train": [[episode]]}, "anything")


@pytest.mark.parametrize(
    ("size", "stored", "channel", "resize"),
    [((240, 320), (168, 224), 2, "pad"), ((256, 256), (224, 224), 0, "stretch")],
)
def test_a_resized_copy_is_not_flipped_again_and_is_known_to_be_stretched(tmp_path, size, stored, channel, resize):
    shards = convert(hydra(tmp_path / "rlds", size), tmp_path / "shards")

    frames = next(read_episodes(shards.location)).images["primary"]
    assert (frames.shape[1:3], frames[0, 0, 0].argmax(), shards.conventions.resize) == (stored, channel, resize)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L"])
def test_any_kind_of_png_decodes_to_rgb(mode):
    picture, stream = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(4, 5, 3) * 4).convert(mode), io.BytesIO()
    picture.save(stream, "PNG")

    np.testing.assert_array_equal(decode(stream.getvalue()), np.array(picture.convert("RGB")))
    with pytest.raises(ValueError, match="not a whole"):
        decode(stream.getvalue()[:-25])


def test_a_copy_of_unknown_colour_order_is_refused_with_a_recipe_that_works(tmp_path):
    source = hydra(tmp_path / "rlds", (100, 100))
    with pytest.raises(InputError, match="colours may have been corrected") as refusal:
        convert(source, tmp_path / "shards")
    (tmp_path / "copy.yaml").write_text(str(refusal.value).splitlines()[-1])

    convert(source, tmp_path / "shards", recipe=tmp_path / "copy.yaml")

    assert next(read_episodes(tmp_path / "shards")).images["primary"][0, 0, 0].argmax() == 0


def test_failed_episodes_of_kuka_and_droid_are_left_out(tmp_path):
    image = features.Image(shape=(16, 16, 3))
    steps = {
        "action/world_vector": tensor(3),
        "action/rotation_delta": tensor(3),
        "action/gripper_closedness_action": tensor(1),
    }
    steps |= {"observation/image": image, "observation/natural_language_instruction": features.Text()}
    steps |= {
        "observation/gripper_closed": tensor(1, encoding="zlib"),
        "observation/clip_function_input/base_pose_tool_reached": tensor(7, encoding="zlib"),
    }
    kuka = make_schema(steps, success=np.bool_)
    steps = {f"observation/{name}_left": image for name in ("exterior_image_1", "exterior_image_2", "wrist_image")}
    for group in ("action_dict", "observation"):
        steps |= {
            f"{group}/cartesian_position": tensor(6, np.float64),
            f"{group}/gripper_position": tensor(1, np.float64),
        }
    droid = make_schema(
        steps | {"language_instruction": features.Text()}, episode_metadata={"file_path": features.Text()}
    )
    outcomes = [
        (kuka, [{"success": flag} for flag in (True, False, False)]),
        (
            droid,
            [{"episode_metadata": {"file_path": f"/lab/{word}/1.h5"}} for word in ("success", "failure", "failure")],
        ),
    ]
    for number, (schema, marks) in enumerate(outcomes):
        episodes = [random_episode(schema, 5, 0) | mark for mark in marks]

        shards = convert(
            write_rlds(tmp_path / f"rlds{number}", schema, {"train": [episodes]}), tmp_path / f"shards{number}"
        )

        assert (shards.contents.training.episodes, shards.contents.dropped) == (1, {"failed": 2})
        first = episodes[0]["steps"][0]["observation"]
        pose = first.get("cartesian_position", first.get("clip_function_input/base_pose_tool_reached"))
        np.testing.assert_allclose(next(read_episodes(shards.location)).state[0, :-1], pose, rtol=1e-6)


@pytest.mark.parametrize("width", [7, 9])
def test_an_unknown_or_common_schema_prints_its_fields_and_a_recipe_to_complete(tmp_path, width):
    steps = {"action": tensor(width), "observation/state": tensor(7), "language_instruction": features.Text()}
    schema = make_schema(steps | {"observation/image": features.Image(shape=(16, 16, 3))})
    source = write_rlds(tmp_path / "rlds", schema, {"train": [[random_episode(schema, 4, 0)]]}, "my_arm")
    with pytest.raises(InputError, match=rf"steps/action: float32 \[{width}\]") as refusal:
        convert(source, tmp_path / "shards")
    draft = str(refusal.value).split("--recipe FILE:\n\n")[1].replace("GIVE THE RATE", "1e1")
    (tmp_path / "mine.yaml").write_bytes(draft.replace("\n", "\r\n").encode("utf-8-sig"))

    shards = convert(source, tmp_path / "shards", recipe=tmp_path / "mine.yaml")

    assert (shards.conventions.name, shards.conventions.control_hz) == ("my_arm", 10)
    assert next(read_episodes(shards.location)).actions.shape == (4, width)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{base: kuka, instructon: x}", "instructon: unknown key. Did you mean 'instruction'"),
        ("{base: kuka, action: [{key: a, apply: lach}]}", "Did you mean 'latch'"),
        ("{base: kuka, action: [{key: a, apply: difference}]}", "needs `ahead: 1`"),
        ("{base: kukka}", "Did you mean 'kuka'"),
        ("[", "not valid YAML"),
        ("3", "must hold one entry"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, entry, message):
    (tmp_path / "mine.yaml").write_text(f"mine: {entry}")

    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("action: [{key: action, apply: [difference], ahead: 1}]", "a gripper must run from 0"),
        ("drop: [{reason: failed, key: success, equals: 'false'}]", r"reads success \(text\)"),
        ("action: [{key: action, columns: [9]}]", r"columns \[9\] of action, which has 7"),
    ],
)
def test_a_recipe_that_would_give_wrong_data_is_refused_before_any_work(tmp_path, changes, message):
    schema = features.FeaturesDict({"steps": bridge_schema()["steps"], "success": np.bool_})
    source = write_rlds(tmp_path / "rlds", schema, {"train": [[random_episode(schema, 9, 0)]]})
    (tmp_path / "mine.yaml").write_text(f"mine: {{base: bridge_orig, {changes}}}")

    with pytest.raises(InputError, match=message):
        convert(source, tmp_path / "shards", recipe=tmp_path / "mine.yaml")
    assert not (tmp_path / "shards").exists()


def test_every_recipe_has_its_own_public_location_and_names():
    recipes = built_in_recipes().values()
    names = [name for recipe in recipes for name in (recipe.name, *recipe.aliases)]

    assert len({recipe.url for recipe in recipes} - {None}) == len(recipes)
    assert len(set(names)) == len(names)
