//! Encodes an alert as a frame, and formats that frame as a line of text or EVE JSON.
//!
//! The frame has one byte each for flags, IP protocol, direction and application protocol, and then
//! the two endpoints. Parts follow as TLVs, with a type of one byte and a length of two.

use crate::ids::app_layer::{App, Buffer, Fields};
use crate::ids::rules::SignatureInfo;
use crate::ids::{Format, escape};
use netslice::wire::{FlowKey, protocol};
use netslice::{Context, Time};
use std::io::Write;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

/// The length of the frame before its parts.
const FIXED_LEN: usize = 4 + 2 * ENDPOINT_LEN;
/// The length of an endpoint: an IPv6 or IPv4-mapped address, and a port.
const ENDPOINT_LEN: usize = 18;
/// The type of the part that holds the rule's [`label`]. The other types are buffers.
const LABEL: u8 = u8::MAX;
const LONGEST_PART: usize = 256;
const APPS: [(App, &str); 3] = [(App::Http, "http"), (App::Dns, "dns"), (App::Tls, "tls")];
/// The buffers that an alert shows, with their names in EVE.
const SHOWN: [(Buffer, &str); 6] = [
    (Buffer::Host, "hostname"),
    (Buffer::RawUri, "url"),
    (Buffer::UserAgent, "http_user_agent"),
    (Buffer::Method, "http_method"),
    (Buffer::Query, "rrname"),
    (Buffer::ServerName, "sni"),
];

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
    key: FlowKey,
    time: Time,
    label: &'a [u8],
    pub is_blocked: bool,
    pub to_client: Option<bool>,
    pub app: Option<App>,
    pub fields: Option<&'a Fields>,
    pub payload: Option<&'a [u8]>,
}

impl<'a> Alert<'a> {
    #[inline]
    pub fn new(key: FlowKey, time: Time, label: &'a [u8]) -> Self {
        Alert {
            key,
            time,
            label,
            is_blocked: false,
            to_client: None,
            app: None,
            fields: None,
            payload: None,
        }
    }

    /// Encodes the alert in a new frame, and sends that to `output`.
    #[inline]
    pub fn send(&self, output: usize, cx: &mut Context) {
        let shown = self.fields.iter().flat_map(|fields| {
            SHOWN.iter().filter_map(|&(buffer, _)| Some((buffer, fields.get(buffer)?)))
        });
        let shown = shown.chain(self.payload.map(|bytes| (Buffer::Payload, bytes)));
        let parts =
            shown.map(|(buffer, bytes)| (buffer as u8, &bytes[..bytes.len().min(LONGEST_PART)]));
        let parts = [(LABEL, self.label)].into_iter().chain(parts);
        cx.count("alerts", 1);
        let Some(mut frame) =
            cx.alloc(FIXED_LEN + parts.clone().map(|(_, bytes)| 3 + bytes.len()).sum::<usize>())
        else {
            return cx.count_lost_copy();
        };
        frame.set_timestamp(self.time);
        let mut rest = &mut frame[..];
        let mut put = |bytes: &[u8]| _ = rest.write(bytes);
        let flags = u8::from(self.is_blocked) | u8::from(self.key.source().is_ipv6()) << 1;
        put(&[
            flags,
            self.key.protocol(),
            self.to_client.map_or(2, u8::from),
            self.app.map_or(u8::MAX, |app| app as u8),
        ]);
        for end in [self.key.source(), self.key.destination()] {
            put(&match end.ip() {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            });
            put(&end.port().to_be_bytes());
        }
        for (kind, bytes) in parts {
            let [high, low] = (bytes.len() as u16).to_be_bytes();
            put(&[kind, high, low]);
            put(bytes);
        }
        cx.send(output, frame);
    }
}

/// The type and the value of each part.
fn parts(mut rest: &[u8]) -> impl Iterator<Item = (u8, &[u8])> + Clone {
    std::iter::from_fn(move || {
        let &[kind, high, low] = rest.split_off(..3)? else { return None };
        Some((kind, rest.split_off(..usize::from(u16::from_be_bytes([high, low])))?))
    })
}

