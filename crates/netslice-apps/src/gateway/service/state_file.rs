//! The state files of manually keyed tunnels, which keep a sequence number from being used twice.
//!
//! A file has a version, a line with the fingerprint and sequence number of each SA that has ever
//! used it, and a checksum. It is replaced atomically and synced before any number of a new range
//! is sent.

use super::crc32_hex;
use crate::common::esp::Keys;
use crate::gateway::{Control, Keying, SequenceState, Tunnel, TunnelId};
use netslice::{Error, Result};
use rustix::fs::{Access, FlockOperation, Mode, OFlags, flock};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const HEADING: &str = "netslice sequence numbers, version ";
const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 16 << 20;
/// How many sequence numbers are reserved at a time. A crash skips up to this many.
const RANGE: u64 = 1 << 22;

/// An open state file, which is locked against other gateways.
pub struct StateFile {
    path: PathBuf,
    /// A sequence number for each SA, by its direction and fingerprint.
    numbers: BTreeMap<String, u64>,
    /// Whether the file on disk has all of `numbers`.
    is_stored: bool,
    _lock: File,
}

fn checksum_line(body: &str) -> String {
    format!("crc32 {}\n", crc32_hex(body.as_bytes()))
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Does not follow a symbolic link, since that would truncate the link's target.
fn create(path: &Path) -> io::Result<File> {
    let flags =
        OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)?.into())
}

fn unusable(path: &Path, error: &io::Error) -> Error {
    Error::io(path.display(), "keep sequence numbers there", error)
}

fn take_lock(path: &Path, lock: &File) -> Result<()> {
    flock(lock, FlockOperation::NonBlockingLockExclusive)
        .map_err(|_| Error::new(path.display(), "another gateway is using it"))
}

/// The sequence numbers in the file, or `None` if there is no such file.
fn read(path: &Path) -> Result<Option<BTreeMap<String, u64>>> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|it| it.take(MAX_FILE_BYTES).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unusable(path, &error)),
        Ok(_) => parse(&String::from_utf8_lossy(&bytes)).map(Some).map_err(|cause| {
            Error::new(path.display(), cause)
                .fix("give both ends new keys, and only then delete it")
        }),
    }
}

fn parse(text: &str) -> Result<BTreeMap<String, u64>, &'static str> {
    const DAMAGED: &str = "it is damaged";
    let (body, checksum) = text.split_at(text.rfind("crc32 ").ok_or(DAMAGED)?);
    if checksum != checksum_line(body) {
        return Err(DAMAGED);
    }
    let mut lines = body.lines();
    let version = lines.next().and_then(|line| line.strip_prefix(HEADING)).ok_or(DAMAGED)?;
    if version != VERSION.to_string() {
        return Err("a later version of netslice wrote it");
    }
    let mut numbers = BTreeMap::new();
    for line in lines {
        let (sa, number) = line.rsplit_once(' ').ok_or(DAMAGED)?;
        numbers.insert(sa.into(), number.parse().map_err(|_| DAMAGED)?);
    }
    Ok(numbers)
}

impl StateFile {
    /// The canonical path of a file that need not exist yet. It shows which tunnels share a file.
    pub fn resolve(path: &Path) -> Result<PathBuf> {
        if let Ok(existing) = path.canonicalize() {
            return Ok(existing);
        }
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        match folder.unwrap_or(Path::new(".")).canonicalize() {
            Ok(folder) => Ok(folder.join(path.file_name().unwrap_or_default())),
            Err(error) => Err(Error::io(path.display(), "find it", &error)),
        }
    }

    /// Refuses what [`open`](Self::open) would refuse, and changes nothing. With `may_be_ours`, a
    /// lock on the file is assumed to belong to the gateway that is being checked.
    pub fn check(path: &Path, may_be_ours: bool) -> Result<()> {
        let folder = path.parent().unwrap_or(path);
        rustix::fs::access(folder, Access::WRITE_OK)
            .map_err(|error| unusable(path, &error.into()))?;
        if !may_be_ours && let Ok(lock) = File::open(with_suffix(path, ".lock")) {
            take_lock(path, &lock)?;
        }
        read(path).map(drop)
    }

