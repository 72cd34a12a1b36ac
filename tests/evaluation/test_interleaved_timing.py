from itertools import count

import numpy as np
import pytest

from skyablate.evaluation import interleaved_timing
from skyablate.evaluation.interleaved_timing import ROUND_COUNT, time_models
from skyablate.inference.loading import resolve_for_evaluation
from skyablate.runs.job import read_split
from skyablate.utils.progress import Reporter


@pytest.mark.parametrize("max_loaded_models", [1, 24])
def test_time_models_gives_equal_models_equal_speeds_when_the_machine_slows_down(monkeypatch, max_loaded_models):
    turns = count()

    class SimulatedModel:
        """Runs at the FPS that it is given as its source, and at half of that after half of all turns."""

        device_description = "simulated"

        def __init__(self, source, split):
            self.fps, self.backend = source, self

        def measure_fps(self):
            return self.fps / (1 if next(turns) < 3 * ROUND_COUNT // 2 else 2)

    monkeypatch.setattr(interleaved_timing, "_TimedModel", SimulatedModel)
    monkeypatch.setattr(interleaved_timing, "MAX_LOADED_MODELS", max_loaded_models)
    _, (first, second, third) = time_models([20, 20, 60], [None] * 3, Reporter())
    assert first == second == [20] * (ROUND_COUNT // 2) + [10] * (ROUND_COUNT // 2)
    assert third == [3 * fps for fps in first]


def test_time_models_uses_the_confidence_threshold_of_prediction(monkeypatch, finished_run):
    thresholds = set()

    def record_threshold(backend, *_):
        thresholds.add(backend.scoring.min_confidence)
        return np.ones(3)

    monkeypatch.setattr(interleaved_timing, "time_stages", record_threshold)
    source = resolve_for_evaluation(str(finished_run.path), finished_run.path.parent, [])
    time_models([source], [read_split(source.settings, "val")], Reporter())
    assert (source.settings.scoring.min_confidence, thresholds) == (0.001, {0.25})
