//! What a C program declares of a stage: `struct netslice_stage`, with its claims and commands.

use crate::boundary::*;
use crate::loan::View;
use crate::names::intern;
use crate::offload::CReport;
use crate::ports::{self, ROUTING};
use crate::stage::CallContext;
use netslice::port::{Claim, Intake};
use netslice::wire::{Prefix, protocol};
use netslice::{Error, Frame, Needs, Replication};
use netslice_apps::router::Routing;
use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::mem::{MaybeUninit, offset_of};

pub const BY_FLOW: c_uint = 8;
const SINGLE: c_uint = 16;
pub const OFFLOAD: c_uint = 32;
const ONLY_CLAIMS: c_uint = 64;

/// A `void *` that belongs to the C program.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Opaque(pub *mut c_void);

// SAFETY: the pointer is only handed back to C, and the header says on which threads.
unsafe impl Send for Opaque {}
// SAFETY: Rust never dereferences the pointer.
unsafe impl Sync for Opaque {}

/// `struct netslice_stage`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Callbacks {
    size: usize,
    pub flags: c_uint,
    pub user: Opaque,
    pub create: Option<extern "C" fn(Opaque, *mut CallContext, c_uint) -> Opaque>,
    pub process: Option<extern "C" fn(Opaque, *mut CallContext, *mut View, usize)>,
    pub timer: Option<extern "C" fn(Opaque, *mut CallContext)>,
    pub destroy: Option<extern "C" fn(Opaque)>,
    classify: Option<extern "C" fn(Opaque, *const u8, usize) -> u32>,
    pub destroy_bucket: Option<extern "C" fn(Opaque, Opaque)>,
    pub offloaded: Option<extern "C" fn(Opaque, *mut CallContext, &CReport)>,
    /// These two arrays are read only while the stage is declared.
    claims: Opaque,
    claim_count: usize,
    commands: Opaque,
    command_count: usize,
    pub command:
        Option<extern "C" fn(Opaque, *mut CallContext, usize, *const *const c_char) -> c_int>,
}

impl Callbacks {
    /// # Safety
    /// `given` is NULL, or has as many bytes as its first field says.
    unsafe fn read(given: *const Self) -> Outcome<Self> {
        // SAFETY: the caller vouches for the first field, and `array` refuses NULL.
        let size = unsafe { array(given.cast::<usize>(), 1) }?[0];
        // A program that was built with an earlier header has a struct that ends sooner.
        let is_known = [size_of::<Self>(), offset_of!(Self, offloaded), offset_of!(Self, claims)]
            .contains(&size);
        require(is_known, "`size` is not that of this library's netslice_stage")?;
        let mut whole = MaybeUninit::<Self>::zeroed();
        // SAFETY: `size` bytes are there, and zeros are valid for the callbacks that they leave out.
        let own @ Callbacks { flags, .. } = unsafe {
            whole.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(given.cast(), size);
            whole.assume_init()
        };
        require(own.process.is_some(), "a stage needs `process`")?;
        require(own.destroy.is_none() || own.create.is_some(), "`destroy` needs `create`")?;
        let is_known = [0, BY_FLOW, SINGLE].contains(&(flags & !(ROUTING | OFFLOAD | ONLY_CLAIMS)));
        require(is_known, "those flags are unknown, or exclude each other")?;
        require(
            own.classify.is_none() || flags & BY_FLOW != 0,
            "`classify` needs NETSLICE_BY_FLOW",
        )?;
        require(
            own.command.is_some() == (own.command_count > 0),
            "`commands` and `command` need each other",
        )?;
        Ok(own)
    }

    #[inline]
    pub fn key(&self, frame: &mut Frame) -> u32 {
        match self.classify {
            Some(classify) => classify(self.user, frame.as_ptr(), frame.len()),
            None => frame.flow_hash(),
        }
    }
}

/// `struct netslice_claim`.
#[repr(C)]
struct CClaim {
    protocol: u8,
    first_port: u16,
    last_port: u16,
    to: Text,
}

impl CClaim {
    fn read(&self) -> Outcome<Claim> {
        let ports = self.first_port..=self.last_port;
        let claim = match self.protocol {
            protocol if ports == (0..=0) => Claim::protocol(protocol),
            _ if ports.is_empty() => {
                return Err(Failure::Misuse("a claim's last port is below its first"));
            }
            protocol::TCP => Claim::tcp(ports),
            protocol::UDP => Claim::udp(ports),
            _ => return Err(Failure::Misuse("only claims of TCP and UDP have ports")),
        };
        let Some(to) = self.to.optional()? else { return Ok(claim) };
        let prefix: Prefix =
            to.parse().map_err(|error| Error::new(format!("the claim to `{to}`"), error))?;
        Ok(claim.to(&[prefix]))
    }
}

/// `struct netslice_command`.
#[repr(C)]
struct CCommand {
    usage: Text,
    help: Text,
    once: c_int,
}

/// All that the replicas of a stage are made from.
#[derive(Clone)]
pub struct Declared {
    pub callbacks: Callbacks,
    pub needs: Needs,
    pub routing: Routing,
    /// The keys of its section in a graph's file, with their values.
    pub settings: Vec<(String, CString)>,
}

impl Declared {
    /// # Safety
    /// `given` is NULL or a `struct netslice_stage`, with arrays that are as long as it says.
    pub unsafe fn read(given: *const Callbacks) -> Outcome<Self> {
        // SAFETY: the caller vouches for the struct.
        let callbacks = unsafe { Callbacks::read(given) }?;
        // SAFETY: and for its arrays.
        let (claims, commands): (&[CClaim], &[CCommand]) = unsafe {
            (
                array(callbacks.claims.0.cast(), callbacks.claim_count)?,
                array(callbacks.commands.0.cast(), callbacks.command_count)?,
            )
        };
        let flags = callbacks.flags;
        let mut needs = match flags & (BY_FLOW | SINGLE) {
            BY_FLOW => ports::needs(flags).by_flow_with(move |frame| callbacks.key(frame)),
            SINGLE => ports::needs(flags).replication(Replication::Never),
            _ => ports::needs(flags),
        };
        if flags & OFFLOAD != 0 {
            needs = needs.flow_offload();
        }
        if flags & ONLY_CLAIMS != 0 || !claims.is_empty() {
            let mut intake = if flags & ONLY_CLAIMS != 0 {
                Intake::only_claims().and_nothing_else()
            } else {
                needs.common_intake().clone()
            };
            for claim in claims {
                intake = intake.claim(claim.read()?);
            }
            needs = needs.intake(intake);
        }
        for command in commands {
            let usage = intern(command.usage.get()?)?;
            require(
                usage.starts_with(char::is_lowercase),
                "a command's usage starts in lower case",
            )?;
            let help = intern(command.help.get()?)?;
            needs = if command.once == 0 {
                needs.command(usage, help)
            } else {
                needs.shared_command(usage, help)
            };
        }
        Ok(Declared { callbacks, needs, routing: ports::routing(), settings: Vec::new() })
    }
}
