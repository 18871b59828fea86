"""Hash the user's Python files behind a recipe, so that editing one reruns what uses it."""

import ast
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

from kinbase.io.hashing import hash_files
from kinbase.training.components import COMPONENT_KINDS, load_component
from kinbase.training.recipe import AnyRecipe, Recipe


def hash_recipe_code(recipe: AnyRecipe) -> dict[str, str]:
    """Return the SHA-256 of the modules of a user's objective and sampler, by module name.

    That includes the modules beside them that they import, directly or not.
    """
    hashes: dict[str, str] = {}
    if not isinstance(recipe, Recipe):
        return hashes
    for kind in COMPONENT_KINDS:
        component_class = load_component(recipe, kind).component_class
        module_name = getattr(component_class, "wrapped_class", component_class).__module__
        file_name = getattr(sys.modules.get(module_name), "__file__", None)
        if file_name and module_name.partition(".")[0] != "kinbase":
            path = Path(file_name)
            depth = module_name.count(".") + (path.stem == "__init__")
            _hash_module(module_name, path.parents[depth], hashes)
    return hashes


def _hash_module(name: str, search_directory: Path, hashes: dict[str, str]) -> None:
    """Add the module `name` and its imports to `hashes`, if it is in `search_directory`."""
    stem = search_directory.joinpath(*name.split("."))
    path = next(filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py"))), None)
    if path is None or name in hashes:
        return
    hashes[name] = hash_files(path)
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    is_installed = search_directory.name in ("site-packages", "dist-packages")
    for imported_name in _list_imports(path, package):
        top_level_name = imported_name.partition(".")[0]
        is_library = is_installed and top_level_name != name.partition(".")[0]
        if not is_library and top_level_name != "kinbase":
            _hash_module(imported_name, search_directory, hashes)


def _list_imports(path: Path, package: str) -> Iterator[str]:
    """Yield each absolute name that the file imports, whether of a module or of an attribute."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module_name = resolve_name("." * node.level + (node.module or ""), package)
            yield module_name
            yield from (f"{module_name}.{alias.name}" for alias in node.names)
