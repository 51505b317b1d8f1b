//! Formats an alert as a line of text or of EVE JSON.

use super::json::Json;
use super::lines::Lines;
use super::record::{Record, Traffic, write_protocol, write_time};
use super::summary::Summary;
use crate::ids::rules::SignatureInfo;
use crate::ids::{Format, escape};
use netslice::Context;
use std::io::Write;

/// How much of a payload is shown as text.
const LONGEST_TEXT: usize = 256;
/// How much of a payload, and of a packet, is given in base64.
const LONGEST_PAYLOAD: usize = 4 << 10;
const LONGEST_PACKET: usize = 10 << 10;

/// Formats the part of a line that is the same for all alerts of a rule.
pub fn label(
    SignatureInfo { gid, sid, rev, message, category, severity, metadata }: &SignatureInfo,
    format: Format,
) -> Vec<u8> {
    let quoted = |text: &str| {
        let mut out = Vec::new();
        match format {
            Format::Eve => escape::json(text.encode_utf16(), &mut out),
            Format::Text => escape::text(text.as_bytes(), &mut out),
        }
        String::from_utf8_lossy(&out).into_owned()
    };
    let message = quoted(message);
    let category = quoted(category);
    if format == Format::Text {
        let class =
            if category.is_empty() { category } else { format!(" [Classification: {category}]") };
        return format!("[{gid}:{sid}:{rev}] {message}{class} [Priority: {severity}]").into();
    }
    let mut keys = std::collections::BTreeMap::<_, Vec<_>>::new();
    for (key, value) in metadata {
        keys.entry(quoted(key)).or_default().push(quoted(value));
    }
    let keys: Vec<_> = keys
        .iter()
        .map(|(key, values)| format!(r#""{key}":["{}"]"#, values.join(r#"",""#)))
        .collect();
    let metadata = if keys.is_empty() {
        String::new()
    } else {
        format!(r#","metadata":{{{}}}"#, keys.join(","))
    };
    format!(r#""gid":{gid},"signature_id":{sid},"rev":{rev},"signature":"{message}","category":"{category}","severity":{severity}{metadata}"#).into()
}

pub struct Alert<'a> {
    record: Record<'a>,
    label: &'a [u8],
    pub is_blocked: bool,
    pub to_client: Option<bool>,
    pub traffic: Option<&'a Traffic>,
    /// The transaction that the flow is in.
    pub summary: Option<&'a Summary>,
    /// Whether the rule has inspected the buffers of that transaction.
    pub has_fields: bool,
    pub payload: Option<&'a [u8]>,
    pub packet: Option<&'a [u8]>,
}

fn first(bytes: &[u8], most: usize) -> &[u8] {
    &bytes[..bytes.len().min(most)]
}

impl<'a> Alert<'a> {
    pub fn new(record: Record<'a>, label: &'a [u8]) -> Self {
        Alert {
            record,
            label,
            is_blocked: false,
            to_client: None,
            traffic: None,
            summary: None,
            has_fields: false,
            payload: None,
            packet: None,
        }
    }

    pub fn send(&self, format: Format, lines: &mut Lines, cx: &mut Context) {
        cx.count("alerts", 1);
        lines.send(cx, |out| match format {
            Format::Eve => self.record.write("alert", out, |json| self.eve(json)),
            Format::Text => self.text(out),
        });
    }

    fn text(&self, out: &mut Vec<u8>) {
        let key = self.record.key;
        write_time(self.record.time, out);
        out.extend(if self.is_blocked { " [drop] " } else { " " }.as_bytes());
        out.extend(self.label);
        out.extend(b" {");
        write_protocol(key.protocol(), out);
        for (gap, end) in [("} ", key.source()), (" -> ", key.destination())] {
            let _ = match super::record::has_ports(&key) {
                true => write!(out, "{gap}{end}"),
                false => write!(out, "{gap}{}", end.ip()),
            };
        }
        let fields =
            self.summary.filter(|_| self.has_fields).into_iter().flat_map(Summary::main_fields);
        let payload = self.payload.map(|bytes| ("payload", first(bytes, LONGEST_TEXT)));
        for (name, bytes) in fields.chain(payload) {
            let _ = write!(out, " {name}=\"");
            escape::text(bytes, out);
            out.push(b'"');
        }
    }

    fn eve(&self, json: &mut Json<'_>) {
        if let Some(summary) = self.summary {
            json.number("tx_id", summary.id);
        }
        json.object("alert", |json| {
            json.text("action", if self.is_blocked { "blocked" } else { "allowed" });
            json.members(self.label);
        });
        if let Some(to_client) = self.to_client {
            json.text("direction", if to_client { "to_client" } else { "to_server" });
        }
        if let Some(summary) = self.summary {
            summary.write(json);
        }
        if let Some(traffic) = self.traffic {
            let key = self.record.key;
            json.object("flow", |json| {
                traffic.write(json);
                json.endpoints(if self.to_client == Some(true) { key.reversed() } else { key });
            });
        }
        if let Some(payload) = self.payload {
            json.base64("payload", first(payload, LONGEST_PAYLOAD));
            json.bytes("payload_printable", first(payload, LONGEST_TEXT));
        }
        if let Some(packet) = self.packet {
            json.base64("packet", first(packet, LONGEST_PACKET));
            json.object("packet_info", |json| json.number("linktype", 1));
        }
    }
}
