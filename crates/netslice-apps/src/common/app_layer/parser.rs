//! Follows one direction of a TCP stream: recognises each message's protocol, and has its reader take it.

use super::http::HttpReader;
use super::recognise::{PREFIX, recognise};
use super::smtp::SmtpReader;
use super::tls::{self, TlsReader};
use super::{App, Buffer, BufferEnd, Fields, dns};

/// Only this much of an HTTP head, a TLS handshake message or a DNS message is parsed.
pub const LONGEST: usize = 32 << 10;
/// The longest identification string of SSH (RFC 4253 §4.2).
const LONGEST_BANNER: usize = 255;

/// What the request that a response answers was.
#[derive(Clone, Copy, PartialEq)]
pub enum Request {
    Unknown,
    Head,
    Connect,
    Other,
}

impl Request {
    pub fn of(method: Option<&[u8]>) -> Self {
        match method {
            None => Request::Unknown,
            Some(b"HEAD") => Request::Head,
            Some(b"CONNECT") => Request::Connect,
            Some(_) => Request::Other,
        }
    }
}

/// What a parser needs to know about its stream.
#[derive(Clone, Copy)]
pub struct Role {
    pub is_server: bool,
    pub is_inline: bool,
    pub server_port: u16,
    /// The protocol of the flow so far.
    pub app: Option<App>,
    pub request: Request,
}

/// What some bytes have completed.
#[derive(Clone, Copy, Default)]
pub struct Found {
    /// The protocol of a transaction that begins. The fields then have only its buffers.
    pub begins: Option<App>,
    pub has_buffers: bool,
    /// Whether this direction's part of the transaction is over.
    pub ends: bool,
    /// Whether it is a response that another will follow, such as `100 Continue`.
    pub is_interim: bool,
    /// Whether only the start of a head was parsed.
    pub is_too_long: bool,
    /// Whether TLS has begun to carry data.
    pub is_encrypted: bool,
    /// The counter of something that could not be opened.
    pub unopened: Option<&'static str>,
}

impl Found {
    pub(super) fn start_of(app: App) -> Self {
        Found { begins: Some(app), has_buffers: true, ..Found::default() }
    }

    pub fn is_anything(&self) -> bool {
        self.has_buffers || self.ends || self.is_encrypted
    }
}

/// The message that is being read.
#[derive(Default)]
pub struct Message {
    /// Its bytes, until they can be parsed.
    pub collected: Vec<u8>,
    pub fields: Fields,
    /// The length of its body on the wire, so far.
    pub body_len: u64,
    /// Its protocol, from when that is recognised until the caller takes it.
    pub app: Option<App>,
}

#[derive(Default)]
enum Reader {
    /// Between two messages. The first bytes of the next may have been collected.
    #[default]
    Between,
    Http(HttpReader),
    Tls(TlsReader),
    Smtp(SmtpReader),
    Dns,
    Ssh,
    /// Inside the part of a DNS message that is too long.
    Skipping(usize),
    /// Out of step until the other end has sent something.
    Lost,
    /// Nothing more can be read.
    Ended,
}

/// An incremental parser for one direction of a stream.
#[derive(Default)]
pub struct AppParser {
    reader: Reader,
    pub message: Message,
}

impl AppParser {
    pub fn memory(&self) -> usize {
        let reader = if let Reader::Http(reader) = &self.reader { reader.memory() } else { 0 };
        size_of::<Self>()
            + self.message.collected.capacity()
            + self.message.fields.memory()
            + reader
    }

    /// Called when the other end sends data.
    pub fn end_turn(&mut self, role: Role) -> Found {
        match &self.reader {
            Reader::Lost => self.await_message(),
            Reader::Http(reader) if reader.ends_with_turn(&self.message) => {
                let found = self.finish(BufferEnd::Final, role);
                self.await_message();
                return found;
            }
            _ => {}
        }
        Found::default()
    }

    /// Gives out what there is of the present message, at the stream's end or before a gap.
    pub fn finish(&mut self, end: BufferEnd, role: Role) -> Found {
        match std::mem::replace(&mut self.reader, Reader::Lost) {
            Reader::Http(mut reader) => reader.finish(end, role, &mut self.message),
            Reader::Smtp(mut reader) => reader.finish(end, &mut self.message),
            Reader::Between if self.message.collected.is_empty() => {
                self.await_message();
                Found::default()
            }
            _ => Found::default(),
        }
    }

    fn await_message(&mut self) {
        self.reader = Reader::Between;
        self.message.collected.clear();
    }

    /// Parses `bytes` up to the first thing that it finds, and returns how many it has consumed.
    pub fn read(&mut self, bytes: &[u8], role: Role) -> (usize, Found) {
        let mut at = 0;
        while at < bytes.len() {
            let (taken, found) = self.step(&bytes[at..], role);
            at += taken;
            if found.is_anything() {
                return (at, found);
            }
        }
        (at, Found::default())
    }

