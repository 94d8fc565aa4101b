//! Time, chance and the network. Everything runs on one thread against a virtual clock, so a seed fixes the whole run.

use futures::channel::{mpsc, oneshot};
use futures::executor::{LocalPool, LocalSpawner};
use futures::future::{AbortHandle, abortable};
use futures::task::LocalSpawnExt;
use futures::{FutureExt, StreamExt};
use rand::distr::uniform::{SampleRange, SampleUniform};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

/// How long each message and each step in PostgreSQL takes, and how often it goes wrong.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub least_delay: Duration,
    /// The chance of a delay that is longer than a cut's patience, and a fifth of it that of outlasting every timeout.
    pub lateness: f64,
    /// The chance that a connection breaks.
    pub loss: f64,
}

pub struct World {
    pub weather: Cell<Weather>,
    random: RefCell<StdRng>,
    now: Cell<Duration>,
    timers: RefCell<BTreeMap<Duration, Vec<oneshot::Sender<()>>>>,
    spawner: LocalSpawner,
}

/// The tasks of one run of a daemon. They stop wherever they are when it is killed.
#[derive(Default)]
pub struct Life(RefCell<Vec<AbortHandle>>);

/// One end of an ordered connection. Dropping it closes the other, after what it has sent.
pub struct Socket<Out, In> {
    outgoing: mpsc::UnboundedSender<Out>,
    pub incoming: mpsc::UnboundedReceiver<In>,
}

impl World {
    /// Returns `None` if `main` has not ended by the `deadline`.
    pub fn run<T: 'static>(
        seed: u64,
        deadline: Duration,
        main: impl AsyncFnOnce(Rc<World>) -> T + 'static,
    ) -> Option<T> {
        let mut pool = LocalPool::new();
        let world = Rc::new(World {
            weather: Cell::default(),
            random: StdRng::seed_from_u64(seed).into(),
            now: Cell::default(),
            timers: RefCell::default(),
            spawner: pool.spawner(),
        });
        let (own, life) = (world.clone(), Life::default());
        let mut ended = life.spawn(&world, async move { main(own).await });
        loop {
            pool.run_until_stalled();
            if let Ok(Some(outcome)) = ended.try_recv() {
                return Some(outcome);
            }
            let (time, sleepers) = world.timers.borrow_mut().pop_first().filter(|(time, _)| *time < deadline)?;
            world.now.set(time);
            sleepers.into_iter().for_each(|sleeper| sleeper.send(()).unwrap_or_default());
        }
    }

    pub fn chance(&self, probability: f64) -> bool {
        self.random.borrow_mut().random_bool(probability)
    }

    pub fn among<T: SampleUniform>(&self, range: impl SampleRange<T>) -> T {
        self.random.borrow_mut().random_range(range)
    }

    pub fn breaks(&self) -> bool {
        self.chance(self.weather.get().loss)
    }

    pub async fn sleep(&self, duration: Duration) {
        let (sleeper, woken) = oneshot::channel();
        self.timers.borrow_mut().entry(self.now.get() + duration).or_default().push(sleeper);
        woken.await.ok();
    }

    pub async fn delay(&self) {
        let Weather { least_delay, lateness, .. } = self.weather.get();
        let most = match () {
            () if !self.chance(lateness) => 2,
            () if !self.chance(0.2) => 300,
            () => 15_000,
        };
        self.sleep(least_delay + self.among(Duration::ZERO..Duration::from_millis(most))).await;
    }

    pub async fn timeout<T>(&self, patience: Duration, future: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            outcome = future => Some(outcome),
            () = self.sleep(patience) => None,
        }
    }

    /// Each direction is late and breaks by itself, so one end may hear of a break long after the other.
    pub fn connect<A: 'static, B: 'static>(self: &Rc<Self>) -> (Socket<A, B>, Socket<B, A>) {
        let ((to_far, at_far), (to_near, at_near)) = (self.wire(), self.wire());
        (Socket { outgoing: to_far, incoming: at_near }, Socket { outgoing: to_near, incoming: at_far })
    }

    fn wire<T: 'static>(self: &Rc<Self>) -> (mpsc::UnboundedSender<T>, mpsc::UnboundedReceiver<T>) {
        let ((input, mut sent), (delivered, output), world) = (mpsc::unbounded(), mpsc::unbounded(), self.clone());
        let carry = async move {
            loop {
                let message = sent.next().await;
                world.delay().await;
                let Some(message) = message.filter(|_| !world.breaks()) else { return };
                delivered.unbounded_send(message).ok();
            }
        };
        self.spawner.spawn_local(carry).expect("the world has ended");
        (input, output)
    }
}

impl Life {
    /// The receiver is cancelled if the daemon dies first.
    pub fn spawn<T: 'static>(&self, world: &World, task: impl Future<Output = T> + 'static) -> oneshot::Receiver<T> {
        let (sender, receiver) = oneshot::channel();
        let (task, handle) = abortable(task.map(|outcome| sender.send(outcome).is_ok()));
        self.0.borrow_mut().push(handle);
        world.spawner.spawn_local(task.map(drop)).expect("the world has ended");
        receiver
    }

    pub fn kill(&self) {
        self.0.take().iter().for_each(AbortHandle::abort);
    }
}

impl<Out, In> Socket<Out, In> {
    pub fn send(&self, message: Out) {
        self.outgoing.unbounded_send(message).ok();
    }

    pub fn close(&self) {
        self.outgoing.close_channel();
    }

    /// Returns `None` once the connection has closed or broken.
    pub async fn receive(&mut self) -> Option<In> {
        self.incoming.next().await
    }
}
