//! TCP streams in order, with the fields that the intrusion detector reads of HTTP, TLS, DNS and SSH.
//!
//! ```
//! use netslice::wire::{Builder, header::Tcp};
//! use netslice::{Batch, Buckets, Context, Harness, Needs, Stage};
//! use netslice_apps::streams::{Event, Settings, Streams};
//!
//! /// Counts the requests for one web site.
//! struct Visits(Streams);
//!
//! impl Stage for Visits {
//!     fn needs(&self) -> Needs {
//!         self.0.needs()
//!     }
//!
//!     fn flows(&mut self) -> Option<&mut dyn Buckets> {
//!         Some(&mut self.0)
//!     }
//!
//!     fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
//!         let mut visits = 0;
//!         for frame in batch.iter_mut() {
//!             self.0.follow(frame, cx, |_stream, event| {
//!                 visits += u64::from(matches!(event, Event::Field(_, b"web.example")));
//!             });
//!         }
//!         cx.count("visits", visits);
//!         cx.send_all(cx.opposite(), batch);
//!     }
//!
//!     fn timer(&mut self, cx: &mut Context) {
//!         self.0.expire(cx, |_, _| {});
//!     }
//! }
//!
//! let streams = Streams::new(&["http.host", "tls.sni"], &Settings::default())?;
//! let mut harness = Harness::new(Visits(streams), 2);
//! let request = Builder::tcp("198.18.0.1:5000".parse()?, "198.19.0.1:80".parse()?, Tcp::ACK);
//! harness.push(0, &request.payload(b"GET / HTTP/1.1\r\nHost: web.example\r\n\r\n").build());
//! assert_eq!(harness.account().counters["visits"], 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod connection;
mod order;

use crate::common::app_layer::{Buffer, BufferEnd, BufferSet, Fields, dns, is_from_server};
use crate::common::reassembly::Reassembler;
use connection::Connection;
use netslice::wire::header::Tcp;
use netslice::wire::{FlowKey, Offload, Packet};
use netslice::{Bucket, Buckets, Context, Error, FlowLimit, FlowTable, Frame, Needs, Result};
use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// A closed connection is kept this long, so that its retransmissions begin no other.
const CLOSED_TIMEOUT: Duration = Duration::from_secs(10);

/// A SYN without a sequel is kept only this long, so that a flood of them is soon forgotten.
const OPENING_TIMEOUT: Duration = Duration::from_secs(10);

/// The limits of all replicas together. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The most connections. The packets of others are counted as `streams_table_full`.
    pub max_connections: usize,
    /// The most bytes for early segments and for messages that are being parsed. A connection that would
    /// exceed it gives up its gaps and its present messages, which is counted as `streams_out_of_memory`.
    pub max_memory: usize,
    /// How long an idle connection is kept.
    pub idle: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Settings { max_connections: 1 << 18, max_memory: 256 << 20, idle: Duration::from_secs(300) }
    }
}

/// What has happened in a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<'data> {
    /// The next bytes. Each byte is given once, whatever the order and the overlaps of the segments.
    Data(&'data [u8]),
    /// Bytes are missing here, and will not come.
    Gap,
    /// One of the fields that were asked for, as its name and its value.
    Field(&'static str, &'data [u8]),
    /// The connection has closed or timed out. It is reported once, in the client's direction.
    End,
}

/// The direction of a connection that an [`Event`] is about.
#[derive(Debug)]
#[non_exhaustive]
pub struct Stream<'connection, State> {
    /// From the sender of the data to its receiver.
    pub flow: FlowKey,
    /// Whether the sender is the client.
    pub is_from_client: bool,
    /// The stage's own state for the connection. Each DNS datagram gets a new one.
    pub state: &'connection mut State,
}

