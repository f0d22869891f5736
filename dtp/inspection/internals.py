"""Inside the network at one step: where the Q-Former looked, and the way from noise to actions."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from datamodules.errors import InputError
from dtp.inspection.figures import Figure
from dtp.model import Network
from dtp.model.blocks import split_heads
from dtp.model.diffusion import DiffusionHead
from dtp.model.interfaces import VisionEncoder
from dtp.model.text import Text
from dtp.policy.policy import Memory, Policy


def _plain(policy: Policy, memory: Memory) -> tuple[Network, dict[str, Tensor], Text, Tensor]:
    """A copy of the network on the CPU, where hooks fire as they would not in a CUDA graph, and its inputs."""
    network = policy.saved.network(policy.config).eval()
    frames = zip(*(step.frames for step in memory.history), strict=True)
    pixels = [network.normalise_images(torch.cat(own).permute(0, 3, 1, 2) / 255)[None] for own in frames]
    state = torch.from_numpy(np.stack([step.state for step in memory.history]))[None]
    text = network.read_text([memory.instruction], torch.device("cpu"))
    return network, dict(zip(policy.window.cameras, pixels, strict=True)), text, state


@torch.no_grad()
def attention_maps(policy: Policy, memory: Memory) -> dict[str, Float[np.ndarray, "row column"]]:
    """The cross-attention on the latest frames, averaged over layers, heads and queries. All cameras' add up to 1."""
    network, images, text, state = _plain(policy, memory)
    latest, outputs = {camera: frames[:, -1] for camera, frames in images.items()}, list[Tensor]()
    projections = [
        module for name, module in network.qformer.named_modules() if name.endswith((".query", ".key_value"))
    ]
    for module in projections:
        module.register_forward_hook(lambda _, __, output: outputs.append(output))
    network.frame_tokens(latest, text.summary(), state[:, -1])
    heads, layers = policy.config.qformer.heads, []
    for queries, keys_and_values in zip(outputs[::2], outputs[1::2], strict=True):
        (query,), (key, _) = split_heads(queries, 1, heads), split_heads(keys_and_values, 2, heads)
        layers.append((query @ key.mT / query.shape[-1] ** 0.5).softmax(-1).mean((1, 2)))
    maps = {}
    for camera, weights in zip(latest, torch.stack(layers).mean(0).chunk(len(latest), 1), strict=True):
        encoder = network.vision[camera]
        assert isinstance(encoder, VisionEncoder)
        maps[camera] = encoder.locate(weights, latest[camera], text.summary())[0].numpy()
    return maps


@torch.no_grad()
def denoising_path(policy: Policy, memory: Memory) -> Float[np.ndarray, "steps+1 horizon action"]:
    """In normalised units, from the noise to the actions."""
    network, images, text, state = _plain(policy, memory)
    if not isinstance(network.head, DiffusionHead):
        raise InputError(f"The head {type(network.head).__name__} does not denoise.")
    path, horizon = [], policy.window.horizon
    network.head.embed.register_forward_pre_hook(lambda _, inputs: path.append(inputs[0][0, 0, -horizon:]))
    actions = network.sample_after(
        network.prefix(images, text, state), torch.from_numpy(policy.draw_noise(memory))[None]
    )
    return torch.stack([*path, actions[0]]).numpy()


def attention_figure(policy: Policy, memory: Memory) -> Figure:
    maps = attention_maps(policy, memory)
    figure = Figure(6.4 * len(maps), 3.5)
    panels = figure.subplots(1, 2 * len(maps)).reshape(-1, 2)
    for (plain, overlaid), (camera, weights), frame in zip(
        panels, maps.items(), memory.history[-1].frames, strict=True
    ):
        for axes in (plain, overlaid):
            axes.imshow(frame[0].numpy(), extent=(0, 1, 1, 0))
            axes.set_axis_off()
        overlaid.imshow(weights, cmap="inferno", alpha=0.7, vmin=0, extent=(0, 1, 1, 0), interpolation="bilinear")
        plain.set_title(f"{camera}, as the policy saw it", fontsize=9)
        overlaid.set_title(f"{weights.sum():.0%} of the attention", fontsize=9)
    return figure


def denoising_figure(policy: Policy, memory: Memory) -> Figure:
    path, names = denoising_path(policy, memory), policy.conventions.action.names
    figure = Figure(1.6 * len(names), 2.6)
    for axes, name, values in zip(
        figure.subplots(1, len(names), sharey=True, squeeze=False)[0], names, path.T, strict=True
    ):
        axes.plot(values.T, linewidth=1, marker=".")
        axes.set_title(name, fontsize=9)
    figure.supxlabel("denoising step (a line for each action of the chunk)", fontsize=9)
    figure.supylabel("normalised action", fontsize=9)
    return figure
