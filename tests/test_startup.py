import gc

from monai_convformer.utils.startup import importing
from tests.workflows.support import python

PROGRAM = """
import sys
sys.argv[0] = "convformer"
from monai_convformer.utils.startup import UNNEEDED, import_monai_to_predict
import_monai_to_predict()
from monai_convformer import load
import numpy as np
assert load("isic2017")(np.zeros((20, 30, 3))).shape == (20, 30)
assert not {*UNNEEDED, "torch._dynamo"} & sys.modules.keys()
from monai.data.ultrasound_confidence_map import hilbert
assert np.allclose(hilbert([1, 0, -1, 0]), [1, 1j, -1, -1j])
"""


def test_a_prediction_leaves_slow_modules_alone_until_one_is_called():
    result = python(["-c", PROGRAM])
    assert result.returncode == 0, result.stderr


def test_importing_leaves_the_collector_as_it_was():
    for switch in (gc.disable, gc.enable):
        switch()
        with importing():
            assert not gc.isenabled()
        assert (gc.isenabled(), gc.get_freeze_count()) == (switch is gc.enable, 0)
