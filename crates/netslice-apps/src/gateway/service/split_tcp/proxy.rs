//! The transparent TCP proxy: one thread with an epoll loop over all split connections.
//!
//! The proxy first connects to the server, from the client's address and port. It passes the
//! client's SYN to the stack only once the server has answered. So the client sees a refusal or a
//! timeout just as it would without the proxy.

use super::connection::{Leg, Progress, relay, transparent_socket};
use super::quota::Quota;
use super::syn::{self, Endpoints};
use crate::gateway::{Gateway, Split};
use netslice::Status;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

const MAX_CONNECTIONS: usize = 65_536;
/// File descriptors that are left for the rest of the gateway.
const SPARE_FILES: u64 = 512;
/// How long a client may take over its handshake, and a failed connection over its last bytes.
const STALL_TIMEOUT: Duration = Duration::from_secs(15);
/// How often connections with a deadline are checked.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long the gateway stays degraded after a connection was refused for lack of room.
const DEGRADED_AFTER_FULL: Duration = Duration::from_secs(10);
/// The most bytes that are relayed in one system call.
const CHUNK: usize = 128 << 10;

/// An epoll token is four times a connection's ID, plus one of these socket kinds.
const SERVER_LEG: u64 = 0;
const CLIENT_LEG: u64 = 1;
const LISTENER: u64 = 2;
const STAGE_SOCKET: u64 = 3;

/// The state of the leg towards the client.
enum Client {
    /// The client's SYN is held until the server answers.
    Waiting,
    /// The SYN has been passed to the stack, and the handshake is under way.
    Accepting,
    Established(Leg),
}

struct Connection {
    ends: Endpoints,
    /// The mark of the connection's tunnel.
    tunnel: u32,
    /// The client's SYN as the stage sent it, until the client's leg is established.
    syn: Vec<u8>,
    server: Leg,
    client: Client,
}

/// A socket that listens on a server's address. It is open only while clients are being accepted.
struct Listener {
    socket: OwnedFd,
    /// The ID in the listener's epoll token.
    id: u64,
    accepting: usize,
}

/// The time limit of a connection that is being accepted or drained.
struct Deadline {
    at: Instant,
    /// The bytes that were in flight when the limit was set.
    in_flight: usize,
}

impl Deadline {
    fn new(in_flight: usize) -> Self {
        Deadline { at: Instant::now() + STALL_TIMEOUT, in_flight }
    }
}

struct Proxy {
    epoll: OwnedFd,
    /// The socket on which the stage and the proxy exchange SYNs.
    stage: UdpSocket,
    gateway: Gateway,
    quota: Quota,
    /// When a connection was last refused for lack of room, while that degrades the gateway.
    full_at: Option<Instant>,
    last_id: u64,
    connections: HashMap<u64, Connection>,
    ids: HashMap<Endpoints, u64>,
    listeners: HashMap<SocketAddr, Listener>,
    /// The address of each listener, by its ID.
    listener_addresses: HashMap<u64, SocketAddr>,
    /// The connections to serve in the next round.
    busy: HashSet<u64>,
    deadlines: HashMap<u64, Deadline>,
    buffer: Vec<u8>,
}

/// Starts the proxy's thread. The caller must be in the stack's namespace.
pub fn start(gateway: Gateway) -> io::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let stage = UdpSocket::bind(Split::PROXY)?;
    stage.set_nonblocking(true)?;
    let _ = sockopt::set_socket_recv_buffer_size_force(&stage, 4 << 20);
    // A connection needs two descriptors. The second is a listener until the client is accepted.
    let room = maximum.unwrap_or(u64::MAX).saturating_sub(SPARE_FILES) / 2;
    let proxy = Proxy {
        epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
        stage,
        gateway,
        quota: Quota::new(MAX_CONNECTIONS.min(room as usize)),
        full_at: None,
        last_id: 0,
        connections: HashMap::new(),
        ids: HashMap::new(),
        listeners: HashMap::new(),
        listener_addresses: HashMap::new(),
        busy: HashSet::new(),
        deadlines: HashMap::new(),
        buffer: vec![0; CHUNK],
    };
    epoll::add(&proxy.epoll, &proxy.stage, EventData::new_u64(STAGE_SOCKET), EventFlags::IN)?;
    std::thread::Builder::new().name("split".into()).spawn(move || proxy.run()).map(drop)
}

