"""The command that prints the paper's tables."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from monai_convformer.data.phantom import write_phantom
from monai_convformer.networks import VARIANTS
from monai_convformer.reports.evaluation import CASE_COLUMNS, Evaluation
from scripts.tables import runs
from scripts.tables.__main__ import main
from scripts.tables.paper import ABLATION, RESULTS, STRUCTURES, Figure
from scripts.tables.report import Sample, over_patients, p_value, print_ablation, print_results, sample
from tests.workflows.support import CONFIGS, contents, failure, flags, read, write_dataset, write_task


def rows(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]


def seeds(*values):
    return [{"mean": dict.fromkeys(("iou", "precision", "recall", "f1"), value)} for value in values]


def test_table_2_on_the_phantom(tmp_path, capsys):
    task = write_task(tmp_path / "task.json", **read(CONFIGS / "task_mmwhs.json"), preset="tiny", spacing=[12] * 3)
    data = write_phantom(tmp_path / "phantom")
    main(
        [
            "2",
            *flags(
                {
                    "dataset_dir": data,
                    "output_dir": tmp_path,
                    "task": task,
                    "preset": "tiny",
                    "iterations": 1,
                    "seeds": 1,
                }
            ),
        ]
    )
    printed, metrics = capsys.readouterr().out, read(tmp_path / "full/seed0-scores/metrics.json")
    assert printed.startswith("Table 2")
    assert "trained on 16 cases and scored on 4" in printed
    assert "optimistic" not in printed
    table = {row[0]: row[1:] for row in rows(printed)}
    assert table[""] == [*STRUCTURES, "Mean"]
    scores = [*(metrics["classes"][name] for name in STRUCTURES), metrics["mean"]]
    for name in ("Dice", "IoU", "Hausdorff", "ADB"):
        assert table[f"{name}, ours"] == [f"{each[name.lower()]:.3f}" for each in scores]


def test_it_does_only_what_is_left_and_mixes_nothing(tmp_path, capsys, monkeypatch):
    done, run = [], runs.run
    monkeypatch.setattr(runs, "run", lambda **options: (done.append(options["output_dir"].name), run(**options)))
    data, root = write_dataset(tmp_path / "data", 4), tmp_path / "runs"
    task = write_task(tmp_path / "task.json", preset="tiny")
    typed = {"dataset_dir": data, "output_dir": root, "task": task, "preset": "tiny", "iterations": 1, "seeds": 2}

    def table(**changes):
        done.clear()
        main(["1", *flags(typed | changes)])
        return capsys.readouterr().out

    assert "optimistic" in table(seeds=1)
    printed = table()
    assert done == ["seed1", "seed1-scores"]
    before = contents(root)
    assert table() == printed
    assert "(iterations)" in failure(table, iterations=2, seeds=3)
    assert "the task's zoom" in failure(table, task=write_task(tmp_path / "other.json", preset="tiny", zoom=0.1))
    assert "(data" in failure(table, dataset_dir=write_dataset(tmp_path / "other", 4, seed=1))
    assert contents(root) == before

    shutil.copy(root / "full/seed0/models/model.pt", root / "full/seed1/models/model.pt")
    record = read(root / "full/seed0/configs/run.json")
    record["progress"]["finished"] = False
    (root / "full/seed0/configs/run.json").write_text(json.dumps(record))
    table()
    assert done == ["seed0", "seed1-scores"]
    record["config"]["loss"]["smooth"] = 2
    (root / "full/seed0/configs/run.json").write_text(json.dumps(record))
    assert "(loss)" in failure(table)


SCORES = st.lists(st.integers(0, 100).map(lambda value: value / 100), min_size=2, max_size=5, unique=True)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(SCORES, SCORES)
def test_p_values_are_scipys_on_the_raw_scores(one, other):
    first, second = (sample(seeds(*values), Figure("f1", 0)) for values in (one, other))
    for shown, test in (
        (p_value(first, second), stats.ttest_ind(one, other, equal_var=False)),
        (p_value(first, Sample(0.9, 0, 3)), stats.ttest_1samp(one, 0.9)),
    ):
        assert float(shown.removeprefix("< ")) == pytest.approx(test.pvalue, abs=1e-3)


def test_the_ablation_compares_each_variant_with_full(capsys):
    variants = {name: seeds(0.6, 0.7, 0.8) for name in VARIANTS} | {"no_epe": seeds(0.3, 0.4, 0.5)}
    print_ablation(variants, dict.fromkeys(VARIANTS, (1_500_000, 0.25)))
    table = {row[0].strip("`"): row[1:] for row in rows(capsys.readouterr().out)[2:]}
    assert table.keys() == VARIANTS.keys() == ABLATION.keys()
    paper = ["0.839, 0.912, 0.910, 0.912", "-0.004"]
    assert table["no_epe"] == ["1.50M", "0.250", *["0.400 ± 0.100"] * 4, "-0.300", "0.021", *paper]


def test_more_seeds_are_no_more_patients():
    def seed(values):
        blank = dict.fromkeys(CASE_COLUMNS) | {"class": "a", "status": "found"}
        return Evaluation([blank | {"case": f"c{n}", "f1": value} for n, value in enumerate(values)], {})

    full, gaps = np.full(5, 0.8), np.array([0.1, 0.2, 0.3, 0.4, 0.5])
    (found,) = over_patients({"no_epe": [seed(full - gaps), seed(full)], "full": [seed(full)] * 2}).found
    assert (found.method, found.patients, found.p) == ("no_epe", 5, 2 / 2**5)
    assert found.difference == pytest.approx(-0.15)


@pytest.mark.parametrize(("values", "shown"), [((0.5,), "0.500"), ((0.5, None), "-")])
def test_one_seed_or_a_missing_score_gets_no_test(values, shown, capsys):
    print_results(1, seeds(*values))
    ours, paper, p = (row[1] for row in rows(capsys.readouterr().out)[2:])
    assert (ours, paper, p) == (shown, "0.845 ± 0.002", "-")


def test_the_papers_means_are_those_of_its_structures():
    for columns in RESULTS[2].values():
        assert np.mean([columns[name].mean for name in STRUCTURES]) == pytest.approx(columns["Mean"].mean, abs=1e-3)
