//! The table of split connections, on one thread.
//!
//! The server is called first, from the client's address and port. Only when it has answered is the
//! client's SYN let into the stack. So a refusal stays a refusal, and silence stays silence.

use super::connection::{Leg, Progress, pump, socket_as};
use super::shares::Shares;
use netslice::Status;
use netslice::wire::header::Tcp;
use netslice::wire::icmp::{Complaint, Problem};
use netslice::wire::{Builder, Packet};
use netslice_apps::gateway::{Gateway, Split, WAN};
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
/// Descriptors that are left for the rest of the gateway.
const SPARE_FILES: u64 = 512;
/// For a client to finish its handshake, and for the last bytes before a reset.
const PATIENCE: Duration = Duration::from_secs(15);
const LOOK: Duration = Duration::from_millis(20);
/// How long a refusal for lack of room counts against the gateway's health.
const FULL_COUNTS_FOR: Duration = Duration::from_secs(10);
const CHUNK: usize = 128 << 10;

/// An event names a connection's ID, times four, plus one of these.
const ONWARD: u64 = 0;
const INWARD: u64 = 1;
const LISTENER: u64 = 2;
const SYNS: u64 = 3;

/// The client and the server.
type Ends = (SocketAddr, SocketAddr);

enum Client {
    /// For the server's answer.
    Waiting,
    /// Its SYN has been let in.
    Invited,
    Joined(Leg),
}

struct Connection {
    ends: Ends,
    /// The mark of its tunnel.
    tunnel: u32,
    /// As the stage sent it.
    syn: Vec<u8>,
    onward: Leg,
    client: Client,
}

/// It is open only while clients are invited to its address.
struct Listener {
    socket: OwnedFd,
    id: u64,
    invited: usize,
}

struct Proxy {
    epoll: OwnedFd,
    stage: UdpSocket,
    gateway: Gateway,
    shares: Shares,
    /// When a connection was last refused for lack of room, if that still counts.
    full_at: Option<Instant>,
    last_id: u64,
    connections: HashMap<u64, Connection>,
    ids: HashMap<Ends, u64>,
    listeners: HashMap<SocketAddr, Listener>,
    listening: HashMap<u64, SocketAddr>,
    /// Those that have more to move, and those that may not stay as they are for long, with the
    /// bytes that were on their way when the wait began.
    busy: HashSet<u64>,
    deadlines: HashMap<u64, (Instant, usize)>,
    buffer: Vec<u8>,
}

/// Call it inside the stack's namespace.
pub fn start(gateway: Gateway) -> io::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let stage = UdpSocket::bind(Split::PROXY)?;
    stage.set_nonblocking(true)?;
    let _ = sockopt::set_socket_recv_buffer_size_force(&stage, 4 << 20);
    // A connection has two descriptors. Until its client has joined, the second is a listener.
    let room = maximum.unwrap_or(u64::MAX).saturating_sub(SPARE_FILES) / 2;
    let proxy = Proxy {
        epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
        stage,
        gateway,
        shares: Shares::new(MAX_CONNECTIONS.min(room as usize)),
        full_at: None,
        last_id: 0,
        connections: HashMap::new(),
        ids: HashMap::new(),
        listeners: HashMap::new(),
        listening: HashMap::new(),
        busy: HashSet::new(),
        deadlines: HashMap::new(),
        buffer: vec![0; CHUNK],
    };
    epoll::add(&proxy.epoll, &proxy.stage, EventData::new_u64(SYNS), EventFlags::IN)?;
    std::thread::Builder::new().name("split".into()).spawn(move || proxy.run()).map(drop)
}

fn ends_of(syn: &[u8]) -> Option<Ends> {
    let packet = Packet::parse(syn).ok().filter(Packet::checksums_are_valid)?;
    let (from, to) = packet.ports()?;
    Some(((packet.source(), from).into(), (packet.destination(), to).into()))
}

/// Whether it came over the long path, and its traffic class.
fn origin(syn: &[u8]) -> (bool, u8) {
    (
        syn.first() == Some(&(WAN as u8)),
        Packet::parse(syn).map_or(0, |packet| packet.traffic_class()),
    )
}

fn tunnel_of(syn: &[u8]) -> u32 {
    syn.get(1..).and_then(<[u8]>::first_chunk).copied().map_or(0, u32::from_be_bytes)
}

