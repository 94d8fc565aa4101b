//! How a starting worker enters the catalog, and how its group changes afterwards.

use crate::CatalogNode;
use crate::groups::{Arrival, GroupRejected};
use crate::state::{Applied, Command, Rejected};
use howdah_common::catalog::Secret;
use howdah_common::error::SqlResult;
use howdah_common::group::GroupChange;
use howdah_common::ids::GroupId;
use howdah_proto::cluster::{RegisterRequest, Registration};
use std::time::Duration;
use tonic::Status;

impl CatalogNode {
    pub(crate) async fn register_worker(&self, request: RegisterRequest) -> Result<Registration, Status> {
        if request.group == 0 || request.name.is_empty() || request.address.is_empty() {
            return Err(Status::failed_precondition("a worker needs a name, an address and a group numbered from 1"));
        }
        let id = GroupId(request.group);
        let arrival = Arrival {
            group: id,
            name: request.name,
            address: request.address,
            zone: request.zone,
            platform: request.platform.into_iter().collect(),
            system_id: request.system_id,
            joins_as_standby: request.joins_as_standby,
            synchronous_standbys: request.synchronous_standbys,
            stops_writes: request.stops_writes,
            failure_timeout: request.failure_timeout_milliseconds.map(Duration::from_millis),
            key: Secret(hex::encode(rand::random::<[u8; 32]>())),
        };
        let outcome = self.write(Command::Register(arrival)).await;
        let era = match outcome.map_err(|error| Status::unavailable(error.to_string()))? {
            Ok(Applied::Registered { era }) => era,
            Ok(other) => return Err(Status::internal(format!("a registration was answered with {other:?}"))),
            Err(Rejected::Group(early @ GroupRejected::NoPrimary(_))) => {
                return Err(Status::unavailable(early.to_string()));
            }
            Err(rejected) => return Err(Status::failed_precondition(rejected.to_string())),
        };
        let catalog = self.current();
        let schema_version = catalog.pending.as_ref().map_or(catalog.schema_version, |pending| pending.version).0;
        let group = catalog.groups.get(&id).ok_or_else(|| Status::failed_precondition("its group has been removed"))?;
        Ok(Registration { era, schema_version, cluster_key: catalog.cluster_key.0.clone(), group: group.to_json() })
    }

    /// Returns false, and changes nothing, if the group has left that revision.
    pub async fn change_group(&self, id: GroupId, revision: u64, change: GroupChange) -> SqlResult<bool> {
        match self.write(Command::Regroup(id, revision, change)).await? {
            Err(Rejected::Group(GroupRejected::Overtaken)) => Ok(false),
            outcome => Ok(outcome.map(|_| true)?),
        }
    }
}
