import copy

import pytest
import torch
from monai.losses import DiceCELoss
from torch import nn

from monai_convformer import ConvFormer
from monai_convformer.training import DeepDiceCELoss, TrainingStep, WeightAverage, make_optimizer
from monai_convformer.training.memory import saved_bytes, step_bytes
from monai_convformer.training.optimizers import orthogonalise


def problem(shape):
    torch.manual_seed(0)
    image = torch.randn(2, 1, *[2] * len(shape))
    image = nn.functional.interpolate(image, shape, mode="bilinear" if len(shape) == 2 else "trilinear")
    return image, (image > 0).to(torch.uint8)


def make_step(network, optimizer="muon", rate=4e-3):
    return TrainingStep(network, DeepDiceCELoss(), make_optimizer(network, optimizer, rate, 0.01))


@pytest.mark.parametrize(("batch", "smooth"), [(False, 1), (True, 1e-5)])
def test_loss_equals_monais(batch, smooth):
    logits, label = torch.randn(3, 4, 9, 7), torch.randint(4, (3, 1, 9, 7))
    monai = DiceCELoss(False, to_onehot_y=True, softmax=True, batch=batch, smooth_nr=smooth, smooth_dr=smooth)
    assert DeepDiceCELoss(batch)(logits, label).item() == pytest.approx(monai(logits, label).item(), rel=1e-5)


def test_loss_of_float16_logits_does_not_overflow():
    logits, label = torch.zeros(1, 2, 64, 64, 64), torch.ones(1, 1, 64, 64, 64)
    assert DeepDiceCELoss()(logits.half(), label).item() == pytest.approx(0.6931 + 1 / 3, abs=1e-3)


def test_each_coarser_output_counts_half():
    loss, label = DeepDiceCELoss(), torch.randint(2, (2, 1, 8, 8))
    fine, coarse = torch.randn(2, 2, 8, 8), torch.randn(2, 2, 4, 4)
    expected = (2 * loss(fine, label) + loss(coarse, label[..., ::2, ::2])) / 3
    assert loss([fine, coarse], label).item() == pytest.approx(expected.item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalising_evens_out_singular_values_and_keeps_directions(dtype):
    torch.manual_seed(0)
    matrices = torch.randn(2, 16, 48) * torch.tensor([1e-6, 50]).view(2, 1, 1)
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    inner = u.mT @ torch.stack(orthogonalise([*matrices.to(dtype)])).float() @ vh.mT
    assert torch.allclose(inner, torch.eye(16), atol=0.35)


@pytest.mark.parametrize("rank", [1, 8, 128])
def test_steps_on_the_gram_matrix_equal_plain_ones_also_at_low_rank(rank):
    torch.manual_seed(0)
    matrices = torch.randn(1, 128, rank) @ torch.randn(1, rank, 3456)
    x = matrices.double() / matrices.norm()
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    assert (orthogonalise([*matrices])[0] - x).norm() < 0.01 * x.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalising_never_diverges_on_gradients_with_a_few_strong_directions(dtype):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(2000, rows, 16)).Q for rows in (16, 64))
    values = torch.arange(1, 17.0) ** -(4 * torch.rand(2000, 1, 1))
    done = torch.stack(orthogonalise([*(left * values @ right.mT).to(dtype)]))
    assert torch.linalg.matrix_norm(done.float(), 2).max() < 1.25


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (160, 16, 3, 3)])
def test_muon_moves_a_weight_against_its_gradient_by_a_fifth_of_the_rate(shape):
    torch.manual_seed(0)
    weights = nn.ParameterList([torch.zeros(shape)])
    weights[0].grad = gradient = torch.randn(shape)
    make_optimizer(weights, "muon", 1.0, 0.0).step()
    assert torch.cosine_similarity(-weights[0].flatten(), gradient.flatten(), dim=0) > 0.8
    assert 0.13 < weights[0].std() < 0.24


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_optimizer_does_not_depend_on_memory_layout(name):
    torch.manual_seed(0)
    plain = nn.Conv2d(16, 16, 3)
    permuted, image = copy.deepcopy(plain).to(memory_format=torch.channels_last), torch.randn(2, 16, 8, 8)
    for conv in (plain, permuted):
        optimizer = make_optimizer(conv, name, 0.01, 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            conv(image).square().sum().backward()
            optimizer.step()
    assert torch.allclose(plain.weight, permuted.weight, atol=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_steps_fit_a_batch(optimizer):
    batch = problem((32, 32))
    step = make_step(ConvFormer(2, 1, 2, "tiny", deep_supervision=True), optimizer)
    losses = [step(*batch) for _ in range(30)]
    assert losses[-1] < 0.3 * losses[0]


@pytest.mark.parametrize("shape", [(64, 64), (32, 32, 32)])
def test_paper_preset_takes_real_steps(shape):
    batch = problem(shape)
    step = make_step(ConvFormer(len(shape), 1, 2, "paper", deep_supervision=True), "adamw", 2e-4)
    losses = [step(*batch) for _ in range(4)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("shape", [(32, 32), (24, 24, 24)])
def test_steps_in_bfloat16_follow_those_in_float32(shape, monkeypatch):
    losses = []
    for dtype in (None, torch.bfloat16):  # emulated where the CPU lacks it
        monkeypatch.setattr("monai_convformer.training.step.half_type", lambda _, dtype=dtype: dtype)
        batch = problem(shape)
        step = make_step(ConvFormer(len(shape), 1, 2, "tiny", deep_supervision=True))
        losses.append([step(*batch) for _ in range(6)])
        assert step.logits.dtype == step.optimizer.dtype == (dtype or torch.float32)
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


def test_nan_step_changes_nothing():
    image, label = problem((32, 32))
    network = ConvFormer(2, 1, 2, "tiny")
    before = copy.deepcopy(network.state_dict())
    assert make_step(network)(image * float("nan"), label) is None
    assert all(torch.equal(before[name], now) for name, now in network.state_dict().items() if now.is_floating_point())


def test_average_follows_then_lags():
    network = nn.Linear(1, 1)
    average = WeightAverage(network, 0.9)
    for step, weight, expected in [(1, 5.0, 5.0), (1000, 15.0, 6.0)]:
        nn.init.constant_(network.weight, weight)
        average.update(step)
        assert average.network.weight.item() == pytest.approx(expected)


def test_memory_estimate_matches_a_count_and_checkpointing_lowers_it():
    network, image = ConvFormer(2, 1, 2, "tiny"), torch.zeros(4, 1, 128, 128)
    counted = saved_bytes(network, image)
    assert counted <= step_bytes(network, image.shape) < 1.5 * counted
    assert saved_bytes(ConvFormer(2, 1, 2, "tiny", checkpointing=True), image) < 0.5 * counted


def test_memory_estimate_does_not_scale_up_autocasts_copies_of_the_weights():
    network, image = ConvFormer(2, 1, 2, "small"), torch.zeros(4, 1, 96, 96)
    with torch.autocast("cpu", torch.bfloat16):
        counted = saved_bytes(network, image) + 3 * sum(parameter.nbytes for parameter in network.parameters())
    assert 0.8 * counted < step_bytes(network, image.shape, torch.bfloat16) <= counted
