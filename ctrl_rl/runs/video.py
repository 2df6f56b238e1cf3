"""Videos of MuJoCo models. A subprocess renders them, since MuJoCo selects its OpenGL backend on import."""

import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mujoco
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ctrl_rl.errors import InputError
from ctrl_rl.runs.outputs import check_replaceable, replace_output

WIDTH = 480
HEIGHT = 360
FRAMES_PER_SECOND = 25
MAX_SECONDS = 60
FORMATS = ("mp4", "gif", "webp")
CAMERA_ELEVATION_DEGREES = -20
CAMERA_DISTANCE_IN_RADII = 6
CAMERA_TRACKING_GAIN = 0.3
"""The fraction of its offset from the robot's center of mass that the camera removes in each frame."""

Frame = NDArray[np.uint8]


def _get_format(file: Path) -> str:
    return file.suffix.lower().removeprefix(".")


def check_video_file(file: Path) -> None:
    """Raise InputError unless a video can be written to `file`. Call it before simulating the episodes."""
    video_format = _get_format(file)
    if video_format not in FORMATS:
        raise InputError(f"A video's name must end in .mp4, .gif or .webp, got {file.name}.")
    if video_format == "mp4" and shutil.which("ffmpeg") is None:
        raise InputError("An .mp4 needs the program ffmpeg. Install it, or request a .gif or .webp.")
    check_replaceable([file])


def write_video(file: Path, model: mujoco.MjModel, poses: NDArray[np.float64], period: float) -> None:
    """Render a trajectory in real time, for at most `MAX_SECONDS`.

    Args:
        file: The video, whose suffix gives its format.
        model: The model to render.
        poses: qpos at each control step, shape (step_count, nq).
        period: The control period, in seconds.

    Raises:
        InputError: `file` cannot be written, or rendering failed.
    """
    check_video_file(file)
    frame_count = math.ceil(min(len(poses) * period, MAX_SECONDS) * FRAMES_PER_SECOND)
    pose_indices = (np.arange(frame_count) / FRAMES_PER_SECOND / period).astype(int)
    is_headless = sys.platform == "linux" and not os.environ.get("DISPLAY")
    with tempfile.TemporaryDirectory() as input_directory, replace_output(file) as temporary_path:
        mujoco.mj_saveModel(model, f"{input_directory}/model.mjb")
        np.save(f"{input_directory}/poses.npy", poses[pose_indices])
        process = subprocess.run(
            [sys.executable, "-m", __name__, input_directory, temporary_path.resolve(), _get_format(file)],
            cwd=input_directory,
            env=({"MUJOCO_GL": "egl"} if is_headless else {}) | dict(os.environ),
            capture_output=True,
            text=True,
        )
        if process.returncode:
            raise InputError(
                "The video could not be drawn. With no display, install libegl1, or libosmesa6 and set "
                f"MUJOCO_GL=osmesa. {''.join(process.stderr.strip().splitlines()[-1:])}"
            )


def _render_frames(model: mujoco.MjModel, poses: NDArray[np.float64]) -> list[Frame]:
    """Return an image of each pose, from a camera that follows the body tree of the first joint."""
    model.vis.global_.offwidth = WIDTH
    model.vis.global_.offheight = HEIGHT
    # Shadows and multisampling are slow without a GPU.
    model.vis.quality.shadowsize = 0
    model.vis.quality.offsamples = 0
    data = mujoco.MjData(model)
    camera = mujoco.MjvCamera()
    mujoco.mjv_defaultFreeCamera(model, camera)
    camera.elevation = CAMERA_ELEVATION_DEGREES
    root_body = model.body_rootid[model.dof_bodyid[0]]
    is_robot_geom = model.body_rootid[model.geom_bodyid] == root_body
    frames: list[Frame] = []
    with mujoco.Renderer(model, HEIGHT, WIDTH) as renderer:
        for pose in poses:
            data.qpos = pose
            mujoco.mj_forward(model, data)
            center = data.subtree_com[root_body]
            if not frames and is_robot_geom.any():
                distances = np.linalg.norm(data.geom_xpos[is_robot_geom] - center, axis=1)
                radius = (distances + model.geom_rbound[is_robot_geom]).max()
                camera.distance = CAMERA_DISTANCE_IN_RADII * radius
            gain = CAMERA_TRACKING_GAIN if frames else 1
            camera.lookat += gain * (center - camera.lookat)
            renderer.update_scene(data, camera)
            frames.append(renderer.render())
    return frames


def _encode_frames(frames: list[Frame], file: str, video_format: str) -> None:
    if video_format == "mp4":
        source = f"-f rawvideo -pix_fmt rgb24 -s {WIDTH}x{HEIGHT} -r {FRAMES_PER_SECOND} -i -"
        command = ["ffmpeg", *f"-v error -y {source} -pix_fmt yuv420p -f mp4".split(), file]
        subprocess.run(command, input=np.stack(frames).tobytes(), check=True)
        return
    first, *rest = map(Image.fromarray, frames)
    frame_milliseconds = 1000 // FRAMES_PER_SECOND
    first.save(file, video_format, save_all=True, append_images=rest, duration=frame_milliseconds, loop=0)


def _main() -> None:
    input_directory, file, video_format = sys.argv[1:]
    model = mujoco.MjModel.from_binary_path(f"{input_directory}/model.mjb")
    _encode_frames(_render_frames(model, np.load(f"{input_directory}/poses.npy")), file, video_format)


if __name__ == "__main__":
    _main()
