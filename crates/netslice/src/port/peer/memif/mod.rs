//! `memif:`, the shared-memory interface of VPP and DPDK, in Ethernet mode.

mod link;
mod message;
mod ring;

pub(super) use link::{CopyLink, RingWithInterrupt};
pub(super) use ring::Ring;

use super::access::Access;
use super::queue::QueueConfig;
use super::service::{self, Connection, Connector, HandshakeError};
use super::{PeerLink, PeerSpec};
use crate::frame::Offloads;
use crate::port::{Backend, Driver, Host, Opened, PortSpec, SliceResources};
use crate::sys::local::{Listener, Socket};
use crate::sys::memory::Region;
use crate::{Error, ErrorKind, Result};
use message::{LEN, Message, VERSION};
use rustix::event::{EventfdFlags, eventfd};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};

const RING: usize = 1024;
const MAX_REGIONS: u16 = 256;
/// A descriptor's offset has 32 bits.
const MAX_REGION_BYTES: u64 = 1 << 32;
/// `ANON_INODE_FS_MAGIC`, the file system that an eventfd is in.
const ANONYMOUS_INODES: u64 = 0x0904_1934;

/// The driver of `memif:`.
pub struct Memif {
    pub spec: PortSpec,
    pub receives: bool,
}

impl Driver for Memif {
    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let Memif { spec, receives } = *self;
        let path = Path::new(&spec.name).to_owned();
        let ring = spec.ring.unwrap_or(RING);
        // With `user=`, the peer's credentials decide, so the file is open to all.
        let mode = if spec.peer.users.is_empty() { 0o660 } else { 0o666 };
        let listener =
            (!spec.peer.is_client).then(|| Listener::bind(&path, mode, None)).transpose();
        let listener = listener.map_err(|error| match error.kind() {
            std::io::ErrorKind::AddrInUse => Error::new(&spec, "something else is at that path")
                .with_kind(ErrorKind::Busy)
                .fix("if it is the server, add role=client"),
            _ => Error::io(&spec, "listen there", &error),
        })?;
        let opened = Opened::new(
            Backend::Memif,
            if listener.is_some() { "server" } else { "client" },
            "batch",
        );
        let config = QueueConfig { offloads: Offloads::None, receives, lossless: false, ring };
        let serve = move |connector: &mut Connector<()>| match &listener {
            Some(listener) => connector.run_server(listener, handshake_as_server),
            None => connector.run_client(|connector| handshake_as_client(connector, &path, ring)),
        };
        service::open(opened, &spec, config, resources, |queue| queue, serve)
    }
}

/// The control socket during a handshake.
struct Handshake<'connector> {
    connector: &'connector Connector<()>,
    socket: Socket,
}

impl Handshake<'_> {
    fn send(
        &self,
        message: &Message,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Result<(), HandshakeError> {
        Ok(self.socket.send(&message.encode(), descriptor.as_slice())?)
    }

    fn receive(&self) -> Result<(Message, Option<OwnedFd>), HandshakeError> {
        let (bytes, mut descriptors) = self.connector.receive_message(&self.socket, LEN)?;
        match Message::decode(&bytes) {
            Some(Message::Disconnect(reason)) => self.connector.refuse(
                ErrorKind::PermissionDenied,
                format!("the peer says \"{reason}\""),
                "check that id, secret and queues match",
            ),
            Some(message) => Ok((message, descriptors.pop())),
            None => self.refuse("the message is malformed"),
        }
    }

    /// Tells the peer why it is disconnected, and fails the handshake.
    fn refuse<T>(&self, reason: &str) -> Result<T, HandshakeError> {
        let _ = self.send(&Message::Disconnect(reason.into()), None);
        Err(HandshakeError::Refused(
            Error::new(&self.connector.spec, format!("a peer was turned away: {reason}"))
                .with_kind(ErrorKind::PermissionDenied),
        ))
    }

    /// Sends `message`, and checks that the answer is `expected`.
    fn request(
        &self,
        message: &Message,
        descriptor: Option<BorrowedFd<'_>>,
        expected: &Message,
    ) -> Result<(), HandshakeError> {
        self.send(message, descriptor)?;
        if self.receive()?.0 == *expected {
            Ok(())
        } else {
            self.refuse("the answer is out of turn")
        }
    }
}

/// The client's side of the handshake. The client creates the memory and the rings.
fn handshake_as_client(
    connector: &mut Connector<()>,
    path: &Path,
    ring: usize,
) -> Result<Connection, HandshakeError> {
    let handshake = Handshake { socket: super::connect(connector, path)?, connector };
    let options = &connector.spec.peer;
    let (max_rings, max_size) = match handshake.receive()?.0 {
        Message::Hello { versions: [oldest, newest], max_rings, max_size, .. }
            if (oldest..=newest).contains(&VERSION) =>
        {
            (max_rings, max_size)
        }
        _ => return handshake.refuse("the server does not speak version 2.0"),
    };
    let queues = options
        .queues
        .unwrap_or(connector.slices())
        .min(1 + usize::from(max_rings[0].min(max_rings[1])));
    let size = ring.min(1 << max_size.clamp(2, 14));
    let bytes = 2 * queues * Ring::bytes(size);
    if bytes as u64 > MAX_REGION_BYTES {
        return connector.refuse(
            ErrorKind::InvalidInput,
            "its rings would take more than 4 GiB",
            "use fewer queues or smaller rings",
        );
    }
    let regions = [Region::small(bytes)?];
    handshake.request(
        &Message::Init {
            version: VERSION,
            id: options.id,
            mode: 0,
            secret: options.secret.clone(),
        },
        None,
        &Message::Ack,
    )?;
    handshake.request(
        &Message::AddRegion { index: 0, size: regions[0].len() as u64 },
        Some(regions[0].file()),
        &Message::Ack,
    )?;
    let mut rings = Vec::new();
    for n in 0..2 * queues {
        let ring = Ring::create(&regions, n * Ring::bytes(size), size)
            .map_err(|_| HandshakeError::Gone)?;
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(std::io::Error::from)?;
        let index = (n % queues) as u16;
        let offset = ring.offset as u32;
        let size = size.ilog2() as u8;
        handshake.request(
            &Message::AddRing { to_server: n < queues, index, region: 0, offset, size },
            Some(event.as_fd()),
            &Message::Ack,
        )?;
        rings.push(RingWithInterrupt { ring, event: Some(event) });
    }
    handshake.request(&Message::Connect, None, &Message::Connected)?;
    // The RX buffers are offered only now, because DPDK sets the indices to zero as it connects.
    let receiving = rings.split_off(queues);
    for rx in &receiving {
        rx.ring.release(&regions).map_err(|_| HandshakeError::Gone)?;
    }
    let socket = handshake.socket;
    Ok(attach(connector, socket, regions.into(), receiving, rings))
}

