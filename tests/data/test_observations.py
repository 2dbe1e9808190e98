"""The same observations, recorded in each format, give a model what their environment gives it."""

import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box
from PIL import Image

import rlplatform
from rlplatform import InputError
from rlplatform.algorithms.classifier.examples import open_examples
from rlplatform.core.spaces import Input, Spaces
from rlplatform.data.config import DatasetConfig
from rlplatform.data.formats import detect
from rlplatform.data.matching import adopt
from rlplatform.data.pictures import read_picture
from rlplatform.data.sources import Target
from rlplatform.envs.spaces import describe_spaces
from rlplatform.experiment.request import resolve
from rlplatform.rl.policy import Policy
from rlplatform.rl.transitions import prepare_transitions
from tests.algorithms.classifier import samples
from tests.data import files
from tests.data.files import prepared, report
from tests.helpers import LIGHT, assert_same_run, tdmpc_config

ROWS, ACTION = 5, Box(-1, 1, (1,))
ACTIONS = np.linspace(-1, 1, ROWS, dtype=np.float32)[:, None]
CONFIG = tdmpc_config()
# Each space, and whether a model sees it as a picture.
KINDS = {
    "bytes": (Box(0, 255, (8, 10, 3), np.uint8), True),
    "bytes, channels first": (Box(0, 255, (3, 8, 10), np.uint8), True),
    "floats to 1": (Box(0, 1, (3, 8, 10)), True),
    "floats to 255": (Box(0, 255, (8, 10, 3)), True),
    "floats from -1": (Box(-1, 1, (8, 10, 3), np.float64), True),
    "integers to 255": (Box(0, 255, (8, 10, 3), np.int64), True),
    "grey": (Box(0, 255, (8, 10), np.uint8), True),
    "grey with a channel": (Box(0, 255, (8, 10, 1), np.uint8), True),
    "grey floats": (Box(0, 1, (1, 8, 10)), True),
    "alpha": (Box(0, 255, (8, 10, 4), np.uint8), True),
    "mask": (Box(0, 1, (8, 10, 1), np.uint8), True),
    "mask of bools": (Box(0, 1, (8, 10, 1), bool), True),
    "millimetres": (Box(0, 4000, (8, 10, 1), np.uint16), True),
    "metres": (Box(0, 5, (8, 10, 1)), True),
    "standardised": (Box(-2.5, 2.5, (3, 8, 10)), True),
    "stack": (Box(0, 1, (2, 8, 10, 3)), True),
    "stack of grey": (Box(0, 255, (4, 8, 10), np.uint8), True),
    "table": (Box(0, 5, (8, 10)), False),
    "matrix": (Box(-1, 1, (3, 3)), False),
    "tiny grid": (Box(0, 255, (7, 7, 3), np.uint8), False),
    "bools": (Box(0, 1, (4,), bool), False),
    "integers": (Box(-9, 9, (4,), np.int32), False),
    "Discrete": (spaces.Discrete(4, start=2), False),
    "MultiDiscrete": (spaces.MultiDiscrete([3, 5]), False),
    "MultiBinary": (spaces.MultiBinary(3), False),
    "MultiBinary board": (spaces.MultiBinary((2, 8, 8)), False),
}


class Eyes(Policy):
    decide, device = None, "cpu"


def draw(space):
    space.seed(0)
    return np.stack([space.sample() for _ in range(ROWS)])


def in_d4rl(values, space=None):
    return files.d4rl("set.h5", ROWS, observations=values, terminals=[ROWS - 1], timeouts=[])


