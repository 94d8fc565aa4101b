//! What is known of a table's rows, for choosing among plans. All of it is estimated, and none of it can change an answer.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use time::{Date, Month};

/// A count that has grown or shrunk by this factor may call for another plan.
const NOTABLE_RATIO: f64 = 1.25;
/// The same for a share of the rows.
const NOTABLE_SHARE: f64 = 0.1;
/// Counts this small are all alike to a plan.
const FEW: f64 = 10.0;

/// Of all the shards of a distributed table, or of one copy of a reference table. Every number is finite.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableStatistics {
    pub rows: f64,
    /// By their numbers in the home group. A column that PostgreSQL has yet to analyse is absent.
    pub columns: BTreeMap<i16, ColumnStatistics>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ColumnStatistics {
    /// The average bytes of a value that is not NULL.
    pub width: f64,
    pub null_fraction: f64,
    /// How many values it has besides NULL.
    pub distinct: f64,
    /// The commonest values as PostgreSQL writes them, each with its share of all rows.
    pub common: Vec<(String, f64)>,
    /// The [`position`]s that divide its values into equal parts, from the least to the greatest. Empty unless it holds
    /// numbers, dates or timestamps.
    pub quantiles: Vec<f64>,
}

impl TableStatistics {
    /// Whether plans made with `earlier` should be made again.
    pub fn differs_much_from(&self, earlier: &TableStatistics) -> bool {
        are_far_apart(self.rows, earlier.rows)
            || !self.columns.keys().eq(earlier.columns.keys())
            || self.columns.values().zip(earlier.columns.values()).any(|(now, then)| now.differs_much_from(then))
    }
}

impl ColumnStatistics {
    /// The share of all rows that have one value, which is None if it is not known.
    pub fn fraction_equal(&self, value: Option<&str>) -> f64 {
        let present = 1.0 - self.null_fraction;
        let Some(value) = value else { return present / self.distinct.max(1.0) };
        // `character(n)` is written with its padding.
        if let Some((_, share)) = self.common.iter().find(|(known, _)| known.trim_end() == value.trim_end()) {
            return *share;
        }
        let rest = present - self.common.iter().map(|(_, share)| share).sum::<f64>();
        rest.max(0.0) / (self.distinct - self.common.len() as f64).max(1.0)
    }

    /// The share of all rows whose value lies below a [`position`]. None without quantiles.
    pub fn fraction_below(&self, position: f64) -> Option<f64> {
        let parts = self.quantiles.len().checked_sub(1).filter(|&parts| parts > 0)?;
        let below = match self.quantiles.partition_point(|&quantile| quantile < position) {
            0 => 0.0,
            above if above > parts => parts as f64,
            above => {
                let (low, high) = (self.quantiles[above - 1], self.quantiles[above]);
                (above - 1) as f64 + (position - low) / (high - low)
            }
        };
        Some(below / parts as f64 * (1.0 - self.null_fraction))
    }

    fn differs_much_from(&self, earlier: &ColumnStatistics) -> bool {
        let has_moved = |&position: &f64| match (self.fraction_below(position), earlier.fraction_below(position)) {
            (Some(now), Some(then)) => (now - then).abs() > NOTABLE_SHARE,
            _ => true,
        };
        are_far_apart(self.distinct, earlier.distinct)
            || are_far_apart(self.width, earlier.width)
            || (self.null_fraction - earlier.null_fraction).abs() > NOTABLE_SHARE
            || self.quantiles.iter().chain(&earlier.quantiles).any(has_moved)
    }
}

fn are_far_apart(one: f64, other: f64) -> bool {
    one.max(other) + FEW > (one.min(other) + FEW) * NOTABLE_RATIO
}

/// Where a value lies on one axis: a number is itself, and an ISO date or timestamp is its seconds since 1970, whatever
/// its time zone.
pub fn position(text: &str) -> Option<f64> {
    // Differences of positions must be finite too.
    text.trim().parse::<f64>().ok().or_else(|| seconds_since_1970(text.trim())).filter(|it| it.abs() < f64::MAX / 4.0)
}

fn seconds_since_1970(text: &str) -> Option<f64> {
    let mut fields = text.split(['-', ' ', 'T', ':', '+']);
    let (year, month, day) = (fields.next()?.parse().ok()?, fields.next()?.parse::<u8>().ok()?, fields.next()?);
    let date = Date::from_calendar_date(year, Month::try_from(month).ok()?, day.parse().ok()?).ok()?;
    let clock = fields.zip([3600.0, 60.0, 1.0]).map_while(|(field, unit)| Some(field.parse::<f64>().ok()? * unit));
    Some(date.midnight().assume_utc().unix_timestamp() as f64 + clock.sum::<f64>())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn column() -> ColumnStatistics {
        let common = vec![("a  ".to_owned(), 0.3)];
        ColumnStatistics { width: 4.0, null_fraction: 0.2, distinct: 11.0, common, quantiles: vec![0.0, 10.0, 110.0] }
    }

    #[test]
    fn values_have_positions() {
        assert_eq!(position("-1.5e3"), Some(-1500.0));
        assert_eq!(position("1970-01-02"), Some(86_400.0));
        assert_eq!(position("1970-01-01 01:02:03.5+00"), Some(3723.5));
        for text in ["NaN", "-Infinity", "infinity", "1970-13-01", "", "$1.00", "1970-01-01 inf"] {
            assert_eq!(position(text), None, "{text}");
        }
    }

    #[test]
    fn fractions_leave_out_nulls_and_common_values() {
        let column = column();
        assert_eq!([Some("a"), Some("b")].map(|value| column.fraction_equal(value)), [0.3, 0.05]);
        let below = [-1.0, 5.0, 60.0, 200.0].map(|position| (column.fraction_below(position).unwrap() * 100.0).round());
        assert_eq!(below, [0.0, 20.0, 60.0, 80.0]);
    }

    #[test]
    fn only_a_large_change_counts() {
        let table = |rows, column| TableStatistics { rows, columns: [(1, column)].into() };
        let earlier = table(1000.0, column());
        assert!(!table(1100.0, ColumnStatistics { distinct: 12.0, ..column() }).differs_much_from(&earlier));
        assert!(table(2000.0, column()).differs_much_from(&earlier));
        let shifted = ColumnStatistics { quantiles: vec![0.0, 100.0, 110.0], ..column() };
        assert!(table(1000.0, shifted).differs_much_from(&earlier));
    }
}