    fn step(&mut self, bytes: &[u8], role: Role) -> (usize, Found) {
        let message = &mut self.message;
        let nothing = |taken| (taken, Found::default());
        match &mut self.reader {
            Reader::Lost | Reader::Ended => nothing(bytes.len()),
            Reader::Between => nothing(self.begin(bytes, role)),
            Reader::Http(reader) => {
                let outcome = reader.read(bytes, role, message);
                if reader.is_lost() {
                    message.app.get_or_insert(App::Unknown);
                    self.reader = Reader::Lost;
                } else if reader.is_done() {
                    self.await_message();
                }
                outcome
            }
            Reader::Tls(reader) => reader.read(bytes, message).unwrap_or_else(|| {
                self.reader = Reader::Lost;
                nothing(bytes.len())
            }),
            // This follows STARTTLS.
            Reader::Smtp(reader) if reader.is_between_commands() && bytes[0] == tls::HANDSHAKE => {
                self.await_message();
                nothing(0)
            }
            Reader::Smtp(reader) => reader.read(bytes, message),
            Reader::Dns => self.read_dns(bytes),
            Reader::Ssh => self.read_banner(bytes),
            Reader::Skipping(left) => {
                let taken = bytes.len().min(*left);
                *left -= taken;
                if *left == 0 {
                    self.await_message();
                }
                nothing(taken)
            }
        }
    }

    /// Chooses the reader for a message, once enough of it has come. Returns how many bytes it has taken.
    fn begin(&mut self, bytes: &[u8], role: Role) -> usize {
        let may_be_binary = role.server_port == dns::PORTS[0];
        let earlier = self.message.collected.len();
        if earlier == 0 && bytes[0].is_ascii_whitespace() && !may_be_binary {
            return 1;
        }
        let mut prefix = [0; PREFIX];
        let all = self.message.collected.iter().chain(bytes);
        let len = prefix.iter_mut().zip(all).map(|(place, &byte)| *place = byte).count();
        let is_line =
            prefix[0].is_ascii_graphic() && prefix[..len].contains(&b'\n') && !may_be_binary;
        if len < PREFIX && !is_line {
            self.message.collected.extend_from_slice(bytes);
            return bytes.len();
        }
        let app = recognise(&prefix[..len], role);
        self.reader = match app {
            App::Http => Reader::Http(HttpReader::default()),
            App::Tls => Reader::Tls(TlsReader::default()),
            App::Smtp if !role.is_server => Reader::Smtp(SmtpReader::default()),
            App::Dns => Reader::Dns,
            App::Ssh => Reader::Ssh,
            App::Http2 | App::Smb => Reader::Ended,
            App::Smtp | App::Ftp | App::Unknown => Reader::Lost,
        };
        if app != App::Http {
            self.message.app = Some(app);
        }
        // No message ends within so few bytes, so nothing is found in them.
        self.message.collected.clear();
        let mut at = 0;
        while at < earlier && !matches!(self.reader, Reader::Between) {
            at += self.step(&prefix[at..earlier], role).0;
        }
        0
    }

    /// Collects a DNS message, which follows its length (RFC 1035 §4.2.2).
    fn read_dns(&mut self, bytes: &[u8]) -> (usize, Found) {
        let Message { collected, fields, .. } = &mut self.message;
        let whole_len = |collected: &[u8]| {
            collected.first_chunk().map_or(2, |&len| 2 + usize::from(u16::from_be_bytes(len)))
        };
        let taken = bytes.len().min(whole_len(collected).min(LONGEST) - collected.len());
        collected.extend_from_slice(&bytes[..taken]);
        let left = whole_len(collected) - collected.len();
        if left > 0 && collected.len() < LONGEST {
            return (taken, Found::default());
        }
        let is_too_long = !dns::read(&collected[2..], fields);
        // The message stays collected for the log, and the next step clears it.
        self.reader = Reader::Skipping(left);
        (taken, Found { is_too_long, ends: true, ..Found::start_of(App::Dns) })
    }

    /// Collects a line such as `SSH-2.0-OpenSSH_9.2`.
    fn read_banner(&mut self, bytes: &[u8]) -> (usize, Found) {
        let Message { collected, fields, .. } = &mut self.message;
        let line_len = memchr::memchr(b'\n', bytes).map_or(bytes.len(), |at| at + 1);
        let taken = line_len.min(LONGEST_BANNER - collected.len());
        collected.extend_from_slice(&bytes[..taken]);
        if !collected.ends_with(b"\n") && collected.len() < LONGEST_BANNER {
            return (taken, Found::default());
        }
        fields.clear();
        let parts = collected.trim_ascii_end().splitn(3, |&byte| byte == b'-').skip(1);
        for (buffer, part) in [Buffer::SshProtocol, Buffer::SshSoftware].into_iter().zip(parts) {
            fields.add_bytes(buffer, part);
        }
        self.reader = Reader::Ended;
        (taken, Found::start_of(App::Ssh))
    }
}
