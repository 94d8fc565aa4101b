//! The faults that a seed chooses.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use std::fmt;
use std::time::Duration;

/// The failpoints of a commit, of a cut and of recovery. Each begins with the role of its daemon.
pub const STEPS: [&str; 14] = [
    "coordinator-after-propose",
    "coordinator-before-vote",
    "worker-before-vote",
    "worker-after-vote",
    "coordinator-after-vote",
    "worker-after-stamp",
    "worker-after-verdict",
    "worker-before-commit",
    "worker-after-commit",
    "coordinator-after-decision",
    "coordinator-before-settle",
    "worker-after-resolution",
    "worker-before-forget",
    "worker-before-snapshot",
];
/// Those of a move or a split. Only Raft's leader reaches a cut-over.
pub const MOVE_STEPS: [&str; 13] = [
    "worker-sync-after-publish",
    "worker-sync-after-build",
    "worker-sync-after-slot",
    "worker-sync-while-copying",
    "worker-sync-inside-window",
    "worker-sync-after-load",
    "worker-sync-before-comparing",
    "coordinator-cut-over-after-pause",
    "coordinator-cut-over-after-fence",
    "coordinator-cut-over-after-catch-up",
    "coordinator-cut-over-before-commit",
    "coordinator-cut-over-after-commit",
    "worker-sync-before-tidying",
];
/// There are so many coordinators, and so many workers.
pub const DAEMONS_OF_A_ROLE: u32 = 3;
/// Longer than a vote waits for its verdict, and than a daemon for the answer to a ping.
const LONG_MILLISECONDS: std::ops::Range<u64> = 10_500..14_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    Kill,
    Pause,
    /// Cuts it off from every other daemon.
    Isolate,
    /// Cuts it off from some of them.
    Split,
    KillPostgres,
    /// One backend, after which PostgreSQL restarts itself.
    KillBackend,
    PausePostgres,
    /// PostgreSQL lives on, but its worker's connections end and no new ones reach it.
    DetachPostgres,
    KillEverything,
    /// A worker and its PostgreSQL.
    KillMachine,
    PauseMachine,
    /// A worker comes back with no data.
    LoseDisk,
    Switchover,
    FillDisk,
}

/// What a cluster has beyond the usual.
#[derive(Clone, Copy, Default)]
pub struct Equipment {
    /// In each group.
    pub standbys: u32,
    pub has_small_disks: bool,
    /// Its shards are moved and split meanwhile.
    pub has_moves: bool,
    /// Further workers join and leave meanwhile. It needs moves.
    pub has_visitors: bool,
}

const OF_ANY_DAEMON: [Harm; 4] = [Harm::Kill, Harm::Pause, Harm::Isolate, Harm::Split];
const OF_WORKERS: [Harm; 4] = [Harm::KillPostgres, Harm::KillBackend, Harm::PausePostgres, Harm::DetachPostgres];

const OF_PRIMARIES: [Harm; 4] = [Harm::KillMachine, Harm::PauseMachine, Harm::LoseDisk, Harm::Switchover];
const OF_STANDBYS: [Harm; 5] = [Harm::KillMachine, Harm::Pause, Harm::Isolate, Harm::PausePostgres, Harm::LoseDisk];
/// Ends the name of a victim that is whichever worker is a standby of that group at the time.
pub const STANDBY: &str = "-standby";

/// `worker-2` is whichever worker is that group's primary at the time.
#[derive(Clone, Debug)]
pub struct Blow {
    pub harm: Harm,
    pub victim: String,
}

/// Blows that wait until a daemon has stopped at a failpoint.
#[derive(Clone, Debug)]
pub struct Trap {
    pub step: &'static str,
    pub daemon: String,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub trap: Option<Trap>,
    pub blows: Vec<Blow>,
    pub duration: Duration,
}

