import csv
import shutil

import pytest

from tests.workflows.support import call, failure, read, write_dataset


@pytest.fixture
def evaluate(trained, tmp_path):
    def evaluate(data):
        call("evaluate", model=str(trained), dataset_dir=str(data), output_dir=str(tmp_path / "scores"))
        with (tmp_path / "scores/cases.csv").open(newline="") as file:
            return read(tmp_path / "scores/metrics.json"), list(csv.DictReader(file))

    return evaluate


def test_cases_that_were_trained_on_are_left_out_even_when_renamed(evaluate, trained, dataset, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    for path in list(data.glob("*/*.png")):
        path.rename(path.with_name(f"new{path.name}"))
    metrics, rows = evaluate(data)
    held_out = read(trained / "logs/split.json")["val"]
    assert [row["case"] for row in rows] == sorted(f"new{name}" for name in held_out)
    assert metrics["cases_that_chose_weights"] == len(held_out)
    assert metrics["mean"]["dice"] == pytest.approx(sum(float(row["dice"]) for row in rows) / len(rows))
    assert metrics["mean"]["dice"] > 0.8


def test_a_test_split_is_scored_alone(evaluate, tmp_path):
    write_dataset(tmp_path / "data/train", names=["a", "b"], seed=1)
    write_dataset(tmp_path / "data/test", names=["c"], seed=2)
    metrics, rows = evaluate(tmp_path / "data")
    assert [row["case"][-1] for row in rows] == ["c"]
    assert metrics["cases_that_chose_weights"] == 0


def test_names_stay_text_in_a_spreadsheet(evaluate, tmp_path):
    _, rows = evaluate(write_dataset(tmp_path / "data", names=["=SUM(A1)", "a,b"], seed=1))
    assert [row["case"] for row in rows] == ["'=SUM(A1)", "a,b"]


def test_one_bad_case_stops_the_scores(evaluate, tmp_path):
    data = write_dataset(tmp_path / "data", count=2, seed=1)
    write_dataset(data, names=["volume"], shape=(16, 16, 16))
    assert "volume.nii.gz" in failure(evaluate, data)
    assert not (tmp_path / "scores").exists()


def test_foreign_scores_are_kept(evaluate, dataset, tmp_path):
    evaluate(dataset)
    evaluate(dataset)
    (tmp_path / "scores/cases.csv").write_text("edited")
    assert "cases.csv: was made or changed" in failure(evaluate, dataset)
    assert (tmp_path / "scores/cases.csv").read_text() == "edited"
