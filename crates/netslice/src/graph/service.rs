//! What the stages of a graph share, and what works beside them.

use crate::files::FileUse;
use crate::{Options, PortSpec, Result};
use std::any::Any;
use std::fmt;

/// What several stages share, such as a detector's rules, with the work that it does off the data
/// path, such as writing a log. See [`Registry::service`](super::Registry::service).
pub trait Service: Any + Send {
    /// Called once a graph's file has been read, with the types of the stages that use it. Refuses a
    /// graph that lacks one, and returns the ports that it adds, each with its name.
    fn complete(&mut self, _stages: &[String]) -> Result<Vec<(String, PortSpec)>> {
        Ok(Vec::new())
    }

    /// A port that a graph's file need not name, because it always goes on the same side of the same
    /// type of stage. The result has that type, the side and the port.
    #[doc(hidden)]
    fn implied_port(&self) -> Option<(&'static str, usize, PortSpec)> {
        None
    }

    /// The files that it reads and writes. A graph is refused if an output is also another file of the run.
    fn files(&self) -> Vec<FileUse> {
        Vec::new()
    }

    /// Whether [`start`](Self::start) changes the host's routes, firewall or devices. A
    /// [`Harness`](crate::Harness) refuses a graph with such a service.
    fn configures_host(&self) -> bool {
        false
    }

    /// Called in place of [`start`](Self::start) for a graph that is only checked. Refuses what a
    /// start would, and changes nothing.
    fn check(&mut self, _options: &Options) -> Result<()> {
        Ok(())
    }

    /// Called before any stage is made or port is opened, and not for a graph that is only checked.
    fn start(&mut self, _options: &Options) -> Result<()> {
        Ok(())
    }

    /// Called after the last frame, if it has started. An error is the run's failure.
    fn stop(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The services of a graph, by name. Those that have started are stopped when this is dropped.
#[derive(Default)]
pub(crate) struct Services {
    pub all: Vec<(String, Box<dyn Service>)>,
    started: usize,
}

impl Services {
    pub fn start(&mut self, options: &Options) -> Result<()> {
        for (_, service) in &mut self.all {
            service.start(options)?;
            self.started += 1;
        }
        Ok(())
    }

    /// Stops them all, and returns the first error.
    pub fn stop(&mut self) -> Result<()> {
        let started = &mut self.all[..std::mem::take(&mut self.started)];
        let outcomes: Vec<_> = started.iter_mut().rev().map(|(_, one)| one.stop()).collect();
        outcomes.into_iter().collect()
    }

    pub fn of_type<T: Service>(&self) -> impl Iterator<Item = (usize, &str, &T)> {
        self.all.iter().enumerate().filter_map(|(index, (name, one))| {
            Some((index, name.as_str(), (&**one as &dyn Any).downcast_ref()?))
        })
    }
}

impl Drop for Services {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

impl fmt::Debug for Services {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_list().entries(self.all.iter().map(|(name, _)| name)).finish()
    }
}
