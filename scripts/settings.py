"""Keeps a study that goes on from mixing runs of different settings."""

from pathlib import Path
from typing import Any

from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import read_json, write_json


def keep_settings(folder: Path, settings: dict[str, Any]) -> None:
    before = read_json(path) if (path := folder / "settings.json").is_file() else settings
    if changed := [name for name in settings if before.get(name) != settings[name]]:
        raise UserError(f"{folder} was made with other settings ({', '.join(changed)}). Use a new --output_dir.")
    write_json(path, settings)
