//! The archive in the terms of the admin API, which the CLI also uses where there is no cluster to ask.

use crate::{Archive, Choice, Damage, Kind, PointId, format_time, verify};
use anyhow::{Context, ensure};
use howdah_common::backups::{Credentials, Location, Moment, StoreAccess};
use howdah_common::catalog::Secret;
use howdah_proto::backups::{self as proto, PointKind, RestorePoint, RestorePoints, Verification};
use url::Url;

/// No error quotes a URL, which may hold a password by mistake.
pub fn access(store: proto::Store) -> anyhow::Result<StoreAccess> {
    let proto::Store { location, endpoint, region, keys, machine_credentials } = store;
    if location.starts_with('/') {
        let is_plain = endpoint.is_none() && region.is_none() && keys.is_none() && !machine_credentials;
        ensure!(is_plain, "a folder takes no endpoint, region or credentials");
        return Ok(StoreAccess { location: Location::Folder(location.into()), credentials: Credentials::None });
    }
    let path = location.strip_prefix("s3://").context("a store is an absolute path or s3://bucket/prefix")?;
    let (name, prefix) = path.split_once('/').unwrap_or((path, ""));
    let is_name = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    ensure!(is_name(name), "a bucket's name has only letters, digits, dots, dashes and underscores");
    ensure!(region.as_deref().is_none_or(is_name), "the region is not valid");
    let endpoint = endpoint.as_deref().map(checked_endpoint).transpose()?;
    let credentials = match (keys, machine_credentials) {
        (Some(keys), false) => {
            // They go into headers.
            let secret = |text: String| {
                ensure!(
                    !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic()),
                    "a key must be printable ASCII"
                );
                Ok(Secret(text))
            };
            let session_token = keys.session_token.map(secret).transpose()?;
            Credentials::Keys {
                id: secret(keys.access_key_id)?,
                secret: secret(keys.secret_access_key)?,
                session_token,
            }
        }
        (None, true) => Credentials::Machine,
        _ => anyhow::bail!("a bucket needs either keys or leave to use each machine's own credentials"),
    };
    let location = Location::Bucket { name: name.into(), prefix: prefix.trim_matches('/').into(), endpoint, region };
    Ok(StoreAccess { location, credentials })
}

fn checked_endpoint(text: &str) -> anyhow::Result<String> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.context("the endpoint must be an http:// or https:// URL")?;
    let is_bare = url.username().is_empty() && url.password().is_none() && url.query().or(url.fragment()).is_none();
    ensure!(is_bare, "the endpoint must have no user, password or query");
    Ok(url.as_str().trim_end_matches('/').into())
}

/// Without its keys.
pub fn store(access: &StoreAccess) -> proto::Store {
    let (endpoint, region) = match &access.location {
        Location::Folder(_) => (None, None),
        Location::Bucket { endpoint, region, .. } => (endpoint.clone(), region.clone()),
    };
    let machine_credentials = access.credentials == Credentials::Machine;
    proto::Store { location: access.location.to_string(), endpoint, region, keys: None, machine_credentials }
}

pub fn point(id: &PointId) -> RestorePoint {
    let (kind, name) = match &id.kind {
        Kind::Automatic => (PointKind::Automatic, None),
        Kind::Named(name) => (PointKind::Named, Some(name.clone())),
        Kind::Backup(_) => (PointKind::Backup, None),
    };
    let backup = if let Kind::Backup(backup) = id.kind { Some(format_time(backup)) } else { None };
    RestorePoint { time: id.to_string(), kind: kind.into(), name, backup }
}

pub async fn list(archive: &Archive) -> anyhow::Result<RestorePoints> {
    Ok(RestorePoints { points: archive.points().await?.iter().map(point).collect() })
}

pub async fn verify(archive: &Archive, only: Option<String>) -> anyhow::Result<Verification> {
    let report = verify::verify(archive, only.map(Choice::Exactly).as_ref()).await?;
    let is_intact = |id: &&PointId| report.damage.values().all(|spoilt| spoilt.binary_search(id).is_err());
    let describe = |(Damage(problem), spoilt): (&Damage, &Vec<PointId>)| proto::Damage {
        problem: problem.clone(),
        points: spoilt.iter().map(ToString::to_string).collect(),
    };
    Ok(Verification {
        points: report.points.len() as u64,
        objects: report.objects as u64,
        damage: report.damage.iter().map(describe).collect(),
        newest_intact: report.points.iter().rfind(is_intact).map(point),
    })
}

/// Reads `2027-01-08 14:30:00`, in UTC, also with a `T`, a fraction, and `Z` or an offset such as `+01` or `-05:30`.
pub fn parse_time(text: &str) -> anyhow::Result<Moment> {
    const DATE: usize = "2027-01-08".len();
    let parse = || {
        let (local, offset) = text.split_at(text.rfind(['+', '-']).filter(|&at| at > DATE).unwrap_or(text.len()));
        let local = Moment::from(humantime::parse_rfc3339_weak(local).ok()?);
        let Some((sign, offset)) = offset.split_at_checked(1) else { return Some(local) };
        let (hours, minutes) = offset.split_once(':').unwrap_or((offset, "0"));
        let field = |text: &str, limit| text.parse::<i64>().ok().filter(|value| *value < limit);
        let shift = (field(hours, 24)? * 60 + field(minutes, 60)?) * 60_000_000;
        local.0.checked_add_signed(if sign == "+" { -shift } else { shift }).map(Moment)
    };
    parse().context("expected a time such as \"2027-01-08 14:30:00\" (UTC) or 2027-01-08T15:30:00+01:00")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_may_have_an_offset() {
        for text in
            ["2027-01-08 14:30:00", "2027-01-08T14:30:00.0Z", "2027-01-08 15:30:00+01", "2027-01-08T09:00:00-05:30"]
        {
            assert_eq!(format_time(parse_time(text).unwrap()), "2027-01-08T14:30:00.000000Z", "{text}");
        }
        assert!(parse_time("yesterday").is_err() && parse_time("2027-01-08 14:30:00+0100").is_err());
    }

    #[test]
    fn a_bucket_without_credentials_or_with_them_in_a_url_is_refused() {
        let keys = proto::Keys { access_key_id: "id".into(), secret_access_key: "hush".into(), session_token: None };
        let bucket = proto::Store { location: "s3://b/p/".into(), keys: Some(keys), ..Default::default() };
        assert_eq!(access(bucket.clone()).unwrap().location.to_string(), "s3://b/p");
        for store in [
            proto::Store { keys: None, ..bucket.clone() },
            proto::Store { location: "s3://id:hush@b/p".into(), ..bucket.clone() },
            proto::Store { location: "relative".into(), ..bucket.clone() },
            proto::Store { endpoint: Some("https://id:hush@localhost".into()), ..bucket },
        ] {
            assert!(!access(store).unwrap_err().to_string().contains("hush"));
        }
    }
}
