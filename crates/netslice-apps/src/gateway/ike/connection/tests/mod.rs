//! Two state machines on a wire that can read, change, drop and answer their messages, as another maker's peer might.

mod answering;
mod calling;
mod children;
mod exchanges;
mod paths;
mod rekeys;

use super::Connection;
use crate::gateway::ike::message::exchange::*;
use crate::gateway::ike::message::notify::*;
use crate::gateway::ike::message::{Header, Notify, Payloads, payload};
use crate::gateway::ike::sa::IkeSa;
use crate::gateway::ike::{self, Endpoints, Ike, PORT, Proposals, Responder, SelectorPair};
use crate::gateway::messages::{Outgoing, PollContext};
use crate::gateway::sa::Session;
use crate::gateway::{Control, DEFAULT_PORT, Keying, Path, Tunnel};
use netslice::Time;
use netslice::wire::Prefix;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The end that calls, and the one that waits.
const NEAR: usize = 0;
const FAR: usize = 1;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn host(number: u8) -> IpAddr {
    [198, 18, 1, number].into()
}

fn path([local, remote]: [u8; 2]) -> Path {
    Path { local: host(local), remote: (host(remote), DEFAULT_PORT).into() }
}

fn nets(side: usize, count: usize) -> Vec<Prefix> {
    (0..count).map(|net| format!("198.{}.{}.0/24", 18 + side, 10 + net).parse().unwrap()).collect()
}

/// The first `count` networks of each end, as `side` sees them.
fn selectors(side: usize, count: usize) -> SelectorPair {
    SelectorPair::of(&nets(side, count), &nets(1 - side, count))
}

/// A connection with bare ESP and two networks a side, which calls between the two `hosts` if there are any.
fn connection(side: usize, hosts: Option<[u8; 2]>, adjust: impl FnOnce(&mut Ike)) -> Connection {
    let mut settings = Ike::new(b"only for a test".to_vec().into()).unwrap();
    adjust(&mut settings);
    let keying = Keying::Ike(settings.clone());
    let mut tunnel = Tunnel::new("it", nets(side, 2), nets(1 - side, 2), keying);
    tunnel.in_udp = false;
    let mut connection = Connection::new(&tunnel, &settings);
    connection.set_configured(hosts.map(path), Time::default());
    connection
}

/// The connection, which knows its peer's address, but does not call it.
fn without_calls(mut connection: Connection) -> Connection {
    connection.next_initiation = Time::from_nanos(u64::MAX);
    connection
}

fn error(kind: u16) -> Payloads {
    Notify::new(kind, &[]).into()
}

fn asking_for_group(group: u16) -> Payloads {
    Notify::new(INVALID_KE_PAYLOAD, &group.to_be_bytes()).into()
}

fn error_in(payloads: &Payloads) -> Option<u16> {
    payloads.error().map(|it| it.kind)
}

fn gaps(times: &[Time]) -> Vec<Duration> {
    times.windows(2).map(|pair| pair[1].since(pair[0])).collect()
}

#[derive(Clone)]
struct Message {
    sender: usize,
    time: Time,
    /// As the sender sees them.
    ends: Endpoints,
    header: Header,
    /// The type of the first payload, and the decrypted chain.
    chain: (u8, Vec<u8>),
    /// The message as it was sent, unless it has been changed since.
    bytes: Option<Vec<u8>>,
}

impl Message {
    fn payloads(&self) -> Payloads {
        Payloads::parse(self.chain.0, &self.chain.1).unwrap()
    }

    fn edit(&mut self, change: impl FnOnce(&mut Payloads)) {
        let mut payloads = self.payloads();
        change(&mut payloads);
        self.set_chain(payloads.write(self.header.exchange));
    }

    fn set_chain(&mut self, chain: (u8, Vec<u8>)) {
        self.chain = chain;
        self.bytes = None;
    }

    fn edited(&self, change: impl FnOnce(&mut Payloads)) -> Self {
        let mut copy = self.clone();
        copy.edit(change);
        copy
    }

    fn with_header(&self, change: impl FnOnce(&mut Header)) -> Self {
        let mut copy = self.edited(|_| {});
        change(&mut copy.header);
        copy
    }