impl Proxy {
    fn run(mut self) {
        let mut events = Vec::with_capacity(256);
        let mut last_poll = Instant::now();
        loop {
            let timeout = self.epoll_timeout().and_then(|timeout| timeout.try_into().ok());
            let _ = epoll::wait(
                &self.epoll,
                rustix::buffer::spare_capacity(&mut events),
                timeout.as_ref(),
            );
            for event in events.drain(..) {
                let id = event.data.u64() / 4;
                match event.data.u64() % 4 {
                    STAGE_SOCKET => self.receive_syns(),
                    LISTENER => self.accept(id),
                    leg => self.on_leg_event(id, leg, event.flags),
                }
            }
            if last_poll.elapsed() >= POLL_INTERVAL {
                last_poll = Instant::now();
                self.busy.extend(self.deadlines.keys());
            }
            for id in std::mem::take(&mut self.busy) {
                self.serve(id);
            }
            self.gateway.set_connections(self.connections.len());
            if self.full_at.take_if(|at| at.elapsed() >= DEGRADED_AFTER_FULL).is_some() {
                self.gateway.report_status("split TCP", Status::default());
            }
        }
    }

    /// How long epoll may wait. An idle proxy waits without limit.
    fn epoll_timeout(&self) -> Option<Duration> {
        if !self.busy.is_empty() {
            Some(Duration::ZERO)
        } else if !self.deadlines.is_empty() || self.full_at.is_some() {
            Some(POLL_INTERVAL)
        } else {
            None
        }
    }

    fn report_full(&mut self) {
        if self.full_at.replace(Instant::now()).is_none() {
            let mut status = Status::default();
            status.degraded(format!(
                "split TCP refuses connections, since a tunnel has used up its share of {}",
                self.quota.capacity
            ));
            self.gateway.report_status("split TCP", status);
        }
    }

