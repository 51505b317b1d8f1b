//! The lexical level of a rule: words, strings and numbers.

use super::Bounds;

pub type Parsed<T> = Result<T, String>;

/// Splits `text` at the separators that are outside square brackets.
pub fn split_outside(text: &str, is_gap: impl Fn(char) -> bool) -> Vec<&str> {
    let mut depth = 0i32;
    let is_split = |letter: char| {
        depth = depth.saturating_add(i32::from(letter == '[') - i32::from(letter == ']'));
        depth == 0 && is_gap(letter)
    };
    text.split(is_split).map(str::trim).filter(|piece| !piece.is_empty()).collect()
}

/// Returns each option's keyword, in lower case, and its value. A `;` ends an option unless it is
/// escaped or quoted.
pub fn options(text: &str) -> Vec<(String, &str)> {
    let mut found = Vec::new();
    let mut rest = text;
    while !rest.trim().is_empty() {
        let mut is_escaped = false;
        let ends = rest.char_indices().filter(|&(_, letter)| {
            let is_end = letter == ';' && !is_escaped;
            is_escaped = letter == '\\' && !is_escaped;
            is_end
        });
        let mut ends = ends.map(|(at, _)| at).chain([rest.len()]).take(64);
        // An expression may have bare quotes inside, so a string ends only where a `;` follows.
        let is_whole = |&end: &usize| {
            let value = rest[..end].split_once(':').map_or("", |(_, value)| negation(value).1);
            !value.starts_with('"') || value[1..].contains('"')
        };
        let end = ends.find(is_whole).unwrap_or(rest.len());
        let (keyword, value) = rest[..end].split_once(':').unwrap_or((&rest[..end], ""));
        if !keyword.trim().is_empty() {
            found.push((keyword.trim().to_lowercase(), value.trim()));
        }
        rest = rest.get(end + 1..).unwrap_or_default();
    }
    found
}

/// Returns whether `text` starts with `!`, and the rest.
pub fn negation(text: &str) -> (bool, &str) {
    text.trim().strip_prefix('!').map_or((false, text.trim()), |rest| (true, rest.trim()))
}

pub fn quoted(text: &str) -> Parsed<&str> {
    let inner = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inner.ok_or_else(|| "it needs one string in quotes, and then a `;`".into())
}

pub fn unescaped(text: &str) -> String {
    let mut letters = text.chars();
    std::iter::from_fn(|| {
        letters.next().map(|it| if it == '\\' { letters.next().unwrap_or(it) } else { it })
    })
    .collect()
}

/// Parses a content, which has hexadecimal bytes between bars, as in `GET|20 2f|`.
pub fn pattern(text: &str, has_escapes: bool) -> Parsed<Vec<u8>> {
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err("it is not UTF-8; write such bytes like |e4|".into());
    }
    let mut bytes = Vec::new();
    let mut rest = text.bytes();
    while let Some(byte) = rest.next() {
        match byte {
            b'\\' if has_escapes => match rest.next() {
                Some(byte @ (b'\\' | b'"' | b';' | b':' | b'|')) => bytes.push(byte),
                _ => return Err("a `\\` can only stand before \\ \" ; : or |".into()),
            },
            b'"' if has_escapes => {
                return Err("a `\"` inside needs a `\\`, or a `;` is missing".into());
            }
            b'|' => {
                let len =
                    rest.clone().position(|byte| byte == b'|').ok_or("a `|` is not closed")?;
                let digits = rest.by_ref().take(len).filter(|byte| !byte.is_ascii_whitespace());
                let digits: Option<Vec<_>> =
                    digits.map(|byte| char::from(byte).to_digit(16)).collect();
                let digits = digits
                    .filter(|it| it.len() % 2 == 0)
                    .ok_or("between bars go pairs of hexadecimal digits")?;
                bytes.extend(digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8));
                rest.next();
            }
            byte => bytes.push(byte),
        }
    }
    match bytes.len() {
        1..=1024 => Ok(bytes),
        _ => Err("it is empty, or longer than 1,024 bytes".into()),
    }
}

pub fn integer<T: TryFrom<i64>>(text: &str) -> Parsed<T> {
    let text = text.trim();
    let number = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).map(|bits| bits as i64),
        None => text.parse(),
    };
    number
        .ok()
        .and_then(|it| it.try_into().ok())
        .ok_or_else(|| format!("`{text}` is no number that fits here"))
}

/// Parses `5`, `!5`, `<5`, `>=5`, or a range like `3<>9` or `3-9`, which leaves out both ends.
pub fn bounds(text: &str) -> Parsed<Bounds> {
    let (negated, text) = negation(text);
    let number = |text: &str| integer::<u32>(text).map(i64::from);
    let (sign, rest) = text.split_at(text.find(|letter| !"<>=".contains(letter)).unwrap_or(0));
    let (least, most) = match (sign, rest.split_once("<>").or(rest.split_once('-'))) {
        ("", Some((low, high))) => (number(low)? + 1, number(high)? - 1),
        ("" | "=", ..) => (number(rest)?, number(rest)?),
        ("<", ..) => (0, number(rest)? - 1),
        ("<=", ..) => (0, number(rest)?),
        (">", ..) => (number(rest)? + 1, i64::MAX),
        (">=", ..) => (number(rest)?, i64::MAX),
        _ => return Err(format!("`{sign}` is no comparison")),
    };
    Ok(Bounds { least, most, negated })
}
