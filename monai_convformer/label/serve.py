"""Serve a copy of a model to MONAI Label's clients on this machine."""

import argparse
import json
import os
import re
import sys
from pathlib import Path

from monai_convformer.options import LoadOptions
from monai_convformer.trained.locations import WEIGHTS
from monai_convformer.trained.model import TrainedModel
from monai_convformer.trained.write import copy_bundle
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.process import act_as_command
from monai_convformer.utils.storage import files_digest, write_text
from monai_convformer.workflows.train.round_status import ROUNDS

MAIN = """\
from monai_convformer.label.{}
from monai_convformer.utils.process import act_as_command

act_as_command()  # MONAI Label trains in another process, which starts from this file
"""
OUR_APP, STOCK_APP = MAIN.format("app import ConvFormerApp"), MAIN.format("stock import StockApp")
SUFFIXES = ("nii.gz", "nii", "nrrd", "mha", "png", "jpg", "jpeg", "tif", "tiff", "bmp")


def main() -> None:
    act_as_command()
    parser = argparse.ArgumentParser(prog="scripts/monailabel.sh", description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", type=Path, required=True, help="a run's folder or a shipped model")
    parser.add_argument("--studies", type=Path, required=True, help="a folder of images; labels are saved in it")
    parser.add_argument("--app_dir", type=Path, help="for the copy and its fine-tuning; by default runs/label-NAME")
    parser.add_argument("--port", type=int, default=8000, help="on 127.0.0.1; by default 8000")
    parser.add_argument("--stock", action="store_true", help="use MONAI Label's own monaibundle app")
    parser.add_argument("--any_scan", action="store_true", help=LoadOptions.model_fields["any_scan"].description)
    typed = parser.parse_args()
    if not typed.studies.is_dir():
        raise UserError(f"--studies: {typed.studies} is not a folder.")

    model = TrainedModel(typed.model).source.resolve()
    # The name goes into URLs, and these words in it would switch the stock app to another kind of task.
    name = re.sub(r"(?i)deepedit|deepgrow|detection|[^\w-]", "_", model.name, flags=re.ASCII)
    app = typed.app_dir or Path("runs", f"label-{name}")
    if "#" in str(app.resolve()):
        raise UserError(f"--app_dir: MONAI's configs misread the # in {app.resolve()}. Give a folder without one.")
    write_app(app, app / "model" / name, model, STOCK_APP if typed.stock else OUR_APP)
    print(f"Serving {app / 'model' / name} as {name} at http://127.0.0.1:{typed.port}", flush=True)

    os.environ.setdefault("MONAI_LABEL_DATASTORE_FILE_EXT", json.dumps([f"*.{suffix}" for suffix in SUFFIXES]))
    settings = {"app": app, "studies": typed.studies, "host": "127.0.0.1", "port": typed.port}
    sys.argv[1:] = ["start_server", f"--uvicorn_app={__package__}.server:app"]
    sys.argv += [f"--{key}={value}" for key, value in settings.items()]
    sys.argv += ["--conf", "models", name, "--conf", "zoo_source", "local", "--conf", "sam2", "false"]
    sys.argv += ["--conf", "any_scan", str(typed.any_scan)]
    from monailabel.main import Main  # it reads the environment on import

    Main().run()


def write_app(app: Path, copy: Path, model: Path, code: str) -> None:
    """A copy from an earlier start is kept, with its fine-tuning."""
    if (copy / WEIGHTS).is_file():
        known = [path for path in (copy / WEIGHTS, copy / ROUNDS / "0" / WEIGHTS) if path.is_file()]
        if files_digest([TrainedModel(model).weights]) not in (files_digest([path]) for path in known):
            raise UserError(f"{copy} is a copy of another model than {model}. Use another --app_dir.")
    elif app.exists() and not copy.is_dir() and (app.is_file() or any(app.iterdir())):
        raise UserError(f"--app_dir: {app} holds other things. Use a new folder.")
    else:
        copy_bundle(model, copy)
    write_text(app / "main.py", code)


if __name__ == "__main__":
    main()