    fn sent_from(&self, address: IpAddr) -> Self {
        let mut copy = self.clone();
        copy.ends.local.set_ip(address);
        copy
    }

    /// A response to this request that anybody on the path could make, if the request is an `IKE_SA_INIT`.
    fn response(&self, payloads: &Payloads) -> Self {
        Message {
            sender: 1 - self.sender,
            time: self.time,
            ends: Endpoints { local: self.ends.remote, remote: self.ends.local },
            header: self.header.response(),
            chain: payloads.write(self.header.exchange),
            bytes: None,
        }
    }

    fn is_request(&self, exchange: u8) -> bool {
        self.header.exchange == exchange && !self.header.is_response
    }

    fn is_response(&self, exchange: u8) -> bool {
        self.header.exchange == exchange && self.header.is_response
    }
}

/// What the wire does with a message.
enum Fate {
    Passed,
    Lost,
    /// The other end's IKE SA sends this response, and its state machine sees nothing.
    Answered(Box<Payloads>),
}

fn answered(payloads: Payloads) -> Fate {
    Fate::Answered(payloads.into())
}

/// Has `kind` be the answer to each `CREATE_CHILD_SA` request.
fn refusing(kind: u16) -> impl FnMut(&mut Message) -> Fate {
    move |message| match message.is_request(CREATE_CHILD_SA) {
        true => answered(error(kind)),
        false => Fate::Passed,
    }
}

struct Wire {
    ends: [Vec<Connection>; 2],
    responders: [Responder; 2],
    now: Time,
    last_spi: u32,
    in_flight: VecDeque<Message>,
    /// All that has been sent.
    log: Vec<Message>,
    /// When each end has sent NAT keepalives.
    keepalives: [Vec<Time>; 2],
}

impl Wire {
    fn of(near: impl Into<Vec<Connection>>, far: impl Into<Vec<Connection>>) -> Self {
        Wire {
            ends: [near.into(), far.into()],
            responders: Default::default(),
            now: Time::default() + seconds(600),
            last_spi: 0,
            in_flight: VecDeque::new(),
            log: Vec::new(),
            keepalives: Default::default(),
        }
    }

    fn new(adjust: impl Fn(usize, &mut Ike)) -> Self {
        let near = connection(NEAR, Some([1, 9]), |ike| adjust(NEAR, ike));
        Self::of([near], [connection(FAR, None, |ike| adjust(FAR, ike))])
    }

    /// Both ends call at once, so each gets two IKE SAs.
    fn calling_each_other() -> Self {
        Self::of([connection(NEAR, Some([1, 9]), |_| {})], [connection(FAR, Some([9, 1]), |_| {})])
    }

    /// A tunnel that is up, with an empty log.
    fn joined(adjust: impl Fn(usize, &mut Ike)) -> Self {
        Self::new(adjust).join()
    }

    #[track_caller]
    fn join(mut self) -> Self {
        self.run(1);
        assert_eq!(self.children(), [1, 1]);
        self.log.clear();
        self
    }

    fn end(&mut self, side: usize) -> &mut Connection {
        &mut self.ends[side][0]
    }

    /// How many child SAs the first connection of each end sends with.
    fn children(&self) -> [usize; 2] {
        self.ends.each_ref().map(|end| end[0].sending().count())
    }

    fn ike_sas(&self) -> [usize; 2] {
        self.ends.each_ref().map(|end| end[0].sas.iter().filter(|it| it.is_established()).count())
    }

    fn child(&self, side: usize) -> Arc<Session> {
        Arc::clone(self.ends[side][0].sending().next().unwrap())
    }

    /// Has the first child of `side` reach its limit of bytes.
    fn wear_child(&self, side: usize) {
        let child = self.child(side);
        child.outbound[0].bytes.store(child.soft_byte_limit, Relaxed);
    }

    fn cause(&self, side: usize) -> &str {
        self.ends[side][0].failure().map_or("", |failure| failure.cause)
    }

    /// The requests of `side` so far.
    fn requests(&self, side: usize, exchange: u8) -> impl Iterator<Item = &Message> {
        self.log.iter().filter(move |it| it.sender == side && it.is_request(exchange))
    }