/// What the client would have got for its SYN.
fn refusal(syn: &[u8], (client, server): Ends, error: Errno) -> Option<Vec<u8>> {
    let problem = match error {
        Errno::CONNREFUSED | Errno::CONNRESET | Errno::MFILE => {
            let next = Packet::parse(syn).ok()?.tcp()?.sequence().wrapping_add(1);
            return Some(
                Builder::tcp(server, client, Tcp::RST | Tcp::ACK).sequence(0, next).build(),
            );
        }
        Errno::NETUNREACH => Problem::NoRoute,
        Errno::HOSTUNREACH => Problem::NoNeighbour,
        Errno::ACCESS => Problem::Prohibited,
        _ => return None,
    };
    let complaint = Complaint::about(syn, problem)?;
    let mut frame = vec![0; complaint.frame_len()];
    complaint.write(server.ip(), 0, &mut frame);
    Some(frame)
}

fn errno(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

impl Proxy {
    fn run(mut self) {
        let mut events = Vec::with_capacity(256);
        let mut looked = Instant::now();
        loop {
            let wait = if self.busy.is_empty() {
                (!self.deadlines.is_empty() || self.full_at.is_some()).then_some(LOOK)
            } else {
                Some(Duration::ZERO)
            };
            let wait = wait.and_then(|wait| wait.try_into().ok());
            let _ = epoll::wait(
                &self.epoll,
                rustix::buffer::spare_capacity(&mut events),
                wait.as_ref(),
            );
            for event in events.drain(..) {
                match (event.data.u64() / 4, event.data.u64() % 4) {
                    (_, SYNS) => self.take_syns(),
                    (id, LISTENER) => self.accept(id),
                    (id, leg) => self.note(id, leg, event.flags),
                }
            }
            if looked.elapsed() >= LOOK {
                looked = Instant::now();
                self.busy.extend(self.deadlines.keys());
            }
            std::mem::take(&mut self.busy).into_iter().for_each(|id| self.serve(id));
            self.gateway.set_connections(self.connections.len());
            if self.full_at.take_if(|at| at.elapsed() >= FULL_COUNTS_FOR).is_some() {
                self.gateway.report("split TCP", Status::default());
            }
        }
    }

    fn note_full(&mut self) {
        if self.full_at.replace(Instant::now()).is_none() {
            let mut status = Status::default();
            status.degraded(format!(
                "split TCP refuses connections, since a tunnel has used up its share of {}",
                self.shares.capacity
            ));
            self.gateway.report("split TCP", status);
        }
    }

    fn watch(&self, socket: impl AsFd, id: u64, what: u64) -> io::Result<()> {
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(4 * id + what), events)?)
    }

    /// One that is lost is sent again by the client.
    fn tell_stage(&self, frame: &[u8]) {
        let _ = self.stage.send_to(frame, Split::STAGE);
    }

    fn take_syns(&mut self) {
        for _ in 0..64 {
            let Ok(len) = self.stage.recv(&mut self.buffer) else { return };
            let syn = self.buffer[..len].to_vec();
            let Some(ends) = ends_of(&syn) else { continue };
            match self.ids.get(&ends).and_then(|id| self.connections.get_mut(id)) {
                Some(known @ Connection { client: Client::Waiting, .. }) => known.syn = syn,
                // The stack would refuse it. The client tries again when this one is gone.
                Some(Connection { client: Client::Joined(inward), .. }) if !inward.is_alive() => {}
                // It is a repeat, or the client has restarted. The stack knows what to do about both.
                Some(_) => self.tell_stage(&syn),
                None => {
                    let refused = self
                        .call(ends, &syn)
                        .err()
                        .and_then(|error| refusal(&syn, ends, errno(&error)));
                    refused.iter().for_each(|frame| self.tell_stage(frame));
                }
            }
        }
    }

    fn call(&mut self, ends: Ends, syn: &[u8]) -> io::Result<()> {
        let tunnel = tunnel_of(syn);
        if !self.shares.has_room(tunnel, self.gateway.split_tunnels()) {
            self.note_full();
            return Err(Errno::MFILE.into());
        }
        let (from_afar, class) = origin(syn);
        let onward = Leg::new(socket_as(ends.0)?, !from_afar, class);
        net::connect(&onward.socket, &ends.1)
            .or_else(|no| if no == Errno::INPROGRESS { Ok(()) } else { Err(no) })?;
        self.last_id += 1;
        self.watch(&onward.socket, self.last_id, ONWARD)?;
        self.shares.take(tunnel);
        self.ids.insert(ends, self.last_id);
        self.connections.insert(
            self.last_id,
            Connection { ends, tunnel, syn: syn.into(), onward, client: Client::Waiting },
        );
        Ok(())
    }

    fn note(&mut self, id: u64, leg: u64, events: EventFlags) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        match (&mut connection.client, leg) {
            (Client::Joined(inward), INWARD) => inward.note(events),
            _ => connection.onward.note(events),
        }
        if matches!(connection.client, Client::Joined(_)) {
            self.busy.insert(id);
        } else if matches!(connection.client, Client::Waiting) {
            // A server that has spoken and reset at once has still accepted the connection.
            let has_spoken = connection.onward.socket.peek(&mut [0]).or_else(|error| {
                if error.kind() == io::ErrorKind::WouldBlock { Ok(0) } else { Err(error) }
            });
            let ends = connection.ends;
            let syn = connection.syn.clone();
            match has_spoken.and_then(|_| self.invite(id, ends.1)) {
                Ok(()) => self.tell_stage(&syn),
                Err(error) => {
                    self.remove(id);
                    refusal(&syn, ends, errno(&error))
                        .iter()
                        .for_each(|frame| self.tell_stage(frame));
                }
            }
        }
    }

    fn invite(&mut self, id: u64, server: SocketAddr) -> io::Result<()> {
        if !self.listeners.contains_key(&server) {
            let socket = socket_as(server)?;
            net::listen(&socket, 4096)?;
            self.watch(&socket, id, LISTENER)?;
            self.listeners.insert(server, Listener { socket, id, invited: 0 });
            self.listening.insert(id, server);
        }
        self.listeners.entry(server).and_modify(|listener| listener.invited += 1);
        self.connections.entry(id).and_modify(|connection| connection.client = Client::Invited);
        self.deadlines.insert(id, (Instant::now() + PATIENCE, 0));
        Ok(())
    }

    fn withdraw_invitation(&mut self, id: u64, server: SocketAddr) {
        self.deadlines.remove(&id);
        let Some(listener) = self.listeners.get_mut(&server) else { return };
        listener.invited -= 1;
        if listener.invited == 0 {
            self.listening.remove(&listener.id);
            self.listeners.remove(&server);
        }
    }

    fn accept(&mut self, listener: u64) {
        while let Some(&server) = self.listening.get(&listener) {
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            let (socket, client) =
                match net::acceptfrom_with(&self.listeners[&server].socket, flags) {
                    Ok((socket, client)) => {
                        (socket, client.and_then(|client| client.try_into().ok()))
                    }
                    Err(Errno::CONNABORTED) => continue,
                    Err(_) => return,
                };
            let Some(&id) = client.and_then(|client| self.ids.get(&(client, server))) else {
                continue;
            };
            let is_watched = self.watch(&socket, id, INWARD).is_ok();
            if let Some(connection @ Connection { client: Client::Invited, .. }) =
                self.connections.get_mut(&id).filter(|_| is_watched)
            {
                let (from_afar, class) = origin(&std::mem::take(&mut connection.syn));
                connection.client = Client::Joined(Leg::new(socket, from_afar, class));
                self.withdraw_invitation(id, server);
            }
        }
    }

    fn serve(&mut self, id: u64) {
        let Some(Connection { onward, client, .. }) = self.connections.get_mut(&id) else { return };
        let progress = match client {
            Client::Joined(inward) => pump([inward, onward], &mut self.buffer),
            _ => Progress::Idle,
        };
        match progress {
            Progress::Over => self.remove(id),
            // Only a connection that makes no progress runs out of time.
            Progress::Busy => _ = (self.busy.insert(id), self.deadlines.remove(&id)),
            Progress::Breaking(bytes) if self.deadlines.get(&id).is_none_or(|it| bytes < it.1) => {
                self.deadlines.insert(id, (Instant::now() + PATIENCE, bytes));
            }
            _ if self.deadlines.get(&id).is_some_and(|it| Instant::now() >= it.0) => {
                self.remove(id)
            }
            _ => {}
        }
    }

    /// A leg that is still open is reset.
    fn remove(&mut self, id: u64) {
        let Some(Connection { ends, tunnel, client, .. }) = self.connections.remove(&id) else {
            return;
        };
        self.shares.give_back(tunnel);
        self.ids.remove(&ends);
        self.deadlines.remove(&id);
        if let Client::Invited = client {
            self.withdraw_invitation(id, ends.1);
        }
    }
}
