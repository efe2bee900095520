"""Where things lie in a bundle, and where this package's own bundle is."""

from pathlib import Path
from typing import Any

from monai_convformer.utils.storage import read_json

TASK = Path("configs/task.json")
RECORD = Path("configs/run.json")
METADATA = Path("configs/metadata.json")
WEIGHTS = Path("models/model.pt")
CARD = Path("docs/README.md")
HUB_CARD = Path("README.md")
SCORES = Path("models/metrics.json")  # of an evaluation of those weights
DATA_TERMS = Path("docs/data_license.txt")
CHART, LOSS, PICTURE = map(CARD.with_name, ("scores.svg", "loss.svg", "picture.png"))  # on an archive's card
LICENSE = Path("LICENSE")
CODE_LICENSE = Path("docs/code_license.txt")
CROSSVAL = Path("configs/crossval.json")  # names the folders of an ensemble's members
CHECKPOINT = Path("checkpoint/state.pt")  # outside models/, where MONAI Label would offer it as a model
LOCK = Path("checkpoint/lock")
LOGS = Path("logs")  # private: the only place for patients' names and images
SPLIT = LOGS / "split.json"

PACKAGE = Path(__file__).parents[1]
OWN_BUNDLE = PACKAGE / "bundle" if (PACKAGE / "bundle").is_dir() else PACKAGE.parent  # installed, or a checkout


def stock_config(workflow: str) -> dict[str, Any]:
    """This release's train, inference or evaluate config."""
    return read_json(OWN_BUNDLE / f"configs/{workflow}.json")


def stock_preprocessing() -> dict[str, Any]:
    """What predictions apply unless a model brings its own. Not train.json's, which a user may have edited."""
    return stock_config("inference")["preprocessing"]


def shipped_models() -> dict[str, Path]:
    return {path.parents[1].name: path.parents[1] for path in sorted(OWN_BUNDLE.glob(f"models/*/{WEIGHTS}"))}


def shipped_tasks() -> dict[str, Path]:
    return {path.stem.removeprefix("task_"): path for path in sorted((OWN_BUNDLE / "configs").glob("task_*.json"))}
