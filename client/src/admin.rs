//! The admin API. Every call needs a superuser.

use crate::Result;
use crate::transport::{self, Transport};
use howdah_proto::admin::admin_client::AdminClient;
pub use howdah_proto::admin::{
    CheckReport, ClusterStatus, Coordinator, DistributionCall, Problem, Replication, Shard, Standby, Table, Worker,
};
use howdah_proto::admin::{
    CheckRequest, CreateReferenceTableRequest, DescribeDistributionRequest, DistributeTableRequest, ListShardsRequest,
    ListTablesRequest, StatusRequest,
};
pub use howdah_proto::failover::Switched;
use howdah_proto::query::MESSAGE_LIMIT;

/// How a table's shards are laid out.
#[derive(Clone, Copy, Debug, Default)]
pub enum Sharding<'a> {
    /// With the other tables whose keys are of the same type.
    #[default]
    Default,
    /// In this many shards.
    Count(u32),
    /// So that its rows lie with those of this table that have the same key.
    ColocatedWith(&'a str),
}

/// Tables are those of the URL's database, named as SQL names them: `orders`, `sales."Q1"`.
#[derive(Clone)]
pub struct Admin(AdminClient<Transport>, Transport);

impl Admin {
    /// Connects as [`Client::connect`](crate::Client::connect) does, but opens no SQL session. The first call checks the
    /// password.
    pub async fn connect(url: &str) -> Result<Self> {
        transport::connect(url, async |transport| Ok(Admin::new(transport))).await
    }

    pub(crate) fn new(transport: Transport) -> Self {
        Admin(AdminClient::new(transport.clone()).max_decoding_message_size(MESSAGE_LIMIT), transport)
    }

    pub(crate) fn transport(&self) -> Transport {
        self.1.clone()
    }

    pub async fn status(&self) -> Result<ClusterStatus> {
        Ok(self.0.clone().status(StatusRequest {}).await?.into_inner())
    }

    /// The distributed and reference tables.
    pub async fn tables(&self) -> Result<Vec<Table>> {
        Ok(self.0.clone().list_tables(ListTablesRequest {}).await?.into_inner().tables)
    }

    /// The shards of one table, or of all.
    pub async fn shards(&self, table: Option<&str>) -> Result<Vec<Shard>> {
        let request = ListShardsRequest { table: table.map(Into::into) };
        Ok(self.0.clone().list_shards(request).await?.into_inner().shards)
    }

    /// Spreads a table's rows over the workers by the hash of `column`.
    pub async fn distribute_table(&self, table: &str, column: &str, sharding: Sharding<'_>) -> Result<Table> {
        self.distribute(table, column, sharding, false).await
    }

    /// The same, while the table is being read and written.
    pub async fn distribute_table_concurrently(
        &self,
        table: &str,
        column: &str,
        sharding: Sharding<'_>,
    ) -> Result<Table> {
        self.distribute(table, column, sharding, true).await
    }

    async fn distribute(&self, table: &str, column: &str, sharding: Sharding<'_>, concurrently: bool) -> Result<Table> {
        let (shard_count, colocate_with) = match sharding {
            Sharding::Default => (None, None),
            Sharding::Count(count) => (Some(count), None),
            Sharding::ColocatedWith(other) => (None, Some(other.into())),
        };
        let request = DistributeTableRequest {
            table: table.into(),
            column: column.into(),
            colocate_with,
            shard_count,
            concurrently,
        };
        Ok(self.0.clone().distribute_table(request).await?.into_inner())
    }

    /// Verifies the shards, reference copies and global indexes of one table, or of all.
    pub async fn check(&self, table: Option<&str>) -> Result<CheckReport> {
        Ok(self.0.clone().check(CheckRequest { table: table.map(Into::into) }).await?.into_inner())
    }

    /// The SQL that distributes the tables again after a restore, in order.
    pub async fn distribution(&self) -> Result<Vec<DistributionCall>> {
        Ok(self.0.clone().describe_distribution(DescribeDistributionRequest {}).await?.into_inner().calls)
    }

    /// Keeps a whole copy of a table on every worker.
    pub async fn create_reference_table(&self, table: &str) -> Result<Table> {
        let request = CreateReferenceTableRequest { table: table.into() };
        Ok(self.0.clone().create_reference_table(request).await?.into_inner())
    }
}
