//! Channels: programs without privilege that get their share of a port which another process holds.
//!
//! This is the program's end, `channel:`. The holder's is in `hub.rs`. A program of the holder's
//! own user borrows frames, as through a pipe. Any other gets copies in rings that hold nothing
//! else.

mod hub;
mod hub_queue;

pub use hub::Hub;
pub use hub_queue::PASSED_ON;

use super::memif::{CopyLink, Ring, RingWithInterrupt};
use super::pipe::{self, LARGE_WINDOW, LinkMemory, ZeroCopyLink};
use super::queue::QueueConfig;
use super::service::{self, Connection, Connector, HandshakeError};
use super::{PeerLink, connect};
use crate::frame::{Offloads, PoolSize};
use crate::port::{Backend, Driver, Host, Opened, PortSpec, SliceResources};
use crate::sys::local::Socket;
use crate::sys::memory::Region;
use crate::{ErrorKind, Filter, Result};
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::sync::{Arc, Mutex};

const VERSION: u32 = pipe::VERSION;
const RING: usize = 512;
const MAX_REQUEST: usize = 128 << 10;

/// What a program asks for. It compiles its filter itself, so the holder parses no expression.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Request {
    version: u32,
    slices: usize,
    /// Classic BPF, or `None` for a program that only sends.
    filter: Option<Vec<(u16, u8, u8, u32)>>,
    /// Whether frames are spread round-robin, and not by flow.
    #[serde(rename = "in_turn")]
    round_robin: bool,
    inner: bool,
}

/// The holder's answer. Unless it is a refusal, a message with a socket and a memfd follows for
/// each link.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Reply {
    refusal: Option<String>,
    links: usize,
    lends: bool,
}

/// A link over two memif rings in `region`, which is the holder's.
fn copy_link(region: Region, is_holder: bool, socket: Arc<Socket>) -> Option<Box<dyn PeerLink>> {
    let regions: Arc<[Region]> = [region].into();
    let [down, up] = [0, Ring::bytes(RING)].map(|offset| {
        if is_holder {
            Ring::create(&regions, offset, RING).ok()
        } else {
            Ring::of_client(&regions, 0, offset, RING)
        }
    });
    let (sending, receiving) = if is_holder { (down?, up?) } else { (up?, down?) };
    receiving.release(&regions).ok()?;
    let sending = Some(Arc::new(Mutex::new(RingWithInterrupt { ring: sending, event: None })));
    let receiving = vec![RingWithInterrupt { ring: receiving, event: None }];
    Some(Box::new(CopyLink::new(regions, receiving, sending, socket)))
}

/// The driver of `channel:`.
pub struct Channel {
    pub spec: PortSpec,
    pub receives: bool,
    pub holds_frames: bool,
}

impl Driver for Channel {
    fn buffers(&self, _: usize, _: usize) -> PoolSize {
        PoolSize { small: RING, large: LARGE_WINDOW }
    }

    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let spec = self.spec.clone();
        let options = &self.spec.peer;
        let receives = self.receives && !options.inner;
        let filter = match spec.filter.as_deref() {
            Some(text) => Filter::new(text)?.without_loops()?,
            None => Filter::everything(),
        };
        let filter = receives.then(|| filter.instructions());
        let request = Request {
            version: VERSION,
            slices: resources.len(),
            filter,
            round_robin: options.round_robin,
            inner: options.inner,
        };
        let config = QueueConfig { offloads: Offloads::None, receives, lossless: true, ring: RING };
        let opened =
            Opened::new(Backend::Channel, if options.inner { "inner" } else { "wire" }, "batch");
        let serve = move |connector: &mut Connector<()>| {
            connector.run_client(|connector| self.handshake(connector, &request))
        };
        service::open(opened, &spec, config, resources, |queue| queue, serve)
    }
}

impl Channel {
    fn handshake(
        &self,
        connector: &mut Connector<()>,
        request: &Request,
    ) -> Result<Connection, HandshakeError> {
        let socket = connect(connector, Path::new(&self.spec.name))?;
        // A holder that refuses us may not read this.
        let _ = socket.send(&serde_json::to_vec(request).unwrap_or_default(), &[]);
        let (message, _) = connector.receive_message(&socket, 4096)?;
        let reply: Reply = match serde_json::from_slice(&message) {
            Ok(Reply { refusal: Some(refusal), .. }) => {
                return connector.refuse(
                    ErrorKind::PermissionDenied,
                    format!("the holder says: {}", refusal.escape_debug()),
                    "ask whoever runs it",
                );
            }
            Ok(reply @ Reply { links: 1.., .. }) => reply,
            _ => {
                return connector.refuse(
                    ErrorKind::InvalidInput,
                    "that socket offers no channels",
                    "name the one given to share=",
                );
            }
        };
        // Lending would expose our whole pool to the other user.
        if reply.lends && socket.peer_user()? != rustix::process::geteuid().as_raw() {
            return connector.refuse(
                ErrorKind::PermissionDenied,
                "the holder takes us for its own user",
                "run both in one user namespace",
            );
        }
        let mut connection = Connection::default();
        let mut links = Vec::new();
        for _ in 0..reply.links.min(crate::sys::cpuset::CpuSet::LIMIT) {
            let (_, descriptors) = connector.receive_message(&socket, 1)?;
            let [socket, memory] = descriptors.try_into().map_err(|_| HandshakeError::Gone)?;
            let socket = Arc::new(Socket::from(socket));
            connection.sockets.push(Arc::clone(&socket));
            let link: Box<dyn PeerLink> = if reply.lends {
                let shared = LinkMemory::adopt(memory, RING)?;
                Box::new(ZeroCopyLink::new(
                    shared,
                    true,
                    socket,
                    self.holds_frames,
                    &connector.signals,
                ))
            } else {
                let region = Region::adopt(memory, 2 * Ring::bytes(RING), false)?;
                copy_link(region, false, socket).ok_or(HandshakeError::Gone)?
            };
            links.push((link, ()));
        }
        // The holder hangs up once its slices have the links. Waiting for that means that the
        // filter is in force when the port reports carrier.
        let _ = connector.receive_message(&socket, 1);
        connector.attach(links);
        Ok(connection)
    }
}
