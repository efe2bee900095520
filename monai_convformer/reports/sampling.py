"""Where a network's deformable attention samples for one point, and a picture of it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn

from monai_convformer.networks.attention import DeformableSelfAttention
from monai_convformer.networks.detrans import EnhancedDeTrans
from monai_convformer.reports.overlay import COLOURS, Scene, joined
from monai_convformer.reports.planes import Plane, cut_across

SIDE = 360  # pixels along the longest side of a panel
FINE = 3  # panels are drawn this many times too large, as Pillow's lines and circles are jagged


@dataclass(frozen=True)
class Samples:
    """What one Enhanced DeTrans reads for one token. Positions run from 0 to 1 across the network's input."""

    title: str
    token: np.ndarray  # (dims,): the centre of the token that holds the point, on the finest level
    locations: np.ndarray  # (layers, heads, levels, points, dims)
    weights: np.ndarray  # (layers, heads, levels, points); each head's sum to 1 in each layer


def record_samples(network: nn.Module, image: Tensor, point: np.ndarray) -> list[Samples]:
    """Run `network` on a (channels, *spatial) image, and note the samples for a `point` from 0 to 1 across it."""
    blocks = {name: module for name, module in network.named_modules() if isinstance(module, EnhancedDeTrans)}
    seen: list[list[tuple]] = [[] for _ in blocks]

    def note(layers: list[tuple], attention: DeformableSelfAttention, arguments: tuple) -> None:
        tokens, position, shapes = arguments
        cell = (point * shapes[0]).astype(int)
        token = np.ravel_multi_index(tuple(cell), shapes[0])
        sampled = (part[0, token].float().cpu().numpy() for part in attention.sampling(tokens + position, shapes))
        layers.append((shapes, (cell + 0.5) / shapes[0], *sampled))

    hooks = [
        module.register_forward_pre_hook(partial(note, layers))
        for block, layers in zip(blocks.values(), seen, strict=True)
        for module in block.modules()
        if isinstance(module, DeformableSelfAttention)
    ]
    try:
        with torch.no_grad():
            network(image[None].to(next(network.parameters()).device))
    finally:
        for hook in hooks:
            hook.remove()
    found = []
    for name, layers in zip(blocks, seen, strict=True):
        if layers:
            shapes, tokens, locations, weights = zip(*layers, strict=True)
            title = f"Multi-scale encoder: {len(shapes[0])} levels"
            if stem := re.search(r"hybrid_stems\.(\d)", name):
                title = f"Hybrid stem {int(stem[1]) + 1}: {' x '.join(map(str, shapes[0][0]))} tokens"
            found.append(Samples(title, tokens[0], np.stack(locations), np.stack(weights)))
    return found


def draw_samples(scene: Scene, point: np.ndarray, blocks: Sequence[Samples]) -> Image.Image:
    """A column for each block. A volume gets three planes through the point, with the samples projected on them."""
    shape = np.array(scene.image.shape[1:])
    extent = shape * scene.spacing
    cuts = [cut_across(axis, int(point[axis] * shape[axis])) for axis in (2, 1, 0)] if len(shape) == 3 else [[None] * 2]
    planes = [Plane.of(cut, extent, FINE * SIDE / extent.max(), scene.is_picture) for cut in cuts]
    grounds = [plane.picture(scene.image, scene.window).point(lambda value: value * 3 // 4) for plane in planes]
    columns = [
        joined([_caption(block.title, SIDE), *map(partial(_panel, block), planes, grounds)], vertical=True)
        for block in blocks
    ]
    sheet = joined(columns)
    key = "White: the token. Dots: its samples, coloured by head and sized by weight. Outside, it reads zeros."
    return joined([sheet, _caption(key, max(sheet.width, 2 * SIDE))], vertical=True)


def _panel(block: Samples, plane: Plane, ground: Image.Image) -> Image.Image:
    panel = ground.copy()
    pen = ImageDraw.Draw(panel, "RGBA")
    origin, places = plane.locate(block.token), plane.locate(block.locations)
    strongest_first = [np.unravel_index(flat, block.weights.shape) for flat in np.argsort(-block.weights, axis=None)]
    for index in strongest_first:
        pen.line([*origin, *places[index]], (*COLOURS[1 + index[1]], int(220 * block.weights[index] ** 0.5)), FINE)
    for index in strongest_first:
        radius = FINE * max(0.6, 6 * block.weights[index] ** 0.5)
        pen.ellipse([*(places[index] - radius), *(places[index] + radius)], COLOURS[1 + index[1]], (0, 0, 0, 160), 2)
    pen.ellipse([*(origin - 3 * FINE), *(origin + 3 * FINE)], "white", "black", FINE)
    return panel.reduce(FINE)


def _caption(text: str, width: int) -> Image.Image:
    strip = Image.new("RGB", (width, 28))
    ImageDraw.Draw(strip).text((width / 2, 14), text, "white", ImageFont.load_default(14), "mm")
    return strip
