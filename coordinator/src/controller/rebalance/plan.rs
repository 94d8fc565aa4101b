//! Chooses which shards to move. It uses no clock, randomness or I/O.
//!
//! Draining groups are emptied first. Then sizes are evened out, and then load, as far as that leaves the sizes even.
//! Each step takes the move that does most good, or failing that a swap, so few are needed. Every step lowers the sum of
//! the squares of the groups' totals, so the search ends.

use howdah_common::ids::GroupId;
use std::cmp::Reverse;

/// Load is measured over a moment, so smaller differences are noise.
const LOAD_TOLERANCE: f64 = 0.25;
/// Among steps that do this much of the best one's good, the choice goes by what else they do.
const NEARLY: f64 = 0.9;
/// How many of a group's heaviest shards are tried in swaps.
const SWAP_CANDIDATES: usize = 48;

/// One shard of a co-location, with all its tables.
#[derive(Clone, Copy, Debug)]
pub struct Unit {
    pub group: GroupId,
    /// Numbers its co-location, from 0.
    pub family: usize,
    pub size: u64,
    pub load: u64,
    pub is_movable: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Aim {
    /// How far a group's size may fall short of another's, as a fraction of that.
    pub tolerance: f64,
    pub only_drains: bool,
}

/// Returns each unit that moves, by index, with its target. None moves twice. Groups that are not `accepting` are emptied.
pub fn plan(units: &[Unit], accepting: &[GroupId], aim: Aim) -> Vec<(usize, GroupId)> {
    if accepting.is_empty() {
        return Vec::new();
    }
    let mut board = Board::new(units, accepting);
    // Once something must move it goes further than it has to, so that a little growth calls for no new rebalance.
    let target = aim.tolerance / 2.0;
    if !aim.only_drains {
        if board.next_step(Measure::Size, aim.tolerance, aim.tolerance, None).is_some() {
            while let Some(step) = board.next_step(Measure::Size, target, aim.tolerance, None) {
                board.take(step);
            }
        }
        while let Some(step) = board.next_step(Measure::Load, LOAD_TOLERANCE, LOAD_TOLERANCE, Some(target)) {
            board.take(step);
        }
    }
    let mut moves: Vec<_> = board.places.iter().map(|&place| accepting[place]).enumerate().collect();
    moves.retain(|&(unit, group)| units[unit].group != group && units[unit].is_movable);
    // The long ones begin first, so that none is left to run alone at the end.
    moves.sort_by_key(|&(unit, _)| Reverse(units[unit].size));
    moves
}

#[derive(Clone, Copy)]
enum Measure {
    Size,
    Load,
}

/// `unit` goes to the group at `to`, from which `back` comes in exchange.
#[derive(Clone, Copy)]
struct Step {
    unit: usize,
    to: usize,
    back: Option<usize>,
}

/// Groups are known by their places among those that accept shards.
struct Board<'a> {
    units: &'a [Unit],
    accepting: &'a [GroupId],
    /// Where each unit is by now.
    places: Vec<usize>,
    /// The units that steps may take.
    movable: Vec<usize>,
    /// By measure, and then by group.
    totals: [Vec<f64>; 2],
    /// How many units of each family each group has.
    members: Vec<Vec<i64>>,
}

impl<'a> Board<'a> {
    /// Puts the units of other groups, largest first, each on the smallest group.
    fn new(units: &'a [Unit], accepting: &'a [GroupId]) -> Self {
        let families = units.iter().map(|unit| unit.family + 1).max().unwrap_or(0);
        let mut board = Board {
            units,
            accepting,
            places: vec![0; units.len()],
            movable: (0..units.len()).filter(|&unit| units[unit].is_movable).collect(),
            totals: [(); 2].map(|()| vec![0.0; accepting.len()]),
            members: vec![vec![0; accepting.len()]; families],
        };
        let mut homeless = Vec::new();
        for (index, unit) in units.iter().enumerate() {
            match accepting.iter().position(|&group| group == unit.group) {
                Some(place) => board.count(index, place, 1),
                None => homeless.extend(unit.is_movable.then_some(index)),
            }
        }
        homeless.sort_by_key(|&unit| Reverse(units[unit].size));
        for unit in homeless {
            board.count(unit, board.lightest(Measure::Size), 1);
        }
        board
    }

    fn count(&mut self, unit: usize, place: usize, times: i64) {
        for measure in [Measure::Size, Measure::Load] {
            self.totals[measure as usize][place] += self.weight(measure, unit) * times as f64;
        }
        self.members[self.units[unit].family][place] += times;
        self.places[unit] = place;
    }

    fn take(&mut self, Step { unit, to, back }: Step) {
        let from = self.places[unit];
        for (unit, to) in [(unit, to)].into_iter().chain(back.map(|back| (back, from))) {
            self.count(unit, self.places[unit], -1);
            self.count(unit, to, 1);
        }
    }

    fn weight(&self, measure: Measure, unit: usize) -> f64 {
        match measure {
            Measure::Size => self.units[unit].size as f64,
            Measure::Load => self.units[unit].load as f64,
        }
    }

