"""Slow, literal versions of the encoder and the poke, which the tests and benchmarks compare ours with."""

import copy
import math
from typing import NamedTuple

import mujoco
import numpy as np
import torch
from torch import nn
from torch_geometric.nn import PointNetConv, global_max_pool

from rl_finetune.envs.body import goal_flow, transform


class RawClouds(NamedTuple):
    positions: torch.Tensor
    features: torch.Tensor
    object_points: int

    @classmethod
    def of(cls, fields):
        positions, flow = fields["positions"].float(), fields["flow"].float()
        features = positions.new_zeros(*positions.shape[:2], 4)
        features[:, : flow.shape[1], 0], features[:, : flow.shape[1], 1:] = 1, flow
        return cls(positions, features, flow.shape[1])


def squared_distances(first, second):
    return (first.square().sum(2)[:, :, None] + second.square().sum(2)[:, None]).baddbmm(first, second.mT, alpha=-2)


def farthest_points(points, ratio):
    centres, nearest = [points[:, :1]], points.new_full(points.shape[:2], math.inf)
    for _ in range(math.ceil(points.shape[1] * ratio) - 1):
        nearest = nearest.minimum((points - centres[-1]).square().sum(2))
        centres.append(points.take_along_dim(nearest.argmax(1)[:, None, None], 1))
    return torch.cat(centres, 1)


def interpolate(features, centres, points):
    distances, nearest = squared_distances(points, centres).topk(3, largest=False)
    weights = 1 / distances.clamp(min=1e-16)[..., None]
    clouds = torch.arange(len(points), device=points.device)[:, None, None]
    gathered = features.unflatten(0, centres.shape[:2])[clouds, nearest]
    return ((gathered * weights).sum(2) / weights.sum(2)).flatten(0, 1)


class PlainEncoder(nn.Module):
    """PointNet++ from torch-geometric's layers, with a copy of `fast`'s weights. It searches on every forward."""

    def __init__(self, fast, config):
        super().__init__()
        self.config, self.mlps = config, copy.deepcopy(fast)
        self.convolutions = nn.ModuleList(PointNetConv(add_self_loops=False) for _ in range(2))
        # Set afterwards, because the constructor would draw new weights.
        self.convolutions[0].local_nn, self.convolutions[1].local_nn = self.mlps.fine, self.mlps.coarse

    def forward(self, clouds, *, learning=False, at=None):
        self.train(learning)
        points, features = [clouds.positions], [clouds.features.flatten(0, 1)]
        for convolution, ratio, radius in zip(self.convolutions, self.config.ratios, self.config.radii, strict=True):
            centres = farthest_points(points[-1], ratio)
            inside = squared_distances(centres, points[-1]) < radius**2
            cloud, centre, point = (inside & (inside.cumsum(2) <= self.config.neighbours)).nonzero().T
            edges = torch.stack([cloud * points[-1].shape[1] + point, cloud * centres.shape[1] + centre])
            features.append(convolution((features[-1], None), (points[-1].flatten(0, 1), centres.flatten(0, 1)), edges))
            points.append(centres)
        count = len(clouds.positions)
        cloud = torch.arange(count, device=edges.device).repeat_interleave(points[2].shape[1])
        whole = global_max_pool(self.mlps.whole(torch.cat([features[2], points[2].flatten(0, 1)], 1)), cloud, count)
        output = self.mlps.to_coarse(torch.cat([whole[cloud], features[2]], 1))
        output = self.mlps.to_fine(torch.cat([interpolate(output, points[2], points[1]), features[1]], 1))
        output = self.mlps.to_points(torch.cat([interpolate(output, points[1], points[0]), features[0]], 1))
        output = output.unflatten(0, (count, -1))[:, : clouds.object_points]
        return output if at is None else output.take_along_dim(at[:, None, None], 1)


class StepByStep:
    """HACMan's controller, computed in Python at each of a poke's 2,250 steps. Only the scene is shared with ours."""

    def __init__(self, model, pose):
        self.model = copy.copy(model)
        self.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION
        self.model.body_gravcomp[:] = 0
        self.data = mujoco.MjData(self.model)
        self.data.qpos[6:] = pose

    @property
    def pose(self):
        return self.data.qpos[6:].copy()

    @property
    def tip(self):
        return self.data.site("tip").xpos.copy()

    def poke(self, point, normal, motion):
        before = self.pose
        self._teleport(point + 0.04 * normal)
        self._control(point + 0.04 * normal, 1)
        turned = np.degrees(2 * np.arccos(min(1, abs(before[3:] @ self.pose[3:]))))
        reached = (
            self._is_at(point + 0.04 * normal) and np.linalg.norm(self.pose[:3] - before[:3]) <= 0.02 and turned <= 5
        )
        if reached:
            self._control(point + 0.02 * normal, 250)
            self._control(point, 250)
            reached = self._is_at(point)
        for _ in range(3 if reached else 0):
            self._control(self.tip + 0.03 * motion, 250)
        self._teleport(np.array([0.45, 0, 0.4 - 0.105]))
        self._control(self.tip, 1000)
        return bool(reached)

    def _turn(self):
        """robosuite's orientation error, half the sum of the axes' cross products, towards no rotation at all."""
        matrix = self.data.site("tip").xmat
        return 0.5 * (matrix[[5, 6, 1]] - matrix[[7, 2, 3]])

    def _is_at(self, target):
        return np.linalg.norm(self.tip - target) <= 0.02 and np.degrees(np.abs(self._turn())).max() <= 5

    def _teleport(self, tip):
        self.data.qpos[:6], self.data.qvel[:6] = [tip[0], tip[1], tip[2] + 0.105, 0, 0, 0], 0
        mujoco.mj_step1(self.model, self.data)

    def _control(self, target, steps):
        gains, jacobian = np.repeat([300.0, 30.0], 3), np.zeros((6, self.model.nv))
        for _ in range(steps):
            mujoco.mj_jacSite(self.model, self.data, jacobian[:3], jacobian[3:], self.model.site("tip").id)
            error = np.concatenate([target - self.tip, self._turn()])
            wrench = gains * error - 2 * np.sqrt(gains) * (jacobian @ self.data.qvel)
            self.data.qfrc_applied[:6] = (jacobian.T @ wrench + self.data.qfrc_bias)[:6].clip(-10, 10)
            mujoco.mj_step2(self.model, self.data)
            mujoco.mj_step1(self.model, self.data)


class Comparison(NamedTuple):
    same_verdict: bool
    """On whether the hand reached the point."""
    moved: float
    """How far the step-by-step controller moved the object: the mean over its vertices, in metres."""
    difference: float
    """Between where the two left it, likewise."""


def compare_poke(env, seed, nudge=0.0):
    """One random poke into the object, from a seeded start. With `nudge`, the step-by-step controller is compared
    with itself, from a start that is so many metres away."""
    cloud, _ = env.reset(seed=seed)
    random, ours, start = np.random.default_rng(seed), env.simulator, env.simulator.pose
    index, motion = random.integers(len(env.normals)), random.uniform(-1, 1, 3)
    poke = cloud["points"][index].astype(float), env.normals[index], -np.sign(motion @ env.normals[index]) * motion
    ours.place(start)
    theirs = StepByStep(ours.model, start)
    other = StepByStep(ours.model, start + nudge * np.eye(7)[0]) if nudge else ours
    same = theirs.poke(*poke) == other.poke(*poke)
    points = transform(ours.vertices, theirs.pose)
    lengths = [np.linalg.norm(goal_flow(points, theirs.pose, pose), axis=1).mean() for pose in (start, other.pose)]
    return Comparison(same, *lengths)