/// The fields to report.
#[derive(Clone)]
struct Wanted {
    names: Arc<[(&'static str, Buffer)]>,
    buffers: BufferSet,
}

impl Wanted {
    /// Reports the fields that are new and complete.
    fn report(&self, fields: &mut Fields, mut on: impl FnMut(Event<'_>)) {
        for (buffer, text) in fields.unscanned().filter(|(_, text)| text.end != BufferEnd::Open) {
            for (name, _) in self.names.iter().filter(|(_, wanted)| *wanted == buffer) {
                on(Event::Field(name, text.bytes));
            }
        }
        fields.mark_scanned();
    }
}

/// Follows TCP connections, and reports their data in order. It holds up no frame, and changes none.
///
/// Clone it for each replica. The clones start empty, and share the limits. `State` is kept for the stage
/// with each connection.
pub struct Streams<State = ()> {
    connections: FlowTable<FlowKey, Box<Connection<State>>>,
    settings: Settings,
    limit: FlowLimit,
    memory_used: Arc<AtomicUsize>,
    wanted: Wanted,
    /// The fields of the last DNS datagram.
    datagram: Fields,
}

impl<State> Clone for Streams<State> {
    fn clone(&self) -> Self {
        Streams {
            connections: FlowTable::with_limit(&self.limit, self.settings.idle),
            settings: self.settings.clone(),
            limit: self.limit.clone(),
            memory_used: Arc::clone(&self.memory_used),
            wanted: self.wanted.clone(),
            datagram: Fields::default(),
        }
    }
}

impl<State: Default> Streams<State> {
    /// `fields` are the detector's buffers to report, by their keywords in rules, such as `http.uri`,
    /// `tls.sni` or `dns.query`. Without any, nothing is parsed.
    pub fn new(fields: &[&'static str], settings: &Settings) -> Result<Self> {
        let find = |&name: &&'static str| match Buffer::named(name) {
            Some((buffer, true)) if buffer.is_field() => Ok((name, buffer)),
            _ => Err(Error::new(format!("`{name}`"), "there is no such field")
                .fix("use the keyword of a buffer in rules, such as http.host")),
        };
        let names: Arc<[_]> = fields.iter().map(find).collect::<Result<_>>()?;
        // A response is read by the method of its request.
        let buffers = names.iter().map(|&(_, buffer)| buffer).chain([Buffer::Method]).collect();
        let limit = FlowLimit::new(settings.max_connections);
        Ok(Streams {
            connections: FlowTable::with_limit(&limit, settings.idle),
            settings: settings.clone(),
            limit,
            memory_used: Arc::default(),
            wanted: Wanted { names, buffers },
            datagram: Fields::default(),
        })
    }

    /// What the stage needs. That includes all that a [`Reassembler`] before it does.
    pub fn needs(&self) -> Needs {
        Reassembler::needs()
    }

    /// Reads one frame, and calls `on` for each event that it brings. Fragments are passed over, and so are
    /// packets with a wrong checksum.
    pub fn follow(
        &mut self,
        frame: &mut Frame,
        cx: &mut Context,
        mut on: impl FnMut(Stream<'_, State>, Event<'_>),
    ) {
        let bucket = frame.bucket();
        let Ok(packet) = frame.packet() else { return };
        // A capture on the sending host has checksums that were left to the NIC.
        let is_unfinished = || !Offload::recognise(frame, usize::MAX).is_none();
        if packet.is_fragment() || !(packet.checksums_are_valid() || is_unfinished()) {
            return;
        }
        match packet.tcp() {
            Some(tcp) => self.follow_segment(bucket, &packet, tcp, cx, &mut on),
            None => self.read_datagram(&packet, &mut on),
        }
    }

    fn follow_segment(
        &mut self,
        bucket: Bucket,
        packet: &Packet<&[u8]>,
        tcp: &Tcp,
        cx: &mut Context,
        on: &mut impl FnMut(Stream<'_, State>, Event<'_>),
    ) {
        let flow = packet.flow();
        let key = flow.min(flow.reversed());
        let data = packet.payload();
        if self.connections.peek(bucket, &key).is_some_and(|known| known.is_replaced_by(tcp))
            && let Some(mut replaced) = self.connections.remove(bucket, &key)
        {
            replaced.close(&self.wanted, on);
            charge(&mut replaced, &self.memory_used);
        }
        let may_begin =
            tcp.flags() & Tcp::RST == 0 && (tcp.flags() & Tcp::SYN != 0 || !data.is_empty());
        let connection = if may_begin {
            let begin = || Box::new(Connection::new(direction_to_server(packet, tcp)));
            self.connections.get_or_insert(bucket, key, cx.now(), begin)
        } else {
            self.connections.get(bucket, &key, cx.now())
        };
        let Some(connection) = connection else {
            return cx.count("streams_table_full", may_begin.into());
        };
        let was_open = connection.is_open;
        connection.add(flow, (tcp, data), &self.wanted, on);
        let has_grown = connection.memory() > connection.charged;
        if charge(connection, &self.memory_used) > self.settings.max_memory && has_grown {
            connection.shed(BufferEnd::Cut, &self.wanted, on);
            charge(connection, &self.memory_used);
            cx.count("streams_out_of_memory", 1);
        }
        if connection.is_closed || !was_open {
            let timeout = match (connection.is_closed, connection.is_open) {
                (true, _) => CLOSED_TIMEOUT,
                (false, false) => OPENING_TIMEOUT,
                (false, true) => self.settings.idle,
            };
            self.connections.set_timeout(bucket, &key, timeout.min(self.settings.idle));
        }
        self.expire(cx, on);
    }

    fn read_datagram(
        &mut self,
        packet: &Packet<&[u8]>,
        on: &mut impl FnMut(Stream<'_, State>, Event<'_>),
    ) {
        let Some((source, destination)) = packet.ports() else { return };
        let message = packet.payload();
        let is_dns = dns::PORTS.contains(&source) || dns::PORTS.contains(&destination);
        if !is_dns || message.len() < dns::HEADER || self.wanted.names.is_empty() {
            return;
        }
        self.datagram.wanted = self.wanted.buffers;
        dns::read(message, &mut self.datagram);
        let flow = packet.flow();
        let is_from_client = !dns::is_response(message);
        let state = &mut State::default();
        self.wanted
            .report(&mut self.datagram, |event| on(Stream { flow, is_from_client, state }, event));
    }

    /// Ends idle connections, and sets the stage's timer. Call it from [`Stage::timer`](netslice::Stage::timer).
    pub fn expire(&mut self, cx: &mut Context, mut on: impl FnMut(Stream<'_, State>, Event<'_>)) {
        let next = self.connections.expire(cx.now(), |_, mut connection| {
            connection.close(&self.wanted, &mut on);
            charge(&mut connection, &self.memory_used);
        });
        cx.wake_at(next);
    }

    /// Ends all connections. Call it from [`Stage::finish`](netslice::Stage::finish).
    pub fn finish(&mut self, mut on: impl FnMut(Stream<'_, State>, Event<'_>)) {
        for (_, mut connection) in self.connections.drain() {
            connection.close(&self.wanted, &mut on);
            charge(&mut connection, &self.memory_used);
        }
    }
}

/// The flow from the client to the server, as the first packet that is seen of a connection shows it.
fn direction_to_server(packet: &Packet<&[u8]>, tcp: &Tcp) -> FlowKey {
    let flow = packet.flow();
    let ports = (tcp.source_port(), tcp.destination_port());
    let is_server = match tcp.flags() & Tcp::SYN {
        0 => is_from_server(packet.payload(), ports, true).unwrap_or(ports.0 < ports.1),
        _ => tcp.flags() & Tcp::ACK != 0,
    };
    if is_server { flow.reversed() } else { flow }
}

/// Brings a connection's share of the memory up to date. Returns the total if that share has changed.
fn charge<State: Default>(connection: &mut Connection<State>, used: &AtomicUsize) -> usize {
    let now = connection.memory();
    let change = now.wrapping_sub(std::mem::replace(&mut connection.charged, now));
    if change == 0 { 0 } else { used.fetch_add(change, Relaxed).wrapping_add(change) }
}

impl<State: 'static> Buckets for Streams<State> {
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any) {
        let Some(to) = to.downcast_mut::<Self>() else { return };
        self.connections.move_bucket(bucket, &mut to.connections);
    }
}