    fn shifted(&self, measure: Measure, step: Step) -> f64 {
        self.weight(measure, step.unit) - step.back.map_or(0.0, |back| self.weight(measure, back))
    }

    fn gap(&self, measure: Measure, from: usize, to: usize) -> f64 {
        self.totals[measure as usize][from] - self.totals[measure as usize][to]
    }

    /// Half of what the step takes off the sum of squares.
    fn gain(&self, measure: Measure, step: Step) -> f64 {
        let shifted = self.shifted(measure, step);
        shifted * (self.gap(measure, self.places[step.unit], step.to) - shifted)
    }

    fn lightest(&self, measure: Measure) -> usize {
        (0..self.accepting.len()).min_by(|&one, &other| self.gap(measure, one, other).total_cmp(&0.0)).unwrap_or(0)
    }

    /// Steps are made only between groups that differ by more than a tolerance. With `size_tolerance`, they must not
    /// take two groups' sizes further apart than that.
    fn next_step(&self, measure: Measure, for_moves: f64, for_swaps: f64, size_tolerance: Option<f64>) -> Option<Step> {
        let totals = &self.totals[measure as usize];
        let helps = |step: &Step, tolerance: f64| {
            let from = self.places[step.unit];
            let (gap, shifted) = (self.gap(measure, from, step.to), self.shifted(measure, *step));
            // A step that about reverses the gap is not worth making, and nor is a swap that leaves most of it.
            let least = if step.back.is_some() { gap * (1.0 - NEARLY) } else { 0.0 };
            gap > totals[from] * tolerance
                && least < shifted
                && shifted <= gap * NEARLY
                && size_tolerance.is_none_or(|tolerance| self.keeps_sizes(*step, tolerance))
        };
        let lightest = self.lightest(measure);
        let moves = self.movable.iter().map(|&unit| Step { unit, to: lightest, back: None });
        self.choose(measure, moves.filter(|step| helps(step, for_moves)).collect()).or_else(|| {
            let mut heavy: Vec<_> = (0..totals.len()).collect();
            heavy.retain(|&from| self.gap(measure, from, lightest) > totals[from] * for_swaps);
            heavy.sort_by(|&one, &other| totals[other].total_cmp(&totals[one]));
            heavy.into_iter().find_map(|from| {
                self.choose(measure, self.swaps(measure, from).filter(|step| helps(step, for_swaps)).collect())
            })
        })
    }

    fn swaps(&self, measure: Measure, from: usize) -> impl Iterator<Item = Step> {
        let (mut here, elsewhere): (Vec<_>, Vec<_>) = self.movable.iter().partition(|&&unit| self.places[unit] == from);
        here.sort_by(|&one, &other| self.weight(measure, other).total_cmp(&self.weight(measure, one)));
        here.truncate(SWAP_CANDIDATES);
        elsewhere.into_iter().flat_map(move |back: usize| {
            here.clone().into_iter().map(move |unit| Step { unit, to: self.places[back], back: Some(back) })
        })
    }

    fn keeps_sizes(&self, step: Step, tolerance: f64) -> bool {
        let (sizes, shifted) = (&self.totals[Measure::Size as usize], self.shifted(Measure::Size, step));
        let from = self.places[step.unit];
        let after = |place| sizes[place] + shifted * (f64::from(place == step.to) - f64::from(place == from));
        (0..sizes.len()).all(|other| {
            [from, step.to].into_iter().all(|own| {
                let allowed = (sizes[own] - sizes[other]).abs().max(after(own).max(after(other)) * tolerance);
                (after(own) - after(other)).abs() <= allowed
            })
        })
    }

