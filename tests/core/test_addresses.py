from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlplatform
from rlplatform.core.addresses import parse
from rlplatform.core.errors import InputError
from rlplatform.storage.store import Store
from tests.helpers import TINY

SECRET = "wJalr/K7MDENG"
names = st.text("abc é#%&+@:.-", min_size=1, max_size=8).filter(lambda name: name.strip("."))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("s3://lab/runs/", "s3://lab/runs"),
        ("S3://lab//runs/./a", "s3://lab/runs/a"),
        ("gcs://lab", "gs://lab"),
        ("s3://anonymous@lab/x", "s3://lab/x?anonymous=true"),
        ("s3://lab/x/?region=eu-west-1", "s3://lab/x?region=eu-west-1"),
    ],
)
def test_ways_to_type_one_address(typed, meant):
    assert str(parse(typed)) == meant


@given(names, st.sampled_from(["", "?endpoint_override=127.0.0.1:9&scheme=http"]))
def test_a_run_of_any_name_is_found_again_from_its_address(name, options):
    run = Store.open(f"s3://lab/runs{options}") / name
    again = Store.open(run.root)
    assert (again.name, again.parent.root) == (name, f"s3://lab/runs{options}")


@pytest.mark.parametrize("text", ["s3://", "s3:///runs", "s3://host:9000/lab", "s3://lab/../x"])
def test_what_names_no_bucket_is_refused(text):
    with pytest.raises(InputError, match="Write s3://BUCKET/PREFIX"):
        parse(text)


@pytest.mark.parametrize(
    "address",
    [
        f"s3://AKIA:{SECRET}@lab/runs",
        f"s3://lab/runs?secret_key={SECRET}",
        f"s3://lab/runs?X-Amz-Signature={SECRET}",
        f"s3://lab/runs?endpoint_override=me:{SECRET}@127.0.0.1:9",
        f"https://me:{SECRET}@127.0.0.1:9/runs",
    ],
)
def test_credentials_in_an_address_are_refused_and_not_repeated(address, call):
    keys = ("storage", "init_from", "dataset.path")
    commands = [("run", TINY, f"{key}={address}") for key in keys]
    for command in (*commands, ("ls", address), ("resume", address), ("data", "inspect", address)):
        status, _, said = call(*command)
        assert (status, "credentials of its own" in said, SECRET in said) == (2, True, False)


def test_an_address_that_pathlib_has_mangled_is_not_taken_for_a_folder():
    mangled = Path("s3://lab/runs")
    for action in (lambda: rlplatform.run(TINY, storage=mangled), lambda: rlplatform.load(mangled)):
        with pytest.raises(InputError, match="has one slash"):
            action()
