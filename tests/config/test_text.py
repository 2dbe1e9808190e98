import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlplatform import InputError
from rlplatform.config import text
from rlplatform.experiment.request import resolve

CLEAN = "preset: tdmpc-pendulum\nname: café\nlr: 3e-4\nenv:\n  kwargs:\n    g: 9.5\n"

scalars = st.none() | st.booleans() | st.integers(-(10**18), 10**18) | st.text()
scalars |= st.floats(allow_nan=False, allow_infinity=False)
scalars |= st.sampled_from(["1e3", "007", "no", "None", "~", "1_0", "a: b", "# c", "2024-01-01"])
keys = st.text("abc._ 1", min_size=1)
trees = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=6
)


def read(tmp_path, content):
    path = tmp_path / "config.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve(path, {}).config


@given(st.dictionaries(keys, trees, min_size=1, max_size=4))
def test_what_is_dumped_reads_back_the_same(tree):
    assert text.untyped(text.parse(text.dump(tree), "test")) == tree


@given(st.text("ab:-[]{},&*!|>'\"#%?< \n\t1.e\\", max_size=30) | st.text(max_size=10))
def test_any_text_is_either_read_or_refused(content):
    try:
        tree = text.parse(content, "here")
    except InputError as error:
        assert str(error).startswith("here")
    else:
        assert tree is None or isinstance(tree, str | list | dict)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace("  ", "\xa0\xa0"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("env:\n  kwargs:\n    g", "env.kwargs.g"),
    ],
)
def test_a_file_as_people_save_it_equals_a_clean_one(tmp_path, saved):
    config = read(tmp_path, saved)
    assert config == read(tmp_path, CLEAN)
    assert (config.name, config.lr, config.env.kwargs) == ("café", 3e-4, {"g": 9.5})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("content", ["é", "name: Größe µ½ “€5”\n", "œuf # coding: cp1252\n", "×°§"])
def test_a_short_text_is_read_letter_for_letter_in_each_encoding(content, encoding):
    assert text.decode(content.encode(encoding)) == content


@given(st.text().filter(lambda content: not content.startswith("\ufeff")))
def test_utf_8_is_never_taken_for_another_encoding(content):
    assert text.decode(content.encode()) == content


def test_a_note_in_an_unknown_encoding_leaves_the_rest_readable():
    assert text.decode("0,9,失敗、落下\n1,4,".encode("shift_jis")).endswith("\n1,4,")


def test_arguments_with_no_declared_type_mean_what_they_do_in_other_yaml(tmp_path):
    config = read(tmp_path, CLEAN + "    all: [no, On, None, none, 1e-3, '1', 010]\n")
    assert config.env.kwargs["all"] == [False, True, None, "none", 0.001, "1", 10]


def test_anchors_and_merges_work(tmp_path):
    config = read(tmp_path, CLEAN + "    a: &a {x: 1, y: 2}\n    b: {<<: *a, y: 3}\n")
    assert config.env.kwargs["b"] == {"x": 1, "y": 3}


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}, *a{i}]\n" for i in range(20)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "lr: 1e-3\n", "line 7 sets 'lr' a second time"),
        (CLEAN + "env.kwargs: {g: 1}\n", "env.kwargs.g is set twice"),
        (CLEAN + "  id: a\nenv.id: b\n", "env.id is set twice"),
        ("env:\n\tid: x\n  kwargs: {}\n", "line 2 .* tabs"),
        ('storage: "C:\\Users\\me"\n', "single quotes"),
        ("", "holds no settings"),
        ("- a\n", "holds no settings"),
        ("a: 1\n---\nb: 2\n", "several documents"),
        ("a: !!python/object/apply:os.getcwd []\n", "plain values"),
        (b"\x00\x01\x02", "plain UTF-8"),
        ("a: &a [*a]\n", "levels"),
        pytest.param("a: " + "[" * 5000 + "]" * 5000, "32 levels", id="deep"),
        pytest.param(BOMB, "50000 values", id="aliases"),
        pytest.param("#" * 300_000, "256 kB", id="large"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"config\.yaml.*{message}"):
        read(tmp_path, content)
