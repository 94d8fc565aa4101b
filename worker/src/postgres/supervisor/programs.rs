//! Finds PostgreSQL's programs.

use anyhow::bail;
use std::cmp::Reverse;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const SUPPORTED: RangeInclusive<u32> = 15..=18;

/// Where packages put a major version, which stands for `{}`.
const VERSIONED_PLACES: [&str; 4] =
    ["/usr/lib/postgresql/{}/bin", "/usr/pgsql-{}/bin", "/usr/libexec/postgresql{}", "/usr/lib/postgresql{}/bin"];
const SOURCE_BUILD_PLACE: &str = "/usr/local/pgsql/bin";

/// The `bin` directory of one installation of the server.
#[derive(Clone, Debug)]
pub struct Programs {
    directory: PathBuf,
    version: u32,
}

impl Programs {
    /// Looks in `chosen` alone if there is one; else on PATH, where `pg_config` says, and in the usual places, newest
    /// first. Existing data can only be run by the major version that made it, `data_version`.
    pub fn find(chosen: Option<&Path>, data_version: Option<u32>) -> anyhow::Result<Programs> {
        let places: Box<dyn Iterator<Item = PathBuf>> = match chosen {
            Some(directory) => Box::new(std::iter::once(directory.to_owned())),
            None => Box::new(usual_places()),
        };
        let mut unfit = Vec::new();
        for programs in places.filter_map(|place| Programs::at(&place)) {
            if SUPPORTED.contains(&programs.version) && data_version.is_none_or(|data| data == programs.version) {
                return Ok(programs);
            }
            unfit.push(programs);
        }

        let wanted = match data_version {
            Some(version) => format!("PostgreSQL {version}, which made the existing data,"),
            None => format!("PostgreSQL {} to {}", SUPPORTED.start(), SUPPORTED.end()),
        };
        match (unfit.iter().min_by_key(|programs| Reverse(programs.version)), chosen) {
            (Some(found), _) => bail!("{wanted} is needed, but {} has {}", found.directory.display(), found.version),
            (None, Some(directory)) => bail!("{} has no working postgres and initdb", directory.display()),
            (None, None) => bail!("{wanted} is needed: install it (apt-get install postgresql) or give --pg-bin"),
        }
    }

    pub fn path(&self, program: &str) -> PathBuf {
        self.directory.join(program)
    }

    /// PGPORT, PGDATESTYLE and the like are meant for the user's own clients and servers, so it gets none of them.
    pub fn command(program: &Path) -> Command {
        let mut command = Command::new(program);
        command.stdin(Stdio::null());
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
            command.env_remove(name);
        }
        command
    }

    /// The major version.
    pub fn version(&self) -> u32 {
        self.version
    }

    fn at(place: &Path) -> Option<Programs> {
        // A link on PATH leads to the directory that has the other programs.
        let postgres = place.join("postgres").canonicalize().ok()?;
        let directory = postgres.parent().filter(|directory| directory.join("initdb").is_file())?.to_owned();
        let version = major_version(&output_of(&postgres, "--version")?)?;
        Some(Programs { directory, version })
    }
}

fn usual_places() -> impl Iterator<Item = PathBuf> {
    let on_path: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    let configured = std::iter::once_with(|| output_of(Path::new("pg_config"), "--bindir")).flatten();
    let packaged =
        SUPPORTED.rev().flat_map(|version| VERSIONED_PLACES.map(|place| place.replace("{}", &version.to_string())));
    on_path.into_iter().chain(configured.chain(packaged).chain([SOURCE_BUILD_PLACE.to_owned()]).map(PathBuf::from))
}

fn output_of(program: &Path, argument: &str) -> Option<String> {
    let output = Command::new(program).arg(argument).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

fn major_version(banner: &str) -> Option<u32> {
    banner.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_major_version_is_read_from_any_banner() {
        assert_eq!(major_version("postgres (PostgreSQL) 15.18 (Debian 15.18-0+deb12u1)"), Some(15));
        assert_eq!(major_version("postgres (PostgreSQL) 18beta2"), Some(18));
        assert_eq!(major_version("usage"), None);
    }
}
