"""The HDF5 layouts of robomimic, LIBERO, ALOHA and ManiSkill, and LeRobot's joints and tasks."""

import json
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

from rlplatform import InputError
from rlplatform.data.config import DatasetConfig
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.inspection import as_text
from rlplatform.rl.transitions import prepare_transitions
from tests.data import files, layouts
from tests.data.files import assert_aligned, numbers, prepared, report, shown

LENGTHS = dict(enumerate(layouts.LENGTHS))
WITH_FINAL = {episode: numbers(episode, count + 1) for episode, count in LENGTHS.items()}


def opened(path):
    return open_dataset(DatasetConfig(path=str(path)))


def inputs(path, **settings):
    return [each.name for each in prepared(path, **settings).spaces.inputs]


def test_robomimic_keeps_the_final_observation_of_next_obs():
    found = report(path := layouts.robomimic("set.hdf5"))
    assert (found.format, found.fps, found.tasks, found.warnings) == ("robomimic", 20, ["Lift"], [])
    assert found.lengths == LENGTHS
    assert shown(path, "obs/agentview_image") == WITH_FINAL
    rows = prepared(path).load()
    assert_aligned(rows)
    assert (len(rows["reward"]), rows["terminated"].sum(), rows["unseen"].sum()) == (21, 3, 0)


def test_robomimic_shows_the_objects_only_to_a_policy_without_cameras():
    assert inputs(layouts.robomimic("a.hdf5")) == ["obs/agentview_image", "obs/robot0_eef_pos"]
    assert inputs(layouts.robomimic("b.hdf5", camera=False)) == ["obs/object", "obs/robot0_eef_pos"]


def test_demos_are_in_the_order_of_their_numbers():
    with opened(layouts.robomimic("set.hdf5", [2] * 12, camera=False)) as dataset:
        firsts = [(e.index, e.read()["obs/object"][0, 0]) for e in dataset.episodes]
    assert firsts == [(episode, 64 * episode) for episode in range(12)]


def test_a_mask_chooses_episodes_and_leaves_out_the_faults_of_others():
    with h5py.File(path := layouts.robomimic("set.hdf5"), "a") as file:
        del file["data/demo_2/actions"]
    assert "Masks:    train (episodes 0-1)\n          valid (episode 2)" in as_text(report(path))
    with pytest.raises(InputError, match=r"episode 2: set\.hdf5 has no actions"):
        prepared(path)
    assert prepared(path, mask="train").lengths == (5, 7)
    assert prepared(path, mask="train", exclude="0").lengths == (7,)
    with pytest.raises(InputError, match="are: train, valid"):
        report(path, mask="trian")
    with pytest.raises(InputError, match="are: none"):
        report(files.d4rl("flat.hdf5"), mask="train")


def test_a_folder_of_libero_is_one_dataset_with_a_task_for_each_file():
    layouts.robomimic("suite/a_demo.hdf5", instruction="open the drawer")
    layouts.robomimic("suite/b_demo.hdf5", [4, 3], instruction="close the drawer")
    found = report("suite")
    assert found.episodes_by_task == {"open the drawer": [0, 1, 2], "close the drawer": [3, 4]}
    assert (found.masks["valid"], found.warnings) == ([2, 4], [])
    assert "          close the drawer (episodes 3-4)" in as_text(found)
    assert inputs("suite") == ["obs/agentview_image", "obs/joint_states"]
    assert_aligned(prepared("suite").load())


@pytest.mark.parametrize("write", [layouts.robomimic, layouts.maniskill])
def test_versions_of_the_same_demonstrations_are_not_joined(write):
    write("set/raw.h5"), write("set/image.h5")
    with pytest.raises(InputError, match=r"Give one of those in it, such as .*image\.h5"):
        report("set")


def test_a_list_of_files_is_observed_as_one_of_them_is():
    paths = [str(layouts.robomimic(name, camera=False)) for name in ("a.hdf5", "b.hdf5")]
    listed = prepare_transitions(DatasetConfig(path=paths, mask="train"), None, None, 0)
    assert [each.name for each in listed.spaces.inputs] == inputs(paths[0])
    assert listed.lengths == (5, 7, 5, 7)


def test_a_raw_file_is_observed_through_the_simulators_state_with_a_warning():
    raw = layouts.robomimic("a.hdf5", observed=False), layouts.maniskill("b.h5", mode="none")
    assert [inputs(path) for path in raw] == [["states"], ["env_states/actors/cube"]]
    assert all("has no observations" in report(path).warnings[0] for path in raw)


@pytest.mark.parametrize("jpeg", [False, True])
def test_aloha_has_a_file_for_each_episode(jpeg):
    path = layouts.aloha("set", jpeg=jpeg, reward=True)
    (path / "episode_1.hdf5").rename(path / "episode_10.hdf5")
    found = report(path)
    assert (found.format, found.lengths, found.warnings) == ("aloha", {0: 5, 2: 6, 10: 7}, [])
    assert found.joints["action"][6:8] == ["left_gripper", "right_waist"]
    assert inputs(path) == ["images/top", "qpos"]
    assert_aligned(prepared(path).load())
    assert report(path / "episode_2.hdf5").lengths == {2: 6}


def test_aloha_has_the_same_colours_whether_or_not_opencv_compressed_it():
    cv2 = pytest.importorskip("cv2")
    orange = np.full((48, 64, 3), (250, 120, 10), np.uint8)
    path = layouts.aloha("set", [2, 2], paint=lambda number: orange)
    with h5py.File(path / "episode_1.hdf5", "a") as file:
        del file["observations/images/top"]
        padded = np.pad(cv2.imencode(".jpg", orange)[1].ravel(), (0, 99))
        file["observations/images/top"] = [padded, padded]
    with opened(path) as dataset:
        for episode in dataset.episodes:
            first = next(episode.clip("observations/images/top").decode())
            assert np.abs(first.astype(int) - orange).max() < 4


