"""What a run's folder says: users' text and edits, its data's terms, and nothing of its patients outside logs/."""

import json
import shutil
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.bundle import ConfigParser

from monai_convformer import load
from monai_convformer.commands.package import package
from monai_convformer.trained.metadata import as_text
from monai_convformer.trained.terms import NOT_STATED, Terms
from monai_convformer.trained.write import copy_bundle, write_progress
from monai_convformer.workflows import TrainedModel
from tests.workflows.support import assert_same_run, at, call, contents, read, terminate, write_dataset, write_task
from tests.workflows.test_archive import card, unpacked
from tests.workflows.test_rounds import fine_tune, handed

TERMS = "docs/data_license.txt"
OLD_CARD = """# ConvFormer model

    images   stale
    trained  stale

<!-- `convformer package` keeps what is above this line, and writes the rest anew. -->

The stale record holds the versions, seed, split and configuration.
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("clinic"), seed=1, names=[f"Hopper{letter}" for letter in "ABCD"])


def serve_round(bundle, dataset):
    """What a bundle says once a round is served, however well that round did."""
    copy_bundle(bundle, bundle / "rounds/0")
    fine_tune(bundle, handed(dataset)[:2], iterations=1)
    tuned = TrainedModel(bundle / "rounds/1")
    write_progress(bundle, tuned.task, tuned.record)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"$%@#: a", "::", "import os", "x.json", "_meta_"])).map("".join))
def test_monai_takes_no_text_for_its_syntax(text):
    parsed = ConfigParser({"_meta_": as_text({"names": [text]})}).get_parsed_content("_meta_#names")
    assert unicodedata.normalize("NFKC", *parsed) == text.replace("#", "::")


def test_names_and_authors_stay_text(train, tmp_path):
    Path("boom.py").write_text("raise SystemExit('imported')")
    dataset = write_dataset(Path("data"), 4, values=(1, 2, 3))
    labels = {"$import boom": 1, "%fat": 2, "a@#b é": 3}
    task = write_task(Path("task.json"), name="@x", channel_names=["@x"], labels=labels)
    run = train(Path("run"), dataset_dir=str(dataset), task=str(task), iterations=1)
    for folder in (run, unpacked(model=run, authors="%lab")):
        call("inference", folder / "configs", input="data/images/case0.png", output_dir=f"masks-{folder.name}")
        assert (folder / "configs/metadata.json").read_bytes().isascii()
        described = ConfigParser({"_meta_": read(folder / "configs/metadata.json")}).get_parsed_content("_meta_")
        classes = described["network_data_format"]["outputs"]["pred"]["channel_def"]
        assert unicodedata.normalize("NFKC", classes["1"] + classes["2"]) == "$import boom%fat"
        assert load(folder).task.class_names[1:] == [*labels]
    assert unicodedata.normalize("NFKC", described["authors"]) == "%lab"


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_edits_outlast_resuming_a_round_and_packaging(has_checkpoint, train, refused, dataset, private):
    refused(run := Path("run"), **at(3, terminate))
    assert "not finished" in card(run)
    edited = "Mine é.\n\n" + card(run).replace("    cases ", "    scanner  ours\n    cases ") + "\nAt the end.\n"
    (run / "docs/README.md").write_bytes(edited.replace("\n", "\r\n").encode("cp1252" if has_checkpoint else "utf-16"))
    (run / TERMS).write_text("Our terms.")
    (run / "configs/metadata.json").write_text(json.dumps(read(run / "configs/metadata.json") | {"authors": "Us"}))
    (run / "configs/inference.json").write_text(json.dumps(read(run / "configs/inference.json") | {"preview": False}))
    if not has_checkpoint:
        (run / "checkpoint/state.pt").unlink()

    def assert_kept(folder, steps):
        assert all(card(folder).count(text) == 1 for text in ("Mine é.", "scanner  ours", "At the end.", "trained  "))
        assert f"trained  {steps} steps" in card(folder) and "not finished" not in card(folder)
        assert "Our terms." in (folder / TERMS).read_text()
        assert read(folder / "configs/metadata.json")["authors"] == "Us"

    assert_kept(train(run, resume=True), 20)
    assert read(run / "configs/inference.json")["preview"] is False
    if has_checkpoint:
        assert_kept(bundle := unpacked(model=run, dataset_dir=dataset), 20)
        serve_round(bundle, private)
        assert_kept(bundle, 1)
        assert "Measured scores" not in card(bundle)
        assert "eval_metrics" not in read(bundle / "configs/metadata.json")
        assert not (bundle / "models/metrics.json").exists()


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_earlier_releases_run_loses_no_name_or_edit_and_works_as_an_archive(release):
    shutil.unpack_archive(Path(__file__).with_name(f"stopped_run_{release}.zip"))
    model = TrainedModel(run := Path("run"))
    assert TrainedModel(shutil.make_archive("sent", "zip", base_dir="run")).digest == model.digest
    (run / "LICENSE").write_text("Ours.")
    (run / "docs").mkdir(exist_ok=True)
    (run / "docs/README.md").write_text(f"{OLD_CARD}\nAt the end.\n")
    write_progress(run, model.task, model.record)
    assert (run / "LICENSE").read_text() == "Ours."
    packaged = card(unpacked(model=run))
    assert "At the end." in packaged and "stale" not in packaged
    assert (names := read(run / "logs/split.json")["train"]) == [*model.record.split["train"]]
    assert f'"{names[0]}"' not in (run / "configs/run.json").read_text()
    assert TrainedModel(run).record.met == model.record.met


def test_terms_pass_down_a_line_of_models(train, copy, private):
    (copy / TERMS).write_text("No commercial use.")
    child = train(Path("child"), finetune=str(copy), dataset_dir=str(private), iterations=1)
    shutil.rmtree(copy)
    assert (child / TERMS).read_text() == str(Terms(NOT_STATED, ("No commercial use.",)))
    with (child / TERMS).open("a") as file:
        file.write("Credit the clinic.")
    assert TrainedModel(child).terms == Terms("Credit the clinic.", ("No commercial use.",))
    (child / TERMS).write_text("Credit the clinic.")
    grandchild = train(Path("grandchild"), finetune=str(child), iterations=1)
    Path("terms.txt").write_text("Free for all.")
    expected = Terms("Free for all.", ("Credit the clinic.", "No commercial use."))
    assert (unpacked(model=grandchild, data_license="terms.txt") / TERMS).read_text() == str(expected)


def test_a_round_on_a_shipped_model_claims_neither_its_terms_nor_its_score(private):
    copy_bundle(Path("busi"), served := Path("served"))
    (served / "docs/README.md").write_text(f"My note.\n\n{card(served)}")
    expected = Terms(NOT_STATED, (TrainedModel("busi").terms.own,))
    assert "0.738" in card(served)
    serve_round(served, private)
    for folder in (served, served / "rounds/1", unpacked(model=served)):
        assert (folder / TERMS).read_text() == str(expected)
        assert "0.738" not in card(folder)
    assert "My note." in card(served)

    # As earlier releases left it.
    record = read(served / "configs/run.json")
    del record["inherited_terms"]
    (served / "configs/run.json").write_text(json.dumps(record))
    shutil.copy(served / "rounds/0" / TERMS, served / TERMS)
    assert TrainedModel(served).terms == expected
    (served / "configs/run.json").write_text(json.dumps(record | {"learned_before": ["of an unknown model"]}))
    assert TrainedModel(served).terms.inherited == (NOT_STATED,)


def test_a_statement_cannot_replace_a_shipped_models_terms():
    assert "No commercial use" in str(terms := TrainedModel("acdc").terms.stating("SPDX-License-Identifier: MIT"))
    assert terms.licence is None


@pytest.mark.parametrize(
    ("own", "base", "licence"),
    [
        ("SPDX-License-Identifier: CC-BY-4.0", "busi", "cc-by-4.0"),
        ("SPDX-License-Identifier: CC-BY-4.0", "acdc", None),
        ("Ours.\nSPDX-License-Identifier: CC-BY-NC-SA-4.0", "acdc", "cc-by-nc-sa-4.0"),
        ("Like CC BY 4.0, but for research only.", "busi", None),
        (NOT_STATED, "busi", None),
    ],
)
def test_a_licence_is_named_only_if_it_covers_all_the_data(own, base, licence):
    assert Terms(own, (TrainedModel(base).terms.own,)).licence == licence


def test_case_names_are_in_logs_alone_and_nothing_needs_them(train, refused, private):
    shutil.copytree(private, "clinic")
    options = {"dataset_dir": "clinic", "iterations": 4}
    refused(run := Path("run"), **options, **at(2, terminate))
    sides = read(run / "logs/split.json")
    assert sorted(sides["train"] + sides["val"]) == [f"Hopper{letter}" for letter in "ABCD"]
    shutil.rmtree(run / "logs")
    assert_same_run(train(run, **options, resume=True), train(Path("straight"), **options))
    assert read(run / "logs/split.json") == sides
    serve_round(Path("straight"), Path("clinic"))
    for folder in (run, Path("straight")):
        assert not [
            name for name, content in contents(folder).items() if b"Hopper" in content and "logs" not in name.parts
        ]
    shutil.rmtree(run / "logs")
    call("evaluate", run / "configs", dataset_dir="clinic")
    assert read(Path("evaluation/metrics.json"))["cases"] == len(sides["val"])


def test_what_a_kill_left_undone_is_done_when_the_command_is_repeated(train, copy, trained):
    (copy / "logs/report.html").rename(copy / "logs/.partial-0badf00d.html")
    train(copy, resume=True)
    report = (copy / "logs/report.html").read_text()
    assert "20 steps" in report and read(copy / "logs/split.json")["val"][0] in report
    assert_same_run(copy, trained)

    Path("dist/.partial-convformer_copy/configs").mkdir(parents=True)
    Path("dist/.partial-0badf00d.0.zip").touch()
    package(model=copy)
    package(model=copy, hub=True)
    assert not list(Path().rglob(".partial-*"))
