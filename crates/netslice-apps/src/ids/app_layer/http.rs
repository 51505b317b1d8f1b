//! Parses the head of an HTTP/1 message (RFC 9112). The parser accepts whatever some server might,
//! since strictness would let an attacker evade the rules.

use super::{Buffer, Fields};
use memchr::memmem;

/// How the body after a head is framed.
pub enum Body {
    Length(u64),
    Chunked,
    /// The body ends with the connection, or its length depends on the request.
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
        target => line.starts_with(b"CONNECT") || memmem::find(target, b"://").is_some(),
    }
}

/// Each header's name and value. A folded value keeps its line breaks.
fn headers(mut rest: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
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

fn join<'a>(pieces: impl Iterator<Item = &'a [u8]>, gap: &[u8], out: &mut Vec<u8>) {
    for (index, piece) in pieces.enumerate() {
        if index > 0 {
            out.extend(gap);
        }
        out.extend(piece);
    }
}

fn percent_decode(mut text: &[u8], out: &mut Vec<u8>) {
    let digit = |text: &[u8], at: usize| char::from(*text.get(at)?).to_digit(16);
    while let Some(&byte) = text.split_off_first() {
        match (byte, digit(text, 0), digit(text, 1)) {
            (b'%', Some(high), Some(low)) => {
                out.push((high << 4 | low) as u8);
                text = &text[2..];
            }
            _ => out.push(byte),
        }
    }
}

/// Percent-decodes a request target, and removes `//`, `.` and `..` from its path (RFC 3986
/// §6.2.2).
fn normalise(target: &[u8], out: &mut Vec<u8>) {
    let (path, query) = target.split_at(memchr::memchr(b'?', target).unwrap_or(target.len()));
    let start = out.len();
    percent_decode(path, out);
    let mut read = start;
    let mut written = start;
    while read < out.len() {
        let end = memchr::memchr(b'/', &out[read + 1..]).map_or(out.len(), |at| read + 1 + at);
        let is_skipped = matches!(&out[read..end], b"/" | b"/." | b"/..");
        if &out[read..end] == b"/.." {
            written = start + memchr::memrchr(b'/', &out[start..written]).unwrap_or(0);
        }
        let kept = if is_skipped { read..read + usize::from(end == out.len()) } else { read..end };
        out.copy_within(kept.clone(), written);
        read = end;
        written += kept.len();
    }
    out.truncate(written);
    percent_decode(query, out);
}

/// Sets the method and URI buffers. Returns the host if the target is an absolute URI.
fn read_request_line<'a>(line: &'a [u8], fields: &mut Fields) -> Option<&'a [u8]> {
    let (method, rest) = line.split_at(line.iter().position(u8::is_ascii_whitespace)?);
    let rest = rest.trim_ascii();
    let target =
        rest[..rest.iter().rposition(u8::is_ascii_whitespace).unwrap_or(rest.len())].trim_ascii();
    let scheme =
        memmem::find(target, b"://").filter(|&at| target[..at].iter().all(u8::is_ascii_alphabetic));
    let parts = scheme
        .map(|at| &target[at + 3..])
        .map(|rest| rest.split_at(memchr::memchr2(b'/', b'?', rest).unwrap_or(rest.len())));
    fields.set(Buffer::Method, |out| out.extend(method));
    fields.set(Buffer::RawUri, |out| out.extend(target));
    fields.set(Buffer::Uri, |out| normalise(parts.map_or(target, |(_, path)| path), out));
    parts?.0.rsplit(|&byte| byte == b'@').next()
}

/// Fills `fields` from a head, and returns the framing of its body.
pub fn read(head: &[u8], is_response: bool, fields: &mut Fields) -> Body {
    let (line, rest) = head.split_at(memchr::memchr(b'\n', head).map_or(head.len(), |at| at + 1));
    let all = headers(rest);
    let values = |name: &'static str| {
        all.clone().filter(move |it| it.0.eq_ignore_ascii_case(name.as_bytes())).map(|it| it.1)
    };
    let cookie = if is_response { "set-cookie" } else { "cookie" };
    if !is_response
        && let Some(host) = read_request_line(line, fields).or_else(|| values("host").next())
    {
        let port =
            host.iter().rposition(|byte| !byte.is_ascii_digit()).filter(|&at| host[at] == b':');
        fields.set(Buffer::Host, |out| {
            out.extend(host[..port.unwrap_or(host.len())].iter().map(u8::to_ascii_lowercase))
        });
    }
    for (buffer, name) in [(Buffer::UserAgent, "user-agent"), (Buffer::Cookie, cookie)] {
        if values(name).next().is_some() {
            fields.set(buffer, |out| join(values(name), b", ", out));
        }
    }
    fields.set(Buffer::RawHeader, |out| out.extend(rest));
    fields.set(Buffer::Header, |out| {
        for (name, value) in all.clone().filter(|it| !it.0.eq_ignore_ascii_case(cookie.as_bytes()))
        {
            out.extend(name.iter().chain(b": "));
            join(value.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii), b" ", out);
            out.extend(b"\r\n");
        }
    });
    let is_chunked = |value: &[u8]| value.windows(7).any(|it| it.eq_ignore_ascii_case(b"chunked"));
    let length =
        values("content-length").find_map(|value| str::from_utf8(value).ok()?.parse().ok());
    // Interim responses, 204 and 304 have no body.
    let has_none = !is_response || matches!(line.get(9..12), Some([b'1', ..] | b"204" | b"304"));
    if values("transfer-encoding").any(is_chunked) {
        return Body::Chunked;
    }
    match length {
        Some(len) => Body::Length(len),
        None if has_none => Body::Length(0),
        None => Body::Unknown,
    }
}
