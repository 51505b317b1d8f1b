//! The control plane's thread.
//!
//! [`Control`] does no I/O. This thread gives it the time, the peers' addresses and the stored
//! sequence numbers, logs what changes, and reloads the site file on SIGHUP.

use super::host::{ClearTextFilter, InsideAddresses, PortFacts, Protections};
use super::readdress::Readdresser;
use super::resolver::Resolver;
use super::state_file::{Reservation, StateFile};
use super::{SiteService, spawn};
use crate::gateway::settings::{Site, TunnelSettings};
use crate::gateway::status::TunnelReport;
use crate::gateway::{Control, Gateway, Keying, LAN, Path, Report, TunnelId, TunnelStatus, WAN};
use log::Level;
use netslice::cli::ReloadGuard;
use netslice::slice::CpuSet;
use netslice::{Error, Result, Status, Time};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

/// How often the highest sequence number received is stored.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
/// The same warning is logged at most once in this time.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The handle of the running thread.
pub struct Driver {
    requests: Arc<Requests>,
    thread: JoinHandle<Result<Report>>,
    _on_sighup: ReloadGuard,
}

/// What other threads ask of the control thread.
#[derive(Default)]
struct Requests {
    stop: AtomicBool,
    reload: AtomicBool,
}

/// The state that the thread owns.
struct ControlLoop {
    path: PathBuf,
    site: Site,
    gateway: Gateway,
    control: Control,
    /// The open state files, by canonical path. Several tunnels may share one.
    state_files: BTreeMap<PathBuf, StateFile>,
    /// There is one reservation for each manually keyed tunnel.
    reservations: Vec<Reservation>,
    /// `None` until the ports are open.
    protections: Option<Protections>,
    readdresser: Readdresser,
    inside: InsideAddresses,
    /// Whether the WAN is a socket that has no port for IKE.
    lacks_ike_port: bool,
    /// The last status that was logged for each tunnel, by name.
    logged: BTreeMap<String, TunnelStatus>,
    /// When each recent warning was logged.
    warned: BTreeMap<String, Instant>,
}

impl Driver {
    /// Checks the host, configures the tunnels and starts the thread. The host's protections follow
    /// once the ports are open. The TCP proxy gets a thread for each of `cpus`.
    pub fn start(service: &SiteService, control: Control, cpus: CpuSet) -> Result<Self> {
        let requests = Arc::<Requests>::default();
        let on_sighup = netslice::cli::on_reload({
            let requests = Arc::clone(&requests);
            move || requests.reload.store(true, Relaxed)
        });
        let site = &service.site;
        let mut control_loop = ControlLoop {
            path: service.path.clone(),
            site: site.clone(),
            gateway: service.gateway.clone(),
            control,
            state_files: BTreeMap::new(),
            reservations: Vec::new(),
            protections: None,
            readdresser: Readdresser::default(),
            inside: InsideAddresses::new(site),
            lacks_ike_port: site.uses_socket && !site.has_ike(),
            logged: BTreeMap::new(),
            warned: BTreeMap::new(),
        };
        site.check_host(&service.filter)?;
        site.check_memory(None)?;
        let state_paths = control_loop.open_state_files(site)?;
        let ids = control_loop.configure(site, &state_paths)?;
        // Names are resolved before the blackhole routes exist, since those may cover the DNS
        // server.
        let resolver = Resolver::start(site.clone(), ids)?;
        let protections = protect_once_ports_are_open(service, cpus);
        let thread = spawn("tunnels", {
            let requests = Arc::clone(&requests);
            move || control_loop.run(&resolver, &protections, &requests)
        })?;
        Ok(Driver { requests, thread, _on_sighup: on_sighup })
    }

    /// Stores the sequence numbers, ends the thread and returns the tunnels' last states.
    pub fn stop(self) -> Result<Report> {
        self.requests.stop.store(true, Relaxed);
        self.thread.join().map_err(|_| Error::new("the gateway", "its control side has failed"))?
    }
}

