//! The thread that gives a gateway's control side its time, its peers' addresses and its stored
//! numbers, and that reloads the file.

use super::TunnelReport;
use super::config::{Link, Site};
use super::host::{Guards, OpenPorts, Protections};
use super::locator::Locator;
use super::numbers::{Reservation, StateFile};
use super::split::Stack;
use log::Level;
use netslice::cli::ReloadGuard;
use netslice::{Error, Result, Status, Time};
use netslice_apps::gateway::{Control, Gateway, Keying, LAN, TunnelId, TunnelStatus, WAN};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

/// How often the highest number received is stored.
const STORE_GAP: Duration = Duration::from_secs(1);
/// How long the same warning is not given again.
const WARNING_GAP: Duration = Duration::from_secs(60);

pub struct Driver {
    stopping: Arc<AtomicBool>,
    thread: JoinHandle<Result<Vec<TunnelReport>>>,
    _on_sighup: ReloadGuard,
}

struct Work {
    path: PathBuf,
    site: Site,
    gateway: Gateway,
    control: Control,
    files: BTreeMap<PathBuf, StateFile>,
    reservations: Vec<Reservation>,
    /// `None` until the ports are open.
    protections: Option<Protections>,
    /// What was last logged of each tunnel, by its name.
    logged: BTreeMap<String, TunnelStatus>,
    warned: BTreeMap<String, Instant>,
}

impl Driver {
    pub fn start(
        path: PathBuf,
        site: Site,
        (gateway, guards, stack): (&Gateway, Guards, Option<Stack>),
        control: Control,
    ) -> Result<Self> {
        let stopping = Arc::<AtomicBool>::default();
        let reload = Arc::<AtomicBool>::default();
        let wants_reload = Arc::clone(&reload);
        let on_sighup = netslice::cli::on_reload(move || wants_reload.store(true, Relaxed));
        let mut work = Work {
            path,
            site: site.clone(),
            gateway: gateway.clone(),
            control,
            files: BTreeMap::new(),
            reservations: Vec::new(),
            protections: None,
            logged: BTreeMap::new(),
            warned: BTreeMap::new(),
        };
        site.check_host(&guards)?;
        site.check_memory(None)?;
        let ids = work.open_files(&site).and_then(|paths| work.adopt(&site, &paths))?;
        // Before the blackholes, which may hide the name server.
        let locator = Locator::start(site.clone(), ids)?;
        let (hand_over, started) = mpsc::channel();
        let own = gateway.clone();
        gateway.on_start(move |cx| {
            stack.map_or(Ok(()), |stack| stack.start(own.clone()))?;
            let ports =
                OpenPorts { lan_mac: cx.mac(LAN).unwrap_or_default(), wan_mtu: cx.mtu(WAN) };
            let _ = hand_over.send(Protections::start(site, guards, ports, own)?);
            Ok(())
        });
        let stops = Arc::clone(&stopping);
        let run = move || work.run(&locator, &started, &stops, &reload);
        let thread = std::thread::Builder::new().name("tunnels".into()).spawn(run);
        let thread =
            thread.map_err(|error| Error::io("the gateway", "start its control side", &error))?;
        Ok(Driver { stopping, thread, _on_sighup: on_sighup })
    }

    pub fn stop(self) -> Result<Vec<TunnelReport>> {
        self.stopping.store(true, Relaxed);
        self.thread.join().map_err(|_| Error::new("the gateway", "its control side has failed"))?
    }
}

/// The wall clock, but for its steps back. Those forward put right a clock that was behind at boot.
pub fn clock() -> impl FnMut() -> Time {
    let mut time = Duration::ZERO;
    let mut read = Instant::now();
    move || {
        let passed = Instant::now() - read;
        read += passed;
        time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().max(time + passed);
        Time::default() + time
    }
}

impl Work {
    fn run(
        mut self,
        locator: &Locator,
        started: &Receiver<Protections>,
        stopping: &AtomicBool,
        reload: &AtomicBool,
    ) -> Result<Vec<TunnelReport>> {
        let mut now = clock();
        let mut stored = Instant::now();
        let mut looked = Instant::now();
        while !stopping.load(Relaxed) {
            if let Ok(protections) = started.try_recv() {
                self.protections = Some(protections);
            }
            if self.protections.is_some() && reload.swap(false, Relaxed) {
                self.reload_and_say(locator);
            }
            for found in locator.found.try_iter() {
                let outcome = found.map(|(id, path)| self.control.set_path(id, path));
                self.warn(outcome);
            }
            self.control.turn(now());
            let thoroughly = stored.elapsed() >= STORE_GAP;
            if thoroughly {
                stored = Instant::now();
            }
            self.store_numbers(thoroughly);
            if self.protections.is_some() && looked.elapsed() >= Control::TICK / 2 {
                looked = Instant::now();
                self.log_changes();
            }
            self.control.wait();
        }
        let closed = self.each_manual(Reservation::close);
        let protections = self.protections.take().or_else(|| started.try_recv().ok());
        closed.and(protections.map_or(Ok(()), Protections::stop))?;
        Ok(self.states(now()))
    }

    fn store_numbers(&mut self, thoroughly: bool) {
        let outcome = self.each_manual(|one, file, control| one.keep_up(file, control, thoroughly));
        // Only a thorough turn tries every file.
        if thoroughly {
            let mut status = Status::default();
            if let Err(error) = outcome {
                status.degraded(error);
            }
            self.gateway.report("state files", status);
        }
    }

