"""A command may set up its process. The library leaves it alone."""

import json

from tests.workflows.conftest import dataset, options, private_process  # noqa: F401
from tests.workflows.support import python

COMMAND = """
import sys
from monai_convformer.utils.process import UNNEEDED, import_monai
import_monai(only_to_predict=True)
from monai_convformer import load
import numpy as np
assert load("isic2017")(np.zeros((200, 300, 3))).shape == (200, 300)
assert not {*UNNEEDED, "torch._dynamo"} & sys.modules.keys()
from monai.data.ultrasound_confidence_map import hilbert
assert np.allclose(hilbert([1, 0, -1, 0]), [1, 1j, -1, -1j])
"""

LIBRARY = """
import atexit, ctypes, gc, json, signal, sys, warnings
import monai_convformer
assert "torch" not in sys.modules
import monai.bundle, pydicom, torch, torch._dynamo, torch.utils.tensorboard, numba
from tensorboard.backend.event_processing import event_accumulator
short = {"_target_": "ConvFormer", "spatial_dims": 2, "in_channels": 1, "out_channels": 2, "preset": "tiny"}
assert type(monai.bundle.ConfigParser({"net": short}).get_parsed_content("net")) is monai_convformer.ConvFormer

class Watched(ctypes.CDLL):
    def __getattr__(self, name):
        assert name != "mallopt"
        return super().__getattr__(name)

def state():
    ours = [one for one in warnings.filters if any(word in str(one) for word in ("PIL", "dicom", "config_file"))]
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.excepthook
    return ours, handlers, gc.isenabled(), gc.get_freeze_count(), torch.backends.cudnn.benchmark

options, sys.argv, ctypes.CDLL = json.loads(sys.argv[1]), ["convformer"], Watched
before, random = state(), torch.get_rng_state()
monai.bundle.run(config_file="configs/train.json", **options)
assert torch.equal(torch.get_rng_state(), random)
monai_convformer.load(options["output_dir"])(options["dataset_dir"] + "/images/case0.png")
assert state() == before, (state(), before)
"""


def test_a_prediction_leaves_slow_modules_alone_until_one_is_called():
    result = python(["-c", COMMAND])
    assert result.returncode == 0, result.stderr


def test_the_library_changes_nothing_in_its_process(options, tmp_path):  # noqa: F811
    result = python(["-c", LIBRARY, json.dumps(options | {"iterations": 1, "output_dir": str(tmp_path / "run")})])
    assert result.returncode == 0, result.stderr
