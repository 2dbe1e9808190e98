import os
import pickle
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rlplatform.data.dataset import Unreadable
from rlplatform.data.pickles import as_array, read_numpy

FILE = Path("a.npy")
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
NUMBERS = st.sampled_from(["<f4", ">f8", "<f2", "<i8", "u1", "?"])


@in_one_folder
@given(arrays.arrays(NUMBERS, arrays.array_shapes(min_side=0)), st.integers(2, 5), st.booleans())
def test_arrays_come_back_from_every_way_of_saving_them(array, protocol, turned):
    array = array.T if turned else array
    content = {np.int64(3): array, "text": np.array(["a"]), "list": np.array([None, {}])}
    FILE.write_bytes(pickle.dumps(content, protocol))
    found = [read_numpy(FILE)[3]]
    np.save(FILE, content)
    found.append(read_numpy(FILE)[3])
    np.save(FILE, array)
    for each in (*found, read_numpy(FILE)):
        np.testing.assert_array_equal(as_array(each), array)


def test_a_pickle_runs_nothing():
    class Calling:
        def __reduce__(self):
            return os.mkdir, ("made",)

    for save in (lambda x: FILE.write_bytes(pickle.dumps(x)), lambda x: np.save(FILE, x)):
        save({"frames_features": np.ones(2), "other": Calling()})
        with pytest.raises(Unreadable, match=r"a.npy is a pickle that calls 'posix.mkdir'"):
            read_numpy(FILE)
    assert not Path("made").exists()


@in_one_folder
@given(st.integers(0, 150), st.integers(0, 255))
def test_a_damaged_pickle_is_read_or_refused_and_spoils_no_other(place, byte):
    data = bytearray(clean := pickle.dumps({"x": np.arange(4.0)}))
    data[place] = byte
    FILE.write_bytes(data)
    with suppress(Unreadable):
        read_numpy(FILE)
    FILE.write_bytes(clean)
    assert as_array(read_numpy(FILE)["x"]).tolist() == [0, 1, 2, 3]