    /// Prefers a unit that moves anyway, then one that spreads its co-location, and then one that evens out load.
    fn choose(&self, measure: Measure, steps: Vec<Step>) -> Option<Step> {
        let best = steps.iter().map(|&step| self.gain(measure, step)).fold(0.0, f64::max);
        let merit = |step: Step| {
            let (unit, from) = (&self.units[step.unit], self.places[step.unit]);
            let crowding = self.members[unit.family][from] - self.members[unit.family][step.to];
            (self.accepting[from] != unit.group, crowding, self.gain(Measure::Load, step), self.gain(measure, step))
        };
        let good = steps.into_iter().filter(|&step| self.gain(measure, step) >= best * NEARLY);
        good.max_by(|&one, &other| merit(one).partial_cmp(&merit(other)).unwrap_or(std::cmp::Ordering::Equal))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    const AIM: Aim = Aim { tolerance: 0.1, only_drains: false };

    fn unit(group: u32, size: u64, load: u64) -> Unit {
        Unit { group: GroupId(group), family: 0, size, load, is_movable: true }
    }

    fn groups(count: u32) -> Vec<GroupId> {
        (1..=count).map(GroupId).collect()
    }

    fn moved(units: &[Unit], moves: &[(usize, GroupId)]) -> Vec<Unit> {
        let mut units = units.to_vec();
        moves.iter().for_each(|&(unit, group)| units[unit].group = group);
        units
    }

    fn extremes(units: &[Unit], groups: &[GroupId], weight: fn(&Unit) -> u64) -> (u64, u64) {
        let total = |&group: &GroupId| units.iter().filter(|unit| unit.group == group).map(weight).sum::<u64>();
        (groups.iter().map(total).min().unwrap(), groups.iter().map(total).max().unwrap())
    }

    /// Skewed shards on all groups but the last, which is new.
    fn random_cluster(seed: u64) -> (Vec<Unit>, Vec<GroupId>) {
        let mut random = StdRng::seed_from_u64(seed);
        let (count, skew, has_load) = (random.random_range(2..=8), random.random_range(1..=4), random.random_bool(0.5));
        let units = (0..random.random_range(0..150)).map(|_| Unit {
            group: GroupId(random.random_range(1..count).min(random.random_range(1..count))),
            family: random.random_range(0..3),
            size: random.random_range(1..=20u64).pow(skew),
            load: if has_load { random.random_range(0..=10u64).pow(3) } else { 0 },
            is_movable: true,
        });
        (units.collect(), groups(count))
    }

    #[test]
    fn sizes_end_within_the_tolerance_where_shards_allow() {
        let mut evened = 0;
        for (seed, (units, groups)) in (0..1000).map(|seed| (seed, random_cluster(seed))) {
            let after = moved(&units, &plan(&units, &groups, AIM));
            let [(_, before), (least, most)] = [&units, &after].map(|units| extremes(units, &groups, |unit| unit.size));
            assert!(most as f64 <= before as f64 / 0.95, "seed {seed} made the largest group larger");
            // With any shard of the largest group, the smallest would have as much.
            let largest = units.iter().map(|unit| unit.size).max().unwrap_or(0);
            assert!((most - least) as f64 <= (most as f64 * 0.1).max(largest as f64 / NEARLY), "seed {seed}");
            if largest * 5 < units.iter().map(|unit| unit.size).sum::<u64>() / groups.len() as u64 {
                assert!(least as f64 >= most as f64 * 0.9, "seed {seed} left {least} and {most}");
                evened += 1;
            }
        }
        assert!(evened > 200, "only {evened} clusters had small enough shards");
    }

    #[test]
    fn a_plan_leaves_nothing_for_the_next() {
        for (seed, (mut units, groups)) in (0..500).map(|seed| (seed, random_cluster(seed))) {
            units.iter_mut().for_each(|unit| unit.load = 0);
            let after = moved(&units, &plan(&units, &groups, AIM));
            assert_eq!(plan(&after, &groups, AIM), [], "seed {seed}");
        }
    }

    #[test]
    fn draining_groups_are_emptied_of_what_can_move_and_each_unit_moves_once() {
        for (seed, (mut units, mut groups)) in (0..500).map(|seed| (seed, random_cluster(seed))) {
            units.iter_mut().step_by(7).for_each(|unit| unit.is_movable = false);
            let (draining, only_drains) = (groups.remove(0), seed % 2 == 0);
            let mut moves = plan(&units, &groups, Aim { only_drains, ..AIM });
            moves.sort();
            assert!(moves.windows(2).all(|pair| pair[0].0 != pair[1].0), "seed {seed}");
            assert!(moves.iter().all(|(unit, to)| units[*unit].is_movable && groups.contains(to)), "seed {seed}");
            assert!(!only_drains || moves.iter().all(|&(unit, _)| units[unit].group == draining), "seed {seed}");
            assert!(moved(&units, &moves).iter().all(|unit| unit.group != draining || !unit.is_movable), "seed {seed}");
        }
    }

    #[test]
    fn equal_shards_take_the_fewest_moves_and_each_colocation_is_spread() {
        for (before, after, each) in [(2, 3, 30), (2, 4, 32), (3, 4, 12), (1, 8, 64), (4, 5, 1000)] {
            let families = (0..2).flat_map(|family| (0..each).map(move |index| (family, 1 + index % before)));
            let units: Vec<_> = families.map(|(family, group)| Unit { family, ..unit(group, 100, 0) }).collect();
            let moves = plan(&units, &groups(after), AIM);
            assert!(moves.len() as u32 <= 2 * each * (after - before) / after, "{before} to {after}: {}", moves.len());
            let (least, most) = extremes(&moved(&units, &moves), &groups(after), |unit| unit.family as u64);
            assert!((most - least) as f64 <= (most as f64 * 0.1).max(1.0), "{before} to {after}: {least}, {most}");
        }
    }

    #[test]
    fn hot_shards_are_swapped_apart_when_sizes_are_even() {
        let units: Vec<_> = (0..16).map(|index| unit(1 + index / 8, 100, if index < 4 { 1000 } else { 10 })).collect();
        let moves = plan(&units, &groups(2), AIM);
        let after = moved(&units, &moves);
        assert_eq!(moves.len(), 4);
        assert_eq!(extremes(&after, &groups(2), |unit| unit.size), (800, 800));
        assert_eq!(extremes(&after, &groups(2), |unit| unit.load), (2060, 2060));
    }
}
