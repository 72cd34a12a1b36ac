"""Finds and hashes the user's modules that a config names, by reading their source and without importing them."""

import ast
import hashlib
import importlib
import json
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.machinery import all_suffixes
from importlib.metadata import distribution, packages_distributions
from importlib.util import resolve_name
from pathlib import Path

from skyablate.errors import SkyablateError

# Provenance records the versions of these, however they are installed.
LIBRARY_PACKAGES = frozenset(
    ["skyablate", "torch", "torchvision", "pytorch_lightning", "albumentations", "numpy", "hotcoco", "hydra", "timm"]
)
IMPORT_FUNCTIONS = ("import_module", "__import__")
# A target with this prefix imports the object that its `path` argument names.
HYDRA_LOOKUP_PREFIX = "hydra.utils.get_"


@dataclass(frozen=True)
class UserModule:
    name: str  # dotted
    path: Path
    content: bytes

    @property
    def digest(self) -> str:
        """A hash that ignores comments, docstrings and formatting. A compiled extension is hashed as it is."""
        return _analyze_module(self)[0]

    @property
    def relative_path(self) -> Path:
        """The path below its `sys.path` entry."""
        packages = self.name.split(".")
        return Path(*(packages if self.path.stem == "__init__" else packages[:-1]), self.path.name)


def iterate_targets(values: object) -> Iterator[str]:
    """Yield the dotted names that the nested config `values` imports."""
    if isinstance(values, dict):
        if isinstance(target := values.get("_target_"), str):
            yield str(values.get("path")) if target.startswith(HYDRA_LOOKUP_PREFIX) else target
        values = list(values.values())
    if isinstance(values, list):
        for value in values:
            yield from iterate_targets(value)


def collect_user_modules(targets: Iterable[str], tracked_names: Collection[str] = ()) -> dict[str, UserModule]:
    """Return by name the user's modules that the dotted `targets` are in, and those that they import in turn.

    Installed libraries are left out, except a package of `targets` that pip installed from a directory or a
    repository, and the packages of `tracked_names`.
    """
    pending_names = [target for target in set(targets) if _is_candidate(target)]
    if not pending_names:
        return {}
    importlib.invalidate_caches()
    target_packages, tracked_packages = set(map(_get_package, pending_names)), set(map(_get_package, tracked_names))

    @cache
    def locate_user_package(package: str) -> list[Path] | None:
        """Return the package's file or directories: none for a library, or None if it cannot be imported."""
        if (roots := _locate_package(package)) is None or package in tracked_packages:
            return roots
        if any(_is_installed(package, root) for root in roots):
            return roots if package in target_packages and _is_installed_from_source(package) else []
        return roots

    modules: dict[str, UserModule] = {}
    while pending_names:
        name = pending_names.pop()
        for module in _find_modules(name, locate_user_package(_get_package(name)) or []):
            if modules.setdefault(module.name, module) is module:
                for imported_name in filter(_is_candidate, _analyze_module(module)[1]):
                    # A module may add its own directory to `sys.path`, and import a sibling by its bare name.
                    is_sibling = locate_user_package(_get_package(imported_name)) is None
                    prefix = module.relative_path.parent.parts if is_sibling else ()
                    pending_names.append(".".join([*prefix, imported_name]))
    return dict(sorted(modules.items()))


def hash_modules(modules: Mapping[str, UserModule]) -> str:
    digests = {name: module.digest for name, module in modules.items()}
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _get_package(name: str) -> str:
    return name.partition(".")[0]


def _is_candidate(name: str) -> bool:
    package = _get_package(name)
    is_library = package in LIBRARY_PACKAGES or package in sys.stdlib_module_names
    return bool(package) and package != "__main__" and not is_library


def _locate_package(package: str) -> list[Path] | None:
    """Ask the finders, because `importlib.util.find_spec` returns the location of an earlier import."""
    for meta_path_entry in sys.meta_path:
        if hasattr(meta_path_entry, "find_spec") and (spec := meta_path_entry.find_spec(package, None)):
            locations = spec.submodule_search_locations or ([spec.origin] if spec.origin else [])
            return [Path(location).absolute() for location in locations]
    return None


def _is_installed(package: str, location: Path) -> bool:
    is_in_environment = not {"site-packages", "dist-packages"}.isdisjoint(location.parts)
    return is_in_environment or any(location.parent.glob(f"{package}-*.dist-info"))


@cache
def _is_installed_from_source(package: str) -> bool:
    names = packages_distributions().get(package, [])
    origins = [json.loads(distribution(name).read_text("direct_url.json") or "{}") for name in names]
    return any("vcs_info" in origin or "dir_info" in origin for origin in origins)


def _find_modules(name: str, locations: list[Path]) -> Iterator[UserModule]:
    """Yield the modules that importing `name` executes. Its last components may be attributes."""
    parts = name.split(".")
    for location in locations:
        if location.is_file():
            yield UserModule(parts[0], location, location.read_bytes())
            continue
        for depth in range(1, len(parts) + 1):
            stem = location.joinpath(*parts[1:depth])
            candidates = [stem / "__init__.py", *(Path(f"{stem}{suffix}") for suffix in all_suffixes() if depth > 1)]
            if path := next(filter(Path.is_file, candidates), None):
                yield UserModule(".".join(parts[:depth]), path, path.read_bytes())


@lru_cache(maxsize=4096)
def _analyze_module(module: UserModule) -> tuple[str, list[str]]:
    """Return the digest of `module`, and the absolute names that it imports."""
    if module.path.suffix != ".py":
        return hashlib.sha256(module.content).hexdigest(), []
    try:
        with warnings.catch_warnings(action="ignore"):  # the import reports them
            tree = ast.parse(module.content)
    except (SyntaxError, ValueError) as error:
        location = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        raise SkyablateError(f"{module.path}{location} is not valid Python: {error.args[0]}.") from None
    package = module.name if module.path.stem == "__init__" else module.name.rpartition(".")[0]
    names = [
        resolve_name(name, package)
        for name in _iterate_imports(tree)
        if len(name) - len(name.lstrip(".")) <= (package.count(".") + 1 if package else 0)
    ]
    return _hash_syntax_tree(tree), names


def _iterate_imports(tree: ast.AST) -> Iterator[str]:
    """Yield the names, possibly relative, of all import statements and of `import_module` calls with a literal."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=source, level=level, names=aliases):
                yield from ("." * level + ".".join(filter(None, [source, alias.name])) for alias in aliases)
            case ast.Call(
                func=ast.Name(id=function) | ast.Attribute(attr=function), args=[ast.Constant(value=str(name)), *_]
            ) if function in IMPORT_FUNCTIONS:
                yield name


def _hash_syntax_tree(tree: ast.AST) -> str:
    """Hash `tree` without docstrings. Empty fields are left out, so that a field of a newer Python changes no id."""

    def has_effect(node: object) -> bool:
        is_literal = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        return not (is_literal or isinstance(node, ast.Pass))

    def serialize(value: object) -> object:
        if isinstance(value, list):
            return [serialize(item) for item in value if has_effect(item)]
        if not isinstance(value, ast.AST):
            return None if value is None else ascii(value)
        fields = {name: serialize(item) for name, item in ast.iter_fields(value) if name != "kind"}
        return [type(value).__name__, {name: item for name, item in fields.items() if item}]

    return hashlib.sha256(json.dumps(serialize(tree), sort_keys=True).encode()).hexdigest()
