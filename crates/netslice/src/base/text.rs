//! Showing text that came from a user, a file or a peer.

use std::fmt::Display;

/// The text with its control characters written as `\u001b`, so that a terminal cannot take them
/// for commands. Line feeds and tabs stay. JSON means the same afterwards.
///
/// ```
/// assert_eq!(netslice::printable("a\x1b[2J.pcap"), r"a\u001b[2J.pcap");
/// ```
pub fn printable(text: impl Display) -> String {
    escape(&text.to_string(), &['\n', '\t'])
}

/// Like [`printable`], for a name, which must not begin a line of its own either.
pub(crate) fn printable_name(name: impl Display) -> String {
    escape(&name.to_string(), &[])
}

fn escape(text: &str, kept: &[char]) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        let reorders_text = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if (letter.is_control() || reorders_text) && !kept.contains(&letter) {
            shown += &format!("\\u{:04x}", u32::from(letter));
        } else {
            shown.push(letter);
        }
    }
    shown
}
