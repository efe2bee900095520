"""Small files that each stand for one frame of a scan over time, so that a frame goes wherever a path does.

A link's content is unique to its scan's content and its frame, which is all that a cache key needs.
"""

import json
import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from threading import Lock

from monai_convformer.data.files.frames import frame_of
from monai_convformer.data.files.names import split_suffix
from monai_convformer.data.files.scan import Scan
from monai_convformer.utils.storage import digest

INDEX = ".convformer-frames.json"  # in the folder of one scan's links: where it lies, and which frames have a link
MOST_OPEN = 32  # files whose frames wait to be read


def link_frames(source: Path, content: str, frames: Sequence[int], cache: Path) -> list[Path]:
    """A link to each of these `frames` of `source`, whose digest is `content`. Links keep its stem."""
    index = json.dumps([str(source.absolute()), [*frames]])
    folder = cache / "frames" / digest(index, content)
    _keep(folder / INDEX, index).touch()  # which marks it as used
    stem = split_suffix(source.name)[0] or "scan"
    return [_keep(folder / f"frame {frame}" / stem, f"{frame} {content}") for frame in frames]


def remove_links(cache: Path, unused_since: float) -> None:
    """They are small, but hold the paths of patients' files."""
    for index in [*cache.glob(f"frames/*/{INDEX}")]:
        with suppress(OSError):  # another run may be removing them too
            if index.stat().st_mtime < unused_since:
                shutil.rmtree(index.parent)


def is_frame_link(path: Path) -> bool:
    return (path.parent.parent / INDEX).is_file()


def linked_file(path: Path) -> Path:
    """The file that a link stands for a frame of. Any other path is its own."""
    return Path(json.loads((path.parents[1] / INDEX).read_bytes())[0]) if is_frame_link(path) else path


def linked_frame(link: Path) -> int:
    return int(link.read_text().split()[0])


def read_linked(link: Path, as_mask: bool, read: Callable[..., Scan]) -> Scan:
    """The frame. Its scan is `read` once for all of its links, and each frame is let go as it is handed out."""
    frame, waiting = linked_frame(link), _waiting(link.parents[1], as_mask)
    with waiting.lock:
        if frame not in waiting.frames:
            source, frames = json.loads((link.parents[1] / INDEX).read_bytes())
            scan = read(Path(source), as_mask=as_mask)
            views = {index: frame_of(scan, index) for index in frames}
            waiting.frames = {index: replace(view, array=view.array.copy("K")) for index, view in views.items()}
        return waiting.frames.pop(frame)


@dataclass
class _Waiting:
    lock: Lock = field(default_factory=Lock)
    frames: dict[int, Scan] = field(default_factory=dict)


@lru_cache(MOST_OPEN)
def _waiting(folder: Path, as_mask: bool) -> _Waiting:
    return _Waiting()


def _keep(path: Path, text: str) -> Path:
    """Not flushed to the disk, which would take minutes for a large dataset: a damaged link is written again."""
    if not (path.is_file() and path.read_bytes() == text.encode()):
        path.parent.mkdir(parents=True, exist_ok=True)
        (partial := path.with_name(uuid.uuid4().hex)).write_bytes(text.encode())
        partial.replace(path)
    return path