#[derive(Clone, Copy)]
enum Kind {
    Plain(&'static str, Harm),
    At(&'static str),
    OnStandby(Harm),
}

impl Fault {
    /// Every kind comes once before any comes again. With `long`, some faults outlast the daemons' timeouts.
    pub fn series(count: usize, long: bool, equipment: Equipment, random: &mut StdRng) -> Vec<Fault> {
        let of_workers = OF_ANY_DAEMON.into_iter().chain(OF_WORKERS).chain([Harm::KillEverything]);
        let mut kinds = Vec::from(OF_ANY_DAEMON.map(|harm| Kind::Plain("coordinator", harm)));
        kinds.extend(of_workers.map(|harm| Kind::Plain("worker", harm)).chain(STEPS.map(Kind::At)));
        kinds.extend(MOVE_STEPS.into_iter().filter(|_| equipment.has_moves).map(Kind::At));
        if equipment.standbys > 0 {
            kinds.extend(OF_PRIMARIES.repeat(2).into_iter().map(|harm| Kind::Plain("worker", harm)));
            kinds.extend(OF_STANDBYS.map(Kind::OnStandby));
        }
        if equipment.has_small_disks {
            kinds.extend([Kind::Plain("worker", Harm::FillDisk); 6]);
            kinds.extend((equipment.standbys > 0).then_some(Kind::OnStandby(Harm::FillDisk)));
        }
        let fault = |index: usize| {
            if index.is_multiple_of(kinds.len()) {
                kinds.shuffle(random);
            }
            let mut fault = Fault::of(kinds[index % kinds.len()], long, random);
            // Whatever the seed, the first round has a kill at every step of a move.
            if let Some(trap) = fault.trap.as_ref().filter(|it| index < kinds.len() && MOVE_STEPS.contains(&it.step)) {
                fault.blows = vec![Blow { harm: Harm::Kill, victim: trap.daemon.clone() }];
            }
            // Two in three then outlast the failure timeout.
            if equipment.standbys > 0 && !LONG_MILLISECONDS.contains(&(fault.duration.as_millis() as u64)) {
                fault.duration *= 2;
            }
            fault
        };
        (0..count).map(fault).collect()
    }

    /// Gives the trap's part, and the blows that were meant for its daemon, to the one that it has caught.
    pub fn turn_on(&mut self, caught: &str) {
        let Some(trap) = &mut self.trap else { return };
        let chosen = std::mem::replace(&mut trap.daemon, caught.into());
        for Blow { victim, .. } in &mut self.blows {
            if *victim == chosen {
                *victim = caught.into();
            } else if victim == caught {
                victim.clone_from(&chosen);
            }
        }
    }

    /// Kills a daemon at this step.
    pub fn death_at(step: &'static str, random: &mut StdRng) -> Fault {
        let trap = Trap::at(step, random);
        let blows = vec![Blow { harm: Harm::Kill, victim: trap.daemon.clone() }];
        Fault { trap: Some(trap), blows, duration: Duration::ZERO }
    }

    fn of(kind: Kind, long: bool, random: &mut StdRng) -> Fault {
        let (trap, first) = match kind {
            Kind::Plain(role, harm) => (None, Blow { harm, victim: daemon(role, random) }),
            Kind::OnStandby(harm) => (None, Blow { harm, victim: daemon("worker", random) + STANDBY }),
            Kind::At(step) => {
                let trap = Trap::at(step, random);
                let victim = if random.random_ratio(2, 3) { trap.daemon.clone() } else { any_daemon(random) };
                (Some(trap), Blow::on(victim, random))
            }
        };
        let second = Some(Blow::on(any_daemon(random), random)).filter(|second| {
            random.random_ratio(1, 3) && second.victim != first.victim && first.harm != Harm::KillEverything
        });
        let milliseconds = if long && random.random_ratio(1, 16) { LONG_MILLISECONDS } else { 0..1500 };
        let duration = Duration::from_millis(random.random_range(milliseconds));
        Fault { trap, blows: [first].into_iter().chain(second).collect(), duration }
    }
}

impl Trap {
    fn at(step: &'static str, random: &mut StdRng) -> Trap {
        Trap { step, daemon: daemon(role_of(step), random) }
    }

    /// Whether the first daemon to reach the step stands in for the one that was chosen, which may seldom get there.
    pub fn takes_any_daemon(&self) -> bool {
        self.lure().is_some() || ["worker-before-forget", "worker-after-resolution"].contains(&self.step)
    }

    /// The workload that leads to the step, unless the frequent ones do.
    pub fn lure(&self) -> Option<&'static str> {
        match self.step {
            "coordinator-after-propose" | "coordinator-before-settle" => Some("migrations"),
            step => MOVE_STEPS.contains(&step).then_some("moves"),
        }
    }
}

impl Blow {
    fn on(victim: String, random: &mut StdRng) -> Blow {
        let harms = if role_of(&victim) == "worker" && random.random() { OF_WORKERS } else { OF_ANY_DAEMON };
        Blow { harm: *harms.choose(random).expect("there are harms"), victim }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let blows: Vec<_> = self.blows.iter().map(|blow| format!("{:?} {}", blow.harm, blow.victim)).collect();
        write!(formatter, "{} for {:?}", blows.join(" and "), self.duration)?;
        self.trap.iter().try_for_each(|trap| write!(formatter, ", with {} at {}", trap.daemon, trap.step))
    }
}

fn daemon(role: &str, random: &mut StdRng) -> String {
    format!("{role}-{}", random.random_range(1..=DAEMONS_OF_A_ROLE))
}

fn any_daemon(random: &mut StdRng) -> String {
    daemon(if random.random() { "worker" } else { "coordinator" }, random)
}

pub fn role_of(name: &str) -> &str {
    name.split('-').next().unwrap_or(name)
}
