"""Reading a cell's text for the names that it needs."""

import ast
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbaccel.magics._sharing.names import analyse, used


@pytest.mark.parametrize(
    ("code", "reads"),
    [
        ("a = a + b", "a b"),
        ("a = 1; a", ""),
        ("a += 1", "a"),
        ("a.b = c[d]", "a c d"),
        ("for a in b: a\na", "a b"),
        ("with f() as a: b = a\nb", "f"),
        ("if c: a = 1\nelse: a = 2\na", "c"),
        ("try: a = f()\nexcept E as e: e\na", "f E a"),
        ("import a.b; a", ""),
        ("[a for a in b if c]", "b c"),
        ("lambda a, b=c: a + d", "c d"),
        ("@d\ndef f(a):\n    b = 1\n    return a + b + g\nf", "d g"),
        ("class C(B):\n    a = a\n    def m(self): return g", "B a g"),
        ("match a:\n    case [b, *c]: b, c, d", "a d"),
        ("[await a for _ in b]", "a b"),
    ],
)
def test_reads(code, reads):
    found = analyse(ast.parse(code)).reads
    assert set(reads.split()) == found - {"_", "__name__"}


@pytest.mark.parametrize(
    ("code", "taken"),
    [
        ("a[b] = c.d", "a b c"),
        ("a += 1", "a"),
        ("a = 1; a", ""),
        ("del a", ""),
        ("for a in b: a", "b"),
        ("[a for a in b]", "b"),
        ("def f(x=a): return b", "a"),
        ("def f(): return a.b\ndef g(): return f()\ng()", "a"),
        ("class C:\n    x = a\n    def m(self): return b", "a"),
    ],
)
def test_the_variables_that_a_kernels_cell_has_used(code, taken):
    namespace = dict.fromkeys("abc", mock.MagicMock())
    exec(code, namespace)
    assert used(analyse(ast.parse(code)), namespace) == set(taken.split())


names = st.sampled_from("abcd")
simple = st.builds("{} = {}".format, names, names) | st.builds("{} += 1".format, names)


def compound(bodies):
    block = st.lists(bodies, min_size=1, max_size=3).map(
        lambda lines: "\n".join("  " + line for line in "\n".join(lines).splitlines())
    )
    return (
        st.builds("if {}:\n{}\nelse:\n{}".format, names, block, block)
        | st.builds("for {} in range({} % 2):\n{}".format, names, names, block)
        | st.builds("try:\n  1 / {}\n{}\nexcept ZeroDivisionError:\n{}".format, names, block, block)
    )


@given(
    st.lists(st.recursive(simple, compound, max_leaves=6), max_size=4).map("\n".join),
    st.fixed_dictionaries(dict.fromkeys("abcd", st.integers(0, 1))),
)
def test_a_cell_runs_alike_with_only_the_names_that_it_is_said_to_read(code, variables):
    usage = analyse(ast.parse(code))
    everything, needed = dict(variables), {k: v for k, v in variables.items() if k in usage.reads}
    exec(code, everything)
    exec(code, needed)
    assert needed.items() <= everything.items() and usage.surely_writes <= needed.keys()
    assert {k for k in variables if variables[k] != everything[k]} <= usage.writes
