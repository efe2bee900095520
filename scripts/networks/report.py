"""The networks' scores side by side."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from scipy.stats import wilcoxon

from monai_convformer.metrics import summarise
from monai_convformer.reports.tables import p_text
from scripts.markdown import print_header, print_row
from scripts.networks.runs import Result

Results = Mapping[str, Sequence[Result]]  # by network, one for each seed
SCORES = {"dice": "Mean Dice", "hausdorff": "Hausdorff", "hd95": "HD95", "adb": "ADB"}


def print_dataset(results: Results) -> None:
    """Each structure's Dice, then the means over structures."""
    classes = results["full"][0].scores.classes
    print_header(["Network", "Steps", *classes, *SCORES.values()])
    for network, seeds in results.items():
        summaries = [summarise(seed.scores.rows) for seed in seeds]
        columns = [[summary["classes"][name]["dice"] for summary in summaries] for name in classes]
        columns += [[summary["mean"][score] for summary in summaries] for score in SCORES]
        means = ["-" if None in values else f"{fmean(values):.3f}" for values in columns]
        print_row([f"`{network}`", f"{fmean(seed.steps for seed in seeds):,.0f}", *means])


def print_leads(datasets: Mapping[str, Results]) -> None:
    """The lead of `full` in mean Dice, with a test that pairs the runs by dataset and seed."""
    print_header(["Lead of `full` over", *datasets, "Mean", "p"])
    for network in [*next(iter(datasets.values()))][1:]:
        leads = [
            [_dice(ours) - _dice(theirs) for ours, theirs in zip(results["full"], results[network], strict=True)]
            for results in datasets.values()
        ]
        pairs = [lead for seeds in leads for lead in seeds]
        p = p_text(wilcoxon(pairs).pvalue) if any(pairs) else "-"
        print_row([f"`{network}`", *(f"{fmean(seeds):+.3f}" for seeds in (*leads, pairs)), p])


def _dice(result: Result) -> float:
    return summarise(result.scores.rows)["mean"]["dice"]
