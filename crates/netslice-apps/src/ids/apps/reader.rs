//! Finding the heads, queries and greetings in one direction of a TCP stream.

use super::http::{self, Body};
use super::{App, Fields, dns, tls};

/// Of a longer head or greeting, this much is read.
const LONGEST: usize = 32 << 10;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Between,
    Collecting(App),
    /// The bytes of a body, and whether another chunk follows.
    Skipping(u64, bool),
    /// The size so far, and whether its digits are over.
    ChunkSize(u64, bool),
    /// Whether the line is empty so far.
    Trailers(bool),
    /// Until the next message.
    Lost,
    Ended,
}

#[derive(Default)]
pub struct Reader {
    state: State,
    collected: Vec<u8>,
    /// Those of the last head, while rules wait for more of the stream.
    pub kept: Fields,
}

/// What a reader needs to know of its stream.
#[derive(Clone, Copy)]
pub struct Role {
    pub is_server: bool,
    pub is_dns: bool,
}

pub enum Found {
    Nothing,
    Unit(App),
    /// It was too long, and has been read in part.
    Part(App),
}

impl Reader {
    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.collected.capacity() + self.kept.bytes.capacity()
    }

    /// The other side has spoken. An answer then starts afresh, whatever its last head said.
    pub fn begin_message(&mut self, is_server: bool) {
        if self.state == State::Lost || is_server && matches!(self.state, State::Skipping(_, false))
        {
            self.state = State::Between;
        }
    }

    pub fn lose_track(&mut self) {
        self.state = if self.state == State::Ended { State::Ended } else { State::Lost };
    }

    /// Returns how many bytes it has taken. It stops after each unit, which is then in `fields`.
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
                    match byte {
                        _ if role.is_dns => (State::Collecting(App::Dns), 0),
                        tls::HANDSHAKE if !role.is_server => (State::Collecting(App::Tls), 0),
                        _ if byte.is_ascii_whitespace() => (State::Between, 1),
                        _ if byte.is_ascii_alphabetic() => (State::Collecting(App::Http), 0),
                        _ => (State::Lost, 0),
                    }
                }
                State::Skipping(len, is_chunk) => {
                    match len.saturating_sub((bytes.len() - at) as u64) {
                        0 => (
                            if is_chunk { State::ChunkSize(0, false) } else { State::Between },
                            len as usize,
                        ),
                        left => (State::Skipping(left, is_chunk), bytes.len() - at),
                    }
                }
                State::ChunkSize(0, _) if byte == b'\n' => (State::Trailers(true), 1),
                State::ChunkSize(size, _) if byte == b'\n' => {
                    (State::Skipping(size.saturating_add(2), true), 1)
                }
                State::ChunkSize(size, is_over) => {
                    match char::from(byte).to_digit(16).filter(|_| !is_over) {
                        Some(digit) => {
                            (State::ChunkSize(size.saturating_mul(16) | u64::from(digit), false), 1)
                        }
                        None => (State::ChunkSize(size, true), 1),
                    }
                }
                State::Trailers(true) if byte == b'\n' => (State::Between, 1),
                State::Trailers(is_empty) => {
                    (State::Trailers(byte == b'\n' || is_empty && byte == b'\r'), 1)
                }
            };
            self.state = state;
            at += taken;
        }
        (bytes.len(), Found::Nothing)
    }

    /// The bytes of a DNS message with its length, as far as that is known.
    fn dns_len(&self) -> usize {
        self.collected.first_chunk().map_or(2, |&len| 2 + usize::from(u16::from_be_bytes(len)))
    }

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
        let Some(is_complete) = is_complete.filter(|&is_complete| is_complete || is_full) else {
            self.state = if is_complete.is_none() { State::Lost } else { self.state };
            return (taken, Found::Nothing);
        };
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
                State::Skipping((self.dns_len() - needed) as u64, false)
            }
            App::Http => match http::read(unit, role.is_server, fields) {
                Body::Length(len) if is_complete => State::Skipping(len, false),
                Body::Chunked if is_complete => State::ChunkSize(0, false),
                _ => State::Lost,
            },
        };
        (taken, if is_all_read { Found::Unit(app) } else { Found::Part(app) })
    }
}
