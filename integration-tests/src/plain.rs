//! One plain PostgreSQL: the oracle of the tests and the baseline of the benchmark.

use crate::Connection;
use howdah_common::port::ReservedPort;
use howdah_common::process::Pid;
use howdah_worker::postgres::supervisor::{PostgresConfig, Supervisor, data_directory, postgres_processes};
use rand::distr::{Alphanumeric, SampleString};
use tempfile::TempDir;

/// Distributing a table changes no answer, so here the functions that do it do nothing. A global index is a plain one.
const STAND_INS: &str = "
    CREATE FUNCTION pg_catalog.create_distributed_table(
        table_name regclass, distribution_column text, distribution_type text DEFAULT 'hash',
        colocate_with text DEFAULT 'default', shard_count int DEFAULT NULL,
        split_points anycompatiblearray DEFAULT NULL::text[]
    ) RETURNS void LANGUAGE plpgsql AS 'BEGIN END';
    CREATE FUNCTION pg_catalog.create_reference_table(table_name regclass) RETURNS void LANGUAGE plpgsql AS 'BEGIN END';
    CREATE FUNCTION pg_catalog.create_distributed_function(
        function_name regprocedure, distribution_arg_name text DEFAULT NULL, colocate_with text DEFAULT 'default',
        force_delegation boolean DEFAULT NULL
    ) RETURNS void LANGUAGE plpgsql AS 'BEGIN END';
    CREATE FUNCTION pg_catalog.citus_schema_distribute(schemaname regnamespace) RETURNS void LANGUAGE plpgsql AS 'BEGIN END';
    CREATE FUNCTION pg_catalog.create_global_index(table_name regclass, columns text, index_name name DEFAULT NULL)
    RETURNS name LANGUAGE plpgsql AS $$ BEGIN
        index_name := coalesce(index_name, (SELECT relname || '_global_idx' FROM pg_class WHERE oid = table_name));
        EXECUTE format('CREATE INDEX %I ON %s (%s)', index_name, table_name, columns);
        RETURN index_name;
    END $$";

pub struct PlainPostgres {
    // Fields are dropped in this order: the server goes before its directory.
    _supervisor: Supervisor,
    _port: ReservedPort,
    scratch: TempDir,
    url: String,
}

impl PlainPostgres {
    /// Runs with a worker's default settings, then `settings`, each `name=value`.
    pub async fn start(settings: &[String]) -> PlainPostgres {
        let scratch = tempfile::tempdir().expect("cannot make a temporary directory");
        let port = ReservedPort::any().expect("no port");
        let (password, password_file) =
            (Alphanumeric.sample_string(&mut rand::rng(), 24), scratch.path().join("password"));
        howdah_common::files::write_private(&password_file, &password).expect("cannot write the password");
        let config = PostgresConfig {
            superuser_password_file: Some(password_file),
            settings: settings.iter().map(|setting| setting.parse().expect("bad setting")).collect(),
            pg_bin: None,
            loopback_port: Some(port.number()),
        };
        let supervisor = Supervisor::start(scratch.path(), &config).await.expect("cannot start PostgreSQL");
        let url = format!("postgresql://postgres:{password}@127.0.0.1:{}/postgres", port.number());
        for database in ["postgres", "template1"] {
            let connection = Connection::open(&crate::url_of_database(&url, database)).await;
            connection.expect("cannot connect to PostgreSQL").execute(STAND_INS).await;
        }
        PlainPostgres { _supervisor: supervisor, _port: port, scratch, url }
    }

    /// The superuser's URL.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub async fn connect(&self) -> Connection {
        Connection::open(&self.url).await.expect("cannot connect to PostgreSQL")
    }

    pub fn pids(&self) -> Vec<Pid> {
        postgres_processes(&data_directory(self.scratch.path()))
    }
}
