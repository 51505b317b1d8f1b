//! The state files of manual tunnels, which keep a sequence number from being used twice.
//!
//! A file has its version, a line with the fingerprint and the number of each SA that has ever used
//! it, and a checksum. It is replaced whole, and synced, before any number in a new range is sent.

use netslice::{Error, Result};
use netslice_apps::esp::Keys;
use netslice_apps::gateway::{Control, Keying, Numbers, Tunnel, TunnelId};
use rustix::fs::{Access, FlockOperation, Mode, OFlags, flock};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const HEADING: &str = "netslice sequence numbers, version ";
const VERSION: u32 = 1;
const MAX_FILE: u64 = 16 << 20;
/// Numbers that are stored ahead of those in use. A crash wastes as many.
const RANGE: u64 = 1 << 22;

pub struct StateFile {
    path: PathBuf,
    numbers: BTreeMap<String, u64>,
    is_stored: bool,
    _lock: File,
}

fn checksum_line(body: &str) -> String {
    let mut crc = flate2::Crc::new();
    crc.update(body.as_bytes());
    format!("crc32 {:08x}\n", crc.sum())
}

fn beside(path: &Path, ending: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(ending);
    name.into()
}

/// A link in its place is not followed, since the file that it leads to would be emptied.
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

/// `None` if there is no such file.
fn read(path: &Path) -> Result<Option<BTreeMap<String, u64>>> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|it| it.take(MAX_FILE).read_to_end(&mut bytes)) {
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
    let (body, last) = text.split_at(text.rfind("crc32 ").ok_or(DAMAGED)?);
    let mut lines = body.lines();
    let version = lines.next().and_then(|line| line.strip_prefix(HEADING));
    if version.filter(|_| last == checksum_line(body)).ok_or(DAMAGED)? != VERSION.to_string() {
        return Err("a later version of netslice wrote it");
    }
    let entry = |line: &str| {
        line.rsplit_once(' ').and_then(|(sa, number)| Some((sa.into(), number.parse().ok()?)))
    };
    lines.map(entry).collect::<Option<_>>().ok_or(DAMAGED)
}

impl StateFile {
    /// The name by which two tunnels are known to have the same file.
    pub fn resolve(path: &Path) -> Result<PathBuf> {
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        let fresh = |_| {
            let folder = folder.unwrap_or(Path::new(".")).canonicalize()?;
            Ok(folder.join(path.file_name().unwrap_or_default()))
        };
        path.canonicalize().or_else(fresh).map_err(|no| Error::io(path.display(), "find it", &no))
    }

    /// Refuses what [`open`](Self::open) would, and changes nothing. With `may_be_ours`, whoever has
    /// the file is taken for the gateway that is being checked.
    pub fn check(path: &Path, may_be_ours: bool) -> Result<()> {
        let folder = path.parent().unwrap_or(path);
        rustix::fs::access(folder, Access::WRITE_OK).map_err(|no| unusable(path, &no.into()))?;
        if !may_be_ours && let Ok(lock) = File::open(beside(path, ".lock")) {
            take_lock(path, &lock)?;
        }
        read(path).map(drop)
    }

    /// One that is not there is begun.
    pub fn open(path: &Path) -> Result<Self> {
        let lock_path = beside(path, ".lock");
        let was_used = lock_path.exists();
        let lock = create(&lock_path).map_err(|error| unusable(path, &error))?;
        take_lock(path, &lock)?;
        let numbers = read(path)?;
        if numbers.is_none() && was_used {
            log::warn!(
                "{}: the state file was deleted, so unless the keys are new, the peer takes our packets for replays",
                path.display()
            );
        }
        let numbers = numbers.unwrap_or_default();
        let mut file = StateFile { path: path.into(), numbers, is_stored: false, _lock: lock };
        file.store().map(|()| file)
    }

    fn set(&mut self, sa: &str, number: u64) {
        self.is_stored &= self.numbers.insert(sa.into(), number) == Some(number);
    }

    fn store(&mut self) -> Result<()> {
        let write = || {
            let lines = self.numbers.iter().map(|(sa, number)| format!("{sa} {number}\n"));
            let body = format!("{HEADING}{VERSION}\n{}", lines.collect::<String>());
            let name = beside(&self.path, ".new");
            let mut file = create(&name)?;
            file.write_all((body.clone() + &checksum_line(&body)).as_bytes())?;
            file.sync_all()?;
            std::fs::rename(name, &self.path)?;
            File::open(self.path.parent().unwrap_or(&self.path))?.sync_all()
        };
        // A file that is deleted under a running gateway is written again.
        if !self.is_stored || !self.path.exists() {
            write().map_err(|error| Error::io(self.path.display(), "write it", &error))?;
        }
        self.is_stored = true;
        Ok(())
    }
}

/// A manual tunnel's claim on numbers.
pub struct Reservation {
    pub id: TunnelId,
    pub file: PathBuf,
    sas: [String; 2],
    inbound: Keys,
    last: u64,
}

impl Reservation {
    /// Starts the tunnel where the file says that it was.
    pub fn resume(
        (id, tunnel): (TunnelId, &Tunnel),
        file: &StateFile,
        control: &mut Control,
    ) -> Result<Option<Self>> {
        let Keying::Manual { outbound, inbound } = &tunnel.keying else { return Ok(None) };
        let sas = [("out", outbound), ("in", inbound)]
            .map(|(way, keys)| format!("{way} {:016x}", keys.fingerprint()));
        let [sent, received] = sas.each_ref().map(|sa| file.numbers.get(sa).copied().unwrap_or(0));
        control.resume(id, Numbers { sent, received })?;
        Ok(Some(Reservation {
            id,
            file: file.path.clone(),
            sas,
            inbound: inbound.clone(),
            last: sent,
        }))
    }

    /// Stores a new range before the old one runs out, and `thoroughly` also what has been received.
    pub fn keep_up(
        &mut self,
        file: &mut StateFile,
        control: &mut Control,
        thoroughly: bool,
    ) -> Result<()> {
        let Some(Numbers { sent, received }) = control.reserve(self.id, self.last) else {
            return Ok(());
        };
        let is_low = self.last.saturating_sub(sent) < RANGE / 2;
        let last = if is_low { sent.saturating_add(RANGE) } else { self.last };
        if is_low || thoroughly {
            file.set(&self.sas[0], last);
            file.set(&self.sas[1], received);
            file.store()?;
            self.last = last;
            control.reserve(self.id, last);
        }
        Ok(())
    }

    /// Stores what came between [`close`](Self::close) and the end of the tunnel.
    pub fn store_last_received(&self, file: &mut StateFile, control: &Control) -> Result<()> {
        let Some(received) = control.received_before_closing(&self.inbound) else { return Ok(()) };
        file.set(&self.sas[1], received);
        file.store()
    }

    /// Stops the tunnel's sending, and gives back the numbers that it has not used.
    pub fn close(&mut self, file: &mut StateFile, control: &mut Control) -> Result<()> {
        let Some(Numbers { sent, received }) = control.reserve(self.id, 0) else { return Ok(()) };
        self.last = sent;
        file.set(&self.sas[0], sent);
        file.set(&self.sas[1], received);
        file.store()
    }
}
