//! Follows the records of TLS (RFC 8446 §5.1), and collects the handshake's messages from them.

use super::parser::{Found, LONGEST, Message};
use super::{App, certificate, hello};

const CHANGE_CIPHER_SPEC: u8 = 20;
pub const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
const HEARTBEAT: u8 = 24;

const CLIENT_HELLO: u8 = 1;
const SERVER_HELLO: u8 = 2;
const CERTIFICATE: u8 = 11;
/// A handshake message starts with its type and three bytes of length.
const MESSAGE_HEADER: usize = 4;

#[derive(Default)]
pub struct TlsReader {
    header: [u8; 5],
    header_len: usize,
    /// The bytes that are still to come of the present record.
    record_left: usize,
    /// The same of a message that is too long to collect.
    excess: usize,
    has_begun: bool,
    /// Whether the handshake is no longer in the clear.
    is_protected: bool,
}

/// Takes a field from `rest` that follows its length, which has `width` bytes. It may be cut short.
pub fn counted<'a>(rest: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let len = rest.split_off(..width)?.iter().fold(0, |len, &byte| len << 8 | usize::from(byte));
    rest.split_off(..len.min(rest.len()))
}

fn message_len(collected: &[u8]) -> usize {
    let len = |&[_, a, b, c]: &[u8; MESSAGE_HEADER]| u32::from_be_bytes([0, a, b, c]) as usize;
    MESSAGE_HEADER + collected.first_chunk().map_or(0, len)
}

impl TlsReader {
    /// Returns `None` if the bytes are no TLS.
    pub fn read(&mut self, bytes: &[u8], message: &mut Message) -> Option<(usize, Found)> {
        if self.record_left == 0 {
            return self.read_header(bytes);
        }
        let payload = &bytes[..bytes.len().min(self.record_left)];
        let (taken, found) = if self.header[0] == HANDSHAKE && !self.is_protected {
            self.read_handshake(payload, message)
        } else {
            (payload.len(), Found::default())
        };
        self.record_left -= taken;
        Some((taken, found))
    }

    fn read_header(&mut self, bytes: &[u8]) -> Option<(usize, Found)> {
        let taken = bytes.len().min(self.header.len() - self.header_len);
        self.header[self.header_len..][..taken].copy_from_slice(&bytes[..taken]);
        self.header_len = (self.header_len + taken) % self.header.len();
        if self.header_len > 0 {
            return Some((taken, Found::default()));
        }
        self.record_left = match self.header {
            [CHANGE_CIPHER_SPEC..=HEARTBEAT, 3, _, high, low] => u16::from_be_bytes([high, low]),
            // The header of SSL 2 has two bytes, so three bytes of its record have been read.
            [high @ 0x80..=0xff, low, ..] => {
                u16::from_be_bytes([high & 0x7f, low]).checked_sub(3)?
            }
            _ => return None,
        }
        .into();
        let is_encrypted = self.header[0] == APPLICATION_DATA;
        // Before a hello, a peer ignores such a record, and so must we.
        self.is_protected |= self.has_begun && self.header[0] == CHANGE_CIPHER_SPEC;
        Some((taken, Found { is_encrypted, ..Found::default() }))
    }

    fn read_handshake(&mut self, bytes: &[u8], message: &mut Message) -> (usize, Found) {
        let Message { collected, fields, .. } = message;
        if self.excess > 0 {
            let taken = bytes.len().min(self.excess);
            self.excess -= taken;
            return (taken, Found::default());
        }
        let taken = bytes.len().min(message_len(collected).min(LONGEST) - collected.len());
        collected.extend_from_slice(&bytes[..taken]);
        let left = message_len(collected) - collected.len();
        if left > 0 && collected.len() < LONGEST {
            return (taken, Found::default());
        }
        self.excess = left;
        let (kind, body) = (collected[0], &collected[MESSAGE_HEADER..]);
        let mut found = Found::default();
        if matches!(kind, CLIENT_HELLO | SERVER_HELLO | CERTIFICATE) {
            // A peer that sends hello after hello must not make the fields grow.
            if kind != CERTIFICATE || fields.memory() > 4 * LONGEST {
                fields.clear();
            }
            match kind {
                CERTIFICATE => certificate::read_chain(body, fields),
                _ => hello::read(body, kind == SERVER_HELLO, fields),
            }
            found = Found { is_too_long: left > 0, ..Found::start_of(App::Tls) };
            if self.has_begun {
                found.begins = None;
            }
            self.has_begun = true;
        }
        collected.clear();
        (taken, found)
    }
}
