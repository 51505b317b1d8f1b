//! Finds the files in a mail and in a form with several parts (RFC 2046 §5.1, RFC 7578).

use super::encoding::{base64_prefix, unquote};
use super::http_head::{has_word, headers};
use super::{Buffer, BufferEnd, Fields};
use memchr::memmem;
use std::ops::Range;

const MAX_NESTING: usize = 8;

/// The boundary that a `Content-Type` names, if it is one of several parts.
pub fn boundary(content_type: &[u8]) -> Option<&[u8]> {
    const KEY: &[u8] = b"boundary=";
    let mut starts = memchr::memchr3_iter(b';', b',', b' ', content_type);
    let value = starts.find_map(|at| {
        let (key, value) = content_type[at + 1..].split_at_checked(KEY.len())?;
        key.eq_ignore_ascii_case(KEY).then_some(value)
    });
    let value = match value? {
        [b'"', rest @ ..] => rest.split(|&byte| byte == b'"').next(),
        rest => rest.split(|&byte| byte == b';').next(),
    };
    let is_multipart = has_word(content_type, "multipart/");
    value.map(<[u8]>::trim_ascii).filter(|it| is_multipart && !it.is_empty())
}

/// The parts between the lines that begin with `--` and `boundary`. The last may be cut short.
fn parts<'a>(body: &'a [u8], boundary: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    let is_delimiter = |&at: &usize| at == 0 || body[at - 1] == b'\n';
    let starts = memmem::find_iter(body, "--").filter(is_delimiter);
    let has_boundary = |&at: &usize| {
        let rest = body[at + 2..].strip_prefix(boundary);
        matches!(rest, Some([] | [b'-', b'-', ..] | [b' ' | b'\t' | b'\r' | b'\n', ..]))
    };
    let mut starts = starts.filter(has_boundary).peekable();
    std::iter::from_fn(move || {
        let part = &body[starts.next()?..starts.peek().copied().unwrap_or(body.len())];
        let part = &part[memchr::memchr(b'\n', part)? + 1..];
        Some(part.strip_suffix(b"\r\n").or(part.strip_suffix(b"\n")).unwrap_or(part))
    })
}

/// Splits at the first empty line.
fn head_and_body(entity: &[u8]) -> (&[u8], &[u8]) {
    let mut head_len = 0;
    for line in entity.split_inclusive(|&byte| byte == b'\n') {
        head_len += line.len();
        if matches!(line, b"\n" | b"\r\n") {
            break;
        }
    }
    entity.split_at(head_len)
}

fn add_entity(entity: &[u8], depth: usize, end: BufferEnd, fields: &mut Fields) {
    let (head, body) = head_and_body(entity);
    let value = |name: &str| {
        let found = headers(head).find(|it| it.0.eq_ignore_ascii_case(name.as_bytes()));
        found.map_or(&[][..], |it| it.1)
    };
    let content_type = value("content-type");
    let has_name =
        has_word(value("content-disposition"), "filename") || has_word(content_type, "name=");
    if depth < MAX_NESTING
        && let Some(boundary) = boundary(content_type)
    {
        parts(body, boundary).for_each(|part| add_entity(part, depth + 1, end, fields));
    } else if has_word(content_type, "message/rfc822") && depth < MAX_NESTING {
        add_entity(body, depth + 1, end, fields);
    } else if has_name {
        let out = &mut fields.bytes;
        let start = out.len();
        match value("content-transfer-encoding") {
            encoding if has_word(encoding, "base64") => {
                let is_letter = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/=".contains(byte);
                base64_prefix(body.iter().copied().filter(is_letter), out);
            }
            encoding if has_word(encoding, "quoted-printable") => unquote(body, out),
            _ => out.extend_from_slice(body),
        }
        fields.add_range(Buffer::FileData, start..fields.bytes.len(), 0, end);
    }
}

/// Adds the files of the form that is at `range` of the fields' bytes. A form without parts is one file.
pub fn add_files_of_parts(
    range: Range<usize>,
    boundary: &[u8],
    end: BufferEnd,
    fields: &mut Fields,
) {
    if !fields.wanted.has(Buffer::FileData) {
        return;
    }
    let body = fields.bytes[range.clone()].to_vec();
    if parts(&body, boundary).map(|part| add_entity(part, 1, end, fields)).count() == 0 {
        fields.add_range(Buffer::FileData, range, 0, end);
    }
}

pub fn add_files_of_mail(mail: &[u8], end: BufferEnd, fields: &mut Fields) {
    add_entity(mail, 0, end, fields);
}
