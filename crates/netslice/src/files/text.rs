//! Reading the text files that people write: graphs, sites, routes and rules.

use crate::base::error::OrExplain;
use crate::{Error, Result};
use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// The text of the file at `path`, as [`decode_text`] gives it. A file of more than
/// `max_mebibytes` is refused.
pub fn read_text(path: &Path, max_mebibytes: u64) -> Result<String> {
    let max_bytes = max_mebibytes << 20;
    let file = File::open(path).or_explain(path.display(), "open it")?;
    let mut bytes = Vec::new();
    file.take(max_bytes + 1).read_to_end(&mut bytes).or_explain(path.display(), "read it")?;
    if bytes.len() as u64 > max_bytes {
        return Err(Error::new(path.display(), "it is too long")
            .fix(format!("keep it under {max_mebibytes} MiB")));
    }
    Ok(decode_text(&bytes).into_owned())
}

/// The text in `bytes`: UTF-8, or UTF-16 if a byte order mark says so. The mark is left out.
///
/// Invalid bytes become U+FFFD. That does no harm in a comment, so a parser should refuse it
/// only in a value.
///
/// ```
/// assert_eq!(netslice::files::decode_text(b"\xff\xfeo\0k\0"), "ok");
/// ```
pub fn decode_text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}
