"""Fails if the top-level modules of a crate import each other in a cycle. It takes the crates' folders.

The compiler forbids cycles among crates, but not among modules. A name that is imported through the crate's root
counts for the module that defines it.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path


def code(path: Path) -> str:
    """A file without its comments and its tests."""
    return re.sub(r"//.*", "", path.read_text()).partition("#[cfg(test)]\nmod tests {")[0]


def first_names(paths: str) -> Iterator[str]:
    """`a` and `B` of `a::C`, or of `{a::{C, D}, B}`."""
    while (flat := re.sub(r"::\s*\{[^{}]*\}", "", paths)) != paths:
        paths = flat
    return (path.strip().partition("::")[0] for path in paths.strip("{}").split(","))


def imports(source: Path) -> dict[str, set[str]]:
    root = code(source / "lib.rs")
    homes = {name: name for name in re.findall(r"mod (\w+);", root)}
    for module, names in re.findall(r"(\w+)::(\{[^}]*\}|[\w:]+)", root):
        if homes.get(module) == module:
            homes = dict.fromkeys(re.findall(r"\w+", names), module) | homes
    found: dict[str, set[str]] = {module: set() for module in homes.values()}
    for path in source.rglob("*.rs"):
        module = path.relative_to(source).parts[0].removesuffix(".rs")
        prefix = "(?:crate|super)" if path.parent == source or path == source / module / "mod.rs" else "crate"
        for paths in re.findall(rf"\b{prefix}::(\{{[^;]*\}}|\w+)", code(path)) if module in found else []:
            found[module] |= {homes[name] for name in first_names(paths) if name in homes} - {module}
    return found


if __name__ == "__main__":
    for crate in sys.argv[1:]:
        try:
            graphlib.TopologicalSorter(imports(Path(crate, "src"))).prepare()
        except graphlib.CycleError as error:
            cycle = " uses ".join(reversed(error.args[1]))
            sys.exit(f"{crate}: {cycle}. Move what they share into a module below both")
