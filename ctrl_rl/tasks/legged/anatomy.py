"""Finding a model's floating base, floor, legs and stance."""

from dataclasses import dataclass

import mujoco
import numpy as np
from scipy.optimize import least_squares

from ctrl_rl.errors import InputError
from ctrl_rl.tasks.env_batch import Array
from ctrl_rl.tasks.legged.profiles import BIPED, MULTIPED, Profile
from ctrl_rl.tasks.mujoco_model import find_actuated_tree_dofs, get_actuator_name

MIN_LEG_JOINTS = 2
MIN_JOINTS_TO_LEVEL_FOOT = 4
"""A leg with this many joints has an ankle, so its foot's orientation is controlled too."""
GROUND_SEARCH_DISTANCE = 10.0
"""In m."""
FOOT_CLEARANCE_FRACTION = 0.2
"""A limb is a leg if it ends within this fraction of the base's height above the lowest point."""
MIN_VERTICAL_MOBILITY = 0.2
"""In leg lengths per radian. A leg whose foot moves less than this vertically is straight, and is bent."""
CROUCH_FRACTIONS = {True: 0.06, False: 0.25}
"""By how much of its length a straight leg is shortened, by whether it has an ankle."""
POSTURE_WEIGHT = 1e-3
MAX_CROUCH_ERROR = 0.05
"""In leg lengths."""


@dataclass(frozen=True)
class Leg:
    """A chain of actuated joints from the base to a foot.

    Attributes:
        actuators: Their actuator indices, from the base outward.
        foot_body: The body that touches the floor.
        foot_geom: That body's lowest colliding geom in the stance.
    """

    actuators: list[int]
    foot_body: int
    foot_geom: int

    @property
    def has_ankle(self) -> bool:
        """Whether the foot's orientation can be controlled."""
        return len(self.actuators) >= MIN_JOINTS_TO_LEVEL_FOOT


@dataclass(frozen=True)
class Anatomy:
    """A legged robot in its stance.

    Attributes:
        base_body: The body with the free joint.
        base_qpos: The first index of that joint in qpos.
        base_dof: Its first index in qvel.
        floor_geoms: The static geoms that the robot can collide with.
        legs: At least two.
        qpos: The stance, with the feet on the floor, shape (nq,).
        leg_length: The mean height of the legs' first joints above the floor, in m.
        mass: Of the robot, in kg.
    """

    base_body: int
    base_qpos: int
    base_dof: int
    floor_geoms: list[int]
    legs: list[Leg]
    qpos: Array
    leg_length: float
    mass: float

    @property
    def profile(self) -> Profile:
        """The constants for this number of legs."""
        return BIPED if len(self.legs) == 2 else MULTIPED

    @property
    def leg_actuators(self) -> list[int]:
        """The actuator indices of all legs, in the model's order."""
        return sorted(actuator for leg in self.legs for actuator in leg.actuators)


def get_actuator_joints(model: mujoco.MjModel) -> Array:
    """Return the joint index of each actuator, shape (nu,).

    Raises:
        InputError: An actuator does not drive one hinge or slide joint with one input.
    """
    scalar_joint_types = (mujoco.mjtJoint.mjJNT_HINGE.value, mujoco.mjtJoint.mjJNT_SLIDE.value)
    joints = model.actuator_trnid[:, 0]
    for actuator, joint in enumerate(joints):
        drives_joint = model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_JOINT
        is_scalar = drives_joint and model.jnt_type[joint] in scalar_joint_types
        if not is_scalar or model.actuator_ctrlnum[actuator] != 1:
            raise InputError(
                f"A walking robot's actuators must each drive one hinge or slide joint with one input, but "
                f"{get_actuator_name(model, actuator)} does not."
            )
    if len(set(joints)) < len(joints):
        shared_joint = model.joint(np.bincount(joints).argmax()).name
        raise InputError(f"A walking robot needs one actuator per joint, but {shared_joint!r} has several.")
    return np.array(joints)


def find_anatomy(model: mujoco.MjModel, data: mujoco.MjData) -> Anatomy:
    """Analyze the robot in the pose of `data`, which is moved to the stance.

    Straight legs are bent, and the robot is lowered or raised onto the floor.

    Raises:
        InputError: The model has no free base, no floor, or fewer than two legs that reach the floor.
    """
    base_joint = _find_base_joint(model, data)
    base_body = int(model.jnt_bodyid[base_joint])
    base_qpos = int(model.jnt_qposadr[base_joint])
    robot_geoms, floor_geoms = _find_colliding_geoms(model, base_body)
    if not (model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT).any():
        raise InputError("The robot has 0 feet, and needs at least 2 to walk: no actuator drives a joint.")
    actuator_joints = get_actuator_joints(model)

    def measure_heights() -> Array:
        return _measure_heights(model, data, base_qpos, robot_geoms, floor_geoms)

    def lower_to_floor() -> None:
        data.qpos[base_qpos + 2] -= measure_heights().min()
        mujoco.mj_forward(model, data)

    lower_to_floor()
    legs = _find_legs(model, data, base_body, actuator_joints, robot_geoms, measure_heights())
    for leg in legs:
        _flex_straight_leg(model, data, leg, actuator_joints[leg.actuators])
    lower_to_floor()
    heights = dict(zip(robot_geoms, measure_heights(), strict=True))
    floor_height = np.mean([_get_bottom(model, data, leg.foot_geom) - heights[leg.foot_geom] for leg in legs])
    hip_heights = [data.xanchor[actuator_joints[leg.actuators[0]], 2] - floor_height for leg in legs]
    return Anatomy(
        base_body=base_body,
        base_qpos=base_qpos,
        base_dof=int(model.jnt_dofadr[base_joint]),
        floor_geoms=floor_geoms,
        legs=legs,
        qpos=data.qpos.copy(),
        leg_length=float(np.mean(hip_heights)),
        mass=float(model.body_subtreemass[base_body]),
    )


