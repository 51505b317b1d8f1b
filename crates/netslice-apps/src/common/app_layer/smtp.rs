//! Follows an SMTP client (RFC 5321, and RFC 3030 for `BDAT`), to find the attachments of its mail.

use super::parser::{Found, Message};
use super::{App, Buffer, BufferEnd, mime};

/// Only this much of a mail is searched for attachments.
const LIMIT: usize = 256 << 10;
/// The commands that matter are no longer than this.
const LINE_START: usize = 32;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Commands,
    /// Inside a mail that ends with a dot.
    Data,
    Chunk {
        left: usize,
        is_last: bool,
    },
}

#[derive(Default)]
pub struct SmtpReader {
    state: State,
    /// The start of the present line.
    line: [u8; LINE_START],
    line_len: usize,
    has_read_a_line: bool,
    /// Whether a mail has begun and not ended.
    is_in_mail: bool,
    is_collecting: bool,
}

/// The state after the command `line`.
fn state_after(line: &[u8]) -> State {
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let command = words.next().unwrap_or_default();
    let size = words.next().and_then(|word| str::from_utf8(word).ok()?.parse().ok());
    match size {
        None if command.eq_ignore_ascii_case(b"DATA") => State::Data,
        Some(left) if command.eq_ignore_ascii_case(b"BDAT") => {
            State::Chunk { left, is_last: words.next().is_some() }
        }
        _ => State::Commands,
    }
}

impl SmtpReader {
    /// Whether a command has just ended, after which TLS may begin.
    pub fn is_between_commands(&self) -> bool {
        self.has_read_a_line && !self.is_in_mail && self.line_len == 0
    }

    /// Takes at most one line or one chunk.
    pub fn read(&mut self, bytes: &[u8], message: &mut Message) -> (usize, Found) {
        let line_len = || memchr::memchr(b'\n', bytes).map_or(bytes.len(), |at| at + 1);
        let taken = match self.state {
            State::Chunk { left, .. } => left.min(bytes.len()),
            State::Commands | State::Data => line_len(),
        };
        let piece = &bytes[..taken];
        let mut has_ended = false;
        match self.state {
            State::Commands => self.read_command(piece, message),
            State::Data => has_ended = self.read_data(piece, message),
            State::Chunk { left, is_last } => {
                self.collect(piece, message);
                self.state = State::Chunk { left: left - taken, is_last };
            }
        }
        if let State::Chunk { left: 0, is_last } = self.state {
            self.state = State::Commands;
            has_ended = is_last;
        }
        let mut found = Found::default();
        if has_ended {
            self.state = State::Commands;
            self.is_in_mail = false;
            found = self.finish(BufferEnd::Final, message);
        } else if self.is_collecting && message.collected.len() == LIMIT {
            found = Found { unopened: Some("bodies_cut"), ..self.finish(BufferEnd::Cut, message) };
        }
        (taken, found)
    }

    /// Adds `piece` to the present line. Returns the line's start if it has ended.
    fn add_to_line(&mut self, piece: &[u8]) -> Option<&[u8]> {
        let room = self.line.iter_mut().skip(self.line_len);
        self.line_len += room.zip(piece).map(|(place, &byte)| *place = byte).count();
        piece.ends_with(b"\n").then(|| &self.line[..std::mem::take(&mut self.line_len)])
    }

    fn read_command(&mut self, piece: &[u8], message: &mut Message) {
        let Some(line) = self.add_to_line(piece) else { return };
        self.state = state_after(line);
        self.has_read_a_line = true;
        if self.state == State::Commands {
            // Any other command abandons a mail that has come in part.
            self.is_in_mail = false;
        } else if !std::mem::replace(&mut self.is_in_mail, true) {
            self.is_collecting = message.fields.wanted.has(Buffer::FileData);
            message.collected.clear();
        }
    }

    /// Returns whether the mail has ended.
    fn read_data(&mut self, piece: &[u8], message: &mut Message) -> bool {
        // A dot at the start of a line is not part of the mail (§4.5.2).
        let text =
            if self.line_len == 0 { piece.strip_prefix(b".").unwrap_or(piece) } else { piece };
        self.collect(text, message);
        matches!(self.add_to_line(piece), Some(b".\r\n" | b".\n"))
    }

    fn collect(&self, text: &[u8], message: &mut Message) {
        if self.is_collecting {
            let room = LIMIT - message.collected.len();
            message.collected.extend_from_slice(&text[..text.len().min(room)]);
        }
    }

    pub fn finish(&mut self, end: BufferEnd, message: &mut Message) -> Found {
        if !std::mem::take(&mut self.is_collecting) {
            return Found::default();
        }
        message.fields.clear();
        mime::add_files_of_mail(&std::mem::take(&mut message.collected), end, &mut message.fields);
        Found { ends: true, ..Found::start_of(App::Smtp) }
    }
}
