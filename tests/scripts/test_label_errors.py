import re

import numpy as np
from PIL import Image

from monai_convformer.data.layouts import find_dataset
from scripts.label_errors.__main__ import main
from scripts.label_errors.spoil import spoil
from tests.workflows.conftest import private_process  # noqa: F401
from tests.workflows.support import contents, write_dataset, write_task


def test_a_tenth_of_the_training_masks_are_spoiled_in_a_copy(tmp_path):
    data = write_dataset(tmp_path / "data/train", count=30).parent
    write_dataset(data / "test", names=["kept"], seed=1)
    before = contents(data)
    listed, faults = spoil(data, tmp_path / "spoiled", seed=0)
    assert contents(data) == before
    cases, changed = find_dataset(listed).cases, {}
    assert len(cases) == 30
    true = {path.name: np.array(Image.open(path)) for path in data.glob("train/masks/*")}
    for case in cases:
        mask, own = np.array(Image.open(case.labels[0])), true[case.images[0].name]
        if not np.array_equal(mask, own):
            changed[faults[case.name]] = mask, own
    assert len(changed) == len(faults) == 3
    assert not changed["emptied"][0].any()
    assert any(np.array_equal(changed["swapped"][0], other) for other in true.values())
    assert 0.3 < np.bitwise_and(*changed["shifted"]).sum() / changed["shifted"][1].sum() < 0.6


def test_the_table_counts_the_spoiled_masks_that_are_found(tmp_path, capsys):
    data, task = write_dataset(tmp_path / "data", count=20), write_task(tmp_path / "task.json", average=0)
    main(f"--dataset_dir {data} --output_dir {tmp_path}/out --task {task} --folds 2 --iterations 30".split())
    table = capsys.readouterr().out
    assert table.startswith("Spoiled masks among the worst 4 of 20 cases")
    assert re.findall(r"\| Contradiction (.*)", table) == ["| 1 of 1 | 1 of 1 | 0 of 0 | 2 of 2 |"]
