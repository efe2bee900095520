"""Progress bars, on the first rank alone."""

import sys

from tqdm import tqdm

from monai_convformer.utils.distributed import rank


def progress_bar(**settings: object) -> tqdm:
    """A log file gets a line now and then, not ten a second."""
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(disable=rank() > 0, mininterval=0.5 if is_watched else 30, miniters=0, **settings)
