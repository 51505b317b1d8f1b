//! Normalises the target of an HTTP request.

use super::encoding::percent_decode;
use memchr::memmem;

/// Percent-decodes a request target, and removes `//`, `.` and `..` from its path (RFC 3986
/// §6.2.2).
pub fn normalise(target: &[u8], out: &mut Vec<u8>) {
    let (path, query) = target.split_at(memchr::memchr(b'?', target).unwrap_or(target.len()));
    let start = out.len();
    percent_decode(path, out);
    // Servers on Windows take a backslash for a slash.
    out[start..].iter_mut().filter(|byte| **byte == b'\\').for_each(|byte| *byte = b'/');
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

/// Splits an absolute URI into its host with any port, and the rest.
pub fn split_absolute(target: &[u8]) -> Option<(&[u8], &[u8])> {
    let scheme_len = target.iter().position(|byte| !byte.is_ascii_alphabetic())?;
    let rest = target[scheme_len..].strip_prefix(b"://")?;
    let (authority, path) = rest.split_at(memchr::memchr2(b'/', b'?', rest).unwrap_or(rest.len()));
    Some((authority.rsplit(|&byte| byte == b'@').next()?, path))
}

pub fn is_absolute(target: &[u8]) -> bool {
    memmem::find(target, b"://").is_some()
}

pub fn without_port(host: &[u8]) -> &[u8] {
    let colon = host.iter().rposition(|byte| !byte.is_ascii_digit()).filter(|&at| host[at] == b':');
    &host[..colon.unwrap_or(host.len())]
}
