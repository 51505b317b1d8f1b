//! What the log says about one transaction of HTTP, DNS or TLS.

use super::dns;
use super::json::Json;
use crate::common::app_layer::{App, Buffer, BufferSet, Fields, Request};

/// Only this much of each buffer is kept.
const LONGEST: usize = 256;
/// The buffers that the text format shows, with their names in EVE.
const MAIN: [(Buffer, &str); 6] = [
    (Buffer::Host, "hostname"),
    (Buffer::RawUri, "url"),
    (Buffer::UserAgent, "http_user_agent"),
    (Buffer::Method, "http_method"),
    (Buffer::Query, "rrname"),
    (Buffer::ServerName, "sni"),
];
/// Those that only EVE shows.
const FURTHER: [(Buffer, &str); 9] = [
    (Buffer::Referer, "http_refer"),
    (Buffer::Protocol, "protocol"),
    (Buffer::ContentType, "http_content_type"),
    (Buffer::Location, "redirect"),
    (Buffer::Subject, "subject"),
    (Buffer::Issuer, "issuerdn"),
    (Buffer::Serial, "serial"),
    (Buffer::Fingerprint, "fingerprint"),
    (Buffer::TlsVersion, "version"),
];
const FINGERPRINTS: [(Buffer, &str); 2] = [(Buffer::Ja3Hash, "ja3"), (Buffer::Ja3sHash, "ja3s")];

/// The buffers that a summary keeps.
pub fn logged_buffers() -> impl Iterator<Item = Buffer> {
    MAIN.iter().chain(&FURTHER).chain(&FINGERPRINTS).map(|it| it.0).chain([Buffer::StatusCode])
}

#[derive(Default)]
pub struct Summary {
    /// The transaction's number in its flow.
    pub id: u64,
    pub app: Option<App>,
    fields: Fields,
    /// The length of the response's body.
    pub length: Option<u64>,
    /// The ID, the flags and the first question's type, for DNS.
    pub question: Option<dns::Question>,
    pub is_logged: bool,
}

impl Summary {
    pub fn restart(&mut self, id: u64, app: App) {
        let mut fields = std::mem::take(&mut self.fields);
        fields.clear();
        fields.wanted = logged_buffers().collect();
        *self = Summary { id, app: Some(app), fields, ..Summary::default() };
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.fields.memory()
    }

    /// Keeps the new buffers of a message, unless it has them already.
    pub fn note(&mut self, message: &Fields, to_client: bool) {
        let mut present: BufferSet = self.fields.present();
        for (buffer, text) in message.unscanned() {
            // EVE has these as the server has sent them.
            let is_servers = matches!(buffer, Buffer::ContentType | Buffer::TlsVersion);
            if !present.has(buffer) && (to_client || !is_servers) {
                self.fields.add_bytes(buffer, &text.bytes[..text.bytes.len().min(LONGEST)]);
                present.add(buffer);
            }
        }
    }

    pub fn request(&self) -> Request {
        Request::of(self.fields.get(Buffer::Method))
    }

    fn named<'a>(
        &'a self,
        table: &'a [(Buffer, &'static str)],
    ) -> impl Iterator<Item = (&'static str, &'a [u8])> {
        table.iter().filter_map(|&(buffer, name)| Some((name, self.fields.get(buffer)?)))
    }

    pub fn main_fields(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        self.named(&MAIN)
    }

    /// Adds the object that is named after the protocol.
    pub fn write(&self, json: &mut Json<'_>) {
        match (self.app, self.question) {
            (Some(app @ (App::Http | App::Tls)), _) => {
                json.object(app.name(), |json| self.write_fields(json))
            }
            (Some(App::Dns), Some(question)) => {
                dns::write_in_alert(question, self.fields.get(Buffer::Query), self.id, json)
            }
            _ => {}
        }
    }

    fn write_fields(&self, json: &mut Json<'_>) {
        for (name, bytes) in self.named(&MAIN).chain(self.named(&FURTHER)) {
            json.bytes(name, bytes);
        }
        for (name, hash) in self.named(&FINGERPRINTS) {
            json.object(name, |json| json.bytes("hash", hash));
        }
        let status = self.fields.get(Buffer::StatusCode);
        if let Some(status) = status.and_then(|it| str::from_utf8(it).ok()?.parse().ok()) {
            json.number("status", status);
        }
        if let Some(length) = self.length {
            json.number("length", length);
        }
    }
}
