//! Recognises a protocol by the first bytes of a message, on any port.

use super::App;
use super::parser::Role;

/// No protocol needs more bytes than this to be recognised.
pub const PREFIX: usize = 8;

const DNS_PORT: u16 = 53;
const NETBIOS_PORT: u16 = 139;
const METHODS: [&[u8]; 8] =
    [b"GET ", b"POST ", b"PUT ", b"HEAD ", b"DELETE ", b"OPTIONS ", b"CONNECT ", b"PATCH "];

fn starts_with(bytes: &[u8], word: &str) -> bool {
    bytes.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word.as_bytes()))
}

/// The protocol of a client that opens with this command.
pub fn mail_or_file_command(bytes: &[u8]) -> Option<App> {
    let has = |words: &[&str]| words.iter().any(|word| starts_with(bytes, word));
    if has(&["EHLO", "HELO"]) {
        return Some(App::Smtp);
    }
    has(&["USER ", "FEAT\r", "PASS ", "PORT ", "AUTH TLS"]).then_some(App::Ftp)
}

/// `prefix` has [`PREFIX`] bytes, or fewer if it is a whole line. A guess of HTTP still has to be
/// confirmed by its first line.
pub fn recognise(prefix: &[u8], role: Role) -> App {
    let is_pop3 = role.server_port == 110;
    match prefix {
        // A hello is told from a DNS message whose length has the same two bytes.
        [22, 3, 0..=4, _, _, 1 | 2, ..] => App::Tls,
        // The high byte of the count of questions is zero, where HTTP has text.
        [_, _, _, _, _, _, 0, _] if role.server_port == DNS_PORT && role.app != Some(App::Tls) => {
            App::Dns
        }
        [22, 3, ..] => App::Tls,
        // This is a ClientHello in the format of SSL 2.
        [0x80..=0xff, _, 1, 0 | 3, ..] if !role.is_server => App::Tls,
        [0, _, _, _, 0xfd..=0xff, b'S', b'M', b'B'] => App::Smb,
        [0x81, 0, ..] if role.server_port == NETBIOS_PORT => App::Smb,
        [b'S', b'S', b'H', b'-', ..] => App::Ssh,
        b"PRI * HT" => App::Http2,
        [b'2', b'2', b'0', b' ' | b'-', ..] if role.is_server => match role.server_port {
            21 => App::Ftp,
            25 | 587 => App::Smtp,
            _ => App::Unknown,
        },
        _ if role.is_server && starts_with(prefix, "HTTP/") => App::Http,
        _ if role.is_server => App::Unknown,
        _ if role.app == Some(App::Smtp) => App::Smtp,
        _ if !prefix.first().is_some_and(u8::is_ascii_alphabetic) => App::Unknown,
        _ if role.app == Some(App::Http) || is_pop3 => App::Http,
        _ => mail_or_file_command(prefix).unwrap_or(App::Http),
    }
}

/// Which end has sent the first payload that is seen of a flow, if its protocol shows that.
pub fn is_from_server(
    payload: &[u8],
    (source, destination): (u16, u16),
    is_tcp: bool,
) -> Option<bool> {
    const SERVER_HELLO: u8 = 2;
    let dns_flags = if is_tcp { 4 } else { 2 };
    match payload {
        [22, 3, _, _, _, kind @ (1 | SERVER_HELLO), ..] => Some(*kind == SERVER_HELLO),
        [0, _, _, _, 0xff, b'S', b'M', b'B', _, _, _, _, _, flags, ..] => Some(flags & 0x80 != 0),
        [0, _, _, _, 0xfe, b'S', b'M', b'B', ..] => Some(payload.get(20)? & 1 != 0),
        _ if is_tcp && payload.starts_with(b"HTTP/1.") => Some(true),
        _ if is_tcp && METHODS.iter().any(|method| payload.starts_with(method)) => Some(false),
        _ if source == DNS_PORT || destination == DNS_PORT => {
            Some(payload.get(dns_flags)? & 0x80 != 0)
        }
        _ => None,
    }
}

/// Whether a datagram is an initial packet of QUIC 1 or 2 (RFC 9000 §17.2, RFC 9369).
pub fn is_quic(payload: &[u8]) -> bool {
    matches!(payload, [0xc0..=0xff, 0, 0, 0, 1, ..] | [0xc0..=0xff, 0x6b, 0x33, 0x43, 0xcf, ..])
}
