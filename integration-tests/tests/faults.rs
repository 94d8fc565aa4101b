//! The fault harness. `HOWDAH_FAULTS` and `HOWDAH_SEED` choose more and other faults, and `HOWDAH_STANDBYS`,
//! `HOWDAH_FULL_DISK`, `HOWDAH_MOVES` and `HOWDAH_VISITORS` more kinds.

use howdah_integration_tests::faults::{Blow, Equipment, Fault, Harm, MOVE_STEPS, STEPS, Trial};
use howdah_integration_tests::number_from_environment;
use rand::SeedableRng;
use rand::rngs::StdRng;
use std::time::Duration;

const SHORT_RUN: u64 = 6;

fn survive(has_moves: bool, choose: impl FnOnce(Equipment, &mut StdRng) -> Vec<Fault>) {
    let seed = number_from_environment("HOWDAH_SEED", 1);
    let standbys = number_from_environment("HOWDAH_STANDBYS", 0) as u32;
    let is_set = |name| number_from_environment(name, 0) > 0;
    let has_visitors = is_set("HOWDAH_VISITORS");
    let has_moves = has_moves || has_visitors || is_set("HOWDAH_MOVES");
    let equipment = Equipment { standbys, has_small_disks: is_set("HOWDAH_FULL_DISK"), has_moves, has_visitors };
    let faults = choose(equipment, &mut StdRng::seed_from_u64(seed));
    Trial::conduct(seed, equipment, async |mut trial| {
        for fault in faults {
            trial.survive(&fault).await;
        }
        let violations = trial.finish().await;
        assert!(violations.is_empty(), "with seed {seed}:\n{}", violations.join("\n"));
    });
}

#[test]
fn random_faults_break_no_promise() {
    let count = number_from_environment("HOWDAH_FAULTS", SHORT_RUN);
    survive(false, |equipment, random| Fault::series(count as usize, count > SHORT_RUN, equipment, random));
}

#[test]
fn a_death_at_any_step_breaks_no_promise() {
    survive(false, |_, random| STEPS.map(|step| Fault::death_at(step, random)).into());
}

/// `HOWDAH_MOVES` makes it every step.
#[test]
fn a_death_in_a_move_breaks_no_promise() {
    let steps = match number_from_environment("HOWDAH_MOVES", 0) {
        0 => &["worker-sync-while-copying", "worker-sync-before-comparing"][..],
        _ => &MOVE_STEPS,
    };
    survive(true, |_, random| steps.iter().map(|step| Fault::death_at(step, random)).collect());
}

/// One worker rolls back what it was told to commit.
#[test]
fn a_planted_loss_of_commits_is_caught() {
    Trial::conduct(1, Equipment::default(), async |mut trial| {
        let isolation = vec![Blow { harm: Harm::Isolate, victim: "worker-2".into() }];
        trial.survive(&Fault { trap: None, blows: isolation, duration: Duration::from_millis(300) }).await;
        trial.cluster().kill("worker-2").await;
        trial.cluster().restart_with("worker-2", &[("FAILPOINTS", "planted-lost-commit=1*return")]).await;
        trial.demand_progress(5).await;
        let violations = trial.finish().await;
        let losses = ["wrong total", "wrong batch", "lost write", "wrong table"];
        assert!(violations.iter().any(|it| losses.iter().any(|loss| it.starts_with(loss))), "{violations:#?}");
    });
}
