//! `memif:`, the shared-memory interface of VPP and DPDK, in Ethernet mode.

mod link;
mod message;
mod ring;

pub(super) use link::Copier;
pub(super) use ring::Ring;

use super::access::Access;
use super::queue::Traits;
use super::service::{self, Agent, Connection, Failure};
use super::{Link, PeerSpec};
use crate::frame::Offloads;
use crate::port::Backend;
use crate::port::{Driver, Host, Opened, PortSpec, SliceResources};
use crate::sys::local::{Listener, Socket};
use crate::sys::memory::Region;
use crate::{Error, Result};
use link::Wired;
use message::{LEN, Message, VERSION};
use rustix::event::{EventfdFlags, eventfd};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};

const RING: usize = 1024;
const MAX_REGIONS: u16 = 256;
/// A descriptor's offset has 32 bits.
const MAX_REGION_BYTES: u64 = 1 << 32;
const ANONYMOUS_INODES: u64 = 0x0904_1934;

pub struct Memif {
    pub spec: PortSpec,
    pub receives: bool,
}

impl Driver for Memif {
    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let Memif { spec, receives } = *self;
        let path = Path::new(&spec.name).to_owned();
        let ring = spec.ring.unwrap_or(RING);
        // Users that are named are told from others by their credentials.
        let mode = if spec.peer.users.is_empty() { 0o660 } else { 0o666 };
        let listener =
            (!spec.peer.is_client).then(|| Listener::bind(&path, mode, None)).transpose();
        let listener = listener.map_err(|error| match error.kind() {
            std::io::ErrorKind::AddrInUse => Error::new(&spec, "something else is at that path")
                .fix("if it is the server, add role=client"),
            _ => Error::io(&spec, "listen there", &error),
        })?;
        let opened = Opened::new(
            Backend::Memif,
            if listener.is_some() { "server" } else { "client" },
            "batch",
        );
        let traits = Traits { offloads: Offloads::None, receives, waits: false, ring };
        let serve = move |agent: &mut Agent<()>| match &listener {
            Some(listener) => agent.keep_answering(listener, answer),
            None => agent.keep_calling(|agent| call(agent, &path, ring)),
        };
        service::open((opened, &spec), traits, resources, |queue| queue, serve)
    }
}

struct Talk<'agent> {
    agent: &'agent Agent<()>,
    socket: Socket,
}

impl Talk<'_> {
    fn say(&self, message: &Message, descriptor: Option<BorrowedFd<'_>>) -> Result<(), Failure> {
        Ok(self.socket.send(&message.encode(), descriptor.as_slice())?)
    }

    fn hear(&self) -> Result<(Message, Option<OwnedFd>), Failure> {
        let (bytes, mut descriptors) = self.agent.expect(&self.socket, LEN)?;
        match Message::decode(&bytes) {
            Some(Message::Disconnect(reason)) => self.agent.refuse(
                format!("the peer says \"{reason}\""),
                "check that id, secret and queues match",
            ),
            Some(message) => Ok((message, descriptors.pop())),
            None => self.refuse("the message is malformed"),
        }
    }

    fn refuse<T>(&self, reason: &str) -> Result<T, Failure> {
        let _ = self.say(&Message::Disconnect(reason.into()), None);
        Err(Failure::Refused(Error::new(
            &self.agent.spec,
            format!("a peer was turned away: {reason}"),
        )))
    }

    fn ask(
        &self,
        message: &Message,
        descriptor: Option<BorrowedFd<'_>>,
        expected: &Message,
    ) -> Result<(), Failure> {
        self.say(message, descriptor)?;
        if self.hear()?.0 == *expected { Ok(()) } else { self.refuse("the answer is out of turn") }
    }
}

fn call(agent: &mut Agent<()>, path: &Path, ring: usize) -> Result<Connection, Failure> {
    let talk = Talk { socket: super::connect(agent, path)?, agent };
    let options = &agent.spec.peer;
    let (max_rings, max_size) = match talk.hear()?.0 {
        Message::Hello { versions: [oldest, newest], max_rings, max_size, .. }
            if (oldest..=newest).contains(&VERSION) =>
        {
            (max_rings, max_size)
        }
        _ => return talk.refuse("the server does not speak version 2.0"),
    };
    let queues = options
        .queues
        .unwrap_or(agent.slices())
        .min(1 + usize::from(max_rings[0].min(max_rings[1])));
    let size = ring.min(1 << max_size.clamp(2, 14));
    let bytes = 2 * queues * Ring::bytes(size);
    if bytes as u64 > MAX_REGION_BYTES {
        return agent
            .refuse("its rings would take more than 4 GiB", "use fewer queues or smaller rings");
    }
    let regions = [Region::small(bytes)?];
    talk.ask(
        &Message::Init {
            version: VERSION,
            id: options.id,
            mode: 0,
            secret: options.secret.clone(),
        },
        None,
        &Message::Ack,
    )?;
    talk.ask(
        &Message::AddRegion { index: 0, size: regions[0].len() as u64 },
        Some(regions[0].file()),
        &Message::Ack,
    )?;
    let mut rings = Vec::new();
    for n in 0..2 * queues {
        let ring =
            Ring::create(&regions, n * Ring::bytes(size), size).map_err(|_| Failure::Gone)?;
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(std::io::Error::from)?;
        let index = (n % queues) as u16;
        let offset = ring.offset as u32;
        let size = size.ilog2() as u8;
        talk.ask(
            &Message::AddRing { to_server: n < queues, index, region: 0, offset, size },
            Some(event.as_fd()),
            &Message::Ack,
        )?;
        rings.push((ring, Some(event)));
    }
    talk.ask(&Message::Connect, None, &Message::Connected)?;
    // Only now, because DPDK sets the indices to zero as it connects.
    let receiving = rings.split_off(queues);
    receiving.iter().try_for_each(|(ring, _)| ring.release(&regions)).map_err(|_| Failure::Gone)?;
    let socket = talk.socket;
    Ok(attach(agent, socket, regions.into(), receiving, rings))
}

