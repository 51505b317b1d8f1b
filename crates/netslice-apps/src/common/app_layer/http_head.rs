//! Parses the head of an HTTP/1 message (RFC 9112). The parser accepts whatever some server might,
//! since strictness would let an attacker evade the rules.

use super::{Buffer, Fields, uri};

/// Headers with one name are joined only among this many, since finding them takes quadratic time.
const MAX_JOINED: usize = 128;

/// The headers that have a buffer of their own.
const SINGLE: [(&str, Buffer); 10] = [
    ("user-agent", Buffer::UserAgent),
    ("accept", Buffer::Accept),
    ("accept-encoding", Buffer::AcceptEncoding),
    ("accept-language", Buffer::AcceptLanguage),
    ("referer", Buffer::Referer),
    ("connection", Buffer::Connection),
    ("content-length", Buffer::ContentLength),
    ("content-type", Buffer::ContentType),
    ("server", Buffer::Server),
    ("location", Buffer::Location),
];

type Header<'a> = (&'a [u8], &'a [u8]);

/// What a head says about its body.
#[derive(Default)]
pub struct Head {
    pub length: Option<u64>,
    pub is_chunked: bool,
    pub encoding: Encoding,
    pub status: Option<u16>,
    pub upgrades_to_http2: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Encoding {
    #[default]
    Identity,
    /// gzip or deflate.
    Compressed,
    /// Several encodings, of which only the last can be undone.
    Stacked,
    Unknown,
}

/// Whether `line` is a request line, or with `is_response` a status line.
pub fn is_first_line(line: &[u8], is_response: bool) -> bool {
    let is_version =
        |text: &[u8]| text.get(..5).is_some_and(|it| it.eq_ignore_ascii_case(b"HTTP/"));
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    match (words.next(), words.next(), words.next_back()) {
        (Some(first), ..) if is_response => is_version(first),
        (Some(method), Some(target), version) => {
            version.map_or(method == b"GET" && target.starts_with(b"/"), is_version)
        }
        _ => false,
    }
}

pub fn is_versionless(request_line: &[u8]) -> bool {
    first_word(request_line.trim_ascii()).1.iter().all(|byte| !byte.is_ascii_whitespace())
}

/// Whether `start` looks like the start of an overlong head, even if its first line has not ended.
pub fn may_begin_head(start: &[u8], is_response: bool) -> bool {
    let line = start.split(|&byte| byte == b'\n').next().unwrap_or_default();
    if is_response || line.len() < start.len() {
        return is_first_line(line, is_response);
    }
    let Some(gap) = line.iter().position(u8::is_ascii_whitespace) else { return false };
    let target = line[gap..].trim_ascii_start().split(u8::is_ascii_whitespace).next();
    match target.unwrap_or_default() {
        [] | [b'/' | b'*', ..] => true,
        target => line.starts_with(b"CONNECT") || uri::is_absolute(target),
    }
}

/// Each header's name and value. A folded value keeps its line breaks.
pub fn headers(mut rest: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
    let lines = std::iter::from_fn(move || {
        let is_end = |&at: &usize| !matches!(rest.get(at + 1), Some(b' ' | b'\t'));
        let len = memchr::memchr_iter(b'\n', rest).find(is_end).map_or(rest.len(), |at| at + 1);
        rest.split_off(..len).filter(|line| !line.is_empty())
    });
    lines.filter(|line| !line.trim_ascii().is_empty()).map(|line| {
        let (name, value) = line.split_at(memchr::memchr(b':', line).unwrap_or(line.len()));
        (name.trim_ascii(), value.get(1..).unwrap_or_default().trim_ascii())
    })
}

pub fn has_word(value: &[u8], word: &str) -> bool {
    value.windows(word.len()).any(|it| it.eq_ignore_ascii_case(word.as_bytes()))
}

/// Splits `text` after its first word, and trims the rest.
fn first_word(text: &[u8]) -> (&[u8], &[u8]) {
    let (word, rest) =
        text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()));
    (word, rest.trim_ascii())
}

