"""nnU-Net v2 as a peer, in a process that imports nothing of ours: `plan FOLDER SPACING` or `predict FOLDER SCAN`."""

import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

DATASET = "Dataset001_Heart"


def plan(folder: Path, spacing: str) -> None:
    """Its default planner's 3d_fullres at that spacing, and random weights."""
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner

    DatasetFingerprintExtractor(DATASET, num_processes=1).run()
    ExperimentPlanner(DATASET, overwrite_target_spacing=[float(spacing)] * 3).plan_experiment()
    torch.manual_seed(0)
    network, _, configuration, _ = _planned(folder)
    torch.save(network.state_dict(), folder / "weights.pt")
    millions, patch = sum(each.numel() for each in network.parameters()) / 1e6, map(str, configuration.patch_size)
    (folder / "name.txt").write_text(f"nnU-Net {version('nnunetv2')}, {millions:.0f}M, patch {'x'.join(patch)}")


def predict(folder: Path, scan: str) -> None:
    """With one fold, its default overlap and resampling, and no workers, which for one scan would only add starts."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    network, plans, configuration, description = _planned(folder)
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    weights = [torch.load(folder / "weights.pt")]
    predictor.manual_initialization(network, plans, configuration, weights, description, "nnUNetTrainer", None)
    predictor.predict_from_files_sequential([[scan]], [str(folder / "heart")])


def _planned(folder: Path) -> tuple[torch.nn.Module, Any, Any, dict[str, Any]]:
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    description = json.loads((folder / DATASET / "dataset.json").read_text())
    plans = PlansManager(str(folder / "planned" / DATASET / "nnUNetPlans.json"))
    chosen = plans.get_configuration("3d_fullres")
    shape = chosen.network_arch_class_name, chosen.network_arch_init_kwargs, chosen.network_arch_init_kwargs_req_import
    network = get_network_from_plans(*shape, 1, len(description["labels"]), deep_supervision=False)
    return network, plans, chosen, description


if __name__ == "__main__":
    action, root, argument = sys.argv[1:]
    # nnU-Net reads these when it is imported.
    os.environ |= {"nnUNet_raw": root, "nnUNet_preprocessed": f"{root}/planned", "nnUNet_results": f"{root}/results"}
    os.environ["nnUNet_def_n_proc"] = str(torch.get_num_threads())  # noqa: SIM112
    {"plan": plan, "predict": predict}[action](Path(root), argument)
