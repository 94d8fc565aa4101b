//! sqlx: users' types in binary, a pool, nested transactions, locks, notifications and `describe`.

use sqlx::encode::IsNull;
use sqlx::error::BoxDynError;
use sqlx::postgres::types::PgRecordEncoder;
use sqlx::postgres::{
    PgAdvisoryLock, PgArgumentBuffer, PgDatabaseError, PgHasArrayType, PgListener, PgPoolOptions, PgTypeInfo,
};
use sqlx::{Acquire, Column, Encode, Executor, PgPool, Postgres, Row, SqlSafeStr, Statement, Type, TypeInfo};

/// What the feature `derive` would write, at the price of a longer build.
macro_rules! users_type {
    ($rust:ty, $name:literal, |$value:ident, $buffer:ident| $encode:expr) => {
        impl Type<Postgres> for $rust {
            fn type_info() -> PgTypeInfo {
                PgTypeInfo::with_name($name)
            }
        }

        impl PgHasArrayType for $rust {
            fn array_type_info() -> PgTypeInfo {
                PgTypeInfo::array_of($name)
            }
        }

        impl Encode<'_, Postgres> for $rust {
            fn encode_by_ref(&self, $buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
                let $value = self;
                $encode
            }
        }
    };
}

struct Mood(&'static str);
struct Quantity(i32);
struct Parcel(i32);

users_type!(Mood, "mood", |mood, buffer| Encode::<Postgres>::encode(mood.0, buffer));
users_type!(Quantity, "quantity", |count, buffer| Encode::<Postgres>::encode(count.0, buffer));
users_type!(Parcel, "parcel", |parcel, buffer| {
    let mut record = PgRecordEncoder::new(buffer);
    record.encode("box")?.encode(Mood("glad"))?.encode(Quantity(parcel.0))?.encode([Mood("sad")])?.finish();
    Ok(IsNull::No)
});

async fn values(pool: &PgPool) -> Result<(), BoxDynError> {
    for tenant in 1..=8 {
        let insert = "INSERT INTO orders (tenant_id, moods, counts, parcel, parcels) VALUES ($1, $2, $3, $4, $5)";
        let insert = sqlx::query(insert).bind(tenant).bind([Mood("fine")]).bind([Quantity(tenant)]);
        insert.bind(Parcel(tenant)).bind([Parcel(0), Parcel(tenant)]).execute(pool).await?;
    }
    let select = "SELECT moods, counts, parcel, cardinality(parcels) FROM orders WHERE parcel = ANY ($1) ORDER BY id";
    for row in sqlx::query(select).bind([2, 3, 5, 7].map(Parcel)).fetch_all(pool).await? {
        let (moods, counts): (Vec<String>, Vec<i32>) = (row.try_get_unchecked(0)?, row.try_get_unchecked(1)?);
        // Decoding a record checks the types of its fields.
        let parcel: (String, Label, i32, Vec<Label>) = row.try_get_unchecked(2)?;
        println!("{moods:?} {counts:?} {} {} {} {}", parcel.1.0, parcel.2, parcel.3[0].0, row.get::<i32, _>(3));
    }
    let statement = pool.prepare("SELECT * FROM orders WHERE mood = $1".into_sql_str()).await?;
    for column in statement.columns() {
        println!("{} {}", column.name(), column.type_info().name());
    }
    Ok(())
}

/// A mood that was read.
struct Label(String);

impl Type<Postgres> for Label {
    fn type_info() -> PgTypeInfo {
        Mood::type_info()
    }
}

impl PgHasArrayType for Label {
    fn array_type_info() -> PgTypeInfo {
        Mood::array_type_info()
    }
}

impl sqlx::Decode<'_, Postgres> for Label {
    fn decode(value: sqlx::postgres::PgValueRef<'_>) -> Result<Self, BoxDynError> {
        Ok(Label(value.as_str()?.into()))
    }
}

async fn transactions(pool: &PgPool) -> Result<(), BoxDynError> {
    let mut listener = PgListener::connect_with(pool).await?;
    listener.listen("orders").await?;
    let lock = PgAdvisoryLock::new("migration");
    let mut holder = lock.acquire(pool.acquire().await?).await?;
    println!("{}", lock.try_acquire(pool.acquire().await?).await?.is_left());

    let mut outer = holder.begin().await?;
    outer.execute("UPDATE orders SET total = tenant_id; NOTIFY orders, 'priced'").await?;
    let mut inner = outer.begin().await?;
    let failure = inner.execute("UPDATE orders SET total = total - 2").await.err();
    let failure = failure.as_ref().and_then(|it| it.as_database_error()).ok_or("no error")?;
    println!("{:?} {:?}", failure.kind(), failure.downcast_ref::<PgDatabaseError>().schema());
    inner.rollback().await?;
    outer.commit().await?;
    holder.release_now().await?;

    let total: i64 = sqlx::query_scalar("SELECT sum(total)::bigint FROM orders").fetch_one(pool).await?;
    println!("{total} {}", listener.recv().await?.payload());
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxDynError> {
    let pool = PgPoolOptions::new().max_connections(4).connect(&std::env::var("DATABASE_URL")?).await?;
    values(&pool).await?;
    transactions(&pool).await
}
