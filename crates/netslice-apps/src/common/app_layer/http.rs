//! Follows one HTTP/1 message: its head, and then its body by length or in chunks.

use super::body::Body;
use super::http_head::{self, Encoding, Head};
use super::parser::{Found, LONGEST, Message, Request, Role};
use super::{App, BufferEnd};

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    FirstLine,
    Headers,
    /// Inside a body, or inside one chunk of it.
    Data {
        left: u64,
        is_chunk: bool,
    },
    /// Inside a body that ends with the connection.
    UntilClose,
    /// Inside the line break after a chunk.
    ChunkEnd,
    /// Inside the size line of a chunk. `is_over` is set after the last digit.
    ChunkSize {
        size: u64,
        is_over: bool,
    },
    /// Inside the trailers, where `is_empty` describes the current line.
    Trailers {
        is_empty: bool,
    },
    Done,
    /// The bytes are not HTTP, or its framing is lost.
    Lost,
}

impl State {
    const CHUNK_START: Self = State::ChunkSize { size: 0, is_over: false };

    /// The state after one more byte of the lines around chunks.
    fn between_chunks(self, byte: u8) -> Self {
        match (self, char::from(byte).to_digit(16)) {
            (State::ChunkEnd, _) if byte == b'\n' => State::CHUNK_START,
            (State::ChunkSize { size, is_over: false }, Some(digit)) => State::ChunkSize {
                size: size.saturating_mul(16) | u64::from(digit),
                is_over: false,
            },
            (State::ChunkSize { size: 0, .. }, _) if byte == b'\n' => {
                State::Trailers { is_empty: true }
            }
            (State::ChunkSize { size, .. }, _) if byte == b'\n' => {
                State::Data { left: size, is_chunk: true }
            }
            (State::ChunkSize { size: 0, .. }, _) if byte == b' ' || byte == b'\t' => self,
            (State::ChunkSize { size, .. }, _) => State::ChunkSize { size, is_over: true },
            (State::Trailers { is_empty: true }, _) if byte == b'\n' => State::Done,
            (State::Trailers { is_empty }, _) => {
                State::Trailers { is_empty: byte == b'\n' || (is_empty && byte == b'\r') }
            }
            _ => self,
        }
    }

    /// The state after a head (RFC 9112 §6.3).
    fn after(head: &Head, role: Role) -> Self {
        let is_tunnel = role.request == Request::Connect && matches!(head.status, Some(200..300));
        let has_none = matches!(head.status, Some(100..200 | 204 | 304))
            || (role.is_server && role.request == Request::Head)
            || is_tunnel;
        match head.length {
            _ if has_none => State::Done,
            _ if head.is_chunked => State::CHUNK_START,
            Some(left @ 1..) => State::Data { left, is_chunk: false },
            None if role.is_server => State::UntilClose,
            _ => State::Done,
        }
    }
}

#[derive(Default)]
pub struct HttpReader {
    state: State,
    body: Option<Body>,
    /// Whether it is a response whose request was not seen, and may have been a `HEAD`.
    is_doubtful: bool,
    /// Whether it is a request of HTTP/0.9, which a server answers without waiting for headers.
    is_versionless: bool,
}

