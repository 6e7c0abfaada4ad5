"""Write docs/api.md from the signatures and docstrings of jaxsgd: `python docs/make_api.py`."""

import dataclasses
import functools
import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jaxsgd

PAGE = pathlib.Path(__file__).with_name("api.md")
HEADER = """\
# API reference

`python docs/make_api.py` writes this page from the docstrings. The [tour](tour.md) shows how the
parts fit together. An example uses the names of its own module, with `jnp` for `jax.numpy` and
`np` for `numpy`."""
PROPERTIES = (property, functools.cached_property)
# Methods that JAX or another part of the package calls, and users do not.
INTERNAL = {
    "Comparison": {"cell"},
    "Estimate": {"times"},
    "Parameterized": {"astype", "tree_flatten", "tree_unflatten"},
    "Problem": {"draw", "initialize", "metrics", "objective", "tree_flatten", "tree_unflatten"},
    "Space": {"groups"},
    "Supervised": {"tree_flatten", "tree_unflatten"},
}
# Classes that calls return, and whose fields are not all for users. They show no constructor.
RETURNED = {"Benchmark", "Plan", "Range", "Result", "Run", "Search", "Space", "Tuned"}
WIDTH = 100


def namespaces() -> dict[str, ModuleType]:
    inner = {f"jaxsgd.{name}": getattr(jaxsgd, name) for name in jaxsgd.__all__}
    return {"jaxsgd": jaxsgd} | {name: x for name, x in inner.items() if inspect.ismodule(x)}


def exports(module: ModuleType) -> dict[str, Any]:
    """What `__all__` lists, or else what the module defines, without submodules."""
    own = (n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
    names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
    found = {name: getattr(module, name) for name in sorted(names, key=str.lower)}
    return {name: x for name, x in found.items() if not inspect.ismodule(x)}


def members(cls: Any) -> dict[str, Any]:
    """Public methods and properties, with those inherited from classes that have no entry."""
    public = [x for module in namespaces().values() for x in exports(module).values()]
    found: dict[str, Any] = {}
    for base in cls.__mro__ if inspect.isclass(cls) else ():
        if not base.__module__.startswith("jaxsgd") or (base is not cls and base in public):
            break
        for name, x in vars(base).items():
            is_public = not name.startswith("_") and name not in INTERNAL.get(base.__name__, ())
            if is_public and (inspect.isroutine(x) or isinstance(x, PROPERTIES)):
                found.setdefault(name, x)
    return dict(sorted(found.items()))


def docstring(thing: Any) -> str:
    """The text that was written for `thing`, not one that is inherited or generated."""
    text = thing.__doc__ or ""
    is_generated = inspect.isclass(thing) and text.startswith(f"{thing.__name__}(")
    return "" if is_generated else inspect.cleandoc(text)


def is_constant(thing: Any) -> bool:
    return not (callable(thing) or inspect.isroutine(thing) or isinstance(thing, PROPERTIES))


def signature(name: str, thing: Any, *, is_member: bool = False) -> str:
    """The call, without annotations, whose text depends on the versions of Python and JAX."""
    if is_constant(thing):
        return textwrap.fill(f"{name} = {thing!r}", WIDTH, subsequent_indent="    ")
    if isinstance(thing, PROPERTIES):
        return name
    if inspect.isclass(thing) and issubclass(thing, BaseException):
        return f"class {name}({thing.__base__.__name__})"
    if name in RETURNED:
        return f"class {name}"
    given = list(inspect.signature(getattr(thing, "__func__", thing)).parameters.values())
    given = given[is_member and not isinstance(thing, staticmethod) :]
    parts, has_star = [], False
    for p in given:
        if p.kind is p.KEYWORD_ONLY and not has_star:
            parts.append("*")
        has_star |= p.kind in (p.KEYWORD_ONLY, p.VAR_POSITIONAL)
        bare = str(p.replace(annotation=p.empty, default=p.empty))
        parts.append(bare if p.default is p.empty else f"{bare}={default(thing, p)}")
    head = f"class {name}" if inspect.isclass(thing) else name
    if len(line := f"{head}({', '.join(parts)})") <= WIDTH:
        return line
    return "\n".join([f"{head}(", *(f"    {part}," for part in parts), ")"])


def default(owner: Any, parameter: inspect.Parameter) -> str:
    if repr(parameter.default) == "<factory>":
        field = next(x for x in dataclasses.fields(owner) if x.name == parameter.name)
        return repr(field.default_factory())
    return getattr(parameter.default, "__name__", None) or repr(parameter.default)


def escape(prose: str) -> str:
    """Keep Markdown from reading mathematics, outside code spans, as markup."""
    return re.sub(r"(`[^`]*`)|([*<$|~])", lambda match: match[1] or f"\\{match[2]}", prose)


def markdown(text: str) -> Iterator[str]:
    """Convert each paragraph of a Google-style docstring."""
    for block in filter(None, text.replace("::\n", ":\n").split("\n\n")):
        title, _, body = block.partition("\n")
        if block.startswith(">>>"):
            yield f"```pycon\n{block}\n```"
        elif block.startswith(" "):
            yield f"```text\n{textwrap.dedent(block)}\n```"
        elif re.fullmatch(r"[A-Z][\w ]+:", title) and body.startswith(" "):
            yield f"**{title[:-1]}**"
            items = re.split(r"\n(?=\S)", textwrap.dedent(body))
            items = [re.sub(r"^([\w*, ]+):", r"`\1`:", " ".join(x.split())) for x in items]
            is_list = re.match(r"`[^`]+`:", items[0])
            yield escape("\n".join(f"- {x}" if is_list else x for x in items))
        elif block != ":":  # What is left of the mark before an indented block.
            yield escape(block)


def entry(name: str, thing: Any, *, is_member: bool = False) -> Iterator[str]:
    yield f"{'####' if is_member else '###'} `{name}`"
    if not isinstance(thing, PROPERTIES):
        yield f"```py\n{signature(name.rpartition('.')[2], thing, is_member=is_member)}\n```"
    if not is_constant(thing):
        yield from markdown(docstring(thing))
    for own, member in members(thing).items():
        yield from entry(f"{thing.__name__}.{own}", member, is_member=True)


def render() -> str:
    index, body = ["| Namespace | Names |", "|---|---|"], []
    for path, module in namespaces().items():
        body += [f"## {path}", *markdown(docstring(module))]
        prefix = f"{path}.".removeprefix("jaxsgd.") or "jaxsgd."
        links, anchors = [], []
        for name, thing in exports(module).items():
            anchors.append(anchor := f"{prefix}{name}".replace(".", "").lower())
            repeats = anchors.count(anchor) - 1  # GitHub numbers headings that differ only in case.
            links.append(f"[`{name}`](#{anchor}{f'-{repeats}' if repeats else ''})")
            body += entry(prefix + name, thing)
        index.append(f"| [`{path}`](#{path.replace('.', '')}) | {', '.join(links)} |")
    return "\n\n".join([HEADER, "\n".join(index), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
