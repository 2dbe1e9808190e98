"""Recording a function's episodes, and what cannot be recorded."""

import json

import pytest

import rlplatform
from tests.helpers import SINE

REACH = "env.id=examples.reach:Reach-v0"


def test_a_function_acts_in_the_environments_own_units(call):
    words = "examples.reach:scripted", "set", REACH, "--episodes", 3, "--json"
    assert json.loads(call("data", "record", *words)[1])["success"] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["builtins:len", "set", REACH], "Return 2 finite number(s)"),
        (["math:pi", "set", REACH], "is not a function"),
        (["random", "s3://bucket/set", REACH], "Record into a folder"),
        (["runs/sine", "set", "--config", "tdmpc"], "brings its own settings"),
        (["runs/sine", "set"], "has no environment"),
        (["random", "runs/sine/run.json/set", REACH], "Cannot record into"),
    ],
)
def test_a_mistake_is_explained(call, words, message):
    rlplatform.run(SINE, steps=0)
    status, _, error = call("data", "record", *words)
    assert status == 2 and message in error
