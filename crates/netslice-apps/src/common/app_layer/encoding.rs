//! Decoders that take whatever they can, as the receivers of hostile input do.

/// The value of `count` hexadecimal digits at the start of `text`.
fn hex(text: &[u8], count: usize) -> Option<u32> {
    let mut digits = text.get(..count)?.iter();
    digits.try_fold(0, |value, &digit| Some(value << 4 | char::from(digit).to_digit(16)?))
}

/// Decodes `%41`, and IIS's `%u0041`.
pub fn percent_decode(mut text: &[u8], out: &mut Vec<u8>) {
    const FULL_WIDTH: std::ops::RangeInclusive<u32> = 0xff01..=0xff5e;
    while let Some(at) = memchr::memchr(b'%', text) {
        out.extend_from_slice(&text[..at]);
        text = &text[at + 1..];
        let wide = text.split_first().filter(|it| it.0.eq_ignore_ascii_case(&b'u'));
        let (byte, len) = match (hex(text, 2), wide.and_then(|it| hex(it.1, 4))) {
            (Some(value), _) => (value as u8, 2),
            (_, Some(value)) if FULL_WIDTH.contains(&value) => (value as u8 + 0x20, 5),
            (_, Some(value)) => (value.try_into().unwrap_or(b'?'), 5),
            _ => (b'%', 0),
        };
        out.push(byte);
        text = &text[len..];
    }
    out.extend_from_slice(text);
}

/// Decodes quoted-printable (RFC 2045 §6.7).
pub fn unquote(mut text: &[u8], out: &mut Vec<u8>) {
    while let Some(at) = memchr::memchr(b'=', text) {
        out.extend_from_slice(&text[..at]);
        text = &text[at + 1..];
        if let Some(value) = hex(text, 2) {
            out.push(value as u8);
            text = &text[2..];
        } else if let Some(rest) = text.strip_prefix(b"\r\n").or(text.strip_prefix(b"\n")) {
            text = rest;
        } else {
            out.push(b'=');
        }
    }
    out.extend_from_slice(text);
}

/// Decodes base64 up to the first byte that is none, where a strict decoder would give nothing.
pub fn base64_prefix(text: impl IntoIterator<Item = u8>, out: &mut Vec<u8>) {
    let value = |letter: u8| match letter {
        b'A'..=b'Z' => Some(letter - b'A'),
        b'a'..=b'z' => Some(letter - b'a' + 26),
        b'0'..=b'9' => Some(letter - b'0' + 52),
        b'+' => Some(62),
        b'/' => Some(63),
        _ => None,
    };
    let mut bits = 0u32;
    let mut count = 0;
    for value in text.into_iter().map_while(value) {
        bits = bits << 6 | u32::from(value);
        count += 6;
        if count >= 8 {
            count -= 8;
            out.push((bits >> count) as u8);
        }
    }
}

/// Appends two digits for each byte, with `gap` between the bytes.
pub fn write_hex(bytes: &[u8], gap: &str, out: &mut Vec<u8>) {
    for (index, &byte) in bytes.iter().enumerate() {
        if index > 0 {
            out.extend(gap.as_bytes());
        }
        out.extend([byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)]));
    }
}

/// Appends a number. This is faster than `write!`.
pub fn decimal(mut value: u64, out: &mut Vec<u8>) {
    let start = out.len();
    loop {
        out.push(b'0' + (value % 10) as u8);
        value /= 10;
        if value == 0 {
            return out[start..].reverse();
        }
    }
}
