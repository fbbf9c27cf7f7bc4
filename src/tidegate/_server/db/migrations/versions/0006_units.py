"""Usage by unit and by shadow limit, and checks that let the new kinds of limit be stored.

The checks bound a limit's numbers but don't list the algorithms, so a new one needs no migration.
"""

import sqlalchemy as sa
from alembic import op

from tidegate._server.db.migrations.columns import index, required

revision = "0006"
down_revision = "0005"

_LARGEST_WITH_NO_UNIT, _LARGEST = 1_000_000_000, 10**15 - 1
_MOST_LIMITS, _MOST_OF_A_KIND = 32, 8
_TABLES = ("policies", "tenants", "api_keys")


def upgrade() -> None:
    names = ("project_id", "env", "span", "tenant_id", "minute", "key_id", "route", "kind", "name")
    op.create_table(
        "usage_totals",
        *required(project_id=sa.Text, env=sa.Text, span=sa.Integer, tenant_id=sa.Text),
        *required(minute=sa.BigInteger, key_id=sa.Text, route=sa.Text),
        *required(kind=sa.Text, name=sa.Text, total=sa.BigInteger),
        sa.PrimaryKeyConstraint(*names, name="pk_usage_totals"),
        sqlite_with_rowid=False,
    )
    index("usage_totals", "span", "minute")
    connection = op.get_bind()
    for statement in _postgres() if connection.dialect.name == "postgresql" else _sqlite():
        connection.exec_driver_sql(statement)


def _number_rules(text: str, integer: str) -> list[str]:
    """Returns the rules on a limit's numbers.

    `text` and `integer` are SQL with a `{}` for a field's name. Each gives null if the field is
    missing, and `integer` also if it has another type.
    """

    def within(name: str, least: int, most: object) -> str:
        return f"coalesce({integer.format(name)} BETWEEN {least} AND {most}, false)"

    def lacks(name: str) -> str:
        return f"{text.format(name)} IS NULL"

    is_small = f"{lacks('unit')} AND {lacks('period')}"
    largest = f"CASE WHEN {is_small} THEN {_LARGEST_WITH_NO_UNIT} ELSE {_LARGEST} END"
    has_window = f"{text.format('algorithm')} IN ('sliding', 'fixed', 'bucket')"
    needs_no_window = f"{lacks('window_ms')} AND NOT {has_window}"
    return [
        within("limit", 1, largest),
        f"({within('burst', 1, largest)} OR {lacks('burst')})",
        f"({within('cost', 1, 1_000)} OR {lacks('cost')})",
        f"({within('window_ms', 1_000, 2_678_400_000)} OR {needs_no_window})",
        f"{text.format('scope')} IN ('key', 'tenant')",
    ]


def _postgres() -> list[str]:
    text = "(l->>'{0}')"
    integer = "CASE WHEN (l->'{0}')::text ~ '^[0-9]+$' THEN (l->>'{0}')::numeric END"
    rules = [
        "jsonb_typeof(l->'id') = 'string' AND l->>'id' ~ '^[a-z0-9][a-z0-9._-]{0,63}$'",
        "jsonb_typeof(l->'algorithm') = 'string' AND l->>'algorithm' ~ '^[a-z]+$'",
        "(l->>'unit' IS NULL OR l->>'unit' ~ '^[a-z][a-z0-9_-]{0,23}$')",
        *_number_rules(text, integer),
    ]
    # The tables' constraints go on calling this function, and every stored row meets its new rules.
    return [
        f"""
        CREATE OR REPLACE FUNCTION
            tidegate_limit_sets_hold(document jsonb, path jsonpath, fewest integer)
        RETURNS boolean LANGUAGE sql IMMUTABLE STRICT AS $$
            SELECT NOT EXISTS (
                SELECT FROM jsonb_path_query(document, path) AS s
                WHERE CASE WHEN jsonb_typeof(s) <> 'array' THEN s <> '"unlimited"' ELSE (
                    SELECT count(*) NOT BETWEEN fewest AND {_MOST_LIMITS} OR count(*) <>
                        count(DISTINCT l->>'id') FILTER (WHERE {" AND ".join(rules)})
                    FROM jsonb_array_elements(s) AS l
                ) OR EXISTS (
                    SELECT FROM jsonb_array_elements(s) AS l
                    GROUP BY l->>'unit', l->>'algorithm' = 'concurrent'
                    HAVING count(*) > {_MOST_OF_A_KIND}
                ) END
            )
        $$"""
    ]


def _sqlite() -> list[str]:
    text = "json_extract(l.value, '$.{0}')"
    integer = f"CASE WHEN json_type(l.value, '$.{{0}}') = 'integer' THEN {text} END"

    def spelled(name: str, first: str, others: str, longest: int) -> str:
        field = text.format(name)
        return (
            f"json_type(l.value, '$.{name}') = 'text' AND length({field}) <= {longest} "
            f"AND {field} GLOB '[{first}]*' AND {field} NOT GLOB '*[^{others}]*'"
        )

    rules = [
        spelled("id", "a-z0-9", "a-z0-9._-", 64),
        spelled("algorithm", "a-z", "a-z", 64),
        f"({text.format('unit')} IS NULL OR {spelled('unit', 'a-z', 'a-z0-9_-', 24)})",
        *_number_rules(text, integer),
    ]
    own = """SELECT '' key, json_type(NEW.limits) type, json_extract(NEW.limits, '$') value
        WHERE NEW.limits NOTNULL"""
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
    breaks_a_rule = f"""
        CASE WHEN s.type <> 'array' THEN s.value IS NOT 'unlimited'
        WHEN json_array_length(s.value) NOT BETWEEN (s.key IS NOT 'ip') AND {_MOST_LIMITS} THEN true
        WHEN json_array_length(s.value) <> (
            SELECT count(DISTINCT {text.format("id")}) FROM json_each(s.value) AS l
            WHERE CASE WHEN l.type = 'object' THEN {" AND ".join(rules)} END
        ) THEN true
        ELSE EXISTS (
            SELECT 1 FROM json_each(s.value) AS l
            GROUP BY {text.format("unit")}, {text.format("algorithm")} = 'concurrent'
            HAVING count(*) > {_MOST_OF_A_KIND}
        ) END"""
    statements = []
    for table in _TABLES:
        for event in ("INSERT", "UPDATE"):
            trigger = f"ck_{table}_limit_sets_{event.lower()}"
            statements += [
                f"DROP TRIGGER {trigger}",
                f"""
                CREATE TRIGGER {trigger} BEFORE {event} ON {table}
                WHEN EXISTS (SELECT 1 FROM ({sets[table]}) AS s WHERE {breaks_a_rule})
                BEGIN SELECT RAISE(ABORT, 'ck_{table}_limit_sets: a limit set is out of bounds');
                END""",
            ]
    return statements
