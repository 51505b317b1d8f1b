//! The thread that follows the host's addresses and the state of our links, and answers `doctor`.

use super::{Host, Port};
use crate::base::error::OrExplain;
use crate::sys::netlink::{Changes, Netlink};
use crate::sys::{errno, waker::Waker};
use crate::{Error, Result};
use rustix::event::{PollFd, PollFlags, poll};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::Arc;
use std::thread::JoinHandle;

/// Starts the name of an abstract socket, `netslice/missed/DEVICE/PID/N`, that tells `doctor` what
/// a port's rings have missed. The kernel shows that to no other process.
pub const GAUGE_PREFIX: &str = "netslice/missed/";

fn listen(port: &Port) -> Option<UnixListener> {
    let device = port.device.as_ref().filter(|_| !port.missed_counters.is_empty())?.link.index;
    let bind = |n| {
        let name = format!("{GAUGE_PREFIX}{device}/{}/{n}", std::process::id());
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()
    };
    (0..64).find_map(bind).filter(|listener| listener.set_nonblocking(true).is_ok())
}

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
        let missed_counters: Vec<_> = ports
            .iter()
            .enumerate()
            .filter_map(|(index, port)| Some((listen(port)?, index)))
            .collect();
        let watch = move || {
            loop {
                let reserved = || ports.iter().flat_map(|port| &port.reservation.0);
                let listening =
                    missed_counters.iter().map(|(listener, _)| listener).chain(reserved());
                let listening = listening.map(AsFd::as_fd);
                let descriptors = [quitting.as_fd(), changes.as_fd()].into_iter().chain(listening);
                let mut events: Vec<_> =
                    descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
                if poll(&mut events, None).is_ok() && !events[0].revents().is_empty() {
                    return;
                }
                // Whoever connects to a reservation only wants to know who holds it.
                reserved().for_each(|listener| drop(listener.accept()));
                for (listener, port) in &missed_counters {
                    if let Ok((mut asker, _)) = listener.accept() {
                        let _ = writeln!(
                            asker,
                            "{}",
                            ports[*port].missed_counters.iter().map(|gauge| gauge()).sum::<u64>()
                        );
                    }
                }
                if events[1].revents().is_empty() {
                    continue;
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
    // The way to an address on one of our TAPs leads through us.
    let taps = ports.iter().filter_map(|port| Some(port.tap.as_ref()?.link.index));
    let host = taps.fold(Host::read(netlink)?, Host::without);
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
        for classifier in &port.classifiers {
            classifier.follow(&host, &link)?;
        }
    }
    Ok(changed)
}
