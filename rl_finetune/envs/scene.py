"""Builds HACMan's bin, a floating Panda hand and one object as a MuJoCo model. Only this module needs robosuite."""

import functools
import logging
import os
import sys
import threading
from types import ModuleType
from unittest import mock

import mujoco
import numpy as np

from datamodules.errors import InputError, import_extra
from rl_finetune.envs.body import Body

FLOOR_CENTRE = np.array([0.5, 0.0, 0.065])
INSIDE = np.array([0.45, 0.54, 0.107])
WALL_THICKNESS = 0.02
DENSITY = 50.0
TIP_BELOW_HAND = np.array([0.0, 0.0, 0.105])
HIDDEN_GROUP = 3
"""The geoms that cameras look through: the hand, and the infinite planes."""

_ARMATURES = (5, 2.5, 1.67, 1.25, 1, 0.83)
_STIFFNESSES = (300, 300, 300, 30, 30, 30)
_FORCE_LIMIT = 10
_BUILDING = threading.Lock()


@functools.lru_cache(512)
def build_scene(body: Body, size: float) -> mujoco.MjModel:
    """The model is shared between environments, which must not change it. Its joints: six of the hand, one free."""
    with _BUILDING:
        spec = mujoco.MjSpec.from_string(_world_with_hand())
    spec.compiler.fusestatic = True
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND  # With two bodies, finding them costs more.
    spec.njmax, spec.nconmax, spec.memory = -1, -1, 2**20
    _drive_hand(spec)
    _add_bin(spec, body.friction)
    _add_object(spec, body, size)
    try:
        return spec.compile()
    except ValueError as error:
        raise InputError(f"MuJoCo cannot simulate the mesh {body.name}: {str(error).splitlines()[0]}") from None


def _import_robosuite() -> ModuleType:
    try:
        import cv2  # noqa: F401
    except ImportError:  # It needs libGL, which servers lack. Only robosuite's viewer uses it.
        sys.modules["cv2"] = ModuleType("cv2")
    logging.getLogger("robosuite_logs").addFilter(lambda record: record.levelno > logging.WARNING)
    with mock.patch.dict(os.environ):  # The import overwrites MUJOCO_GL.
        return import_extra("robosuite", "rl")


@functools.cache
def _world_with_hand() -> str:
    """robosuite's world, and its Panda hand: closed, pointing down, and with only the fingers left to collide."""
    models = _import_robosuite().models
    world, gripper = models.MujocoWorldBase(), models.grippers.PandaGripper()
    for body in gripper.worldbody.iter("body"):
        for part in list(body):
            if part.tag == "geom" and part.get("name").endswith("_collision") and "finger" in part.get("name"):
                part.attrib.update(friction="3 0.015 0.0003", group=str(HIDDEN_GROUP))
            elif part.tag in ("geom", "joint", "site"):
                body.remove(part)
    used = {geom.get("mesh") for geom in gripper.worldbody.iter("geom")}
    world.asset.extend(mesh for mesh in gripper.asset.iter("mesh") if mesh.get("name") in used)
    hand = world.worldbody.makeelement("body", {"name": "hand"})
    hand.append(gripper.worldbody[0])
    hand[0].set("quat", "0 0 1 0")
    world.worldbody.append(hand)
    return str(world.get_xml())


def _drive_hand(spec: mujoco.MjSpec) -> None:
    """HACMan's Cartesian spring and damper as actuators, so that a control period is one call into MuJoCo.

    An actuator on a site acts through the Jacobian's transpose. The limits are on the joints and include the hand's
    weight, as in the original.
    """
    hand = spec.body("hand")
    for body in [hand, *hand.find_all("body")]:
        body.gravcomp = 1
    hand.add_site(name="tip", pos=-TIP_BELOW_HAND)
    spec.worldbody.add_site(name="origin")
    for number, (armature, stiffness) in enumerate(zip(_ARMATURES, _STIFFNESSES, strict=True)):
        hand.add_joint(
            type=mujoco.mjtJoint.mjJNT_SLIDE if number < 3 else mujoco.mjtJoint.mjJNT_HINGE,
            axis=np.eye(3)[number % 3],
            armature=armature,
            damping=0.1,
            frictionloss=0.1,
            actfrcrange=[-_FORCE_LIMIT, _FORCE_LIMIT],
            actgravcomp=True,
        )
        actuator = spec.add_actuator(
            trntype=mujoco.mjtTrn.mjTRN_SITE, target="tip", refsite="origin", gear=np.eye(6)[number]
        )
        actuator.set_to_position(kp=stiffness, kv=2 * stiffness**0.5)


def _add_bin(spec: mujoco.MjSpec, friction: float) -> None:
    """Each face is a box for the cameras, and an infinite plane for collisions, so that nothing can leave."""
    centre = FLOOR_CENTRE + np.array([0, 0, INSIDE[2] / 2])
    for axis, sign in [(2, 1), (0, 1), (0, -1), (1, 1), (1, -1)]:
        inward = sign * np.eye(3)[axis]
        face = centre - inward * INSIDE / 2
        spec.worldbody.add_geom(
            name="floor" if axis == 2 else "",
            type=mujoco.mjtGeom.mjGEOM_PLANE,
            size=[0, 0, 1],
            pos=face,
            zaxis=inward,
            group=HIDDEN_GROUP,
            priority=1,
            condim=4,
            friction=[friction, 0.005, 0.0001],
            solref=[0.01, 1],
        )
        half = np.where(inward, WALL_THICKNESS / 2, INSIDE / 2 + [WALL_THICKNESS, WALL_THICKNESS, 0])
        spec.worldbody.add_geom(
            type=mujoco.mjtGeom.mjGEOM_BOX, size=half, pos=face - inward * half, contype=0, conaffinity=0
        )


def _add_object(spec: mujoco.MjSpec, body: Body, size: float) -> None:
    vertices = body.vertices * size
    if len(vertices) == 8 and np.allclose(np.abs(vertices), vertices.max(0)):
        # A mesh gets three contacts with a plane, and on three of its four corners a box never stops rocking.
        shape = {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": vertices.max(0)}
    else:
        spec.add_mesh(name="object", uservert=vertices.ravel(), userface=body.faces.ravel())
        shape = {"type": mujoco.mjtGeom.mjGEOM_MESH, "meshname": "object"}
    holder = spec.worldbody.add_body(name="object")
    holder.add_joint(type=mujoco.mjtJoint.mjJNT_FREE, damping=0.0005)
    holder.add_geom(
        name="object",
        **shape,
        condim=4,
        friction=[0.95, 0.3, 0.1],
        solref=[0.001, 1],
        solimp=[0.998, 0.998, 0.001, 0.5, 2],
        **({"density": DENSITY} if body.mass is None else {"mass": body.mass * size**3}),
    )
