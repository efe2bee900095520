"""What the MONAI Model Zoo asks of a bundle beyond its model: versions, its code, large files, and one archive."""

import hashlib
import json
import logging
import zipfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from monai_convformer import __version__
from monai_convformer.trained.locations import LICENSE, METADATA, OWN_BUNDLE, PACKAGE, WEIGHTS, shipped_tasks
from monai_convformer.trained.write import COPIED, WORKFLOWS
from monai_convformer.utils.storage import atomic_write, write_text

logger = logging.getLogger(__name__)

LARGE_BYTES = 25_000_000  # the zoo's repository takes no larger file
DEPENDENCIES = (  # pyproject.toml's, less the three that the metadata has keys for
    *("filelock", "fire", "huggingface-hub", "imagecodecs", "itk", "jinja2", "nibabel", "numba", "pillow"),
    *("psutil", "pycocotools", "pydantic", "pydicom", "pytorch-ignite", "safetensors", "scipy", "tensorboard"),
    *("tifffile", "tqdm"),
)
# The zoo runs its own formatters over a bundle's folder. This is a copy of a library, which ruff keeps in its style.
VENDORED = b"# A copy from monai-convformer.\n# flake8: noqa\n# isort: skip_file\n# fmt: off\n"


def versions() -> dict[str, Any]:
    """Those that the carried code runs with here. run.json has those of the training."""
    installed = {package: version(package).partition("+")[0] for package in ("monai", "torch", "numpy", *DEPENDENCIES)}
    return {
        "monai_version": installed.pop("monai"),
        "pytorch_version": installed.pop("torch"),
        "numpy_version": installed.pop("numpy"),
        "required_packages_version": installed,
    }


def changelog(folder: Path, name: str, new_version: str) -> dict[str, str]:
    """A new entry, then those of the bundle's earlier archives in `folder`, which the zoo wants kept."""
    entries = {new_version: f"packaged with monai-convformer {__version__}"}
    for archive in sorted(folder.glob(f"{name}_v*.zip")):
        with suppress(OSError, KeyError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(archive) as opened:
            entries = json.loads(opened.read(f"{name}/{METADATA.as_posix()}"))["changelog"] | entries
    numbers = {key: [int(part) for part in key.split(".") if part.isdecimal()] for key in entries}
    return {
        key: entries[key]
        for key in sorted(entries, key=numbers.__getitem__, reverse=True)
        if numbers[key] <= numbers[new_version]
    }


def list_large_files(bundle: Path, url: str) -> None:
    """`url` is that of `models/model.pt`. An ensemble's other weights lie beside it, under their members' names."""
    lines = []
    for path in sorted(bundle.rglob(WEIGHTS.name)):
        if path.stat().st_size > LARGE_BYTES:
            name, sha256 = path.relative_to(bundle), hashlib.sha256(path.read_bytes()).hexdigest()
            place = url if name == WEIGHTS or not url else f"{url.rpartition('/')[0]}/{name.parts[0]}.pt"
            entry = {"path": name.as_posix(), "url": place, "hash_val": sha256, "hash_type": "sha256"}
            lines.append(f"  - {json.dumps(entry)}\n")  # JSON is YAML
    if lines:
        write_text(bundle / "large_files.yml", "".join(["large_files:\n", *lines]))
    if lines and not url:
        logger.warning("The weights pass 25 MB: for the zoo, host models/model.pt and give its --weights_url.")


def carry_package(bundle: Path) -> None:
    """This package as a wheel lays it out, with the stock configs but no model."""
    destination = bundle / PACKAGE.name
    code = [path for pattern in ("*.py", "*.html") for path in PACKAGE.rglob(pattern)]
    stock = [*(OWN_BUNDLE / name for name in (LICENSE, *COPIED, *WORKFLOWS, METADATA)), *shipped_tasks().values()]
    for root, paths, target in ((PACKAGE, code, destination), (OWN_BUNDLE, stock, destination / "bundle")):
        for path in paths:
            copy, content = target / path.relative_to(root), path.read_bytes()
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(VENDORED + content.removeprefix(VENDORED) if path.suffix == ".py" else content)


def write_archive(bundle: Path, name: str, archive: Path) -> None:
    """Without the files' times, so that the same model always gives the same bytes."""
    with atomic_write(archive) as partial, zipfile.ZipFile(partial, "w") as zipped:
        for path in sorted(filter(Path.is_file, bundle.rglob("*"))):
            member = zipfile.ZipInfo(f"{name}/{path.relative_to(bundle).as_posix()}")
            member.external_attr = 0o100644 << 16
            zipped.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED)
