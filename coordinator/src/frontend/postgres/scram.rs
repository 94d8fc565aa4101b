//! The SCRAM-SHA-256 exchange.

use super::{Failure, send, violation};
use crate::Coordinator;
use crate::frontend::credentials::{Credentials, wrong_password};
use crate::session::Stream;
use bytes::{BufMut, BytesMut};
use howdah_common::error::{SqlError, SqlResult, field};
use howdah_common::frame::{self, backend};
use pgwire::api::auth::sasl::scram::ScramServerAuth;
use pgwire::error::PgWireError;
use std::ffi::CStr;
use tokio::io::AsyncReadExt;

const PLAIN_MECHANISM: &str = "SCRAM-SHA-256";
const BOUND_MECHANISM: &str = "SCRAM-SHA-256-PLUS";
const SASL_RESPONSE: u8 = b'p';
/// The same as PostgreSQL's.
const MESSAGE_LIMIT: usize = 65_535;

/// The kinds of `Authentication` message.
#[derive(Clone, Copy)]
enum Step {
    Ok = 0,
    Mechanisms = 10,
    Continue = 11,
    Final = 12,
}

/// Ends with `AuthenticationOk` sent.
pub(super) async fn authenticate(
    coordinator: &Coordinator,
    stream: &mut Box<dyn Stream>,
    authenticator: &ScramServerAuth,
    role: &str,
) -> Result<(), Failure> {
    let refusal = |error| match error {
        PgWireError::InvalidPassword(_) => wrong_password(role),
        other => malformed(&other.to_string()),
    };
    let offered: &[&str] =
        if authenticator.supports_channel_binding() { &[BOUND_MECHANISM, PLAIN_MECHANISM] } else { &[PLAIN_MECHANISM] };
    send(stream, &encode(&[(Step::Mechanisms, &(offered.join("\0") + "\0\0"))])).await?;

    let initial = receive(stream).await?;
    let client_first = parse_initial(&initial, offered)?;
    let secret = Credentials::look_up(coordinator, role).await?.secret;
    let (server_first, waiting) =
        authenticator.on_client_first_message_with_secret(client_first, secret).map_err(refusal)?;
    send(stream, &encode(&[(Step::Continue, &server_first)])).await?;

    let server_final = waiting.on_client_final_message(&receive(stream).await?).map_err(refusal)?;
    Ok(send(stream, &encode(&[(Step::Final, &server_final), (Step::Ok, "")])).await?)
}

/// Checks the mechanism that the client chose, and returns its first message.
fn parse_initial<'a>(body: &'a [u8], offered: &[&str]) -> SqlResult<&'a [u8]> {
    let mechanism = CStr::from_bytes_until_nul(body).ok().and_then(|name| name.to_str().ok());
    let Some(mechanism) = mechanism.filter(|name| offered.contains(name)) else {
        return Err(violation("client selected an invalid SASL authentication mechanism"));
    };
    let mut rest = &body[mechanism.len() + 1..];
    let Some(message) = frame::take_value(&mut rest).flatten().filter(|_| rest.is_empty()) else {
        return Err(malformed("The client's first message is missing or has the wrong length."));
    };
    if message.starts_with(b"p=") != (mechanism == BOUND_MECHANISM) {
        return Err(malformed("The mechanism and the message disagree about channel binding."));
    }
    Ok(message)
}

fn malformed(detail: &str) -> SqlError {
    violation("malformed SCRAM message").into_diagnostic().with(field::DETAIL, detail).into()
}

fn encode(steps: &[(Step, &str)]) -> BytesMut {
    let mut out = BytesMut::new();
    for &(step, data) in steps {
        frame::write(&mut out, backend::AUTHENTICATION, |body| {
            body.put_u32(step as u32);
            body.put_slice(data.as_bytes());
        });
    }
    out
}

async fn receive(stream: &mut Box<dyn Stream>) -> Result<Vec<u8>, Failure> {
    let mut header = [0; frame::HEADER];
    stream.read_exact(&mut header).await?;
    if header[0] != SASL_RESPONSE {
        return Err(violation(format!("expected SASL response, got message type {}", header[0])).into());
    }
    let size = frame::declared_size(&header).and_then(|size| size.checked_sub(frame::HEADER));
    let size = size.filter(|&size| size <= MESSAGE_LIMIT).ok_or_else(|| violation("invalid message length"))?;
    let mut body = vec![0; size];
    stream.read_exact(&mut body).await?;
    Ok(body)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mechanism_must_be_offered_and_agree_with_the_message() {
        let both = [BOUND_MECHANISM, PLAIN_MECHANISM];
        assert_eq!(parse_initial(b"SCRAM-SHA-256\0\0\0\0\x03n,,", &both).unwrap(), b"n,,");
        assert_eq!(parse_initial(b"SCRAM-SHA-256-PLUS\0\0\0\0\x03p=x", &both).unwrap(), b"p=x");
        assert!(parse_initial(b"SCRAM-SHA-256-PLUS\0\0\0\0\x03p=x", &[PLAIN_MECHANISM]).is_err());
        for body in [
            &b"SCRAM-SHA-256-PLUS\0\0\0\0\x03n,,"[..],
            b"SCRAM-SHA-256\0\0\0\0\x03p=x",
            b"SCRAM-SHA-256\0\0\0\0\x09n,,",
            b"SCRAM-SHA-256",
        ] {
            assert_eq!(parse_initial(body, &both).unwrap_err().code(), "08P01");
        }
    }
}
