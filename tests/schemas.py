"""Seeded random JSON schemas, awkward ones included, and Pydantic models of every usual kind."""

import datetime
import decimal
import enum
import ipaddress
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
from pydantic import BaseModel, Field

NAMES = ["a", "b", "ab", 'q"\\', "é", ""]
VALUES = [None, True, 0, 1, 1.5, -7, 2**70, "", "a", 'é"\n', [], [1], {"a": 1}, {}]
PATTERNS = ["^a+$", "b", "^[a-c]{2,4}", r"\d$", r'^["\\\n]+$', r"^\S\W?\D$", "^(?!a).$", "^a|b$"]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]
BOUNDS = [0, 1, -1, 3, 10, -25, 0.5, -0.25, 0.1, 99.99, 1e-3, 1e18]


def _multiple_of(validator, step, value, _):
    with decimal.localcontext(prec=400):
        if validator.is_type(value, "number") and Decimal(str(value)) % Decimal(str(step)):
            yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


# jsonschema, with decimal arithmetic.
validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"multipleOf": _multiple_of}
)


def random_schema(rng, depth=2):
    """A few keywords, mostly of one type, with or without that `type` beside them."""

    def inner():
        return random_schema(rng, depth - 1) if depth else rng.choice([{}, True, {"type": "null"}])

    def some(values, most=3):
        return rng.sample(values, rng.randint(1, most))

    def count():
        return rng.randint(0, 3)

    def branches():
        return [inner() for _ in range(rng.randint(1, 3))]

    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    number = dict.fromkeys(bounds, lambda: rng.choice(BOUNDS))
    number["multipleOf"] = lambda: rng.choice([2, 3, 7, 0.5, 0.25, 1.5, 0.1])
    makers = {
        "object": {
            "properties": lambda: {name: inner() for name in some(NAMES)},
            "required": lambda: some(NAMES, 2),
            "additionalProperties": lambda: rng.choice([False, inner()]),
            "patternProperties": lambda: {pattern: inner() for pattern in some(PATTERNS, 2)},
            "propertyNames": lambda: rng.choice(
                [{"maxLength": 1}, {"enum": NAMES[:3]}, {"pattern": "^a"}]
            ),
            "minProperties": count,
            "maxProperties": count,
        },
        "array": {"items": inner, "prefixItems": branches, "minItems": count, "maxItems": count}
        | {"uniqueItems": lambda: True},
        "string": {
            "minLength": lambda: rng.choice([0, 1, 3, 12]),
            "maxLength": lambda: rng.choice([0, 2, 5, 12, 40, 260]),
            "pattern": lambda: rng.choice(PATTERNS),
            "format": lambda: rng.choice(["date", "ipv4", "hostname", "unheard-of"]),
        },
        "number": number,
        "integer": number,
    }
    anywhere = {
        **dict.fromkeys(["anyOf", "oneOf", "allOf"], branches),
        "enum": lambda: some(VALUES, 5),
        "const": lambda: rng.choice(VALUES),
        "type": lambda: some(TYPES),
        "$ref": lambda: "#",
        rng.choice(["not", "contains"]): inner,
        **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], inner),
        "dependentRequired": lambda: {rng.choice(NAMES): some(NAMES, 2)},
        "dependentSchemas": lambda: {rng.choice(NAMES): inner()},
    }
    kind = rng.choice([*TYPES, "object", "object", "array"])
    schema = {"type": kind} if rng.random() < 0.7 else {}
    schema |= {key: make() for key, make in makers.get(kind, {}).items() if rng.random() < 0.4}
    return schema | {key: make() for key, make in anywhere.items() if rng.random() < 0.06}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = Field(1, gt=0, lt=99.5)


class Tree(BaseModel):
    label: str = Field(min_length=1, max_length=12, description="A name")
    children: list["Tree"] = Field([], max_length=2)


class Kitchen(BaseModel, extra="allow"):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    tree: Tree | None
    counts: dict[Colour, pydantic.PositiveInt]
    pair: tuple[int, bool]
    code: str = Field(pattern=r"^[A-Z]{2}-\d+$", max_length=8)
    even: int = Field(multiple_of=2, ge=3)
    anything: Any = None


class Formats(BaseModel, extra="forbid"):
    url: pydantic.HttpUrl
    day: datetime.date
    moment: datetime.datetime
    time: datetime.time
    span: datetime.timedelta
    key: uuid.UUID
    key4: pydantic.UUID4
    v4: ipaddress.IPv4Address
    v6: ipaddress.IPv6Address
    # The pattern that Pydantic 2.12 writes for a Decimal.
    price: Annotated[
        Decimal,
        pydantic.WithJsonSchema({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}),
    ]
