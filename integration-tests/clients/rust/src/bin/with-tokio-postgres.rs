//! tokio-postgres: derived types in binary, pipelines, portals and binary `COPY`.

use futures_util::future::try_join_all;
use postgres_types::{FromSql, ToSql};
use std::pin::pin;
use tokio_postgres::binary_copy::BinaryCopyInWriter;
use tokio_postgres::{Client, Error, NoTls};

#[derive(Clone, Debug, FromSql, ToSql)]
#[postgres(name = "mood", rename_all = "lowercase")]
enum Mood {
    Sad,
    Fine,
    Glad,
}

#[derive(Clone, Debug, FromSql, ToSql)]
#[postgres(name = "quantity")]
struct Quantity(i32);

#[derive(Clone, Debug, FromSql, ToSql)]
#[postgres(name = "parcel")]
struct Parcel {
    label: String,
    mood: Mood,
    count: Quantity,
    moods: Vec<Option<Mood>>,
}

const COLUMNS: &str = "tenant_id, mood, counts, parcels";

fn parcel(tenant: i64) -> Parcel {
    let (count, moods) = (Quantity(tenant as i32), vec![Some(Mood::Sad), None]);
    Parcel { label: format!("box {tenant}"), mood: Mood::Glad, count, moods }
}

async fn write(client: &Client) -> Result<(), Error> {
    let insert = client.prepare(&format!("INSERT INTO orders ({COLUMNS}) VALUES ($1, $2, $3, $4)")).await?;
    let insert_one = async |tenant: i64| {
        client.execute(&insert, &[&tenant, &Mood::Sad, &[Quantity(1), Quantity(2)], &[parcel(tenant)]]).await
    };
    println!("{:?}", try_join_all((1..=8).map(insert_one)).await?);

    let sink = client.copy_in(&format!("COPY orders ({COLUMNS}) FROM STDIN BINARY")).await?;
    let mut writer = pin!(BinaryCopyInWriter::new(sink, insert.params()));
    for tenant in 1..=8i64 {
        writer.as_mut().write(&[&tenant, &Mood::Fine, &[Quantity(3)], &[parcel(tenant), parcel(0)]]).await?;
    }
    println!("{}", writer.finish().await?);
    println!("{}", client.execute("UPDATE orders SET parcel = $1 WHERE mood = $2", &[&parcel(9), &Mood::Fine]).await?);
    Ok(())
}

async fn read(client: &mut Client) -> Result<(), Error> {
    let transaction = client.transaction().await?;
    let portal =
        transaction.bind("SELECT counts, parcel, parcels FROM orders WHERE id > $1 ORDER BY id", &[&2i64]).await?;
    // The portal has its snapshot already.
    transaction.execute("DELETE FROM orders WHERE tenant_id > 4", &[]).await?;
    while let rows @ [_, ..] = &transaction.query_portal(&portal, 5).await?[..] {
        for row in rows {
            let values: (Vec<Quantity>, Option<Parcel>, Vec<Parcel>) = (row.get(0), row.get(1), row.get(2));
            println!("{values:?}");
        }
    }
    let refused = transaction.bind("UPDATE orders SET parcel = $1", &[&parcel(-1)]).await;
    println!("{:?}", refused.err().as_ref().and_then(Error::code));
    transaction.rollback().await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (mut client, connection) = tokio_postgres::connect(&std::env::var("DATABASE_URL")?, NoTls).await?;
    tokio::spawn(connection);
    write(&client).await?;
    Ok(read(&mut client).await?)
}
