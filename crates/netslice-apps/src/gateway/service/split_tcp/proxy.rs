//! The transparent TCP proxy's thread that sets connections up. `relay` then moves their bytes.
//!
//! The proxy first connects to the server, from the client's address and port. It passes the
//! client's SYN to the stack only once the server has answered. So the client sees a refusal or a
//! timeout just as it would without the proxy.

use super::connection::{Leg, POLL_INTERVAL, STALL_TIMEOUT, transparent_socket};
use super::quota::Quota;
use super::relay::{Relays, wait};
use super::syn::{self, Endpoints};
use crate::gateway::{Gateway, Split};
use netslice::Status;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

const MAX_CONNECTIONS: usize = 65_536;
/// File descriptors that are left for the rest of the gateway.
const SPARE_FILES: u64 = 512;
/// How long the gateway stays degraded after a connection was refused for lack of room.
const DEGRADED_AFTER_FULL: Duration = Duration::from_secs(10);
const LONGEST_DATAGRAM: usize = 1 << 16;

/// An epoll token is four times a connection's ID, plus one of these kinds.
const SERVER_LEG: u64 = 0;
const CLOSED_CONNECTIONS: u64 = 1;
const LISTENER: u64 = 2;
const STAGE_SOCKET: u64 = 3;

/// The leg towards the server, with the client's SYN as the stage sent it.
struct Opening {
    server: Leg,
    syn: Vec<u8>,
}

enum State {
    /// The client's SYN is held until the server answers.
    Waiting(Opening),
    /// The SYN has been passed to the stack, and the handshake is under way.
    Accepting(Opening),
    /// A relaying thread has both legs.
    Established { thread: usize, client: Weak<TcpStream> },
}

struct Connection {
    ends: Endpoints,
    /// The mark of the connection's tunnel.
    tunnel: u32,
    state: State,
}

/// A socket that listens on a server's address. It is open only while clients are being accepted.
struct Listener {
    socket: OwnedFd,
    /// The ID in the listener's epoll token.
    id: u64,
    accepting: usize,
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
    /// The time limit of each connection that is being accepted.
    deadlines: HashMap<u64, Instant>,
    relays: Relays,
    buffer: Vec<u8>,
}

/// Starts the proxy's threads. The caller must be in the stack's namespace.
pub fn start(gateway: Gateway, relaying_threads: usize) -> io::Result<()> {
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
        deadlines: HashMap::new(),
        relays: Relays::start(relaying_threads)?,
        buffer: vec![0; LONGEST_DATAGRAM],
    };
    let closed = EventData::new_u64(CLOSED_CONNECTIONS);
    epoll::add(&proxy.epoll, &proxy.relays.closed, closed, EventFlags::IN)?;
    epoll::add(&proxy.epoll, &proxy.stage, EventData::new_u64(STAGE_SOCKET), EventFlags::IN)?;
    std::thread::Builder::new().name("split".into()).spawn(move || proxy.run()).map(drop)
}

impl Proxy {
    fn run(mut self) {
        let mut events = Vec::with_capacity(256);
        let mut last_poll = Instant::now();
        loop {
            let has_timers = !self.deadlines.is_empty() || self.full_at.is_some();
            wait(&self.epoll, &mut events, has_timers.then_some(POLL_INTERVAL));
            // This comes first, since a new SYN may have the addresses of one that has ended.
            for id in self.relays.closed.take_all() {
                self.remove(id);
            }
            for event in events.drain(..) {
                let id = event.data.u64() / 4;
                match event.data.u64() % 4 {
                    STAGE_SOCKET => self.receive_syns(),
                    LISTENER => self.accept(id),
                    SERVER_LEG => self.on_server_event(id, event.flags),
                    _ => {}
                }
            }
            if last_poll.elapsed() >= POLL_INTERVAL {
                last_poll = Instant::now();
                let stalled = self.deadlines.extract_if(|_, deadline| *deadline <= last_poll);
                let stalled: Vec<_> = stalled.map(|(id, _)| id).collect();
                stalled.into_iter().for_each(|id| self.remove(id));
            }
            self.gateway.set_connections(self.connections.len());
            if self.full_at.take_if(|at| at.elapsed() >= DEGRADED_AFTER_FULL).is_some() {
                self.gateway.report_status("split TCP", Status::default());
            }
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
            match &mut connection.state {
                State::Waiting(opening) => opening.syn = syn,
                // The stack would refuse this SYN. The client retries after the old connection
                // ends.
                State::Established { client, .. }
                    if client.upgrade().is_none_or(|socket| socket.peer_addr().is_err()) => {}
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
        let state = State::Waiting(Opening { server, syn: syn.into() });
        self.connections.insert(self.last_id, Connection { ends, tunnel, state });
        Ok(())
    }

    /// Starts the client's handshake if the server has accepted, and passes on its refusal if not.
    fn on_server_event(&mut self, id: u64, events: EventFlags) {
        let Some(Connection { ends, state, .. }) = self.connections.get_mut(&id) else { return };
        let ends = *ends;
        let opening = match state {
            State::Waiting(opening) => opening,
            State::Accepting(opening) => return opening.server.set_readiness(events),
            State::Established { .. } => return,
        };
        opening.server.set_readiness(events);
        let syn = opening.syn.clone();
        // A server that sent data and reset at once has still accepted, so peek before any error.
        let outcome = match opening.server.socket.peek(&mut [0]) {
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
        if let Some(mut connection) = self.connections.remove(&id) {
            if let State::Waiting(opening) = connection.state {
                connection.state = State::Accepting(opening);
            }
            self.connections.insert(id, connection);
        }
        self.deadlines.insert(id, Instant::now() + STALL_TIMEOUT);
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
            self.establish(id, socket);
        }
    }

    /// Hands a connection whose client has been accepted on `socket` to a relaying thread.
    fn establish(&mut self, id: u64, socket: OwnedFd) {
        let Some(mut connection) = self.connections.remove(&id) else { return };
        if let State::Accepting(Opening { server, syn }) = connection.state {
            let _ = epoll::delete(&self.epoll, &server.socket);
            let leg = Leg::new(socket, syn::came_from_wan(&syn), syn::traffic_class(&syn));
            let client = Arc::downgrade(&leg.socket);
            let thread = self.relays.add(id, [leg, server]);
            connection.state = State::Established { thread, client };
            self.stop_accepting(id, connection.ends.server);
        }
        self.connections.insert(id, connection);
    }

    /// Forgets a connection. A leg that this thread still has is reset.
    fn remove(&mut self, id: u64) {
        let Some(Connection { ends, tunnel, state }) = self.connections.remove(&id) else { return };
        self.quota.release(tunnel);
        self.ids.remove(&ends);
        match state {
            State::Waiting(_) => {}
            State::Accepting(_) => self.stop_accepting(id, ends.server),
            State::Established { thread, .. } => self.relays.release(thread),
        }
    }
}
