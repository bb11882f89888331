"""Calls that were written against a release keep working.

At each release, `python -m tests.test_released_api` records the API anew.
"""

import inspect
import json
from inspect import Parameter

import rtkernels as rk
from docs.make_api import public_names
from tests.support import ROOT

RELEASED = ROOT / "tests" / "data" / "released_api.json"


def parameters_of(value):
    """The positional and the keyword-only ones, each as `name` or `name=default`."""
    if not (inspect.isroutine(value) or (inspect.isclass(value) and "__init__" in vars(value))):
        return [[], []]
    positional, keywords = [], []
    for parameter in inspect.signature(value).parameters.values():
        group = keywords if parameter.kind == Parameter.KEYWORD_ONLY else positional
        group.append(str(parameter.replace(annotation=Parameter.empty)))
    return [positional, keywords]


def current_api():
    api = {}
    for name, value in public_names(rk, "rk"):
        api[name] = parameters_of(value)
        for member in vars(value) if inspect.isclass(value) else ():
            if not member.startswith("_"):
                api[f"{name}.{member}"] = parameters_of(getattr(value, member))
    return api


def takes_all_calls_of(new, old):
    def keeps(new_parameter, old_parameter):  # a required one may gain a default
        return old_parameter in (new_parameter, new_parameter.partition("=")[0])

    (positional, keywords), (old_positional, old_keywords) = new, old
    count = len(old_positional)
    added = positional[count:] + [keyword for keyword in keywords if keyword not in old_keywords]
    return (
        len(positional) >= count
        and all(map(keeps, positional, old_positional))
        and all(any(keeps(keyword, was) for keyword in keywords) for was in old_keywords)
        and all("=" in parameter for parameter in added)
    )


def test_the_api_only_grows():
    api, released = current_api(), json.loads(RELEASED.read_text())
    assert released.keys() <= api.keys()
    assert [name for name, old in released.items() if not takes_all_calls_of(api[name], old)] == []


def test_a_break_is_noticed():
    old = [["x", "y=None"], ["seed", "eps=1"]]
    assert takes_all_calls_of([["x", "y=None", "z=0"], ["out=None", "seed=0", "eps=1"]], old)
    assert not takes_all_calls_of([["y=None", "x"], ["seed", "eps=1"]], old)
    assert not takes_all_calls_of([["x"], ["y=None", "seed", "eps=1"]], old)
    assert not takes_all_calls_of([["x", "y=None"], ["seed", "eps=2"]], old)
    assert not takes_all_calls_of([["x", "y=None"], ["seed", "eps=1", "offset"]], old)


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in current_api().items()]
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
