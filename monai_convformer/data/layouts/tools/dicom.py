"""RT Structure Sets and DICOM SEG files, which say in their headers which series they belong to."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from monai_convformer.data.files.names import dicom_object, is_dicom_file
from monai_convformer.data.layouts.pairing import grouped
from monai_convformer.data.layouts.predicted import own_outputs
from monai_convformer.data.layouts.records import Findings
from monai_convformer.data.layouts.tools.claims import Claim, Pair, closest
from monai_convformer.data.layouts.walk import Tree
from monai_convformer.utils.errors import UserError
from monai_convformer.utils.storage import digest

if TYPE_CHECKING:
    from monai_convformer.data.files.dicom_links import Links


def annotated(tree: Tree, findings: Findings) -> Claim:
    objects = [path for path in tree.objects if dicom_object(path) != "OTHER"]
    own = own_outputs(objects, findings)
    if not (objects := [path for path in objects if path not in own]):
        return Claim()
    links = _links([*objects, *(scan for scan in tree.scans if scan.is_dir() or is_dicom_file(scan))], findings)
    scans = {scan: links[scan] for scan in tree.scans if scan in links}
    by_uid = grouped(((uid, scan) for scan, link in scans.items() for uid in link.uids if uid), lambda item: item[0])
    by_folder = grouped(tree.scans, lambda scan: scan if scan.is_dir() else scan.parent)
    owners = {}
    for path in filter(links.__contains__, objects):
        found = next(([scan for _, scan in by_uid[uid]] for uid in links[path].uids if uid in by_uid), [])
        if len(found := closest(path, found or by_folder.get(path.parent, []))) == 1:
            owners[path] = found[0]
        else:
            cause = f"could belong to any of {findings.show(*found)}" if found else "its series is missing"
            findings.problems.append(f"{findings.show(path)}: {cause}. List it with its image in a CSV file.")

    claim, files = Claim(), grouped(owners, owners.__getitem__)
    patients = Counter(scans[scan].patient for scan in files if scan in scans)
    for scan, labels in files.items():
        if twice := [n for n, count in Counter(n for one in labels for n in links[one].names).items() if count > 1]:
            findings.problems.append(
                f"{findings.show(scan)}: has the same structure in several of {findings.show(*labels)}, such as "
                f"{twice[0]!r}. Keep one file for each structure."
            )
        # An ID that all share is an anonymiser's. The digest keeps a real one out of the reports.
        patient = scans[scan].patient if scan in scans else ""
        is_shared = patient and 1 < patients[patient] < len(files)
        claim.pairs.append(Pair((scan,), tuple(labels), group=digest(patient)[:12] if is_shared else None))
    studied = {scans[scan].study for scan in files if scan in scans} - {""}
    claim.unused.update(scan for scan, link in scans.items() if scan not in files and link.study in studied)
    findings.left_out(sorted(claim.unused), "the annotation belongs to another series of the study")
    return claim


def _links(paths: Sequence[Path], findings: Findings) -> "dict[Path, Links]":
    from monai_convformer.data.files.dicom_links import read_links  # pydicom loads on first use

    links = {}
    for path in paths:
        try:
            links[path] = read_links(path)
        except UserError as error:
            findings.problems.append(str(error))
    return links
