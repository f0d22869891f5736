"""Inside the network at one step: where the Q-Former looked, and the way from noise to actions."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from datamodules.errors import InputError
from dtp.inspection.figures import Figure
from dtp.model import Network
from dtp.model.blocks import split_heads
from dtp.model.denoising import DenoisingHead
from dtp.model.interfaces import VisionEncoder
from dtp.model.network import depth_features
from dtp.model.text import Text
from dtp.policy.engine import network_inputs
from dtp.policy.policy import Memory, Policy, Step


class _Plain(NamedTuple):
    """A copy of the network on the CPU, where hooks fire as they would not in a CUDA graph, and its inputs."""

    network: Network
    images: dict[str, Float[Tensor, "1 frame 3 size size"]]
    text: Text
    state: Float[Tensor, "1 frame state"] | None
    depths: dict[str, Float[Tensor, "1 frame size size"]]

    @classmethod
    def of(cls, policy: Policy, steps: Sequence[Step], instruction: str) -> Self:
        network = policy.saved.network(policy.config).eval()
        frames = [torch.cat(own) for own in zip(*(step.frames for step in steps), strict=True)]
        images, depths = (
            {camera: own[None] for camera, own in group.items()}
            for group in network_inputs(network, policy.window, frames)
        )
        state = torch.from_numpy(np.stack([step.state for step in steps]))[None] if policy.window.state else None
        return cls(network, images, network.read_text([instruction], torch.device("cpu")), state, depths)


@torch.no_grad()
def attention_maps(policy: Policy, memory: Memory) -> dict[str, Float[np.ndarray, "row column"]]:
    """The cross-attention on the latest frames, averaged over layers, heads and queries.

    The maps of the cameras that were trained together add up to 1, and so does that of each camera added later.
    """
    network, images, text, state, depths = _Plain.of(policy, [memory.history[-1]], memory.instruction)
    images, depths = ({camera: own[0] for camera, own in group.items()} for group in (images, depths))
    queries, keys, heads = list[Tensor](), list[Tensor](), policy.config.qformer.heads
    for name, module in network.qformer.named_modules():
        if name.endswith(".query"):
            module.register_forward_hook(lambda _, __, output: queries.append(split_heads(output, 1, heads)[0]))
        elif name.endswith(".key_value"):
            module.register_forward_hook(lambda _, __, output: keys.append(split_heads(output, 2, heads)[0]))
    network.frame_tokens(images, text.summary(), None if state is None else state[0], depths)
    groups, maps = list(network.camera_groups(images).values()), {}
    for place, cameras in enumerate(groups):
        query, key = torch.cat(queries), torch.cat(keys[place :: len(groups)])
        attention = (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1).mean((0, 1, 2))[None]
        for camera, weights in zip(cameras, attention.chunk(len(cameras), 1), strict=True):
            encoder = network.vision[camera]
            assert isinstance(encoder, VisionEncoder)
            depth = {"depth": depth_features(depths[camera])} if camera in depths else {}
            maps[camera] = encoder.locate(weights, images[camera], text.summary(), **depth)[0].numpy()
    return {camera: maps[camera] for camera in images}


@torch.no_grad()
def denoising_path(policy: Policy, memory: Memory) -> Float[np.ndarray, "steps+1 horizon action"]:
    """In normalised units, from the noise to the actions."""
    network, images, text, state, depths = _Plain.of(policy, memory.history, memory.instruction)
    if not isinstance(network.head, DenoisingHead):
        raise InputError(f"The head {type(network.head).__name__} does not denoise.")
    path, horizon = [], policy.window.horizon
    network.head.embed.register_forward_pre_hook(lambda _, inputs: path.append(inputs[0][0, 0, -horizon:]))
    actions = network.sample_after(
        network.prefix(images, text, state, depths), torch.from_numpy(policy.draw_noise(memory))[None]
    )
    return torch.stack([*path, actions[0]]).numpy()


def attention_figure(policy: Policy, memory: Memory) -> Figure:
    maps = attention_maps(policy, memory)
    figure = Figure(6.4 * len(maps), 3.5)
    panels = figure.subplots(1, 2 * len(maps)).reshape(-1, 2)
    for (plain, overlaid), (camera, weights), frame in zip(
        panels, maps.items(), memory.history[-1].frames, strict=False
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