def in_minari(values, space, format="hdf5"):
    described = {"type": type(space).__name__}
    if isinstance(space, Box):
        described |= {"dtype": space.dtype.name, "shape": space.shape}
        described |= {"low": space.low.tolist(), "high": space.high.tolist()}
    elif isinstance(space, spaces.Discrete):
        described |= {"start": int(space.start), "n": int(space.n)}
    Path("set/data").mkdir(parents=True)
    meta = {"data_format": format, "observation_space": json.dumps(described)}
    Path("set/data/metadata.json").write_text(json.dumps(meta))
    steps = {"actions": ACTIONS[:, 0], "rewards": np.ones(ROWS)}
    if format == "hdf5":
        with h5py.File("set/data/main_data.hdf5", "w") as file:
            group = file.create_group("episode_0")
            group.update({name: x[:-1] for name, x in steps.items()} | {"observations": values})
    else:
        flat = pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)
        table = pa.table(steps | {"observations": flat})
        files.write_table(Path("set/data/0/part-0.parquet"), table)
    return "set"


def in_minari_tables(values, space):
    return in_minari(values, space, "parquet")


def in_lerobot(values, space=None, feature=None, **columns):
    if not feature:
        feature = {"dtype": values.dtype.name, "shape": values.shape[1:] or [1]}
        shape, values = values.shape, pa.array(values.ravel())
        for size in shape[:0:-1]:
            values = pa.FixedSizeListArray.from_arrays(values, size)
    columns |= {"action": ACTIONS[:, 0], "next.reward": np.arange(ROWS) == ROWS - 1}
    table = pa.table(columns | {"observation.state": values})
    files.write_table(Path("set/data/chunk-000/episode_000000.parquet"), table)
    info = {"codebase_version": "v2.1", "fps": 10, "features": {"observation.state": feature}}
    Path("set/meta").mkdir()
    Path("set/meta/info.json").write_text(json.dumps(info))
    return "set"


def environment(space):
    return describe_spaces(space, ACTION, "Test")


def beside(space):
    return Target("Test", environment(space), False, (10,), 1)


def assert_sees_alike(transitions, live, values):
    """Return what a policy with the spaces `live` makes of `values`."""
    policy, rows = Eyes(CONFIG, live), transitions.load()
    seen = [policy.prepare(policy.batch_of_one(each)) for each in values]
    assert {f"observation/{key}" for key in seen[0]} == {key for key in rows if "/" in key}
    for key in seen[0]:
        expected = np.concatenate([each[key] for each in seen])
        np.testing.assert_array_equal(rows[f"observation/{key}"][: len(values)], expected)
    return seen[0]


@pytest.mark.parametrize("store", [in_d4rl, in_minari, in_minari_tables, in_lerobot])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_read_as_its_environment_gives_it(kind, store):
    space, is_picture = KINDS[kind]
    path = store(values := draw(space), space)
    together = prepared(path, target := beside(space))
    assert ("image0" in assert_sees_alike(together, target.spaces, values)) == is_picture
    if kind == "mask" and "minari" not in store.__name__:
        alone = prepared(path, picture_range={report(path).cameras[0]: [0, 1]})
    else:
        alone = prepared(path)
    assert_sees_alike(alone, adopt(alone.spaces, target.spaces, "Test", (10,), 1), values)


def as_encoded(values, how):
    rows = [files.encoded(x[..., 0] if x.shape[2:] == (1,) else x) for x in values]
    if how == "parquet":
        return in_lerobot(rows, feature={"dtype": "image", "shape": values.shape[1:]})
    if how == "padded":
        longest = max(map(len, rows))
        return in_d4rl(np.stack([np.frombuffer(x.ljust(longest, b"\0"), "u1") for x in rows]))
    if how == "strings":
        return in_d4rl(np.array(rows))
    ragged = np.empty(ROWS, h5py.vlen_dtype(np.uint8))
    for number, row in enumerate(rows):
        ragged[number] = np.frombuffer(row, np.uint8)
    return in_d4rl(ragged)


@pytest.mark.parametrize("how", ["parquet", "padded", "strings", "ragged"])
@pytest.mark.parametrize("kind", ["bytes", "grey", "grey with a channel", "alpha", "millimetres"])
def test_encoded_pictures_are_too(kind, how):
    path = as_encoded(values := draw(space := KINDS[kind][0]), how)
    assert_sees_alike(prepared(path, beside(space)), environment(space), values)
    alone = prepared(path)
    assert_sees_alike(alone, adopt(alone.spaces, environment(space), "Test", (10,), 1), values)


