"""Which cases must stay on one side of a split, by their names and by their pixels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from scipy.cluster.hierarchy import DisjointSet

from monai_convformer.data import likeness
from monai_convformer.data.layouts import Case
from monai_convformer.data.likeness import Pair
from monai_convformer.data.survey import Facts


@dataclass(frozen=True)
class Ties:
    copies: Sequence[Pair] = ()  # of one image
    neighbours: Sequence[Pair] = ()  # slices or frames of a scan that no name gives away

    @classmethod
    def of(cls, cases: Sequence[Case], facts: Mapping[str, Facts]) -> "Ties":
        # Blank slices are alike in every patient, and say nothing about who is who.
        shown = {case.name: facts[case.name] for case in cases if not facts[case.name].blank}
        sketches = {name: bytes.fromhex(own.sketch) for name, own in shown.items()}
        volumes = {name for name, own in shown.items() if len(own.shape) == 3}
        nameless = {case.name for case in cases if not case.patient} - volumes
        identical = _sharing({name: own.pixels for name, own in shown.items()})
        neighbours = likeness.neighbours({name: cells for name, cells in sketches.items() if name in nameless})
        return cls([*identical, *likeness.copies(sketches, volumes)], neighbours)

    def groups(self, cases: Sequence[Case]) -> list[set[str]]:
        """The names that must stay together."""
        return joined(cases, [*_named(cases), *self.copies, *self.neighbours]).subsets()

    def describe(self, cases: Sequence[Case]) -> str:
        """How the cases are grouped, with an example of each reason."""
        reasons = []
        pairs: list[Pair] = []
        kinds = {"one patient or scan": _named(cases), "copies": self.copies, "neighbouring images": self.neighbours}
        for reason, own in kinds.items():
            before = joined(cases, pairs)
            new = [pair for pair in own if all(name in before for name in pair) and not before.connected(*pair)]
            if new:
                reasons.append(f"{reason} ({' and '.join(new[0])})")
            pairs += new
        if not reasons:
            return "each case by itself: neither names nor pixels tie any together"
        return f"{len(cases)} cases in {len(self.groups(cases))} that are never split, as {', '.join(reasons)}"


def joined(cases: Iterable[Case], pairs: Iterable[Pair]) -> DisjointSet:
    """The cases' names, merged by those of the pairs that lie among them."""
    sets = DisjointSet(case.name for case in cases)
    for one, other in pairs:
        if one in sets and other in sets:
            sets.merge(one, other)
    return sets


def _named(cases: Sequence[Case]) -> list[Pair]:
    groups = _sharing({case.name: case.group for case in cases if case.group})
    return groups + _sharing({case.name: case.patient for case in cases if case.patient})


def _sharing(values: Mapping[str, str]) -> list[Pair]:
    """Pairs that tie together the names that have one value."""
    first: dict[str, str] = {}
    return [(first[value], name) for name, value in values.items() if first.setdefault(value, name) != name]
