//! Makes a table's statistics from what PostgreSQL knows of some of its shards.

use howdah_common::ids::TableId;
use howdah_common::statistics::{ColumnStatistics, TableStatistics, position};
use serde::Deserialize;
use std::collections::BTreeMap;

const QUANTILE_PARTS: usize = 16;
const COMMON_VALUES: usize = 10;
/// The catalog is no place for long values.
const LONGEST_COMMON_VALUE: usize = 64;

/// One group's part of a table, as `howdah.measure` gives it.
#[derive(Deserialize)]
pub struct Part {
    pub name: String,
    /// These three hold in the home group only.
    pub id: TableId,
    pub is_reference: bool,
    pub numbers: BTreeMap<String, i16>,
    /// The column whose values each lie in one shard.
    pub key: Option<String>,
    pub rows: f64,
    /// By column, one for each shard that was looked at.
    pub samples: BTreeMap<String, Vec<Sample>>,
}

/// A row of `pg_stats`.
#[derive(Clone, Default, Deserialize)]
pub struct Sample {
    rows: f64,
    width: f64,
    null_fraction: f64,
    distinct: f64,
    has_positions: bool,
    common: Vec<String>,
    shares: Vec<f64>,
    /// Of the values that are not common.
    histogram: Vec<String>,
}

pub fn table(home: &Part, others: &[&Part]) -> TableStatistics {
    let parts = || [home].into_iter().chain(others.iter().copied().filter(|_| !home.is_reference));
    let rows = parts().map(|part| part.rows).sum::<f64>().round();
    let measured = home.numbers.iter().filter_map(|(name, &number)| {
        let samples = parts().flat_map(|part| part.samples.get(name)).flatten();
        let samples: Vec<_> = samples.filter(|sample| sample.rows > 0.0).collect();
        (!samples.is_empty()).then(|| (number, column(&samples, rows, home.key.as_ref() == Some(name))))
    });
    TableStatistics { rows, columns: measured.collect() }
}

impl Sample {
    fn values(&self) -> f64 {
        self.rows * (1.0 - self.null_fraction)
    }

    /// Positions, each with the number of rows that it stands for.
    fn points(&self) -> impl Iterator<Item = (f64, f64)> {
        let rest = (self.values() - self.rows * self.shares.iter().sum::<f64>()).max(0.0);
        let common = self.common.iter().zip(self.shares.iter().map(|share| share * self.rows));
        let bounds = self.histogram.iter().map(move |bound| (bound, rest / self.histogram.len() as f64));
        common.chain(bounds).filter(|_| self.has_positions).filter_map(|(text, rows)| Some((position(text)?, rows)))
    }
}

fn column(samples: &[&Sample], rows: f64, is_key: bool) -> ColumnStatistics {
    let total = |of: &dyn Fn(&Sample) -> f64| samples.iter().map(|sample| of(sample)).sum::<f64>();
    let (sampled_rows, sampled_values) = (total(&|it| it.rows), total(&Sample::values));
    if sampled_values <= 0.0 {
        return ColumnStatistics { null_fraction: 1.0, ..ColumnStatistics::default() };
    }
    let values = rows * sampled_values / sampled_rows;
    let mut points: Vec<_> = samples.iter().flat_map(|sample| sample.points()).collect();
    points.sort_by(|one, other| one.0.total_cmp(&other.0));

    // A shard that covers a narrow range, as one filled in order of time does, has most of the rows in it.
    let coverage = |sample: &Sample| {
        let others_seen = (sampled_rows * share_spanned(sample, &points) - sample.rows).max(0.0);
        let others = others_seen * (rows - sample.rows).max(0.0) / (sampled_rows - sample.rows).max(1.0);
        match is_key {
            true => 1.0,
            false if samples.len() == 1 => (sample.rows / rows).min(1.0),
            false => sample.rows / (sample.rows + others),
        }
    };
    let repeats = repeats(
        total(&|it| it.distinct) / sampled_values,
        total(&|it| coverage(it) * it.values()) / sampled_values,
        values,
    );
    let most_in_a_shard = samples.iter().map(|sample| sample.distinct).fold(1.0, f64::max);
    ColumnStatistics {
        width: total(&|it| it.width * it.values()) / sampled_values,
        null_fraction: (1.0 - sampled_values / sampled_rows).max(0.0),
        distinct: (values / repeats).max(most_in_a_shard).min(values.max(1.0)).round(),
        common: common_values(samples, sampled_rows),
        quantiles: quantiles(&points),
    }
}

