"""Random JSON schemas."""


def random_schema(draw, depth=2):
    low = draw.randint(-50, 50)
    leaves = [
        {"type": "boolean"},
        {"type": ["null", "boolean"]},
        {"type": "integer", "minimum": low, "maximum": low + draw.randint(0, 500)},
        {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": draw.randint(2, 9)},
        {"type": "number", "exclusiveMinimum": low, "maximum": low + 2.5},
        {"type": "string", "minLength": 1, "maxLength": draw.randint(1, 6)},
        {"type": "string", "pattern": "^[a-f]{2}-[0-9]{1,3}$"},
        {"enum": draw.sample(["red", 'a "b"', "né", "日本", 3, None, [1], {"k": 2}], 3)},
    ]
    if not depth or draw.random() < 0.2:
        return draw.choice(leaves)
    parts = [random_schema(draw, depth - 1) for _ in range(draw.randint(1, 3))]
    names = draw.sample(["id", "name", "größe", "a b", "type"], len(parts))
    record = {
        "type": "object",
        "properties": dict(zip(names, parts, strict=True)),
        "required": names[: draw.randint(1, 3)],
        "additionalProperties": False,
    }
    array = {"type": "array", "items": parts[0], "minItems": draw.randint(0, 2), "maxItems": 3}
    return draw.choice([record, record, array, {"anyOf": parts}])
