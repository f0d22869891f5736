import pytest

from dtp.model import Network
from dtp.training.optimizer import OptimizerConfig
from tests.model.test_network import SMALL, WINDOW


def test_the_papers_groups():
    network = Network(SMALL, WINDOW, 5, 4)
    network.vision["primary"].is_backbone = True
    groups = OptimizerConfig().build(network).param_groups
    settings = {parameter: (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]}

    found = {name: settings.get(parameter) for name, parameter in network.named_parameters()}

    assert found["vision.primary.blocks.0.qkv.weight"] == pytest.approx((1e-5, 0.05))
    assert found["vision.primary.blocks.0.mlp_scale"] == pytest.approx((1e-5, 0))
    assert found["trunk.blocks.0.qkv.weight"] == (1e-4, 0.05)
    assert found["qformer.blocks.0.up.bias"] == found["trunk.norm.weight"] == (1e-4, 0)
    assert {name.split(".")[0] for name, setting in found.items() if setting is None} == {"text"}


def test_the_rate_warms_up_decays_and_then_stays():
    config = OptimizerConfig(lr=1, warmup_steps=10, decay_steps=110)

    assert [config.rate(step) for step in (0, 4, 10, 60, 110, 999)] == pytest.approx([0.1, 0.5, 1, 0.505, 0.01, 0.01])
    assert OptimizerConfig().rate(10**6) == 1e-4
