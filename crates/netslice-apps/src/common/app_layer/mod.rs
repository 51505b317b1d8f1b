//! Application-layer parsers, which extract the buffers that rules and other stages can name.

mod body;
mod buffer;
mod certificate;
pub mod dns;
pub mod encoding;
mod fields;
mod hello;
mod http;
mod http_head;
mod mime;
mod parser;
mod recognise;
mod smtp;
mod tls;
mod uri;

pub use buffer::{Buffer, BufferSet};
pub use fields::{BufferEnd, Fields, InspectedBytes};
pub use parser::{AppParser, Found, Request, Role};
pub use recognise::{is_from_server, is_quic, mail_or_file_command};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum App {
    Http,
    Http2,
    Dns,
    Tls,
    Smtp,
    Ftp,
    Ssh,
    Smb,
    /// The client has sent something that is none of the others.
    Unknown,
}

/// The names that rules and EVE have for the protocols. EVE's comes first.
const NAMES: [(App, &str); 11] = [
    (App::Http, "http"),
    (App::Http, "http1"),
    (App::Http2, "http2"),
    (App::Dns, "dns"),
    (App::Tls, "tls"),
    (App::Tls, "ssl"),
    (App::Smtp, "smtp"),
    (App::Ftp, "ftp"),
    (App::Ssh, "ssh"),
    (App::Smb, "smb"),
    (App::Unknown, "failed"),
];

impl App {
    pub fn named(name: &str) -> Option<Self> {
        NAMES.iter().find(|it| it.1.eq_ignore_ascii_case(name)).map(|it| it.0)
    }

    pub fn name(self) -> &'static str {
        NAMES.iter().find(|it| it.0 == self).map_or("", |it| it.1)
    }
}
