"""asyncpg: everything in binary, with types that it finds by introspection."""

import asyncio
import os
from decimal import Decimal

import asyncpg

URL = os.environ["DATABASE_URL"]
COLUMNS = ["tenant_id", "mood", "moods", "count", "counts", "parcel", "parcels", "total"]


def order(tenant: int) -> tuple[object, ...]:
    parcel = (f"box {tenant}", "glad", tenant, ["sad", None])
    return (tenant, "sad", ["fine", "glad"], tenant, [tenant, 0], parcel, [parcel, None], Decimal(tenant) / 4)


async def values(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    insert = f"INSERT INTO orders ({', '.join(COLUMNS)}) VALUES ($1, $2, $3, $4, $5, $6, $7, $8)"
    await connection.executemany(insert, [order(tenant) for tenant in range(1, 9)])
    print(await connection.copy_records_to_table("orders", columns=COLUMNS, records=map(order, range(1, 9))))
    print(await connection.fetch("SELECT * FROM orders ORDER BY id"))
    print(
        await connection.fetch("SELECT o, t FROM orders o JOIN tenants t ON t.id = o.count + 1 ORDER BY o.id LIMIT 3")
    )
    statement = await connection.prepare("SELECT parcels, ROW(mood, counts) FROM orders WHERE parcel = $1::parcel")
    print([it.name for it in statement.get_parameters()], [it.type.name for it in statement.get_attributes()])
    for tenant in range(1, 9):
        print(await statement.fetchrow(order(tenant)[5]))
    rows = "INSERT INTO orders (tenant_id, parcel) SELECT (p).count, p FROM (SELECT unnest($1::parcel[])) s (p)"
    print(await connection.execute(rows, [order(tenant)[5] for tenant in range(1, 9)]))


async def transactions(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    async with connection.transaction(isolation="repeatable_read"):
        print([row["id"] async for row in connection.cursor("SELECT id FROM orders ORDER BY id", prefetch=5)])
        cursor = await connection.cursor("SELECT id, parcel FROM orders WHERE mood = $1 ORDER BY id", "sad")
        print(await cursor.forward(10), await cursor.fetch(2))
        await connection.execute("UPDATE orders SET total = total + 1")
        try:
            async with connection.transaction():
                await connection.execute("DELETE FROM tenants WHERE id < 4")
                await connection.execute("INSERT INTO orders (tenant_id) VALUES ($1)", 3)
        except asyncpg.ForeignKeyViolationError as error:
            print([error.as_dict()[field] for field in ("schema_name", "table_name", "constraint_name", "detail")])
    print(await connection.fetchrow("SELECT count(*), sum(total) FROM orders"))


async def schema_change(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    for column in ("city", "country"):
        await connection.execute(f"ALTER TABLE tenants ADD COLUMN {column} text DEFAULT 'unknown'")
        print(await connection.fetchrow("SELECT * FROM tenants WHERE id = $1", 2))
    await connection.execute("ALTER TYPE mood ADD VALUE 'proud'")
    print(await connection.execute("UPDATE orders SET moods = $1", ["proud"]))


async def pooling() -> None:
    """The pool resets each connection that it takes back."""
    async with asyncpg.create_pool(URL, min_size=1, max_size=3) as pool:

        async def serve(tenant: int) -> object:
            async with pool.acquire() as connection:
                assert not await connection.fetchval("SELECT current_setting('app.tenant', true)")
                await connection.execute("SELECT set_config('app.tenant', $1, false), pg_advisory_lock(1)", str(tenant))
                own = "SELECT sum(total) FROM orders WHERE tenant_id = current_setting('app.tenant')::int"
                return await connection.fetchval(own)

        print(await asyncio.gather(*map(serve, range(1, 9))))


async def main() -> None:
    connection = await asyncpg.connect(URL)
    for step in (values, transactions, schema_change):
        print("#", step.__name__)
        await step(connection)
    await connection.close()
    await pooling()


asyncio.run(main())
