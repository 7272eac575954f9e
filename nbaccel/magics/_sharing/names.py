"""Finds, without running a cell, which names it takes from outside and which it assigns."""

import ast
import re
import symtable
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from nbaccel._serialization import functions

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_WORD = re.compile(r"[^\W\d]\w*")
_EXPANDED = re.compile(r"\{[^{}]*\}|\$\w+")
# The magics whose text is Python.
_RUN_CODE = {"time", "timeit", "prun", "capture", "pinfo", "pinfo2", "psource", "pdoc", "pdef"}


@dataclass
class Usage:
    reads: set[str] = field(default_factory=set)
    """Names that may be read before the cell has assigned them."""
    later: set[str] = field(default_factory=set)
    """The globals of its functions, which a later cell may call."""
    writes: set[str] = field(default_factory=set)
    """Names that it may assign."""
    surely_writes: set[str] = field(default_factory=set)
    """Names that it has assigned if it runs to its end."""
    guessed: set[str] = field(default_factory=set)
    """Words in a magic's text, which may or may not be names."""
    attributes: set[str] = field(default_factory=set)
    evaluates: set[str] = field(default_factory=set)
    """Names that it looks up itself, and not in the body of a function that it defines."""


def analyse(tree: ast.Module) -> Usage:
    usage = Usage()
    _Walk(usage).block(tree.body, usage.surely_writes)
    usage.attributes |= {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    usage.evaluates |= set(_evaluated(tree))
    return usage


def _evaluated(tree: ast.AST) -> Iterator[str]:
    nodes = [tree]
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Load()) | ast.AugAssign(target=ast.Name(id=name)):
                yield name
        if isinstance(node, _FUNCTIONS):
            nodes += [node.args, *getattr(node, "decorator_list", ())]
        else:
            nodes += ast.iter_child_nodes(node)


def used(usage: Usage, namespace: dict[str, Any]) -> set[str]:
    """The variables that a cell has taken from earlier ones, also through its functions."""
    own = usage.writes - usage.reads
    names = [name for name in usage.evaluates if name in usage.reads or name in usage.surely_writes]
    for name in names:
        value = namespace.get(name)
        if type(value) is FunctionType and value.__globals__ is namespace:
            names += functions.globals_in(value.__code__).difference(names)
    return set(names) - own


class _Walk:
    """Follows the order of execution. `bound` holds what is certainly assigned by now."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage

    def block(self, nodes: Iterable[ast.AST | None], bound: set[str]) -> set[str]:
        for node in nodes:
            if node is not None:
                self._visit(node, bound)
        return bound

    def _visit(self, node: ast.AST, bound: set[str]) -> None:
        match node:
            case ast.Name(id=name, ctx=ast.Store()):
                self._write(name, bound)
            case ast.Name(id=name):
                self._read([name], bound)
            case ast.Assign(targets=targets, value=value):
                self.block([value, *targets], bound)
            case ast.AnnAssign(target=target, annotation=annotation, value=value):
                self.block([value, annotation, value and target], bound)
            case ast.AugAssign(target=ast.Name(id=name), value=value):
                self._read([name], bound)
                self.block([value, node.target], bound)
            case ast.NamedExpr(target=target, value=value):
                self.block([value, target], set(bound))
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                for alias in aliases:
                    self._write(alias.asname or alias.name.partition(".")[0], bound)
            case ast.If(test=test, body=body, orelse=orelse):
                self._visit(test, bound)
                bound |= self.block(body, set(bound)) & self.block(orelse, set(bound))
            case ast.For() | ast.AsyncFor():
                self._visit(node.iter, bound)
                self.block([node.target, *node.body], set(bound))
                self.block(node.orelse, set(bound))
            case ast.While(test=test, body=body, orelse=orelse):
                self.block([test, *body], set(bound))
                self.block(orelse, set(bound))
            case ast.ExceptHandler(type=kind, name=name, body=body):
                self.block([kind, *body], {*bound, name or ""})
            case ast.match_case(pattern=pattern):
                inner = set(bound)
                for part in ast.walk(pattern):
                    if captured := getattr(part, "name", None) or getattr(part, "rest", None):
                        self._write(captured, inner)
                self.block(ast.iter_child_nodes(node), inner)
            case _ if hasattr(node, "finalbody"):
                self._try(node, bound)
            case _ if isinstance(node, _SCOPES):
                self._scope(node, bound)
            case _:
                self._magic(node)
                self.block(ast.iter_child_nodes(node), bound)

    def _try(self, node: ast.AST, bound: set[str]) -> None:
        parts = vars(node)
        self.block([*parts["body"], *parts["orelse"]], set(bound))
        self.block([*parts["handlers"], *parts["finalbody"]], bound)

    def _scope(self, node: ast.AST, bound: set[str]) -> None:
        names = set(_outer_names(node))
        self._read(names, bound)
        if any(isinstance(inner, (*_FUNCTIONS, ast.GeneratorExp)) for inner in ast.walk(node)):
            self._usage.later |= names
        for inner in ast.walk(node):
            self._magic(inner)
            if isinstance(inner, ast.Global):
                self._usage.writes.update(inner.names)
        if name := getattr(node, "name", None):
            self._write(name, bound)

    def _magic(self, node: ast.AST) -> None:
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Call(func=ast.Name(id="get_ipython")))):
                texts = [str(each.value) for each in node.args if isinstance(each, ast.Constant)]
                is_code = bool(texts) and texts[0] in _RUN_CODE
                code = texts[1:] if is_code else _EXPANDED.findall(" ".join(texts))
                words = _WORD.findall(" ".join(code))
                self._usage.guessed.update(words)
                self._usage.attributes.update(words)

    def _read(self, names: Iterable[str], bound: set[str]) -> None:
        self._usage.reads.update(set(names) - bound)

    def _write(self, name: str, bound: set[str]) -> None:
        bound.add(name)
        self._usage.writes.add(name)


def _outer_names(node: ast.AST) -> Iterator[str]:
    # Since Python 3.12, a comprehension's variables are listed with those of the scope around it.
    text = f"lambda: {ast.unparse(node)}" if isinstance(node, ast.expr) else ast.unparse(node)
    try:
        tables = [symtable.symtable(text, "<cell>", "exec")]
    except SyntaxError:  # an `await`, which only a cell may have outside a function
        yield from (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
        return
    for table in tables:
        tables.extend(table.get_children())
        for symbol in table.get_symbols():
            # In a class body, `lr = lr` reads the global.
            is_outer = symbol.is_global() or (table.get_type() == "class" and symbol.is_local())
            if is_outer and (symbol.is_referenced() or symbol.is_declared_global()):
                yield symbol.get_name()