    fn request_times(&self, side: usize, exchange: u8) -> Vec<Time> {
        self.requests(side, exchange).map(|it| it.time).collect()
    }

    /// The sender's copy of the IKE SA, or else the receiver's, which normally has the same keys.
    fn any_sa(&mut self, sender: usize, header: Header) -> Option<&mut IkeSa> {
        let mut ends = self.ends.each_mut();
        ends.rotate_left(sender);
        let entries = ends.into_iter().flatten().flat_map(|it| &mut it.sas);
        entries.map(|entry| &mut entry.sa).find(|sa| sa.spis == header.spis)
    }

    fn decode(&mut self, sender: usize, ends: Endpoints, datagram: &[u8]) -> Message {
        let bytes = ike::message_in(datagram, ends.local.port()).unwrap();
        let header = Header::parse(bytes).unwrap();
        let chain = if header.first_payload == payload::ENCRYPTED {
            let side = usize::from(!header.is_from_initiator);
            let start = Header::LEN + payload::HEADER_LEN;
            let plaintext =
                self.any_sa(sender, header).and_then(|it| it.keys.open(side, bytes, start));
            (bytes[Header::LEN], plaintext.unwrap_or_default())
        } else {
            (header.first_payload, bytes[Header::LEN..].into())
        };
        Message { sender, time: self.now, ends, header, chain, bytes: Some(bytes.into()) }
    }

    /// Encrypts `message`, behind a payload in the clear if `clear` has the type and the flags of one.
    fn encrypt(&mut self, message: &Message, clear: Option<[u8; 2]>) -> Vec<u8> {
        let (first, chain) = &message.chain;
        let keys = &mut self.any_sa(message.sender, message.header).unwrap().keys;
        let len = payload::HEADER_LEN + keys.sealed_len(chain.len());
        let mut headers = message.header.write(payload::ENCRYPTED, len);
        if let Some([kind, flags]) = clear {
            headers = message.header.write(kind, payload::HEADER_LEN + len);
            headers.extend([payload::ENCRYPTED, flags, 0, 4]);
        }
        headers.extend([*first, 0]);
        headers.extend((len as u16).to_be_bytes());
        keys.seal(usize::from(!message.header.is_from_initiator), headers, chain).unwrap()
    }

    fn encode(&mut self, message: &Message) -> Vec<u8> {
        let (first, chain) = &message.chain;
        match &message.bytes {
            Some(bytes) => bytes.clone(),
            None if message.header.exchange == IKE_SA_INIT => {
                [&message.header.write(*first, chain.len())[..], chain].concat()
            }
            None => self.encrypt(message, None),
        }
    }

