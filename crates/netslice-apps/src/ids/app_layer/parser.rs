//! Finds the *units* in one direction of a TCP stream: HTTP heads, DNS queries and the TLS
//! ClientHello.

use super::http::{self, Body};
use super::{App, Fields, dns, tls};

/// Only this much of a longer unit is parsed.
const LONGEST: usize = 32 << 10;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    /// Between two units.
    #[default]
    Between,
    Collecting(App),
    /// Inside a body, or inside one chunk of a chunked body.
    Skipping {
        left: u64,
        is_chunk: bool,
    },
    /// Inside the size line of a chunk. `is_over` is set after the last digit.
    ChunkSize {
        size: u64,
        is_over: bool,
    },
    /// Inside the trailers, where `is_empty` describes the current line.
    Trailers {
        is_empty: bool,
    },
    /// Out of step until the next message.
    Lost,
    /// After a ClientHello, since the rest is encrypted.
    Ended,
}

impl State {
    const CHUNK_START: Self = State::ChunkSize { size: 0, is_over: false };

    fn in_body(left: u64) -> Self {
        State::Skipping { left, is_chunk: false }
    }

    /// The state that `byte` leads to between messages, and how many bytes that consumes.
    fn at_message_start(byte: u8, role: Role) -> (Self, usize) {
        if role.is_dns {
            (State::Collecting(App::Dns), 0)
        } else if byte == tls::HANDSHAKE && !role.is_server {
            (State::Collecting(App::Tls), 0)
        } else if byte.is_ascii_whitespace() {
            (State::Between, 1)
        } else if byte.is_ascii_alphabetic() {
            (State::Collecting(App::Http), 0)
        } else {
            (State::Lost, 0)
        }
    }

    /// The state after one more byte of a chunk's size line.
    fn in_chunk_size(size: u64, is_over: bool, byte: u8) -> Self {
        match char::from(byte).to_digit(16) {
            Some(digit) if !is_over => {
                State::ChunkSize { size: size.saturating_mul(16) | u64::from(digit), is_over }
            }
            None if byte == b'\n' && size == 0 => State::Trailers { is_empty: true },
            // The chunk's data is followed by CRLF.
            None if byte == b'\n' => {
                State::Skipping { left: size.saturating_add(2), is_chunk: true }
            }
            _ => State::ChunkSize { size, is_over: true },
        }
    }
}

/// An incremental parser for one direction of a stream.
#[derive(Default)]
pub struct AppParser {
    state: State,
    collected: Vec<u8>,
    /// The buffers of the last unit, kept while its rules wait for more of the stream.
    pub kept: Fields,
}

/// What a parser needs to know about its stream.
#[derive(Clone, Copy)]
pub struct Role {
    pub is_server: bool,
    pub is_dns: bool,
}

pub enum Found {
    Nothing,
    Unit(App),
    /// The unit was too long, and only its start was parsed.
    Part(App),
}

impl AppParser {
    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.collected.capacity() + self.kept.bytes.capacity()
    }

    /// Called when the other side has sent data. A response then starts afresh, whatever length its
    /// last head announced.
    pub fn begin_message(&mut self, is_server: bool) {
        let is_in_body = matches!(self.state, State::Skipping { is_chunk: false, .. });
        if self.state == State::Lost || (is_server && is_in_body) {
            self.state = State::Between;
        }
    }

    pub fn lose_track(&mut self) {
        if self.state != State::Ended {
            self.state = State::Lost;
        }
    }

    /// Parses `bytes`, and returns how many it has consumed. It stops after each unit, whose
    /// buffers are then in `fields`.
    pub fn read(&mut self, bytes: &[u8], role: Role, fields: &mut Fields) -> (usize, Found) {
        let mut at = 0;
        while let Some(&byte) = bytes.get(at) {
            let (state, taken) = match self.state {
                State::Lost | State::Ended => break,
                State::Collecting(app) => match self.collect(app, &bytes[at..], role, fields) {
                    (taken, Found::Nothing) => (self.state, taken),
                    (taken, found) => return (at + taken, found),
                },
                State::Between => {
                    self.collected.clear();
                    State::at_message_start(byte, role)
                }
                State::Skipping { left, is_chunk } => {
                    let available = bytes.len() - at;
                    match left.saturating_sub(available as u64) {
                        0 if is_chunk => (State::CHUNK_START, left as usize),
                        0 => (State::Between, left as usize),
                        left => (State::Skipping { left, is_chunk }, available),
                    }
                }
                State::ChunkSize { size, is_over } => {
                    (State::in_chunk_size(size, is_over, byte), 1)
                }
                State::Trailers { is_empty: true } if byte == b'\n' => (State::Between, 1),
                State::Trailers { is_empty } => {
                    let is_empty = byte == b'\n' || (is_empty && byte == b'\r');
                    (State::Trailers { is_empty }, 1)
                }
            };
            self.state = state;
            at += taken;
        }
        (bytes.len(), Found::Nothing)
    }

    /// The length of the DNS message with its length prefix, or of the prefix alone until that is
    /// complete.
    fn dns_len(&self) -> usize {
        self.collected.first_chunk().map_or(2, |&len| 2 + usize::from(u16::from_be_bytes(len)))
    }

    /// Adds bytes to the current unit, and parses the unit once it is complete or too long.
    fn collect(
        &mut self,
        app: App,
        bytes: &[u8],
        role: Role,
        fields: &mut Fields,
    ) -> (usize, Found) {
        let wanted = match app {
            App::Http => memchr::memchr(b'\n', bytes).map_or(bytes.len(), |at| at + 1),
            App::Dns => self.dns_len() - self.collected.len(),
            App::Tls => bytes.len(),
        };
        let taken = wanted.min(bytes.len()).min(LONGEST - self.collected.len());
        let needed = self.collected.len() + taken;

        self.collected.extend(&bytes[..taken]);
        let unit = &self.collected[..];
        let is_full = needed == LONGEST;
        let is_complete = match app {
            App::Dns => Some(needed == self.dns_len()),
            App::Tls => tls::is_complete(unit),
            App::Http if is_full && !http::may_begin_head(unit, role.is_server) => None,
            App::Http if !unit.ends_with(b"\n") => Some(false),
            App::Http if unit.ends_with(b"\n\n") || unit.ends_with(b"\n\r\n") => Some(true),
            App::Http if memchr::memchr(b'\n', unit) < Some(needed - 1) => Some(false),
            App::Http => http::is_first_line(unit, role.is_server).then_some(false),
        };
        let Some(is_complete) = is_complete else {
            // The bytes are not of this protocol after all.
            self.state = State::Lost;
            return (taken, Found::Nothing);
        };
        if !is_complete && !is_full {
            return (taken, Found::Nothing);
        }
        fields.clear();
        let mut is_all_read = is_complete;
        self.state = match app {
            App::Tls => {
                tls::read(unit, fields);
                State::Ended
            }
            App::Dns => {
                let mut questions = dns::Questions::of(&unit[2..]);
                questions.next(&unit[2..], fields);
                // What follows the questions is of no use to any rule.
                is_all_read = !questions.has_unread();
                State::in_body((self.dns_len() - needed) as u64)
            }
            App::Http => match http::read(unit, role.is_server, fields) {
                Body::Length(len) if is_complete => State::in_body(len),
                Body::Chunked if is_complete => State::CHUNK_START,
                _ => State::Lost,
            },
        };
        (taken, if is_all_read { Found::Unit(app) } else { Found::Part(app) })
    }
}