def compute_foot_jacobian(model: mujoco.MjModel, data: mujoco.MjData, leg: Leg, joints: Array) -> Array:
    """Return the Jacobian of the foot's position, and orientation if it has an ankle, by the `joints`.

    Returns:
        In the world frame, shape (3 or 6, len(joints)).
    """
    jacobian = np.zeros((6, model.nv))
    mujoco.mj_jacGeom(model, data, jacobian[:3], jacobian[3:], leg.foot_geom)
    return jacobian[: 6 if leg.has_ankle else 3, model.jnt_dofadr[joints]]


def _find_base_joint(model: mujoco.MjModel, data: mujoco.MjData) -> int:
    is_actuated = find_actuated_tree_dofs(model, data)[model.jnt_dofadr]
    joints = np.flatnonzero(is_actuated & (model.jnt_type == mujoco.mjtJoint.mjJNT_FREE))
    if len(joints) != 1:
        raise InputError(
            "command.type velocity needs one robot with a free base, but the model has "
            f"{len(joints)} actuated body trees with a <freejoint>."
        )
    return int(joints[0])


def can_collide(model: mujoco.MjModel, first: Array, second: Array) -> Array:
    """Return whether each of the geoms `first` can collide with each of `second`, as a matrix of flags."""
    contype = model.geom_contype
    conaffinity = model.geom_conaffinity
    masks = (contype[first, None] & conaffinity[second]) | (conaffinity[first, None] & contype[second])
    is_paired = np.zeros((model.ngeom, model.ngeom), bool)
    is_paired[model.pair_geom1, model.pair_geom2] = True
    is_paired |= is_paired.T
    return np.asarray((masks != 0) | is_paired[np.ix_(first, second)])


def _find_colliding_geoms(model: mujoco.MjModel, base_body: int) -> tuple[list[int], list[int]]:
    """Return the robot's geoms and the static geoms that can collide with each other."""
    robot_geoms = np.flatnonzero(model.body_rootid[model.geom_bodyid] == base_body)
    static_geoms = np.flatnonzero(model.body_weldid[model.geom_bodyid] == 0)
    collides = can_collide(model, robot_geoms, static_geoms)
    if not collides.any():
        raise InputError(
            "The model has no floor: no static geom can collide with the robot. Pass the scene file that "
            'includes the robot, or add <geom type="plane" size="0 0 1"/> to the worldbody.'
        )
    return robot_geoms[collides.any(1)].tolist(), static_geoms[collides.any(0)].tolist()


def _get_bottom(model: mujoco.MjModel, data: mujoco.MjData, geom: int) -> float:
    """Return the world z of the geom's lowest point."""
    rotation = data.geom_xmat[geom].reshape(3, 3)
    size = model.geom_size[geom]
    vertical = rotation[2]
    match mujoco.mjtGeom(model.geom_type[geom]):
        case mujoco.mjtGeom.mjGEOM_SPHERE:
            extent = size[0]
        case mujoco.mjtGeom.mjGEOM_CAPSULE:
            extent = size[0] + size[1] * abs(vertical[2])
        case mujoco.mjtGeom.mjGEOM_CYLINDER:
            extent = size[0] * np.hypot(*vertical[:2]) + size[1] * abs(vertical[2])
        case mujoco.mjtGeom.mjGEOM_ELLIPSOID:
            extent = np.linalg.norm(size * vertical)
        case mujoco.mjtGeom.mjGEOM_MESH:
            mesh = model.geom_dataid[geom]
            extent = -(
                model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]] @ vertical
            ).min()
        case _:
            extent = size @ np.abs(vertical)
    return float(data.geom_xpos[geom, 2] - extent)


