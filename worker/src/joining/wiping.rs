//! Removes what an earlier copy has left in a joining worker's PostgreSQL, and never anything else.

use super::source;
use crate::Worker;
use crate::postgres::admin::FIRST_DATABASE;
use anyhow::bail;
use howdah_common::quote;

/// A worker needs one of them to start, so they are replaced one at a time, each from the other.
const LASTING: [&str; 2] = [FIRST_DATABASE, "template1"];
const USERS_ROLES: &str = "SELECT rolname::text FROM pg_roles WHERE oid >= 16384";
const USERS_TABLE: &str = "SELECT oid::regclass::text FROM pg_class \
    WHERE oid >= 16384 AND relkind IN ('r', 'm') AND relnamespace::regnamespace::text NOT IN ('howdah', 'pg_catalog') LIMIT 1";
/// No copy replaces that database, and the group's standbys have its comment too.
const MARK: &str = "SELECT shobj_description(oid, 'pg_database') FROM pg_database WHERE datname = 'template0'";

/// Marks an empty server as one that may be wiped for this cluster, unless it is already.
///
/// A worker that is given the wrong directory or the wrong coordinators may hold the only copy of some other group's data.
pub async fn claim(worker: &Worker, cluster: &str) -> anyhow::Result<()> {
    let mark = format!("joining as group {} of {cluster}", worker.group);
    let known: Option<String> = worker.admin.connect_anywhere().await?.query_one(MARK, &[]).await?.try_get(0)?;
    if known.as_ref() == Some(&mark) {
        return Ok(());
    }
    if let Some(found) = find_data(worker).await? {
        bail!("its PostgreSQL has {found}, which joining would delete; start the worker with an empty directory");
    }
    let comment = format!("COMMENT ON DATABASE template0 IS {}", quote::literal(&mark));
    Ok(worker.admin.connect_anywhere().await?.batch_execute(&comment).await?)
}

async fn find_data(worker: &Worker) -> anyhow::Result<Option<String>> {
    for database in source::describe_server(worker).await?.databases {
        if !LASTING.contains(&database.as_str()) {
            return Ok(Some(format!("the database \"{database}\"")));
        }
        if let Some(table) = worker.admin.connect(&database).await?.once().query_opt(USERS_TABLE, &[]).await? {
            return Ok(Some(format!("the table {} in database \"{database}\"", table.try_get::<_, &str>(0)?)));
        }
    }
    let roles = worker.admin.connect_anywhere().await?.query(USERS_ROLES, &[]).await?;
    Ok(roles.first().map(|role| format!("the role \"{}\"", role.get::<_, &str>(0))))
}

pub async fn wipe(worker: &Worker) -> anyhow::Result<()> {
    let present = source::describe_server(worker).await?.databases;
    for name in present.iter().filter(|name| !LASTING.contains(&name.as_str())) {
        drop_database(worker, name).await?;
    }
    let roles = worker.admin.connect_anywhere().await?.query(USERS_ROLES, &[]).await?;
    // Objects in them would keep the roles from being dropped.
    let is_soiled = |name: &&str| !roles.is_empty() || !present.iter().any(|it| it == name);
    let mut soiled: Vec<_> = LASTING.into_iter().filter(is_soiled).collect();
    soiled.sort_by_key(|name| present.iter().any(|it| it == name));
    for name in soiled {
        drop_database(worker, name).await?;
        let client = worker.admin.connect(other_than(name)).await?.once();
        client.batch_execute(&format!("CREATE DATABASE {name} TEMPLATE template0")).await?;
    }
    let client = worker.admin.connect_anywhere().await?.once();
    if !roles.is_empty() {
        let names = Vec::from_iter(roles.iter().map(|row| quote::identifier(row.get(0)))).join(", ");
        let release = "SET LOCAL session_replication_role = replica";
        client.batch_execute(&format!("{release}; DROP OWNED BY {names}; DROP ROLE {names}")).await?;
    }
    Ok(client.batch_execute("ALTER ROLE postgres RESET ALL; ALTER ROLE ALL RESET ALL").await?)
}

pub fn other_than(database: &str) -> &'static str {
    LASTING[usize::from(database == LASTING[0])]
}

pub async fn drop_database(worker: &Worker, name: &str) -> anyhow::Result<()> {
    worker.pool.disconnect(name);
    worker.monitor.disconnect(name);
    let client = worker.admin.connect(other_than(name)).await?.once();
    if client.query_opt("SELECT FROM pg_database WHERE datname = $1", &[&name]).await?.is_some() {
        // Unlike ALTER DATABASE, this also works for one whose drop was cut short.
        client.execute("UPDATE pg_database SET datistemplate = false WHERE datname = $1", &[&name]).await?;
        client.batch_execute(&format!("DROP DATABASE {} WITH (FORCE)", quote::identifier(name))).await?;
    }
    Ok(())
}