def test_nested_keys_keep_their_order_and_a_loaded_policy_takes_them_nested():
    joints = spaces.Tuple([Box(n, n + 1, (1,)) for n in range(11)])
    space = spaces.Dict([("z", Box(20, 21, (1,))), ("a", spaces.Dict(joints=joints))], seed=0)
    values, env = [space.sample() for _ in range(ROWS)], environment(space)
    columns = {
        f"observations/{each.name}": np.stack([each.pick(x) for x in values]) for each in env.inputs
    }
    path = files.d4rl("set.h5", ROWS, observations=None, terminals=[4], timeouts=[], **columns)
    assert_sees_alike(prepared(path, beside(space)), env, values)
    alone = prepared(path)
    assert_sees_alike(alone, alone.spaces, values)
    assert_sees_alike(alone, adopt(alone.spaces, env, "Test", (10,), 1), values)


@pytest.mark.parametrize("stored", ["bytes", "floats to 1", "floats to 255", "floats from -1"])
@pytest.mark.parametrize("live", ["bytes", "floats to 1", "floats to 255"])
def test_colours_are_converted_between_conventions(stored, live):
    def convert(kind):
        box = KINDS[kind][0]
        values = colours.transpose(0, 3, 1, 2) if box.shape[0] == 3 else colours
        scale = (float(box.high.max()) - float(box.low.min())) / 255
        return (box.low + values * scale).astype(box.dtype)

    colours, space = draw(KINDS["bytes"][0]), KINDS[live][0]
    found = prepared(in_d4rl(convert(stored)), beside(space))
    assert_sees_alike(found, environment(space), convert(live))


def test_a_depth_map_with_no_channel_is_a_picture_if_a_setting_or_the_environment_says_so():
    values, space = draw(KINDS["metres"][0]), KINDS["metres"][0]
    path = in_d4rl(values[..., 0])
    assert_sees_alike(prepared(path, beside(space)), environment(space), values)
    alone = prepared(path, picture_range={"observations": [0, 5]})
    flat = adopt(alone.spaces, environment(KINDS["table"][0]), "Test", (10,), 1)
    assert "image0" in assert_sees_alike(alone, flat, values[..., 0])


@pytest.mark.parametrize(
    ("stored", "live", "warning"),
    [
        (Box(0, 5, (8, 10)), None, "flattened into a state of 80 numbers"),
        (Box(0, 255, (300,), np.uint8), None, "flattened into a state of 300 numbers"),
        (
            Box(0, 5, (8, 10)),
            Box(0, 5, (8, 10)),
            "In Test, observation is float32 [8, 10]. It is f",
        ),
        (Box(0, 5, (8, 10, 1)), None, "no usual range fits it"),
        (Box(0, 9, (8, 10, 1)), Box(0, 5, (8, 10, 1)), "what lies beyond is clipped"),
        (Box(0, 2, (8, 10, 1)), Box(0, 2000, (8, 10, 1)), "fewer than 8 of its 256 levels"),
        (Box(0, 1, (8, 10, 3)), Box(-1, 1, (8, 10, 3)), "could be meant from 0 to 1"),
        (Box(0, 1, (8, 10, 1), np.uint8), None, "unless it is a mask"),
        (Box(0, 1, (2, 3)), Box(0, 1, (3, 2)), "transpose it"),
        (Box(-180, 180, (2,)), Box(-3.2, 3.2, (2,)), "in the same units"),
    ],
)
def test_what_may_be_misread_is_warned_of(stored, live, warning, caplog):
    prepared(in_d4rl(draw(stored)), live and beside(live))
    assert warning in caplog.text


@pytest.mark.parametrize("kind", ["bytes", "floats to 1", "floats from -1", "matrix", "Discrete"])
def test_what_is_clear_is_not(kind, caplog):
    prepared(in_d4rl(draw(KINDS[kind][0])), beside(KINDS[kind][0]))
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == [
        "rewards is 1 throughout, so it shows no goal."
    ]