def _measure_heights(
    model: mujoco.MjModel, data: mujoco.MjData, base_qpos: int, robot_geoms: list[int], floor_geoms: list[int]
) -> Array:
    """Return the height of each of `robot_geoms` above the floor that is under the base, in m."""
    mujoco.mj_forward(model, data)
    down = np.array([0.0, 0.0, -1.0])
    floor_heights = []
    for geom in floor_geoms:
        origin = data.qpos[base_qpos : base_qpos + 3] - GROUND_SEARCH_DISTANCE * down
        match mujoco.mjtGeom(model.geom_type[geom]):
            case mujoco.mjtGeom.mjGEOM_HFIELD:
                distance = mujoco.mj_rayHfield(model, data, geom, origin, down)
            case mujoco.mjtGeom.mjGEOM_MESH:
                distance = mujoco.mj_rayMesh(model, data, geom, origin, down)
            case mujoco.mjtGeom.mjGEOM_PLANE:  # It collides beyond its drawn size.
                is_horizontal = data.geom_xmat[geom, 8] > 0.5
                distance = origin[2] - data.geom_xpos[geom, 2] if is_horizontal else -1
            case geom_type:
                pose = (data.geom_xpos[geom], data.geom_xmat[geom])
                distance = mujoco.mju_rayGeom(*pose, model.geom_size[geom], origin, down, geom_type)
        if distance >= 0:
            floor_heights.append(origin[2] - distance)
    if not floor_heights:
        raise InputError("The model has no floor under the robot's base.")
    lower_floors = [height for height in floor_heights if height <= data.qpos[base_qpos + 2]]
    floor_height = max(lower_floors, default=min(floor_heights))
    return np.array([_get_bottom(model, data, geom) - floor_height for geom in robot_geoms])


def _find_legs(
    model: mujoco.MjModel,
    data: mujoco.MjData,
    base_body: int,
    actuator_joints: Array,
    geoms: list[int],
    heights: Array,
) -> list[Leg]:
    """Return the limbs whose last actuated body is near the floor. A joint that limbs share is in none."""
    actuator_bodies = model.jnt_bodyid[actuator_joints]

    def list_chain(body: int) -> list[int]:
        if body == base_body:
            return []
        actuators = sorted(np.flatnonzero(actuator_bodies == body).tolist(), key=actuator_joints.__getitem__)
        return [*list_chain(model.body_parentid[body]), *actuators]

    base_height = data.xipos[base_body, 2] - min(_get_bottom(model, data, geom) for geom in geoms)
    foot_geoms: dict[tuple[int, ...], int] = {}
    for index in np.argsort(heights, kind="stable"):
        if heights[index] <= FOOT_CLEARANCE_FRACTION * base_height:
            foot_geoms.setdefault(tuple(list_chain(model.geom_bodyid[geoms[index]])), geoms[index])
    chains = [
        chain
        for chain in foot_geoms
        if not any(other != chain and other[: len(chain)] == chain for other in foot_geoms)
    ]
    legs = []
    for chain in sorted(chains):
        actuators = [actuator for actuator in chain if sum(actuator in other for other in chains) == 1]
        if len(actuators) >= MIN_LEG_JOINTS:
            legs.append(Leg(actuators, int(model.geom_bodyid[foot_geoms[chain]]), foot_geoms[chain]))
    if len(legs) < 2:
        raise InputError(
            f"The robot has {len(legs)} feet, and needs at least 2 to walk. A foot ends a chain of at least "
            f"{MIN_LEG_JOINTS} actuated joints, and is near the floor in the stance. Choose a standing pose "
            "with robot.keyframe or robot.pose."
        )
    return legs


def _flex_straight_leg(model: mujoco.MjModel, data: mujoco.MjData, leg: Leg, joints: Array) -> None:
    """Raise the foot of a straight leg vertically, by bending its joints in the direction of their ranges."""
    length = data.xanchor[joints[0], 2] - _get_bottom(model, data, leg.foot_geom)
    lift = np.eye(6 if leg.has_ankle else 3)[2]
    jacobian = compute_foot_jacobian(model, data, leg, joints)
    jacobian[:3] /= length
    joint_rates = np.linalg.pinv(jacobian, 1e-3) @ lift
    if (jacobian @ joint_rates)[2] > 0.5 and np.abs(joint_rates).max() < 1 / MIN_VERTICAL_MOBILITY:
        return
    indices = model.jnt_qposadr[joints]
    original = data.qpos[indices]
    target_position = data.geom_xpos[leg.foot_geom] + CROUCH_FRACTIONS[leg.has_ankle] * length * lift[:3]
    target_rotation = data.geom_xmat[leg.foot_geom].copy()
    low, high = np.where(model.jnt_limited[joints], model.jnt_range[joints].T, [original - 2, original + 2.5])

    def compute_errors(positions: Array) -> Array:
        data.qpos[indices] = positions
        mujoco.mj_kinematics(model, data)
        rotation_errors = (data.geom_xmat[leg.foot_geom] - target_rotation) if leg.has_ankle else []
        position_errors = (data.geom_xpos[leg.foot_geom] - target_position) / length
        return np.concatenate([position_errors, rotation_errors, POSTURE_WEIGHT * (positions - original)])

    initial_guess = (original.clip(low, high) + (low + high) / 2) / 2
    fit = least_squares(compute_errors, initial_guess, bounds=(low, high))
    is_reached = np.abs(fit.fun[:3]).max() < MAX_CROUCH_ERROR
    data.qpos[indices] = fit.x if is_reached else original
    mujoco.mj_forward(model, data)
