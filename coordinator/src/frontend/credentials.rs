//! What a role's password is checked against.

use crate::Coordinator;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use pgwire::api::auth::sasl::scram::{SCRAM_ITERATIONS, ScramSecret, gen_salted_password};

/// The sizes in a verifier that PostgreSQL makes.
const SALT_SIZE: usize = 16;
const KEY_SIZE: usize = 32;

pub struct Credentials {
    pub secret: ScramSecret,
    pub is_superuser: bool,
}

impl Credentials {
    /// A role that is unknown or has no usable password gets credentials that no password matches, so that a client
    /// cannot tell it from any other.
    pub async fn look_up(coordinator: &Coordinator, role: &str) -> SqlResult<Self> {
        Ok(Credentials::of(coordinator, role, coordinator.role(role).await?))
    }

    pub fn of(coordinator: &Coordinator, role: &str, stored: Option<howdah_proto::tasks::RoleReply>) -> Self {
        let usable = stored.and_then(|stored| {
            let secret = parse_verifier(stored.verifier.as_deref()?);
            if secret.is_none() {
                tracing::warn!(role, "the role's password is not stored as SCRAM-SHA-256; set it again");
            }
            Some(Credentials { secret: secret?, is_superuser: stored.is_superuser })
        });
        usable.unwrap_or_else(|| {
            let secret = mock_secret(&coordinator.catalog.current().cluster_key.0, role);
            Credentials { secret, is_superuser: false }
        })
    }

    /// Takes milliseconds of CPU, by design.
    pub fn matches(&self, password: &str) -> bool {
        let ScramSecret::Verifier { salt, iterations, stored_key, .. } = &self.secret else { return false };
        let Ok(salted) = gen_salted_password(password, salt, *iterations) else { return false };
        // The time that this comparison takes tells only of a hash, which does not help in guessing what was hashed.
        matches!(
            ScramSecret::verifier_from_salted_password(Vec::new(), salted, *iterations),
            ScramSecret::Verifier { stored_key: derived, .. } if derived == *stored_key
        )
    }
}

pub fn wrong_password(role: &str) -> SqlError {
    SqlError::raised(SqlState::INVALID_PASSWORD, format!("password authentication failed for user \"{role}\""))
}

/// Reads `SCRAM-SHA-256$<iterations>:<salt>$<stored key>:<server key>`.
fn parse_verifier(verifier: &str) -> Option<ScramSecret> {
    let (parameters, keys) = verifier.strip_prefix("SCRAM-SHA-256$")?.split_once('$')?;
    let (iterations, salt) = parameters.split_once(':')?;
    let (stored_key, server_key) = keys.split_once(':')?;
    let key = |text| STANDARD.decode(text).ok().filter(|key| key.len() == KEY_SIZE);
    Some(ScramSecret::Verifier {
        salt: STANDARD.decode(salt).ok()?,
        iterations: iterations.parse().ok()?,
        stored_key: key(stored_key)?,
        server_key: key(server_key)?,
    })
}

/// Like a real one, its salt is the same on every attempt and at every coordinator.
fn mock_secret(cluster_key: &str, role: &str) -> ScramSecret {
    let mut salt = gen_salted_password(cluster_key, role.as_bytes(), 1).unwrap_or_default();
    salt.truncate(SALT_SIZE);
    ScramSecret::verifier_from_salted_password(salt, rand::random::<[u8; KEY_SIZE]>().into(), SCRAM_ITERATIONS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_password_matches_its_verifier() {
        let verifier = postgres_protocol::password::scram_sha_256("pässword".as_bytes());
        let credentials = Credentials { secret: parse_verifier(&verifier).unwrap(), is_superuser: false };
        assert!(credentials.matches("pässword"));
        assert!(!credentials.matches("password") && !credentials.matches("") && !credentials.matches(&verifier));
    }

    #[test]
    fn other_stored_forms_are_unusable() {
        for verifier in ["", "md5d41d8cd98f00b204e9800998ecf8427e", "SCRAM-SHA-256$4096:c2FsdA==$:"] {
            assert!(parse_verifier(verifier).is_none(), "{verifier}");
        }
    }

    #[test]
    fn a_mock_salt_depends_on_the_cluster_and_the_role_alone() {
        // A secret shows its salt and hides its keys.
        let shown = |key, role| format!("{:?}", mock_secret(key, role));
        assert_eq!(shown("key", "ann"), shown("key", "ann"));
        assert_ne!(shown("key", "ann"), shown("key", "bob"));
        assert_ne!(shown("key", "ann"), shown("other", "ann"));
    }
}
