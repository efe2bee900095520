"""The words with which people name images, masks, splits and channels."""

import re
import unicodedata

from monai_convformer.data.layouts.records import Side

IMAGE = r"images?|imgs?|imaging|volumes?|scans?|dicoms?"
MASK = r"masks?|labels?|labelmaps?|segs?|segmentations?|gts?|ground[ _-]?truths?|annotations?"
MODALITY = r"t[12](?:w|n|c|f|ce|gd|pre|post)?|(?:t2[_-]?)?flair|adc|dwi|hbv|pd|swi|ct|cta|pet|pt|suv|mri?"
SIDES: dict[str, Side] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
SEPARATORS = " _-."
SITES = r"site|cent(?:er|re)|hospital|cohort"
SCANS = r"slice|frame|phase|visit|session|ses|series|day|ed|es"
NOT_A_PERSON = re.compile(
    rf"(?:{SITES}|{SCANS}|vendor|scanner|fold|part|batch|group|class|type|grade|stage|task|set|data|dataset|v)"
    r"[ _-]?\d+",
    re.IGNORECASE,
)
YEAR = re.compile(r"\D*(?:19[89]|20[0-3])\d")


def whole(words: str) -> re.Pattern[str]:
    """Match any of `words` on its own, or with a number right after it as in `label0001`."""
    return re.compile(rf"(?<![^\W_])(?:{words})(?![^\W\d_])", re.IGNORECASE)


SIDE = whole("|".join(SIDES))
FIELD_OF_VIEW = whole(r"fovs?|field[ _-]?of[ _-]?views?")


def spaced(name: str) -> str:
    """`TrainingData` as `Training Data`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)


def folded(name: str) -> str:
    """One spelling for all the names that Windows or macOS take for the same file."""
    return unicodedata.normalize("NFC", name).casefold()


def tokens(name: str) -> tuple[str, ...]:
    """Its words and numbers: `im`, `7` and `ah` for `Im007.ah`."""
    return tuple(word.lstrip("0") or "0" for word in re.findall(r"[^\W\d_]+|\d+", folded(spaced(name))))
