"""Holds every public call, and every result, to its jaxtyping annotations while tests run.

A call is checked after it returns. Bad input then still meets the error that users see, and what
is tested is that the annotations are true of all that a function accepts and gives.
"""

import dataclasses
import functools
import inspect
import sys
import threading
import typing

from beartype import BeartypeConf, beartype
from jaxtyping import jaxtyped

import jaxrobust as jrb

_CHECKER = beartype(conf=BeartypeConf(is_pep484_tower=True))
_NAMED_IN_QUOTES = {"Threat": jrb.Threat, "AttackResult": jrb.AttackResult}


def is_ours(value):
    return getattr(value, "__module__", "").startswith("jaxrobust")


def public_names(module=jrb):
    """Each public function and class, by the dotted name that users write."""
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__)
    for name in getattr(module, "__all__", None) or [n for n in own if not n.startswith("_")]:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(value)
        elif callable(value) and is_ours(value):
            yield f"{module.__name__}.{name}", value


def public_members(cls):
    """Its methods and properties, with the class of ours that defines each."""
    for owner in filter(is_ours, cls.__mro__):
        for name, member in vars(owner).items():
            is_public = name == "__call__" or not name.startswith("_")
            is_default = name in getattr(owner, "__dataclass_fields__", ())
            is_code = inspect.isfunction(member) or isinstance(member, property)
            if is_public and is_code and not is_default and name != "function":
                yield owner, name, member


@functools.cache
def _verifier(fn):
    """A function of `fn`'s result and arguments, which raises if they do not fit its hints."""
    local = threading.local()

    @functools.wraps(fn)
    def replay(*args, **kwargs):
        return local.result

    hints = typing.get_type_hints(fn, localns=_NAMED_IN_QUOTES, include_extras=True)
    hints = {name: hint for name, hint in hints.items() if "Self" not in str(hint)}
    signature = inspect.signature(fn)
    replay.__annotations__ = hints
    replay.__signature__ = signature.replace(
        parameters=[
            p.replace(annotation=hints.get(name, p.empty))
            for name, p in signature.parameters.items()
        ],
        return_annotation=hints.get("return", signature.empty),
    )
    strict = jaxtyped(typechecker=_CHECKER)(replay)

    def verify(result, args, kwargs):
        local.result = result
        strict(*args, **kwargs)
        del local.result

    return verify


def checked(fn):
    @functools.wraps(fn)
    def run(*args, **kwargs):
        result = fn(*args, **kwargs)
        _verifier(inspect.unwrap(fn))(result, args, kwargs)
        if dataclasses.is_dataclass(result) and hasattr(result, "_repr_html_"):
            _verifier(type(result).__init__)(None, [result], vars(result))
        return result

    return run


def enforce():
    public = {id(value): value for _, value in public_names()}
    classes = [value for value in public.values() if inspect.isclass(value)]
    for owner, name, member in {found for cls in classes for found in public_members(cls)}:
        is_property = isinstance(member, property)
        setattr(owner, name, property(checked(member.fget)) if is_property else checked(member))
    wrapped = {key: checked(value) for key, value in public.items() if inspect.isfunction(value)}
    for module in [module for name, module in sys.modules.items() if name.startswith("jaxrobust")]:
        for name in dir(module):
            if id(value := getattr(module, name)) in wrapped:
                setattr(module, name, wrapped[id(value)])
