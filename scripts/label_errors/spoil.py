"""A copy of a dataset's list of cases, in which a tenth of the masks are wrong."""

from itertools import cycle
from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_convformer.data.files import Scan, mask_suffix, read_labels, read_scan, write_mask
from monai_convformer.data.layouts import Case, find_dataset
from monai_convformer.reports.tables import write_csv
from monai_convformer.utils.errors import refuse

SHARE = 0.1
FAULTS = ("shifted", "swapped", "emptied")
SHIFT = 0.5  # of the labelled region's width


def spoil(dataset_dir: Path, folder: Path, seed: int) -> tuple[Path, dict[str, str]]:
    """Write a CSV of the cases outside the test split. Returns it, and the fault of each spoiled case in it."""
    listing = find_dataset(dataset_dir)
    refuse(listing.problems)
    cases = sorted((case for case in listing.cases if case.split != "test"), key=lambda case: case.name)
    random = np.random.default_rng(seed)
    order = [cases[index] for index in random.permutation(len(cases))]
    faults = dict(zip(order[: round(SHARE * len(cases))], cycle(FAULTS)))
    donors = reversed(order)
    rows = []
    for number, case in enumerate(cases):
        scan, mask = _read(case)
        if faults.get(case) == "shifted":
            mask = shifted(mask, scan, random)
        elif faults.get(case) == "swapped":
            mask = fitted(_read(next(donors))[1], mask.shape)
        elif faults.get(case) == "emptied":
            mask = np.zeros_like(mask)
        write_mask(label := folder.resolve() / f"masks/{number}{mask_suffix(scan)}", mask, scan)
        images = {f"image_{channel}": path.resolve() for channel, path in enumerate(case.images, 1)}
        rows.append(images | {"label": label, "patient": case.patient or case.group or ""})
    write_csv(folder / "cases.csv", list(rows[0]), rows)
    names = {case.images[0].resolve(): case.name for case in find_dataset(folder / "cases.csv").cases}
    return folder / "cases.csv", {names[case.images[0].resolve()]: fault for case, fault in faults.items()}


def shifted(mask: np.ndarray, scan: Scan, random: np.random.Generator) -> np.ndarray:
    """In any direction within the plane of the two finest axes."""
    plane, angle = np.argsort(scan.spacing, kind="stable")[:2], random.uniform(0, 2 * np.pi)
    widths = np.array([np.ptp(indices) + 1 if len(indices) else 0 for indices in mask.nonzero()])
    steps = np.zeros(mask.ndim)
    steps[plane] = SHIFT * widths[plane] * (np.cos(angle), np.sin(angle))
    return ndimage.shift(mask, steps.round(), order=0)


def fitted(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Another case's mask, stretched to this one's size."""
    return mask[np.ix_(*(np.arange(new) * old // new for old, new in zip(mask.shape, shape, strict=True)))]


def _read(case: Case) -> tuple[Scan, np.ndarray]:
    scan = read_scan(case.images)
    return scan, read_labels(case.labels, scan).values
