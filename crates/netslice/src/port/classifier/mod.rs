//! The in-kernel classifier, which decides between us and the host.
//!
//! [`rules`] writes it once, as a classic BPF [`program`] with the user's [`filter`]s inside. It
//! becomes an XDP, TCX or socket program through [`extended`], or a socket filter that needs no
//! privilege through [`classic`]. Addresses are not in the program but in [`tables`], which
//! [`lookups`] keeps current. The code for offloaded [`flows`] follows the classifier's in the same programs.

mod classic;
mod ebpf;
mod egress;
mod extended;
mod filter;
mod flows;
mod host;
mod interpret;
mod lookups;
mod program;
mod rules;
mod tables;

pub use extended::{Change, Extras, STAMP_CHECK, STAMP_LEN, Take};
pub use filter::Filter;
pub use flows::{PortFlows, Site};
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
    /// Where its code for offloaded flows runs, or why it has none although that was wanted.
    site: Option<Result<Site, String>>,
}

/// The classifier of one device. Dropping it detaches its programs.
#[derive(Debug)]
pub struct Classifier {
    device: u32,
    lookups: Arc<Lookups>,
    /// The first is the one that frames meet first.
    attached: Vec<(BpfLink, Loaded)>,
    /// The flows that its programs are to handle, or why they cannot.
    flows: Option<Result<PortFlows, String>>,
}

impl Classifier {
    pub fn new(intake: &Intake, link: &netlink::Link, host: &Host) -> Self {
        let lookups = Lookups::new(intake, rules::write(intake), link, host);
        Classifier { device: link.index, lookups, attached: Vec::new(), flows: None }
    }

    /// Has the programs that are loaded from now on handle offloaded flows.
    pub fn with_flows(self, flows: Option<PortFlows>) -> Self {
        Classifier { flows: flows.map(Ok), ..self }
    }

    /// `None` if no flows were to be handled. The error says why a program cannot do that.
    pub fn flows(&self) -> Option<Result<&PortFlows, &str>> {
        Some(self.flows.as_ref()?.as_ref().map_err(String::as_str))
    }

    /// Notes why no flows can be offloaded. The code that is loaded already then finds none.
    pub fn give_up_flows(&mut self, reason: impl Into<String>) {
        if let Some(flows @ Ok(_)) = &mut self.flows {
            *flows = Err(reason.into());
        }
    }

    /// The ring of queue 0, if the attached XDP program handles flows.
    pub fn first_ring(&self) -> Option<u32> {
        match self.attached.first()? {
            (_, Loaded { site: Some(Ok(Site::Xdp { first_ring })), .. }) => Some(*first_ring),
            _ => None,
        }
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
        let mut classifier =
            Classifier { device: link.index, lookups, attached: Vec::new(), flows: None };
        classifier.attach_tcx(spec, Hook::TcxEgress, Take::Change(change))?;
        Ok(classifier)
    }

    /// Filters `socket` from now on, with the code for flows if it has a `site`. Its reader must apply
    /// the recheck, if there is one.
    pub fn filter(
        &mut self,
        socket: Arc<Socket>,
        site: Option<Site>,
    ) -> io::Result<Option<Recheck>> {
        if let (Some(Ok(flows)), Some(site)) = (self.flows(), site) {
            match self.lookups.filter(Arc::clone(&socket), Some((flows, site))) {
                Ok(recheck) => return Ok(recheck),
                Err(error) => self.give_up_flows(refusal("socket filter", &error)),
            }
        }
        self.lookups.filter(socket, None)
    }

    pub fn attach_tcx(&mut self, spec: &PortSpec, hook: Hook, take: Take) -> crate::Result<()> {
        let attached = self
            .load(hook, take, |_| Ok(Site::Tcx))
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
        let site = |flows: &PortFlows| {
            Ok(Site::Xdp { first_ring: flows.table.add_rings(queues as usize)? })
        };
        let load = |extras| {
            self.load(hook, Take::Socket { sockets: SocketMap::new(queues)?, extras }, site)
        };
        let with_extras = wanted.best_first().find_map(|extras| load(extras).ok());
        with_extras.map_or_else(|| load(Extras::default()), Ok)
    }

    /// Loads a program with the code for flows if that is wanted and the kernel takes it, and otherwise without.
    fn load(
        &self,
        hook: Hook,
        take: Take,
        site: impl Fn(&PortFlows) -> io::Result<Site>,
    ) -> io::Result<Loaded> {
        let passed = Counter::new()?;
        let with_flows = self.flows().and_then(Result::ok).map(|flows| {
            let site = site(flows)?;
            Ok((self.compile(hook, &take, &passed, Some((flows, site)))?, site))
        });
        let (program, site) = match with_flows {
            Some(Ok((program, site))) => (program, Some(Ok(site))),
            refused => {
                let reason = refused.and_then(Result::err).map(|it| Err(refusal("program", &it)));
                (self.compile(hook, &take, &passed, None)?, reason)
            }
        };
        Ok(Loaded { program, hook, take, passed, site })
    }

    /// On failure the program comes back, so that the kernel can be asked for its reason.
    pub fn attach(&mut self, loaded: Loaded) -> Result<(), (io::Error, Loaded)> {
        match BpfLink::attach(&loaded.program, self.device, loaded.hook) {
            Ok(link) => {
                if let Some(Err(reason)) = &loaded.site {
                    self.give_up_flows(reason);
                }
                self.attached.push((link, loaded));
            }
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

    fn compile(
        &self,
        hook: Hook,
        take: &Take,
        passed: &Counter,
        flows: Option<(&PortFlows, Site)>,
    ) -> io::Result<OwnedFd> {
        let map = self.lookups.map()?;
        let has_filters = self.lookups.intake.has_filters();
        let load = |access| {
            let target = Target::Device { hook, take, passed, access, leaves_tagged: has_filters };
            let bound_to = take.extras().calls_driver().then_some(self.device);
            bpf::load(hook, bound_to, &extended::lower(&self.lookups.program, &map, &target, flows))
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

fn refusal(what: &str, error: &io::Error) -> String {
    format!("this kernel refuses the {what} for it: {}", crate::base::error::describe(error))
}
