"""`estimate_goal_flow` beside Open3D's FPFH, RANSAC and ICP, on objects that are seen in two of their stable poses.

Needs `pip install open3d-cpu`. A result counts if the whole surface, seen or not, then lies on average within 5 mm of
where it should, which any of the object's symmetries achieves.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import trimesh
from scipy.spatial import KDTree

from benchmarks.common import print_table, use_one_core
from rl_finetune import estimate_goal_flow
from rl_finetune.clouds import Points
from rl_finetune.envs.body import Body, transform
from rl_finetune.envs.cameras import see_object
from rl_finetune.envs.config import TaskConfig
from rl_finetune.envs.objects import load_objects
from rl_finetune.envs.simulator import START_RANGE, Simulator


def with_open3d(source: Points, target: Points, tries: int) -> np.ndarray:
    """With the parameters of HACMan's robot code, which makes up to 8 tries."""
    import open3d

    open3d.utility.set_verbosity_level(open3d.utility.VerbosityLevel.Error)
    search, steps = open3d.geometry.KDTreeSearchParamHybrid, open3d.pipelines.registration
    clouds = [
        open3d.geometry.PointCloud(open3d.utility.Vector3dVector(each - each.mean(0))) for each in (source, target)
    ]
    for cloud in clouds:
        cloud.estimate_normals(search(0.01, 30))
    features = [steps.compute_fpfh_feature(cloud, search(0.025, 100)) for cloud in clouds]
    checks = [
        steps.CorrespondenceCheckerBasedOnEdgeLength(0.8),
        steps.CorrespondenceCheckerBasedOnDistance(0.015),
        steps.CorrespondenceCheckerBasedOnNormal(1.2),
    ]
    fits: list[Any] = []
    while len(fits) < tries and not any(fit.fitness > 0.98 for fit in fits):
        ransac = (
            steps.TransformationEstimationPointToPoint(),
            3,
            checks,
            steps.RANSACConvergenceCriteria(100_000, 0.999),
        )
        rough = steps.registration_ransac_based_on_feature_matching(*clouds, *features, True, 0.015, *ransac)
        icp = steps.TransformationEstimationPointToPlane(), steps.ICPConvergenceCriteria(1e-6, 1e-6, 2000)
        fits.append(steps.registration_icp(*clouds, 0.01, rough.transformation, *icp))
    found = np.array(max(fits, key=lambda fit: fit.fitness).transformation)
    found[:3, 3] += target.mean(0) - found[:3, :3] @ source.mean(0)
    return found


def seen_twice(body: Body, random: np.random.Generator) -> tuple[list[Points], list[Points]]:
    """In two of its stable poses: what the cameras see, and its whole surface."""
    simulator, clouds, surfaces = Simulator(body, 1.0), [], []
    surface = trimesh.sample.sample_surface(trimesh.Trimesh(body.vertices, body.faces), 6000, seed=0)[0]
    for pose in random.choice((body.stable_poses or {})[1.0], 2):
        simulator.place(simulator.anywhere(pose, START_RANGE, random))
        simulator.settle(0.1)
        seen = see_object(simulator, 1500)
        assert seen is not None
        clouds.append(seen[0])
        surfaces.append(transform(surface, simulator.pose))
    return clouds, surfaces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", required=True, help="a checkout of HACMan")
    parser.add_argument("--pairs", type=int, default=2, help="for each object")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tries", type=int, nargs="*", default=[1, 8], help="of Open3D")
    options = parser.parse_args()
    use_one_core()
    methods: dict[str, Callable[[Points, Points], np.ndarray]] = {
        "dtp": lambda *pair: estimate_goal_flow(*pair).transform
    }
    methods |= {f"Open3D, tries: {tries}": functools.partial(with_open3d, tries=tries) for tries in options.tries}
    random, rows = np.random.default_rng(options.seed), {name: list[tuple[bool, float]]() for name in methods}
    for body in load_objects(TaskConfig(split="all"), options.objects) * options.pairs:
        clouds, surfaces = seen_twice(body, random)
        for name, method in methods.items():
            start = time.process_time()
            found = method(*clouds)
            seconds, moved = time.process_time() - start, surfaces[0][:500] @ found[:3, :3].T + found[:3, 3]
            rows[name].append((float(np.mean(KDTree(surfaces[1]).query(moved)[0])) < 0.005, seconds))
    table = []
    for name, own in rows.items():
        aligned, times = np.transpose(own)
        table.append([name, f"{aligned.sum():.0f}/{len(own)}", 1000 * np.median(times), 1000 * times.max()])
    print_table(["", "aligned", "median ms", "slowest ms"], table)


if __name__ == "__main__":
    main()
