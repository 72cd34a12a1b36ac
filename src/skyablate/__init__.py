"""Ablation studies of small-object detectors on drone images."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skyablate.api import RowResult, RunResult, StudyResult, run_study, train
    from skyablate.inference.predictor import Found, Predictor, load

__all__ = ["Found", "Predictor", "RowResult", "RunResult", "StudyResult", "load", "run_study", "train"]


def __getattr__(name: str) -> Any:
    """Import the public attribute `name` on first use, so that the command line starts quickly."""
    if name == "__version__":
        from importlib.metadata import version

        return version("skyablate")
    if name in ("RowResult", "RunResult", "StudyResult", "run_study", "train"):
        from skyablate import api

        return getattr(api, name)
    if name in __all__:
        from skyablate.inference import predictor

        return getattr(predictor, name)
    raise AttributeError(f"module 'skyablate' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
