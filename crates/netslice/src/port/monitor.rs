//! The thread that follows the host's addresses and the state of our links, and answers `doctor`.

use super::{Host, Port};
use crate::base::error::OrExplain;
use crate::sys::netlink::{Changes, Netlink};
use crate::sys::{errno, waker::Waker};
use crate::{Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, poll};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::Arc;
use std::thread::JoinHandle;

/// The prefix of the abstract socket `netslice/missed/DEVICE/PID/N`, which tells `doctor` how many
/// frames a port's RX rings have missed. The kernel shows that to no other process.
pub const GAUGE_PREFIX: &str = "netslice/missed/";

/// Binds the socket for `doctor`, if the port has a device and counts missed frames.
fn listen(port: &Port) -> Option<UnixListener> {
    if port.missed_counters.is_empty() {
        return None;
    }
    let device = port.device.as_ref()?.link.index;
    let bind = |n| {
        let name = format!("{GAUGE_PREFIX}{device}/{}/{n}", std::process::id());
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()
    };
    (0..64).find_map(bind).filter(|listener| listener.set_nonblocking(true).is_ok())
}

/// Sends the port's count of missed frames to a client, if one is waiting.
fn tell_missed(listener: &UnixListener, port: &Port) {
    if let Ok((mut client, _)) = listener.accept() {
        let missed: u64 = port.missed_counters.iter().map(|counter| counter()).sum();
        let _ = writeln!(client, "{missed}");
    }
}

/// The handle of the monitor thread. Dropping it stops the thread.
#[derive(Debug)]
pub struct Monitor {
    quit: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
}

impl Monitor {
    /// Brings the ports up to date, after a time without a thread.
    pub fn catch_up(ports: &[Port]) -> Result<()> {
        follow(ports, &mut Netlink::open().or_explain("netlink", "open a socket")?).map(drop)
    }

    /// Starts the thread. `changes` must have been subscribed before the ports were opened, so that
    /// no change is lost. `report` is called for each change to a link, and for the failure that
    /// ends the run.
    pub fn spawn(
        ports: Arc<[Port]>,
        changes: Changes,
        report: impl Fn(Result<()>) + Send + 'static,
    ) -> Result<Self> {
        let mut netlink = Netlink::open().or_explain("netlink", "open a socket")?;
        let quit = Arc::new(Waker::new().or_explain("netslice", "create an eventfd")?);
        let quitting = Arc::clone(&quit);
        let gauges: Vec<_> = ports
            .iter()
            .enumerate()
            .filter_map(|(index, port)| Some((listen(port)?, index)))
            .collect();
        let watch = move || {
            loop {
                let reservations = ports.iter().flat_map(|port| &port.reservation.sockets);
                let mut descriptors = vec![quitting.as_fd(), changes.as_fd()];
                descriptors.extend(gauges.iter().map(|(listener, _)| listener.as_fd()));
                descriptors.extend(reservations.clone().map(AsFd::as_fd));
                let mut events: Vec<_> = descriptors
                    .into_iter()
                    .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                    .collect();
                if poll(&mut events, None).is_ok() && !events[0].revents().is_empty() {
                    return;
                }
                // A client of a reservation wants only our credentials, which connecting gave it.
                for listener in reservations {
                    let _ = listener.accept();
                }
                for (listener, port) in &gauges {
                    tell_missed(listener, &ports[*port]);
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
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// Brings the ports up to date, and returns whether the state of a link changed.
fn follow(ports: &[Port], netlink: &mut Netlink) -> Result<bool> {
    // An address on one of our TAPs is reached through the stage, so it does not count as the
    // host's.
    let taps = ports.iter().filter_map(|port| Some(port.tap.as_ref()?.link.index));
    let host = taps.fold(Host::read(netlink)?, Host::without);
    let mut changed = false;
    for (port, device) in ports.iter().filter_map(|port| Some((port, port.device.as_ref()?))) {
        let name = &port.info.port;
        let link = match netlink.link(device.link.index) {
            Err(error) if errno(&error) == libc::ENODEV => {
                return Err(Error::new(name, format!("the device {} is gone", device.link.name))
                    .with_kind(ErrorKind::NotFound)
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