    /// Lets `side` act, and returns what it sends without passing that on.
    fn act(
        &mut self,
        side: usize,
        action: impl FnOnce(&mut [&mut Connection], &mut Responder, &mut PollContext<'_>),
    ) -> Vec<Message> {
        let mut context = PollContext {
            now: self.now,
            port: DEFAULT_PORT,
            slices: 4,
            new_spi: &mut || {
                self.last_spi += 256;
                self.last_spi
            },
            outgoing: Vec::new(),
            changed: false,
        };
        let before = published(&self.ends[side]);
        let known: Vec<_> = self.ends[side].iter().flat_map(Connection::ike_spis).collect();
        let mut connections: Vec<_> = self.ends[side].iter_mut().collect();
        action(&mut connections, &mut self.responders[side], &mut context);
        let PollContext { outgoing, changed, .. } = context;
        assert!(changed || published(&self.ends[side]) == before, "the slices are not told");
        let mut spis = self.ends[side].iter().flat_map(Connection::ike_spis);
        assert!(changed || spis.all(|it| known.contains(&it)), "the slices lack an IKE SA");
        drop(spis);
        let mut sent = Vec::new();
        for message in outgoing {
            match message {
                Outgoing::Ike(ends, datagram) => sent.push(self.decode(side, ends, &datagram)),
                _ => self.keepalives[side].push(self.now),
            }
        }
        self.log.extend(sent.clone());
        sent
    }

    /// Returns what the receiver sends at once, without passing that on.
    fn deliver(&mut self, message: &Message) -> Vec<Message> {
        let bytes = self.encode(message);
        let from = Endpoints { local: message.ends.remote, remote: message.ends.local };
        self.act(1 - message.sender, |connections, responder, context| {
            ike::receive(&bytes, from, responder, connections, context)
        })
    }

    #[track_caller]
    fn answer_to(&mut self, message: &Message) -> Message {
        self.deliver(message).remove(0)
    }

    fn pass(&mut self, message: &Message) {
        let sent = self.deliver(message);
        self.in_flight.extend(sent);
    }

    /// Makes the receiver's response with `payloads`, past its state machine.
    fn respond(&mut self, request: &Message, payloads: &Payloads) -> Vec<Message> {
        let bytes = self.encode(request);
        let from = request.response(payloads).ends;
        self.act(1 - request.sender, |connections, _, context| {
            let entries = connections.iter_mut().flat_map(|it| &mut it.sas);
            let mut sas = entries.map(|entry| &mut entry.sa);
            let sa = sas.find(|sa| sa.is_addressed_by(request.header)).unwrap();
            if let Some(received) = sa.receive(request.header, &bytes, from, context) {
                sa.respond(&received, payloads, context);
            }
        })
    }

    /// Makes a request on the oldest IKE SA of `side`, past its state machine.
    fn request(&mut self, side: usize, exchange: u8, payloads: &Payloads) -> Message {
        let mut sent = self.act(side, |connections, _, context| {
            connections[0].sas[0].sa.request(exchange, payloads, seconds(5), context)
        });
        sent.remove(0)
    }

    /// Sends such a request, and returns the response.
    #[track_caller]
    fn ask(&mut self, side: usize, exchange: u8, payloads: &Payloads) -> Payloads {
        let request = self.request(side, exchange, payloads);
        let mut sent = self.deliver(&request);
        let response = sent.remove(0);
        self.in_flight.extend(sent);
        self.pass(&response);
        response.payloads()
    }

    fn tick(&mut self) {
        self.now += Control::TICK;
        for side in [NEAR, FAR] {
            let sent = self.act(side, |connections, responder, context| {
                responder.expire(context.now);
                connections.iter_mut().for_each(|connection| connection.tick(context));
            });
            self.in_flight.extend(sent);
        }
    }

    /// The wire has no delay, so whole exchanges happen between two ticks.
    fn run_with(&mut self, seconds: u32, mut fate: impl FnMut(&mut Message) -> Fate) {
        for _ in 0..10 * seconds {
            self.tick();
            let limit = self.log.len() + 1000;
            while let Some(mut message) = self.in_flight.pop_front() {
                let sent = match fate(&mut message) {
                    Fate::Passed => self.deliver(&message),
                    Fate::Lost => Vec::new(),
                    Fate::Answered(payloads) => self.respond(&message, &payloads),
                };
                self.in_flight.extend(sent);
                assert!(self.log.len() < limit, "the exchanges do not end");
            }
        }
    }

    fn run(&mut self, seconds: u32) {
        self.run_with(seconds, |_| Fate::Passed);
    }

    /// Runs until a message `is_wanted`, and takes that off the wire.
    #[track_caller]
    fn catch(&mut self, is_wanted: impl Fn(&Message) -> bool) -> Message {
        let deadline = self.now + seconds(600);
        while self.now < deadline {
            match self.in_flight.pop_front() {
                Some(message) if is_wanted(&message) => return message,
                Some(message) => self.pass(&message),
                None => self.tick(),
            }
        }
        panic!("no such message was sent");
    }

    #[track_caller]
    fn catch_request(&mut self, exchange: u8) -> Message {
        self.catch(|it| it.is_request(exchange))
    }

    #[track_caller]
    fn catch_response(&mut self, exchange: u8) -> Message {
        self.catch(|it| it.is_response(exchange))
    }
}

/// What the slices know of each connection: its path, and the SPIs of what it sends and receives with.
fn published(connections: &[Connection]) -> Vec<(Option<Path>, Vec<u32>, Vec<u32>)> {
    let view = |it: &Connection| {
        let sending = it.sending().map(|child| child.spi).collect();
        (it.path(), sending, it.receiving().map(|child| child.spi).collect())
    };
    connections.iter().map(view).collect()
}
