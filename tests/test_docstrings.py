"""What `name?` shows explains each argument, the result, and which ranks must make the call."""

import inspect
import re

import pytest

import nbaccel
import nbaccel.logging
import nbaccel.utils
from tests.support.reference import FAMILIES, public_names

METHODS = {
    name: method
    for facade in (nbaccel.PartialState, nbaccel.Accelerator)
    for name, method in inspect.getmembers(facade, inspect.isfunction)
    if not name.startswith("_")
}
FUNCTIONS = {
    f"{module.__name__}.{name}": value
    for module in (nbaccel, nbaccel.utils, nbaccel.logging, nbaccel.state, nbaccel.data_loader)
    for name in public_names(module)
    if inspect.isfunction(value := getattr(module, name)) and not FAMILIES.fullmatch(name)
}
FUNCTIONS |= {
    f"Run.{name}": method
    for name, method in inspect.getmembers(nbaccel.Run, inspect.isfunction)
    if not name.startswith("_")
}
CLASSES = {
    kind.__name__: kind for kind in (nbaccel.Accelerator, nbaccel.PartialState, nbaccel.LocalSGD)
}


def each(named):
    return pytest.mark.parametrize("public", named.values(), ids=list(named))


def section(public, title):
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", inspect.getdoc(public), re.MULTILINE)
    return found[1] if found else ""


@each(METHODS | FUNCTIONS | CLASSES)
def test_every_parameter_is_explained_in_order(public):
    explained = re.findall(r"^    \**(\w+): \S", section(public, "Args"), re.MULTILINE)
    assert explained == [name for name in inspect.signature(public).parameters if name != "self"]


@each(METHODS | FUNCTIONS)
def test_a_result_is_explained_if_there_is_one(public):
    has_result = inspect.signature(public).return_annotation is not None
    assert bool(section(public, "Returns")) == has_result


@each(METHODS)
def test_a_method_says_which_ranks_must_call_it(public):
    text = " ".join(inspect.getdoc(public).lower().split())
    assert re.search(r"every rank must|call it on every rank|may (call|enter) it alone", text)


def test_every_property_is_explained():
    properties = inspect.getmembers(nbaccel.Accelerator, lambda member: type(member) is property)
    assert [name for name, member in properties if not member.__doc__] == []
