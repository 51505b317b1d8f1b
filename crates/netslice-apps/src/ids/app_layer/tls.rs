//! Finds the server name (SNI) in a TLS ClientHello (RFC 8446 §4.1.2, RFC 6066 §3), which may span
//! several records.

use super::{Buffer, Fields};

pub const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;

/// The payloads of the handshake records, of which the last may be cut short.
fn payloads(mut stream: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    std::iter::from_fn(move || {
        let (&[HANDSHAKE, 3, _, high, low], rest) = stream.split_first_chunk()? else {
            return None;
        };
        let payload;
        (payload, stream) = rest.split_at(rest.len().min(u16::from_be_bytes([high, low]).into()));
        Some(payload)
    })
}

/// Whether `stream` holds a whole ClientHello, or `None` if it does not begin with one.
pub fn is_complete(stream: &[u8]) -> Option<bool> {
    if stream.get(1).is_some_and(|&major| major != 3) {
        return None;
    }
    let mut start = payloads(stream).flatten().map(|&byte| usize::from(byte));
    match [(); 4].map(|()| start.next()) {
        [Some(kind), ..] if kind != usize::from(CLIENT_HELLO) => None,
        [_, Some(a), Some(b), Some(c)] => {
            Some(payloads(stream).map(<[u8]>::len).sum::<usize>() >= 4 + (a << 16 | b << 8 | c))
        }
        _ => Some(false),
    }
}

/// Takes a length-prefixed field from `rest`. The prefix has `width` bytes.
fn counted<'a>(rest: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let len = rest.split_off(..width)?.iter().fold(0, |len, &byte| len << 8 | usize::from(byte));
    rest.split_off(..len.min(rest.len()))
}

fn server_name(hello: &[u8]) -> Option<&[u8]> {
    // Skip the version and the random bytes, then the session ID, cipher suites and compression.
    let mut rest = counted(&mut hello.get(1..)?, 3)?.get(34..)?;
    for width in [1, 2, 1] {
        counted(&mut rest, width)?;
    }
    let mut extensions = counted(&mut rest, 2)?;
    loop {
        let kind = extensions.split_off(..2)?;
        let mut body = counted(&mut extensions, 2)?;
        if kind == [0, 0] {
            return counted(&mut counted(&mut body, 2)?.get(1..)?, 2);
        }
    }
}

/// Joins the records in `fields`, and keeps only the server name.
pub fn read(stream: &[u8], fields: &mut Fields) {
    for payload in payloads(stream) {
        fields.bytes.extend(payload);
    }
    let start = fields.bytes.as_ptr().addr();
    let span = server_name(&fields.bytes).map(|name| (name.as_ptr().addr() - start, name.len()));
    let (at, len) = span.unwrap_or_default();
    fields.bytes.truncate(at + len);
    fields.bytes.drain(..at);
    fields.spans[Buffer::ServerName as usize] = span.map(|_| (0, len as u32));
}