    fn watch(&self, socket: impl AsFd, id: u64, kind: u64) -> io::Result<()> {
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(4 * id + kind), events)?)
    }

    /// A failure is ignored, since the client retransmits its SYN.
    fn send_to_stage(&self, frame: &[u8]) {
        let _ = self.stage.send_to(frame, Split::STAGE);
    }

    fn refuse(&self, syn: &[u8], ends: Endpoints, error: &io::Error) {
        if let Some(frame) = syn::refusal(syn, ends, error) {
            self.send_to_stage(&frame);
        }
    }

    fn receive_syns(&mut self) {
        for _ in 0..64 {
            let Ok(len) = self.stage.recv(&mut self.buffer) else { return };
            let syn = self.buffer[..len].to_vec();
            let Some(ends) = syn::endpoints(&syn) else { continue };
            let Some(connection) = self.ids.get(&ends).and_then(|id| self.connections.get_mut(id))
            else {
                if let Err(error) = self.connect_to_server(ends, &syn) {
                    self.refuse(&syn, ends, &error);
                }
                continue;
            };
            match &connection.client {
                Client::Waiting => connection.syn = syn,
                // The stack would refuse this SYN. The client retries after the old connection
                // ends.
                Client::Established(leg) if !leg.is_alive() => {}
                // The stack handles both a retransmission and a client that has restarted.
                _ => self.send_to_stage(&syn),
            }
        }
    }

    fn connect_to_server(&mut self, ends: Endpoints, syn: &[u8]) -> io::Result<()> {
        let tunnel = syn::tunnel_mark(syn);
        if !self.quota.has_room(tunnel, self.gateway.split_tunnels()) {
            self.report_full();
            return Err(Errno::MFILE.into());
        }
        let socket = transparent_socket(ends.client)?;
        let server = Leg::new(socket, !syn::came_from_wan(syn), syn::traffic_class(syn));
        match net::connect(&server.socket, &ends.server) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error.into()),
        }
        self.last_id += 1;
        self.watch(&server.socket, self.last_id, SERVER_LEG)?;
        self.quota.take(tunnel);
        self.ids.insert(ends, self.last_id);
        let connection =
            Connection { ends, tunnel, syn: syn.into(), server, client: Client::Waiting };
        self.connections.insert(self.last_id, connection);
        Ok(())
    }

    fn on_leg_event(&mut self, id: u64, leg: u64, events: EventFlags) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        match &mut connection.client {
            Client::Established(client) if leg == CLIENT_LEG => client.set_readiness(events),
            _ => connection.server.set_readiness(events),
        }
        match connection.client {
            Client::Waiting => self.on_server_answer(id),
            Client::Accepting => {}
            Client::Established(_) => {
                self.busy.insert(id);
            }
        }
    }

    /// Starts the client's handshake if the server has accepted, and passes on its refusal if not.
    fn on_server_answer(&mut self, id: u64) {
        let Some(connection) = self.connections.get(&id) else { return };
        let ends = connection.ends;
        let syn = connection.syn.clone();
        // A server that sent data and reset at once has still accepted, so peek before any error.
        let outcome = match connection.server.socket.peek(&mut [0]) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => self.start_accepting(id, ends.server),
        };
        match outcome {
            Ok(()) => self.send_to_stage(&syn),
            Err(error) => {
                self.remove(id);
                self.refuse(&syn, ends, &error);
            }
        }
    }

    fn start_accepting(&mut self, id: u64, server: SocketAddr) -> io::Result<()> {
        if !self.listeners.contains_key(&server) {
            let socket = transparent_socket(server)?;
            net::listen(&socket, 4096)?;
            self.watch(&socket, id, LISTENER)?;
            self.listeners.insert(server, Listener { socket, id, accepting: 0 });
            self.listener_addresses.insert(id, server);
        }
        self.listeners.entry(server).and_modify(|listener| listener.accepting += 1);
        self.connections.entry(id).and_modify(|connection| connection.client = Client::Accepting);
        self.deadlines.insert(id, Deadline::new(0));
        Ok(())
    }

    fn stop_accepting(&mut self, id: u64, server: SocketAddr) {
        self.deadlines.remove(&id);
        let Some(listener) = self.listeners.get_mut(&server) else { return };
        listener.accepting -= 1;
        if listener.accepting == 0 {
            self.listener_addresses.remove(&listener.id);
            self.listeners.remove(&server);
        }
    }

    fn accept(&mut self, listener: u64) {
        while let Some(&server) = self.listener_addresses.get(&listener) {
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            let (socket, client) =
                match net::acceptfrom_with(&self.listeners[&server].socket, flags) {
                    Ok(accepted) => accepted,
                    Err(Errno::CONNABORTED) => continue,
                    Err(_) => return,
                };
            let Some(client) = client.and_then(|client| client.try_into().ok()) else { continue };
            let Some(&id) = self.ids.get(&Endpoints { client, server }) else { continue };
            if self.watch(&socket, id, CLIENT_LEG).is_ok()
                && let Some(connection) = self.connections.get_mut(&id)
                && matches!(connection.client, Client::Accepting)
            {
                let syn = std::mem::take(&mut connection.syn);
                let leg = Leg::new(socket, syn::came_from_wan(&syn), syn::traffic_class(&syn));
                connection.client = Client::Established(leg);
                self.stop_accepting(id, server);
            }
        }
    }

    /// Relays a connection's bytes, and removes it once it has closed or stalled.
    fn serve(&mut self, id: u64) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let progress = match &mut connection.client {
            Client::Established(client) => relay(client, &mut connection.server, &mut self.buffer),
            _ => Progress::Idle,
        };
        let deadline = self.deadlines.get(&id);
        match progress {
            Progress::Closed => self.remove(id),
            Progress::Busy => {
                self.busy.insert(id);
                self.deadlines.remove(&id);
            }
            // Any progress in draining restarts the time limit.
            Progress::Draining(bytes) if deadline.is_none_or(|old| bytes < old.in_flight) => {
                self.deadlines.insert(id, Deadline::new(bytes));
            }
            Progress::Draining(_) | Progress::Idle => {
                if deadline.is_some_and(|deadline| Instant::now() >= deadline.at) {
                    self.remove(id);
                }
            }
        }
    }

    /// Closes both sockets, which resets any leg that is still open.
    fn remove(&mut self, id: u64) {
        let Some(Connection { ends, tunnel, client, .. }) = self.connections.remove(&id) else {
            return;
        };
        self.quota.release(tunnel);
        self.ids.remove(&ends);
        self.deadlines.remove(&id);
        if let Client::Accepting = client {
            self.stop_accepting(id, ends.server);
        }
    }
}
