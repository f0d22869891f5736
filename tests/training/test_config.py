import pytest

from datamodules import InputError
from dtp.model import Convolutional, Diffusion, NetworkConfig
from dtp.training.config import TrainingConfig


def parse(*arguments):
    return TrainingConfig("fit", ["--data.root", "anywhere", *map(str, arguments)])


def test_oxe_is_the_published_network_and_paper_turns_the_shortcuts_off():
    oxe, paper = parse("--config", "oxe"), parse("--config", "oxe", "--config", "paper")

    assert oxe.model.network_config == NetworkConfig()
    assert paper.model.network_config == NetworkConfig(read_text_padding=True, head=Diffusion(draws=1))
    assert (oxe.datamodule.clip_windows, paper.datamodule.clip_windows) == (4, 1)
    assert [oxe.datamodule.accumulation(processes) for processes in (1, 8, 32, 256)] == [32, 4, 1, 1]


def test_overlays_merge_and_overrides_win_wherever_they_stand(tmp_path):
    (tmp_path / "my overlay é.yaml").write_bytes("model:\r\n  optimizer: {lr: 1e-4}\r\n".encode("utf-8-sig"))

    config = parse(
        "--data.batch_size", 8, "--config", "tiny", "--config=paper", "--config", tmp_path / "my overlay é.yaml"
    )

    assert (config.datamodule.batch_size, config.model.optimizer_config.lr) == (8, 1e-4)
    assert (config.model.network_config.head.prediction, config.model.network_config.head.draws) == ("action", 1)


def test_a_replaced_part_does_not_inherit_the_default_parts_sizes():
    assert parse("--model.network.vision", "Convolutional").model.network_config.vision == Convolutional()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data.batchsize", 4], "Did you mean 'data.batch_size'"),
        (["--model.network.head.drws=4"], "Did you mean 'draws'"),
        (["--model.network.head", "Difusion"], "Did you mean 'Diffusion'"),
        (["--config", "tinny"], "Did you mean 'tiny'"),
        (["--data.batch_size", 6, "--data.clip_windows", 4], r"multiple of data\.clip_windows"),
        (["--model.network.trunk.width", 100], "multiple of twice its heads"),
        (["--seed_everything", "true"], "so that the run can resume"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        parse(*arguments)


def test_a_mistyped_key_in_a_file_gets_a_suggestion(tmp_path):
    (tmp_path / "mine.yaml").write_text("model: {optimiser: {lr: 0.1}}")

    with pytest.raises(InputError, match=r"Did you mean 'model\.optimizer\.lr'"):
        parse("--config", tmp_path / "mine.yaml")


def test_calvin_plus_is_calvin_with_three_inputs_and_no_clips():
    stacked = parse(*(f"--config={name}" for name in ("calvin", "wrist", "state", "depth")), "--data.clip_windows=1")
    plus = parse("--config=calvin-plus")

    for key in ("data", "model", "trainer", "from_scratch"):
        assert plus.config[key] == stacked.config[key]
