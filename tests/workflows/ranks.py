"""Run by torchrun: several jobs in one process group, each leaving what the tests compare."""

import sys
from pathlib import Path

import torch
from monai.bundle import run

from monai_convformer import ConvFormer
from monai_convformer.trained.write import copy_bundle
from monai_convformer.training import DeepDiceCELoss, TrainingStep
from monai_convformer.utils.distributed import from_first_rank, join_ranks, leave_ranks, rank
from monai_convformer.workflows.infer import predictor
from monai_convformer.workflows.train import saver
from tests.workflows.support import ARCHITECTURE, CONFIGS, at, failure, read, terminate
from tests.workflows.test_rounds import handed


def one_step(batch_dice, share):
    """The gradients and statistics after a step on a share of one fixed batch."""
    torch.manual_seed(0)
    network = ConvFormer(2, 1, 3, architecture=ARCHITECTURE, dropout=0, deep_supervision=True)
    image, label = torch.randn(4, 1, 32, 32) * torch.arange(1, 5).view(4, 1, 1, 1), torch.randint(3, (4, 1, 32, 32))
    label[0] = 0
    step = TrainingStep(network, DeepDiceCELoss(batch_dice), torch.optim.SGD(network.parameters(), 0), amp=False)
    step(image[share], label[share])
    gradients = {name: parameter.grad for name, parameter in network.named_parameters()}
    return gradients | {name: buffer for name, buffer in network.named_buffers() if buffer.is_floating_point()}


def main(folder):
    def train(name, **changes):
        configs = [str(CONFIGS / "train.json"), str(CONFIGS / "multi_gpu_train.json")]
        job = read(folder / "options.json") | {"output_dir": str(folder / name), "finalize": []} | changes
        run(config_file=configs, **job)

    def watch(trainer):
        seen["batch"], seen["steps"] = trainer.state.batch[0]["image"], trainer.state.iteration
        seen["network"] = trainer.network.state_dict()

    def counting(module, name):
        real, seen[name] = getattr(module, name), 0

        def counted(*arguments):
            seen[name] += 1
            return real(*arguments)

        setattr(module, name, counted)

    join_ranks(torch.device("cpu"))
    seen = {"gradients": {batch: one_step(batch, slice(2 * rank(), 2 * rank() + 2)) for batch in (False, True)}}
    train("whole")
    seen["stopped"] = failure(train, "resumed", **at(5, terminate if rank() else id))
    train("resumed", resume=True)
    seen["refused"] = failure(train, "whole")
    from_first_rank(lambda: copy_bundle(folder / "whole", folder / "served"))
    cases = handed(Path(read(folder / "options.json")["dataset_dir"]))
    configs = [str(folder / "served/configs" / name) for name in ("train.json", "multi_gpu_train.json")]
    run(config_file=configs, device="cpu", iterations=2, finalize=[], **{"train#dataset#data": cases})
    counting(predictor, "predict")
    counting(saver, "save_state")
    lone = {"task": str(folder / "lone.json"), "val_interval": 100}
    train("minutes", iterations=None, minutes=0.02, **lone, **at(bool, watch))
    torch.save(seen, folder / f"rank{rank()}.pt")
    leave_ranks()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
