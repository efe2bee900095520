"""`convformer package`: a Model Zoo archive. It holds only what is named here, so no log, path or patient."""

import hashlib
import json
import logging
import re
import shutil
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from monai.bundle import run

from monai_convformer import __version__
from monai_convformer.options import PackageOptions
from monai_convformer.reports.evaluation import METRICS
from monai_convformer.trained.card import write_zoo_card
from monai_convformer.trained.locations import (
    DATA_TERMS,
    LOGS,
    METADATA,
    OWN_BUNDLE,
    PACKAGE,
    SCORES,
    WEIGHTS,
    shipped_models,
    shipped_tasks,
)
from monai_convformer.trained.model import TrainedModel, build_network
from monai_convformer.trained.record import Record, read_record
from monai_convformer.trained.upgrade import RECIPE
from monai_convformer.trained.weights import load_weights
from monai_convformer.trained.write import COPIED, WORKFLOWS, copy_bundle
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import atomic_write, files_digest, read_json, write_json, write_text
from monai_convformer.utils.validation import checked
from monai_convformer.workflows.train.report import read_curves

logger = logging.getLogger(__name__)

LARGE_BYTES = 25_000_000  # the zoo's repository takes no larger file
DEPENDENCIES = (  # pyproject.toml's, less the three that the metadata has keys for
    *("filelock", "fire", "imagecodecs", "itk", "jinja2", "nibabel", "numba", "pillow", "psutil", "pydantic"),
    *("pydicom", "pytorch-ignite", "scipy", "tensorboard", "tifffile", "tqdm"),
)


def package(**typed: Any) -> Path:
    """Write NAME_vVERSION.zip, whose one top folder is NAME, and return its path."""
    options = checked(PackageOptions, typed, "--")
    if options.evaluation and options.dataset_dir:
        raise UserError("Give --evaluation or --dataset_dir, not both.")
    source = TrainedModel(options.model).folder
    name = options.name or _default_name(source)
    archive = options.output_dir / f"{name}_v{options.version}.zip"
    if archive.exists():
        raise UserError(f"{archive} already exists. Give a higher --version, or remove it.")
    _refuse_broken(source)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        copy_bundle(source, bundle)  # from here on, a run that is still going cannot change the weights
        model = TrainedModel(bundle)
        write_text(bundle / DATA_TERMS, _data_terms(options, model))
        scores = _evaluate(options, bundle) if options.dataset_dir else _stored_scores(options, source, model)
        if scores:
            write_json(bundle / SCORES, scores)
        else:
            logger.warning("No evaluation of these weights was found: add --dataset_dir or --evaluation for scores.")
        loss = read_curves(str(source / LOGS)).get("loss", []) if (source / LOGS).is_dir() else []
        write_zoo_card(bundle, scores, loss, options.picture)
        write_json(bundle / METADATA, read_json(bundle / METADATA) | _zoo_metadata(options, source, name, scores))
        _anonymous(model.record).save(bundle)
        _list_large_files(bundle, options.weights_url)
        _carry_package(bundle / PACKAGE.name)
        _zip(bundle, name, archive)
    logger.info(f"Wrote {archive} ({archive.stat().st_size / 1e6:.1f} MB).")
    return archive


def _default_name(folder: Path) -> str:
    words = re.findall(r"[a-z0-9]+", folder.resolve().name.lower())
    return "_".join(["convformer", *(word for word in words if word != "convformer")])


def _refuse_broken(folder: Path) -> None:
    """`monai.bundle.load` would say nothing about weights that do not fit."""
    load_weights(build_network(read_record(folder).network_def), folder / WEIGHTS)


def _data_terms(options: PackageOptions, model: TrainedModel) -> str:
    """The terms of the model's own data, then those of each known model that it was fine-tuned from."""
    if options.data_license:
        terms = _read_terms(options.data_license)
    elif (model.folder / DATA_TERMS).is_file():
        terms = _read_terms(model.folder / DATA_TERMS)
    elif model.record.phantom:
        terms = "The training data are generated phantoms, which carry no terms.\n"
    else:
        terms = "The terms of the training data have not been stated. Ask the authors before using these weights.\n"
        logger.warning("The training data's terms are not stated: add --data_license FILE before publishing.")
    for base in (OWN_BUNDLE, PACKAGE.parent, *shipped_models().values()):  # the second, if an archive carries us
        if (base / DATA_TERMS).is_file() and read_record(base).learned.intersection(model.record.learned_before):
            inherited = _read_terms(base / DATA_TERMS)
            terms += "" if inherited in terms else f"\nFine-tuned from weights that carry these terms:\n\n{inherited}"
    return terms


