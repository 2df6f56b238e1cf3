"""Floating bases: whether one stands on the ground, and the thresholds of a fall."""

from dataclasses import dataclass

import mujoco
import numpy as np

from ctrl_rl.deploy.joints import Array, JointLayout
from ctrl_rl.tasks.mujoco_model import get_moments

MAX_TILT = 1.0
"""In radians, from the goal's orientation."""
MAX_HEIGHT_LOSS = 0.5
"""As a fraction of the base's height above its lowest contact at the goal."""
MIN_SUPPORT = 1e-3
"""As a fraction of the robot's weight. A smaller constraint force on a base is no contact."""
FALL_FIELDS = ("xquat", "xipos")
MIN_ALIGNMENT = 0.99
"""The cosine above which two axes count as parallel."""


@dataclass(frozen=True)
class FloatingBase:
    """The root body of a tree that can fall: it has a free joint, or an unactuated vertical slide."""

    body: int
    vertical_dof: int
    dofs: list[int]
    """Those of the body itself."""
    is_actuated: bool
    """Whether an actuator, such as a rotor, exerts an external force on the tree."""
    ground_height: float | None
    """Of the tree's lowest contact with anything else. None without such a contact."""
    height: float
    """Of the body's center of mass."""
    up: Array
    """The world's z axis in the body's frame."""

    @property
    def is_standing(self) -> bool:
        """Whether contacts alone support it."""
        return self.ground_height is not None and not self.is_actuated


def find_floating_bases(model: mujoco.MjModel, data: mujoco.MjData, dofs: list[int]) -> list[FloatingBase]:
    """Return the bases of the trees that contain `dofs`, in the pose of `data`."""
    moments = get_moments(model, data)
    contacts = [contact for contact in data.contact if contact.efc_address >= 0 and min(contact.geom) >= 0]
    bases = []
    for tree in np.unique(model.dof_treeid[dofs]):
        body = int(model.dof_bodyid[model.tree_dofadr[tree]])
        body_dofs = np.flatnonzero(model.dof_bodyid == body).tolist()
        # cdof holds each dof's angular and then linear motion in the world frame.
        vertical_dofs = [
            dof
            for dof in body_dofs
            if not data.cdof[dof, :3].any() and abs(data.cdof[dof, 5]) > MIN_ALIGNMENT
        ]
        if not vertical_dofs or _has_own_actuator(model, vertical_dofs[0]):
            continue
        contact_heights = [
            float(contact.pos[2])
            for contact in contacts
            if (model.body_treeid[model.geom_bodyid[contact.geom]] == tree).sum() == 1
        ]
        bases.append(
            FloatingBase(
                body=body,
                vertical_dof=vertical_dofs[0],
                dofs=body_dofs,
                is_actuated=bool(np.abs(moments[:, body_dofs]).max() > 1e-9),
                ground_height=min(contact_heights, default=None),
                height=float(data.xipos[body, 2]),
                up=data.xmat[body, 6:].copy(),
            )
        )
    return bases


def _has_own_actuator(model: mujoco.MjModel, dof: int) -> bool:
    joint = model.dof_jntid[dof]
    joint_targets = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT, 0]
    return bool(model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE and joint in joint_targets)


def find_ground_motions(
    model: mujoco.MjModel, data: mujoco.MjData, layout: JointLayout, bases: list[FloatingBase]
) -> Array:
    """Return the position errors that only move a standing robot over the ground: x, y and yaw.

    Returns:
        Orthonormal rows, shape (count, len(layout.dofs)). A tree with an unobserved joint has none: without
        its wheel angles, a wheeled robot's position is controllable.
    """
    motions = []
    identity = np.eye(model.nv)
    for base in bases:
        tree_dofs = np.flatnonzero(model.dof_treeid == model.body_treeid[base.body])
        if not (base.is_standing and np.isin(tree_dofs, layout.dofs).all()):
            continue
        first = base.dofs[0]
        if model.jnt_type[model.dof_jntid[first]] == mujoco.mjtJoint.mjJNT_FREE:
            motions += [identity[first], identity[first + 1], base.up @ identity[first + 3 : first + 6]]
            continue
        for dof in base.dofs:
            is_yaw = abs(data.cdof[dof, 2]) > MIN_ALIGNMENT
            is_horizontal = not data.cdof[dof, :3].any() and np.hypot(*data.cdof[dof, 3:5]) > MIN_ALIGNMENT
            if is_yaw or is_horizontal:
                motions.append(identity[dof])
    return np.reshape(motions, (-1, model.nv))[:, layout.dofs]
