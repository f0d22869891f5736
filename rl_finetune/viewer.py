"""An episode in 3D, for notebooks."""

from typing import Any

import numpy as np

from datamodules.errors import InputError, import_extra
from datamodules.storage import Location
from rl_finetune.playing import episode_seed
from rl_finetune.runs import load_run


def view_episode(run: Location, episode: int = 0, *, samples: int = 24) -> Any:
    """A Plotly figure with a slider over the pokes: the cloud by Q, the contact, sampled motions and the goal."""
    plotly, trained = import_extra("plotly.graph_objects", "notebooks"), load_run(run)
    task = trained.task()
    if not task.config.has_clouds:
        raise InputError(f"{task.config.name} has no cloud to show.")
    agent, count, random, env = (
        trained.agent(task),
        task.observed.candidates,
        np.random.default_rng(episode),
        task.make(),
    )
    cloud, is_over, frames, shown = env.reset(seed=episode_seed(0, episode))[0], False, list[Any](), []

    def dots(name: str, points: np.ndarray, **style: Any) -> Any:
        shown.append(points)
        return plotly.Scatter3d(name=name, **dict(zip("xyz", points.T, strict=True)), **{"mode": "markers"} | style)

    def strokes(name: str, start: np.ndarray, motions: np.ndarray, **line: Any) -> Any:
        ends = start + env.metres_per_motion * motions  # type: ignore[attr-defined]
        return dots(name, np.stack(np.broadcast_arrays(start, ends, np.nan), 1).reshape(-1, 3), mode="lines", line=line)

    while not is_over:
        noise = np.stack([agent.noise(random, explore=number > 0) for number in range(1 + samples)])
        motions, values = agent.propose(np.stack([task.observed.pack(cloud)] * len(noise)), noise)
        points, point = cloud["points"][:count], int(values[0].argmax())
        by_value = {
            "size": 5,
            "color": values[0],
            "colorscale": "Viridis",
            "colorbar": {"title": "Q", "len": 0.5, "y": 0.3},
        }
        traces = [
            dots("background", cloud["points"][count:], marker={"size": 2, "color": "grey"}),
            dots("goal", points + cloud["flow"][:count], marker={"size": 4, "color": "pink"}),
            dots("object", points, marker=by_value),
            dots("contact", points[[point]], marker={"size": 9, "color": "red"}),
            strokes("sampled motions", points[point], motions[1:, point], color="orange", width=2),
            strokes("motion", points[point], motions[:1, point], color="red", width=8),
        ]
        cloud, reward, terminated, truncated, _ = env.step({"point": point, "motion": motions[0, point]})
        title = f"Poke {len(frames) + 1} leaves it {-100 * float(reward):.1f} cm from the goal"
        frames.append(plotly.Frame(data=traces, name=str(len(frames) + 1), layout={"title": {"text": title}}))
        is_over = terminated or truncated
    low, high = np.nanmin(np.concatenate(shown), 0) - 0.01, np.nanmax(np.concatenate(shown), 0) + 0.01
    scene: dict[str, Any] = {f"{axis}axis": {"range": ends} for axis, *ends in zip("xyz", low, high, strict=True)}
    scene["aspectratio"] = dict(zip("xyz", 1.2 * (high - low) / (high - low).max(), strict=True))
    steps = [
        {"label": frame.name, "method": "animate", "args": [[frame.name], {"mode": "immediate"}]} for frame in frames
    ]
    layout = {
        "scene": scene,
        "height": 600,
        "title": frames[0].layout.title,
        "margin": {"l": 0, "r": 0, "t": 50, "b": 0},
    }
    return plotly.Figure(
        frames[0].data, layout | {"sliders": [{"steps": steps, "currentvalue": {"prefix": "poke "}}]}, frames
    )
