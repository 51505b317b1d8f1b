//! The thread that follows the host's addresses and the state of our links.

use super::{Host, Port};
use crate::error::OrExplain;
use crate::sys::netlink::{Changes, Netlink};
use crate::sys::{errno, waker::Waker};
use crate::{Error, Result};
use rustix::event::{PollFd, PollFlags, poll};
use std::sync::Arc;
use std::thread::JoinHandle;

/// Stops when dropped.
#[derive(Debug)]
pub struct Monitor {
    quit: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
}

impl Monitor {
    /// `changes` must be older than the ports, so that nothing falls between them. `report` hears
    /// of each change to a link, and of the failure that ends the run.
    pub fn spawn(
        ports: Arc<[Port]>,
        changes: Changes,
        report: impl Fn(Result<()>) + Send + 'static,
    ) -> Result<Self> {
        let mut netlink = Netlink::open().or_explain("netlink", "open a socket")?;
        let quit = Arc::new(Waker::new().or_explain("netslice", "create an eventfd")?);
        let quitting = Arc::clone(&quit);
        let watch = move || {
            loop {
                let mut events =
                    [PollFd::new(&quitting, PollFlags::IN), PollFd::new(&changes, PollFlags::IN)];
                if poll(&mut events, None).is_ok() && !events[0].revents().is_empty() {
                    return;
                }
                changes.clear();
                match follow(&ports, &mut netlink) {
                    Ok(true) => report(Ok(())),
                    Ok(false) => {}
                    Err(error) => return report(Err(error)),
                }
            }
        };
        let thread = std::thread::Builder::new().name("monitor".into()).spawn(watch);
        Ok(Monitor { quit, thread: Some(thread.or_explain("netslice", "start a thread")?) })
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.quit.wake();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Brings the ports up to date, and returns whether the state of a link changed.
fn follow(ports: &[Port], netlink: &mut Netlink) -> Result<bool> {
    let host = Host::read(netlink)?;
    let mut changed = false;
    for (port, device) in ports.iter().filter_map(|port| Some((port, port.device.as_ref()?))) {
        let name = &port.info.port;
        let link = match netlink.link(device.link.index) {
            Err(error) if errno(&error) == libc::ENODEV => {
                return Err(Error::new(name, format!("the device {} is gone", device.link.name))
                    .fix("start again once it is back"));
            }
            link => link.or_explain(name, "read the state of the link")?,
        };
        changed |= port.state.follow(&link);
        if let Some(classifier) = &mut *port.classifier() {
            classifier.follow(&host, link.mac).or_explain(name, "follow the host's addresses")?;
        }
    }
    Ok(changed)
}
