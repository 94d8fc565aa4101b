//! What `howdah backup` prints.

use crate::status::table;
use howdah_client::backups::{BackupStatus, GroupStatus, PointKind, RestorePoint, Verification};
use serde_json::{Value, json};
use std::time::{Duration, Instant};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub fn status(status: &BackupStatus, as_json: bool) -> String {
    if as_json {
        return format!("{:#}", status_json(status));
    }
    let problems = status.problems.iter().map(|problem| format!(" PROBLEM: {problem}"));
    let Some(policy) = &status.policy else {
        return [" Backups are off.".into()].into_iter().chain(problems).collect::<Vec<_>>().join("\n");
    };
    let every = |seconds| if seconds == 0 { "on request".into() } else { format!("every {}", duration(seconds)) };
    let or_none = |time: &Option<String>| time.clone().unwrap_or_else(|| "none".into());
    let facts = [
        ("Store", policy.store.as_ref().map(|store| store.location.clone()).unwrap_or_default()),
        ("Backups", every(policy.backup_interval_seconds())),
        (
            "Restore points",
            format!("{}, kept for {}", every(policy.point_interval_seconds()), duration(policy.retention_seconds())),
        ),
        ("Backlog limit", megabytes(policy.backlog_limit_bytes())),
        ("Running backup", or_none(&status.running_backup)),
        ("Newest backup", or_none(&status.newest_backup)),
        ("Newest point", or_none(&status.newest_point)),
    ];
    let groups = status.groups.iter().map(|group| {
        let copying = group.copied_bytes.map(megabytes).unwrap_or_default();
        [
            group.group.to_string(),
            or_none(&group.base),
            copying,
            or_none(&group.archived_lsn),
            megabytes(group.backlog_bytes),
        ]
    });
    let groups = format!("\n{}", table(["GROUP", "BASE", "COPYING", "ARCHIVED WAL", "BACKLOG"], groups));
    let lines = facts.into_iter().map(|(name, value)| format!(" {name:<16}{value}"));
    lines.chain([groups]).chain(problems).collect::<Vec<_>>().join("\n")
}

fn status_json(status: &BackupStatus) -> Value {
    let policy = status.policy.as_ref().map(|policy| {
        json!({
            "store": policy.store.as_ref().map(|store| &store.location),
            "backup_interval_seconds": policy.backup_interval_seconds,
            "point_interval_seconds": policy.point_interval_seconds,
            "retention_seconds": policy.retention_seconds,
            "backlog_limit_bytes": policy.backlog_limit_bytes,
        })
    });
    let groups = status.groups.iter().map(|group| {
        json!({
            "group": group.group,
            "base": group.base,
            "copied_bytes": group.copied_bytes,
            "archived_lsn": group.archived_lsn,
            "backlog_bytes": group.backlog_bytes,
        })
    });
    json!({
        "policy": policy,
        "running_backup": status.running_backup,
        "newest_backup": status.newest_backup,
        "newest_point": status.newest_point,
        "groups": Vec::from_iter(groups),
        "problems": status.problems,
    })
}

pub fn points(points: &[RestorePoint], shows_all: bool, as_json: bool) -> String {
    if as_json {
        return format!("{:#}", Value::from_iter(points.iter().map(point_json)));
    }
    let is_automatic = |point: &RestorePoint| point.kind() == PointKind::Automatic;
    let row = |point: &RestorePoint| [point.time.clone(), kind(point), point.name.clone().unwrap_or_default()];
    let rows =
        points.chunk_by(|one, next| !shows_all && is_automatic(one) && is_automatic(next)).flat_map(|run| match run {
            [first, between @ .., last] if between.len() > 1 => {
                vec![row(first), [format!("({} more)", between.len()), kind(first), String::new()], row(last)]
            }
            _ => run.iter().map(row).collect(),
        });
    table(["RESTORE POINT", "KIND", "NAME"], rows)
}

fn point_json(point: &RestorePoint) -> Value {
    json!({ "time": point.time, "kind": kind(point), "name": point.name, "backup": point.backup })
}

fn kind(point: &RestorePoint) -> String {
    point.kind().as_str_name().to_lowercase()
}

pub fn verification(found: &Verification, as_json: bool) -> String {
    if as_json {
        let damage =
            Value::from_iter(found.damage.iter().map(|it| json!({ "problem": it.problem, "points": it.points })));
        let newest = found.newest_intact.as_ref().map(point_json);
        let all =
            json!({ "points": found.points, "objects": found.objects, "damage": damage, "newest_intact": newest });
        return format!("{all:#}");
    }
    let lines = found.damage.iter().map(|damage| match &damage.points[..] {
        [first, .., last] => {
            format!("{}; it spoils {} restore points, {first} to {last}", damage.problem, damage.points.len())
        }
        points => format!("{}; it spoils the restore point {}", damage.problem, points.concat()),
    });
    let summary = format!(
        "Restore points verified: {}. Objects read: {}. Problems found: {}. Newest intact point: {}",
        found.points,
        found.objects,
        found.damage.len(),
        found.newest_intact.as_ref().map_or("none", |point| &point.time)
    );
    lines.chain([summary]).collect::<Vec<_>>().join("\n")
}

/// Tells of a running backup on standard error: of each problem once, and of the rest now and then.
#[derive(Default)]
pub struct Progress {
    shown: Option<Instant>,
    problems: Vec<String>,
}

impl Progress {
    pub fn show(&mut self, backup: &str, status: &BackupStatus) {
        // Their figures change all the time.
        let gist = |problem: &String| problem.replace(|c: char| c.is_ascii_digit(), "");
        for problem in status.problems.iter().filter(|problem| !self.problems.contains(&gist(problem))) {
            eprintln!("warning: {problem}");
        }
        self.problems = status.problems.iter().map(gist).collect();
        if self.shown.get_or_insert_with(Instant::now).elapsed() >= PROGRESS_INTERVAL {
            let describe = |group: &GroupStatus| match (group.base.as_deref() >= Some(backup), group.copied_bytes) {
                (true, _) => format!("group {}: done", group.group),
                (false, bytes) => format!("group {}: {}", group.group, bytes.map_or("waiting".into(), megabytes)),
            };
            eprintln!("{}", status.groups.iter().map(describe).collect::<Vec<_>>().join(", "));
            self.shown = Some(Instant::now());
        }
    }
}

fn duration(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}

fn megabytes(bytes: u64) -> String {
    format!("{} MB", bytes >> 20)
}
