"""What every reader refuses, in the same words."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from monai_convformer.data.files.quiet import quiet
from monai_convformer.data.files.scan import dimensions
from monai_convformer.utils.errors import UserError

MAX_VOXELS = 2**30  # over all channels: 512 x 512 x 4096
MAX_PIXELS = 150_000_000


def check_size(shape: tuple[int, ...], limit: int, source: Path) -> None:
    """Refuse a size that a header declares, before anything is allocated for it."""
    if min(shape, default=0) < 1:
        raise UserError(f"{source}: the file is damaged: its header gives the size as {dimensions(shape)}.")
    if math.prod(shape) > limit:
        raise UserError(
            f"{source}: too large: {dimensions(shape)} is over the limit of {limit:,} values. Crop or downsample it."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a library's failure into a `UserError`. Its own words are dropped, since they may quote the header."""
    try:
        with quiet():
            yield
    except UserError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{path}: no such file or folder.") from None
    except PermissionError:
        raise UserError(f"{path}: permission to read it was denied.") from None
    except MemoryError:
        raise UserError(f"{path}: too large for the memory that is free.") from None
    except ImportError as error:
        raise UserError(f"{path}: this format needs the {error.name} package. Install it with pip.") from None
    except Exception:
        raise UserError(f"{path}: the file is damaged or incomplete, or is not what its name says.") from None
