"""Times several trained models in turns, so that a change in the machine's load or clock rate affects all alike."""

import random
from collections.abc import Sequence
from functools import lru_cache

from skyablate.data.decoding import decode_image
from skyablate.data.preprocessing import Preprocessor
from skyablate.evaluation.profiling import select_typical_image, time_stages
from skyablate.inference.loading import PREDICTION_SCORING, ModelSource, load_torch_backend
from skyablate.records import Split
from skyablate.utils.progress import Reporter

ROUND_COUNT = 10
SINGLE_MODEL_ROUND_COUNT = 3  # with one model, no difference is tested
MAX_REPEATED_SECONDS = 0.2  # a slower frame is timed once per turn, because the cache then has little effect
MAX_LOADED_MODELS = 24  # the models of a larger table are loaded again in each round


def time_models(
    sources: Sequence[ModelSource], splits: Sequence[Split], reporter: Reporter
) -> tuple[str, list[list[float]]]:
    """Return the device's description, and the FPS of each of `sources` in each round.

    A model runs on a typical image of its entry in `splits`, at batch size 1 in float32. A round gives every model one
    turn, in shuffled order. NMS uses prediction's thresholds: at those of evaluation, its time depends on the weights,
    and two runs of one network differ by 15%.
    """
    load_model = lru_cache(MAX_LOADED_MODELS)(lambda index: _TimedModel(sources[index], splits[index]))
    fps_by_model: list[list[float]] = [[] for _ in sources]
    rng, round_count = random.Random(0), ROUND_COUNT if len(sources) > 1 else SINGLE_MODEL_ROUND_COUNT
    for round_index in range(round_count):
        reporter.report_progress("Timing", round_index, round_count)
        for index in rng.sample(range(len(sources)), len(sources)):
            model = load_model(index)
            fps_by_model[index].append(model.measure_fps())
    return model.backend.device_description, fps_by_model


class _TimedModel:
    def __init__(self, source: ModelSource, split: Split) -> None:
        self.backend, _ = load_torch_backend(source.with_scoring(**PREDICTION_SCORING), "float32")
        self.preprocessor = Preprocessor(source.settings)
        self.image = decode_image(select_typical_image(split, self.preprocessor))
        self.measure_fps()  # the warmup selects and compiles the kernels

    def measure_fps(self) -> float:
        """Return the rate of the faster of two frames. The first reloads the cache that another model has used."""
        seconds = self._time_frame()
        return 1 / (min(seconds, self._time_frame()) if seconds < MAX_REPEATED_SECONDS else seconds)

    def _time_frame(self) -> float:
        return float(time_stages(self.backend, self.preprocessor, self.image).sum())