/// Appends `value` with at least `least` digits. This is faster than `write!`.
#[inline]
fn decimal(mut value: u32, least: usize, out: &mut Vec<u8>) {
    let mut digits = [b'0'; 10];
    let mut start = 10;
    while value > 0 {
        start -= 1;
        digits[start] = b'0' + (value % 10) as u8;
        value /= 10;
    }
    for &digit in &digits[start.min(10 - least)..] {
        out.push(digit);
    }
}

#[inline]
fn address(address: IpAddr, out: &mut Vec<u8>) {
    let IpAddr::V4(ipv4) = address else {
        let _ = write!(out, "{address}");
        return;
    };
    for octet in ipv4.octets() {
        decimal(octet.into(), 1, out);
        out.push(b'.');
    }
    out.pop();
}

/// The year, month and day, in UTC, that are `days` after 1970-01-01.
fn civil_date(mut days: u64) -> (u64, u64, u64) {
    let leap_days = |year: u64| {
        u64::from((year.is_multiple_of(4) && !year.is_multiple_of(100)) || year.is_multiple_of(400))
    };
    let mut year = 1970;
    while days >= 365 + leap_days(year) {
        days -= 365 + leap_days(year);
        year += 1;
    }
    let mut month = 1;
    for len in [31, 28 + leap_days(year), 31, 30, 31, 30, 31, 31, 30, 31, 30] {
        if days < len {
            break;
        }
        days -= len;
        month += 1;
    }
    (year, month, days + 1)
}

/// Formats alerts as lines. It caches the date, which is slow to compute.
#[derive(Default)]
pub struct AlertFormatter {
    second: Option<u64>,
    date: Vec<u8>,
    /// The start of the last line, which the other alerts of the same packet reuse.
    head: Vec<u8>,
    /// The fixed bytes and the time from which `head` was made.
    last: Option<([u8; FIXED_LEN], Time)>,
}

impl AlertFormatter {
    #[inline]
    fn time(&mut self, time: Time, out: &mut Vec<u8>) {
        let second = time.as_nanos() / 1_000_000_000;
        if self.second.replace(second) != Some(second) {
            let (year, month, day) = civil_date(second / 86_400);
            let hour = second / 3600 % 24;
            let minute = second / 60 % 60;
            let second = second % 60;
            self.date.clear();
            let _ =
                write!(self.date, "{year}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}.");
        }
        out.extend(&self.date);
        decimal((time.as_nanos() / 1000 % 1_000_000) as u32, 6, out);
        out.extend(b"+0000");
    }

    /// Appends the line for the alert in `frame`. A frame that is too short is ignored.
    #[inline]
    pub fn write(&mut self, frame: &[u8], time: Time, format: Format, out: &mut Vec<u8>) {
        let Some((fixed, rest)) = frame.split_first_chunk::<FIXED_LEN>() else { return };
        let &[flags, ip_protocol, direction, app, ref ends @ ..] = fixed;
        let ends = [0, 1].map(|end| {
            let [octets @ .., high, low] = ends.as_chunks::<ENDPOINT_LEN>().0[end];
            let address = IpAddr::V6(Ipv6Addr::from(octets));
            SocketAddr::new(
                if flags & 2 == 0 { address.to_canonical() } else { address },
                u16::from_be_bytes([high, low]),
            )
        });
        let app = APPS.iter().find(|it| it.0 as u8 == app).map(|it| it.1);
        let line =
            Line { ends, ip_protocol, is_blocked: flags & 1 != 0, direction, app, parts: rest };
        if self.last != Some((*fixed, time)) {
            self.last = Some((*fixed, time));
            let mut head = std::mem::take(&mut self.head);
            head.clear();
            if format == Format::Eve {
                head.extend(br#"{"timestamp":""#);
            }
            self.time(time, &mut head);
            if format == Format::Eve {
                line.eve_head(&mut head);
            }
            self.head = head;
        }
        out.extend(&self.head);
        if format == Format::Eve {
            line.eve(out)
        } else {
            line.text(out)
        }
        out.push(b'\n');
    }
}

/// An alert frame, decoded.
struct Line<'a> {
    ends: [SocketAddr; 2],
    ip_protocol: u8,
    is_blocked: bool,
    direction: u8,
    app: Option<&'static str>,
    parts: &'a [u8],
}