impl HttpReader {
    pub fn memory(&self) -> usize {
        self.body.as_ref().map_or(0, Body::memory)
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    pub fn is_lost(&self) -> bool {
        self.state == State::Lost
    }

    /// Whether the client's next request shows that this response is over.
    pub fn ends_with_turn(&self, message: &Message) -> bool {
        let awaits_body = matches!(self.state, State::Data { .. } | State::UntilClose);
        self.is_doubtful && awaits_body && message.body_len == 0
    }

    pub fn read(&mut self, bytes: &[u8], role: Role, message: &mut Message) -> (usize, Found) {
        if matches!(self.state, State::FirstLine | State::Headers) {
            return self.read_head(bytes, role, message);
        }
        let before = message.fields.bytes.len();
        let mut takes_more = true;
        let mut at = 0;
        while at < bytes.len() && self.state != State::Done && takes_more {
            let left = match self.state {
                State::Data { left, .. } => left,
                State::UntilClose => u64::MAX,
                _ => {
                    self.state = self.state.between_chunks(bytes[at]);
                    at += 1;
                    continue;
                }
            };
            let data = &bytes[at..][..left.min((bytes.len() - at) as u64) as usize];
            at += data.len();
            message.body_len += data.len() as u64;
            takes_more = self.body.as_mut().is_none_or(|it| it.push(data, &mut message.fields));
            if let State::Data { is_chunk, .. } = self.state {
                self.state = match left - data.len() as u64 {
                    0 if is_chunk => State::ChunkEnd,
                    0 => State::Done,
                    left => State::Data { left, is_chunk },
                };
            }
        }
        let mut found = Found { ends: self.is_done(), ..Found::default() };
        if let Some(body) = self.body.take_if(|_| found.ends || !takes_more) {
            let is_cut = body.is_full(&message.fields);
            body.finish(
                if is_cut { BufferEnd::Cut } else { BufferEnd::Final },
                &mut message.fields,
            );
            found.unopened = is_cut.then_some("bodies_cut");
            found.has_buffers = true;
        } else if role.is_inline
            && let Some(body) = &self.body
        {
            body.show_since(before, &mut message.fields);
            found.has_buffers = message.fields.bytes.len() > before;
        }
        (at, found)
    }

    /// Takes one line.
    fn read_head(&mut self, bytes: &[u8], role: Role, message: &mut Message) -> (usize, Found) {
        let line_len = memchr::memchr(b'\n', bytes).map_or(bytes.len(), |at| at + 1);
        let taken = line_len.min(LONGEST - message.collected.len());
        message.collected.extend_from_slice(&bytes[..taken]);
        let head = &message.collected[..];
        let mut found = Found::default();
        if head.ends_with(b"\n\n") || head.ends_with(b"\n\r\n") {
            found = self.parse_head(role, message);
        } else if head.len() == LONGEST {
            if http_head::may_begin_head(head, role.is_server) {
                found = Found { is_too_long: true, ..self.parse_head(role, message) };
            }
            self.state = State::Lost;
        } else if self.state == State::FirstLine && head.ends_with(b"\n") {
            let is_http = http_head::is_first_line(head, role.is_server);
            self.state = if is_http { State::Headers } else { State::Lost };
            self.is_versionless = !role.is_server && http_head::is_versionless(head);
            message.app = is_http.then_some(App::Http);
        }
        if self.is_versionless && self.state == State::Headers && taken == bytes.len() {
            found = self.parse_head(role, message);
        }
        (taken, found)
    }

    fn parse_head(&mut self, role: Role, message: &mut Message) -> Found {
        message.fields.clear();
        message.body_len = 0;
        let head = http_head::read(&message.collected, role.is_server, &mut message.fields);
        self.state = State::after(&head, role);
        self.is_doubtful = role.is_server && role.request == Request::Unknown;
        let mut found = Found { ends: self.is_done(), ..Found::start_of(App::Http) };
        if !found.ends {
            let is_compressed = matches!(head.encoding, Encoding::Compressed | Encoding::Stacked);
            self.body = Body::new(role.is_server, is_compressed, &message.fields);
            let is_unknown = self.body.is_some()
                && matches!(head.encoding, Encoding::Stacked | Encoding::Unknown);
            found.unopened = is_unknown.then_some("unopened_encodings");
        }
        found.is_interim = matches!(head.status, Some(100 | 102..200));
        if head.status == Some(101) && head.upgrades_to_http2 {
            message.app = Some(App::Http2);
        }
        found
    }

    /// Gives out what there is of a message that gets no more bytes.
    pub fn finish(&mut self, end: BufferEnd, role: Role, message: &mut Message) -> Found {
        let mut found = match self.state {
            State::FirstLine if !http_head::is_first_line(&message.collected, role.is_server) => {
                return Found::default();
            }
            State::FirstLine | State::Headers => self.parse_head(role, message),
            _ => Found::default(),
        };
        if let Some(body) = self.body.take() {
            body.finish(end, &mut message.fields);
            found.has_buffers = true;
        }
        Found { ends: true, ..found }
    }
}
