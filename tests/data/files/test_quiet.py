import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import pydicom
import pytest

from monai_convformer.data.files import read_scan
from monai_convformer.data.files.dicom_seg import save_dicom_seg
from monai_convformer.data.files.quiet import quiet
from tests.data.files.test_dicom import ct_slice


def complain(text):
    warnings.warn(text, stacklevel=1)
    logging.getLogger("pydicom").warning(text)


def test_only_the_calling_thread_is_silenced_and_only_meanwhile(recwarn, caplog):
    before = list(warnings.filters)
    with quiet():
        with quiet():
            complain("inner")
        ThreadPoolExecutor(1).submit(complain, "other thread").result()
        complain("outer")
    complain("after")
    assert [str(warning.message) for warning in recwarn] == caplog.messages == ["other thread", "after"]
    assert warnings.filters == before and not logging.getLogger("pydicom").filters


def test_header_values_stay_unsaid_while_the_callers_own_pydicom_still_warns(tmp_path, recwarn, caplog):
    for index in range(3):
        path = ct_slice(tmp_path / f"ct/{index}.dcm", index, SeriesInstanceUID="1.2.3.44", PatientName="DOE")
        path.write_bytes(path.read_bytes().replace(b"1.2.3.44", b"DOE^JANE"))
    scan = read_scan(tmp_path / "ct")
    save_dicom_seg(tmp_path / "seg.dcm", (scan.array[0] > 0).astype("u1"), scan, ["a"], [(255, 0, 0)])
    assert "DOE" not in caplog.text + "".join(str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match="DOE"):
        assert pydicom.dcmread(path).SeriesInstanceUID
    assert "DOE" in caplog.text
