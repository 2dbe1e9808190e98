import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlplatform.runs.state import decode, encode

plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
trees = st.recursive(
    plain,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(plain, inner),
    max_leaves=10,
)


@given(trees)
def test_structure_survives_with_its_types(tree):
    assert repr(decode(encode(tree))) == repr(tree)


def test_tensors_survive_shared_strided_empty_or_with_clashing_names():
    base = torch.arange(6.0).reshape(2, 3)
    state = {"a/b": base, "a": {"b": base.T}, 0: base.bfloat16(), "0": base[:0], "": base[0, 1]}
    torch.testing.assert_close(decode(encode(state)), state, atol=0, rtol=0)


def test_numpy_survives():
    generator = np.random.default_rng(0)
    state = [generator.bit_generator.state, np.arange(4, dtype=np.uint32)[::-1], np.float32(0.1)]
    assert repr(decode(encode(state))) == repr(state)


def test_an_object_is_refused_by_its_place():
    with pytest.raises(TypeError, match="Linear at 'parts/0'"):
        encode({"parts": [torch.nn.Linear(1, 1)]})


def test_encoding_holds_no_copy_until_garbage_is_collected():
    state = {"pictures": np.zeros(10**7, np.uint8)}
    tracemalloc.start()
    encode(state)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 10**7 < peak
