"""A soft confusion matrix on the CPU, in one pass each way, with one voxel to a vector lane.

Neighbouring voxels have few classes between them, so a vector is visited once for each class that it holds. No
probability is stored: the backward pass works them out again.
"""

import math

import numpy as np
import torch
from torch import Tensor

from monai_convformer.ops.runtime.cpu import called, inlined, kernel, launch
from monai_convformer.ops.runtime.dispatch import LANES
from monai_convformer.ops.runtime.vectors import (
    add,
    decay,
    divide,
    load,
    multiply,
    multiply_add,
    store,
    subtract,
    total,
    where_positive,
    zeros,
)

Array = np.ndarray

PART = 8192  # voxels that are summed together; a fixed size, so that scheduling cannot change the order
RUN = 8 * LANES  # voxels that are turned from rows into columns at once


def forward(logits: Tensor, label: Tensor, alike: Tensor) -> tuple[Tensor, Tensor]:
    """Minus the sum of the log-likelihoods, and (B, true class, class): the sums of the probabilities."""
    (batch, _, classes), parts = logits.shape, math.ceil(label.shape[1] / PART)
    likelihoods, sums = alike.new_ones(batch, parts * PART), alike.new_empty(batch, parts, classes, classes)
    launch(_count, batch * parts, logits, label, alike, likelihoods, sums)
    return -likelihoods.log_().sum(), sums.sum(dim=1)


def backward(of_surprise: Tensor, of_confusion: Tensor, logits: Tensor, label: Tensor, alike: Tensor) -> Tensor:
    grad, runs = torch.empty_like(logits), math.ceil(label.shape[1] / RUN)
    launch(_differentiate, len(label) * runs, logits, label, alike, of_surprise.view(1), of_confusion, grad)
    return grad


@kernel()
def _count(start: int, stop: int, logits: Array, label: Array, alike: Array, likelihoods: Array, sums: Array) -> None:
    classes = logits.shape[2]
    p, lanes = np.zeros((classes, RUN), np.float32), np.empty((classes, classes, LANES), np.float32)
    present, masks = np.empty(LANES, np.intp), np.empty((LANES, LANES), np.float32)
    for task in range(start, stop):
        b, part = divmod(task, sums.shape[1])
        lanes.fill(0)
        for first in range(part * PART, min(part * PART + PART, label.shape[1]), RUN):
            _probabilities(logits[b, first : first + RUN], p)
            for v in range(0, min(RUN, label.shape[1] - first), LANES):
                likelihood = load(likelihoods, (b, first + v), LANES)
                for j in range(_sort_out(label[b, first + v : first + v + LANES], classes, present, masks)):
                    true, mask, agreeing = present[j], load(masks, (j, 0), LANES), zeros(p, LANES)
                    for k in range(classes):
                        share = load(p, (k, v), LANES)
                        agreeing = multiply_add(alike[b, true, k], share, agreeing)
                        store(lanes, (true, k, 0), multiply_add(mask, share, load(lanes, (true, k, 0), LANES)))
                    likelihood = where_positive(mask, agreeing, likelihood)
                store(likelihoods, (b, first + v), likelihood)
        for true in range(classes):
            for k in range(classes):
                sums[b, part, true, k] = total(load(lanes, (true, k, 0), LANES))


@kernel()
def _differentiate(
    start: int, stop: int, logits: Array, label: Array, alike: Array, of_surprise: Array, of_sums: Array, out: Array
) -> None:
    classes = logits.shape[2]
    p, grad = np.zeros((classes, RUN), np.float32), np.empty((classes, RUN), np.float32)
    present, masks = np.empty(LANES, np.intp), np.empty((LANES, LANES), np.float32)
    for task in range(start, stop):
        b, run = divmod(task, (label.shape[1] + RUN - 1) // RUN)
        first, count = run * RUN, min(RUN, label.shape[1] - run * RUN)
        _probabilities(logits[b, first : first + RUN], p)
        grad.fill(0)
        for v in range(0, count, LANES):
            for j in range(_sort_out(label[b, first + v : first + v + LANES], classes, present, masks)):
                true, mask, likelihood, mean = present[j], load(masks, (j, 0), LANES), zeros(p, LANES), zeros(p, LANES)
                for k in range(classes):
                    likelihood = multiply_add(alike[b, true, k], load(p, (k, v), LANES), likelihood)
                    mean = multiply_add(of_sums[b, true, k], load(p, (k, v), LANES), mean)
                pull, mean = divide(-of_surprise[0], likelihood), subtract(mean, of_surprise[0])
                for k in range(classes):  # through the softmax: a class's own gradient less the mean of all
                    own = multiply_add(alike[b, true, k], pull, subtract(of_sums[b, true, k], mean))
                    through = multiply(own, load(p, (k, v), LANES))
                    store(grad, (k, v), where_positive(mask, through, load(grad, (k, v), LANES)))
        _to_rows(grad, out[b, first : first + RUN])


@called
def _probabilities(logits: Array, p: Array) -> None:
    """The softmax of each row of `logits`, into a column of `p`."""
    for k in range(len(p)):
        for i in range(len(logits)):
            store(p, (k, i), load(logits, (i, k), 1))
    for v in range(0, RUN, LANES):
        most, all_of = load(p, (0, v), LANES), zeros(p, LANES)
        for k in range(1, len(p)):
            most = where_positive(subtract(most, load(p, (k, v), LANES)), most, load(p, (k, v), LANES))
        for k in range(len(p)):
            power = decay(subtract(load(p, (k, v), LANES), most))
            store(p, (k, v), power)
            all_of = add(all_of, power)
        scale = divide(1, all_of)
        for k in range(len(p)):
            store(p, (k, v), multiply(scale, load(p, (k, v), LANES)))


@called
def _to_rows(columns: Array, rows: Array) -> None:
    for k in range(len(columns)):
        for i in range(len(rows)):
            store(rows, (i, k), load(columns, (k, i), 1))


@inlined
def _sort_out(label: Array, classes: int, present: Array, masks: Array) -> int:
    """How many classes `label` holds. They go into `present`, and where each one lies goes into `masks`."""
    count, j = 0, 0
    for lane in range(len(label)):
        if label[lane] >= classes:
            continue
        if count == 0 or present[j] != label[lane]:
            j = 0
            while j < count and present[j] != label[lane]:
                j += 1
            if j == count:
                present[j], count = label[lane], count + 1
                store(masks, (j, 0), zeros(masks, LANES))
        masks[j, lane] = 1
    return count
