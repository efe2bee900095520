"""The network's sizes, and the variants of the paper's Table 4."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any


@dataclass(frozen=True)
class Architecture:
    """Widths and depths. The paper gives only the total size, so these are ours."""

    stem_kernel: int
    widths: tuple[int, int, int, int]  # the conv stem, then each hybrid stem
    blocks: tuple[int, int, int]  # residual convolutions in each hybrid stem
    decoder_blocks: int  # residual convolutions in each decoder stem
    layers: tuple[int, int, int, int]  # Enhanced DeTrans layers in each hybrid stem, then in the additional encoder
    heads: tuple[int, int, int, int]  # in the same order
    encoder_width: int  # of the additional encoder
    expansion: int  # hidden width of the feed-forward module over its input's
    points: int  # sampled by each head on each level
    dropout: float
    first_attended: int = 0  # the first hybrid stem with an Enhanced DeTrans, and that the additional encoder reads
    far: bool = False  # whether attention reaches across each map, and not a few voxels


PRESETS = {
    "tiny": Architecture(
        stem_kernel=3,
        widths=(16, 32, 64, 128),
        blocks=(1, 2, 2),
        decoder_blocks=1,
        layers=(1, 1, 1, 1),
        heads=(2, 4, 4, 4),
        encoder_width=64,
        expansion=2,
        points=4,
        dropout=0.0,
        first_attended=1,
        far=True,
    ),
    "small": Architecture(
        stem_kernel=3,
        widths=(32, 64, 128, 192),
        blocks=(2, 2, 2),
        decoder_blocks=2,
        layers=(1, 1, 2, 2),
        heads=(2, 4, 6, 4),
        encoder_width=128,
        expansion=2,
        points=4,
        dropout=0.0,
        first_attended=1,
        far=True,
    ),
    "paper": Architecture(
        stem_kernel=7,
        widths=(64, 192, 384, 384),
        blocks=(3, 3, 3),
        decoder_blocks=2,
        layers=(2, 2, 2, 4),
        heads=(6, 6, 6, 6),
        encoder_width=384,
        expansion=4,
        points=4,
        dropout=0.1,
    ),
}


def changed(preset: Architecture, changes: Mapping[str, Any]) -> Architecture:
    """`preset` with some fields replaced. A whole architecture, as a run stores it, takes nothing from the preset."""
    is_whole = all(field.name in changes for field in fields(Architecture) if field.default is MISSING)
    return Architecture(**changes) if is_whole else replace(preset, **changes)


@dataclass(frozen=True)
class Variant:
    """Which of the paper's parts are present."""

    detrans: bool = True
    conv_ffm: bool = True
    additional_encoder: bool = True
    epe: bool = True
    residuals: bool = True


VARIANTS = {
    "no_detrans": Variant(detrans=False, conv_ffm=False, additional_encoder=False, epe=False),
    "plain_detrans": Variant(conv_ffm=False, additional_encoder=False, epe=False),
    "no_additional_encoder": Variant(additional_encoder=False, epe=False),
    "no_epe": Variant(epe=False),
    "full": Variant(),
    "no_residuals": Variant(residuals=False),
}
