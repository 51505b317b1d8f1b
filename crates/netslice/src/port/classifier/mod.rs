//! The in-kernel classifier, which decides between us and the host.
//!
//! [`rules`] writes it once, as a classic BPF [`program`] with the host's addresses as constants.
//! It becomes a socket filter through [`classic`], which needs no privilege, and an XDP or TCX
//! program through [`extended`]. When the addresses change, it is written again and swapped.

mod classic;
mod extended;
mod host;
mod program;
mod rules;

pub use host::Host;

use super::Intake;
use crate::sys::bpf::{self, Counter, Hook, Link, SocketMap};
use crate::sys::netlink;
use crate::sys::packet::{Instruction, Socket};
use extended::{Access, Target};
use netslice_wire::Mac;
use program::{Program, Verdict};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

/// Which of our frames a packet socket gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listener {
    All,
    /// Those that XDP passed on because the host needs them too.
    Shared,
}

impl Listener {
    /// A filter that lets nothing through.
    pub const DEAF: [Instruction; 1] = [classic::REJECT];

    fn wants(self, verdict: Verdict) -> bool {
        verdict == Verdict::Both || (verdict, self) == (Verdict::Ours, Listener::All)
    }
}

/// A program that the kernel has accepted, but that is not attached yet.
#[derive(Debug)]
pub struct Loaded {
    pub program: OwnedFd,
    hook: Hook,
    passed: Counter,
}

#[derive(Debug)]
pub struct Classifier {
    intake: Intake,
    device: u32,
    program: Program,
    listeners: Vec<(Arc<Socket>, Listener)>,
    sockets: Option<SocketMap>,
    attached: Option<(Link, Loaded)>,
}

impl Classifier {
    pub fn new(intake: &Intake, link: &netlink::Link, host: &Host) -> Self {
        Classifier {
            program: rules::write(intake, host, link.mac),
            intake: intake.clone(),
            device: link.index,
            listeners: Vec::new(),
            sockets: None,
            attached: None,
        }
    }

    /// Whether some frames are for the host and for us.
    pub fn shares(&self) -> bool {
        self.program.can_give(Verdict::Both)
    }

    /// Filters `socket` from now on.
    pub fn filter(&mut self, socket: Arc<Socket>, listener: Listener) -> io::Result<()> {
        socket.set_filter(&classic::lower(&self.program, |verdict| listener.wants(verdict)))?;
        self.listeners.push((socket, listener));
        Ok(())
    }

    /// Hides our frames from the host. Packet sockets see them first.
    pub fn attach_tcx(&mut self) -> io::Result<()> {
        let loaded = self.load(Hook::TcxIngress)?;
        self.attach(loaded).map_err(|(error, _)| error)
    }

    /// Loads the XDP program. Frames of a queue go to the host until it is [steered](Self::steer).
    pub fn load_xdp(&mut self, hook: Hook, queues: u32) -> io::Result<Loaded> {
        self.sockets = Some(SocketMap::new(queues)?);
        self.load(hook)
    }

    fn load(&self, hook: Hook) -> io::Result<Loaded> {
        let passed = Counter::new()?;
        Ok(Loaded { program: self.compile(&self.program, hook, &passed)?, hook, passed })
    }

    /// On failure the program comes back, so that the kernel can be asked for its reason.
    pub fn attach(&mut self, loaded: Loaded) -> Result<(), (io::Error, Loaded)> {
        match Link::attach(&loaded.program, self.device, loaded.hook) {
            Ok(link) => self.attached = Some((link, loaded)),
            Err(error) => return Err((error, loaded)),
        }
        Ok(())
    }

    /// Sends our frames from `queue` to an AF_XDP socket.
    pub fn steer(&self, queue: u32, socket: impl AsFd) -> io::Result<()> {
        self.sockets.as_ref().map_or(Ok(()), |sockets| sockets.insert(queue, socket))
    }

    fn compile(&self, program: &Program, hook: Hook, passed: &Counter) -> io::Result<OwnedFd> {
        let sockets = self.sockets.as_ref().filter(|_| hook != Hook::TcxIngress);
        let load = |access| {
            bpf::load(hook, &extended::lower(program, &Target { sockets, passed, access }))
        };
        match hook {
            // Indexing a packet directly is faster, but the verifier wants CAP_PERFMON for it.
            Hook::Xdp { .. } => load(Access::Direct).or_else(|_| load(Access::Helper)),
            Hook::TcxIngress => load(Access::Helper),
        }
    }

    /// Swaps in a program for the host as it is now.
    pub fn follow(&mut self, host: &Host, mac: Mac) -> io::Result<()> {
        let program = rules::write(&self.intake, host, mac);
        if program == self.program {
            return Ok(());
        }
        if let Some((link, Loaded { hook, passed, .. })) = &self.attached {
            link.replace(self.compile(&program, *hook, passed)?)?;
        }
        self.program = program;
        let mut listeners = std::mem::take(&mut self.listeners).into_iter();
        listeners.try_for_each(|(socket, listener)| self.filter(socket, listener))
    }

    /// Frames that went on to the host.
    pub fn passed(&self) -> Option<u64> {
        self.attached.as_ref()?.1.passed.read().ok()
    }
}