/// Has the ESP stage start the TCP proxy and the host's protections, both of which need the TAPs to
/// exist. The protections then arrive on the returned channel.
fn protect_once_ports_are_open(service: &SiteService, cpus: CpuSet) -> Receiver<Protections> {
    let (sender, receiver) = mpsc::channel();
    let site = service.site.clone();
    let filter = service.filter.clone();
    let stack = service.stack.clone();
    let gateway = service.gateway.clone();
    service.gateway.on_start(move |cx| {
        if let Some(stack) = stack {
            stack.start(gateway.clone(), cpus)?;
        }
        let ports = PortFacts { lan_mac: cx.mac(LAN).unwrap_or_default(), wan_mtu: cx.mtu(WAN) };
        let _ = sender.send(Protections::start(site, filter, ports, gateway)?);
        Ok(())
    });
    receiver
}

/// A wall clock that never steps back. It does follow forward steps, which correct a clock that was
/// behind at boot.
fn clock() -> impl FnMut() -> Time {
    let mut time = Duration::ZERO;
    let mut last_read = Instant::now();
    move || {
        let elapsed = last_read.elapsed();
        last_read += elapsed;
        time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().max(time + elapsed);
        Time::default() + time
    }
}

/// The fingerprints of a tunnel's manually keyed SAs.
fn manual_sas(settings: &TunnelSettings) -> Vec<u64> {
    match &settings.tunnel.keying {
        Keying::Manual { outbound, inbound } => vec![outbound.fingerprint(), inbound.fingerprint()],
        Keying::Negotiated(_) | Keying::Ike(_) => Vec::new(),
    }
}

/// Whether two versions of a site file differ in what only a restart can change.
fn needs_restart(old: &Site, new: &Site) -> bool {
    old.lan.to_string() != new.lan.to_string()
        || old.wan.to_string() != new.wan.to_string()
        || old.listen_port != new.listen_port
        || old.addresses != new.addresses
}

impl ControlLoop {
    fn run(
        mut self,
        resolver: &Resolver,
        new_protections: &Receiver<Protections>,
        requests: &Requests,
    ) -> Result<Report> {
        let mut now = clock();
        let mut last_checkpoint = Instant::now();
        let mut last_logged = Instant::now();
        while !requests.stop.load(Relaxed) {
            if let Ok(protections) = new_protections.try_recv() {
                self.protections = Some(protections);
            }
            let has_started = self.protections.is_some();
            if has_started && requests.reload.swap(false, Relaxed) {
                self.reload_and_log(resolver);
            }
            for resolution in resolver.results.try_iter() {
                match resolution {
                    Ok((id, path)) => self.set_path(id, path),
                    Err(error) => self.warn(&error),
                }
            }
            self.follow_addresses(resolver);
            self.control.poll(now());
            let is_checkpoint = last_checkpoint.elapsed() >= CHECKPOINT_INTERVAL;
            if is_checkpoint {
                last_checkpoint = Instant::now();
            }
            self.store_sequence_numbers(is_checkpoint);
            if has_started && last_logged.elapsed() >= Control::TICK / 2 {
                last_logged = Instant::now();
                self.log_changes();
                self.update_inside_addresses();
            }
            self.control.wait();
        }
        let stored = self.for_each_reservation(Reservation::close);
        let protections = self.protections.take().or_else(|| new_protections.try_recv().ok());
        // Without protections, the TAP may be that of another gateway, beside which this one could not start.
        if protections.is_some() {
            // This fails if the TAP is gone, and then so are its addresses.
            let _ = self.inside.update(&self.site, &BTreeMap::new());
        }
        let stopped = protections.map_or(Ok(()), Protections::stop);
        stored.and(stopped)?;
        Ok(self.control.report(now()))
    }

    fn set_path(&mut self, id: TunnelId, path: Option<Path>) {
        let path = path.map(|path| self.readdresser.correct(id, path, &self.site, &self.control));
        self.control.set_path(id, path);
    }

