"""`convformer package`: a model for the zoo or the Hub. It holds only what is named here: no log, path or patient."""

import logging
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from monai.bundle import run

from monai_convformer.data.learned import PUBLIC
from monai_convformer.options import ModelOptions, PackageOptions
from monai_convformer.reports.evaluation import METRICS
from monai_convformer.trained import zoo
from monai_convformer.trained.locations import LOGS, METADATA, OWN_BUNDLE, SCORES, WEIGHTS, shipped_models
from monai_convformer.trained.metadata import credit, write_metadata
from monai_convformer.trained.model import TrainedModel, build_network
from monai_convformer.trained.public_card import Evidence, write_public_card
from monai_convformer.trained.terms import NOT_STATED, Terms, read_terms, write_licence
from monai_convformer.trained.upgrade import RECIPE
from monai_convformer.trained.weights import load_weights
from monai_convformer.trained.write import copy_bundle
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import PARTIAL, files_digest, read_json, write_json
from monai_convformer.utils.validation import checked
from monai_convformer.workflows.train.report import read_curves

logger = logging.getLogger(__name__)

EVALUATION = Path("evaluation")


def package(**typed: Any) -> Path:
    """Write NAME_vVERSION.zip, whose one top folder is NAME, or for the Hub that folder. Returns its path."""
    options = checked(PackageOptions, typed, "--")
    if options.evaluation and options.dataset_dir:
        raise UserError("Give --evaluation or --dataset_dir, not both.")
    source = TrainedModel(options.model)
    name = options.name or _default_name(source.source)
    result = options.output_dir / (name if options.hub else f"{name}_v{options.version}.zip")
    if result.exists():
        raise UserError(
            f"{result} already exists. Give another --{'name' if options.hub else 'version'}, or remove it."
        )
    for member in source.members:  # `monai.bundle.load` would say nothing about weights that do not fit
        load_weights(build_network(member.record.network_def), member.weights)
    terms = _terms(options, source)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        copy_bundle(source.source, bundle, terms)  # from here on, a run that is still going cannot change the weights
        model = TrainedModel(bundle)
        scores = _evaluate(options, bundle) if options.dataset_dir else _stored_scores(options, source, model)
        if scores:
            write_json(bundle / SCORES, scores)
        else:
            (bundle / SCORES).unlink(missing_ok=True)
            logger.warning("No evaluation of this model was found: add --dataset_dir or --evaluation for scores.")
        loss = read_curves(str(source.source / LOGS)).get("loss", [])
        write_public_card(bundle, Evidence(scores, loss, options.picture), terms, options.hub)
        write_licence(bundle, terms)
        write_metadata(bundle, read_json(bundle / METADATA) | _metadata(options, source, name, scores))
        for member in model.members:
            recipe = {key: value for key, value in member.record.config.items() if key in RECIPE}
            marks = tuple(mark for mark in member.record.met.marks if mark.startswith(PUBLIC))
            member.record.model_copy(
                update={"config": recipe, "learned_marks": marks, "split": member.record.aliases}
            ).save(member.folder)
        zoo.carry_package(bundle)
        if options.hub:
            _write_folder(bundle, result)
        else:
            zoo.list_large_files(bundle, options.weights_url)
            zoo.write_archive(bundle, name, result)
    logger.info(f"Wrote {result}.")
    return result


def _default_name(folder: Path) -> str:
    words = re.findall(r"[a-z0-9]+", folder.resolve().name.lower())
    return "_".join(["convformer", *(word for word in words if word != "convformer")])


def _terms(options: PackageOptions, model: TrainedModel) -> Terms:
    terms = model.terms
    if options.data_license:
        if not (stated := read_terms(options.data_license)):
            raise UserError(f"--data_license: {options.data_license} is empty.")
        terms = terms.stating(stated)
    if terms.own == NOT_STATED:
        logger.warning("The training data's terms are not stated: add --data_license FILE before publishing.")
    return terms


def _evaluate(options: PackageOptions, bundle: Path) -> dict[str, Any]:
    folder = bundle.parent / EVALUATION  # its case names and pictures stay outside the bundle
    settings = options.model_dump(include={"dataset_dir", "cache_dir"}, exclude_none=True)
    run(config_file=str(bundle / "configs/evaluate.json"), output_dir=folder, device=str(options.device), **settings)
    return read_json(folder / METRICS)


def _stored_scores(options: PackageOptions, source: TrainedModel, model: TrainedModel) -> dict[str, Any] | None:
    """Those of an evaluation of these very weights, with the settings that ship."""
    usual = [source.source / EVALUATION / METRICS, source.source / SCORES, EVALUATION / METRICS]
    for path in [options.evaluation / METRICS] if options.evaluation else filter(Path.is_file, usual):
        scores = read_json(path)
        if not (difference := _difference(scores, model)):
            logger.info(f"The scores are those of {path}.")
            is_pooled = source.source != source.folder and path.resolve() == usual[0].resolve()
            return scores | ({"out_of_fold": True} if is_pooled else {})
        if options.evaluation:
            raise UserError(f"--evaluation: {options.evaluation} {difference}. Give --dataset_dir to score this model.")
        logger.info(f"{path} is passed over: it {difference}.")
    return None


def _difference(scores: Any, model: TrainedModel) -> str | None:
    """What sets an evaluation apart from the model as it ships."""
    if not isinstance(scores, dict) or scores.get("weights") != [files_digest([one.weights]) for one in model.members]:
        return "scored other weights"
    for name in ("mirror", "keep_largest") if model.largest_component else ("mirror",):
        if name not in scores:
            return f"does not say how --{name} was set"
        if scores[name] != ModelOptions.model_fields[name].default:
            return f"was made with --{name} {scores[name]}, which is not what ships"
    if overrides := scores.get("overrides"):
        return f"was made with its own {' and '.join(overrides)}, which is not what ships"
    return None


def _metadata(
    options: PackageOptions, source: TrainedModel, name: str, scores: dict[str, Any] | None
) -> dict[str, Any]:
    fields = {"name": name, "version": options.version, **zoo.versions()}
    fields["changelog"] = zoo.changelog(options.output_dir, name, options.version)
    ours = (files_digest([folder / WEIGHTS]) for folder in shipped_models().values())
    if options.authors:
        fields |= credit(options.authors)
    elif source.folder.resolve() == OWN_BUNDLE.resolve() or files_digest([source.weights]) in ours:
        fields |= {key: read_json(OWN_BUNDLE / METADATA)[key] for key in credit(None)}
    if scores:
        fields["eval_metrics"] = {f"mean_{key}": scores["mean"][key] for key in ("dice", "iou")}
    return fields


def _write_folder(bundle: Path, folder: Path) -> None:
    partial = folder.with_name(f"{PARTIAL}{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)  # of a command that was killed
    try:
        shutil.copytree(bundle, partial).rename(folder)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(f"{folder}: cannot be written: {error.strerror or error}.") from error
