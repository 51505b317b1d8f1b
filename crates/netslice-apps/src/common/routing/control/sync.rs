//! The work of the control threads: keeping the table in step with the kernel and the route file.

use crate::common::routing::table::{Origin, Routes};
use netslice::kernel::{Change, Device, NetlinkMonitor, multipath_heeds_neighbours};
use netslice::{Error, Result, files};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The kernel reports a lost device or address before it removes the routes that depend on it. So a
/// dump is repeated once after this long, and so is a dump that has failed.
const REDUMP_DELAY: Duration = Duration::from_secs(1);
/// Enough for over ten million routes.
const MAX_FILE_MEBIBYTES: u64 = 1024;

/// What `ctl` shows. It has its own lock, so that a command need not wait for a reload.
#[derive(Clone, Default)]
pub struct Report {
    pub routes: usize,
    pub bytes: usize,
    pub reloads: usize,
    pub redundant_ports: BTreeSet<usize>,
    /// The last error of any kind.
    pub last_error: Option<Error>,
    /// Why the table does not match the kernel's at present.
    pub kernel_error: Option<Error>,
    /// Why the table does not match the route file at present.
    pub file_error: Option<Error>,
}

/// The table's writer, as the control threads share it.
pub struct SharedRoutes {
    routes: Mutex<Routes>,
    report: Mutex<Report>,
}

impl SharedRoutes {
    pub fn new(routes: Routes) -> Self {
        SharedRoutes { routes: routes.into(), report: Mutex::default() }
    }

    pub fn report(&self) -> MutexGuard<'_, Report> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Edits the table and commits, even if `edit` fails half-way.
    pub fn change<T>(&self, edit: impl FnOnce(&mut Routes) -> Result<T>) -> Result<T> {
        let mut routes = self.routes.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = edit(&mut routes);
        let committed = routes.commit();
        let mut report = self.report();
        report.routes = routes.len();
        report.bytes = routes.table_bytes();
        report.redundant_ports.clone_from(&routes.redundant_ports);
        committed.and(outcome)
    }

    /// Applies netlink notifications until the monitor's guard is dropped.
    pub fn follow_kernel(&self, mut monitor: NetlinkMonitor, mut devices: Vec<Device>) {
        let mut changes = Vec::new();
        let mut redump_at = None::<Instant>;
        let time_until = |at: Instant| at.saturating_duration_since(Instant::now());
        while monitor.wait(redump_at.map(time_until), |change| changes.push(change)) {
            let is_redump_due = redump_at.take_if(|at| time_until(*at).is_zero()).is_some();
            let mut in_step = true;
            let mut has_carrier_changed = false;
            let outcome = self.change(|routes| {
                // The kernel announces no change of this setting, so it is read with each event.
                routes.set_avoids_unresolved(multipath_heeds_neighbours());
                if changes.extract_if(.., |change| *change == Change::Devices).count() > 0 {
                    let before = std::mem::replace(&mut devices, monitor.devices()?);
                    routes.apply_devices(&devices);
                    // A change of carrier kills or revives next hops without a notification. The
                    // kernel has done that by the time it reports the change, so one dump is enough.
                    has_carrier_changed =
                        changed_devices(&before, &devices).any(|device| monitor.has_routes(device));
                }
                for change in changes.drain(..) {
                    in_step &= routes.apply_change(change)?;
                }
                if is_redump_due || has_carrier_changed || !in_step {
                    let before =
                        std::mem::replace(&mut devices, dump_kernel(routes, &mut monitor)?);
                    // The dump may have only a part of a change that came while it ran.
                    in_step &= !changed_devices(&before, &devices).any(|it| monitor.has_routes(it));
                    let mut report = self.report();
                    report.reloads += 1;
                    report.kernel_error = None;
                }
                Ok(())
            });
            if !in_step || outcome.is_err() {
                redump_at.get_or_insert(Instant::now() + REDUMP_DELAY);
            }
            if let Err(error) = outcome {
                self.note_kernel_error(error);
            }
        }
    }

    fn note_kernel_error(&self, error: Error) {
        let mut report = self.report();
        if report.kernel_error.as_ref() != Some(&error) {
            log::error!("{error}");
        }
        report.last_error = Some(error.clone());
        report.kernel_error = Some(error);
    }

    /// If the file has a mistake, the table stays as it is.
    pub fn reload_file(&self, path: &Path, follows_kernel: bool) {
        let name = path.display().to_string();
        let text = if path.exists() && !path.is_file() {
            // A pipe that has been read once would give no routes.
            Err(Error::new(&name, "only a regular file can be read again"))
        } else {
            read_route_file(path)
        };
        let outcome = self.change(|routes| {
            let has_lost_neighbours = routes.load_again(&name, &text?)?;
            // The file's neighbours may have hidden the kernel's, which are needed now.
            if has_lost_neighbours && follows_kernel {
                let (mut monitor, _guard) = NetlinkMonitor::open()?;
                if routes.has_other_tables() {
                    monitor.follow_all_tables();
                }
                dump_kernel(routes, &mut monitor)?;
            }
            Ok(routes.len())
        });
        let mut report = self.report();
        report.file_error = outcome.clone().err();
        match outcome {
            Ok(routes) => log::info!("reloaded {name}: {routes} routes"),
            Err(error) => {
                log::error!("the routes stay as they were: {error}");
                report.last_error = Some(error);
            }
        }
    }
}

pub fn read_route_file(path: &Path) -> Result<String> {
    files::read_text(path, MAX_FILE_MEBIBYTES)
}

/// The indices of the devices that have gone up or down, or whose carrier has.
fn changed_devices(before: &[Device], after: &[Device]) -> impl Iterator<Item = u32> {
    let state = |device: &Device| (device.index, (device.is_up, device.is_running));
    let before: BTreeMap<_, _> = before.iter().map(state).collect();
    let has_changed =
        move |(index, now): &(u32, _)| before.get(index).is_some_and(|old| old != now);
    after.iter().map(state).filter(has_changed).map(|(index, _)| index)
}

/// Reads all of the kernel's routes and neighbours, and returns its devices. The old routes stay in
/// force until the new ones are all there.
pub fn dump_kernel(routes: &mut Routes, monitor: &mut NetlinkMonitor) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    routes.commit()?;
    routes.reload(&[Origin::Local, Origin::Selective, Origin::Kernel], |routes| {
        let mut first_error = None;
        let mut neighbours = Vec::new();
        monitor.read_all(|change| match change {
            Change::Neighbour(..) => neighbours.push(change),
            route => {
                if let Err(error) = routes.apply_change(route) {
                    first_error.get_or_insert(error);
                }
            }
        })?;
        devices = monitor.devices()?;
        routes.apply_devices(&devices);
        routes.forget_kernel_neighbours();
        routes.set_avoids_unresolved(multipath_heeds_neighbours());
        for neighbour in neighbours {
            routes.apply_change(neighbour)?;
        }
        first_error.map_or(Ok(()), Err)
    })?;
    Ok(devices)
}