@pytest.mark.parametrize(
    ("values", "live", "message"),
    [
        (np.full((ROWS, 8, 10, 3), -7.0), KINDS["bytes"][0], r"picture_range.observations=\[LOW"),
        (np.full((ROWS, 8, 10, 3), np.nan), KINDS["bytes"][0], "NaN or infinity at frame 0"),
        (np.ones((ROWS, 8, 10), np.uint8), KINDS["table"][0], "Nothing in it clearly stands"),
        (np.ones((ROWS, 8, 10, 4), np.uint8), KINDS["bytes"][0], r"is \[8, 10, 4\]"),
        (np.full(ROWS, 2.5), KINDS["Discrete"][0], "has fractions"),
    ],
)
def test_what_cannot_be_read_alike_is_refused(values, live, message):
    with pytest.raises(InputError, match=message):
        prepared(in_d4rl(values), beside(live))


def test_inspect_lists_float_pictures_as_a_camera_and_draws_them(call):
    path = in_d4rl(values := draw(KINDS["metres"][0]))
    found = json.loads(call("data", "inspect", path, "--sheet", "sheet.png", "--json")[1])
    assert (found["cameras"], "no usual range" in found["warnings"][1]) == (["observations"], True)
    assert found["columns"]["observations"]["mean"] == pytest.approx(values.mean())
    assert np.asarray(Image.open("sheet.png"))[20:130, 2:150].std() > 30


def test_a_model_that_learned_pictures_as_a_state_goes_on_so(caplog):
    path = in_d4rl(values := draw(space := KINDS["floats to 1"][0]))
    stored = Spaces((Input((), "state", space.shape, "float32"),), (1,), "float32", (-1,), (1,))
    found = prepared(path, Target("the stored model", stored, True))
    assert_sees_alike(found, adopt(stored, environment(space), "Test", (10,), 1), values)
    assert "learned the picture observation as a state" in caplog.text


