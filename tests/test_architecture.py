"""Rules about the source that import-linter cannot check."""

import ast
from pathlib import Path

import mf_scale

NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields"}


def foreign_private_names(source):
    """Underscore names that a module imports, or reads from an object that it did not define."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls")}
    used = {node.attr for node in attributes if ast.unparse(node.value) not in ("super()", "sys")}
    imported = {a.name for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names}
    names = (used - own - NAMED_TUPLE_METHODS) | imported
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def test_no_module_uses_anothers_private_names():
    example = "from a import _b\ndef f(self, x, y): return self._own + x._own + y._theirs"
    assert foreign_private_names(example) == {"_b", "_theirs"}
    paths = Path(mf_scale.__file__).parent.rglob("*.py")
    found = {str(path): foreign_private_names(path.read_text()) for path in paths}
    assert {path: names for path, names in found.items() if names} == {}
