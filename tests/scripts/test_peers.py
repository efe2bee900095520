"""The overlays that run MONAI's networks through the bundle."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.bundle import run
from monai.networks.nets import DynUNet, SegResNetDS, SwinUNETR

from monai_convformer import load
from monai_convformer.data.planning.geometry import stages
from monai_convformer.networks.peers import PlannedDynUNet, PlannedSegResNet, PlannedSwinUNETR
from monai_convformer.training.loss import scales
from tests.workflows.support import CONFIGS, call, read, write_dataset, write_task


@pytest.mark.parametrize(
    ("shape", "keys", "dims"), [((24, 32), {}, 2), ((24, 24, 4), {"slice_axis": 2}, 2), ((16, 16, 10), {}, 3)]
)
def test_it_trains_and_is_scored(shape, keys, dims, tmp_path):
    data = {"dataset_dir": write_dataset(tmp_path / "data", 4, shape), "device": "cpu"}
    configs = [str(CONFIGS / name) for name in ("train.json", "dynunet.json")]
    task = write_task(tmp_path / "task.json", **keys)
    run(config_file=configs, task=task, iterations=1, output_dir=tmp_path / "run", **data)
    call("evaluate", model=tmp_path / "run", output_dir=tmp_path / "scores", **data)
    assert read(tmp_path / "scores/metrics.json")["cases"] == 1
    network = load(tmp_path / "run").network
    assert isinstance(network, DynUNet)
    assert network.spatial_dims == dims
    assert 1.2e6 < sum(parameter.numel() for parameter in network.parameters()) < 1.7e6


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(4, 20), min_size=2, max_size=3), st.sampled_from([1, 5]), st.sampled_from([0, 10**6]))
def test_every_planned_patch_fits(patch, thickness, stem_voxels):
    strides, _ = stages(patch, [thickness] + [1] * (len(patch) - 1), stem_voxels)
    with torch.no_grad():
        assert PlannedDynUNet(1, 3, patch, strides)(torch.zeros(2, 1, *patch))[0].shape == (2, 3, *patch)


@pytest.mark.parametrize("patch", [(18, 35), (9, 16, 12)])
@pytest.mark.parametrize(("planned", "stock"), [(PlannedSegResNet, SegResNetDS), (PlannedSwinUNETR, SwinUNETR)])
def test_the_others_take_any_patch_and_compute_what_monais_layers_do(planned, stock, patch):
    network, image = planned(len(patch), 1, 3), torch.randn(2, 1, *patch)
    with torch.no_grad():
        assert scales(network(image), image)[0].shape == (2, 3, *patch)
        plain = copy.deepcopy(network.eval())
        for module in plain.modules():
            if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
                module.__class__ = getattr(torch.nn, f"Conv{len(patch)}d")
        whole = torch.randn(1, 1, *[32] * len(patch))
        torch.testing.assert_close(network(whole), stock.forward(plain, whole), atol=1e-4, rtol=1e-4)