/// The server's side of the handshake. `taken` says that a client is connected already.
fn handshake_as_server(
    connector: &mut Connector<()>,
    socket: Socket,
    taken: bool,
) -> Result<Connection, HandshakeError> {
    let handshake = Handshake { connector, socket };
    let options = &connector.spec.peer;
    let access = Access::private(Path::new(&connector.spec.name), connector.user, &options.users);
    if let Err(refusal) = access.admit(&handshake.socket) {
        return handshake.refuse(&refusal);
    }
    let queues = options.queues.unwrap_or(PeerSpec::MAX_QUEUES);
    let max_rings = [queues as u16 - 1; 2];
    let max_size = connector.spec.ring.unwrap_or(PeerSpec::MAX_RING).ilog2() as u8;
    handshake.send(
        &Message::Hello {
            versions: [VERSION; 2],
            max_region: MAX_REGIONS - 1,
            max_rings,
            max_size,
        },
        None,
    )?;
    let Message::Init { version: VERSION, id, mode, secret } = handshake.receive()?.0 else {
        return handshake.refuse("only version 2.0 is spoken");
    };
    if id != options.id {
        return handshake.refuse(&format!("there is no interface with id {id}"));
    }
    if !options.secret.is_empty() && secret != options.secret {
        return handshake.refuse("the secret is wrong");
    }
    if mode != 0 {
        return handshake.refuse("only Ethernet mode is spoken");
    }
    if taken {
        return handshake.refuse("a client is connected already");
    }
    let mut regions = Vec::new();
    let mut rings = [Vec::new(), Vec::new()];
    loop {
        handshake.send(&Message::Ack, None)?;
        match handshake.receive()? {
            (Message::AddRegion { index, size: size @ ..=MAX_REGION_BYTES }, Some(file))
                if usize::from(index) == regions.len() && index < MAX_REGIONS =>
            {
                match Region::adopt(file, size as usize, options.trusted) {
                    Ok(region) => regions.push(region),
                    Err(error) => {
                        return handshake.refuse(&format!(
                            "region {index}: {}",
                            crate::base::error::describe(&error)
                        ));
                    }
                }
            }
            (Message::AddRing { size, .. }, _) if size > max_size => {
                return handshake
                    .refuse(&format!("a ring of 2^{size} is over the limit of 2^{max_size}"));
            }
            (Message::AddRing { to_server, index, region, offset, size }, Some(event)) => {
                let rings = &mut rings[usize::from(to_server)];
                let ring = Ring::of_client(&regions, region.into(), offset as usize, 1 << size);
                let is_event = rustix::fs::fstatfs(&event)
                    .is_ok_and(|system| system.f_type as u64 == ANONYMOUS_INODES);
                let is_next = usize::from(index) == rings.len() && rings.len() < queues;
                match ring {
                    Some(ring) if is_event && is_next => {
                        rings.push(RingWithInterrupt { ring, event: Some(event) });
                    }
                    _ => return handshake.refuse(&format!("ring {index} is invalid")),
                }
            }
            (Message::Connect, _) => break,
            _ => return handshake.refuse("the message is out of turn or out of range"),
        }
    }
    handshake.send(&Message::Connected, None)?;
    let socket = handshake.socket;
    let [sending, receiving] = rings;
    Ok(attach(connector, socket, regions.into(), receiving, sending))
}

/// Distributes the rings over the slices, round-robin.
fn attach(
    connector: &mut Connector<()>,
    socket: Socket,
    regions: Arc<[Region]>,
    receiving: Vec<RingWithInterrupt>,
    sending: Vec<RingWithInterrupt>,
) -> Connection {
    let socket = Arc::new(socket);
    let slices = connector.slices();
    let sending: Vec<_> = sending.into_iter().map(|ring| Arc::new(Mutex::new(ring))).collect();
    let mut rx_by_slice: Vec<Vec<_>> = (0..slices).map(|_| Vec::new()).collect();
    for (n, ring) in receiving.into_iter().enumerate() {
        rx_by_slice[n % slices].push(ring);
    }
    let mut links: Vec<(Box<dyn PeerLink>, ())> = Vec::new();
    for (slice, receiving) in rx_by_slice.into_iter().enumerate() {
        let sending = sending.get(slice % sending.len().max(1)).cloned();
        let link = CopyLink::new(Arc::clone(&regions), receiving, sending, Arc::clone(&socket));
        links.push((Box::new(link), ()));
    }
    connector.attach(links);
    Connection { sockets: vec![socket] }
}