def _read_terms(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig").strip() + "\n"
    except (OSError, UnicodeError) as error:
        raise UserError(f"{path}: the data's terms must be a UTF-8 text file ({error}).") from error


def _evaluate(options: PackageOptions, bundle: Path) -> dict[str, Any]:
    folder = bundle.with_name("evaluation")  # its case names and pictures stay outside the bundle
    settings = options.model_dump(include={"dataset_dir", "cache_dir"}, exclude_none=True)
    run(config_file=str(bundle / "configs/evaluate.json"), output_dir=folder, device=str(options.device), **settings)
    return read_json(folder / METRICS)


def _stored_scores(options: PackageOptions, source: Path, model: TrainedModel) -> dict[str, Any] | None:
    """Those of an evaluation of these very weights."""
    usual = [source / "evaluation" / METRICS, source / SCORES, Path("evaluation") / METRICS]
    for path in [options.evaluation / METRICS] if options.evaluation else filter(Path.is_file, usual):
        scores = read_json(path)
        if isinstance(scores, dict) and scores.get("weights") == [files_digest([model.weights])]:
            logger.info(f"The scores are those of {path}.")
            return scores
    if options.evaluation:
        raise UserError(f"--evaluation: {options.evaluation} scored other weights. Give --dataset_dir to score these.")
    return None


def _zoo_metadata(options: PackageOptions, source: Path, name: str, scores: dict[str, Any] | None) -> dict[str, Any]:
    """The versions are those that the carried code runs with here. run.json has those of the training."""
    installed = {package: version(package).partition("+")[0] for package in ("monai", "torch", "numpy", *DEPENDENCIES)}
    fields = {
        "name": name,
        "version": options.version,
        "changelog": {options.version: f"packaged with monai-convformer {__version__}"},
        "monai_version": installed.pop("monai"),
        "pytorch_version": installed.pop("torch"),
        "numpy_version": installed.pop("numpy"),
        "required_packages_version": installed,
    }
    if options.authors or source.resolve() not in map(Path.resolve, (OWN_BUNDLE, *shipped_models().values())):
        fields |= {
            "authors": options.authors or "Not stated",
            "copyright": f"Copyright (c) {options.authors or 'the authors'}",
        }
    return fields | (
        {"eval_metrics": {f"mean_{key}": scores["mean"][key] for key in ("dice", "iou")}} if scores else {}
    )


def _anonymous(record: Record) -> Record:
    """Cases lose their names and order. Their digests stay, so that evaluation leaves out what was trained on."""
    split = {
        side: {f"{side}{number}": pixels for number, pixels in enumerate(sorted(cases.values()))}
        for side, cases in record.split.items()
    }
    recipe = {key: value for key, value in record.config.items() if key in RECIPE}  # others may list files
    return record.model_copy(update={"split": split, "config": recipe})


def _list_large_files(bundle: Path, url: str) -> None:
    if (bundle / WEIGHTS).stat().st_size <= LARGE_BYTES:
        return
    sha256 = hashlib.sha256((bundle / WEIGHTS).read_bytes()).hexdigest()
    entry = {"path": WEIGHTS.as_posix(), "url": url, "hash_val": sha256, "hash_type": "sha256"}
    write_text(bundle / "large_files.yml", f"large_files:\n  - {json.dumps(entry)}\n")  # JSON is YAML
    if not url:
        logger.warning("The weights pass 25 MB: for the zoo, host models/model.pt and give its --weights_url.")


def _carry_package(destination: Path) -> None:
    """This package as a wheel lays it out, with the stock configs but no model."""
    code = [path for pattern in ("*.py", "*.html") for path in PACKAGE.rglob(pattern)]
    stock = [*(OWN_BUNDLE / name for name in (*COPIED, *WORKFLOWS, METADATA)), *shipped_tasks().values()]
    for root, paths, target in ((PACKAGE, code, destination), (OWN_BUNDLE, stock, destination / "bundle")):
        for path in paths:
            copy = target / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def _zip(bundle: Path, name: str, archive: Path) -> None:
    """Without the files' times, so that the same model always gives the same bytes."""
    with atomic_write(archive) as partial, zipfile.ZipFile(partial, "w") as zipped:
        for path in sorted(filter(Path.is_file, bundle.rglob("*"))):
            member = zipfile.ZipInfo(f"{name}/{path.relative_to(bundle).as_posix()}")
            member.external_attr = 0o100644 << 16
            zipped.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED)
