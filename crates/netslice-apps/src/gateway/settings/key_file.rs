//! Files that hold keys: a private key's file, and a site file with manual keys.

use crate::common::esp::Secret;
use crate::gateway::{PrivateKey, PublicKey};
use netslice::files::decode_text;
use netslice::{Error, Result};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use zeroize::Zeroizing;

const MAX_FILE_BYTES: u64 = 4 << 20;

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
    let file = SecretFile::read(path)?;
    file.require_private()?;
    let text = file.text();
    if text.contains([char::REPLACEMENT_CHARACTER, '\0']) {
        return Err(Error::new(path.display(), "it is not text").fix("save it as UTF-8"));
    }
    text.parse().map_err(|error| Error::new(path.display(), error))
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
