//! A worker's part in backups: it archives its group's WAL, takes base backups, marks restore points, and restores.

mod archiver;
mod base;
mod mark;
pub mod restore;
mod server;
mod shipping;

use crate::{Config, Worker};
use archiver::Archiver;
use futures::StreamExt;
use futures::stream::BoxStream;
use howdah_backup::messages::{self, Direction};
use howdah_proto::archiving::Json;
use howdah_proto::archiving::archiving_server::{Archiving, ArchivingServer};
use server::Server;
use std::sync::Arc;
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinHandle;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

#[derive(Clone)]
pub(crate) struct Service {
    server: Server,
    duty: Arc<Mutex<Duty>>,
}

#[derive(Default)]
struct Duty {
    revision: u64,
    running: Option<Running>,
}

struct Running {
    archiver: Arc<Archiver>,
    task: JoinHandle<()>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(crate) fn service(worker: Arc<Worker>, config: &Config) -> ArchivingServer<Service> {
    ArchivingServer::new(Service { server: Server::new(worker, config), duty: Arc::default() })
}

impl Service {
    /// Returns the archiver, if there is to be one.
    async fn obey(&self, direction: Direction) -> anyhow::Result<Option<Arc<Archiver>>> {
        let mut duty = self.duty.lock().await;
        if direction.revision >= duty.revision {
            duty.revision = direction.revision;
            let is_obsolete =
                |running: &mut Running| !direction.orders.as_ref().is_some_and(|it| running.archiver.adopt(it));
            if let Some(mut obsolete) = duty.running.take_if(is_obsolete) {
                obsolete.task.abort();
                (&mut obsolete.task).await.ok();
            }
            match direction.orders {
                None => self.server.drop_slot().await?,
                Some(orders) => {
                    duty.running.get_or_insert_with(|| {
                        let archiver = Arc::new(Archiver::new(self.server.clone(), orders));
                        Running { task: tokio::spawn(archiver.clone().run()), archiver }
                    });
                }
            }
        }
        Ok(duty.running.as_ref().map(|running| running.archiver.clone()))
    }
}

#[tonic::async_trait]
impl Archiving for Service {
    type MarkStream = BoxStream<'static, Result<Json, Status>>;

    async fn direct(&self, request: Request<Json>) -> Result<Response<Json>, Status> {
        let archiver = self.obey(messages::decode(request.get_ref()).map_err(failed)?).await.map_err(failed)?;
        Ok(Response::new(messages::encode(&archiver.map(|archiver| archiver.report()).unwrap_or_default())))
    }

    async fn mark(&self, request: Request<Streaming<Json>>) -> Result<Response<Self::MarkStream>, Status> {
        let (service, (progress, replies)) = (self.clone(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            tokio::select! {
                Err(error) = mark::take_part(&service, request.into_inner(), &progress) => drop(progress.send(Err(failed(error)))),
                () = progress.closed() => {}
            }
        });
        Ok(Response::new(UnboundedReceiverStream::new(replies).boxed()))
    }
}

fn failed(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}
