//! Files that hold keys.

use netslice::{Error, Result};
use netslice_apps::esp::Secret;
use netslice_apps::gateway::{PrivateKey, PublicKey};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

const MAX_FILE: u64 = 4 << 20;

/// A file's bytes, which are wiped in the end.
pub struct Contents {
    bytes: Secret,
    is_private: bool,
}

impl Contents {
    pub fn read(path: &Path) -> Result<Self> {
        let failure = |error| Error::io(path.display(), "read it", &error);
        let file = File::open(path).map_err(failure)?;
        let about = file.metadata().map_err(failure)?;
        // With all its room from the start, so that growing leaves no copy behind.
        let mut bytes = Vec::with_capacity(about.len().clamp(1 << 16, MAX_FILE) as usize + 1);
        let outcome = file.take(MAX_FILE + 1).read_to_end(&mut bytes);
        let contents = Contents { bytes: bytes.into(), is_private: about.mode() & 0o077 == 0 };
        match outcome.map_err(failure)? as u64 {
            0..=MAX_FILE => Ok(contents),
            _ => Err(Error::new(path.display(), "it is too long").fix("keep it under 4 MiB")),
        }
    }

    pub fn text(&self, path: &Path) -> Result<&str> {
        let text = str::from_utf8(self.bytes.expose()).ok().filter(|text| !text.contains('\0'));
        text.map(|text| text.trim_start_matches('\u{feff}'))
            .ok_or_else(|| Error::new(path.display(), "it is not text").fix("save it as UTF-8"))
    }

    pub fn must_be_private(&self, path: &Path) -> Result<()> {
        self.is_private.then_some(()).ok_or_else(|| {
            Error::new(path.display(), "it holds a key, and other users have access to it")
                .fix(format!("run `chmod 600 {}`", path.display()))
        })
    }
}

pub fn private_key(path: &Path) -> Result<PrivateKey> {
    let contents = Contents::read(path)?;
    contents.must_be_private(path)?;
    contents.text(path)?.parse().map_err(|error| Error::new(path.display(), error))
}

pub fn generate(path: &Path) -> Result<PublicKey> {
    let key = PrivateKey::generate()?;
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    let mut file = file.map_err(|error| match Error::io(path.display(), "create it", &error) {
        failure if path.exists() => failure.fix("`netslice gateway pubkey` shows its public key"),
        failure => failure,
    })?;
    let written = file.write_all(key.to_text().expose()).and_then(|()| file.write_all(b"\n"));
    written.and_then(|()| file.sync_all()).map(|()| key.public()).map_err(|error| {
        let _ = std::fs::remove_file(path);
        Error::io(path.display(), "write it", &error)
    })
}

/// `text` with stars for whatever could be a key, and with every byte in its place.
pub fn masked(text: &str) -> String {
    let mask_line = |line: &str| {
        let is_about_a_key = line.to_lowercase().replace("key_file", "").contains("key");
        let mut is_quoted = false;
        let is_of_a_key = |letter: char| letter.is_ascii_alphanumeric() || "+/".contains(letter);
        let mask_word = |word: &str| {
            let hides = is_about_a_key && is_quoted || word.len() > 30;
            is_quoted ^= word.ends_with(['"', '\'']);
            let mask = |letter| if hides && is_of_a_key(letter) { '*' } else { letter };
            word.chars().map(mask).collect::<String>()
        };
        line.split_inclusive(|letter| !is_of_a_key(letter)).map(mask_word).collect::<String>()
    };
    text.split_inclusive('\n').map(mask_line).collect()
}
