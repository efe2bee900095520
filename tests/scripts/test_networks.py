"""The command that trains several networks for the same time."""

import pytest

from monai_convformer import UserError, load
from monai_convformer.reports.evaluation import CASE_COLUMNS, Evaluation
from scripts.networks import runs
from scripts.networks.__main__ import main
from scripts.networks.report import print_leads
from tests.workflows.support import flags, read, write_dataset, write_task


@pytest.mark.parametrize(("network", "more"), [("segresnet", {"folds": 2}), ("swinunetr", {})])
def test_each_network_is_trained_once_and_scored_on_the_same_cases(network, more, tmp_path, capsys):
    options = {"dataset_dir": write_dataset(tmp_path / "boxes", 4), "task": write_task(tmp_path / "task.json"), **more}
    options |= {"output_dir": tmp_path / "out", "networks": network, "minutes": 0.002}
    main(flags(options))
    printed = capsys.readouterr().out
    for name, kind in {"full": "convformer", network: f"planned{network}"}.items():
        run = tmp_path / "out/boxes" / name / "seed0"
        metrics = read(run / "evaluation/metrics.json")
        assert type(load(run).network).__name__.lower() == kind
        assert metrics["cases"] == (4 if more else 1)
        row = next(line for line in printed.splitlines() if line.startswith(f"| `{name}`"))
        assert row.split(" | ")[3] == f"{metrics['mean']['dice']:.3f}"

    saved = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("model.pt")}
    main(flags(options))
    assert capsys.readouterr().out == printed
    assert saved and saved == {path: path.stat().st_mtime_ns for path in saved}
    with pytest.raises(UserError, match=r"other settings \(minutes\)"):
        main(flags(options | {"minutes": 1}))


def test_leads_are_paired_by_dataset_and_seed(capsys):
    def seeds(*values):
        row = dict.fromkeys(CASE_COLUMNS) | {"case": "one", "class": "lesion", "status": "found"}
        return [runs.Result(Evaluation([row | {"dice": value}], {}), 1) for value in values]

    print_leads(
        {
            "easy": {"full": seeds(0.91, 0.92, 0.93), "dynunet": seeds(0.9, 0.9, 0.9)},
            "hard": {"full": seeds(0.54, 0.55, 0.56), "dynunet": seeds(0.5, 0.5, 0.5)},
        }
    )
    assert capsys.readouterr().out.splitlines()[-1] == "| `dynunet` | +0.020 | +0.050 | +0.035 | 0.031 |"  # 2 / 2^6