    fn log_changes(&mut self) {
        let before = std::mem::take(&mut self.logged);
        for tunnel in self.control.statuses() {
            let TunnelStatus { name, state, trouble, note, .. } = &tunnel;
            let last = before.get(name);
            if last.is_none_or(|last| last.state != *state || last.trouble != *trouble) {
                let was_up = last.is_some_and(|last| last.state == "up");
                let is_worse = trouble.is_some() || was_up && *state != "up";
                let report = TunnelReport { name: name.clone(), state, trouble: *trouble };
                log::log!(if is_worse { Level::Warn } else { Level::Info }, "{report}");
            }
            if let Some(note) = note
                && last.is_none_or(|last| last.note != Some(note))
            {
                log::warn!("{name}: {note}");
            }
            self.logged.insert(name.clone(), tunnel);
        }
    }

    fn states(&self, now: Time) -> Vec<TunnelReport> {
        let report = |(name, state, trouble): (&str, _, _)| TunnelReport {
            name: name.into(),
            state,
            trouble,
        };
        self.control.states(now).map(report).collect()
    }

    fn warn(&mut self, outcome: Result<()>) {
        let Err(error) = outcome else { return };
        self.warned.retain(|_, given| given.elapsed() < WARNING_GAP);
        self.warned.entry(error.to_string()).or_insert_with(|| {
            log::warn!("{error}");
            Instant::now()
        });
    }

    /// One that fails does not keep the others from their turn.
    fn each_manual(
        &mut self,
        act: impl Fn(&mut Reservation, &mut StateFile, &mut Control) -> Result<()>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for one in &mut self.reservations {
            if let Some(file) = self.files.get_mut(&one.file) {
                outcome = outcome.and(act(one, file, &mut self.control));
            }
        }
        outcome
    }

    /// Returns each tunnel's state file.
    fn open_files(&mut self, site: &Site) -> Result<Vec<Option<PathBuf>>> {
        let sas = |link: &Link| match &link.tunnel.keying {
            Keying::Manual { outbound, inbound } => {
                vec![outbound.fingerprint(), inbound.fingerprint()]
            }
            _ => Vec::new(),
        };
        let open = |link: &Link| {
            let has_moved = |old: &Link| {
                old.state_file != link.state_file
                    && sas(old).iter().any(|sa| sas(link).contains(sa))
            };
            if self.site.links.iter().any(has_moved) {
                return Err(Error::new(&link.tunnel.name, "its keys have another state_file")
                    .fix("stop the gateway, and move the file"));
            }
            let path = link.state_file.as_deref().map(StateFile::resolve).transpose()?;
            if let Some(path) = path.as_ref().filter(|path| !self.files.contains_key(*path)) {
                self.files.insert(path.clone(), StateFile::open(path)?);
            }
            Ok(path)
        };
        site.links.iter().map(open).collect()
    }

    /// Makes the tunnels those of `site`.
    fn adopt(&mut self, site: &Site, paths: &[Option<PathBuf>]) -> Result<Vec<TunnelId>> {
        // A tunnel that changes must have stopped before the next one with its keys begins.
        let tunnels = site.tunnels();
        let running = self.control.tunnels();
        let ending: Vec<_> =
            running.filter(|(_, old)| !tunnels.contains(old)).map(|(id, _)| id).collect();
        self.each_manual(
            |one, file, control| {
                if ending.contains(&one.id) { one.close(file, control) } else { Ok(()) }
            },
        )?;
        let ids = self.control.configure(&tunnels)?;
        let outcome = self.each_manual(|one, file, control| {
            if ids.contains(&one.id) { Ok(()) } else { one.store_last_received(file, control) }
        });
        self.warn(outcome);
        self.reservations.retain(|one| ids.contains(&one.id));
        for ((&id, tunnel), path) in ids.iter().zip(&tunnels).zip(paths) {
            let file = path.as_ref().and_then(|path| self.files.get(path));
            if let Some(file) = file.filter(|_| self.reservations.iter().all(|one| one.id != id)) {
                self.reservations.extend(Reservation::resume(
                    (id, tunnel),
                    file,
                    &mut self.control,
                )?);
            }
        }
        self.files.retain(|path, _| paths.iter().flatten().any(|used| used == path));
        Ok(ids)
    }

    fn reload_and_say(&mut self, locator: &Locator) {
        match self.reload(locator) {
            Ok(()) if log::log_enabled!(Level::Info) => {
                log::info!("reloaded {}", self.path.display())
            }
            // Whoever has sent the signal waits for this, also with --quiet.
            Ok(()) => status!("reloaded {}", self.path.display()),
            Err(error) => log::error!("not reloaded: {error}"),
        }
    }

    fn protect(&self, site: &Site) -> Result<()> {
        self.protections.as_ref().map_or(Ok(()), |protections| protections.adopt(site))
    }

    fn reload(&mut self, locator: &Locator) -> Result<()> {
        let site = Site::load(&self.path)?;
        let fixed =
            |it: &Site| (it.lan.to_string(), it.wan.to_string(), it.port, it.addresses.clone());
        if fixed(&site) != fixed(&self.site) {
            return Err(Error::new(
                self.path.display(),
                "lan, wan, address or listen_port has changed",
            )
            .fix("restart the gateway"));
        }
        site.check_host(&Guards::default())?;
        site.check_memory(Some(&self.site))?;
        self.control.check_here(&site.tunnels())?;
        let paths = self.open_files(&site)?;
        // A new network is protected before its tunnel carries anything.
        self.protect(&site)?;
        match self.adopt(&site, &paths) {
            Ok(ids) => locator.follow(site.clone(), ids),
            Err(error) => return self.protect(&self.site).and(Err(error)),
        }
        self.site = site;
        Ok(())
    }
}
