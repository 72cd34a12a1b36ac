"""Reading and writing `last.ckpt`, which is replaced atomically after every epoch."""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from skyablate.errors import SkyablateError
from skyablate.utils.files import atomic_write

# Lightning stores the state of a callback or data module under its class name. These are the names up to 0.3.1.
RENAMED_STATE_KEYS = {
    "Curves": "MetricsHistoryCallback",
    "Clock": "TimeBudgetCallback",
    "TrainingData": "DetectionDataModule",
}
# What the pickles of NumPy's numeric scalars and arrays refer to. A callback's state often holds such values.
NUMPY_GLOBALS: list[Any] = [
    *(np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
]


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target. Lightning stages in TMPDIR, and a move across file systems can destroy the old file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Serialize in memory, because torch's file writer reports a full disk as an unrelated RuntimeError.
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        with atomic_write(Path(path)) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        try:
            with torch.serialization.safe_globals(NUMPY_GLOBALS):
                checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            if refused := re.search(r"GLOBAL (\S+) was not an allowed global", str(error)):
                raise SkyablateError(
                    f"{path} holds a {refused[1]}, which is not loaded because it could execute code. "
                    "The `state_dict` of a callback must hold only tensors, NumPy arrays and built-in types."
                ) from None
            raise SkyablateError(f"{path} cannot be loaded. Delete it to train this run from the start.") from None
        return _rename_state_keys({**checkpoint, "callbacks": _rename_state_keys(checkpoint["callbacks"])})


def build_checkpoint_callback(path: Path) -> ModelCheckpoint:
    """Return a callback that saves to `path` after every epoch. With a `monitor`, it would skip most epochs."""
    return ModelCheckpoint(path.parent, path.stem, enable_version_counter=False, save_on_train_epoch_end=True)


def _rename_state_keys(states: dict[str, Any]) -> dict[str, Any]:
    return {RENAMED_STATE_KEYS.get(key, key): state for key, state in states.items()}