def walk(**arrays):
    """Four episodes of five rows, of which `timeouts` marks only the first and the last."""
    row = np.arange(20)
    states = np.float32(np.c_[row // 5 * 100, row % 5])
    usual = {"observations": states, "next_observations": states + np.float32([0, 1])}
    return files.d4rl("walk.h5", 20, **usual | {"timeouts": [4, 19]} | arrays)


@pytest.mark.integration
def test_a_run_that_began_with_the_former_reading_continues_exactly(monkeypatch, capfd):
    pictures = np.random.default_rng(0).random((20, 1, 8, 8), np.float32)
    with h5py.File(walk()) as file:
        nested = {f"{name}/arm": file[name][:] for name in ("observations", "next_observations")}
    path = walk(
        observations=None, next_observations=None, **nested, **{"observations/eye": pictures}
    )
    settings = {"dataset.path": str(path), "env.id": None, "steps": 0, "eval_every": 2}
    with monkeypatch.context() as patch:
        opened = detect.open_dataset
        patch.setattr(detect, "open_dataset", lambda *given: opened(*given, former=True))
        whole = rlplatform.run(LIGHT, name="whole", offline_steps=4, **settings)
        rlplatform.run(LIGHT, name="old", offline_steps=2, **settings)
    old = rlplatform.run(LIGHT, name="old", offline_steps=4, **settings)
    assert_same_run(whole.run, old.run)
    assert rlplatform.load(old).shapes == {"state": (66,)}
    assert "read the dataset otherwise" in capfd.readouterr().err
    with pytest.raises(InputError, match="this run was trained on 0"):
        prepare_transitions(
            DatasetConfig(path=str(path)), None, None, 0, expected="0", trained_on=""
        )


@pytest.mark.parametrize(
    ("arrays", "settings"),
    [
        ({}, {}),
        ({"timeouts": None, "episode_terminals": [4, 19]}, {}),
        ({"timeouts": None}, {"max_episode_steps": 8}),
        ({"timeouts": None, "next_observations": None, "truncations": [4, 9, 14]}, {}),
        ({"next_observations": None, "terminations": [9, 14]}, {}),
    ],
)
def test_d4rl_episodes_are_cut_at_every_reset(arrays, settings):
    assert list(report(walk(**arrays), **settings).lengths.values()) == [5] * 4


def test_a_cut_episode_ends_in_its_own_final_observation(caplog):
    rows = prepared(walk()).load()
    assert rows["observation/state"][10:13].tolist() == [[100, 4], [100, 5], [200, 0]]
    assert not rows["terminated"].any()
    assert "does not flag 2 reset(s) that next_observations shows" in caplog.text


def test_neither_rounding_nor_a_placeholder_is_taken_for_a_reset():
    states = np.random.default_rng(0).random((21, 2))
    rounded = report(walk(observations=states[:-1], next_observations=np.float16(states[1:])))
    assert (rounded.episodes, any("next_obs" in x for x in rounded.warnings)) == (2, False)
    blank = report(walk(next_observations=np.zeros((20, 2))))
    assert (blank.episodes, "not taken for resets" in blank.warnings[0]) == (2, True)


@pytest.mark.parametrize(
    ("columns", "warned"),
    [
        ({"next.done": [False, True, False, False, True]}, True),
        ({"next.done": [False, False, False, True, True]}, False),
        ({"next.observation.state": [1.0, 2, 9, 4, 5]}, True),
        ({"next.observation.state": [1.0, 2, 3, 4, 9]}, False),
    ],
)
def test_episodes_that_were_joined_in_another_format_are_warned_of(columns, warned, caplog):
    prepared(in_lerobot(np.arange(5.0), **columns))
    assert ("as if two episodes were joined" in caplog.text) == warned


def lamps(scale, dtype, shape):
    """Ten episodes, whose pictures are bright in the frames with a reward."""
    lit = np.arange(40) % 4 == 3
    noise = np.random.default_rng(0).integers(50, size=(40, *shape))
    values = ((noise.T + 200 * lit).T * scale).astype(dtype)
    ends = np.flatnonzero(lit).tolist()
    return files.d4rl("set.h5", 40, observations=values, rewards=1.0 * lit, timeouts=ends), values


def test_a_classifier_reads_floats_as_it_reads_bytes():
    def frames(*kind):
        config = resolve("classifier", {"dataset.path": str(lamps(*kind)[0])}).config
        with open_examples(config) as (examples, entries):
            entries[0].build()
            return np.array(examples.frames[0].load())

    assert np.array_equal(frames(1 / 255, "f4", (8, 8, 3)), frames(1, "u1", (8, 8, 3)))


@pytest.mark.integration
@pytest.mark.parametrize(("scale", "dtype", "shape"), [(1, "u1", (8, 8)), (9, "u2", (8, 8, 1))])
def test_a_classifier_scores_a_dataset_as_it_scores_its_frames(scale, dtype, shape, call, no_plots):
    path, values = lamps(scale, dtype, shape)
    run = samples.train(steps=5, latency=False, **{"dataset.path": str(path)})
    direct = rlplatform.load(run)({"observations": values.reshape(40, 8, 8, 1)})[:, 1]
    Image.fromarray(values[3].reshape(8, 8)).save("lit.png")
    for given, expected in ((path, direct), ("lit.png", direct[3:4])):
        found = json.loads(call("predict", run.run, given, "--json")[1])["predictions"]
        assert [x["probability"] for x in found] == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("rlplatform.algorithms.classifier.plots.Plots.draw", lambda *_: {})


def test_a_picture_file_of_floats_or_of_depth_is_not_silently_black(caplog):
    Image.fromarray(np.full((8, 8), 0.4, np.float32)).save("floats.tif")
    assert np.unique(read_picture(Path("floats.tif"))).tolist() == [102]
    Image.fromarray(np.full((8, 8), 900, np.uint16)).save("depth.png")
    read_picture(Path("depth.png").absolute())
    assert "read as nearly black" in caplog.text
