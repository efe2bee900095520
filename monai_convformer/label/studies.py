"""The folder of studies, which loses no label and lists a file under any name."""

import shutil
import threading
from datetime import datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK
from monailabel.config import settings
from monailabel.datastore.local import LocalDatastore
from monailabel.interfaces.datastore import DefaultLabelTag

from monai_convformer.data.files import names, read_scan, split_suffix
from monai_convformer.data.files.text_headers import slicer_segments
from monai_convformer.data.task import Task
from monai_convformer.data.viewer_labels import renumbering, viewer_classes
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import write_json

REPLACED = Path("labels/replaced")  # in the studies; then a folder for each label, with the time in its name


class Studies(LocalDatastore):
    def __init__(self, folder: str, task: Task) -> None:
        self.folder, self.task = Path(folder), task
        self._changing = threading.RLock()  # a refresh in the middle of a change would forget a label's names
        super().__init__(
            folder,
            extensions=settings.MONAI_LABEL_DATASTORE_FILE_EXT,
            auto_reload=settings.MONAI_LABEL_DATASTORE_AUTO_RELOAD,
            read_only=settings.MONAI_LABEL_DATASTORE_READ_ONLY,
        )

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        _refuse_folders(label_tag)
        if not (image := self.get_image_uri(image_id)):
            raise UserError(f"{image_id}: there is no such image in {self.folder}.")
        if label_tag == DefaultLabelTag.FINAL:
            try:
                viewer_classes(Path(label_filename), read_scan(image), self.task, label_info.get("label_info"))
            except UserError as error:
                reason = str(error).replace(label_filename, f"The label for {image_id}")
                raise UserError(f"{reason} It was not saved, and any earlier label stays.") from error
            label_info = self._in_class_order(Path(label_filename), label_info)
        with self._changing:
            self._set_aside(image_id, label_tag)
            return super().save_label(image_id, label_filename, label_tag, label_info)

    def remove_label(self, label_id: str, label_tag: str) -> None:
        with self._changing:
            self._set_aside(label_id, label_tag)
            self.refresh()

    def refresh(self) -> None:
        with self._changing:
            super().refresh()

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        """Slicer names an upload after its volume, so that another scan can come under a name that is taken."""
        _refuse_folders(image_id)
        if not (taken := self.get_image_uri(image_id)):
            return super().add_image(image_id, image_filename, image_info)
        # Slicer sends a scan that was opened from this folder too, in a format and axis order of its own.
        old, new = (np.sort(read_scan(path).array, axis=None) for path in (taken, image_filename))
        if not np.array_equal(old, new):
            raise UserError(f"{image_id}: {self.folder} has another image of this name. Rename the new one.")
        return image_id

    def labelled_uris(self) -> list[dict[str, str]]:
        """The cases for a config, in whose plain paths MONAI would give `#`, `@#` and `%#` a meaning."""
        images, final = self.get_labeled_images(), DefaultLabelTag.FINAL.value
        pairs = [(Path(self.get_image_uri(image)), self._label_file(image, final)) for image in images]
        return [{"image": image.as_uri(), "label": label.as_uri()} for image, label in pairs]

    def _in_class_order(self, upload: Path, info: dict[str, Any]) -> dict[str, Any]:
        """Renumber a volume's values, so that they mean one thing in all labels to a program that reads no names."""
        suffix, segments = names.suffix_of(upload), info.get("label_info")
        if not segments or suffix in names.PICTURE or (suffix in names.NRRD and slicer_segments(upload)):
            return info
        changes = renumbering(upload, self.task, segments)
        if all(old == new for old, (new, _) in changes.items()):
            return info
        try:
            values = SimpleITK.ReadImage(str(upload), SimpleITK.sitkInt32)
        except RuntimeError:  # not from Slicer, then. Its names still say what it means
            return info
        values = SimpleITK.ChangeLabel(values, {old: new for old, (new, _) in changes.items()})
        SimpleITK.WriteImage(SimpleITK.Cast(values, SimpleITK.sitkUInt16), str(upload), useCompression=True)
        return info | {"label_info": [{"name": name, "idx": new, "value": new} for new, name in changes.values()]}

    def _set_aside(self, image_id: str, tag: str) -> None:
        """Move a label to the replaced ones, with what its client said of it. A model's drafts are not kept."""
        if not Path(self.get_label_uri(image_id, tag)).is_file():
            return
        label = self._label_file(image_id, tag)
        if tag != DefaultLabelTag.ORIGINAL:
            folder = self.folder / REPLACED / datetime.now().strftime("%Y%m%d-%H%M%S-%f")
            write_json(folder / "info.json", {"tag": tag} | self.get_label_info(image_id, tag))
            shutil.copy2(label, folder)
        label.unlink()

    def _label_file(self, image_id: str, tag: str) -> Path:
        """Where it lies beside its names. MONAI Label's own paths are what a link points to."""
        return Path(self._datastore.label_path(tag), image_id + self._datastore.label(image_id, tag).ext).absolute()

    def _to_id(self, file: str) -> tuple[str, str]:
        return split_suffix(file) if split_suffix(file)[1] else super()._to_id(file)

    def _list_files(self, path: str, patterns: list[str]) -> dict[str, str]:
        """In any case of letters, as cameras write `.JPG`, and without the hidden files that macOS adds."""
        names = sorted(file.name for file in Path(path).iterdir() if not file.name.startswith("."))
        return {name: name for name in names if any(fnmatch(name.lower(), one.lower()) for one in patterns)}


def _refuse_folders(name: str) -> None:
    if Path(name).name != name or name.startswith("."):
        raise UserError(f"{name!r} becomes a file's name, so it can neither hold a slash nor start with a dot.")
