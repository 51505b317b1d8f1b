//! The in-kernel classifier, which decides between us and the host.
//!
//! [`rules`] writes it once, as a classic BPF [`program`] with the user's [`filter`]s inside. It
//! becomes an XDP, TCX or socket program through [`extended`], or a socket filter that needs no
//! privilege through [`classic`]. Addresses are not in the program but in [`tables`], which
//! [`lookups`] keeps current.

mod classic;
mod ebpf;
mod extended;
mod filter;
mod host;
mod interpret;
mod lookups;
mod program;
mod rules;
mod tables;

pub use extended::{STAMP_CHECK, Take};
pub use filter::Filter;
pub use host::Host;
pub use lookups::Recheck;

use super::{Intake, PortSpec};
use crate::sys::bpf::{self, BpfLink, Counter, Hook, SocketMap};
use crate::sys::packet::{Instruction, Socket};
use crate::sys::{errno, netlink};
use crate::{Error, ErrorKind};
use extended::{Access, Target};
use lookups::Lookups;
use program::Verdict;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

/// Marks a frame that we send on a device whose host side we also hold.
pub const FROM_US: u32 = 0x6e73_6c01;
/// Marks a frame that we hand to the host. Both marks are cleared before the stack sees them.
const TO_HOST: u32 = 0x6e73_6c02;

/// Which of our frames a packet socket receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listener {
    All,
    /// Only the frames that XDP passed on because the host needs them too.
    Shared,
}

impl Listener {
    /// A filter that lets nothing through.
    pub const REJECT_ALL: [Instruction; 1] = [classic::REJECT];

    fn wants(self, verdict: Verdict) -> bool {
        verdict == Verdict::Both || (verdict == Verdict::Ours && self == Listener::All)
    }
}

/// A program that the kernel has accepted, but that is not attached yet.
#[derive(Debug)]
pub struct Loaded {
    pub program: OwnedFd,
    hook: Hook,
    take: Take,
    passed: Counter,
}

/// The classifier of one device. Dropping it detaches its program.
#[derive(Debug)]
pub struct Classifier {
    device: u32,
    lookups: Arc<Lookups>,
    attached: Option<(BpfLink, Loaded)>,
}

impl Classifier {
    pub fn new(intake: &Intake, link: &netlink::Link, host: &Host) -> Self {
        let lookups = Lookups::new(intake, rules::write(intake), link, host);
        Classifier { device: link.index, lookups, attached: None }
    }

    /// A classifier that picks the host's neighbour advertisements, for [`Take::SetRouterFlag`].
    pub fn of_advertisements(link: &netlink::Link) -> Self {
        let lookups =
            Lookups::new(&Intake::nothing(), rules::advertisements(), link, &Host::default());
        Classifier { device: link.index, lookups, attached: None }
    }

    /// Whether some frames are for the host and for us.
    pub fn shares(&self) -> bool {
        self.lookups.program.can_give(Verdict::Both)
    }

    /// Filters `socket` from now on. Its reader must apply the recheck, if there is one.
    pub fn filter(&self, socket: Arc<Socket>, listener: Listener) -> io::Result<Option<Recheck>> {
        self.lookups.filter(socket, listener)
    }

    pub fn attach_tcx(&mut self, spec: &PortSpec, hook: Hook, take: Take) -> crate::Result<()> {
        let attached = self
            .load(hook, take)
            .and_then(|loaded| self.attach(loaded).map_err(|(error, _)| error));
        attached.map_err(|error| match errno(&error) {
            libc::EPERM | libc::EACCES => {
                Error::new(spec, "a TCX program needs CAP_BPF and CAP_NET_ADMIN")
                    .with_kind(ErrorKind::PermissionDenied)
            }
            libc::EINVAL => {
                Error::new(spec, "a TCX program needs Linux 6.6").with_kind(ErrorKind::Unsupported)
            }
            _ => Error::io(spec, "attach a TCX program", &error),
        })
    }

    /// Loads the XDP program. Frames of a queue go to the host until it is [steered](Self::steer).
    pub fn load_xdp(&self, hook: Hook, queues: u32, stamps: bool) -> io::Result<Loaded> {
        let load =
            |stamps| self.load(hook, Take::Socket { sockets: SocketMap::new(queues)?, stamps });
        load(stamps).or_else(|error| if stamps { load(false) } else { Err(error) })
    }

    fn load(&self, hook: Hook, take: Take) -> io::Result<Loaded> {
        let passed = Counter::new()?;
        Ok(Loaded { program: self.compile(hook, &take, &passed)?, hook, take, passed })
    }

    /// On failure the program comes back, so that the kernel can be asked for its reason.
    pub fn attach(&mut self, loaded: Loaded) -> Result<(), (io::Error, Loaded)> {
        match BpfLink::attach(&loaded.program, self.device, loaded.hook) {
            Ok(link) => self.attached = Some((link, loaded)),
            Err(error) => return Err((error, loaded)),
        }
        Ok(())
    }

    /// Sends our frames from `queue` to an AF_XDP socket.
    pub fn steer(&self, queue: u32, socket: impl AsFd) -> io::Result<()> {
        match &self.attached {
            Some((_, Loaded { take: Take::Socket { sockets, .. }, .. })) => {
                sockets.insert(queue, socket)
            }
            _ => Ok(()),
        }
    }

    /// Whether the XDP program writes the time in front of each frame.
    pub fn stamps(&self) -> bool {
        matches!(&self.attached, Some((_, Loaded { take: Take::Socket { stamps: true, .. }, .. })))
    }

    fn compile(&self, hook: Hook, take: &Take, passed: &Counter) -> io::Result<OwnedFd> {
        let map = self.lookups.map()?;
        let has_filters = self.lookups.intake.has_filters();
        let load = |access| {
            let target = Target::Device { hook, take, passed, access, leaves_tagged: has_filters };
            bpf::load(hook, &extended::lower(&self.lookups.program, &map, &target))
        };
        match hook {
            // Only the helper reaches past a frame's first buffer, where a filter may look.
            Hook::Xdp { multi_buffer: true, .. } if has_filters => load(Access::Helper),
            // Indexing a packet directly is faster, but the verifier wants CAP_PERFMON for it.
            Hook::Xdp { .. } => load(Access::Direct).or_else(|_| load(Access::Helper)),
            Hook::TcxIngress | Hook::TcxEgress => load(Access::Helper),
        }
    }

    /// Updates the tables for the host's current addresses.
    pub fn follow(&self, host: &Host, device: &netlink::Link) -> crate::Result<()> {
        self.lookups.follow(host, device)
    }

    /// How many frames the program has left to the host, if it is attached.
    pub fn passed(&self) -> Option<u64> {
        let (_, loaded) = self.attached.as_ref()?;
        loaded.passed.read().ok()
    }
}