fn answer(agent: &mut Agent<()>, socket: Socket, taken: bool) -> Result<Connection, Failure> {
    let talk = Talk { agent, socket };
    let options = &agent.spec.peer;
    let access = Access::private(Path::new(&agent.spec.name), agent.user, &options.users);
    if let Err(refusal) = access.admit(&talk.socket) {
        return talk.refuse(&refusal);
    }
    let queues = options.queues.unwrap_or(PeerSpec::MAX_QUEUES);
    let max_rings = [queues as u16 - 1; 2];
    let max_size = agent.spec.ring.unwrap_or(PeerSpec::MAX_RING).ilog2() as u8;
    talk.say(
        &Message::Hello {
            versions: [VERSION; 2],
            max_region: MAX_REGIONS - 1,
            max_rings,
            max_size,
        },
        None,
    )?;
    match talk.hear()?.0 {
        Message::Init { version: VERSION, id, mode, secret } => match () {
            () if id != options.id => {
                return talk.refuse(&format!("there is no interface with id {id}"));
            }
            () if !options.secret.is_empty() && secret != options.secret => {
                return talk.refuse("the secret is wrong");
            }
            () if mode != 0 => return talk.refuse("only Ethernet mode is spoken"),
            () if taken => return talk.refuse("a client is connected already"),
            () => {}
        },
        _ => return talk.refuse("only version 2.0 is spoken"),
    }
    let mut regions = Vec::new();
    let mut rings = [Vec::new(), Vec::new()];
    loop {
        talk.say(&Message::Ack, None)?;
        match talk.hear()? {
            (Message::AddRegion { index, size: size @ ..=MAX_REGION_BYTES }, Some(file))
                if usize::from(index) == regions.len() && index < MAX_REGIONS =>
            {
                match Region::adopt(file, size as usize, options.trusted) {
                    Ok(region) => regions.push(region),
                    Err(error) => {
                        return talk.refuse(&format!(
                            "region {index}: {}",
                            crate::base::error::describe(&error)
                        ));
                    }
                }
            }
            (Message::AddRing { size, .. }, _) if size > max_size => {
                return talk
                    .refuse(&format!("a ring of 2^{size} is over the limit of 2^{max_size}"));
            }
            (Message::AddRing { to_server, index, region, offset, size }, Some(event)) => {
                let rings = &mut rings[usize::from(to_server)];
                let ring = Ring::of_client(&regions, region.into(), offset as usize, 1 << size);
                let is_event = rustix::fs::fstatfs(&event)
                    .is_ok_and(|system| system.f_type as u64 == ANONYMOUS_INODES);
                match ring.filter(|_| {
                    is_event && usize::from(index) == rings.len() && rings.len() < queues
                }) {
                    Some(ring) => rings.push((ring, Some(event))),
                    None => return talk.refuse(&format!("ring {index} is invalid")),
                }
            }
            (Message::Connect, _) => break,
            _ => return talk.refuse("the message is out of turn or out of range"),
        }
    }
    talk.say(&Message::Connected, None)?;
    let socket = talk.socket;
    let [sending, receiving] = rings;
    Ok(attach(agent, socket, regions.into(), receiving, sending))
}

/// Deals the rings out to the slices.
fn attach(
    agent: &mut Agent<()>,
    socket: Socket,
    regions: Arc<[Region]>,
    receiving: Vec<Wired>,
    sending: Vec<Wired>,
) -> Connection {
    let socket = Arc::new(socket);
    let slices = agent.slices();
    let sending: Vec<_> = sending.into_iter().map(|ring| Arc::new(Mutex::new(ring))).collect();
    let mut dealt: Vec<Vec<_>> = (0..slices).map(|_| Vec::new()).collect();
    receiving.into_iter().enumerate().for_each(|(n, ring)| dealt[n % slices].push(ring));
    let link = |(slice, receiving)| {
        let sending = sending.get(slice % sending.len().max(1)).cloned();
        (
            Box::new(Copier::new(Arc::clone(&regions), receiving, sending, Arc::clone(&socket)))
                as Box<dyn Link>,
            (),
        )
    };
    agent.attach(dealt.into_iter().enumerate().map(link));
    Connection(vec![socket])
}
