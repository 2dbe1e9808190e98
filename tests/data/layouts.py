"""Small synthetic datasets, in the layouts of Diffusion Policy, robomimic, ALOHA and ManiSkill.

As in `files`, frame f of episode e has the number 64e + f, in its state and in its picture.
"""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import zarr

from tests.data.files import encoded, numbers, picture

LENGTHS = (5, 7, 6)


def states(shown, size):
    return np.add.outer(shown, np.arange(size) / 100).astype(np.float32)


def actions(count, size):
    return np.sin(np.arange(count * size, dtype=np.float32)).reshape(count, size)


def pictures(shown):
    return np.stack([picture(number) for number in shown])


def last_only(count, dtype):
    return (np.arange(count) == count - 1).astype(dtype)


def buffer(path, lengths=LENGTHS, version=2, chunk=4, options=None, **arrays):
    """`options` go to zarr, by array. An array that is None is left out."""
    shown = [number for episode, n in enumerate(lengths) for number in numbers(episode, n)]
    usual = {"state": states(shown, 5), "action": actions(len(shown), 2), "img": pictures(shown)}
    root = zarr.open_group(path, mode="w", zarr_format=version)
    root.create_group("meta").create_array("episode_ends", data=np.cumsum(lengths))
    data = root.create_group("data")
    for name, rows in (usual | arrays).items():
        if rows is not None:
            own = {"chunks": (chunk, *rows.shape[1:])} | (options or {}).get(name, {})
            data.create_array(name, data=rows, **own)
    return Path(path)


def jpeg_xl(path, **arrays):
    """A buffer whose pictures are compressed as UMI's are. The codec is not left registered."""
    from imagecodecs.numcodecs import Jpegxl
    from numcodecs.registry import codec_registry

    codec = Jpegxl(effort=1, numthreads=1)
    codec_registry[codec.codec_id] = Jpegxl
    buffer(path, options={"img": {"chunks": (1, 48, 64, 3), "compressors": codec}}, **arrays)
    del codec_registry[codec.codec_id]
    return Path(path)


def zipped(folder):
    return Path(shutil.make_archive(f"{folder}.zarr", "zip", folder))


def robomimic(path, lengths=LENGTHS, camera=True, observed=True, instruction=None):
    """With an instruction it is LIBERO's, which has other names and no `next_obs`."""
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps(
            {"env_name": "Lift", "env_kwargs": {"control_freq": 20}}
        )
        if instruction:
            data.attrs["problem_info"] = json.dumps({"language_instruction": f'"{instruction}"'})
        for episode, count in enumerate(lengths):
            demo, shown = data.create_group(f"demo_{episode}"), numbers(episode, count + 1)
            demo["actions"], demo["states"] = actions(count, 7), states(shown[:-1], 9)
            demo["rewards"] = demo["dones"] = last_only(count, np.uint8)
            names = ["joint_states"] if instruction else ["robot0_eef_pos", "robot0_joint_vel"]
            seen = {name: states(shown, 3) for name in [*names, "object"]}
            seen |= {"agentview_image": pictures(shown)} if camera else {}
            for name, rows in seen.items() if observed else ():
                demo[f"obs/{name}"] = rows[:-1]
                if not instruction:
                    demo[f"next_obs/{name}"] = rows[1:]
        names = [f"demo_{episode}" for episode in range(len(lengths))]
        file["mask/train"], file["mask/valid"] = (
            np.array(names[:-1], "S"),
            np.array(names[-1:], "S"),
        )
    return Path(path)


def aloha(folder, lengths=LENGTHS, jpeg=False, base=False, reward=False, paint=picture):
    """ALOHA itself records no reward."""
    Path(folder).mkdir()
    for episode, count in enumerate(lengths):
        shown = numbers(episode, count)
        rows = np.stack([paint(number) for number in shown])
        with h5py.File(f"{folder}/episode_{episode}.hdf5", "w") as file:
            if jpeg:  # OpenCV takes the first channel for blue.
                data = [encoded(row[..., ::-1], "JPEG") for row in rows]
                file["compress_len"] = [list(map(len, data))]
                rows = np.array(data).view(np.uint8).reshape(count, -1)
            file["observations/images/top"], file["action"] = rows, actions(count, 14)
            file["observations/qpos"] = file["observations/qvel"] = states(shown, 14)
            if reward:
                file["reward"] = last_only(count, float)
            if base:
                file["base_action"] = states(shown, 2)
    return Path(folder)


def maniskill(path, lengths=LENGTHS, mode="rgb"):
    """Every episode but the second succeeds."""
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for episode, count in enumerate(lengths):
            traj, shown = file.create_group(f"traj_{episode}"), numbers(episode, count + 1)
            traj["actions"], traj["rewards"] = actions(count, 4), np.linspace(0, 1, count)
            traj["terminated"] = traj["success"] = last_only(count, bool) & (episode != 1)
            traj["truncated"] = np.zeros(count, bool)
            traj["env_states/actors/cube"] = states(shown, 13)
            if mode == "state":
                traj["obs"] = states(shown, 6)
            elif mode == "rgb":
                traj["obs/agent/qpos"] = states(shown, 9)
                traj["obs/extra/is_grasped"] = last_only(count + 1, bool)
                traj["obs/sensor_param/base_camera/intrinsic_cv"] = np.ones((count + 1, 3, 3))
                traj["obs/sensor_data/base_camera/rgb"] = pictures(shown)
            else:
                traj.create_group("obs")
    episodes = [{"episode_id": episode, "success": episode != 1} for episode in range(len(lengths))]
    meta = {"env_info": {"env_id": "PickCube-v1", "env_kwargs": {}}, "episodes": episodes}
    Path(path).with_suffix(".json").write_text(json.dumps(meta))
    return Path(path)
