from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from PIL import Image
from scipy import ndimage

from monai_convformer import load
from monai_convformer.data.components import KeepLargestd
from monai_convformer.data.files import Scan
from monai_convformer.data.grid import Grid
from monai_convformer.workflows import ComponentChoice, TrainedModel
from monai_convformer.workflows.infer import predictor
from tests.workflows.support import call, label_space, write_dataset, write_task

SPACE = label_space(3)


def classes(*boxes):
    """Squares given as (class, corner, side)."""
    drawn = np.zeros((1, 24, 24), np.uint8)
    for index, corner, side in boxes:
        drawn[0, corner : corner + side, corner : corner + side] = index
    return drawn


ONE, SPECKLED, OUTGROWN = classes((1, 0, 6)), classes((1, 0, 6), (1, 20, 2)), classes((1, 0, 6), (1, 10, 7))


def choice(training, validation):
    """`validation` holds pairs of a prediction and its label."""

    class Cached(list):
        def arrays(self, index):
            return None, self[index]

    def step(_, pair):
        return [{"mask": pair[0][0], "reference": pair[1], "label_space": SPACE}]

    engine = Engine(step)
    engine.state.metric_details = {}
    ComponentChoice(SimpleNamespace(cases=Cached(training))).attach(engine)
    return engine.run(validation).metric_details["largest_component"]


@pytest.mark.parametrize(
    ("training", "validation", "chosen"),
    [
        ([ONE] * 9, [(SPECKLED, ONE)], (1,)),
        ([ONE] * 9, [(ONE, ONE)], ()),
        ([ONE] * 9 + [SPECKLED], [(SPECKLED, ONE)], ()),
        ([ONE] * 9, [(SPECKLED, ONE), (ONE, SPECKLED)], ()),
        ([ONE] * 8 + [classes()] * 5, [(SPECKLED, ONE)], ()),
        ([ONE] * 9, [(SPECKLED, ONE)] * 20 + [(OUTGROWN, ONE)], ()),
    ],
    ids=["helps", "no gain", "two in training", "two in validation", "too few", "too much harm"],
)
def test_a_class_is_chosen_only_where_it_helps_and_labels_are_whole(training, validation, chosen):
    assert choice(training, validation) == chosen


@pytest.mark.parametrize("seed", range(8))
def test_only_the_largest_component_of_a_chosen_class_is_left(seed):
    dims, random = 2 + seed % 2, np.random.default_rng(seed)
    scores = ndimage.gaussian_filter(random.normal(size=(3, *[14] * dims)), (0, *[0.8] * dims))
    scores[1] -= 0.2
    logits, before = torch.tensor(scores, dtype=torch.float32), scores.argmax(axis=0)
    components, count = ndimage.label(before == 1, np.ones([3] * dims))
    largest = components == np.bincount(components.ravel())[1:].argmax() + 1
    kept = KeepLargestd([1], "abc")({"pred": logits, "label_space": SPACE})["pred"]
    assert count > 1
    np.testing.assert_array_equal(kept.argmax(dim=0), np.where((before == 1) & ~largest, 0, before))
    np.testing.assert_array_equal(logits.argmax(dim=0), before)
    grid = Grid.of(Scan(np.zeros((1, *[42] * dims)), np.eye(4), True, "mm", Path()), [3] * dims, None, None)
    near = np.kron(ndimage.maximum_filter(largest, 5), np.ones([3] * dims, bool))
    assert not (grid.logits_to_scan(kept, SPACE)[0][~near] == 1).any()


def test_a_runs_choice_is_stored_and_applied(train, trained, tmp_path, monkeypatch):
    def speckled(images, *_):
        found = [(image[0] > 1).float() for image in images]
        for mask in found:
            mask[-1, -1] = 1
        return [torch.stack([1 - mask, mask]) for mask in found]

    data = write_dataset(tmp_path / "data", count=12)
    image = data / "images/case0.png"
    monkeypatch.setattr(predictor, "predict", speckled)
    run = train(tmp_path / "run", dataset_dir=str(data), iterations=2)
    assert TrainedModel(run).largest_component == [1]
    call("inference", model=str(run), input=str(image), output_dir=str(tmp_path / "out"))
    np.testing.assert_array_equal(Image.open(tmp_path / "out/case0_seg.png"), Image.open(data / "masks/case0.png"))
    assert (load(run)(image)[-1, -1], load(run, keep_largest=False)(image)[-1, -1]) == (0, 255)
    assert load([run, trained]).postprocessing.transforms[0].classes == []

    last = write_task(tmp_path / "last.json", keep="last")
    held_out = train(tmp_path / "last", dataset_dir=str(data), task=str(last), iterations=2)
    assert TrainedModel(held_out).largest_component == []
