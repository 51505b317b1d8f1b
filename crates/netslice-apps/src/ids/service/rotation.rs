//! Log rotation: renames a full alert log, and deletes the oldest ones.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

const EVE_START: &str = r#"{"timestamp":""#;
const EVE_ALERT: &str = r#""event_type":""#;
/// How the time of an alert starts, with a 0 for each digit.
const TIME_FORM: &[u8] = b"0000-00-00T00:00:00.";
/// An alert's time and kind are within this many bytes.
const HEAD_LEN: u64 = 200;

/// Renames `FILE` to `FILE.1`, `FILE.1` to `FILE.2`, and so on, up to the first free number. A file
/// with such a name that is not an alert log stays as it is, and its number is skipped.
pub fn rotate(path: &Path, keep: Option<u32>) -> io::Result<()> {
    let mut names = vec![path.to_owned()];
    for number in 1..u32::MAX {
        let mut name = path.as_os_str().to_owned();
        name.push(format!(".{number}"));
        let name = PathBuf::from(name);
        match name.symlink_metadata() {
            Ok(metadata) if metadata.is_file() && starts_with_alert(&name) => names.push(name),
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                names.push(name);
                break;
            }
            Err(error) => return Err(error),
        }
    }
    for pair in names.windows(2).rev() {
        fs::rename(&pair[0], &pair[1])?;
    }
    let Some(keep) = keep else { return Ok(()) };
    names[1..].iter().skip(keep as usize).try_for_each(fs::remove_file)
}

fn starts_with_alert(path: &Path) -> bool {
    let mut head = Vec::new();
    if File::open(path).and_then(|file| file.take(HEAD_LEN).read_to_end(&mut head)).is_err() {
        return false;
    }
    let head = String::from_utf8_lossy(&head);
    let line = head.lines().next().unwrap_or_default();
    match line.strip_prefix(EVE_START) {
        Some(rest) => starts_with_time(rest) && rest.contains(EVE_ALERT),
        None => starts_with_time(line) && has_rule_id(line),
    }
}

fn starts_with_time(text: &str) -> bool {
    let form = text.bytes().map(|byte| if byte.is_ascii_digit() { b'0' } else { byte });
    form.take(TIME_FORM.len()).eq(TIME_FORM.iter().copied())
}

/// Whether the line has a `[gid:sid:rev]`.
fn has_rule_id(line: &str) -> bool {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    line.split(['[', ']'])
        .any(|part| part.split(':').count() == 3 && part.split(':').all(is_number))
}
