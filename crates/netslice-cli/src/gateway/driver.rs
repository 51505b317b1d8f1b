//! The thread that gives a gateway's control side its time, its peers' addresses and its stored
//! numbers, and that reloads the file.

use super::TunnelReport;
use super::config::{Link, Site};
use super::locator::Locator;
use super::numbers::{Reservation, StateFile};
use super::split::Stack;
use netslice::port::Claim;
use netslice::wire::Mac;
use netslice::{Error, Result, Time};
use netslice_apps::gateway::{Control, Gateway, Keying, LAN, TunnelId, WAN};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

/// How often the highest number received is stored.
const STORE_GAP: Duration = Duration::from_secs(1);
/// How long the same warning is not given again.
const WARNING_GAP: Duration = Duration::from_secs(60);

pub struct Driver {
    stopping: Arc<AtomicBool>,
    thread: JoinHandle<Result<Vec<TunnelReport>>>,
    _on_sighup: netslice::cli::ReloadGuard,
}

struct Work {
    path: PathBuf,
    site: Site,
    /// Those of the start, which stay.
    guards: Vec<Claim>,
    control: Control,
    files: BTreeMap<PathBuf, StateFile>,
    reservations: Vec<Reservation>,
    /// The LAN's address and the WAN's MTU, once the ports are open.
    ports: Arc<OnceLock<(Mac, usize)>>,
    warned: BTreeMap<String, Instant>,
}

impl Driver {
    pub fn start(
        path: PathBuf,
        site: Site,
        (gateway, stack): (&Gateway, Option<Stack>),
        control: Control,
        quiet: bool,
    ) -> Result<Self> {
        let (stopping, reload) = (Arc::<AtomicBool>::default(), Arc::<AtomicBool>::default());
        let failure = |error| Error::io("the gateway", "start its control side", &error);
        let wants_reload = Arc::clone(&reload);
        let on_sighup = netslice::cli::on_reload(move || wants_reload.store(true, Relaxed));
        let (files, reservations, ports, warned) = Default::default();
        let (guards, own) = (site.guards()?, site.clone());
        let mut work =
            Work { path, guards, site: own, control, files, reservations, ports, warned };
        site.check_host()?;
        site.check_memory(None)?;
        let ids = work.open_files(&site).and_then(|paths| work.adopt(&site, &paths))?;
        // Before the blackholes, which may hide the name server.
        let locator = Locator::start(site.clone(), ids)?;
        let (ports, own) = (Arc::clone(&work.ports), gateway.clone());
        gateway.on_start(move |cx| {
            let &(mac, mtu) = ports.get_or_init(|| (cx.mac(LAN).unwrap_or_default(), cx.mtu(WAN)));
            stack.map_or(Ok(()), |stack| stack.start(own))?;
            site.block().and_then(|()| site.set_up_tap(mac, mtu, None))
        });
        let stops = Arc::clone(&stopping);
        let run = move || work.run(&locator, &stops, &reload, quiet);
        let thread = std::thread::Builder::new().name("tunnels".into()).spawn(run);
        Ok(Driver { stopping, thread: thread.map_err(failure)?, _on_sighup: on_sighup })
    }

    pub fn stop(self) -> Result<Vec<TunnelReport>> {
        self.stopping.store(true, Relaxed);
        self.thread.join().map_err(|_| Error::new("the gateway", "its control side has failed"))?
    }
}

/// The wall clock, but for its steps back. Those forward put right a clock that was behind at boot.
pub fn clock() -> impl FnMut() -> Time {
    let (mut time, mut read) = (Duration::ZERO, Instant::now());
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
        stopping: &AtomicBool,
        reload: &AtomicBool,
        quiet: bool,
    ) -> Result<Vec<TunnelReport>> {
        let (mut now, mut stored, mut shown) = (clock(), Instant::now(), Vec::new());
        while !stopping.load(Relaxed) {
            if self.ports.get().is_some() && reload.swap(false, Relaxed) {
                match self.reload(locator) {
                    Ok(()) => status!("reloaded {}", self.path.display()),
                    Err(error) => status!("error: not reloaded: {error}"),
                }
            }
            for found in locator.found.try_iter() {
                let outcome = found.map(|(id, path)| self.control.set_path(id, path));
                self.warn(outcome);
            }
            self.control.turn(now());
            let thoroughly = stored.elapsed() >= STORE_GAP;
            stored = if thoroughly { Instant::now() } else { stored };
            let outcome =
                self.each_manual(|one, file, control| one.keep_up(file, control, thoroughly));
            self.warn(outcome);
            let states = self.states(now());
            let news = states.iter().filter(|state| !quiet && !shown.contains(*state));
            news.filter(|_| self.ports.get().is_some()).for_each(|state| status!("{state}"));
            shown = states;
            self.control.wait();
        }
        self.each_manual(Reservation::close).map(|()| self.states(now()))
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
            status!("warning: {error}");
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
        let (tunnels, running) = (site.tunnels(), self.control.tunnels());
        let ending: Vec<_> =
            running.filter(|(_, old)| !tunnels.contains(old)).map(|(id, _)| id).collect();
        self.each_manual(|one, file, control| match ending.contains(&one.id) {
            true => one.close(file, control),
            false => Ok(()),
        })?;
        let ids = self.control.configure(&tunnels)?;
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
        site.check_host()?;
        site.check_memory(Some(&self.site))?;
        self.control.check_here(&site.tunnels())?;
        let paths = self.open_files(&site)?;
        site.block()?;
        locator.follow(site.clone(), self.adopt(&site, &paths)?);
        let before = std::mem::replace(&mut self.site, site);
        let &(mac, mtu) = self.ports.get().unwrap_or(&(Mac([0; 6]), 0));
        let outcome = self.site.set_up_tap(mac, mtu, Some(&before));
        self.warn(outcome);
        if self.site.guards().is_ok_and(|guards| guards != self.guards) {
            status!(
                "warning: which clear packets are kept from this host itself changes at the next start"
            );
        }
        Ok(())
    }
}