def test_mobile_aloha_commands_the_base_in_the_same_action():
    found = report(path := layouts.aloha("set", base=True))
    assert (found.joints["action"][14], found.warnings) == ("base_linear_velocity", [])
    with opened(path) as dataset:
        assert dataset.episodes[1].read()["action"][:, 14].tolist() == numbers(1, 7)


def test_alohas_depth_is_a_camera():
    with h5py.File(layouts.aloha("set", [3]) / "episode_0.hdf5", "a") as file:
        file["observations/images/top_depth"] = np.full((3, 48, 64), 900, np.uint16)
    assert report("set").cameras == ["observations/images/top", "observations/images/top_depth"]


def test_a_damaged_file_of_aloha_costs_one_episode():
    first = layouts.aloha("set") / "episode_0.hdf5"
    first.write_bytes(first.read_bytes()[:3000])
    found = report("set")
    assert (found.bad_episodes, found.lengths) == ([0], {1: 7, 2: 6})
    assert "episode_0.hdf5 cannot be read as HDF5" in found.warnings[0]


def test_few_files_are_open_at_once_and_none_afterwards():
    def held():
        return sum(file.path.endswith(".hdf5") for file in psutil.Process().open_files())

    before = held()
    with opened(layouts.aloha("set", [2] * 10)) as dataset:
        clips = [episode.clip("observations/images/top") for episode in dataset.episodes]
        assert sum(len(list(clip.decode())) for clip in clips) == 20
        assert held() - before <= 4
    assert held() <= before


def test_maniskill_has_nested_observations_and_one_more_of_them_than_actions():
    found = report(path := layouts.maniskill("set/trajectory.h5"))
    assert (found.format, found.tasks, found.lengths) == ("maniskill", ["PickCube-v1"], LENGTHS)
    assert (found.masks, found.warnings) == ({"success": [0, 2], "failure": [1]}, [])
    assert shown(path.parent, "obs/sensor_data/base_camera/rgb") == WITH_FINAL
    assert inputs(path) == ["obs/agent/qpos", "obs/extra/is_grasped", *found.cameras]
    rows = prepared(path).load()
    assert_aligned(rows)
    assert (len(rows["reward"]), rows["terminated"].sum()) == (21, 2)


def test_a_success_that_is_lost_again_is_no_sign_of_a_reset():
    with h5py.File(path := layouts.maniskill("set.h5", mode="state"), "a") as file:
        file["traj_0/terminated"][2] = True
    assert (report(path).warnings, inputs(path)) == ([], ["obs"])


@pytest.mark.parametrize(
    "text", [None, "{", '{"env_info": 3, "episodes": [1, {"episode_id": []}]}']
)
def test_maniskill_is_read_whatever_became_of_its_json(text):
    beside = layouts.maniskill("set.h5", mode="state").with_suffix(".json")
    beside.unlink() if text is None else beside.write_text(text)
    found = report("set.h5")
    assert (found.lengths, found.tasks, found.masks) == (LENGTHS, [], {})


@pytest.mark.parametrize("name", ["data/demo_1", "data/demo_1/obs", "data/demo_1/actions"])
def test_a_link_to_another_file_is_not_followed(name):
    other = layouts.robomimic("other.hdf5", camera=False)
    with h5py.File(path := layouts.robomimic("set.hdf5", camera=False), "a") as file:
        del file[name]
        file[name] = h5py.ExternalLink(str(other), name)
    found = report(path)
    assert (found.bad_episodes, "as a link" in found.warnings[0]) == ([1], True)


@pytest.mark.parametrize(
    ("names", "joints"),
    [
        (["a", "b"], ["a", "b"]),
        ([["a", "b"]], ["a", "b"]),
        ({"motors": ["a", "b"]}, ["a", "b"]),
        ({"b": 1, "a": 0}, ["a", "b"]),
        ({"left": ["a"], "right": ["a"]}, ["left.a", "right.a"]),
        (["actions"], None),  # the name of the axis
        ([1, 2], None),
        ("ab", None),
        (None, None),
    ],
)
def test_lerobot_names_its_joints_in_several_ways(names, joints):
    file = files.lerobot("set", camera=None) / "meta/info.json"
    features = json.loads(file.read_text())["features"]
    features["action"]["names"] = names
    files.edit_json(file, features=features)
    found = report("set")
    assert found.joints.get("action") == joints
    assert joints is None or f"Joints:   action: {', '.join(joints)}" in as_text(found)


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_each_episode_of_lerobot_has_its_task_even_without_the_list_of_tasks(version):
    root = files.lerobot("set", version, camera=None)
    assert report(root).episodes_by_task == {"count": [0, 1, 2]}
    next(root.glob("meta/tasks.*")).unlink()
    assert report(root).episodes_by_task == {"count": [0, 1, 2]}


def test_the_rows_say_which_task_an_episode_of_lerobot_has():
    root = files.lerobot("set", "v2.1", camera=None)
    lines = '{"task_index": 4, "task": "sort"}\n{"task_index": 0, "task": "count"}\n'
    Path(root / "meta/tasks.jsonl").write_text(lines)
    file = root / "data/chunk-000/episode_000001.parquet"
    files.edit_rows(file, lambda rows: [row.update(task_index=4) for row in rows])
    assert report(root).episodes_by_task == {"count": [0, 2], "sort": [1]}
