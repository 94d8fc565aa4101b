//! Connection URLs, read as libpq reads them.

use crate::{Error, Result};
use percent_encoding::percent_decode_str;
use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;
use url::Url;

const DEFAULT_PORT: u16 = 5432;
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// What the environment may supply where the URL is silent.
const VARIABLES: [(&str, &str); 4] =
    [("user", "PGUSER"), ("password", "PGPASSWORD"), ("sslmode", "PGSSLMODE"), ("sslrootcert", "PGSSLROOTCERT")];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Security {
    Plaintext,
    /// Encrypted, to whoever answers.
    Unverified,
    VerifyAuthority,
    VerifyHost,
}

pub(crate) struct Config {
    /// A name or an address, with brackets around an IPv6 one.
    pub host: String,
    pub port: u16,
    pub role: String,
    pub password: String,
    pub database: String,
    pub options: String,
    pub security: Security,
    /// The file of trusted authorities. Without one, the system's are trusted.
    pub root_certificate: Option<String>,
    pub connect_timeout: Duration,
}

impl Config {
    pub fn parse(url: &str, environment: impl Fn(&str) -> Option<String>) -> Result<Self> {
        // No message repeats the URL, which may hold a password.
        let url = Url::parse(url).map_err(|error| Error::Config(format!("the URL is malformed: {error}")))?;
        if !matches!(url.scheme(), "postgresql" | "postgres") {
            return Err(Error::Config("the URL must start with postgresql://".into()));
        }
        let host = url.host_str().ok_or_else(|| Error::Config("the URL names no host".into()))?;
        let mut given = parameters(&url)?;
        for (name, variable) in VARIABLES {
            if let Some(value) = environment(variable).filter(|value| !value.is_empty()) {
                given.entry(name.into()).or_insert(value);
            }
        }

        let role = given.remove("user").ok_or_else(|| Error::Config("the URL names no user".into()))?;
        let root_certificate = given.remove("sslrootcert");
        let mut options = given.remove("options").unwrap_or_default();
        if let Some(name) = given.remove("application_name") {
            options += &format!(" -c application_name={}", escape_option(&name));
        }
        let config = Config {
            host: host.to_owned(),
            port: url.port().unwrap_or(DEFAULT_PORT),
            password: given.remove("password").unwrap_or_default(),
            database: given.remove("dbname").unwrap_or_else(|| role.clone()),
            role,
            options,
            security: security(given.remove("sslmode").as_deref(), host, root_certificate.as_deref())?,
            root_certificate: root_certificate.filter(|path| path != "system"),
            connect_timeout: given.remove("connect_timeout").map_or(Ok(DEFAULT_CONNECT_TIMEOUT), timeout)?,
        };
        match given.keys().min() {
            Some(unknown) => Err(Error::Config(format!("the URL has an unknown parameter {unknown:?}"))),
            None => Ok(config),
        }
    }

    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }
}

/// The parts of a URL under libpq's names for them. Unlike in a web form, `+` is not a space.
fn parameters(url: &Url) -> Result<HashMap<String, String>> {
    let decode = |text| match percent_decode_str(text).decode_utf8() {
        Ok(decoded) => Ok(decoded.into_owned()),
        Err(_) => Err(Error::Config("the URL has an escape that is not UTF-8".into())),
    };
    let database = url.path().strip_prefix('/').unwrap_or_default();
    let parts = [("user", url.username()), ("password", url.password().unwrap_or_default()), ("dbname", database)];
    let query = url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
    let query = query.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let parts = parts.into_iter().filter(|(_, value)| !value.is_empty());
    parts.chain(query).map(|(name, value)| Ok((decode(name)?, decode(value)?))).collect()
}

/// A call carries the password itself, so only an explicit `disable` or `require` lets it go to an unverified host.
fn security(mode: Option<&str>, host: &str, root_certificate: Option<&str>) -> Result<Security> {
    Ok(match (mode, root_certificate) {
        (Some("disable"), _) => Security::Plaintext,
        (None | Some("allow" | "prefer"), None) if is_loopback(host) => Security::Plaintext,
        (None | Some("allow" | "prefer" | "verify-full"), _) => Security::VerifyHost,
        (Some("require"), None) => Security::Unverified,
        // Anyone can get a certificate from a public authority.
        (Some("require" | "verify-ca"), None | Some("system")) => {
            return Err(Error::Config("this sslmode needs a file in sslrootcert; or use verify-full".into()));
        }
        (Some("require" | "verify-ca"), Some(_)) => Security::VerifyAuthority,
        (Some(other), _) => return Err(Error::Config(format!("{other:?} is not an sslmode"))),
    })
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn timeout(seconds: String) -> Result<Duration> {
    match seconds.parse() {
        Ok(0) => Ok(Duration::MAX),
        Ok(seconds) => Ok(Duration::from_secs(seconds)),
        Err(_) => Err(Error::Config(format!("connect_timeout is {seconds:?}, not a number of seconds"))),
    }
}

fn escape_option(value: &str) -> String {
    let needs_escape = |character: char| character == '\\' || character.is_ascii_whitespace();
    value.chars().flat_map(|character| needs_escape(character).then_some('\\').into_iter().chain([character])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<Config> {
        Config::parse(url, |_| None)
    }

    #[test]
    fn every_part_is_decoded() {
        let config = parse("postgres://a%40b:p+%2F@[::1]:6000/d%20b?application_name=my%20app").unwrap();
        assert_eq!([&config.role, &config.password, &config.database], ["a@b", "p+/", "d b"]);
        assert_eq!(config.address(), "[::1]:6000");
        assert_eq!(config.options, r" -c application_name=my\ app");
    }

    #[test]
    fn the_environment_fills_only_gaps() {
        let environment = |name: &str| matches!(name, "PGUSER" | "PGPASSWORD").then(|| name.to_owned());
        let config = Config::parse("postgresql://me@localhost", environment).unwrap();
        assert_eq!([&config.role, &config.password, &config.database], ["me", "PGPASSWORD", "me"]);
    }

    #[test]
    fn only_loopback_is_unverified_by_default() {
        for (rest, expected) in [
            ("127.0.0.1", Security::Plaintext),
            ("[::1]", Security::Plaintext),
            ("localhost?sslrootcert=ca.crt", Security::VerifyHost),
            ("db.example", Security::VerifyHost),
            ("db.example?sslmode=prefer", Security::VerifyHost),
            ("db.example?sslmode=require", Security::Unverified),
            ("db.example?sslmode=require&sslrootcert=ca.crt", Security::VerifyAuthority),
        ] {
            assert_eq!(parse(&format!("postgresql://me@{rest}")).unwrap().security, expected, "{rest}");
        }
    }

    #[test]
    fn a_mistake_is_named_and_the_password_is_not() {
        for (url, expected) in [
            ("mysql://me:secret@host", "postgresql://"),
            ("postgresql://me:secret@host:port", "port"),
            ("postgresql://me:secret@host?sslmod=require", "sslmod"),
            ("postgresql://me:secret@host?sslmode=yes", "yes"),
            ("postgresql://me:secret@host?sslmode=verify-ca", "sslrootcert"),
            ("postgresql://host", "user"),
        ] {
            let message = parse(url).err().unwrap().to_string();
            assert!(message.contains(expected) && !message.contains("secret"), "{message}");
        }
    }
}
