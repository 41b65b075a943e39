"""Checks made from the core schema with which pydantic describes a class's fields."""

import datetime as dt
import decimal
import functools
import sys
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from ..standard import MOST_BITS
from . import checks
from .checks import ANYTHING, Check

Schema = dict[str, Any]

_LEAVES = {
    "none": checks.NONE,
    "bool": checks.instance_of(bool),
    "int": checks.INT,
    "float": checks.FLOAT,
    "complex": checks.instance_of(complex, float, int, but_not=bool),
    "decimal": checks.instance_of(decimal.Decimal),
    "str": checks.instance_of(str),
    "bytes": checks.instance_of(bytes),
    "date": checks.instance_of(dt.date, but_not=dt.datetime),
    "time": checks.instance_of(dt.time),
    "datetime": checks.instance_of(dt.datetime),
    "timedelta": checks.instance_of(dt.timedelta),
    "uuid": checks.instance_of(uuid.UUID),
}
_COLLECTIONS = {"list": list, "set": set, "frozenset": frozenset}
_NO_CONSTRAINTS = {"type", "strict", "ref", "metadata", "serialization", "microseconds_precision"}
_CONSTRAINTS_IN_CONFIG = {
    "str": {"str_min_length", "str_max_length"},
    "float": {"allow_inf_nan"},
    "decimal": {"allow_inf_nan"},
}
# The functions with which pydantic itself applies a constraint that the core schema has no key for.
_CONSTRAINT_FUNCTIONS = {
    *(
        f"{bound}_than{equal}_validator"
        for bound in ("greater", "less")
        for equal in ("", "_or_equal")
    ),
    *("multiple_of_validator", "min_length_validator", "max_length_validator"),
    *("max_digits_validator", "decimal_places_validator", "forbid_inf_nan_check", "val_func"),
}
# What a validator function returns can be anything, so no constraint on top of one is checked.
UNCHECKED = Check(frozenset(), lambda value, memo: None)


