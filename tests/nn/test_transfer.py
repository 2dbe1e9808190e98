import pytest
import torch

from rlplatform.nn.transfer import pin
from tests.helpers import ROOT


def test_a_grey_picture_that_was_expanded_to_three_channels_is_pinned(monkeypatch):
    grey = torch.arange(8.0).reshape(2, 1, 2, 2).expand(-1, 3, -1, -1)
    if not torch.cuda.is_available():  # This is what torch does, apart from the kind of memory.
        monkeypatch.setattr(
            torch.Tensor, "pin_memory", lambda x: torch.empty_strided(x.shape, x.stride()).copy_(x)
        )
        with pytest.raises(RuntimeError, match="more than one element"):
            grey.pin_memory()
    assert torch.equal(pin(grey), grey)


def test_nothing_is_pinned_in_another_way():
    files = ROOT.glob("rlplatform/**/*.py")
    assert [file.name for file in files if "pin_memory" in file.read_text()] == ["transfer.py"]
