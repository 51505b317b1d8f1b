//! The in-kernel classifier, which decides between us and the host.
//!
//! [`rules`] writes it once, as a classic BPF [`program`] with the user's [`filter`]s inside. It
//! becomes an XDP, TCX or socket program through [`extended`], or a socket filter that needs no
//! privilege through [`classic`]. Addresses are not in the program but in [`tables`], which
//! [`lookups`] keeps current.

mod classic;
mod ebpf;
mod egress;
mod extended;
mod filter;
mod host;
mod interpret;
mod lookups;
mod program;
mod rules;
mod tables;

pub use extended::{Change, Extras, STAMP_CHECK, STAMP_LEN, Take};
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
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// Marks a frame that we send on a device whose host side we also hold.
pub const FROM_US: u32 = 0x6e73_6c01;
/// Marks a frame that we hand to the host. Both marks are cleared before the stack sees them.
const TO_HOST: u32 = 0x6e73_6c02;

/// A socket filter that lets nothing through.
pub const REJECT_ALL: [Instruction; 1] = [classic::REJECT];

/// A program that the kernel has accepted, but that is not attached yet.
#[derive(Debug)]
pub struct Loaded {
    pub program: OwnedFd,
    hook: Hook,
    take: Take,
    passed: Counter,
}

/// The classifier of one device. Dropping it detaches its programs.
#[derive(Debug)]
pub struct Classifier {
    device: u32,
    lookups: Arc<Lookups>,
    /// The first is the one that frames meet first.
    attached: Vec<(BpfLink, Loaded)>,
}

impl Classifier {
    pub fn new(intake: &Intake, link: &netlink::Link, host: &Host) -> Self {
        let lookups = Lookups::new(intake, rules::write(intake), link, host);
        Classifier { device: link.index, lookups, attached: Vec::new() }
    }

    /// Attaches a TCX program that changes some of the frames which leave by `link`.
    pub fn for_egress(
        spec: &PortSpec,
        link: &netlink::Link,
        change: Change,
    ) -> crate::Result<Self> {
        let program = match change {
            Change::SetRouterFlag => egress::advertisements(),
            Change::SetFlowHash => egress::tagged_flows(),
        };
        let lookups = Lookups::new(&Intake::nothing(), program, link, &Host::default());
        let mut classifier = Classifier { device: link.index, lookups, attached: Vec::new() };
        classifier.attach_tcx(spec, Hook::TcxEgress, Take::Change(change))?;
        Ok(classifier)
    }

    /// Filters `socket` from now on. Its reader must apply the recheck, if there is one.
    pub fn filter(&self, socket: Arc<Socket>) -> io::Result<Option<Recheck>> {
        self.lookups.filter(socket)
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

    /// Loads the XDP program, with as many of the `wanted` extras as the kernel allows. The frames of
    /// a queue go on into the stack until it has a [socket](Self::sockets).
    pub fn load_xdp(&self, hook: Hook, queues: u32, wanted: Extras) -> io::Result<Loaded> {
        let load =
            |extras| self.load(hook, Take::Socket { sockets: SocketMap::new(queues)?, extras });
        let with_extras = wanted.best_first().find_map(|extras| load(extras).ok());
        with_extras.map_or_else(|| load(Extras::default()), Ok)
    }

    fn load(&self, hook: Hook, take: Take) -> io::Result<Loaded> {
        let passed = Counter::new()?;
        Ok(Loaded { program: self.compile(hook, &take, &passed)?, hook, take, passed })
    }

    /// On failure the program comes back, so that the kernel can be asked for its reason.
    pub fn attach(&mut self, loaded: Loaded) -> Result<(), (io::Error, Loaded)> {
        match BpfLink::attach(&loaded.program, self.device, loaded.hook) {
            Ok(link) => self.attached.push((link, loaded)),
            Err(error) => return Err((error, loaded)),
        }
        Ok(())
    }

    /// The map from which the XDP program takes each queue's socket, if it is attached.
    pub fn sockets(&self) -> Option<&SocketMap> {
        match self.attached.first()? {
            (_, Loaded { take: Take::Socket { sockets, .. }, .. }) => Some(sockets),
            _ => None,
        }
    }

    /// What the attached XDP program does besides classifying.
    pub fn extras(&self) -> Extras {
        self.attached.first().map_or(Extras::default(), |(_, loaded)| loaded.take.extras())
    }

    fn compile(&self, hook: Hook, take: &Take, passed: &Counter) -> io::Result<OwnedFd> {
        let map = self.lookups.map()?;
        let has_filters = self.lookups.intake.has_filters();
        let load = |access| {
            let target = Target::Device { hook, take, passed, access, leaves_tagged: has_filters };
            let bound_to = take.extras().calls_driver().then_some(self.device);
            bpf::load(hook, bound_to, &extended::lower(&self.lookups.program, &map, &target))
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
        let (_, loaded) = self.attached.first()?;
        loaded.passed.read().ok()
    }
}
