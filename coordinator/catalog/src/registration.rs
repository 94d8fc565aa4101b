//! How a starting worker enters the catalog.

use crate::CatalogNode;
use crate::groups::Arrival;
use crate::state::{Applied, Command};
use howdah_common::catalog::Secret;
use howdah_common::ids::GroupId;
use howdah_proto::cluster::{RegisterRequest, Registration};
use tonic::Status;

impl CatalogNode {
    pub(crate) async fn register_worker(&self, request: RegisterRequest) -> Result<Registration, Status> {
        let RegisterRequest { group, name, address, platform } = request;
        if group == 0 || name.is_empty() || address.is_empty() {
            return Err(Status::failed_precondition("a worker needs a name, an address and a group numbered from 1"));
        }
        let key = Secret(hex::encode(rand::random::<[u8; 32]>()));
        let arrival = Arrival { group: GroupId(group), name, address, platform: platform.into_iter().collect(), key };
        let outcome = self.write(Command::Register(arrival)).await;
        let era = match outcome.map_err(|error| Status::unavailable(error.to_string()))? {
            Ok(Applied::Registered { era }) => era,
            Ok(other) => return Err(Status::internal(format!("a registration was answered with {other:?}"))),
            Err(rejected) => return Err(Status::failed_precondition(rejected.to_string())),
        };
        let catalog = self.current();
        let schema_version = catalog.pending.as_ref().map_or(catalog.schema_version, |pending| pending.version).0;
        Ok(Registration { era, schema_version, cluster_key: catalog.cluster_key.0.clone() })
    }
}
