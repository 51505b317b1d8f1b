//! Follows an SMTP client (RFC 5321), to find the attachments of its mail.

use super::parser::{Found, Message};
use super::{App, Buffer, BufferEnd, mime};

/// Only this much of a mail is searched for attachments.
const LIMIT: usize = 256 << 10;

#[derive(Default)]
pub struct SmtpReader {
    /// The start of the present line.
    line: [u8; 8],
    line_len: usize,
    is_in_mail: bool,
    is_collecting: bool,
}

impl SmtpReader {
    pub fn is_between_commands(&self) -> bool {
        !self.is_in_mail && self.line_len == 0
    }

    /// Takes at most one command, or lines of a mail.
    pub fn read(&mut self, bytes: &[u8], message: &mut Message) -> (usize, Found) {
        let mut taken = 0;
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            taken += piece.len();
            let found = self.read_line(piece, message);
            if found.has_buffers || !self.is_in_mail {
                return (taken, found);
            }
        }
        (taken, Found::default())
    }

    fn read_line(&mut self, piece: &[u8], message: &mut Message) -> Found {
        // A dot at the start of a line is not part of the mail (§4.5.2).
        let text =
            if self.line_len == 0 { piece.strip_prefix(b".").unwrap_or(piece) } else { piece };
        let room = self.line.iter_mut().skip(self.line_len);
        room.zip(piece).for_each(|(place, &byte)| *place = byte);
        self.line_len = self.line_len.saturating_add(piece.len());
        if self.is_collecting {
            let room = LIMIT - message.collected.len();
            message.collected.extend_from_slice(&text[..text.len().min(room)]);
        }
        if piece.ends_with(b"\n") {
            let line = self.line.get(..std::mem::take(&mut self.line_len));
            let line = line.unwrap_or_default().trim_ascii_end();
            if self.is_in_mail && line == b"." {
                self.is_in_mail = false;
                return self.finish(BufferEnd::Final, message);
            }
            if !self.is_in_mail && line.eq_ignore_ascii_case(b"DATA") {
                self.is_in_mail = true;
                self.is_collecting = message.fields.wanted.has(Buffer::FileData);
                message.collected.clear();
            }
        }
        if self.is_collecting && message.collected.len() == LIMIT {
            return Found { unopened: Some("bodies_cut"), ..self.finish(BufferEnd::Cut, message) };
        }
        Found::default()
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
