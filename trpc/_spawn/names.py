"""Functions and classes by their importable names, between a parent and its own child.

The main script is the hard case: it has no name to import, and its guard must hold in the child.
So the parent says where the script is, and the child runs it as multiprocessing would.
"""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any

# The script's `__name__` in a child. With multiprocessing's own name for it, that library's
# processes can find what the script defines.
CHILD_MAIN = "__mp_main__"
is_importing_main = False

MainScript = dict[str, str | None]


def _main_namespace() -> Mapping[str, Any]:
    registered = vars(sys.modules["__main__"])
    # No frame is kept: this one would then hold itself, and with it its callers' large arguments.
    namespaces = [frame.f_globals for frame, _ in traceback.walk_stack(inspect.currentframe())]
    mains = [namespace for namespace in namespaces if namespace.get("__name__") == "__main__"]
    # `python -m cProfile app.py` is itself the main module, and runs the script inside.
    return mains[0] if mains and mains[-1] is registered else registered


def main_script() -> MainScript:
    """Where the main script is. `module` is its name under `python -m`, or in an archive."""
    main = _main_namespace()
    path, spec = main.get("__file__"), main.get("__spec__")
    module = spec.name if spec is not None and spec.has_location else None
    can_be_read = path is not None and (module is not None or os.path.isfile(path))
    return {
        "path": os.path.abspath(path) if path and can_be_read else None,
        "module": module,
        "package": main.get("__package__"),
    }


def is_code(value: object) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value)


def name_of(code: Any) -> str:
    if isinstance(code, str):
        return code
    module, name = getattr(code, "__module__", None), getattr(code, "__qualname__", None)
    is_in_main = module in ("__main__", CHILD_MAIN)
    try:
        top, _, rest = str(name).partition(".")
        found = _main_namespace()[top] if is_in_main else getattr(sys.modules[str(module)], top)
        is_reachable = _walk(found, rest) == code
    except (KeyError, AttributeError):
        is_reachable = False
    if not is_reachable:
        raise TypeError(
            f"a child process cannot import {code!r}; use a class or function at the top level of "
            "a module, not a lambda, a partial or a local one, and give its arguments as args="
        )
    if not is_in_main:
        return f"{module}:{name}"
    if main_script()["path"] is None:
        raise TypeError(
            f"{name} was defined in an interactive session, where a child process cannot import "
            "it; move it into a module"
        )
    return f"__main__:{name}"


def resolve(name: str, main: MainScript | None = None) -> Any:
    """What `module:name` names. `main` is the parent's `main_script()`."""
    module, _, attribute = name.partition(":")
    if module != "__main__" or main is None:
        return _walk(importlib.import_module(module), attribute)
    if sys.modules["__main__"].__name__ != CHILD_MAIN:
        _import_main(main)
    script = sys.modules["__main__"]
    if attribute and not hasattr(script, attribute.partition(".")[0]):
        raise AttributeError(
            f"{main['path']} does not define {attribute!r} when a child imports it; define it "
            'outside `if __name__ == "__main__":`'
        )
    return _walk(script, attribute)


def resolve_middleware(name: str, main: MainScript | None = None) -> Any:
    found = resolve(name, main)
    return found() if inspect.isclass(found) else found


def _walk(module: Any, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), module) if path else module


def _import_main(main: MainScript) -> None:
    global is_importing_main
    path, spec = str(main["path"]), _spec_of(main)
    module = ModuleType(CHILD_MAIN)
    module.__file__, module.__package__, module.__spec__ = path, main["package"], spec
    loader: Any = spec.loader if spec else None
    if spec is not None:
        code = loader.get_code(spec.name)
    elif path.endswith(".pyc"):
        code = (loader := SourcelessFileLoader(CHILD_MAIN, path)).get_code(CHILD_MAIN)
    else:  # not `get_code`, which would leave a __pycache__ beside the script
        loader = SourceFileLoader(CHILD_MAIN, path)
        code = loader.source_to_code(loader.get_data(path), path)
    module.__loader__ = loader
    sys.modules[CHILD_MAIN] = sys.modules["__main__"] = module
    is_importing_main = True
    try:
        exec(code, vars(module))
    finally:
        is_importing_main = False
    _move_to_main(module)


def _spec_of(main: MainScript) -> ModuleSpec | None:
    if main["module"] == "__main__":  # of a folder or a zip file
        return PathFinder.find_spec("__main__", [os.path.dirname(str(main["path"]))])
    return None if main["module"] is None else importlib.util.find_spec(main["module"])


def _move_to_main(owner: object) -> None:
    """Let the script's classes and functions say `__main__`, as they do in the parent.

    A checkpoint that the child saves then loads in the plain script. And joblib, Dask and Ray send
    such code whole, where they would expect their workers to import any other module.
    """
    for value in list(vars(owner).values()):
        if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == CHILD_MAIN:
            value.__module__ = "__main__"
            _move_to_main(value)
