"""What the paper (Gu et al., arXiv 2211.08564) reports for ConvFormer."""

from typing import NamedTuple

RUNS = 3  # behind each of its deviations
TASKS = {1: "ultrasound", 2: "mmwhs", 3: "isic2017", 4: "ultrasound"}
DATASETS = {"ultrasound": "its private lymph-node set", "mmwhs": "MM-WHS CT", "isic2017": "ISIC 2017"}
STRUCTURES = ("LV", "RV", "LA", "RA", "LV-myo", "AO", "PA")


class Figure(NamedTuple):
    score: str  # as metrics.json names it
    mean: float
    deviation: float = 0  # where it gives none
    structure: str | None = None  # None for the mean over all


def _by_structure(score: str, *means: float) -> dict[str, Figure]:
    return {
        name or "Mean": Figure(score, mean, structure=name)
        for name, mean in zip((*STRUCTURES, None), means, strict=True)
    }


# By table, then row, then column.
RESULTS = {
    1: {
        "ConvFormer": {
            "IoU": Figure("iou", 0.845, 0.002),
            "Precision": Figure("precision", 0.925, 0.002),
            "Recall": Figure("recall", 0.907, 0.002),
            "F1": Figure("f1", 0.916, 0.002),
        }
    },
    2: {
        "Dice": _by_structure("dice", 0.955, 0.910, 0.943, 0.914, 0.926, 0.980, 0.844, 0.925),
        "IoU": _by_structure("iou", 0.914, 0.836, 0.885, 0.835, 0.857, 0.957, 0.740, 0.861),
        "Hausdorff": _by_structure("hausdorff", 5.089, 12.873, 11.745, 13.360, 7.000, 6.823, 34.560, 13.064),
        "ADB": _by_structure("adb", 0.069, 0.264, 0.175, 0.242, 0.120, 0.030, 1.359, 0.323),
    },
    3: {
        "ConvFormer": {
            "Jaccard": Figure("iou", 0.797, 0.003),
            "Dice": Figure("dice", 0.889, 0.002),
            "Sensitivity": Figure("recall", 0.846, 0.002),
            "Specificity": Figure("specificity", 0.986, 0.001),
        }
    },
}
# Table 4 has the columns of Table 1.
ABLATION = {
    "no_detrans": (0.673, 0.833, 0.782, 0.807),
    "plain_detrans": (0.825, 0.906, 0.900, 0.903),
    "no_additional_encoder": (0.830, 0.908, 0.906, 0.907),
    "no_epe": (0.839, 0.912, 0.910, 0.912),
    "full": (0.845, 0.925, 0.907, 0.916),
    "no_residuals": (0.829, 0.910, 0.902, 0.906),
}
