"""psycopg 3: binary and text values, COPY, pipelines, server-side cursors and notifications."""

import os
import threading
from decimal import Decimal
from enum import Enum
from typing import Any

import psycopg
from psycopg.rows import TupleRow
from psycopg.types import TypeInfo
from psycopg.types.composite import CompositeInfo, register_composite
from psycopg.types.enum import EnumInfo, register_enum
from psycopg.types.json import Jsonb
from psycopg.types.numeric import Int4BinaryDumper, Int4BinaryLoader, IntLoader

Connection = psycopg.Connection[TupleRow]
URL = os.environ["DATABASE_URL"]
Mood = Enum("Mood", ["sad", "fine", "glad"])


def register_types(connection: Connection) -> Any:  # noqa: ANN401 - psycopg makes the class at run time.
    """Returns the class of parcels."""
    mood = EnumInfo.fetch(connection, "mood")
    quantity = TypeInfo.fetch(connection, "quantity")
    parcel = CompositeInfo.fetch(connection, "parcel")
    assert mood and quantity and parcel
    quantity_id = quantity.oid

    class QuantityDumper(Int4BinaryDumper):
        oid = quantity_id

    quantity.register(connection)
    connection.adapters.register_dumper(None, QuantityDumper)
    connection.adapters.register_loader(quantity.oid, IntLoader)
    connection.adapters.register_loader(quantity.oid, Int4BinaryLoader)
    register_enum(mood, connection, Mood)
    register_composite(parcel, connection)
    return parcel.python_type


def values(connection: Connection) -> None:
    parcel_class = register_types(connection)
    insert = """INSERT INTO orders (tenant_id, mood, moods, count, counts, parcel, parcels, total, details)
                VALUES (%b, %b, %b, %b, %t::int[], %b, %b, %b, %b) RETURNING *"""
    with connection.cursor(binary=True) as cursor:
        for tenant in range(1, 9):
            parcel = parcel_class(f"box {tenant}", Mood.glad, tenant, [Mood.sad, None])
            details = Jsonb({"gift": tenant % 2 == 0})
            row = [tenant, Mood.sad, list(Mood), tenant, [tenant, 0], parcel, [parcel], Decimal(tenant) / 4, details]
            print(cursor.execute(insert, row).fetchone())
    for binary in (True, False):
        print(connection.execute("SELECT * FROM orders ORDER BY id", binary=binary).fetchall())
        grouped = "SELECT mood, array_agg(parcel ORDER BY id) FROM orders WHERE %b = ANY (moods) GROUP BY mood"
        print(connection.execute(grouped, [Mood.glad], binary=binary).fetchall())
    print(connection.execute("SELECT name, parameter_types::text FROM pg_prepared_statements").fetchall())


def copying(connection: Connection) -> None:
    with connection.cursor() as cursor:
        with cursor.copy(
            "COPY (SELECT tenant_id, moods, parcel FROM orders ORDER BY id) TO STDOUT (FORMAT binary)"
        ) as out:
            out.set_types(["int8", "mood[]", "parcel"])
            rows = list(out.rows())
        with cursor.copy("COPY orders (tenant_id, moods, parcel) FROM STDIN (FORMAT binary)") as into:
            into.set_types(["int8", "mood[]", "parcel"])
            for row in rows * 50:
                into.write_row(row)
        print(cursor.rowcount, cursor.execute("SELECT parcel, count(*) FROM orders GROUP BY 1 ORDER BY 1").fetchall())


def pipelines(connection: Connection) -> None:
    update = "UPDATE orders SET total = total + %s WHERE tenant_id = %s AND count IS NOT NULL RETURNING total"
    with connection.cursor() as cursor:
        cursor.executemany(update, [(1, tenant) for tenant in range(1, 9)], returning=True)
        print([result.fetchall() for result in cursor.results()])
    try:
        with connection.pipeline(), connection.transaction():
            for amount, tenant in [(1, 1), (1, 2), (-100, 3), (1, 4)]:
                connection.execute(update, [amount, tenant])
    except psycopg.errors.CheckViolation as error:
        print(error.diag.schema_name, error.diag.table_name, error.diag.constraint_name)
    print(connection.execute("SELECT sum(total) FROM orders").fetchone())


def cursors(connection: Connection) -> None:
    with connection.transaction(), connection.cursor("walk", binary=True, scrollable=True) as cursor:
        cursor.execute("SELECT id, parcel FROM orders WHERE id > %s ORDER BY id", [2])
        cursor.scroll(100)
        print(cursor.fetchmany(2))
        cursor.scroll(-50)
        print(cursor.fetchone())
    with connection.cursor("kept", withhold=True) as cursor:
        cursor.execute("SELECT id FROM orders ORDER BY id DESC")
        connection.execute("DELETE FROM orders WHERE count IS NULL")
        print(sum(row[0] for row in cursor))
    # Closing a cursor that was never declared looks for it in pg_cursors.
    with connection.transaction(), connection.cursor("unused"):
        pass
    print([row[0] for row in connection.cursor().stream("SELECT id FROM orders ORDER BY id")])


def notifications(connection: Connection) -> None:
    connection.execute("LISTEN orders")
    with psycopg.connect(URL) as sender:
        sender.execute("SELECT pg_notify('orders', count(*)::text) FROM orders")
    print([(it.channel, it.payload) for it in connection.notifies(timeout=60, stop_after=1)])


def cancelling(connection: Connection) -> None:
    has_ended = threading.Event()

    def keep_cancelling() -> None:
        while not has_ended.wait(0.2):
            connection.cancel_safe()

    canceller = threading.Thread(target=keep_cancelling)
    canceller.start()
    try:
        connection.execute("SELECT pg_sleep(600) FROM orders")
    except psycopg.errors.QueryCanceled as error:
        print(error.sqlstate)
    finally:
        has_ended.set()
        canceller.join()


with psycopg.connect(URL, autocommit=True) as session:
    for step in (values, copying, pipelines, cursors, notifications, cancelling):
        print("#", step.__name__)
        step(session)
