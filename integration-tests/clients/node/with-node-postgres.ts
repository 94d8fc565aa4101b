// node-postgres: a pool, named statements, portals and notifications.
// It decodes each value that it reads as UTF-8, so in binary it can read only those that hold no object id.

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

function words(...values: number[]): Buffer {
  return Buffer.from(values.map((value) => value.toString(16).padStart(8, "0")).join(""), "hex");
}

function sized(value: Buffer): Buffer {
  return Buffer.concat([words(value.length), value]);
}

// One dimension, no NULL, the elements' type, the length and the lower bound, and then the one element.
function arrayOf(type: number, element: Buffer): Buffer {
  return Buffer.concat([words(1, 0, type, 1, 1), sized(element)]);
}

function recordOf(fields: [type: number, value: Buffer][]): Buffer {
  return Buffer.concat([words(fields.length), ...fields.flatMap(([type, value]) => [words(type), sized(value)])]);
}

async function binary(client: pg.PoolClient): Promise<void> {
  const id = async (type: string): Promise<number> =>
    (await client.query("SELECT $1::regtype::oid", [type])).rows[0].oid;
  const [mood, count] = [Buffer.from("glad"), words(42)];
  const moods = arrayOf(await id("mood"), mood);
  const parcel = recordOf([
    [await id("text"), Buffer.from("crate")],
    [await id("mood"), mood],
    [await id("quantity"), count],
    [await id("mood[]"), moods],
  ]);
  const sent = [moods, count, arrayOf(await id("quantity"), count), parcel, arrayOf(await id("parcel"), parcel)];
  const text = `UPDATE orders SET moods = $2, count = $3, counts = $4, parcel = $5, parcels = $6 WHERE tenant_id = $1
                RETURNING mood, moods[1], count, counts::text, parcel::text, parcels::text`;
  for (const tenant of tenants) {
    const query = { text, values: [tenant, ...sent], binary: true };
    const result = await client.query(query);
    assert(result.fields.every((field) => field.format === "binary"));
    assert.equal(result.rows[0].count, 42);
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