/// Adds the buffers of a request line. Returns the host if the target names one.
fn read_request_line<'a>(line: &'a [u8], fields: &mut Fields) -> Option<&'a [u8]> {
    let (method, rest) = first_word(line);
    let gap = rest.iter().rposition(u8::is_ascii_whitespace).unwrap_or(rest.len());
    let (target, version) = (rest[..gap].trim_ascii(), rest[gap..].trim_ascii());
    let absolute = uri::split_absolute(target);
    fields.add_bytes(Buffer::RequestLine, line);
    fields.add_bytes(Buffer::Method, method);
    fields.add_bytes(Buffer::RawUri, target);
    fields.add(Buffer::Uri, |out| uri::normalise(absolute.map_or(target, |it| it.1), out));
    if !version.is_empty() {
        fields.add_bytes(Buffer::Protocol, version);
    }
    absolute.map(|it| it.0).or((method == b"CONNECT").then_some(target))
}

fn read_status_line(line: &[u8], fields: &mut Fields) -> Option<u16> {
    let (version, rest) = first_word(line);
    let (code, message) = first_word(rest);
    fields.add_bytes(Buffer::ResponseLine, line);
    fields.add_bytes(Buffer::Protocol, version);
    fields.add_bytes(Buffer::StatusCode, code);
    if !message.is_empty() {
        fields.add_bytes(Buffer::StatusMessage, message);
    }
    str::from_utf8(code).ok()?.parse().ok()
}

/// Appends a value, with a space for each folded line break.
fn unfold(value: &[u8], out: &mut Vec<u8>) {
    let mut lines = value.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    if memchr::memchr(b'\n', value).is_none() {
        return out.extend_from_slice(value);
    }
    out.extend(lines.next().unwrap_or_default());
    for line in lines {
        out.push(b' ');
        out.extend(line);
    }
}

/// A message's headers, of which those with one name count as one (RFC 9110 §5.3).
struct Headers<'a> {
    first: [Header<'a>; MAX_JOINED],
    /// For each of those, whether an earlier one has its name.
    is_repeat: [bool; MAX_JOINED],
    count: usize,
    text: &'a [u8],
}

