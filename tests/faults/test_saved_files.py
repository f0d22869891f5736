"""Files as editors save them, and paths as people type them: each works, or its cause is named."""

import codecs
import json
import shutil

import pytest

import dtp
import rl_finetune
from datamodules import InputError, convert, load_recipe
from datamodules.folder import MANIFEST
from datamodules.normalise import Statistics, read_published_statistics
from datamodules.shards.reader import Shards
from dtp.cli.main import main
from dtp.inspection.describe import describe
from dtp.policy.saved import SavedPolicy
from dtp.training.config import TrainingConfig, as_arguments
from rl_finetune.cli import main as rl_main
from rl_finetune.config import FitConfig
from rl_finetune.envs.meshes import _read_description
from tests.conftest import QUICK
from tests.generated import write_bridge
from tests.rl_finetune.conftest import QUICK as RL_QUICK
from tests.rl_finetune.conftest import fit as rl_fit

EDITORS = {
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
}
YAML_FILES = {
    "recipe": (
        "mine:\n  base: bridge_orig\n  robot: bras à café\n  control_hz: 1e-4\n",
        lambda path: load_recipe(path).control_hz,
    ),
    "config": (
        "# à café\nmodel:\n  optimizer:\n    lr: 1e-4\ndata: {root: here}\n",
        lambda path: TrainingConfig("fit", ["--config=tiny", f"--config={path}"]).model.optimizer_config.lr,
    ),
    "RL config": (
        "# à café\nlearning:\n  lr: 1e-4\n",
        lambda path: FitConfig(["--config=simple", f"--config={path}"]).settings.learning.lr,
    ),
    "objects": ("# à café\ndefaults:\n  mass: 1e-4\n", lambda path: _read_description(path).defaults.mass),
    "sweep": (
        "# à café\ntasks: [simple]\nalgorithms: [hacman]\nvary:\n  learning.lr: [1e-4]\n",
        lambda path: rl_main(["sweep", str(path), "--out", str(path.parent / "sweep"), "--dry-run"]),
    ),
}
MISTAKES = {
    "given twice.*at line": lambda text: (text + text).encode(),
    "Indent with spaces": lambda text: text.replace("\n  ", "\n\t").encode(),
    r"not UTF-8 text, at line \d": lambda text: text.encode("cp1252"),
}


@pytest.mark.parametrize("editor", EDITORS)
@pytest.mark.parametrize("kind", ["recipe", "config", "RL config", "objects"])
def test_yaml_from_any_editor_means_the_same(kind, editor, tmp_path):
    (text, read), path = YAML_FILES[kind], tmp_path / "mon fichier é.yaml"
    path.write_bytes(EDITORS[editor](text))

    assert read(path) == 1e-4


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.parametrize("kind", YAML_FILES)
def test_a_mistake_in_yaml_is_named_with_its_file(kind, message, tmp_path):
    (text, read), path = YAML_FILES[kind], tmp_path / "mine.yaml"
    path.write_bytes(MISTAKES[message](text))

    with pytest.raises(InputError, match=rf"(?s)mine\.yaml.*{message}"):
        read(path)


def test_an_empty_config_changes_nothing_and_a_list_is_no_config(tmp_path):
    (tmp_path / "empty.yaml").write_text("# learning: {lr: 1}\n")
    (tmp_path / "list.yaml").write_text("- learning\n")

    assert FitConfig([f"--config={tmp_path}/empty.yaml"]).settings == FitConfig([]).settings
    with pytest.raises(InputError, match="must hold keys"):
        FitConfig([f"--config={tmp_path}/list.yaml"])


def test_a_config_finds_its_parts_beside_itself(tmp_path):
    (tmp_path / "main.yaml").write_text("learning: part.yaml\n")
    (tmp_path / "part.yaml").write_text("lr: 0.5\n")

    assert FitConfig([f"--config={tmp_path}/main.yaml"]).settings.learning.lr == 0.5


@pytest.mark.parametrize("editor", EDITORS)
def test_json_from_any_editor_means_the_same(editor, tmp_path):
    source = write_bridge(tmp_path / "rlds", files=1)
    clean = convert(source, tmp_path / "clean", workers=1)
    statistics = dict.fromkeys(Statistics.model_fields, (1e-4,))
    (tmp_path / "statistics.json").write_text(json.dumps({"arm": {"action": statistics}}))
    for path in [*source.glob("*.json"), tmp_path / "clean" / MANIFEST, tmp_path / "statistics.json"]:
        path.write_bytes(EDITORS[editor](json.dumps(json.loads(path.read_bytes()), indent="\t")))

    assert convert(source, tmp_path / "saved", workers=1).contents == clean.contents
    assert Shards.open(tmp_path / "clean").contents == clean.contents
    assert read_published_statistics(tmp_path / "statistics.json") == {"arm": Statistics(**statistics)}


