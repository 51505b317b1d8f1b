//! Application-layer parsers, which extract the buffers of HTTP/1, DNS and TLS that rules can name.

pub mod dns;
mod http;
mod parser;
mod tls;

pub use parser::{AppParser, Found, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum App {
    Http,
    Dns,
    Tls,
}

/// The data that a rule's step inspects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    Payload,
    Method,
    Uri,
    RawUri,
    Host,
    UserAgent,
    Header,
    RawHeader,
    Cookie,
    Query,
    ServerName,
}

use Buffer::*;

impl Buffer {
    pub const ALL: [Buffer; 11] = [
        Payload, Method, Uri, RawUri, Host, UserAgent, Header, RawHeader, Cookie, Query, ServerName,
    ];

    /// The buffer's sticky keywords, its content modifier, and its `pcre` flag.
    fn names(self) -> (&'static [&'static str], &'static str, Option<char>) {
        match self {
            Payload => (&[], "", None),
            Method => (&["http.method"], "http_method", Some('M')),
            Uri => (&["http.uri"], "http_uri", Some('U')),
            RawUri => (&["http.uri.raw"], "http_raw_uri", Some('I')),
            Host => (&["http.host"], "http_host", Some('W')),
            UserAgent => (&["http.user_agent"], "http_user_agent", Some('V')),
            Header => (&["http.header"], "http_header", Some('H')),
            RawHeader => (&["http.header.raw"], "http_raw_header", Some('D')),
            Cookie => (&["http.cookie"], "http_cookie", Some('C')),
            Query => (&["dns.query", "dns_query"], "", None),
            ServerName => (&["tls.sni", "tls_sni"], "", None),
        }
    }

    /// The buffer that `keyword` names, and whether the keyword is sticky and not a content
    /// modifier.
    pub fn named(keyword: &str) -> Option<(Self, bool)> {
        Self::ALL.into_iter().find_map(|buffer| {
            let (sticky, modifier, _) = buffer.names();
            (sticky.contains(&keyword) || modifier == keyword)
                .then_some((buffer, modifier != keyword))
        })
    }

    pub fn flag(self) -> Option<char> {
        self.names().2
    }

    pub fn app(self) -> Option<App> {
        match self {
            Payload => None,
            Query => Some(App::Dns),
            ServerName => Some(App::Tls),
            _ => Some(App::Http),
        }
    }
}

/// The buffers of one HTTP head, DNS question or ClientHello, in one allocation.
#[derive(Default)]
pub struct Fields {
    pub bytes: Vec<u8>,
    spans: [Option<(u32, u32)>; Buffer::ALL.len()],
}

impl Fields {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.spans = Default::default();
    }

    pub fn get(&self, buffer: Buffer) -> Option<&[u8]> {
        let (start, end) = self.spans[buffer as usize]?;
        self.bytes.get(start as usize..end as usize)
    }

    /// Sets `buffer` to the bytes that `write` appends.
    fn set(&mut self, buffer: Buffer, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        write(&mut self.bytes);
        self.spans[buffer as usize] = Some((start as u32, self.bytes.len() as u32));
    }

    pub fn copy_to(&self, other: &mut Fields) {
        other.bytes.clone_from(&self.bytes);
        other.spans = self.spans;
    }
}