    fn follow_addresses(&mut self, resolver: &Resolver) {
        let Some(protections) = &self.protections else { return };
        for addresses in protections.addresses.try_iter() {
            self.inside.on_change(&addresses);
            if self.readdresser.on_change(addresses, &self.control) {
                resolver.refresh();
            }
        }
        self.readdresser.poll(&self.site, &mut self.control);
    }

    fn update_inside_addresses(&mut self) {
        let mut status = Status::default();
        if let Err(error) = self.inside.update(&self.site, &self.logged) {
            status.degraded(error);
        }
        self.gateway.report_status("inside addresses", status);
    }

    fn store_sequence_numbers(&mut self, is_checkpoint: bool) {
        let outcome = self.for_each_reservation(|reservation, file, control| {
            reservation.renew(file, control, is_checkpoint)
        });
        // Only a checkpoint tries every file, so only its outcome describes the gateway's health.
        if is_checkpoint {
            let mut status = Status::default();
            if let Err(error) = outcome {
                status.degraded(error);
            }
            self.gateway.report_status("state files", status);
        }
    }

    fn log_changes(&mut self) {
        let previous = std::mem::take(&mut self.logged);
        for status in self.control.statuses().collect::<Vec<_>>() {
            let TunnelStatus { ref name, state, trouble, note, .. } = status;
            let last = previous.get(name);
            let report = TunnelReport { name: name.clone(), state, trouble };
            let has_new_state = last.is_none_or(|last| last.state != state);
            let has_changed = has_new_state || last.is_some_and(|last| last.trouble != trouble);
            // A stranger can change the trouble of a tunnel that is down as often as it likes.
            let mut is_due = has_changed;
            if has_changed && trouble.is_some() {
                is_due = self.note_warning(report.to_string()) || has_new_state;
            }
            if is_due {
                let went_down = last.is_some_and(TunnelStatus::is_up) && !status.is_up();
                let level = if trouble.is_some() || went_down { Level::Warn } else { Level::Info };
                log::log!(level, "{report}");
                if let Some(detail) = &status.detail {
                    log::log!(level, "{name}: {detail}");
                }
            }
            if let Some(note) = note
                && last.is_none_or(|last| last.note != Some(note))
            {
                log::warn!("{name}: {note}");
            }
            self.logged.insert(name.clone(), status);
        }
    }

    /// Notes that `warning` is due, and returns false if it was logged recently.
    fn note_warning(&mut self, warning: String) -> bool {
        self.warned.retain(|_, logged| logged.elapsed() < WARNING_INTERVAL);
        let is_news = !self.warned.contains_key(&warning);
        self.warned.entry(warning).or_insert_with(Instant::now);
        is_news
    }

    fn warn(&mut self, error: &Error) {
        if self.note_warning(error.to_string()) {
            log::warn!("{error}");
        }
    }

    /// Calls `act` for every reservation, even after a failure, and returns the first error.
    fn for_each_reservation(
        &mut self,
        act: impl Fn(&mut Reservation, &mut StateFile, &mut Control) -> Result<()>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for reservation in &mut self.reservations {
            if let Some(file) = self.state_files.get_mut(&reservation.file) {
                outcome = outcome.and(act(reservation, file, &mut self.control));
            }
        }
        outcome
    }

    /// Refuses a running SA with another state file, from which it would reuse sequence numbers.
    fn check_state_file_unchanged(&self, new: &TunnelSettings) -> Result<()> {
        let sas = manual_sas(new);
        for old in &self.site.tunnels {
            if old.state_file != new.state_file && manual_sas(old).iter().any(|sa| sas.contains(sa))
            {
                return Err(Error::new(&new.tunnel.name, "its keys have another state_file")
                    .fix("stop the gateway, and move the file"));
            }
        }
        Ok(())
    }

