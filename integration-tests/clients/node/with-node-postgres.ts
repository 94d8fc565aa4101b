// node-postgres: a pool, named statements, portals and notifications.
// It decodes each value as UTF-8, so of users' types it can read only enums in binary.

import assert from "node:assert/strict";
import { once } from "node:events";
import pg from "pg";
import Cursor from "pg-cursor";

const tenants = [1, 2, 3, 4, 5, 6, 7, 8];
const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL, max: 4 });

function show(value: unknown): void {
  console.log(JSON.stringify(value));
}

async function values(client: pg.PoolClient): Promise<void> {
  const text = `INSERT INTO orders (tenant_id, mood, moods, counts, parcel, parcels, total, details)
                VALUES ($1, $2, $3, $4, $5, $6, $7, $8) RETURNING *`;
  for (const tenant of tenants) {
    const parcel = `("box ${tenant}",glad,${tenant},"{sad,NULL}")`;
    // A buffer is sent in binary.
    const values = [tenant, Buffer.from("sad"), ["fine", null], [tenant, 0], parcel, [parcel], tenant / 4, { tenant }];
    show((await client.query({ name: "order", text, values })).rows);
  }
  const { rows, fields } = await client.query("SELECT mood, to_json(parcels) FROM orders ORDER BY id DESC LIMIT 2");
  const types = await client.query("SELECT format_type(id, NULL) FROM unnest($1::oid[]) id", [
    fields.map((field) => field.dataTypeID),
  ]);
  show([rows, types.rows]);
}

async function binary(client: pg.PoolClient): Promise<void> {
  const word = (value: number): Buffer => Buffer.from(value.toString(16).padStart(8, "0"), "hex");
  const { rows } = await client.query<{ oid: number }>("SELECT 'mood'::regtype::oid");
  // One dimension, no NULL, the elements' type, the length and the lower bound, and then the one element.
  const moods = Buffer.concat([...[1, 0, rows[0]?.oid ?? 0, 1, 1, 4].map(word), Buffer.from("glad")]);
  const text = "UPDATE orders SET moods = $1 WHERE tenant_id = $2 RETURNING mood, moods[1]";
  for (const tenant of tenants) {
    const query = { text, values: [moods, tenant], binary: true };
    const result = await client.query(query);
    assert(result.fields.every((field) => field.format === "binary"));
    show(result.rows);
  }
}

async function portals(client: pg.PoolClient): Promise<void> {
  const cursor = client.query(new Cursor("SELECT id, parcel FROM orders WHERE total > $1 ORDER BY id", [0.25]));
  show(await cursor.read(3));
  show(await cursor.read(3));
  await cursor.close();
}

async function errors(client: pg.PoolClient): Promise<void> {
  await client.query("BEGIN");
  await client.query("UPDATE orders SET total = 0");
  await assert.rejects(client.query("INSERT INTO orders (tenant_id, id) VALUES ($1, $2)", [3, 3]), (error) => {
    assert(error instanceof pg.DatabaseError);
    show([error.code, error.schema, error.table, error.constraint, error.detail]);
    return true;
  });
  show((await client.query("COMMIT")).command);
}

async function transfers(listener: pg.PoolClient): Promise<void> {
  await listener.query("LISTEN paid");
  const heard = once(listener, "notification");
  const transfer = async (tenant: number): Promise<void> => {
    const client = await pool.connect();
    await client.query("BEGIN");
    await client.query("UPDATE orders SET total = total + 1 WHERE tenant_id = $1", [1]);
    await client.query("UPDATE orders SET total = total - 0.25 WHERE tenant_id = $1", [tenant]);
    await client.query("NOTIFY paid, 'in full'");
    await client.query("COMMIT");
    client.release();
  };
  await Promise.all(tenants.map(transfer));
  show((await heard)[0].payload);
  show((await pool.query({ text: "SELECT total FROM orders ORDER BY id", rowMode: "array" })).rows);
}

const session = await pool.connect();
for (const step of [values, binary, portals, errors, transfers]) {
  console.log("#", step.name);
  await step(session);
}
session.release();
await pool.end();
