"""Ties a run to the user's code that trained it: the stored copy, its digests, and which version Python imports."""

import hashlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from skyablate.config.groups import NETWORK_GROUPS
from skyablate.config.schema import CodeSource, Settings
from skyablate.config.user_code import UserModule, collect_user_modules, iterate_targets
from skyablate.errors import SkyablateError
from skyablate.runs.provenance import PACKAGE_NAME, Attempt, read_attempts
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.run_id import get_hashed_settings
from skyablate.utils.files import atomic_write

MODEL_GROUPS = (*NETWORK_GROUPS, "assigner", "preprocess")  # those that trained weights depend on
RUNTIME_IMPORTS_KEY = "runtime_imports"  # of an attempt: the modules that only a computed name imported


class _StoredCodeEntry(str):
    """Marks the entry of `sys.path` that `select_code` has added."""


def list_result_targets(settings: Settings) -> list[str]:
    """Return the `_target_` names that can affect the result of training with `settings`."""
    return list(iterate_targets([get_hashed_settings(settings), settings.data]))


def list_model_targets(settings: Settings) -> list[str]:
    """Return the `_target_` names that a trained model needs in order to predict."""
    return list(iterate_targets(settings.model_dump(include=set(MODEL_GROUPS))))


def select_code(
    targets: Iterable[str], stored_directory: Path | None, tracked_names: Sequence[str] = ()
) -> dict[str, UserModule]:
    """Return the user's modules of `targets`, and make the next import in this process execute exactly those files.

    They are searched in `stored_directory` first, until the next call. Modules that were imported from another file,
    or whose file has changed since this process started, are removed from `sys.modules`.
    """
    previous_directories = [Path(entry) for entry in sys.path if isinstance(entry, _StoredCodeEntry)]
    if previous_directories:
        sys.path[:] = [entry for entry in sys.path if not isinstance(entry, _StoredCodeEntry)]
        _unload_packages(
            name for name, path in _list_loaded_files().items() if path.is_relative_to(previous_directories[0])
        )
    if stored_directory:
        sys.path.insert(0, _StoredCodeEntry(stored_directory))
    if modules := collect_user_modules(targets, tracked_names):
        # `create_time` is accurate to a second.
        loaded_files, start_time = _list_loaded_files(), psutil.Process().create_time() - 1
        if any(
            loaded_files[name] != module.path or module.path.stat().st_ctime > start_time
            for name, module in modules.items()
            if name in loaded_files
        ):
            _unload_packages(modules)
    return modules


def select_run_code(run: RunDirectory, targets: Iterable[str], source: CodeSource) -> None:
    """Prepare the import of `targets` for the trained model of `run`. Raises unless it gets the code of `source`."""
    targets = list(targets)
    stored_directory = run.code if source == "stored" and run.code.is_dir() else None
    is_user_code = bool(select_code(targets, stored_directory))
    if source == "current" or not (is_user_code or run.code.is_dir()):
        return
    if not (attempts := read_attempts(run)):
        raise SkyablateError(
            f"{run.provenance} is missing or damaged, so the code of run {run.id} cannot be checked. Repeat the run's "
            "train or study command to repair it, or add code=current."
        )
    attempt = attempts[-1]
    tracked_names = [name for name in attempt["code"] if not Path(name).is_absolute()]
    modules = select_code([*targets, *attempt.get(RUNTIME_IMPORTS_KEY, [])], stored_directory, tracked_names)
    if changed_module := find_changed_module(attempt, modules):
        has_copy = not stored_directory and (run.code / changed_module.relative_path).is_file()
        copy_advice = f" from {run.code}, or add code=stored to execute that copy" if has_copy else ""
        raise SkyablateError(
            f"{changed_module.path} differs from the code that trained run {run.id}. Restore it{copy_advice}, or add "
            "code=current to use the weights with the edited code. The train command makes a new run for edited code."
        )
    if not stored_directory:
        for path in (run.code / name for name in {target.partition(".")[0] for target in targets}):
            is_stored = path.is_dir() or path.with_suffix(".py").is_file()
            if is_stored and not any(name.partition(".")[0] == path.name for name in modules):
                raise SkyablateError(
                    f"run {run.id} needs the module {path.name}. Run the command in that module's directory, install "
                    f"it, add it to PYTHONPATH, or add code=stored to execute the run's copy in {run.code}."
                )


def find_changed_module(attempt: Attempt, modules: Mapping[str, UserModule]) -> UserModule | None:
    """Return the first of `modules` for which `attempt` has recorded another digest."""
    for name, module in modules.items():
        if name in attempt["code"]:
            is_changed = attempt["code"][name] != module.digest
        else:  # up to release 0.3.1, the keys were absolute paths and the digests those of the files' bytes
            suffix = module.relative_path.parts
            digests = [digest for key, digest in attempt["code"].items() if Path(key).parts[-len(suffix) :] == suffix]
            is_changed = bool(digests) and hashlib.sha256(module.content).hexdigest() not in digests
        if is_changed:
            return module
    return None


def has_user_code(attempt: Attempt) -> bool:
    return bool(attempt["code"].keys() - {PACKAGE_NAME})


def store_code(run: RunDirectory, settings: Settings, planned_modules: Mapping[str, UserModule]) -> dict[str, Any]:
    """Copy the user's modules into `run`, and return their keys of an attempt. Call it after they are imported."""
    current_modules = collect_user_modules(list_result_targets(settings))
    for name, module in {**planned_modules, **current_modules}.items():
        if name not in planned_modules.keys() & current_modules or planned_modules[name].digest != module.digest:
            raise SkyablateError(f"{module.path} changed while this job was queued. Repeat the command.")
    runtime_modules = _find_runtime_imports(settings, current_modules)
    modules = {**planned_modules, **runtime_modules}
    for module in modules.values():
        with atomic_write(run.code / module.relative_path) as temporary_path:
            temporary_path.write_bytes(module.content)
    return {
        "code": {name: module.digest for name, module in modules.items()},
        **({RUNTIME_IMPORTS_KEY: list(runtime_modules)} if runtime_modules else {}),
    }


def _find_runtime_imports(settings: Settings, modules: Mapping[str, UserModule]) -> dict[str, UserModule]:
    """Return the loaded modules beside `modules` that no import statement of any `_target_` leads to."""
    directories = {module.path.parent for module in modules.values()}
    if not directories:
        return {}
    names = [
        name
        for name, path in _list_loaded_files().items()
        # A virtual environment may be below the same directory.
        if any(map(path.is_relative_to, directories)) and not path.is_relative_to(sys.prefix)
    ]
    static_modules = collect_user_modules(iterate_targets(settings.model_dump()))
    return {name: module for name, module in collect_user_modules(names).items() if name not in static_modules}


def _list_loaded_files() -> dict[str, Path]:
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {name: Path(file).absolute() for name, file in files.items() if isinstance(file, str)}


def _unload_packages(module_names: Iterable[str]) -> None:
    packages = {name.partition(".")[0] for name in module_names}
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
