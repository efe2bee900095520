"""A folder that holds an ensemble, such as a cross-validation's."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from monai_convformer.trained.locations import CROSSVAL
from monai_convformer.trained.record import is_finished
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import check_format, read_json, write_json
from monai_convformer.utils.validation import Checked, checked

FORMAT_VERSION = 1
MOST_MEMBERS = 100
ITSELF = "."  # a bundle is its own first member, so that MONAI finds weights where it looks for them


class Members(Checked):
    model_config = ConfigDict(extra="ignore")

    format_version: Literal[1] = 1
    members: list[Annotated[str, Field(pattern=r"^(\.|[\w-]+)$")]] = Field(min_length=1, max_length=MOST_MEMBERS)


def member_names(folder: Path) -> list[str]:
    if not (folder / CROSSVAL).is_file():
        return [ITSELF]
    content = read_json(folder / CROSSVAL)
    if isinstance(content, dict):
        check_format(content.get("format_version"), FORMAT_VERSION, folder / CROSSVAL)
    return checked(Members, content, f"{folder / CROSSVAL}: ").members


def member_folders(folder: Path) -> list[Path]:
    """Of the models in `folder`: only itself, unless it lists members."""
    members = [folder / name for name in member_names(folder)]
    if unfinished := [member.name for member in members if member != folder and not is_finished(member)]:
        raise UserError(
            f"{folder} is an ensemble whose training is not finished in {', '.join(unfinished)}. "
            "Resume it, or give the finished members' folders."
        )
    return members


def list_members(folder: Path, names: list[str]) -> None:
    write_json(folder / CROSSVAL, Members(members=names).model_dump())
