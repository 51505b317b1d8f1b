//! The control threads that keep a router's table in step with the kernel and with its file.

use super::gate::Gate;
use super::ranked::Origin;
use super::routes::Routes;
use netslice::kernel::{Change, Device, Mirror};
use netslice::{Error, Result};
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The kernel tells of a lost device or address before it takes out the routes that go with it. So
/// a reload is done once more after this long, as is one that has failed.
const SECOND_LOOK: Duration = Duration::from_secs(1);

/// What `ctl` shows, without having to wait for the table.
#[derive(Clone, Default)]
pub struct Report {
    pub routes: usize,
    pub bytes: usize,
    pub reloads: usize,
    pub redundant_ports: BTreeSet<usize>,
    /// The last error of any kind.
    pub last_error: Option<Error>,
    /// Why the table is not the kernel's at present.
    pub kernel_error: Option<Error>,
    /// Why it is not the file's.
    pub file_error: Option<Error>,
}

/// The table, as the control threads share it.
pub struct Shared {
    routes: Mutex<Routes>,
    report: Mutex<Report>,
    /// `None` if the host's policy is ignored.
    gate: Option<Arc<Gate>>,
}

impl Shared {
    pub fn new(routes: Routes, gate: Option<Arc<Gate>>) -> Self {
        Shared { routes: routes.into(), report: Mutex::default(), gate }
    }

    pub fn report(&self) -> MutexGuard<'_, Report> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn change<T>(&self, edit: impl FnOnce(&mut Routes) -> Result<T>) -> Result<T> {
        let mut routes = self.routes.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = edit(&mut routes);
        let committed = routes.commit();
        if let Some(gate) = &self.gate {
            gate.set_selective_route(routes.selective.as_ref());
        }
        let mut report = self.report();
        report.routes = routes.len();
        report.bytes = routes.table_bytes();
        report.redundant_ports.clone_from(&routes.redundant);
        committed.and(outcome)
    }

    /// Runs until the mirror's guard is dropped.
    pub fn follow_kernel(&self, mut mirror: Mirror, mut devices: Vec<Device>) {
        let mut changes = Vec::new();
        let mut again = None::<Instant>;
        let until = |again: Instant| again.saturating_duration_since(Instant::now());
        while mirror.wait(again.map(until), |change| changes.push(change)) {
            let is_due = again.take_if(|at| until(*at).is_zero()).is_some();
            let mut in_step = true;
            let outcome = self.change(|routes| {
                if changes.extract_if(.., |change| *change == Change::Devices).count() > 0 {
                    let before = std::mem::replace(&mut devices, mirror.devices()?);
                    routes.follow_devices(&devices);
                    // A change of carrier kills or revives next hops, of which nothing is said.
                    in_step = before.iter().all(|old| {
                        devices.iter().all(|new| new.index != old.index || new.state == old.state)
                    });
                }
                for change in changes.drain(..) {
                    in_step &= routes.follow(change)?;
                }
                if is_due || !in_step {
                    devices = read_kernel(routes, &mut mirror)?;
                    let mut report = self.report();
                    report.reloads += 1;
                    report.kernel_error = None;
                }
                Ok(())
            });
            if !in_step || outcome.is_err() {
                again = again.or(Some(Instant::now() + SECOND_LOOK));
            }
            if let Err(error) = outcome {
                let mut report = self.report();
                if report.kernel_error.as_ref() != Some(&error) {
                    log::error!("{error}");
                }
                report.last_error = Some(error.clone());
                report.kernel_error = Some(error);
            }
        }
    }

    /// If the file has a mistake, the table stays as it is.
    pub fn read_file_again(&self, path: &Path, follows_kernel: bool) {
        let name = path.display().to_string();
        let bytes = match path.exists() && !path.is_file() {
            // A pipe that has been read once would give no routes.
            true => Err(Error::new(&name, "only a regular file can be read again")),
            false => std::fs::read(path).map_err(|error| Error::io(&name, "read it", &error)),
        };
        let outcome = self.change(|routes| {
            let has_lost_neighbours = routes.load_again(&name, &bytes?)?;
            // The file's neighbours have hidden the kernel's.
            if has_lost_neighbours && follows_kernel {
                read_kernel(routes, &mut Mirror::open()?.0)?;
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

/// The old routes stay in force until the new ones are all there. Returns the devices.
pub fn read_kernel(routes: &mut Routes, mirror: &mut Mirror) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    routes.commit()?;
    routes.reload(&[Origin::Local, Origin::Kernel], |routes| {
        let mut outcome = Ok(());
        let mut neighbours = Vec::new();
        let mut selective = None;
        mirror.read_all(|change| match change {
            Change::Neighbour(..) => neighbours.push(change),
            Change::Selective(route) => selective = Some(route),
            route => outcome = outcome.clone().and(routes.follow(route).map(drop)),
        })?;
        routes.selective = selective;
        devices = mirror.devices()?;
        routes.follow_devices(&devices);
        routes.edit().neighbours.retain(|_, neighbour| neighbour.fixed);
        neighbours.into_iter().try_for_each(|change| routes.follow(change).map(drop)).and(outcome)
    })?;
    Ok(devices)
}
