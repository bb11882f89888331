"""A card's features, and what the environment takes away from them."""

import dataclasses

import pytest

import rtkernels as rk
from rtkernels.backends.simulator.backend import simulated_device
from rtkernels.runtime.device import TYPICAL_DEVICES, as_requested
from rtkernels.runtime.tuning_file import TuningFile
from tests.support import run_python

H200 = rk.Device("NVIDIA H200", 90, 132, 232_448, 60 * 2**20, True)


@pytest.fixture(autouse=True)
def _nothing_requested(monkeypatch):
    for name in ("RTKERNELS_TARGET", "RTKERNELS_PORTABLE"):
        monkeypatch.delenv(name, raising=False)


def names(device):
    return " ".join(feature.name for feature in device.features)


@pytest.mark.parametrize(
    ("name", "target", "sm_kib", "features"),
    [
        ("sm_80", "sm_80", 164, ""),
        ("sm_86", "sm_86", 100, ""),
        ("sm_89", "sm_89", 100, "fp8_mma"),
        ("sm_90", "sm_90a", 228, "tma clusters wgmma dependent_launch large_clusters"),
        ("sm_90a", "sm_90a", 228, "tma clusters wgmma dependent_launch large_clusters"),
        ("sm_100", "sm_100", 228, "tma clusters dependent_launch large_clusters"),
        ("sm_120", "sm_120a", 100, "tma clusters fp8_mma block_scaled_mma dependent_launch"),
    ],
)
def test_each_target_and_the_simulator_as_it(monkeypatch, name, target, sm_kib, features):
    monkeypatch.setenv("RTKERNELS_TARGET", name)
    for device in (TYPICAL_DEVICES[name], simulated_device()):
        assert (device.target, names(device)) == (target, features)
        assert device.shared_bytes_per_sm == 1024 * sm_kib
        assert device.hopper == ("wgmma" in features)


def test_portable_takes_hoppers_features_and_no_more(monkeypatch):
    monkeypatch.setenv("RTKERNELS_PORTABLE", "1")
    device = as_requested(H200)
    assert device == dataclasses.replace(H200, hopper=False)
    assert (device.target, names(device)) == ("sm_90", "dependent_launch")
    monkeypatch.setenv("RTKERNELS_TARGET", "sm_90")
    assert not simulated_device().hopper


@pytest.mark.parametrize("target", ["", "sm_90", "sm_90a"])
def test_a_card_that_is_asked_to_be_itself_is_unchanged(monkeypatch, target):
    monkeypatch.setenv("RTKERNELS_TARGET", target)
    assert as_requested(H200) == H200


def test_a_stand_in_keeps_its_size_and_has_its_own_tuning_file(monkeypatch, tmp_path):
    monkeypatch.setenv("RTKERNELS_TARGET", "sm_89")
    device = as_requested(H200)
    assert device == rk.Device("NVIDIA H200 as sm_89", 89, 132, 99 * 1024, H200.l2_bytes)
    for each in (H200, device):
        TuningFile(tmp_path, each).add({"entry": "winner"})
    files = {path.name for path in tmp_path.iterdir()}
    assert files == {"NVIDIA-H200-132-SMs.json", "NVIDIA-H200-as-sm-89-132-SMs.json"}


def test_hopper_stands_in_for_a_later_card_without_its_block_scales(monkeypatch):
    monkeypatch.setenv("RTKERNELS_TARGET", "sm_120")
    device = as_requested(H200)
    assert (device.shared_bytes, names(device)) == (
        99 * 1024,
        "tma clusters fp8_mma dependent_launch",
    )


@pytest.mark.parametrize(
    ("card", "target", "message"),
    [
        ("sm_89", "sm_120", r"L40S \(sm_89\) is of an earlier generation"),
        ("sm_100", "sm_90", "has no wgmma"),
        ("sm_89", "sm_80", "has less shared memory"),
        ("sm_90", "h100", "RTKERNELS_TARGET is 'h100'; expected one of sm_80, sm_86"),
    ],
)
def test_what_a_card_cannot_be(monkeypatch, card, target, message):
    monkeypatch.setenv("RTKERNELS_TARGET", target)
    with pytest.raises(rk.DeviceError, match=message):
        as_requested(TYPICAL_DEVICES[card])


@pytest.mark.hopper
@pytest.mark.parametrize("target", ["sm_80", "sm_89"])
def test_a_process_that_stands_in_computes_without_hoppers_kernels(target):
    code = """
        import logging, sys
        import numpy as np, rtkernels as rk
        from tests.ops.linear.test_linear import assert_is_product, operands

        logging.basicConfig(stream=sys.stdout, level="INFO", format="%(message)s")
        x, weight = operands(np.random.default_rng(0), 150, 136, 840)
        assert_is_product(rk.linear(x, weight), x, weight)
        print("as", rk.device_info().target)
    """
    output = run_python(code, RTKERNELS_TARGET=target)
    assert "built linear(" in output
    assert output.endswith(f"as {target}\n")
