"""The API reference is current, and has something to say about every public name."""

import pathlib
import re
import runpy
import types

import pytest

SCRIPT = pathlib.Path(__file__).parents[1] / "docs" / "make_api.py"
api = types.SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def test_the_page_is_current():
    is_current = api.PAGE.read_text(encoding="utf-8") == api.render()
    assert is_current, "docs/api.md is out of date. Run python docs/make_api.py."


@pytest.mark.parametrize("path", api.namespaces())
def test_every_public_name_has_a_docstring(path):
    module = api.namespaces()[path]
    things = {path: module}
    for name, thing in api.exports(module).items():
        if not api.is_constant(thing):
            things[name] = thing
            things |= {f"{name}.{own}": x for own, x in api.members(thing).items()}
    assert [name for name, thing in things.items() if not api.docstring(thing)] == []


def test_the_page_holds_no_addresses_and_no_bare_examples():
    page = api.render()
    assert " at 0x" not in page
    assert ">>>" not in re.sub(r"```pycon\n.*?```", "", page, flags=re.DOTALL)


def test_a_signature_keeps_defaults_and_drops_annotations():
    def train(problem: int, make=sorted, *, steps: int = 3, **options: str) -> None: ...

    assert api.signature("train", train) == "train(problem, make=sorted, *, steps=3, **options)"


def test_a_docstring_becomes_markdown():
    text = "If a*b < `c*d`.\n\nArgs:\n    x, y: One\n        two.\n    z: Three.\n\n>>> 1\n1"
    assert list(api.markdown(text)) == [
        r"If a\*b \< `c*d`.",
        "**Args**",
        "- `x, y`: One two.\n- `z`: Three.",
        "```pycon\n>>> 1\n1\n```",
    ]
