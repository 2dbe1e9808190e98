"""Which device a setting gives. Torch's answers about the hardware are stood in for."""

from types import SimpleNamespace

import pytest
import torch

from rlplatform.core import devices
from rlplatform.core.devices import choose_device, has_kernels
from rlplatform.core.errors import InputError

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Two T4 cards that work, under a build of torch for CUDA 13."""
    state = SimpleNamespace(built=True, starts=True, counted=2, capability=(7, 5))
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: state.built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: state.starts)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: state.counted)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: state.capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13)
    devices._warn_once.cache_clear()
    return state


FAULTS = {
    "an old driver, whose cards NVML counts": ({"starts": False}, "driver 580 or later"),
    "no library path": ({"starts": False, "counted": 0}, "libcuda.so.1 on the library path"),
    "a V100": ({"capability": (7, 0)}, "no kernels for the Tesla, whose compute capability is 7.0"),
    "a CPU build": ({"built": False, "starts": False, "counted": 0}, "built without CUDA"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_card_that_torch_cannot_use_is_refused_and_auto_says_why_once(fault, machine, caplog):
    change, cause = FAULTS[fault]
    vars(machine).update(change)
    with pytest.raises(InputError, match=f"device is cuda, but .*{cause}.* Or set device=cpu"):
        choose_device("cuda")
    assert {choose_device("auto"), choose_device("auto")} == {torch.device("cpu")}
    assert caplog.text.count(cause) == 1


@pytest.mark.parametrize("hidden", [False, True])
def test_auto_says_nothing_if_there_is_no_card_or_it_was_hidden(
    hidden, machine, monkeypatch, tmp_path, caplog
):
    machine.starts, machine.counted = False, 0
    if hidden:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    else:
        (tmp_path / "nvidia0").rename("nvidiactl")
    assert (choose_device("auto").type, caplog.text) == ("cpu", "")
    with pytest.raises(InputError, match="sees no CUDA device"):
        choose_device("cuda")


def test_a_card_with_no_driver_is_found_but_not_one_that_was_kept_from_this_process(
    machine, tmp_path
):
    machine.counted = 0
    (tmp_path / "nvidia0").unlink()
    (card := tmp_path / "0000:00:04.0").mkdir()
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    assert devices.has_nvidia_card()
    (card / "driver").symlink_to("../drivers/nvidia")
    assert not devices.has_nvidia_card()


def test_a_card_that_works_is_chosen_up_to_the_last(machine):
    assert [str(choose_device(each)) for each in ("auto", "cuda:1")] == ["cuda", "cuda:1"]
    with pytest.raises(InputError, match="Use cuda:1 at most"):
        choose_device("cuda:2")


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="this torch is older")
def test_choosing_cuda_keeps_uncompiled_code_away_from_triton(machine):
    torch.backends.python_native.triton.enabled = True
    choose_device("cuda")
    assert not torch.backends.python_native.triton.enabled


def test_kernels_run_on_later_cards_of_their_generation_and_ptx_on_all_later_ones():
    assert has_kernels(CUDA_13, 8, 9) and has_kernels(CUDA_13, 13, 0)
    assert has_kernels(["sm_90a"], 9, 0)
    assert not has_kernels(CUDA_13, 6, 1) and not has_kernels(["sm_80", "sm_90"], 12, 0)
