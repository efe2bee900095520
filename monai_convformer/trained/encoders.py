"""Finding the pretrained encoder that `--pretrained` or a task names: in a folder, the Hub's cache or on the Hub."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from monai_convformer.data.planning.encoder import DEFAULT
from monai_convformer.data.task import Pretrained
from monai_convformer.options import NO_ENCODER
from monai_convformer.trained.fetch import HUB, REPOSITORY
from monai_convformer.trained.published import CARD, CONFIG, TENSORS, read_backbone, read_config, read_licence
from monai_convformer.utils.errors import UserError, first_line
from monai_convformer.utils.storage import files_digest

logger = logging.getLogger(__name__)

ANSWER_SECONDS = 5


class Unavailable(UserError):
    """The Hub did not hand over an encoder."""


def find_encoder(given: Path) -> Pretrained:
    """What a folder holds, or OWNER/NAME[@REVISION] on the Hub, pinned to the commit that this stands for now."""
    if is_named(DEFAULT, given):
        return DEFAULT
    if given.is_dir():
        if missing := [name for name in (CONFIG, TENSORS) if not (given / name).is_file()]:
            raise UserError(f"--pretrained: {given} lacks {missing[0]}. Weights are read from safetensors only.")
        folder, name, revision = given, _folder_name(given), files_digest([given / TENSORS])
    elif address := _address(given):
        folder, name = _snapshot(*address), address[0]
        revision = folder.name
    else:
        raise UserError(
            f"--pretrained: {given} is neither a folder, nor a Hugging Face name such as {DEFAULT.name}, nor none."
        )
    size = read_backbone(folder, str(given))
    return Pretrained(name=name, revision=revision, licence=read_licence(folder), backbone=size)


def is_named(encoder: Pretrained | None, given: Path) -> bool:
    """Whether `given` can mean this encoder, without asking the Hub where a branch is now."""
    if encoder is None or given == NO_ENCODER:
        return encoder is None and given == NO_ENCODER
    if given.is_dir():
        return not encoder.is_on_hub and _holds(given, encoder)
    if not encoder.is_on_hub:  # the folder may be gone, once a run has its weights
        return _folder_name(given) == encoder.name
    name, revision = _address(given) or (None, None)
    is_commit = re.fullmatch(r"[0-9a-f]{40}", revision or "")
    return name == encoder.name and (not is_commit or revision == encoder.revision)


def encoder_folder(encoder: Pretrained, given: Path | None) -> Path:
    """Where its weights are. The Hub is asked only if they are not in its cache."""
    if not encoder.is_on_hub:
        if not (given and _holds(given, encoder)):
            raise UserError(f"The task's encoder came from a folder, {encoder.name}. Give that as --pretrained.")
        return given
    if folder := _cached(encoder.name, encoder.revision, TENSORS):
        return folder
    with _asking_hub(encoder.name, encoder.revision):
        logger.info(f"Downloading the pretrained encoder {encoder.name}, once.")
        return _download(encoder.name, encoder.revision, TENSORS)


def _folder_name(folder: Path) -> str:
    return folder.resolve().name or "encoder"


def _holds(folder: Path, encoder: Pretrained) -> bool:
    return (folder / TENSORS).is_file() and files_digest([folder / TENSORS]) == encoder.revision


def _address(given: Path) -> tuple[str, str | None] | None:
    parts = None if given.is_absolute() else REPOSITORY.fullmatch(HUB + given.as_posix().removeprefix(HUB))
    return (f"{parts['owner']}/{parts['name']}", parts["revision"]) if parts else None


def _snapshot(name: str, revision: str | None) -> Path:
    """The folder in the Hub's cache, which is named after the commit. Without a connection, an earlier download."""
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        with _asking_hub(name, revision):
            folder = _download(name, revision, CONFIG)
            read_config(folder, name)  # before the large file
            with suppress(RemoteEntryNotFoundError):
                _download(name, folder.name, CARD)
            return _download(name, folder.name, TENSORS)
    except Unavailable:
        if (earlier := _cached(name, revision, TENSORS)) and (earlier / CONFIG).is_file():
            return earlier
        raise


@contextmanager
def _asking_hub(name: str, revision: str | None) -> Iterator[None]:
    """A download tries for minutes where there is no connection, so one short request goes first."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url  # slow to import

    try:
        get_hf_file_metadata(hf_hub_url(name, CONFIG, revision=revision), timeout=ANSWER_SECONDS)
        yield
    except UserError:
        raise
    except Exception as error:  # the Hub's client passes on the errors of whichever HTTP library it uses
        raise Unavailable(
            f"The pretrained encoder {name} is not on this machine, and its {CONFIG} and {TENSORS} "
            f"cannot be downloaded from the Hugging Face Hub ({first_line(error)})."
        ) from error


def _download(name: str, revision: str | None, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file, revision=revision)).parent


def _cached(name: str, revision: str | None, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, file, revision=revision)
    return Path(path).parent if isinstance(path, str) else None
