"""MONAI Label's own `monaibundle` app, which predicts and trains by the bundle's configs alone, behind our guards."""

import runpy
import sys
from pathlib import Path
from typing import Any

from monailabel.interfaces.app import MONAILabelApp

from monai_convformer.label.guards import Guards, any_scan
from monai_convformer.trained.locations import WEIGHTS

BundleApp: Any = runpy.run_path(str(Path(sys.prefix, "monailabel/sample-apps/monaibundle/main.py")))["MyApp"]


class StockApp(Guards, BundleApp, MONAILabelApp):
    read_for: tuple[int, bool] | None = None

    def infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        """The stock task reloads a round's weights, but not its record, and it passes over weights that do not fit."""
        task, wanted = self._infers[self.bundle.name], any_scan(request, self.conf)
        if self.read_for != (state := ((self.bundle / WEIGHTS).stat().st_mtime_ns, wanted)):
            task.bundle_config = task._load_bundle_config(task.bundle_path, task.bundle_config_path)
            task.bundle_config["any_scan"], task.load_strict, self.read_for = wanted, True, state
        return super().infer(request, datastore)
