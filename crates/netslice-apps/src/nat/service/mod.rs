//! Carries a NAT's connections over a restart. This I/O happens before the first frame and after the
//! last.
//!
//! A stop saves the sessions. If the outside address is the host's too, it also keeps the host from
//! resetting their connections until the next start, since their packets then reach its stack.

mod state_file;

use super::Settings;
use super::settings::Protocol;
use super::snapshot::{Restored, Snapshot};
use super::translate::Translator;
use crate::common::conntrack::Tracker;
use netslice::kernel::{Firewall, Namespace, QuietPorts};
use netslice::{Context, Error, PortSpec, Result};
use state_file::StateFile;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

/// How long after a stop the host leaves the NAT's ports alone.
const QUIET_TIME: Duration = Duration::from_secs(300);
const TABLE_PREFIX: &str = "netslice-nat-";

/// What the replicas of one NAT share for a restart.
pub struct Restart {
    /// `None` is the default file.
    path: Option<PathBuf>,
    /// The ports of the sessions, if the outside address is the host's too.
    shared_ports: Option<RangeInclusive<u16>>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// The outcome of the first replica's start.
    start: Option<Result<()>>,
    finished_replicas: usize,
    file: Option<StateFile>,
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Tells this NAT from the others of its namespace, whatever back ends its ports have. It is `None`
/// unless the outside port is a device.
fn identity(cx: &Context) -> Option<String> {
    let spec = |output| cx.port(output)?.port.parse::<PortSpec>().ok();
    cx.port(super::OUTSIDE)?.device?;
    let outside = spec(super::OUTSIDE)?;
    let device = outside.device()?;
    // Two runs can take transit traffic from one device only if each has its own filter.
    let Some(filter) = outside.filter() else { return Some(device.into()) };
    let mut crc = flate2::Crc::new();
    crc.update(filter.as_bytes());
    Some(format!("{device}-{:08x}", crc.sum()))
}

impl Restart {
    /// Returns `None` if the settings turn it off.
    pub fn new(settings: &Settings, shared_ports: Option<RangeInclusive<u16>>) -> Option<Self> {
        let path = settings.state_file.clone();
        let restart = Restart { path, shared_ports, progress: Mutex::default() };
        (!settings.no_state_file).then_some(restart)
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Refuses what [`start`](Self::start) would, and changes nothing.
    pub fn check(&self) -> Result<()> {
        self.path.as_deref().map_or(Ok(()), StateFile::check)
    }

    /// Each replica calls this as it starts. The first call takes up the saved sessions.
    pub fn start(&self, translator: &Translator, tracker: &Tracker, cx: &Context) -> Result<()> {
        let Progress { start, file, .. } = &mut *self.progress();
        let first_start = || {
            *file = self.open_file(cx)?;
            if let Some(file) = file {
                restore(file, translator, tracker, cx);
            }
            end_quiet(cx);
            Ok(())
        };
        start.get_or_insert_with(first_start).clone()
    }

    fn open_file(&self, cx: &Context) -> Result<Option<StateFile>> {
        if let Some(path) = &self.path {
            return StateFile::open(path).map(Some);
        }
        let Some(identity) = identity(cx) else { return Ok(None) };
        let open = || {
            let key = format!("{}-{identity}", Namespace::current_id()?);
            StateFile::open(&state_file::default_path(&key)?)
        };
        // Nobody has asked for this file, so it is no reason to leave the network without its NAT.
        let warn = |error: &Error| log::warn!("sessions will not outlast a restart: {error}");
        Ok(open().inspect_err(warn).ok())
    }

    /// Each replica calls this after its last frame. The last call saves the sessions.
    pub fn finish(&self, translator: &Translator, tracker: &Tracker, cx: &Context) -> Result<()> {
        let mut progress = self.progress();
        progress.finished_replicas += 1;
        if progress.finished_replicas < cx.replicas() {
            return Ok(());
        }
        let Some(file) = progress.file.take() else { return Ok(()) };
        if let Err(error) = self.begin_quiet(translator, cx) {
            log::warn!("the host will reset the NAT's connections: {error}");
        }
        file.save(&Snapshot::take(translator, tracker, cx.now(), unix_time()))
    }

    fn begin_quiet(&self, translator: &Translator, cx: &Context) -> Result<()> {
        let Some(session_ports) = &self.shared_ports else { return Ok(()) };
        let Some(&address) = translator.addresses.first() else { return Ok(()) };
        let Some(identity) = identity(cx) else { return Ok(()) };
        let mut ports = Vec::new();
        if translator.sessions.len() > 0 {
            let protocols = [Protocol::Tcp, Protocol::Udp];
            ports.extend(protocols.map(|protocol| (protocol.number(), session_ports.clone())));
        }
        for forward in translator.forwards.iter() {
            ports.push((forward.protocol.number(), forward.outside_ports()));
        }
        if ports.is_empty() {
            return Ok(());
        }
        let quiet = QuietPorts { address, ports, lifetime: QUIET_TIME };
        Firewall::open()?.put_quiet_ports(&format!("{TABLE_PREFIX}{identity}"), &quiet)
    }
}

/// Removes the table that the last stop has left. If that fails, the table soon has no effect anyway.
fn end_quiet(cx: &Context) {
    let Some(identity) = identity(cx) else { return };
    let Ok(mut firewall) = Firewall::open() else { return };
    let table = format!("{TABLE_PREFIX}{identity}");
    // Even an empty change would make every program that follows nftables read the rules again.
    if firewall.tables().is_ok_and(|tables| tables.contains(&table)) {
        let _ = firewall.remove(&table);
    }
}

/// A file that cannot be read only costs its sessions, so the NAT starts regardless.
fn restore(file: &StateFile, translator: &Translator, tracker: &Tracker, cx: &Context) {
    let snapshot = match file.read() {
        Ok(snapshot) => snapshot,
        Err(error) => {
            return log::warn!("{error}, so the NAT starts without sessions, and will replace it");
        }
    };
    let Restored { sessions, connections, elsewhere, first_elsewhere, without_room } =
        snapshot.restore(translator, tracker, cx.now(), unix_time());
    let path = file.path().display();
    if sessions + connections > 0 {
        log::info!("{path}: took up {sessions} sessions and {connections} tracked connections");
    }
    if let Some(example) = first_elsewhere {
        log::warn!(
            "{path}: left out {elsewhere} sessions on outside addresses or ports that the NAT \
            no longer uses, such as {example}"
        );
    }
    if without_room > 0 {
        log::warn!(
            "{path}: left out {without_room} sessions and connections that are beyond a limit, \
            or on a port that is now forwarded"
        );
    }
}
