"""Scoring each fold on its held-out cases, and pooling the folds into one evaluation."""

import logging
from collections.abc import Mapping, Sequence

from monai_convformer.commands.crossval.folds import EVALUATION, SCORING, CrossValidation
from monai_convformer.commands.crossval.suspects import Suspects
from monai_convformer.data.layouts import Case
from monai_convformer.metrics import summarise
from monai_convformer.reports.evaluation import Evaluation, pooled
from monai_convformer.reports.sections import Section
from monai_convformer.reports.tables import Table, number
from monai_convformer.trained.locations import stock_config
from monai_convformer.trained.record import read_record
from monai_convformer.workflows.calling import run_workflow
from monai_convformer.workflows.dataset import as_scored
from monai_convformer.workflows.infer.scores import dataset_name

logger = logging.getLogger(__name__)


def score_folds(folds: CrossValidation) -> None:
    suspects, shares = Suspects(), folds.held_out()
    parts = {fold: _evaluate(folds, fold, cases, suspects) for fold, cases in shares.items() if cases}
    whole, folder = pooled([*parts.values()]), folds.folder / EVALUATION
    name, dataset = folds.folder.resolve().name, dataset_name(folds.options.dataset_dir)
    origin = f"as {folds.source.name} gives them" if folds.source else f"drawn with seed {folds.setup.settings['seed']}"
    facts = {
        "Model": f"{name}, with each fold's last weights{', with mirroring' * folds.options.mirror}",
        "Dataset": dataset,
        "Folds": f"{len(folds.runs)}, {origin}",
    }
    if unscored := sum(case.split != "test" for case in folds.cases) - len(whole.patients):
        facts["Not scored"] = f"{unscored} cases that no fold held out, or whose image or patient it had met"
        logger.warning(f"Not scored: {facts['Not scored']}.")
    logger.info(f"\nAll {len(whole.patients)} out-of-fold cases")
    sections = [suspects.section(whole), _folds_section(folds, parts)]
    whole.write(folder, f"Cross-validation of {name} on {dataset}", facts, sections)
    suspects.write(folder, whole, {case.name: fold for fold, cases in shares.items() for case in cases})


def _evaluate(folds: CrossValidation, fold: int, cases: Sequence[Case], suspects: Suspects) -> Evaluation:
    logger.info(f"\nThe {len(cases)} held-out cases of fold {fold}")
    run = folds.runs[fold]
    options = {name: getattr(folds.options, name) for name in SCORING}
    overrides = {
        # In a list, MONAI would evaluate a name that starts with $.
        "cases": tuple(as_scored(case) | {"pixel_spacing": folds.options.pixel_spacing} for case in cases),
        "handlers": [*stock_config("evaluate")["handlers"], suspects],
    }
    run_workflow("evaluate", options | overrides | {"model": run, "output_dir": run / EVALUATION, "save_masks": True})
    return Evaluation.read(run / EVALUATION, masks=True)


def _folds_section(folds: CrossValidation, parts: Mapping[int, Evaluation]) -> Section:
    rows = []
    for fold, part in parts.items():
        record = read_record(folds.runs[fold])
        counts = fold, len(record.split["train"]), len(part.patients), record.progress.iterations
        rows.append([*map(str, counts), number(summarise(part.rows)["mean"]["dice"])])
    text = "Each case was scored by one fold, which had not learned it. The scores above are means over all cases."
    return Section("Folds", text, Table("", ["Fold", "Trained on", "Scored", "Steps", "Dice"], rows))
