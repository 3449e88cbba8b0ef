"""Rules about the source that import-linter's layers do not check."""

import ast
from pathlib import Path

import grimp

import mf_scale

NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields"}
OWN_OR_INHERITED = "self", "cls", "super()"


def foreign_private_names(source):
    """Underscore names that a module imports, or uses on another object without defining them."""
    own, used, imported = set(NAMED_TUPLE_METHODS), set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                own.add(name)
            case ast.Attribute(attr=name) if not name.startswith("_"):
                pass
            case ast.Attribute() if ast.unparse(node.value) not in (*OWN_OR_INHERITED, "sys"):
                used.add(node.attr)
            case ast.Attribute(ctx=ast.Store()):
                own.add(node.attr)
            case ast.ImportFrom():
                imported.update(each.name for each in node.names)
    names = (used - own) | imported
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def test_no_module_uses_anothers_private_names():
    example = """
from a import _imported
def f(self, x):
    self._own = self._inherited + x._own + x._inherited + module._CONSTANT
    x._written = 1
"""
    assert foreign_private_names(example) == {"_imported", "_inherited", "_CONSTANT", "_written"}
    paths = Path(mf_scale.__file__).parent.rglob("*.py")
    found = {str(path): foreign_private_names(path.read_text()) for path in paths}
    assert {path: names for path, names in found.items() if names} == {}


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("mf_scale", cache_dir=None)
    assert graph.direct_import_exists(importer="mf_scale", imported="mf_scale.estimators.mffqi")
    assert [name for name in graph.modules if is_in_a_circle(graph, name)] == []


def is_in_a_circle(graph, name):
    return graph.find_modules_that_directly_import(name) & graph.find_upstream_modules(name)