impl<'a> Headers<'a> {
    fn new(text: &'a [u8]) -> Self {
        let mut first: [Header<'a>; MAX_JOINED] = [(&[], &[]); MAX_JOINED];
        let mut is_repeat = [false; MAX_JOINED];
        let mut count = 0;
        for header in headers(text).take(MAX_JOINED) {
            is_repeat[count] = first[..count].iter().any(|it| it.0.eq_ignore_ascii_case(header.0));
            first[count] = header;
            count += 1;
        }
        Headers { first, is_repeat, count, text }
    }

    /// Calls `each` with every name, and a function that appends its value.
    fn for_each(&self, mut each: impl FnMut(&[u8], &dyn Fn(&mut Vec<u8>))) {
        let listed = || self.first[..self.count].iter().zip(self.is_repeat);
        let has_repeats = self.is_repeat[..self.count].contains(&true);
        for (&(name, value), _) in listed().filter(|(_, is_repeat)| !is_repeat) {
            each(name, &|out| {
                unfold(value, out);
                let repeats = listed().take_while(|_| has_repeats).filter(|it| it.1);
                for ((_, value), _) in repeats.filter(|(it, _)| it.0.eq_ignore_ascii_case(name)) {
                    out.extend(b", ");
                    unfold(value, out);
                }
            });
        }
        if self.count == MAX_JOINED {
            for (name, value) in headers(self.text).skip(MAX_JOINED) {
                each(name, &|out| unfold(value, out));
            }
        }
    }

    fn values(&self, name: &'static str) -> impl Iterator<Item = &'a [u8]> {
        let more = (self.count == MAX_JOINED).then(|| headers(self.text).skip(MAX_JOINED));
        let all = self.first[..self.count].iter().copied().chain(more.into_iter().flatten());
        all.filter(move |it| it.0.eq_ignore_ascii_case(name.as_bytes())).map(|it| it.1)
    }

    fn add_buffers(&self, first_line: &[u8], is_response: bool, fields: &mut Fields) {
        let cookie: &[u8] = if is_response { b"set-cookie" } else { b"cookie" };
        let line = |name: &[u8], value: &dyn Fn(&mut Vec<u8>), out: &mut Vec<u8>| {
            out.extend_from_slice(name);
            out.extend_from_slice(b": ");
            value(out);
        };
        fields.add(Buffer::Header, |out| {
            self.for_each(|name, value| {
                if !name.eq_ignore_ascii_case(cookie) {
                    line(name, value, out);
                    out.extend_from_slice(b"\r\n");
                }
            })
        });
        fields.add(Buffer::Start, |out| {
            out.extend_from_slice(first_line);
            self.for_each(|name, value| {
                out.extend_from_slice(b"\r\n");
                line(name, value, out);
            });
            out.extend_from_slice(b"\r\n\r\n");
        });
        fields.add(Buffer::HeaderNames, |out| {
            self.for_each(|name, _| {
                out.extend_from_slice(b"\r\n");
                out.extend_from_slice(name);
            });
            out.extend_from_slice(b"\r\n\r\n");
        });
        let each = if is_response { Buffer::ResponseHeader } else { Buffer::RequestHeader };
        self.for_each(|name, value| {
            fields.add(each, |out| line(name, value, out));
            let single = SINGLE.iter().find(|it| name.eq_ignore_ascii_case(it.0.as_bytes()));
            if let Some(&(_, buffer)) = single.filter(|it| it.1.to_client() != Some(!is_response)) {
                fields.add(buffer, value);
            } else if name.eq_ignore_ascii_case(cookie) {
                fields.add(Buffer::Cookie, value);
            }
        });
    }

    fn encoding(&self) -> Encoding {
        let names = self.values("content-encoding").flat_map(|it| it.split(|&byte| byte == b','));
        names.fold(Encoding::Identity, |inner, name| match inner {
            _ if name.trim_ascii().is_empty() || has_word(name, "identity") => inner,
            _ if !has_word(name, "gzip") && !has_word(name, "deflate") => Encoding::Unknown,
            Encoding::Identity => Encoding::Compressed,
            _ => Encoding::Stacked,
        })
    }
}

/// Fills `fields` from a head.
pub fn read(head: &[u8], is_response: bool, fields: &mut Fields) -> Head {
    let (line, rest) = head.split_at(memchr::memchr(b'\n', head).map_or(head.len(), |at| at + 1));
    let headers = Headers::new(rest);
    let mut status = None;
    if is_response {
        status = read_status_line(line.trim_ascii(), fields);
    } else if let Some(host) =
        read_request_line(line.trim_ascii(), fields).or_else(|| headers.values("host").next())
    {
        fields.add_bytes(Buffer::RawHost, host);
        let name = uri::without_port(host);
        fields.add(Buffer::Host, |out| out.extend(name.iter().map(u8::to_ascii_lowercase)));
    }
    fields.add_bytes(Buffer::RawHead, head);
    fields.add_bytes(Buffer::RawHeader, rest);
    headers.add_buffers(line.trim_ascii(), is_response, fields);
    let number = |value| str::from_utf8(value).ok()?.split(',').next()?.trim().parse().ok();
    Head {
        length: headers.values("content-length").find_map(number),
        is_chunked: headers.values("transfer-encoding").any(|value| has_word(value, "chunked")),
        encoding: headers.encoding(),
        status,
        upgrades_to_http2: headers.values("upgrade").any(|value| has_word(value, "h2c")),
    }
}
