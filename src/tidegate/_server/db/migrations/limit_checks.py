"""Makes the database refuse a stored limit set that is out of bounds, whoever writes it.

This is part of version 0002, so its numbers are spelled out. New bounds need a new version.
"""

from alembic import op

_INTEGERS = {"limit": (1, 1_000_000_000), "window_ms": (1_000, 2_678_400_000), "cost": (1, 1_000)}
_CHOICES = {"algorithm": "'sliding', 'fixed'", "scope": "'key', 'tenant'"}
_MOST_LIMITS = 8


def add_limit_checks() -> None:
    connection = op.get_bind()
    for statement in _postgres() if connection.dialect.name == "postgresql" else _sqlite():
        connection.exec_driver_sql(statement)


def _postgres() -> list[str]:
    rules = ["jsonb_typeof(l->'id') = 'string' AND l->>'id' ~ '^[a-z0-9][a-z0-9._-]{0,63}$'"]
    rules += [f"l->>'{name}' IN ({choices})" for name, choices in _CHOICES.items()]
    rules += [
        f"CASE WHEN (l->'{name}')::text ~ '^[0-9]+$' "
        f"THEN (l->>'{name}')::numeric BETWEEN {least} AND {most} "
        f"ELSE {name == 'cost'} AND l->>'{name}' IS NULL END"
        for name, (least, most) in _INTEGERS.items()
    ]
    function = f"""
        CREATE FUNCTION tidegate_limit_sets_hold(document jsonb, path jsonpath, fewest integer)
        RETURNS boolean LANGUAGE sql IMMUTABLE STRICT AS $$
            SELECT NOT EXISTS (
                SELECT FROM jsonb_path_query(document, path) AS s
                WHERE CASE WHEN jsonb_typeof(s) <> 'array' THEN true ELSE (
                    SELECT count(*) NOT BETWEEN fewest AND {_MOST_LIMITS} OR count(*) <>
                        count(DISTINCT l->>'id') FILTER (WHERE {" AND ".join(rules)})
                    FROM jsonb_array_elements(s) AS l
                ) END
            )
        $$"""
    in_policy = ["default.limits", "default.workflows.*", "default.ip", "plans.*.limits"]
    in_policy += ["plans.*.workflows.*", "routes.*.limits", "routes.*.ip"]
    places = {
        "policies": [("document", f"$.{path}") for path in in_policy],
        "tenants": [("limits", "$"), ("workflows", "$.*")],
        "api_keys": [("limits", "$")],
    }
    return [function] + [
        f"ALTER TABLE {table} ADD CONSTRAINT ck_{table}_limit_sets CHECK ("
        + " AND ".join(
            f"tidegate_limit_sets_hold({column}::jsonb, '{path}', {int(not path.endswith('ip'))})"
            for column, path in sets
        )
        + ")"
        for table, sets in places.items()
    ]


def _sqlite() -> list[str]:
    def field(name: str) -> str:
        return f"json_extract(l.value, '$.{name}')"

    rules = [
        f"json_type(l.value, '$.id') = 'text' AND length({field('id')}) <= 64",
        f"{field('id')} GLOB '[a-z0-9]*' AND {field('id')} NOT GLOB '*[^a-z0-9._-]*'",
    ]
    rules += [f"{field(name)} IN ({choices})" for name, choices in _CHOICES.items()]
    rules += [
        f"CASE WHEN json_type(l.value, '$.{name}') = 'integer' "
        f"THEN {field(name)} BETWEEN {least} AND {most} "
        f"ELSE {name == 'cost'} AND {field(name)} IS NULL END"
        for name, (least, most) in _INTEGERS.items()
    ]
    own = "SELECT '' key, json_type(NEW.limits) type, NEW.limits value WHERE NEW.limits NOTNULL"
    layers = """(SELECT json_extract(NEW.document, '$.default') layer
        UNION ALL SELECT value FROM json_each(NEW.document, '$.plans')
        UNION ALL SELECT value FROM json_each(NEW.document, '$.routes'))"""
    sets = {
        "policies": f"SELECT key, type, value FROM {layers}, json_each(layer) "
        "WHERE key IN ('limits', 'ip') "
        f"UNION ALL SELECT key, type, value FROM {layers}, json_each(layer, '$.workflows')",
        "tenants": f"{own} UNION ALL SELECT key, type, value FROM json_each(NEW.workflows)",
        "api_keys": own,
    }
    # A CHECK can't hold a subquery here.
    return [
        f"""
        CREATE TRIGGER ck_{table}_limit_sets_{event.lower()} BEFORE {event} ON {table}
        WHEN EXISTS (
            SELECT 1 FROM ({found}) AS s WHERE CASE WHEN s.type <> 'array' THEN true ELSE
                json_array_length(s.value) NOT BETWEEN (s.key IS NOT 'ip') AND {_MOST_LIMITS}
                OR json_array_length(s.value) <> (
                    SELECT count(DISTINCT {field("id")}) FROM json_each(s.value) AS l
                    WHERE CASE WHEN l.type = 'object' THEN {" AND ".join(rules)} END
                ) END
        )
        BEGIN SELECT RAISE(ABORT, 'ck_{table}_limit_sets: a limit set is out of bounds'); END"""
        for table, found in sets.items()
        for event in ("INSERT", "UPDATE")
    ]
