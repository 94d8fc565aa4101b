//! What a client asks for when it connects, by either protocol.

use super::Peer;
use crate::session::Login;
use howdah_common::error::{Diagnostic, SqlError, SqlResult, SqlState, field};

/// PostgreSQL cuts names to this many bytes.
const NAME_LIMIT: usize = 63;
/// These steer a connection itself. None may pass for a setting on its way to a worker's PostgreSQL, which trusts it.
const NOT_SETTINGS: [&str; 4] = ["user", "database", "options", "replication"];

impl Peer {
    pub fn require_encryption(&self) -> SqlResult<()> {
        if self.is_encrypted || self.address.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        let message = format!("connections from host \"{}\" must use TLS", self.address.ip());
        let refusal = Diagnostic::new("FATAL", SqlState::INVALID_AUTHORIZATION.0, &message);
        Err(refusal.with(field::HINT, "Connect with sslmode=verify-full.").into())
    }
}

/// Reads the parameters of a start-up packet.
pub fn from_parameters(parameters: Vec<(String, String)>) -> SqlResult<Login> {
    let (mut role, mut database) = (String::new(), String::new());
    let (mut settings, mut overrides) = (Vec::new(), Vec::new());
    for (name, value) in parameters {
        match name.as_str() {
            "user" => role = value,
            "database" => database = value,
            "options" => settings = parse_options(&value)?,
            "replication" => refuse_replication(&value)?,
            _ => overrides.push((name, value)),
        }
    }
    if role.is_empty() {
        let message = "no PostgreSQL user name specified in startup packet";
        return Err(SqlError::raised(SqlState::INVALID_AUTHORIZATION, message));
    }
    if database.is_empty() {
        database.clone_from(&role);
    }
    for name in [&mut role, &mut database] {
        name.truncate(name.floor_char_boundary(NAME_LIMIT));
    }
    settings.append(&mut overrides);
    if let Some((name, _)) = settings.iter().find(|(name, _)| name.is_empty() || NOT_SETTINGS.contains(&name.as_str()))
    {
        let message = format!("unrecognized configuration parameter \"{name}\"");
        return Err(SqlError::raised(SqlState::UNDEFINED_OBJECT, message));
    }
    Ok(Login { role, database, settings, address: None })
}

fn refuse_replication(value: &str) -> SqlResult<()> {
    if ["0", "f", "false", "n", "no", "off"].iter().any(|off| value.eq_ignore_ascii_case(off)) {
        return Ok(());
    }
    Err(SqlError::unsupported("replication connections are not supported", "Use COPY or pg_dump to read the data out."))
}

/// Reads `-c name=value` and `--name=value`, as on PostgreSQL's command line.
fn parse_options(options: &str) -> SqlResult<Vec<(String, String)>> {
    let invalid = |word| {
        let message = format!("invalid command-line argument for server process: {word}");
        SqlError::raised(SqlState::SYNTAX_ERROR, message)
    };
    let mut settings = Vec::new();
    let mut words = split_words(options).into_iter();
    while let Some(word) = words.next() {
        let (switch, assignment) = match word.split_at_checked(2) {
            Some(("-c", "")) => ("-c ", words.next().ok_or_else(|| invalid(word.clone()))?),
            Some(("-c", assignment)) => ("-c ", assignment.to_owned()),
            Some(("--", assignment)) => ("--", assignment.to_owned()),
            Some((switch, _)) if switch.starts_with('-') => {
                let what = format!("the server switch {switch} is not supported");
                return Err(SqlError::unsupported(what, "Write it as -c name=value."));
            }
            _ => return Err(invalid(word)),
        };
        let Some((name, value)) = assignment.split_once('=') else {
            return Err(SqlError::raised(SqlState::SYNTAX_ERROR, format!("{switch}{assignment} requires a value")));
        };
        settings.push((name.replace('-', "_"), value.to_owned()));
    }
    Ok(settings)
}

/// Splits at white space. A backslash makes the next character an ordinary one.
fn split_words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => word.get_or_insert_default().extend(characters.next()),
            _ if character.is_ascii_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
        pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
    }

    #[test]
    fn options_are_unescaped_and_come_before_what_overrides_them() {
        let options = r"  -c search_path=a,\ b\\ -cwork_mem=1MB --lock-timeout=a=b";
        let login = from_parameters(pairs(&[("work_mem", "2MB"), ("user", "ann"), ("options", options)])).unwrap();
        let expected = [("search_path", r"a, b\"), ("work_mem", "1MB"), ("lock_timeout", "a=b"), ("work_mem", "2MB")];
        assert_eq!(login.settings, pairs(&expected));
        assert_eq!(login.database, "ann");
    }

    #[test]
    fn a_long_name_is_cut_between_characters() {
        assert_eq!(from_parameters(pairs(&[("user", &"é".repeat(40))])).unwrap().role, "é".repeat(31));
    }

    #[test]
    fn bad_parameters_are_refused() {
        for (parameter, code) in [
            (("user", ""), "28000"),
            (("replication", "database"), "0A000"),
            (("options", "-c"), "42601"),
            (("options", "-c work_mem"), "42601"),
            (("options", "work_mem=1"), "42601"),
            (("options", "-e"), "0A000"),
            (("options", "-c user=postgres"), "42704"),
            (("options", "--=1"), "42704"),
        ] {
            let error = from_parameters(pairs(&[("user", "ann"), parameter])).err().unwrap();
            assert_eq!(error.code(), code, "{parameter:?}");
        }
    }

    #[test]
    fn only_loopback_may_go_without_tls() {
        let peer = |address: &str, is_encrypted| Peer {
            address: address.parse().unwrap(),
            is_encrypted,
            login_deadline: tokio::time::Instant::now(),
        };
        for address in ["127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1"] {
            assert!(peer(address, false).require_encryption().is_ok(), "{address}");
        }
        assert!(peer("192.0.2.1:1", true).require_encryption().is_ok());
        assert_eq!(peer("192.0.2.1:1", false).require_encryption().unwrap_err().code(), "28000");
    }
}
