"""Pictures: the objects as they are simulated, and an episode as the agent sees it."""

import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import trimesh
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation

from datamodules.errors import InputError
from datamodules.storage import write_unclaimed
from rl_finetune.envs.body import Body
from rl_finetune.envs.task import Task

if TYPE_CHECKING:
    from rl_finetune.networks.agent import Agent

_VIEW = Rotation.from_euler("zx", [30, -65], degrees=True).as_matrix()
_LIGHT = np.array([-0.36, 0.48, 0.8])
_SURFACE, _HULL = np.array([0.45, 0.65, 0.9]), np.array([1.0, 0.7, 0.35])


def draw_objects(bodies: Sequence[Body], path: Path) -> None:
    """Each object twice: the surface that the cameras see, and the convex hull that collides."""
    columns = min(4, len(bodies))
    rows = math.ceil(len(bodies) / columns)
    figure = Figure(figsize=(max(4.5, 2.8 * columns), 1.7 * rows + 0.4), layout="constrained")
    figure.suptitle("Blue: what the cameras see. Orange: the hull that collides.", fontsize=10)
    for number, body in enumerate(bodies, 1):
        axes = figure.add_subplot(rows, columns, number)
        mesh = trimesh.Trimesh(body.vertices @ _VIEW.T, body.faces)
        for whole, colour, side in ((mesh, _SURFACE, -1), (mesh.convex_hull, _HULL, 1)):
            # Triangles are painted back to front, which large ones would upset.
            shape = cast(trimesh.Trimesh, whole.subdivide_to_size(mesh.scale / 10))
            order = shape.triangles_center[:, 2].argsort()
            colours = (0.35 + 0.65 * np.abs(shape.face_normals[order] @ _LIGHT))[:, None] * colour
            corners = shape.triangles[order, :, :2] + [side * 0.55 * mesh.extents[0], 0]
            axes.add_collection(PolyCollection(corners, facecolors=colours, edgecolors=colours, linewidths=0.3))
        axes.set_title(textwrap.shorten(body.name.replace("_", " "), 40, placeholder="..."), fontsize=8)
        axes.set_aspect("equal", "datalim")
        axes.autoscale_view()
        axes.set_axis_off()
    save(figure, path)


def draw_episode(agent: "Agent", task: Task, path: Path, seed: int = 0, pokes: int = 4) -> None:
    """The first pokes from above: the object's points coloured by Q, the chosen poke, and the goal."""
    figure = Figure(figsize=(2.7 * pokes, 3.2), layout="constrained")
    figure.suptitle("The object's points (brighter: higher Q), the chosen poke (red) and the goal (grey)", fontsize=10)
    random, count = np.random.default_rng(seed), task.observed.candidates
    with task.make() as env:
        cloud, _ = env.reset(seed=seed)
        over = False
        for number, axes in enumerate(figure.subplots(1, pokes, sharex=True, sharey=True, squeeze=False)[0]):
            if over:
                axes.set_axis_off()
                continue
            motions, values = agent.propose(task.observed.pack(cloud)[None], agent.noise(random, explore=False)[None])
            point = int(values[0].argmax())
            _draw_poke(axes, cloud["points"][:count], cloud["flow"][:count], values[0], motions[0, point])
            cloud, reward, terminated, truncated, _ = env.step({"point": point, "motion": motions[0, point]})
            axes.set_title(f"Poke {number + 1} leaves it {-100 * float(reward):.1f} cm away", fontsize=9)
            over = terminated or truncated
    save(figure, path)


def _draw_poke(axes: Axes, points: np.ndarray, flow: np.ndarray, values: np.ndarray, motion: np.ndarray) -> None:
    axes.scatter(points[:, 0] + flow[:, 0], points[:, 1] + flow[:, 1], color="0.8", s=30)
    axes.scatter(points[:, 0], points[:, 1], c=values, s=30)
    axes.quiver(*points[values.argmax(), :2], *motion[:2], color="tab:red", scale=3, angles="xy", width=0.015)
    axes.set_aspect("equal")
    axes.margins(0.15)
    axes.tick_params(labelsize=7)


def save(figure: Figure, path: Path) -> None:
    if path.suffix not in (".png", ".svg", ".pdf"):
        raise InputError(f"A picture's name must end in .png, .svg or .pdf, got {path}.")
    figure.savefig(stream := io.BytesIO(), format=path.suffix[1:], dpi=100)
    write_unclaimed(path, stream.getvalue())
