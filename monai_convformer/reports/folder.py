"""A folder of results, in which new ones never cost the earlier ones."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

from monai_convformer.data.outputs import OutputFolder

logger = logging.getLogger(__name__)

EARLIER = "earlier"


def as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")  # file names need not be Unicode


def write_results(path: Path, files: Mapping[str, bytes], telling: Sequence[str], also: Sequence[str] = ()) -> None:
    """Write `files`. Unless the `telling` ones are already there as they are, what they would replace moves to
    `earlier/N`, and takes the files in `also` along.
    """
    folder = OutputFolder(path)
    for name in files:
        folder.refuse_foreign(name)
    is_repeat = all((path / name).is_file() and (path / name).read_bytes() == files[name] for name in telling)
    if not is_repeat and (old := [name for name in dict.fromkeys([*files, *also]) if (path / name).is_file()]):
        places = (path / EARLIER / str(number) for number in count(1))
        shelf = OutputFolder(next(place for place in places if not place.exists()))
        for name in old:
            with shelf.writing(name) as partial:
                shutil.copyfile(path / name, partial)
        for name in old:
            folder.discard(name)
        logger.info(f"{path} held other results, which are now in {shelf.path}.")
    for name, content in files.items():
        with folder.writing(name) as partial:
            partial.write_bytes(content)
