import dataclasses

import pytest
import torch

from datamodules.window import Window
from dtp.model import ClipText, Diffusion, Dinov2, Network, NetworkConfig, QFormerConfig, Randomness, TrunkConfig
from dtp.model.blocks import tune_blocks
from dtp.model.text import Text

CPU = torch.device("cpu")
WINDOW = Window(cameras=("primary", "wrist"), image_size=28, horizon=3, state=True)
SMALL = NetworkConfig(
    text=ClipText(pretrained=None, width=16, layers=1, heads=2),
    vision=Dinov2(pretrained=None, width=24, layers=2, heads=2),
    qformer=QFormerConfig(queries=3, layers=2, heads=2),
    trunk=TrunkConfig(width=32, layers=2, heads=2, hidden=48),
    head=Diffusion(steps=2, prediction="action"),
)


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = Network(SMALL, WINDOW, action_size=5, state_size=4)
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # FiLM and the state's layer start at zero.
    return network.eval()


def clips(count, frames, device=CPU):
    images = {camera: torch.randn(count, frames, 3, 28, 28, device=device) for camera in WINDOW.cameras}
    return images, torch.randn(count, frames, 4, device=device)


def loss_of(network, images, state, actions):
    prefix = network.prefix(images, network.read_text(["go", "go to the left"], actions.device), state)
    return network.head.loss(network.trunk, prefix, actions, Randomness(0, actions.device)).mean()


def test_the_published_network_has_the_published_sizes():
    with torch.device("meta"):
        parts = {"text": ClipText().build(), "vision": Dinov2().build(224, 768)}
    config = dataclasses.replace(NetworkConfig(), text=ClipText(layers=1), vision=Dinov2(layers=1))
    network = Network(config, Window(), 7)

    def count(*modules):
        return sum(parameter.numel() for module in modules for parameter in module.parameters())

    assert count(parts["text"]) == 123_060_480
    assert count(parts["vision"]) == 85_727_232
    assert count(network.qformer) == 42_539_520
    assert count(network.trunk, network.head) == 84_959_232
    assert count(network) == count(network.text, network.vision, network.qformer, network.trunk, network.head)


def test_windows_that_share_frames_and_text_equal_windows_computed_alone(network):
    (images, state), noise = clips(2, 4), torch.randn(6, 4, 5)
    instructions = ["go", "go to the left of the cup"]

    together = network.sample_after(network.prefix(images, network.read_text(instructions, CPU), state), noise)

    for row, (clip, start) in enumerate((clip, start) for clip in range(2) for start in range(3)):
        own = {camera: frames[clip : clip + 1, start : start + 2] for camera, frames in images.items()}
        states = network.read_text([instructions[clip]], CPU).states
        alone = network.sample(own, states, noise[row : row + 1], state=state[clip : clip + 1, start : start + 2])
        torch.testing.assert_close(together[row : row + 1], alone)


def test_draws_behind_one_prefix_equal_draws_made_alone(network):
    images, state = clips(2, 2)
    prefix = network.prefix(images, network.read_text(["go", "stay"], CPU), state)
    noisy, timesteps = torch.randn(2, 3, 4, 5), torch.randint(100, (2, 3))

    together = network.head.predictor(network.trunk, prefix, 3, 4)(noisy, timesteps)

    for draw in range(3):
        alone = network.head.predictor(network.trunk, prefix, 1, 4)(noisy[:, draw, None], timesteps[:, draw, None])
        torch.testing.assert_close(together[:, draw], alone[:, 0])


def test_whatever_fills_the_text_padding_changes_nothing(network):
    (images, state), noise, states = clips(1, 2), torch.randn(1, 4, 5), torch.randn(1, 20, 16)

    padded = network.sample(images, states, noise, text_valid=(torch.arange(20) < 6)[None], state=state)

    torch.testing.assert_close(padded, network.sample(images, states[:, :6], noise, state=state))
    assert not torch.allclose(padded, network.sample(images, states, noise, state=state), atol=1e-3)


def test_recomputation_gives_the_same_gradients_with_dropout_on(network):
    inputs, gradients = (*clips(2, 3), torch.randn(4, 4, 5)), []
    for recompute in (False, True):
        tune_blocks(network.train(), recompute=recompute)
        torch.manual_seed(1)
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        gradients.append(
            torch.autograd.grad(loss_of(network, *inputs), trained)
        )  # Fails if any is unused, as DDP would.

    torch.testing.assert_close(*gradients)


def test_blocks_trace_whole_and_once_for_all_layers(network, monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, example):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=backend, **options))
    inputs = (*clips(2, 3), torch.randn(4, 4, 5))
    with torch.autocast("cpu", torch.bfloat16):
        torch.manual_seed(1)
        eager = loss_of(network.train(), *inputs)
        tune_blocks(network, compiled=True, recompute=True)
        torch.manual_seed(1)
        traced = loss_of(network, *inputs)
    traced.backward()

    torch.testing.assert_close(traced, eager)
    depth = dataclasses.replace(SMALL.vision, layers=6), dataclasses.replace(SMALL.trunk, layers=6)
    deeper = Network(dataclasses.replace(SMALL, vision=depth[0], trunk=depth[1]), WINDOW, 5, 4)
    tune_blocks(deeper, compiled=True, recompute=True)
    graphs.clear()
    with torch.autocast("cpu", torch.bfloat16):
        loss_of(deeper, *inputs)
    assert len(graphs) < 4  # Its 24 block calls reuse the graphs of the shallow network.


def test_sampling_never_reads_a_value_back_from_the_device(network):
    """Tensors on the meta device have no values, so anything that would break a CUDA graph fails here."""
    meta = torch.device("meta")
    images, state = clips(1, 2, meta)
    text = Text(torch.zeros(1, 5, 16, device=meta), torch.ones(1, 5, dtype=torch.bool, device=meta))

    sampled = network.to(meta).sample_after(network.prefix(images, text, state), torch.zeros(1, 4, 5, device=meta))

    assert sampled.shape == (1, 3, 5)


def test_random_numbers_do_not_depend_on_how_the_clips_are_split():
    whole = Randomness(3, CPU, count=6, total=6).normal(12, 5)

    parts = [Randomness(3, CPU, first=first, count=2, total=6).normal(4, 5) for first in (0, 2, 4)]

    assert torch.equal(torch.cat(parts), whole)
    assert len(whole.unique()) == 60
