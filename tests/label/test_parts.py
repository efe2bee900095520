"""What needs no server."""

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_convformer.data.files import read_scan
from monai_convformer.label import ForMonaiLabeld
from monai_convformer.label.serve import write_app
from monai_convformer.label.uncertainty import uncertainty
from tests.workflows.support import ROOT, contents, failure, label_space


@pytest.mark.parametrize("shape", [(5, 4, 3), (5, 4, 1), (5, 1, 3), (1, 4, 3), (5, 4)])
def test_a_result_has_its_files_shape_and_affine(shape, tmp_path):
    values = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    affine = np.array([[0, -2, 0, 9], [0, 0, 3, 8], [1.5, 0, 0, 7], [0, 0, 0, 1]])
    nib.save(nib.Nifti1Image(values, affine), tmp_path / "scan.nii")
    scan = read_scan(tmp_path / "scan.nii")
    result = ForMonaiLabeld()({"scan": scan, "pred": scan.array, "label_space": label_space(60)})
    np.testing.assert_array_equal(result["pred"][0], np.atleast_3d(values))
    np.testing.assert_allclose(result["image_meta_dict"]["original_affine"], affine)


def test_uncertainty_follows_the_doubt_and_not_the_size():
    def chances(side, margin):
        inside = torch.full((64, 64), -20.0)
        inside[:side, :side] = margin
        return torch.stack([torch.zeros(64, 64), inside]).softmax(0)

    assert uncertainty(chances(0, 0)) == pytest.approx(0, abs=1e-4)
    assert uncertainty(chances(16, 20)) < uncertainty(chances(16, 2)) < uncertainty(chances(16, 0.2))
    assert uncertainty(chances(16, 1)) == pytest.approx(uncertainty(chances(48, 1)), abs=1e-3)


def test_a_served_copy_keeps_its_fine_tuning_and_is_never_taken_for_another_model(tmp_path):
    app, copy = tmp_path / "app", tmp_path / "app/model/name"
    write_app(app, copy, ROOT, "")
    (copy / "rounds/0/models").mkdir(parents=True)
    (copy / "models/model.pt").rename(copy / "rounds/0/models/model.pt")
    (copy / "models/model.pt").write_text("fine-tuned")
    before = contents(app)
    write_app(app, copy, ROOT, "")
    assert "another model" in failure(write_app, app, copy, ROOT / "models/busi", "")
    assert "holds other things" in failure(write_app, tmp_path, tmp_path / "model/name", ROOT, "")
    assert contents(app) == before
