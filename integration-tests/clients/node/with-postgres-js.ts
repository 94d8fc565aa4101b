// postgres.js: pipelined prepared statements, streams and notifications. Only COPY takes users' types in binary.

import assert from "node:assert/strict";
import { Readable } from "node:stream";
import { buffer, text } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import postgres from "postgres";

const tenants = [1, 2, 3, 4, 5, 6, 7, 8];
const sql = postgres(process.env.DATABASE_URL ?? "", { max: 3 });

function show(value: unknown): void {
  console.log(JSON.stringify(value));
}

async function values(): Promise<void> {
  const orders = tenants.map((tenant) => {
    const parcel = `("box ${tenant}",glad,${tenant},"{sad,NULL}")`;
    return { tenant_id: tenant, mood: "sad", moods: ["fine", "glad"], counts: [tenant], parcel, parcels: [parcel] };
  });
  show(await sql`INSERT INTO orders ${sql(orders)} RETURNING *`);
  show(await Promise.all(tenants.map((tenant) => sql`SELECT moods, parcels FROM orders WHERE tenant_id = ${tenant}`)));
  show(await sql`SELECT id FROM orders WHERE tenant_id IN ${sql([2, 3, 5])} AND moods && ${["glad"]} ORDER BY id`);
  const { columns } = await sql`SELECT total, details FROM orders WHERE id = ${1}`.describe();
  show(columns.map(({ name, type, number }) => [name, type, number]));
}

async function transactions(): Promise<void> {
  await sql.begin((sql) => tenants.map((id) => sql`UPDATE orders SET total = ${id} WHERE tenant_id = ${id}`));
  await sql.begin("isolation level repeatable read", async (sql) => {
    await sql`UPDATE orders SET details = ${sql.json({ paid: true })} WHERE total > 4`;
    const failing = sql.savepoint((sql) => sql`UPDATE orders SET total = total - 2`);
    await assert.rejects(failing, { code: "23514", schema_name: "public", constraint_name: "orders_total_check" });
  });
  for await (const rows of sql`SELECT total, details FROM orders ORDER BY id`.cursor(3)) {
    show(rows);
  }
}

async function streams(): Promise<void> {
  const lines = Readable.from(tenants.map((tenant) => `${tenant}\t{glad}\n`));
  await pipeline(lines, await sql`COPY orders (tenant_id, moods) FROM STDIN`.writable());
  show(await text(await sql`COPY (SELECT id, tenant_id, moods FROM orders ORDER BY id) TO STDOUT`.readable()));
}

// The file holds the object ids of the types inside its arrays and records.
async function binary(): Promise<void> {
  const copy = sql`COPY (SELECT tenant_id, mood, moods, count, counts, parcel, parcels FROM orders ORDER BY id)
                   TO STDOUT (FORMAT binary)`;
  const file = await buffer(await copy.readable());
  const load = sql`COPY orders (tenant_id, mood, moods, count, counts, parcel, parcels) FROM STDIN (FORMAT binary)`;
  await pipeline(Readable.from([file]), await load.writable());
  show(await sql`SELECT * FROM orders ORDER BY id`);
}

async function schemaChange(): Promise<void> {
  const tenant = (): Promise<unknown> => sql`SELECT * FROM tenants WHERE id = ${2}`;
  show(await tenant());
  await sql`ALTER TABLE tenants ADD COLUMN city text DEFAULT 'Lima'`;
  show(await tenant());
}

async function notifications(): Promise<void> {
  const { promise, resolve } = Promise.withResolvers<string>();
  await sql.listen("orders", resolve);
  await sql.notify("orders", "shipped");
  show(await promise);
}

for (const step of [values, transactions, streams, binary, schemaChange, notifications]) {
  console.log("#", step.name);
  await step();
}
await sql.end();
