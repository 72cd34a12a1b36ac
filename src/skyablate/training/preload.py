"""Imported once by the fork server, so that its children start with these modules loaded."""

import os

from skyablate.utils.processes import freeze_gc_after_imports

# If a library called `torch.cuda.is_available()` on import, the default check would make CUDA unusable in every child.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

with freeze_gc_after_imports():
    import torch._dynamo  # noqa: F401 (the optimizers import it on first use)
    from numba.core.registry import cpu_target

    import skyablate.data.colour
    import skyablate.inference.backends.torch
    import skyablate.training.preflight
    import skyablate.training.train  # noqa: F401
    from skyablate.runs.provenance import describe_loaded_code

    describe_loaded_code()
    # What Numba imports when it loads its first kernel. Running one here would start threads, which a fork loses.
    cpu_target.target_context.refresh()