impl Line<'_> {
    fn has_ports(&self) -> bool {
        [protocol::TCP, protocol::UDP].contains(&self.ip_protocol)
    }

    fn protocol(&self, out: &mut Vec<u8>) {
        match self.ip_protocol {
            protocol::TCP => out.extend(b"TCP"),
            protocol::UDP => out.extend(b"UDP"),
            protocol::ICMP => out.extend(b"ICMP"),
            protocol::ICMPV6 => out.extend(b"IPv6-ICMP"),
            number => decimal(number.into(), 3, out),
        }
    }

    fn part(&self, kind: u8) -> Option<&[u8]> {
        parts(self.parts).find(|part| part.0 == kind).map(|part| part.1)
    }

    fn fields(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        parts(self.parts).filter_map(|(kind, bytes)| {
            Some((SHOWN.iter().find(|it| it.0 as u8 == kind)?.1, bytes))
        })
    }

    fn text(&self, out: &mut Vec<u8>) {
        out.extend(if self.is_blocked { " [drop] " } else { " " }.as_bytes());
        out.extend(self.part(LABEL).unwrap_or_default());
        out.extend(b" {");
        self.protocol(out);
        for (gap, end) in ["} ", " -> "].into_iter().zip(self.ends) {
            let _ = if self.has_ports() {
                write!(out, "{gap}{end}")
            } else {
                write!(out, "{gap}{}", end.ip())
            };
        }
        for (name, bytes) in
            self.fields().chain(self.part(Buffer::Payload as u8).map(|bytes| ("payload", bytes)))
        {
            let _ = write!(out, " {name}=\"");
            escape::text(bytes, out);
            out.push(b'"');
        }
    }

    /// Appends the EVE fields between the timestamp and the rule's label.
    #[inline]
    fn eve_head(&self, out: &mut Vec<u8>) {
        out.extend(br#"","flow_id":"#);
        decimal(
            FlowKey::new(self.ip_protocol, self.ends[0], self.ends[1]).symmetric_hash(),
            1,
            out,
        );
        out.extend(br#","event_type":"alert""#);
        for (names, end) in
            [[r#","src_ip":""#, r#","src_port":"#], [r#","dest_ip":""#, r#","dest_port":"#]]
                .into_iter()
                .zip(self.ends)
        {
            out.extend(names[0].as_bytes());
            address(end.ip(), out);
            out.push(b'"');
            if self.has_ports() {
                out.extend(names[1].as_bytes());
                decimal(end.port().into(), 1, out);
            }
        }
        out.extend(br#","proto":""#);
        self.protocol(out);
        out.extend(if self.is_blocked {
            br#"","alert":{"action":"blocked","#
        } else {
            br#"","alert":{"action":"allowed","#
        });
    }

    /// Appends the EVE fields from the rule's label on.
    #[inline]
    fn eve(&self, out: &mut Vec<u8>) {
        let string = |name: &str, bytes: &[u8], out: &mut Vec<u8>| {
            let _ = write!(out, r#""{name}":""#);
            escape::json(bytes.iter().map(|&byte| byte.into()), out);
            out.push(b'"');
        };
        out.extend(self.part(LABEL).unwrap_or_default());
        out.push(b'}');
        match self.direction {
            0 => out.extend(br#","direction":"to_server""#),
            1 => out.extend(br#","direction":"to_client""#),
            _ => {}
        }
        if let Some(app) = self.app {
            let _ = write!(out, r#","app_proto":"{app}""#);
            let [opening, closing] =
                if app == "dns" { [r#"{"query":[{"#, "}]}"] } else { ["{", "}"] };
            for (index, (name, bytes)) in self.fields().enumerate() {
                let _ = if index == 0 {
                    write!(out, r#","{app}":{opening}"#)
                } else {
                    write!(out, ",")
                };
                string(name, bytes, out);
            }
            if self.fields().next().is_some() {
                out.extend(closing.as_bytes());
            }
        }
        if let Some(payload) = self.part(Buffer::Payload as u8) {
            out.push(b',');
            string("payload_printable", payload, out);
        }
        out.push(b'}');
    }
}