    /// Locks and reads the file, or creates it.
    pub fn open(path: &Path) -> Result<Self> {
        let lock_path = with_suffix(path, ".lock");
        let was_used = lock_path.exists();
        let lock = create(&lock_path).map_err(|error| unusable(path, &error))?;
        take_lock(path, &lock)?;
        let numbers = read(path)?;
        if numbers.is_none() && was_used {
            log::warn!(
                "{}: the state file was deleted, so unless the keys are new, \
                the peer takes our packets for replays",
                path.display()
            );
        }
        let numbers = numbers.unwrap_or_default();
        let mut file = StateFile { path: path.into(), numbers, is_stored: false, _lock: lock };
        file.store()?;
        Ok(file)
    }

    fn set(&mut self, sa: &str, number: u64) {
        if self.numbers.insert(sa.into(), number) != Some(number) {
            self.is_stored = false;
        }
    }

    /// Writes the file if it has changed, or if it was deleted under the running gateway.
    fn store(&mut self) -> Result<()> {
        if !self.is_stored || !self.path.exists() {
            self.write().map_err(|error| Error::io(self.path.display(), "write it", &error))?;
        }
        self.is_stored = true;
        Ok(())
    }

    fn write(&self) -> io::Result<()> {
        let mut text = format!("{HEADING}{VERSION}\n");
        for (sa, number) in &self.numbers {
            text += &format!("{sa} {number}\n");
        }
        text += &checksum_line(&text);
        let temporary = with_suffix(&self.path, ".new");
        let mut file = create(&temporary)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        std::fs::rename(temporary, &self.path)?;
        // The rename is durable only once the folder has been synced.
        File::open(self.path.parent().unwrap_or(&self.path))?.sync_all()
    }
}

/// The range of sequence numbers that a manually keyed tunnel may send with.
pub struct Reservation {
    pub id: TunnelId,
    pub file: PathBuf,
    /// The names of the two SAs in the file.
    outbound_name: String,
    inbound_name: String,
    inbound: Keys,
    /// The last number of the range, which the file has.
    limit: u64,
}

impl Reservation {
    /// Starts a manually keyed tunnel from the file's numbers. Returns `None` for any other tunnel.
    pub fn resume(
        id: TunnelId,
        tunnel: &Tunnel,
        file: &StateFile,
        control: &mut Control,
    ) -> Result<Option<Self>> {
        let Keying::Manual { outbound, inbound } = &tunnel.keying else { return Ok(None) };
        let outbound_name = format!("out {:016x}", outbound.fingerprint());
        let inbound_name = format!("in {:016x}", inbound.fingerprint());
        let sent = file.numbers.get(&outbound_name).copied().unwrap_or(0);
        let received = file.numbers.get(&inbound_name).copied().unwrap_or(0);
        control.resume(id, SequenceState { sent, received })?;
        Ok(Some(Reservation {
            id,
            file: file.path.clone(),
            outbound_name,
            inbound_name,
            inbound: inbound.clone(),
            limit: sent,
        }))
    }

    /// Reserves a new range once half of the old one is used. A checkpoint writes the file in any
    /// case, to store the highest number received.
    pub fn renew(
        &mut self,
        file: &mut StateFile,
        control: &mut Control,
        is_checkpoint: bool,
    ) -> Result<()> {
        let Some(SequenceState { sent, received }) = control.reserve(self.id, self.limit) else {
            return Ok(());
        };
        let is_low = self.limit.saturating_sub(sent) < RANGE / 2;
        let limit = if is_low { sent.saturating_add(RANGE) } else { self.limit };
        if is_low || is_checkpoint {
            file.set(&self.outbound_name, limit);
            file.set(&self.inbound_name, received);
            file.store()?;
            self.limit = limit;
            control.reserve(self.id, limit);
        }
        Ok(())
    }

    /// Stores the highest number that arrived between [`close`](Self::close) and the tunnel's
    /// removal.
    pub fn store_last_received(&self, file: &mut StateFile, control: &Control) -> Result<()> {
        let Some(received) = control.received_before_closing(&self.inbound) else { return Ok(()) };
        file.set(&self.inbound_name, received);
        file.store()
    }

    /// Stops the tunnel's sending, and gives back the numbers that it has not used.
    pub fn close(&mut self, file: &mut StateFile, control: &mut Control) -> Result<()> {
        let Some(SequenceState { sent, received }) = control.reserve(self.id, 0) else {
            return Ok(());
        };
        self.limit = sent;
        file.set(&self.outbound_name, sent);
        file.set(&self.inbound_name, received);
        file.store()
    }
}
