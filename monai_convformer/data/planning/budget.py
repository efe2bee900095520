"""What a budget buys on a machine: a preset, and how fine a grid."""

from dataclasses import dataclass

import torch

from monai_convformer.training.precision import cpu_has_bfloat16

# Roughly, for `tiny` on two patches of 64^3. A timing would make the plan depend on what else the machine is doing.
STEPS_A_MINUTE = {True: 650, False: 400}  # on one thread, with and without bfloat16
THREADS_POWER = 0.4  # two threads are about 1.3 times as fast as one
ENOUGH_STEPS = 8_000  # beyond these, a finer grid gains more than further steps do
MOST_DETAIL = (96 / 64) ** 3
FEW_CASES = 40
SMALL_FROM = 150_000  # of those steps buy `small` about 10,000 of its own


@dataclass(frozen=True)
class Budget:
    """Neither `iterations` nor `minutes` means the preset's own steps, which are enough to converge."""

    device: torch.device
    iterations: int | None = None
    minutes: float | None = None

    @property
    def steps(self) -> float:
        """That were asked for or, on a CPU, that `tiny` would take in the minutes. 0 where that is not known."""
        if self.minutes and self.device.type == "cpu":
            return self.minutes * STEPS_A_MINUTE[cpu_has_bfloat16()] * torch.get_num_threads() ** THREADS_POWER
        return self.iterations or 0

    @property
    def preset(self) -> str:
        """The largest that fits the device and can converge."""
        if self.device.type != "cuda":
            return "small" if self.minutes and self.steps >= SMALL_FROM else "tiny"
        gibibytes = torch.cuda.get_device_properties(self.device).total_memory / 2**30
        if gibibytes >= 14.5 and ((self.iterations or 0) >= 100_000 or (self.minutes or 0) >= 12 * 60):
            return "paper"
        is_long = (self.iterations or 2_000) >= 2_000 and (self.minutes or 3) >= 3
        return "small" if gibibytes >= 5.5 and is_long else "tiny"

    @property
    def detail(self) -> float:
        """How many times its usual voxels `tiny` can afford for the same field of view."""
        return min(max(self.steps / ENOUGH_STEPS, 1), MOST_DETAIL)

    @property
    def outlasts_few_cases(self) -> bool:
        """Whether the run is long enough to learn all that fewer than `FEW_CASES` can teach."""
        if not (self.iterations or self.minutes):
            return True
        return self.steps >= ENOUGH_STEPS or (self.device.type != "cpu" and (self.minutes or 0) >= 3)