    /// Opens the state files that are not open yet. Returns the canonical path of each tunnel's.
    fn open_state_files(&mut self, site: &Site) -> Result<Vec<Option<PathBuf>>> {
        let mut paths = Vec::new();
        for settings in &site.tunnels {
            self.check_state_file_unchanged(settings)?;
            let path = settings.state_file.as_deref().map(StateFile::resolve).transpose()?;
            if let Some(path) = &path
                && !self.state_files.contains_key(path)
            {
                self.state_files.insert(path.clone(), StateFile::open(path)?);
            }
            paths.push(path);
        }
        Ok(paths)
    }

    /// Replaces the running tunnels with those of `site`, and returns their IDs.
    fn configure(&mut self, site: &Site, state_paths: &[Option<PathBuf>]) -> Result<Vec<TunnelId>> {
        let tunnels = site.control_tunnels();
        // A changed tunnel must stop sending before its successor starts with the same keys.
        let ending = self.control.tunnels().filter(|(_, old)| !tunnels.contains(old));
        let ending: Vec<_> = ending.map(|(id, _)| id).collect();
        self.for_each_reservation(|reservation, file, control| {
            if ending.contains(&reservation.id) {
                reservation.close(file, control)?;
            }
            Ok(())
        })?;

        let ids = self.control.configure(&tunnels)?;
        let stored = self.for_each_reservation(|reservation, file, control| {
            if !ids.contains(&reservation.id) {
                reservation.store_last_received(file, control)?;
            }
            Ok(())
        });
        if let Err(error) = stored {
            self.warn(&error);
        }
        self.reservations.retain(|reservation| ids.contains(&reservation.id));

        for ((&id, tunnel), path) in ids.iter().zip(&tunnels).zip(state_paths) {
            let Some(file) = path.as_ref().and_then(|path| self.state_files.get(path)) else {
                continue;
            };
            let is_running = self.reservations.iter().any(|reservation| reservation.id == id);
            if !is_running
                && let Some(reservation) = Reservation::resume(id, tunnel, file, &mut self.control)?
            {
                self.reservations.push(reservation);
            }
        }
        self.state_files.retain(|path, _| state_paths.iter().flatten().any(|used| used == path));
        Ok(ids)
    }

    fn reload_and_log(&mut self, resolver: &Resolver) {
        if let Err(error) = self.reload(resolver) {
            log::error!("not reloaded: {error}");
        } else if log::log_enabled!(Level::Info) {
            log::info!("reloaded {}", self.path.display());
        } else {
            // The sender of SIGHUP waits for this line, so it is printed even with --quiet.
            netslice::cli::print_line(format_args!("reloaded {}", self.path.display()));
        }
    }

    fn protect(&self, site: &Site) -> Result<()> {
        self.protections.as_ref().map_or(Ok(()), |protections| protections.reconfigure(site))
    }

    fn reload(&mut self, resolver: &Resolver) -> Result<()> {
        let mut site = Site::load(&self.path)?;
        if needs_restart(&self.site, &site) {
            let cause = "lan, wan, address or listen_port has changed";
            return Err(Error::new(self.path.display(), cause).fix("restart the gateway"));
        }
        if self.lacks_ike_port && site.has_ike() {
            let cause = "the WAN's socket was opened without the port for IKE";
            return Err(Error::new(self.path.display(), cause).fix("restart the gateway"));
        }
        site.host_tap.clone_from(&self.site.host_tap);
        if self.site.uses_socket {
            site.use_socket()?;
        }
        site.check_host(&ClearTextFilter::default())?;
        site.check_memory(Some(&self.site))?;
        self.control.check_with_stages(&site.control_tunnels())?;
        let state_paths = self.open_state_files(&site)?;
        // A new network must be protected before its tunnel carries anything.
        self.protect(&site)?;
        match self.configure(&site, &state_paths) {
            Ok(ids) => resolver.reconfigure(site.clone(), ids),
            Err(error) => {
                self.protect(&self.site)?;
                return Err(error);
            }
        }
        self.site = site;
        Ok(())
    }
}