def test_a_json_key_with_two_values_is_named(tmp_path):
    (tmp_path / "statistics.json").write_text('{"arm": 1, "arm": 2}')

    with pytest.raises(InputError, match="'arm' is given twice"):
        read_published_statistics(tmp_path / "statistics.json")


def test_a_folder_one_level_off_is_pointed_out(shards, run, tmp_path):
    shutil.copytree(run, tmp_path / "runs" / "a", symlinks=True)
    dtp.export(run, tmp_path / "policy")

    for given, meant in [
        ("runs", "runs/a"),
        ("runs/a/checkpoints", "runs/a"),
        ("policy/weights.safetensors", "policy"),
    ]:
        with pytest.raises(InputError, match=rf"(Did you mean|Give its folder:) {tmp_path}/{meant}\??$"):
            SavedPolicy.read(tmp_path / given)
    with pytest.raises(InputError, match=rf"Did you mean {shards}\?"):
        main(["verify", str(shards / "index" / "catalogue.npz")])
    assert TrainingConfig("fit", [f"--config={run}"]).config.trainer.default_root_dir == str(run)


def test_describe_knows_the_folders_of_dtp_rl(tmp_path):
    run = rl_fit(tmp_path / "runs" / "a", trainer__max_steps=16, evaluation__episodes=0)
    summary = rl_finetune.evaluate(run, tmp_path / "scores", episodes=2)

    assert {"step: 16", "algorithm: diff-hysac"} <= set(describe(run).text.splitlines())
    assert describe(tmp_path / "scores").facts["mean_return"] == summary["mean_return"]
    with pytest.raises(InputError, match=rf"Did you mean {run}\?"):
        describe(tmp_path / "runs")


def test_a_sweep_does_not_drop_one_of_two_tasks_with_one_name(tmp_path):
    with pytest.raises(InputError, match="would share a folder"):
        rl_main(["sweep", "small", f"--out={tmp_path}", "--dry-run", "--tasks", "simple", "mine/simple.yaml"])


def test_an_empty_path_is_not_the_working_folder(run):
    with pytest.raises(InputError, match="A path is empty"):
        main(["export", str(run), "--out="])


@pytest.mark.slow
def test_every_command_takes_a_tilde_that_the_shell_left_and_odd_names(tmp_path, monkeypatch):
    """A shell expands no `~` after an equals sign."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path))
    at, home = "~/mes données #1: [é]", tmp_path / "mes données #1: [é]"
    write_bridge(home / "rlds", files=1)
    (home / "recipe.yaml").write_text("mine: {base: bridge_orig}")
    (home / "config.yaml").write_text("seed_everything: 1")
    fit = [*as_arguments(["tiny", f"{at}/config.yaml"], QUICK), f"--data.root={at}/shards"]
    quick = as_arguments(["simple", f"{at}/config.yaml"], RL_QUICK | {"trainer.pretraining_steps": 8})
    counting, into = "tests.faults.benchmarks.Counting", "--trainer.default_root_dir"

    for words in [
        ["convert", f"{at}/rlds", f"--recipe={at}/recipe.yaml", f"--out={at}/converted", "--workers=1"],
        ["collect", counting, "--episodes=20", f"--out={at}/shards", "--workers=1"],
        ["verify", f"{at}/shards", "--workers=1"],
        ["describe", f"{at}/shards", f"--sheet={at}/sheet.png", f"--config={at}/config.yaml"],
        ["fit", *fit, f"{into}={at}/run"],
        ["fit", f"--config={at}/run/config.yaml", "--trainer.max_steps=9"],
        ["fit", *fit, f"{into}={at}/run", "--trainer.max_steps=10", f"--ckpt_path={at}/run/checkpoints/last.ckpt"],
        ["validate", f"{at}/run"],
        ["export", f"{at}/run", f"--out={at}/policy"],
        ["prepare", *fit, f"--init_from={at}/policy"],
        ["eval", counting, f"--policy={at}/policy", "--episodes=2", "--workers=1", f"--out={at}/results"],
        ["report", f"{at}/results", f"--out={at}/report.html", "--trust", "--workers=1"],
    ]:
        main(words)
    for words in [
        ["collect", "--config=simple", "--episodes=2", f"--out={at}/shown"],
        ["pretrain", *quick, f"--demonstrations={at}/shown", f"{into}={at}/pretrained"],
        ["fit", *quick, f"--init_from={at}/pretrained", f"{into}={at}/tuned"],
        ["eval", f"{at}/tuned", "--episodes=2", f"--out={at}/scores"],
        ["plot", f"{at}/tuned", f"--out={at}/curves.png"],
    ]:
        rl_main(words)

    assert list((tmp_path / "work").iterdir()) == []
    assert {"sheet.png", "report.html", "curves.png"} <= {path.name for path in home.iterdir()}
    assert dtp.Policy.load(f"{at}/policy", device="cpu").saved.step == 10
