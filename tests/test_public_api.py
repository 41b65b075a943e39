"""Whatever is public is frozen, and public_api/ lists it.

After a change that is meant, rewrite the listings with `python -m tests.test_public_api`.
"""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

LISTINGS = Path(__file__).parent / "public_api"
FRAMEWORK = ["trpc", "trpc.testing", "trpc.otel", "trpc.nvtx", "trpc.prometheus"]
WORKER = [
    "trpc.ray",
    "gpu_worker",
    "gpu_worker.engines",
    "gpu_worker.http",
    "gpu_worker.ray",
    "gpu_worker.testing",
]
PROTOCOL_METHODS = {
    *("__init__", "__call__", "__getitem__", "__await__"),
    *("__iter__", "__next__", "__enter__", "__exit__"),
    *("__aiter__", "__anext__", "__aenter__", "__aexit__"),
}
# Users are handed these and never make one, so their constructors may change.
HANDED_OUT = {
    *("BlockingCallBuilder", "CallContext", "Client", "ClientConnection", "Peer", "Request"),
    *("Batched", "Member", "Members", "Operation", "Router", "Server", "Spawned", "Stream"),
}


class Shown(str):
    __repr__ = str.__str__


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] in ("trpc", "gpu_worker")


def type_text(annotation):
    """Without the modules, which are private, and the spellings that differ between Pythons."""
    if annotation is inspect.Parameter.empty:
        return annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    if typing.get_origin(annotation) is typing.Union:
        text = " | ".join(map(type_text, typing.get_args(annotation)))
    text = re.sub(r"ForwardRef\('(.*?)'\)", r"\1", text).replace("NoneType", "None")
    return Shown(re.sub(r"\b(\w+\.)+(?=\w)|[~+]", "", text.replace("*", "Unpack ")))


def signature_text(function):
    """With each option of `**options: Unpack[...]` as a keyword of its own."""
    signature = inspect.signature(function)
    parameters = []
    for parameter in signature.parameters.values():
        is_unpacked = typing.get_origin(parameter.annotation) is typing.Unpack
        if is_unpacked and parameter.kind is parameter.VAR_KEYWORD:
            options = typing.get_args(parameter.annotation)[0].__annotations__
            parameters += [
                inspect.Parameter(
                    name, parameter.KEYWORD_ONLY, default=Shown("..."), annotation=type_text(kind)
                )
                for name, kind in sorted(options.items())
                if name not in signature.parameters
            ]
        else:
            parameters.append(parameter.replace(annotation=type_text(parameter.annotation)))
    returns = type_text(signature.return_annotation)
    return str(signature.replace(parameters=parameters, return_annotation=returns))


def function_lines(name, function):
    has_body = function.__name__ != "<lambda>"
    for variant in typing.get_overloads(function) + [function] * has_body:
        if inspect.iscoroutinefunction(variant) or inspect.isasyncgenfunction(variant):
            kind = "async def"
        else:
            kind = "async with" if inspect.isasyncgenfunction(inspect.unwrap(variant)) else "def"
        yield f"{kind} {name}{signature_text(variant)}"


def class_lines(name, cls):
    bases = [base for base in cls.__mro__[1:-1] if base.__module__ in ("builtins", "trpc")]
    yield f"class {name}({', '.join(base.__name__ for base in bases)})"
    members = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        members |= vars(base)
    fields = {}
    if dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"):
        fields = inspect.signature(cls).parameters
    if fields or cls.__name__ in HANDED_OUT:
        members.pop("__init__", None)
    for field in fields.values():
        yield f"    {field.replace(annotation=type_text(field.annotation))}"
    for member_name, member in sorted(members.items()):
        if member_name in fields or (member_name[0] == "_" and member_name not in PROTOCOL_METHODS):
            continue
        member = getattr(member, "__func__", member)
        if isinstance(member, property):
            returns = type_text(inspect.signature(member.fget).return_annotation)
            yield f"    property {member_name}: {returns}"
        elif not inspect.isfunction(member):
            if member is not None:
                yield f"    attribute {member_name}"
        elif is_ours(member) or member.__name__ == "_overload_dummy":
            # Only its name leads to the overloads of a method that has no body.
            named = lambda: None  # noqa: E731
            named.__module__, named.__qualname__ = cls.__module__, f"{cls.__name__}.{member_name}"
            for line in function_lines(member_name, member if is_ours(member) else named):
                yield f"    {line}"


def listing(module_name):
    module = importlib.import_module(module_name)
    lines = []
    for name in sorted(module.__all__):
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            lines.append(f"module {name}")
        elif inspect.isclass(thing):
            lines += class_lines(name, thing)
        elif inspect.isfunction(thing):
            lines += function_lines(name, thing)
        else:
            lines.append(f"{name} = {type_text(thing)}")
    if module_name == "trpc":
        # Users never write this class's name, but they do write those of its verbs.
        lines += class_lines("<a call of an RPCClient>", module.RPCClient._call_type)
    return "\n".join(lines) + "\n"


def loaded_by(statement):
    source = f"{statement}\nimport sys\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", source], text=True).split())


@pytest.mark.parametrize(
    "name", FRAMEWORK + [pytest.param(name, marks=pytest.mark.worker) for name in WORKER]
)
def test_public_names_and_signatures_are_as_listed(name):
    assert listing(name) == (LISTINGS / f"{name}.txt").read_text(), __doc__


def test_every_other_module_is_private():
    root = Path(__file__).parents[1]
    public = {
        f"{package}.{path.stem}"
        for package in ("trpc", "gpu_worker")
        for path in (root / package).glob("[!_.]*")
        if path.suffix == ".py" or path.is_dir()
    }
    assert public | {"trpc", "gpu_worker"} == {*FRAMEWORK, *WORKER}


def test_trpc_and_its_command_load_no_extra():
    extras = {"torch", "numpy", "opentelemetry", "nvtx", "rich", "gpu_worker"}
    assert loaded_by("import trpc, trpc._cli") & extras == set()


def test_gpu_worker_loads_no_torch():
    assert loaded_by("import gpu_worker") & {"torch", "transformers", "ray"} == set()


if __name__ == "__main__":
    LISTINGS.mkdir(exist_ok=True)
    for name in FRAMEWORK + WORKER:
        (LISTINGS / f"{name}.txt").write_text(listing(name))
