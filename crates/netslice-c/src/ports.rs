//! `netslice_ports`.

use crate::boundary::*;
use crate::loan::MAX_PORTS;
use netslice::port::{Intake, PortInfo};
use netslice::{Error, Needs, Offloads, Options, PortSpec, guest};
use netslice_apps::router::{Forwarder, Routing};
use std::ffi::{CString, c_char, c_int, c_uint};
use std::sync::Mutex;

const WATCH: c_uint = 1;
const SEND_ONLY: c_uint = 2;
pub const ROUTING: c_uint = 4;

/// A C program routes packets as the host's own, so the host's policy for transit traffic does not
/// apply.
pub fn routing() -> Routing {
    Routing::new().ignore_host_policy(true)
}

pub struct Ports {
    /// Several threads may take their slices at once, so unlike other handles' locks this one is
    /// waited for.
    pub open: Mutex<netslice::Ports>,
    pub routing: Option<Routing>,
    description: CString,
}

pub fn needs(flags: c_uint) -> Needs {
    if flags & ROUTING == 0 { Needs::new() } else { Forwarder::needs().offloads(Offloads::None) }
}

fn describe(port: &PortInfo) -> String {
    let notes: String = port.notes.iter().map(|note| format!("; {note}")).collect();
    format!("{}: {}, {}, {} queues{notes}\n", port.port, port.backend, port.mode, port.queues)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_ports_open(
    out: Out<Handle<Ports>>,
    names: *const Text,
    count: usize,
    options: Text,
    flags: c_uint,
) -> c_int {
    let mut slices = 0;
    let open = || {
        let intake = match flags & !ROUTING {
            0 => Intake::transit(),
            WATCH => Intake::copies(),
            SEND_ONLY => Intake::nothing(),
            _ => return Err(Failure::Misuse("those flags are unknown, or exclude each other")),
        };
        require((1..=MAX_PORTS).contains(&count), "name 1 to 60 ports")?;
        // SAFETY: the header asks for `count` names.
        let names = unsafe { array(names, count) }?.iter();
        let specs =
            names.map(|name| Ok(name.get()?.parse()?)).collect::<Outcome<Vec<PortSpec>>>()?;
        let options: Options = options.flags()?;
        if options.count.is_some() || options.duration.is_some() || !options.mapping.is_empty() {
            return Err(Error::new(
                "the options",
                "--count, --duration and --mapping are for graphs",
            )
            .into());
        }
        let needs = needs(flags).intake(intake);
        netslice::cli::start_log(true);
        let open = guest::without_signals(|| netslice::Ports::open(&specs, &options, &needs))?;
        slices = open.plan().slices.len() as c_int;
        let description = c_string(open.info().map(describe).collect());
        Ok(Ports { open: open.into(), routing: (flags & ROUTING != 0).then(routing), description })
    };
    let status = call_void(|| Handle::make(out, open));
    if status < 0 { status } else { slices }
}

#[unsafe(no_mangle)]
extern "C" fn netslice_ports_describe(ports: Handle<Ports>) -> *const c_char {
    ports.get().map_err(Failure::report).map_or(c"".as_ptr(), |ports| ports.description.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn netslice_ports_close(ports: Handle<Ports>) -> c_int {
    call_void(|| ports.take(|ports| is_idle(&ports.open)).map(drop))
}
