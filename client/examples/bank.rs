//! Distributes a table, moves money between two of its rows and reads them back.
//!
//! Run it with `HOWDAH_URL=postgresql://… cargo run --example bank`.

use futures::TryStreamExt;
use howdah_client::Client;
use howdah_client::admin::Sharding;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::var("HOWDAH_URL").map_err(|_| "set HOWDAH_URL to the URL that `howdah up` printed")?;
    let mut client = Client::connect(&url).await?;

    client
        .execute_script("CREATE TABLE example_accounts (id bigint PRIMARY KEY, balance bigint CHECK (balance >= 0))")
        .await?;
    let table = client.admin().distribute_table("example_accounts", "id", Sharding::Count(8)).await?;
    println!("{} has {} shards", table.name, table.shard_count);
    for id in 1..=3i64 {
        client.execute("INSERT INTO example_accounts VALUES ($1, 100)", &[&id]).await?;
    }

    for amount in [70, 70] {
        match transfer(&mut client, 1, 2, amount).await {
            Ok(()) => println!("moved {amount}"),
            Err(error) if error.sqlstate() == Some("23514") => println!("too little left to move {amount}"),
            Err(error) => return Err(error.into()),
        }
    }

    let mut rows = client.query_stream("SELECT id, balance FROM example_accounts ORDER BY id", &[]).await?;
    while let Some(row) = rows.try_next().await? {
        println!("account {} holds {}", row.get::<i64>("id")?, row.get::<i64>("balance")?);
    }
    drop(rows);
    Ok(client.execute_script("DROP TABLE example_accounts").await?)
}

async fn transfer(client: &mut Client, from: i64, to: i64, amount: i64) -> howdah_client::Result<()> {
    let mut transaction = client.transaction().await?;
    for (id, change) in [(to, amount), (from, -amount)] {
        transaction
            .execute("UPDATE example_accounts SET balance = balance + $1 WHERE id = $2", &[&change, &id])
            .await?;
    }
    transaction.commit().await
}
