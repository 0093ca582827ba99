"""Takes the JSON schema of a Pydantic class, with the limits that Pydantic's own leaves out.

That schema says nothing of a `dict[int, str]`'s keys, or of the digits in a `Decimal`'s string.
This package does not import Pydantic, so the generator's base class comes from the model itself.
"""

import inspect
from typing import Any


def schema_of(model: Any) -> Any:
    method = model.model_json_schema
    parameter = inspect.signature(method).parameters.get("schema_generator")
    if parameter is None or not isinstance(parameter.default, type):
        return method()
    return method(schema_generator=type("Generator", (_Limits, parameter.default), {}))


class _Limits:
    """Overrides methods of `GenerateJsonSchema`. Each takes one of pydantic-core's schemas."""

    def dict_schema(self: Any, schema: Any) -> Any:
        result = super().dict_schema(schema)  # pyright: ignore[reportAttributeAccessIssue]
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        branches = [self.resolve_ref_schema(each) for each in keys.get("anyOf", [keys])]
        if scalars := [b for b in branches if b.get("type") in ("integer", "number", "boolean")]:
            strings = [each for each in branches if each.get("type") == "string"]
            result["propertyNames"] = {"anyOf": [{"contentSchema": {"anyOf": scalars}}, *strings]}
        return result

    def decimal_schema(self: Any, schema: Any) -> Any:
        result = super().decimal_schema(schema)  # pyright: ignore[reportAttributeAccessIssue]
        numbers = [each for each in result.get("anyOf", ()) if each.get("type") == "number"]
        number = numbers[0] if numbers else {"type": "number"}
        places, digits = schema.get("decimal_places"), schema.get("max_digits")
        if places is None and digits is not None:  # the point may stand anywhere
            splits = (schema | {"decimal_places": n} for n in range(min(digits, 15) + 1))
            return {"anyOf": [self.decimal_schema(split) for split in splits]}
        if places is not None:
            number = {"allOf": [number], "multipleOf": float(f"1e-{places}")}
        if digits is not None:
            limit = 10 ** max(digits - places, 0)
            number |= {"exclusiveMinimum": -limit, "exclusiveMaximum": limit}
        return {"anyOf": [number, {"type": "string", "contentSchema": number}]}

    def datetime_schema(self: Any, schema: Any) -> Any:
        result = super().datetime_schema(schema)  # pyright: ignore[reportAttributeAccessIssue]
        is_naive = schema.get("tz_constraint") == "naive"
        return result | {"format": "date-time-local"} if is_naive else result
