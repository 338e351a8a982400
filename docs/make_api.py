"""Writes api.md from the public names and their docstrings."""

import inspect
from pathlib import Path

import jaxrobust as jrb

PAGE = Path(__file__).with_name("api.md")
HEADER = """# API reference

Written by `docs/make_api.py`. `help(name)` has the arguments in full.
"""


def public_names(module):
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__)
    return sorted(name for name in own if not name.startswith("_"))


def arguments(value):
    if isinstance(value, type) and issubclass(value, BaseException):
        return ""
    words, starred = [], False
    for parameter in inspect.signature(value).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and not starred:
            words.append("*")
        starred |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        plain = isinstance(parameter.default, int | float | str | tuple | None)
        default = f"={parameter.default!r}" if plain else "=..."
        words.append(
            stars + parameter.name + ("" if parameter.default is parameter.empty else default)
        )
    return f"({', '.join(words)})"


def section(module):
    members = {name: getattr(module, name) for name in public_names(module)}
    yield f"\n## `{module.__name__}`\n\n{module.__doc__.splitlines()[0]}\n"
    for name, value in members.items():
        if callable(value):
            summary = (value.__doc__ or "").partition("\n")[0]
            summary = "" if summary.startswith(f"{name}(") else summary.replace("*", r"\*")
            yield f"- `{name}{arguments(value)}`" + (f"  \n  {summary}" if summary else "")
    for value in members.values():
        if inspect.ismodule(value):
            yield from section(value)


def page():
    return "\n".join([HEADER.rstrip(), *section(jrb)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
