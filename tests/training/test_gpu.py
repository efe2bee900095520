import gc

import pytest
import torch
from torch import distributed as dist
from torch import nn

from monai_convformer import ConvFormer
from monai_convformer.training import (
    DeepDiceCELoss,
    RandBatchAffined,
    RandBatchIntensityd,
    TrainingStep,
    make_optimizer,
)
from monai_convformer.training.replay import Replay

pytestmark = pytest.mark.gpu


def fit(steps=40, **settings):
    torch.manual_seed(0)
    image = nn.functional.interpolate(torch.randn(2, 1, 3, 3, device="cuda"), (80, 80), mode="bilinear")
    network = ConvFormer(2, 1, 2, "tiny", deep_supervision=True).cuda()
    step = TrainingStep(network, DeepDiceCELoss(batch=True), make_optimizer(network, "muon", 4e-3, 0.01), **settings)
    losses = []
    for _ in range(steps):
        batch = RandBatchAffined((64, 64), None, [1], 20, 0.1)({"image": image, "label": (image > 0).to(torch.uint8)})
        batch = RandBatchIntensityd(0.05)(batch)
        losses.append(step(batch["image"], batch["label"]))
    assert losses[-1] < 0.5 * next(filter(None, losses))
    return step


def test_bfloat16_learns():
    assert not fit().scaler.is_enabled()


def test_replayed_steps_equal_launched_ones():
    def losses(replay):
        torch.manual_seed(0)
        network = ConvFormer(2, 1, 2, "tiny", dropout=0.1).cuda()
        optimizer = make_optimizer(network, "muon", 1e-3, 0.01)
        step = TrainingStep(network, DeepDiceCELoss(), optimizer, replay=replay)
        assert isinstance(step.gradients, Replay) == replay
        images = torch.randn(8, 2, 1, 64, 64, device="cuda")
        images[5] = float("nan")
        return [step(image, (image > i / 4 - 1).to(torch.uint8)) for i, image in enumerate(images)]

    launched = losses(False)
    assert [loss is None for loss in launched] == [i == 5 for i in range(8)]
    assert losses(True) == pytest.approx(launched, rel=5e-3)


def test_replayed_muon_equals_the_cpus():
    def trained(device):
        torch.manual_seed(0)
        layer = nn.Linear(32, 48).to(device)
        start, optimizer = layer.weight.clone(), make_optimizer(layer, "muon", 1e-2, 0.01)
        for gradient in torch.randn(6, 48, 32):
            layer.weight.grad = gradient.to(device)
            optimizer.step()
        return (layer.weight - start).cpu()

    assert (trained("cuda") - trained("cpu")).norm() < 0.1 * trained("cpu").norm()


def test_partial_labels_are_learned_in_replayed_steps():
    torch.manual_seed(0)
    image = nn.functional.interpolate(torch.randn(2, 1, 3, 3, device="cuda"), (64, 64), mode="bilinear")
    label, known = (image > 0).byte(), torch.tensor([[True, False], [True, True]], device="cuda")
    label[..., :9] = 255
    network = ConvFormer(2, 1, 3, "tiny", deep_supervision=True).cuda()
    step = TrainingStep(network, DeepDiceCELoss(regions=[[1], [2]]), make_optimizer(network, "muon", 4e-3, 0.01))
    losses = [step(image, label, known) for _ in range(40)]
    assert isinstance(step.gradients, Replay) and losses[-1] < 0.5 * losses[0]
    assert (step.logits.argmax(1, keepdim=True) == 1).eq(image > 0)[..., 9:].float().mean() > 0.95


def test_older_cards_learn_in_float16_with_a_scaler(monkeypatch):
    monkeypatch.setattr("monai_convformer.training.step.half_type", lambda device: torch.float16)
    assert fit().scaler.is_enabled()


def test_compiled_step_learns_without_a_graph_break():
    torch._dynamo.utils.counters.clear()
    assert hasattr(fit(compile=True).network, "_orig_mod")  # or else it went on without
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # the network and the loss
    assert not torch._dynamo.utils.counters["graph_break"]


def test_step_learns_in_an_nccl_group(tmp_path):
    dist.init_process_group("nccl", init_method=f"file://{tmp_path / 'group'}", rank=0, world_size=1)
    try:
        assert isinstance(fit().network.module.conv_stem.adn.N, nn.SyncBatchNorm)
    finally:
        dist.destroy_process_group()


@pytest.fixture
def card_of():
    def limit(gibibytes):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(1.0, gibibytes * 2**30 / torch.cuda.mem_get_info()[1]))

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(("batch", "patch"), [(2, (128, 128, 128)), (8, (384, 384))])
def test_paper_preset_trains_within_16_gigabytes(card_of, batch, patch):
    card_of(14.5)  # what is left of such a card once CUDA has started
    network = ConvFormer(len(patch), 1, 8, "paper", deep_supervision=True).cuda()
    step = TrainingStep(network, DeepDiceCELoss(), make_optimizer(network, "adamw", 2e-4, 0.005))
    image = torch.randn(batch, 1, *patch, device="cuda")
    losses = [step(image, (image > 0).to(torch.uint8)) for _ in range(4)]
    assert losses[-1] < losses[0]


def test_volume_too_large_for_the_card_is_stitched_on_the_cpu(card_of):
    for dependency in ("ignite", "nibabel", "pydantic"):
        pytest.importorskip(dependency)
    from monai_convformer.workflows import WindowInferer

    network, image = nn.Conv3d(1, 32, 1).cuda().requires_grad_(False), torch.randn(1, 1, 256, 256, 256, device="cuda")
    card_of(1.5)  # the logits take 2 GiB
    logits = WindowInferer((64, 64, 64), overlap=0.0, sw_batch_size=1)(image, network)
    assert logits.device.type == "cpu"
    assert torch.allclose(logits[..., -9:, :9, :9], network(image[..., -9:, :9, :9]).cpu(), atol=1e-2)
