"""Each row names a call that exists, with arguments that it takes."""

import ast
import inspect

import pytest

from tests.migrating.page import CODE, rows_of


def resolve(node, page):
    """What a dotted name stands for, if it starts with `rk` or a function of the page."""
    root, *attributes = ast.unparse(node).split(".")
    found = getattr(page, root, None)
    is_ours = root == "rk" or inspect.isfunction(found)
    if not is_ours or not all(map(str.isidentifier, attributes)):
        return None
    for attribute in attributes:
        assert not attribute.startswith("_")
        found = getattr(found, attribute)
    return found


def check_code(code, page):
    """Gives the functions and classes that it names."""
    named = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Name | ast.Attribute):
            named.append(resolve(node, page))
        if isinstance(node, ast.Call) and (function := resolve(node.func, page)):
            keywords = {keyword.arg: None for keyword in node.keywords}
            inspect.signature(function).bind_partial(*node.args, **keywords)
    return list(filter(callable, named))


@pytest.mark.parametrize(("library", "count"), [("FastDeploy", 83), ("xLLM", 50)])
def test_every_name_has_a_call(page, library, count):
    rows = rows_of(library)
    assert len(rows) == len({name for name, *_ in rows}) == count
    for name, calls, notes in rows:
        codes = CODE.findall(calls)
        assert codes, name
        assert all(check_code(code, page) for code in codes), name
        for code in CODE.findall(notes):
            if code.startswith("rk."):
                check_code(code, page)


@pytest.mark.parametrize(
    ("code", "error"),
    [("rk.no_such_op(x)", AttributeError), ("rk.rope(q, k, at, neox=True)", TypeError)],
)
def test_a_wrong_call_is_caught(page, code, error):
    with pytest.raises(error):
        check_code(code, page)