/// The share of the table's values that lie between a shard's least and greatest. `points` are in order.
fn share_spanned(sample: &Sample, points: &[(f64, f64)]) -> f64 {
    let own = || sample.points().map(|(position, _)| position);
    let Some((low, high)) = own().reduce(f64::min).zip(own().reduce(f64::max)) else { return 1.0 };
    let inside = &points[points.partition_point(|it| it.0 < low)..points.partition_point(|it| it.0 <= high)];
    let weight = |points: &[(f64, f64)]| points.iter().map(|(_, rows)| rows).sum::<f64>().max(f64::MIN_POSITIVE);
    weight(inside) / weight(points)
}

/// How many rows share each value, given the distinct values for each row of a shard that has `coverage` of the rows.
///
/// A value that `m` rows have is in the shard with probability `1 - (1 - coverage)^m`. That is solved for `m`.
fn repeats(distinct_per_row: f64, coverage: f64, most: f64) -> f64 {
    let (mut low, mut high) = (1.0, most.max(1.0));
    for _ in 0..40 {
        let middle = f64::sqrt(low * high);
        let expected = (1.0 - (1.0 - coverage.min(1.0)).powf(middle)) / (coverage * middle);
        *(if expected > distinct_per_row { &mut low } else { &mut high }) = middle;
    }
    low
}

fn common_values(samples: &[&Sample], sampled_rows: f64) -> Vec<(String, f64)> {
    let mut shares = BTreeMap::<&str, f64>::new();
    for sample in samples {
        for (value, share) in sample.common.iter().zip(&sample.shares) {
            *shares.entry(value).or_default() += share * sample.rows / sampled_rows;
        }
    }
    let mut shares: Vec<_> = shares.into_iter().filter(|(value, _)| value.len() <= LONGEST_COMMON_VALUE).collect();
    shares.sort_by(|one, other| other.1.total_cmp(&one.1));
    shares.into_iter().take(COMMON_VALUES).map(|(value, share)| (value.to_owned(), share)).collect()
}

fn quantiles(points: &[(f64, f64)]) -> Vec<f64> {
    let Some(&(greatest, _)) = points.last() else { return Vec::new() };
    let part = points.iter().map(|(_, rows)| rows).sum::<f64>() / QUANTILE_PARTS as f64;
    let (mut quantiles, mut passed) = (Vec::new(), 0.0);
    for &(position, rows) in points {
        passed += rows;
        while quantiles.len() < QUANTILE_PARTS && passed >= part * quantiles.len() as f64 {
            quantiles.push(position);
        }
    }
    quantiles.resize(QUANTILE_PARTS + 1, greatest);
    quantiles
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    const ROWS: usize = 64_000;
    const SHARDS: usize = 32;

    /// Estimates from half of the shards, which are filled one after another.
    fn estimate(value: impl FnMut(usize) -> usize) -> ColumnStatistics {
        let sample = |shard: &[usize]| {
            let mut values = shard.to_vec();
            values.sort_unstable();
            let histogram = (0..=20).map(|bound| values[bound * (values.len() - 1) / 20].to_string()).collect();
            values.dedup();
            let (rows, distinct) = (shard.len() as f64, values.len() as f64);
            Sample { rows, distinct, histogram, has_positions: true, ..Sample::default() }
        };
        let values: Vec<_> = (0..ROWS).map(value).collect();
        let samples: Vec<_> = values.chunks(ROWS / SHARDS).step_by(2).map(sample).collect();
        column(&samples.iter().collect::<Vec<_>>(), ROWS as f64, false)
    }

    fn assert_near(found: f64, expected: f64, factor: f64) {
        assert!(found < expected * factor && found > expected / factor, "{found} is far from {expected}");
    }

    #[test]
    fn values_that_shards_share_are_counted_once() {
        let mut random = StdRng::seed_from_u64(1);
        for count in [7, 500, 10_000] {
            let column = estimate(|_| random.random_range(0..count));
            assert_near(column.distinct, count as f64, 1.2);
            assert_near(column.fraction_below(count as f64 / 2.0).unwrap(), 0.5, 1.2);
        }
    }

    #[test]
    fn shards_that_cover_different_ranges_add_up() {
        assert_near(estimate(|row| row).distinct, ROWS as f64, 1.1);
        assert_near(estimate(|row| row / 100).distinct, ROWS as f64 / 100.0, 1.1);
    }
}
