import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from monai_convformer.cli import _parser
from monai_convformer.commands.compare import compare
from monai_convformer.commands.score import score_masks
from monai_convformer.metrics import TOLERANCE
from monai_convformer.reports.evaluation import Evaluation, pooled
from monai_convformer.reports.sections import Section
from monai_convformer.reports.tables import read_csv, write_csv
from tests.workflows.support import call, contents, failure, read, write_dataset

NAMES = ["=a", "<script>b", "c", "d", "e", "f"]


def shift(path, by):
    Image.fromarray(np.roll(np.asarray(Image.open(path)), by, 0)).save(path)


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", names=NAMES, seed=1)


@pytest.fixture
def scored(data, tmp_path):
    """An evaluation of the labels themselves or, if `shifted`, of ever worse masks."""

    def scored(name, shifted=False, data=data, **options):
        masks = shutil.copytree(data / "masks", tmp_path / "tools" / name)
        for by, case in enumerate(NAMES * shifted, 1):
            shift(masks / f"{case}.png", by)
        score_masks(masks=masks, dataset_dir=data, output_dir=tmp_path / name, **options)
        return tmp_path / name

    return scored


def test_two_tools_are_compared(scored, tmp_path):
    folders, out = [scored("one/scores"), scored("<i>two/scores", True)], tmp_path / "out"
    typed = vars(_parser().parse_args(["compare", *map(str, folders), "--output_dir", str(out)]))
    compare(**{key: value for key, value in typed.items() if value and key != "command"})
    dice, surface, _ = read(out / "comparison.json")["differences"]
    assert dice["difference"] == pytest.approx(-0.35) and (dice["p"], dice["adjusted_p"]) == (2 / 64, 6 / 64)
    assert surface["mean"] == pytest.approx(read(folders[1] / "metrics.json")["mean"]["surface_dice"])
    assert r"| Class | one/scores | \<i>two/scores |" in (out / "table.md").read_text()
    assert r"1.000 & 0.650 & $-$0.350" in (out / "table.tex").read_text()
    assert len(ElementTree.parse(out / "differences.svg").findall("{*}circle")) == 6
    page = (out / "report.html").read_text()
    assert page.count("<img") == 8 and page.index("f: Dice 0.400") < page.index("c: Dice 0.700")
    assert not any(text in page for text in ("<script>", "<i>two", str(tmp_path)))
    assert "holds an evaluation" in failure(compare, evaluations=folders, output_dir=folders[0])


def test_unlike_evaluations_are_refused_by_name(scored, data, tmp_path):
    def refused(other, **options):
        return failure(compare, evaluations=[first, other], output_dir=tmp_path / "out", **options)

    first = scored("first")
    (tmp_path / "task.json").write_text('{"labels": {"cyst": 255}}')
    assert "only named has cyst" in refused(scored("named", task=tmp_path / "task.json"))
    assert "different --tolerance" in refused(scored("wide", tolerance=3), scores=["surface_dice"])
    assert "Did you mean hd95?" in refused(tmp_path / "wide", scores=["hd59"])
    assert "has no cases.csv" in refused(data) and "different folders" in refused(first)
    shift(data / "masks/d.png", 1)
    assert "different reference labels for d." in refused(scored("moved"))
    write_dataset(data, names=["g"], seed=2)
    assert "different cases: only more has g." in refused(scored("more"))
    assert not (tmp_path / "out").exists()


def test_an_evaluation_of_release_0_2_compares_without_pictures(scored, tmp_path):
    old = scored("old", True)
    columns = ["case", "class", "dice", "hd95", "reference_volume", "status", "unit", "chose_weights"]
    write_csv(old / "cases.csv", columns, read_csv(old / "cases.csv"))
    (old / "metrics.json").write_text('{"weights": []}')
    (old / "pictures.zip").unlink()
    found = compare(evaluations=[old, scored("new")], output_dir=tmp_path / "out")
    assert found.scores == ["dice", "hd95"] and found.found[0].difference == pytest.approx(0.35)
    assert "no pictures of old" in (tmp_path / "out/report.html").read_text()


def test_folds_pool_to_the_evaluation_of_all(scored, tmp_path):
    whole = Evaluation.read(folder := scored("whole", True))
    folds = [Evaluation(whole.rows[start::2], whole.method, whole.pictures) for start in (0, 1)]
    pooled(folds).write(tmp_path / "out", "Pooled", {}, [Section("<b>Extra", "text")])
    for name in ("metrics.json", "cases.csv", "pictures.zip"):
        assert (tmp_path / "out" / name).read_bytes() == (folder / name).read_bytes()
    assert "&lt;b&gt;Extra" in (tmp_path / "out/report.html").read_text()
    assert "is in several" in failure(pooled, [whole, folds[0]])
    assert "differ in tolerance" in failure(pooled, [folds[0], Evaluation(folds[1].rows, {"tolerance": 1})])


def test_saved_masks_score_alike_and_no_earlier_result_is_lost(trained, data, tmp_path):
    def results(folder):
        return {name: content for name, content in contents(folder).items() if not name.name.startswith(".")}

    out, job = tmp_path / "out", {"model": trained, "dataset_dir": data}
    for _ in range(2):
        call("evaluate", output_dir=out, save_masks=True, **job)
    first, method = results(out), Evaluation.read(out).method
    assert not (out / "earlier").exists()
    assert (method["keep_largest"], method["overrides"], method["tolerance"]) == (True, {}, TOLERANCE)
    call("inference", model=trained, input=data / "images", output_dir=tmp_path / "masks")
    assert contents(out / "predictions") == {
        name: mask for name, mask in contents(tmp_path / "masks").items() if name.suffix == ".png"
    }
    score_masks(masks=out / "predictions", dataset_dir=data, output_dir=tmp_path / "again")
    assert read_csv(tmp_path / "again/cases.csv") == read_csv(out / "cases.csv")
    assert "Give another" in failure(score_masks, masks=out / "predictions", dataset_dir=data, output_dir=out)

    call("evaluate", output_dir=out, keep_largest=False, **{"inferer#overlap": 0.25}, **job)
    method = Evaluation.read(out).method
    assert method["keep_largest"] is False and method["overrides"]["inferer"]["overlap"] == 0.25
    assert results(out / "earlier/1") == first and not contents(out / "predictions")
    score_masks(masks=tmp_path / "masks", dataset_dir=data, output_dir=out)
    assert Evaluation.read(out / "earlier/2").method == method
