//! The untagged packets that open a connection.

use super::{Failure, violation};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use tokio::io::{AsyncRead, AsyncReadExt};

/// Protocol 3.0.
pub const VERSION: u32 = 3 << 16;
/// The same as PostgreSQL's.
const PACKET_LIMIT: usize = 10_000;
const CANCEL_REQUEST: u32 = 1234 << 16 | 5678;
const SSL_REQUEST: u32 = 1234 << 16 | 5679;
const GSS_REQUEST: u32 = 1234 << 16 | 5680;
const EXTENSION_PREFIX: &str = "_pq_.";

#[derive(Debug, PartialEq)]
pub enum Packet {
    SslRequest,
    GssRequest,
    Cancel { process_id: i32, secret: i32 },
    Startup(Startup),
}

#[derive(Debug, PartialEq)]
pub struct Startup {
    pub version: u32,
    pub parameters: Vec<(String, String)>,
    /// The protocol extensions that the client asked for. None is known.
    pub extensions: Vec<String>,
}

pub(super) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> Result<Packet, Failure> {
    let length = stream.read_u32().await? as usize;
    if !(8..=PACKET_LIMIT + 4).contains(&length) {
        return Err(violation("invalid length of startup packet").into());
    }
    let code = stream.read_u32().await?;
    let mut body = vec![0; length - 8];
    stream.read_exact(&mut body).await?;
    Ok(parse(code, &body)?)
}

fn parse(code: u32, body: &[u8]) -> SqlResult<Packet> {
    match (code, body.as_chunks()) {
        (SSL_REQUEST, ([], [])) => Ok(Packet::SslRequest),
        (GSS_REQUEST, ([], [])) => Ok(Packet::GssRequest),
        (CANCEL_REQUEST, (&[process_id, secret], [])) => {
            Ok(Packet::Cancel { process_id: i32::from_be_bytes(process_id), secret: i32::from_be_bytes(secret) })
        }
        (SSL_REQUEST | GSS_REQUEST | CANCEL_REQUEST, _) => Err(violation("invalid length of startup packet")),
        (version, _) if version >> 16 == VERSION >> 16 => parse_startup(version, body).map(Packet::Startup),
        (version, _) => {
            let (major, minor) = (version >> 16, version & 0xffff);
            let what = format!("unsupported frontend protocol {major}.{minor}: server supports 3.0 to 3.0");
            Err(SqlError::unsupported(what, "Use a client that speaks version 3 of PostgreSQL's protocol."))
        }
    }
}

fn parse_startup(version: u32, body: &[u8]) -> SqlResult<Startup> {
    let bad_layout = || violation("invalid startup packet layout: expected terminator as last byte");
    let text = str::from_utf8(body).map_err(|_| {
        let message = "invalid byte sequence for encoding \"UTF8\" in startup packet";
        SqlError::raised(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
    })?;
    let mut startup = Startup { version, parameters: Vec::new(), extensions: Vec::new() };
    let mut rest = text;
    while rest != "\0" {
        let (name, after_name) = rest.split_once('\0').filter(|(name, _)| !name.is_empty()).ok_or_else(bad_layout)?;
        let (value, after_value) = after_name.split_once('\0').ok_or_else(bad_layout)?;
        if name.starts_with(EXTENSION_PREFIX) {
            startup.extensions.push(name.into());
        } else {
            startup.parameters.push((name.into(), value.into()));
        }
        rest = after_value;
    }
    Ok(startup)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extensions_are_told_from_parameters() {
        let expected = Startup {
            version: VERSION + 2,
            parameters: vec![("user".into(), "ann".into()), ("options".into(), String::new())],
            extensions: vec!["_pq_.x".into()],
        };
        assert_eq!(parse(VERSION + 2, b"user\0ann\0_pq_.x\0on\0options\0\0\0").unwrap(), Packet::Startup(expected));
    }

    #[test]
    fn malformed_packets_are_refused() {
        for (code, body, state) in [
            (VERSION, &b""[..], "08P01"),
            (VERSION, b"user\0ann\0", "08P01"),
            (VERSION, b"user\0\0", "08P01"),
            (VERSION, b"user\0ann\0\0more\0\0", "08P01"),
            (VERSION, b"user\0\xff\0\0", "22021"),
            (2 << 16, b"\0", "0A000"),
            (SSL_REQUEST, b"Q", "08P01"),
            (CANCEL_REQUEST, b"1234", "08P01"),
        ] {
            assert_eq!(parse(code, body).unwrap_err().code(), state, "{body:?}");
        }
    }
}
