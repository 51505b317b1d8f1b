//! Escapes untrusted bytes for logs and terminals.

use std::io::Write;

fn is_printable(byte: u8) -> bool {
    (b' '..=b'~').contains(&byte)
}

/// Appends UTF-16 code units as the inside of a JSON string, in printable ASCII.
pub fn json(units: impl Iterator<Item = u16>, out: &mut Vec<u8>) {
    for unit in units {
        match u8::try_from(unit) {
            Ok(byte @ (b'"' | b'\\')) => out.extend([b'\\', byte]),
            Ok(byte) if is_printable(byte) => out.push(byte),
            _ => _ = write!(out, "\\u{unit:04x}"),
        }
    }
}

/// Appends bytes as printable ASCII, with `\xNN` for the others.
pub fn text(bytes: &[u8], out: &mut Vec<u8>) {
    for &byte in bytes {
        match byte {
            b'"' | b'\\' => out.extend([b'\\', byte]),
            _ if is_printable(byte) => out.push(byte),
            _ => _ = write!(out, "\\x{byte:02x}"),
        }
    }
}

/// Returns up to `most` characters of a rule, with control characters escaped.
pub fn for_terminal(text: &str, most: usize) -> String {
    let shown = |letter: char| match letter {
        '\t' => " ".into(),
        ' '..='~' => letter.to_string(),
        _ => letter.escape_debug().to_string(),
    };
    let mut escaped: String = text.chars().take(most).map(shown).collect();
    if text.chars().nth(most).is_some() {
        escaped.push('…');
    }
    escaped
}
