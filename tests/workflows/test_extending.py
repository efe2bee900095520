"""The examples of docs/extending.md."""

import json
import re

import pytest
from monai.bundle import run
from monai.networks.nets import SegResNet

from monai_convformer import load
from tests.workflows.support import CONFIGS, ROOT, read

PAGE = (ROOT / "docs/extending.md").read_text()


@pytest.mark.filterwarnings("ignore:.*allow_smaller")
def test_all_the_overlays_train_and_predict_together(options, dataset, tmp_path):
    overlays = [tmp_path / f"{number}.json" for number in range(5)]
    for path, text in zip(overlays, re.findall(r"(?s)```json\n(.*?)```", PAGE), strict=True):
        path.write_text(text)
    exec(re.search(r"(?s)```python\n(.*?)```", PAGE)[1], globals())
    own = {"+train#augmentation#transforms": [{"_target_": f"{__name__}.RandInvertd"}]}
    (tmp_path / "own.json").write_text(json.dumps(own))
    configs = [CONFIGS / "train.json", *overlays, tmp_path / "own.json"]
    run(config_file=[*map(str, configs)], output_dir=tmp_path / "run", **options | {"iterations": 2})
    assert len(read(tmp_path / "run/configs/run.json")["config"]["train"]["augmentation"]["transforms"]) == 4
    model = load(tmp_path / "run")
    assert isinstance(model.network, SegResNet) and model(dataset / "images/case0.png").shape == (32, 32)