class Checker:
    def __init__(self, definitions: Iterable[Schema], config: Schema) -> None:
        self._definitions = {schema["ref"]: schema for schema in definitions}
        self._config = config
        self._recursive = checks.Recursive()

    def check_for(self, schema: Schema | None) -> Check:
        of = self.check_for
        if schema is None:
            return ANYTHING
        match kind := schema["type"]:
            case "default" | "custom-error" | "json":
                return of(schema.get("schema"))
            case "definition-ref":
                name = schema["schema_ref"]
                return self._recursive.check_for(name, lambda: of(self._definitions[name]))
            case "lax-or-strict":
                return of(schema["strict_schema"])
            case "json-or-python":
                return of(schema["python_schema"])
            case "nullable":
                return self._union([schema["schema"], {"type": "none"}])
            case "union":
                return self._union(c[0] if type(c) is tuple else c for c in schema["choices"])
            case "tagged-union":
                return self._union(schema["choices"].values())
            case "chain":
                steps = [*map(of, schema["steps"])]
                return UNCHECKED if UNCHECKED in steps else checks.all_of(steps)
            case "literal":
                return checks.one_of(schema["expected"])
            case "missing-sentinel":
                return checks.one_of([sys.modules["pydantic_core"].MISSING])
            case "enum" | "is-instance" | "model" | "dataclass":
                return checks.instance_of(schema["cls"])
            case "callable" | "is-subclass":
                return checks.constrained(ANYTHING, self._by_pydantic(schema))
            case "generator":
                return checks.instance_of(Iterable)
            case "list" | "set" | "frozenset" | "tuple" | "dict":
                return self._container(schema, _COLLECTIONS.get(kind))
            case "typed-dict":
                return self._typed_dict(schema)
            case "call" if isinstance(schema["function"], type):  # a NamedTuple
                items = schema["arguments_schema"]["arguments_schema"]
                return checks.positional(
                    schema["function"], [self._item(i["schema"]) for i in items]
                )
            case "function-before" | "function-after" | "function-wrap" | "function-plain":
                return self._function(schema)
        return self._leaf(schema) if kind in _LEAVES else ANYTHING

    def _union(self, choices: Iterable[Schema]) -> Check:
        made = [*map(self.check_for, choices)]
        return UNCHECKED if UNCHECKED in made else checks.any_of(made)

    def _item(self, schema: Schema) -> Check:
        """Of a NamedTuple or a TypedDict, where a default need not pass either."""
        check = self.check_for(schema)
        if "default" in schema:
            return checks.any_of([check, checks.one_of([schema["default"]])])
        return check

    def _container(self, schema: Schema, kind: Any) -> Check:
        of, items = self.check_for, schema.get("items_schema")
        if schema["type"] == "dict":
            check = checks.mapping(of(schema.get("keys_schema")), of(schema.get("values_schema")))
        elif schema["type"] == "tuple":
            repeated = schema.get("variadic_item_index")
            check = checks.positional(tuple, [*map(of, items or ())], repeated)
        else:
            check = checks.collection(kind, of(items))
        return checks.sized(check, schema.get("min_length"), schema.get("max_length"))

    def _typed_dict(self, schema: Schema) -> Check:
        outer, self._config = self._config, schema.get("config", self._config)
        fields = {name: self._item(field["schema"]) for name, field in schema["fields"].items()}
        required = [name for name, field in schema["fields"].items() if field.get("required")]
        allows_extra = schema.get("extra_behavior") == "allow"
        other = self.check_for(schema.get("extras_schema")) if allows_extra else None
        self._config = outer
        return checks.typed_dict(fields, required, other)

    def _leaf(self, schema: Schema) -> Check:
        kind = schema["type"]
        in_config = _CONSTRAINTS_IN_CONFIG.get(kind, set()) & self._config.keys()
        if schema.keys() <= _NO_CONSTRAINTS and not in_config and kind != "decimal":
            return _LEAVES[kind]
        changes_case = any(
            schema.get(key, self._config.get(f"str_{key}")) for key in ("to_lower", "to_upper")
        )
        if changes_case and type(pattern := schema.get("pattern")) is str:
            schema = {**schema, "pattern": f"(?i){pattern}"}  # it matched before the change
        return checks.constrained(_LEAVES[kind], self._by_pydantic(schema))

    def _by_pydantic(self, schema: Schema, prepare: Any = None) -> Any:
        """pydantic's own test of a scalar's constraints. The value has the right type already."""
        core = sys.modules["pydantic_core"]
        validate = core.SchemaValidator(schema, self._config).validate_python

        def constraint(value: Any) -> str | None:
            try:
                validate(value if prepare is None else prepare(value), strict=False)
            except core.ValidationError as error:
                return str(error.errors(include_url=False, include_input=False)[0]["msg"])
            return None

        return constraint

    def _function(self, schema: Schema) -> Check:
        """Only pydantic's own functions are understood: they stand for types and constraints."""
        function, inner = schema["function"]["function"], schema.get("schema", {})
        bare = function.func if isinstance(function, functools.partial) else function
        module, name = getattr(bare, "__module__", None) or "", getattr(bare, "__name__", "")
        if (record := self._record_within(schema)) is not None:
            return record
        is_own = module.startswith(("pydantic._internal", "pydantic.networks"))
        takes_value = repr(function) == "operator.attrgetter('value')" or (
            is_own and name == "<lambda>"
        )
        if takes_value and inner.get("type") in ("enum", "literal"):  # use_enum_values
            members = inner.get("members") or inner["expected"]
            return checks.one_of([*members, *(getattr(m, "value", m) for m in members)])
        if module == "collections" and inner.get("type") == "dict":
            return self.check_for(inner)
        if module == "pydantic.types" and isinstance(function, type):  # such as SecretStr
            return checks.instance_of(function)
        if not is_own:
            return UNCHECKED
        if name in ("sequence_validator", "deque_validator"):
            return self._container(inner, Sequence)
        if name == "defaultdict_validator":
            return self.check_for(inner)
        if inner.get("type") in ("url", "multi-host-url"):
            networks = sys.modules["pydantic.networks"]
            urls = checks.instance_of(networks.AnyUrl, networks._BaseMultiHostUrl)
            return checks.constrained(urls, self._by_pydantic(inner, str))
        if name in _CONSTRAINT_FUNCTIONS and (check := self.check_for(inner)) is not UNCHECKED:
            constraint = self._by_pydantic({**schema, "schema": {"type": "any"}})
            return checks.constrained(checks.constrained(check, _is_short), constraint)
        return UNCHECKED

    def _record_within(self, schema: Schema) -> Check | None:
        """The validators of a nested model wrap its schema, but they are not the field's own."""
        inner = unwrapped(schema)
        if inner["type"] not in ("model", "dataclass"):
            return None
        decorators = getattr(inner["cls"], "__pydantic_decorators__", None)
        validators = decorators.model_validators.values() if decorators else ()
        is_the_models = any(schema["function"]["function"] == each.func for each in validators)
        return self.check_for(inner) if is_the_models else None


def unwrapped(schema: Schema) -> Schema:
    """The schema within all of its validator functions."""
    while str(schema.get("type")).startswith("function-") and "schema" in schema:
        schema = schema["schema"]
    return schema


def _is_short(value: Any) -> str | None:
    # Comparing an int with a Decimal takes time in the square of its length.
    is_long = isinstance(value, int) and value.bit_length() > MOST_BITS
    return f"expected at most {MOST_BITS} bits" if is_long else None
