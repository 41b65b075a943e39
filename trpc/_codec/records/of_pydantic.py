"""pydantic's models and dataclasses."""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..attributes import parts_of
from ..tags import step
from . import defaults
from .checks import ANYTHING, Check
from .defaults import OPAQUE, Default, is_same
from .of_stdlib import ObjectRecord, set_later
from .pydantic_checks import UNCHECKED, Checker, Schema, unwrapped
from .record import ATTRIBUTE, ITEMS, UNSET, Record, Refused

_set = object.__setattr__
_USE_A_PROPERTY = "make each private attribute a functools.cached_property, or a field"


class _Description:
    """What a class's core schema says: its fields' checks and defaults, and its validators."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        schema = _schema_of(cls)
        self._definitions = schema.get("definitions", [])
        own = [part for part in _dicts_in(schema) if _describes(unwrapped(part), cls)]
        if not own:
            raise Refused("its core schema does not describe its fields")
        self.after_validators = [part for part in own[::-1] if _is_after_validator(part, cls)]
        schema = unwrapped(own[0])
        self._config = schema.get("config", {})
        self._checker = Checker(self._definitions, self._config)
        if schema.get("root_model"):
            self._fields, self.extra = {"root": schema["schema"]}, ANYTHING
        else:
            while schema["type"] not in ("model-fields", "dataclass-args"):
                schema = schema["schema"]
            fields = schema["fields"]
            named = fields.items() if type(fields) is dict else [(f["name"], f) for f in fields]
            self._fields = {name: field["schema"] for name, field in named}
            self.extra = self._checker.check_for(schema.get("extras_schema"))

    def checks(self, names: Any) -> list[tuple[str, Check]]:
        made = [(name, self._checker.check_for(self._fields.get(name))) for name in names]
        return [(name, check) for name, check in made if check not in (ANYTHING, UNCHECKED)]

    def default_of(self, name: str) -> Default | None:
        field = self._cls.__pydantic_fields__.get(name)
        if field is None or field.is_required():
            return None

        def make(earlier: dict[str, Any]) -> Any:
            return field.get_default(call_default_factory=True, validated_data=earlier)

        is_validated = field.validate_default
        if self._config.get("validate_default") if is_validated is None else is_validated:
            # The sender never had this value, so it is converted here for the first time.
            validate = self.validator(self._fields[name])
            return Default(lambda earlier: validate(make(earlier)))
        if field.default_factory is None:
            return Default(make, field.default)
        return defaults.made_by(field.default_factory)._replace(make=make)

    def validator(self, schema: Schema) -> Callable[[Any], Any]:
        whole = {"type": "definitions", "schema": schema, "definitions": self._definitions}
        validator = sys.modules["pydantic_core"].SchemaValidator(whole, self._config)
        return validator.validate_python  # type: ignore[no-any-return]

    def error(self, name: str, problem: str) -> Exception:
        core = sys.modules["pydantic_core"]
        kind = core.PydanticCustomError("invalid_field", "{problem}", {"problem": problem})
        details = [{"type": kind, "loc": (name,), "input": None}]
        error: Exception = core.ValidationError.from_exception_data(
            self._cls.__name__, details, hide_input=True
        )
        return error


def _schema_of(cls: Any) -> Schema:
    try:
        # One that was defined before the classes that it names is completed by this first use.
        schema = dict(cls.__pydantic_core_schema__)
    except Exception as error:
        raise Refused(f"pydantic cannot validate it: {str(error).splitlines()[0]}") from error
    imports = sys.modules["pydantic._internal._validators"].import_string
    if any(part.get("function") is imports for part in _dicts_in(schema)):
        raise Refused("it has an ImportString, and nothing is imported on a peer's word")
    return schema


def _dicts_in(schema: Schema) -> Iterator[Schema]:
    """Each before those that it holds."""
    pending: list[Any] = [schema]
    seen = set()
    while pending:
        if type(part := pending.pop()) in (dict, list, tuple) and id(part) not in seen:
            seen.add(id(part))
            pending.extend(part.values() if type(part) is dict else part)
            if type(part) is dict:
                yield part


def _is_after_validator(schema: Schema, cls: Any) -> bool:
    """As opposed to the validator of a field that holds another instance of the class."""
    functions = [each.func for each in cls.__pydantic_decorators__.model_validators.values()]
    return schema["type"] == "function-after" and schema["function"]["function"] in functions


def _describes(schema: Schema, cls: type) -> bool:
    return schema.get("cls") is cls and schema.get("type") in ("model", "dataclass")


class PydanticDataclassRecord(ObjectRecord):
    def __init__(self, cls: Any) -> None:
        self._description = description = _Description(cls)
        names = [field.name for field in dataclasses.fields(cls)]
        super().__init__(cls, {name: description.default_of(name) for name in names})
        self._checks = description.checks(names)
        self.may_be_unset = set_later(self, dataclasses.fields(cls))

    def build(self, fields: dict[str, Any], values: dict[str, Any]) -> Any:
        checks = self._checks
        if self.may_be_unset:
            checks = [check for check in checks if check[0] in fields]
        if found := self.find_problem(checks, fields):
            raise self._description.error(*found)
        return super().build(fields, values)

    def decode_all(self, rows: Sequence[Any]) -> list[Any] | None:
        return None


class ModelRecord(Record):
    marks = frozenset({UNSET})

    def __init__(self, cls: Any) -> None:
        self._description = description = _Description(cls)
        super().__init__(cls, {name: description.default_of(name) for name in cls.model_fields})
        self.not_attributes.update(cls.__private_attributes__)
        self._checks = description.checks(self.names)
        self._extra = cls.model_config.get("extra")
        self._is_root = cls.__pydantic_root_model__
        self.needs_finishing = bool(cls.__private_attributes__)
        self._hooks = [*self._hooks_of_private_attributes()] if self.needs_finishing else []
        validators = cls.__pydantic_decorators__.model_validators.values()
        self._needs_twin = self.needs_finishing and (
            cls.__pydantic_custom_init__ or any(each.info.mode == "wrap" for each in validators)
        )
        self.runs_code = bool(self._hooks) or self._needs_twin

    def encode(self, instance: Any) -> dict[str, Any]:
        values: dict[str, Any] = instance.__dict__.copy()
        if values.keys() != self.names:
            values = super().encode(instance)
        if extra := instance.__pydantic_extra__:
            for name in extra:
                if name in values or name in (UNSET, ITEMS) or str(name).startswith(ATTRIBUTE):
                    raise TypeError(f"an extra field cannot be called {name!r}")
            values |= extra
        # A handler may rely on `exclude_unset`, as for a partial update.
        were_set = instance.__pydantic_fields_set__
        if not were_set.issuperset(self.names):
            values[UNSET] = [name for name in self.names if name not in were_set]
        return values

    def read_fields(self, instance: Any) -> dict[str, Any]:
        return {name: instance.__dict__[name] for name in self.names}

    def is_default(self, name: str, value: Any, values: dict[str, Any]) -> bool:
        # What a factory made, such as an id, is still the default if nothing can have changed it.
        is_untouched = name in values.get(UNSET, ()) and isinstance(value, Hashable)
        default = self.fields[name]
        if is_untouched and default is not None and default.value is OPAQUE:
            return True
        return super().is_default(name, value, values)

    def build(self, fields: dict[str, Any], values: dict[str, Any]) -> Any:
        if found := self.find_problem(self._checks, fields):
            raise self._description.error(*found)
        were_set = {*fields}
        if fields is not values:
            were_set.intersection_update(values)
            if type(unset := values.get(UNSET)) is list:
                were_set.difference_update(unset)
        model = object.__new__(self.cls)
        _set(model, "__dict__", fields)
        _set(model, "__pydantic_fields_set__", were_set)
        if not self._is_root:
            _set(model, "__pydantic_extra__", {} if self._extra == "allow" else None)
            _set(model, "__pydantic_private__", None)
        return model

    def admit_attribute(self, name: str) -> bool:
        # `dict(model)` gives a public attribute as if it were a field.
        if self._extra == "forbid" and not name.startswith("_"):
            return name in self.attributes.assigned and super().admit_attribute(name)
        return super().admit_attribute(name)

    def take_unknown(self, instance: Any, unknown: dict[Any, Any]) -> bool:
        if self._extra != "allow":
            return False
        for name, value in unknown.items():
            if (problem := self._description.extra.test(value, {})) is not None:
                raise self._description.error(name, problem)
        instance.__pydantic_extra__.update(unknown)
        instance.__pydantic_fields_set__.update(unknown)
        return True

    def finish(self, instance: Any, values: dict[str, Any]) -> None:
        _reset_private(instance)
        if self._needs_twin:
            self._take_private_of_twin(instance)
        elif self._hooks:
            self._run_hooks(instance)

    def _hooks_of_private_attributes(self) -> Iterator[Callable[[Any], Any]]:
        construction = sys.modules["pydantic._internal._model_construction"]
        if self.cls.model_post_init is not construction.init_private_attributes:
            yield lambda model: model.model_post_init(None)
        for schema in self._description.after_validators:
            alone = {"type": schema["type"], "function": schema["function"]}
            yield self._description.validator({**alone, "schema": {"type": "any"}})

    def _run_hooks(self, model: Any) -> None:
        """Hooks are where private attributes get their values. They may change nothing else."""
        held, were_set = self.attributes.read(model), {*model.__pydantic_fields_set__}
        private = _NotingWrites(model.__pydantic_private__)
        _set(model, "__pydantic_private__", private)
        before, private_before = _fingerprint(held), _fingerprint({**private})
        with _unchanged_in_place([held, model.__pydantic_extra__]):
            for hook in self._hooks:
                hook(model)
        _set(model, "__pydantic_fields_set__", were_set)
        _set(model, "__pydantic_private__", {**model.__pydantic_private__})
        if _fingerprint(now := self.attributes.read(model)) != before:
            if private.was_written or _fingerprint(model.__pydantic_private__) != private_before:
                self._refuse_if_changed(held, now)
            _set(model, "__dict__", held)

    def _take_private_of_twin(self, model: Any) -> None:
        """`__init__` and a wrap validator can run only as a whole, so they make a second model."""
        fields = self.read_fields(model) | (model.__pydantic_extra__ or {})
        given = fields["root"] if self._is_root else self._arguments_for(model, fields)
        with _unchanged_in_place(fields):
            try:
                twin = self.cls.model_validate(given, by_name=True)
            except Exception as error:
                raise TypeError(
                    "its __init__ or its wrap validator, which may set its private attributes, "
                    f"raised {type(error).__name__} when given its fields; {_USE_A_PROPERTY}"
                ) from error
        if not is_same(twin.__pydantic_private__, model.__pydantic_private__):
            twins = self.read_fields(twin) | (twin.__pydantic_extra__ or {})
            self._refuse_if_changed(fields, twins)
            # A private attribute may refer to the twin, as a bound method does.
            _set(twin, "__dict__", model.__dict__)
            _set(model, "__pydantic_private__", twin.__pydantic_private__)

    def _arguments_for(self, model: Any, fields: dict[str, Any]) -> dict[str, Any]:
        arguments = {}
        for name, value in fields.items():
            default, is_set = self.fields.get(name), name in model.__pydantic_fields_set__
            if is_set or default is None or not is_same(value, default.value):
                # pydantic forgets `by_name` inside an `__init__` or a wrap validator.
                alias = getattr(self.cls.model_fields.get(name), "validation_alias", None)
                is_aliased = type(alias) is str and self.cls.model_config.get(
                    "validate_by_alias", True
                )
                arguments[str(alias) if is_aliased else name] = value
        return arguments

    def _refuse_if_changed(self, sent: dict[str, Any], now: dict[str, Any]) -> None:
        for name in [*self.names, *sent]:
            if not is_same(sent[name], now.get(name)):
                private = ", ".join(self.cls.__private_attributes__)
                raise TypeError(
                    f"the code that sets its private attributes ({private}) would change the "
                    f"field {step(name)[1:-1]} a second time; {_USE_A_PROPERTY}"
                )


class _NotingWrites(dict[str, Any]):
    was_written = False

    def __setitem__(self, name: str, value: Any) -> None:
        self.was_written = True
        super().__setitem__(name, value)


@contextmanager
def _unchanged_in_place(state: Any) -> Iterator[None]:
    before = _fingerprint(state)
    yield
    if _fingerprint(state) != before:
        raise TypeError(
            "a hook that it runs for its private attributes has changed a field in place; "
            "have the hook assign a new value"
        )


def _reset_private(model: Any) -> None:
    _set(model, "__pydantic_private__", None)
    sys.modules["pydantic._internal._model_construction"].init_private_attributes(model, None)


def _fingerprint(value: Any) -> list[Any]:
    """Equal before and after a hook, unless the hook has changed some part of the value."""
    marks: list[Any] = []
    for part in parts_of(value):
        if isinstance(part, list | tuple | dict | set | frozenset | deque):
            marks.append((type(part), len(part)))
        elif hasattr(type(part), "tobytes") or type(part) is bytearray:
            marks.append(hash(bytes(part) if type(part) is bytearray else part.tobytes()))
        elif hasattr(type(part), "_version"):  # torch counts the writes to a tensor
            marks.append((id(part), part.is_inference() or part._version))
        else:
            marks.append((type(part), part if isinstance(part, Hashable) else None))
    return marks
