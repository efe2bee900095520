"""Models that come as an archive or from the Hugging Face Hub. Only their data is taken: no code and no workflow."""

import logging
import re
import shutil
import tempfile
import zipfile
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from monai_convformer.data.cache import cache_folder
from monai_convformer.trained.locations import (
    CARD,
    CROSSVAL,
    DATA_TERMS,
    HUB_CARD,
    METADATA,
    RECORD,
    SCORES,
    TASK,
    WEIGHTS,
)
from monai_convformer.trained.members import member_names
from monai_convformer.trained.record import read_record
from monai_convformer.trained.vetting import code_in
from monai_convformer.utils.errors import UserError, first_line
from monai_convformer.utils.storage import PARTIAL, digest, files_digest

logger = logging.getLogger(__name__)

HUB = "hf:"  # without it nothing is downloaded, so a mistyped folder stays a mistake
REPOSITORY = re.compile(rf"{HUB}/*(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)
NEEDED, WANTED = (TASK, RECORD, WEIGHTS), (CARD, DATA_TERMS, SCORES, METADATA)
MOST_BYTES, MOST_TEXT_BYTES = 4 * 2**30, 64 * 2**20  # of a whole model, and of each file but the weights

Source = Path | zipfile.Path


def from_archive(archive: Path) -> Path:
    """The folder that the archive's model is kept in."""
    folder = _place(files_digest([archive]), re.sub(r"_v[\d.]+$", "", archive.stem))
    if not folder.is_dir():
        try:
            with zipfile.ZipFile(archive) as opened:
                tops = sorted({name.partition("/")[0] for name in opened.namelist()} - {""})
                roots = [zipfile.Path(opened)], [zipfile.Path(opened, f"{top}/") for top in tops]
                found = [*filter(_is_model, roots[0])] or [*filter(_is_model, roots[1])]
                if len(found) != 1:
                    raise UserError(f"{archive}: must hold one model, with its {TASK}, and holds {len(found)}.")
                _keep(found[0], folder, str(archive))
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise UserError(f"{archive}: cannot be read as a zip archive ({first_line(error)}).") from error
    return folder


def from_hub(address: str) -> Path:
    """The folder that the model at hf:OWNER/NAME@REVISION is kept in."""
    if not (parts := REPOSITORY.fullmatch(address)):
        raise UserError(f"{address}: a model on the Hugging Face Hub is written {HUB}OWNER/NAME[@REVISION].")
    repository = f"{parts['owner']}/{parts['name']}"
    snapshot = _download(repository, parts["revision"])
    folder = _place(digest(repository, snapshot.name), parts["name"])
    if not folder.is_dir():
        _keep(snapshot, folder, address)
    return folder


@cache  # a command looks its model up several times, and a branch may move meanwhile
def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import

    names = [path.as_posix() for path in (*NEEDED, *WANTED)]
    patterns = [*names, *(f"*/{name}" for name in names), CROSSVAL.as_posix(), HUB_CARD.name]
    try:
        with suppress(errors.DryRunError):  # the next call then takes an earlier download, or says what is wrong
            files = snapshot_download(repository, revision=revision, allow_patterns=patterns, dry_run=True)
            if sum(file.file_size or 0 for file in files) > MOST_BYTES:
                raise UserError(f"it is larger than {MOST_BYTES:,} bytes")
        snapshot = Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub's client passes on the errors of whichever HTTP library it uses
        at = f"@{revision}" if revision else ""
        raise UserError(f"{HUB}{repository}{at}: cannot be downloaded: {first_line(error)}") from error
    logger.info(f"The model is {HUB}{repository}@{snapshot.name}.")
    return snapshot


def _place(key: str, name: str) -> Path:
    return cache_folder(None) / "models" / key / (name.strip(".") or "model")


def _is_model(source: Source) -> bool:
    return any((source / name.as_posix()).is_file() for name in (TASK, CROSSVAL))


def _keep(source: Source, folder: Path, origin: str) -> None:
    """`folder` appears only once it is whole and vetted."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder.parent) as scratch:
        copy = _Copy(source, Path(scratch, folder.name), origin)
        for name in (CROSSVAL, *WANTED):
            copy.take(name)
        copy.take(HUB_CARD, CARD)
        for member in map(Path, member_names(copy.folder)):
            if missing := [member / name for name in NEEDED if not copy.take(member / name)]:
                raise UserError(f"{origin}: is no ConvFormer model, since it lacks {missing[0]}.")
            for name in WANTED:
                copy.take(member / name)
            if code := code_in(read_record(copy.folder / member)):
                raise UserError(
                    f"{origin}: its {member / RECORD} would run {code[0][:100]!r}, which could do anything. "
                    "If you trust its authors, unpack or download it yourself, and give that folder."
                )
        try:
            copy.folder.rename(folder)
        except OSError:
            if not folder.is_dir():  # or else another process was quicker
                raise


class _Copy:
    """Files are asked for by our own names, so no name or link in an archive decides where anything is written."""

    def __init__(self, source: Source, folder: Path, origin: str) -> None:
        self.source, self.folder, self.origin, self.bytes_left = source, folder, origin, MOST_BYTES

    def take(self, name: Path, new_name: Path | None = None) -> bool:
        file, target = self.source / name.as_posix(), self.folder / (new_name or name)
        if file.is_file() and not target.exists():
            size = file.stat().st_size if isinstance(file, Path) else file.root.getinfo(file.at).file_size
            if size > (
                most := self.bytes_left if name.suffix == WEIGHTS.suffix else min(self.bytes_left, MOST_TEXT_BYTES)
            ):
                raise UserError(f"{self.origin}: its {name} is larger than the {most:,} bytes that are left for it.")
            self.bytes_left -= size  # zipfile reads no more than the size that an archive states
            target.parent.mkdir(parents=True, exist_ok=True)
            with file.open("rb") as reader, target.open("wb") as writer:
                shutil.copyfileobj(reader, writer)
        return target.exists()
