//! Making any bytes safe to show: what comes out is printable ASCII.

use std::io::Write;

fn is_printable(byte: u8) -> bool {
    (b' '..=b'~').contains(&byte)
}

/// The inside of a JSON string. A byte stands for the character with its number.
pub fn json(units: impl Iterator<Item = u16>, out: &mut Vec<u8>) {
    for unit in units {
        match u8::try_from(unit) {
            Ok(byte @ (b'"' | b'\\')) => out.extend([b'\\', byte]),
            Ok(byte) if is_printable(byte) => out.push(byte),
            _ => _ = write!(out, "\\u{unit:04x}"),
        }
    }
}

pub fn text(bytes: &[u8], out: &mut Vec<u8>) {
    for &byte in bytes {
        match byte {
            b'"' | b'\\' => out.extend([b'\\', byte]),
            _ if is_printable(byte) => out.push(byte),
            _ => _ = write!(out, "\\x{byte:02x}"),
        }
    }
}

/// Up to `most` characters of a rule, as it was written but for those that a terminal would act on.
pub fn for_terminal(text: &str, most: usize) -> String {
    let shown = |letter: char| match letter {
        '\t' => " ".into(),
        ' '..='~' => letter.to_string(),
        _ => letter.escape_debug().to_string(),
    };
    text.chars().take(most).map(shown).chain(text.chars().nth(most).map(|_| "…".into())).collect()
}
