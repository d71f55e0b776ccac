"""The dependency rules of docs/architecture.md, checked on the syntax trees of the source."""

import ast
import graphlib
import re

import pytest

import markov
from support.harness import ROOT

SQL_MODULE_PREFIXES = ("markov_ext.postgres.", "markov_ext.compat.go_store")
SQL_PATTERN = re.compile(
    r"\bSELECT\b.*\bFROM\b|^\s*SELECT\b|\b(?:INSERT INTO|DELETE FROM|UPDATE \S+ SET|PRAGMA|WHERE \S+ (?:=|IN|IS))"
    r"|\b(?:CREATE|ALTER|DROP) (?:TABLE|INDEX)\b",
    re.DOTALL,
)


def parse_extension_modules():
    paths = sorted((ROOT / "markov_ext").rglob("*.py"))
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text()) for path in paths}


MODULES = parse_extension_modules()


def list_core_names(tree):
    """Return the names that a module takes from the core, by `from markov import name` or as `markov.name`."""
    names = set()
    aliases = {"markov"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "markov":
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Import):
            aliases.update(alias.asname for alias in node.names if alias.name == "markov")
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in aliases:
            names.add(node.attr)
    return names


def list_imported_modules(tree, known_modules):
    """Return the members of `known_modules` that a module imports, lazily or not, at any depth."""
    candidates = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            candidates.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports are not resolved by this test"
            candidates.update([node.module, *(f"{node.module}.{alias.name}" for alias in node.names)])
    return candidates & set(known_modules)


def find_import_cycle(modules, get_component=lambda module: module):
    """Return a cycle among the components that `get_component` assigns to the modules, or None."""
    graph = {}
    for name, tree in modules.items():
        imported = {get_component(module) for module in list_imported_modules(tree, modules)}
        graph.setdefault(get_component(name), set()).update(imported - {get_component(name)})
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def list_sql_strings(tree):
    """Return the string literals and f-strings of a module that contain SQL."""
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    texts += [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]
    return [text for text in texts if SQL_PATTERN.search(text)]


def test_extensions_import_only_exported_core_names():
    private_names = {name: list_core_names(tree) - set(markov.__all__) for name, tree in MODULES.items()}
    assert {name: names for name, names in private_names.items() if names} == {}


def test_every_exported_name_is_defined_and_imported_by_an_extension():
    imported_names = set().union(*map(list_core_names, MODULES.values()))
    assert set(markov.__all__) - imported_names == set()
    assert [name for name in markov.__all__ if not hasattr(markov, name)] == []


def test_sql_appears_only_in_stores_and_go_migration():
    statements = {name: list_sql_strings(tree) for name, tree in MODULES.items()}
    assert {name: sql for name, sql in statements.items() if sql and not name.startswith(SQL_MODULE_PREFIXES)} == {}


def test_core_has_sql_only_in_store_section():
    before, _, rest = (ROOT / "markov.py").read_text().partition("\n# Records and store\n")
    store_section, _, after = rest.partition("\n# Lease and journal\n")
    assert list_sql_strings(ast.parse(store_section))
    assert list_sql_strings(ast.parse(before)) + list_sql_strings(ast.parse(after)) == []


def test_extension_modules_have_no_import_cycle():
    assert find_import_cycle(MODULES) is None


def test_extension_packages_have_no_import_cycle():
    assert find_import_cycle(MODULES, lambda module: module.split(".")[1]) is None


def test_init_modules_contain_only_a_docstring():
    init_modules = {name: tree for name, tree in MODULES.items() if name.endswith(".__init__")}
    assert len(init_modules) > 10
    assert [name for name, tree in init_modules.items() if len(tree.body) != bool(ast.get_docstring(tree))] == []


def test_core_has_no_string_hooks():
    assert [name for name in ("EXTENSIONS", "extension", "optional_extension") if hasattr(markov, name)] == []


@pytest.mark.parametrize(
    "source",
    [
        "from markov import Hidden",
        "lazy from markov import Hidden as Other",
        "import markov\nmarkov.Hidden",
        "import markov as core\ndef run():\n    core.Hidden",
    ],
)
def test_core_name_check_detects_each_import_form(source):
    assert list_core_names(ast.parse(source)) == {"Hidden"}


@pytest.mark.parametrize(
    "source", ['"SELECT * FROM runs"', 'f"SELECT {columns} FROM {table}"', 'f"UPDATE {table} SET status = ?"']
)
def test_sql_check_detects_literals_and_f_strings(source):
    assert list_sql_strings(ast.parse(source))


def test_cycle_check_detects_lazy_import_cycle():
    sources = {"markov_ext.a": "lazy from markov_ext.b import name", "markov_ext.b": "from markov_ext import a"}
    assert set(find_import_cycle({name: ast.parse(source) for name, source in sources.items()})) == set(sources)
