"""The classes of attrs. Converters do not run on arrival, and validators do."""

import sys
from typing import Any

from . import defaults
from .defaults import Default
from .of_stdlib import ObjectRecord, set_later

_CACHED_HASH = "_attrs_cached_hash"


class AttrsRecord(ObjectRecord):
    def __init__(self, cls: Any) -> None:
        attr = sys.modules["attr"]
        fields = attr.fields(cls)
        super().__init__(cls, {field.name: self._default_of(field.default) for field in fields})
        self.may_be_unset = set_later(self, fields)
        self._validated = [field for field in fields if field.validator is not None]
        self._are_validators_off = attr.validators.get_disabled
        self.runs_code = bool(self._validated)
        # With cache_hash=True, __hash__ counts on __init__ to have set the cache.
        code = getattr(cls.__hash__, "__code__", None)
        self._caches_hash = _CACHED_HASH in getattr(code, "co_names", ())
        self._may_assign = not all(_is_attrs_own(field.validator) for field in self._validated)
        self.needs_finishing |= self.runs_code or self._caches_hash

    def _default_of(self, default: Any) -> Default | None:
        attr = sys.modules["attr"]
        if not isinstance(default, attr.Factory):
            return None if default is attr.NOTHING else defaults.constant(default)
        if not default.takes_self:
            return defaults.made_by(default.factory)
        return Default(lambda earlier: default.factory(self._partial(earlier)))

    def _partial(self, fields: dict[str, Any]) -> Any:
        """An instance as a factory sees it in `__init__`, with only the earlier fields set."""
        return self.build(dict.fromkeys(self.names) | fields, {})

    def finish(self, instance: Any, values: dict[str, Any]) -> None:
        if self._computed:
            super().finish(instance, values)
        if self._caches_hash:
            object.__setattr__(instance, _CACHED_HASH, None)
        if self._validated and not self._are_validators_off():
            fields = self.read_fields(instance) if self._may_assign else None
            for field in self._validated:
                if field.name in values or field.name not in self.may_be_unset:
                    field.validator(instance, field, getattr(instance, field.name))
            if fields:
                self.set_fields(instance, fields)


def _is_attrs_own(validator: Any) -> bool:
    """Whether it is one of `attrs.validators` that wraps no other, and so assigns to no field."""
    is_simple = not any("validator" in name for name in getattr(type(validator), "__slots__", ()))
    return type(validator).__module__ == "attr.validators" and is_simple
