//! Files that hold keys: a private key's file, a pre-shared key's, and a site file with manual keys.

use crate::common::esp::Secret;
use crate::gateway::{PrivateKey, PublicKey};
use base64::prelude::*;
use netslice::files::decode_text;
use netslice::{Error, Result};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use zeroize::Zeroizing;

const MAX_FILE_BYTES: u64 = 4 << 20;
/// The shortest pre-shared key that the clouds allow.
const SHORTEST_PSK: usize = 8;

/// A file's content, which is wiped on drop, and the permissions that it had when it was read.
pub(super) struct SecretFile<'path> {
    path: &'path Path,
    bytes: Secret,
    is_private: bool,
}

impl<'path> SecretFile<'path> {
    pub fn read(path: &'path Path) -> Result<Self> {
        let explain = |error| Error::io(path.display(), "read it", &error);
        let file = File::open(path).map_err(explain)?;
        let metadata = file.metadata().map_err(explain)?;
        // A vector that grew would leave an unwiped copy behind. A pipe has no length to go by.
        let capacity = metadata.len().clamp(1 << 16, MAX_FILE_BYTES) + 1;
        let mut bytes = Vec::with_capacity(capacity as usize);
        let outcome = file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes);
        let bytes = Secret::from(bytes);
        if outcome.map_err(explain)? as u64 > MAX_FILE_BYTES {
            return Err(Error::new(path.display(), "it is too long").fix("keep it under 4 MiB"));
        }
        Ok(SecretFile { path, bytes, is_private: metadata.mode() & 0o077 == 0 })
    }

    pub fn text(&self) -> Zeroizing<String> {
        decode_text(self.bytes.expose()).into_owned().into()
    }

    /// Refuses a file that the group or other users have any access to.
    pub fn require_private(&self) -> Result<()> {
        if self.is_private {
            return Ok(());
        }
        let path = self.path.display();
        Err(Error::new(&path, "it holds a key, and other users have access to it")
            .fix(format!("run `chmod 600 {path}`")))
    }
}

/// Reads the private key in the file at `path`, which must be closed to other users.
pub fn read(path: &Path) -> Result<PrivateKey> {
    private_text(path)?.parse().map_err(|error| Error::new(path.display(), error))
}

fn private_text(path: &Path) -> Result<Zeroizing<String>> {
    let file = SecretFile::read(path)?;
    file.require_private()?;
    let text = file.text();
    if text.contains([char::REPLACEMENT_CHARACTER, '\0']) {
        return Err(Error::new(path.display(), "it is not text").fix("save it as UTF-8"));
    }
    Ok(text)
}

/// What has been decoded before an error is wiped too.
fn base64_key(digits: &str) -> Option<Secret> {
    let mut bytes = Vec::new();
    let outcome = BASE64_STANDARD.decode_vec(digits, &mut bytes);
    let key = Secret::from(bytes);
    outcome.ok().map(|()| key)
}

/// Reads a pre-shared key. As in strongSwan, it is text, or hexadecimal after `0x`, or base64 after `0s`.
pub(super) fn read_psk(path: &Path) -> Result<Secret> {
    let refuse = |cause: &str, fix: &str| Error::new(path.display(), cause).fix(fix);
    let text = private_text(path)?;
    let text = text.trim();
    if text.contains(['\n', '\r']) {
        return Err(refuse("it has more than one line", "leave only the key in it"));
    }
    let is_quoted = |quote: char| text.starts_with(quote) && text.ends_with(quote);
    if is_quoted('"') || is_quoted('\'') {
        let fix =
            "remove them, or if they belong to the key, write it as 0x and hexadecimal digits";
        return Err(refuse("the key is in quotes", fix));
    }
    let key = match text.split_at_checked(2) {
        Some(("0x" | "0X", _)) => super::values::hex_key(text).ok(),
        Some(("0s", digits)) => base64_key(digits),
        _ => Some(text.as_bytes().to_vec().into()),
    };
    match key {
        None => Err(refuse(
            "what follows 0x is not hexadecimal, or what follows 0s not base64",
            "write the whole key in hexadecimal",
        )),
        Some(key) if key.expose().len() < SHORTEST_PSK => {
            Err(refuse("the key has fewer than 8 bytes", "use 32 random letters and digits"))
        }
        Some(key) => Ok(key),
    }
}

/// Writes a new private key to `path`, which must not exist, and returns its public key.
pub fn generate(path: &Path) -> Result<PublicKey> {
    let key = PrivateKey::generate()?;
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    let file = file.map_err(|error| {
        let error = Error::io(path.display(), "create it", &error);
        if path.exists() {
            error.fix("`netslice gateway pubkey` shows its public key")
        } else {
            error
        }
    })?;
    if let Err(error) = write_key(file, &key) {
        let _ = std::fs::remove_file(path);
        return Err(Error::io(path.display(), "write it", &error));
    }
    Ok(key.public())
}

fn write_key(mut file: File, key: &PrivateKey) -> io::Result<()> {
    file.write_all(key.to_text().expose())?;
    file.write_all(b"\n")?;
    file.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pre_shared_key_is_the_same_in_each_form() {
        let as_windows_saves_it = "\u{feff}12345678 \r\n\r\n".encode_utf16();
        let utf16: Vec<_> = as_windows_saves_it.flat_map(u16::to_le_bytes).collect();
        for bytes in [&b"12345678"[..], b"0x3132333435363738\n", b"0sMTIzNDU2Nzg=\r\n", &utf16] {
            let mut file = tempfile::NamedTempFile::new().unwrap();
            file.write_all(bytes).unwrap();
            assert_eq!(read_psk(file.path()).unwrap().expose(), b"12345678");
        }
    }
}
