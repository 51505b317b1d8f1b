//! One TCP connection: the order of both directions, and the parsers that read them.

use super::order::{Piece, Sequencer};
use super::{Event, Stream, Wanted};
use crate::common::app_layer::{App, AppParser, Buffer, BufferEnd, Found, Request, Role};
use netslice::wire::FlowKey;
use netslice::wire::header::Tcp;
use std::collections::VecDeque;

const CLIENT: usize = 0;
const SERVER: usize = 1;
/// How many pipelined requests are remembered until their responses come.
const MAX_UNANSWERED: usize = 32;

pub struct Connection<State> {
    /// The client's direction, and the server's.
    sequencers: [Sequencer; 2],
    reader: Reader<State>,
    /// The sequence number of the client's SYN.
    initial_sequence: Option<u32>,
    /// That of a later SYN, which may begin another connection on the same ports.
    rival_sequence: Option<u32>,
    /// Whether there has been more than a SYN and its answer.
    pub is_open: bool,
    pub is_closed: bool,
    /// The bytes that it has taken from the memory limit.
    pub charged: usize,
}

/// Turns the ordered bytes of both directions into events.
struct Reader<State> {
    to_server: FlowKey,
    state: State,
    parsers: [Option<Box<AppParser>>; 2],
    app: Option<App>,
    unanswered: VecDeque<Request>,
}

impl<State: Default> Connection<State> {
    pub fn new(to_server: FlowKey) -> Self {
        let reader = Reader {
            to_server,
            state: State::default(),
            parsers: [None, None],
            app: None,
            unanswered: VecDeque::new(),
        };
        let sequencers = Default::default();
        Connection {
            sequencers,
            reader,
            initial_sequence: None,
            rival_sequence: None,
            is_open: false,
            is_closed: false,
            charged: 0,
        }
    }

    pub fn memory(&self) -> usize {
        let parsers = self.reader.parsers.iter().flatten().map(|parser| parser.memory());
        parsers.chain(self.sequencers.iter().map(Sequencer::memory)).sum()
    }

    /// Whether a segment belongs to another connection on the same ports. While this one lasts, a SYN alone
    /// does not show that, since anyone could have sent it.
    pub fn is_replaced_by(&self, tcp: &Tcp) -> bool {
        let after_rival = self.rival_sequence.map(|sequence| sequence.wrapping_add(1));
        match (tcp.flags() & Tcp::SYN != 0, tcp.flags() & Tcp::ACK != 0) {
            (true, false) => self.is_closed && self.initial_sequence != Some(tcp.sequence()),
            (true, true) => after_rival == Some(tcp.acknowledgment()),
            // A tap may show only the client's direction.
            (false, _) => {
                after_rival == Some(tcp.sequence())
                    && !self.sequencers[CLIENT].is_in_window(tcp.sequence())
            }
        }
    }

    pub fn add(
        &mut self,
        flow: FlowKey,
        (tcp, data): (&Tcp, &[u8]),
        wanted: &Wanted,
        on: &mut impl FnMut(Stream<'_, State>, Event<'_>),
    ) {
        if self.is_closed {
            return;
        }
        let from = if flow == self.reader.to_server { CLIENT } else { SERVER };
        let has = |flag: u8| tcp.flags() & flag != 0;
        if has(Tcp::RST) {
            // Only a reset with exactly the expected sequence number counts (RFC 5961 §3.2).
            let own = &self.sequencers[from];
            if (0..=own.has_ended.into()).contains(&own.ahead(tcp.sequence())) {
                self.close(wanted, on);
            }
            return;
        }
        if has(Tcp::SYN) && !has(Tcp::ACK) {
            if !self.is_open && from == CLIENT {
                self.initial_sequence.get_or_insert(tcp.sequence());
            }
            if self.initial_sequence != Some(tcp.sequence()) {
                self.rival_sequence = Some(tcp.sequence());
                return;
            }
        }
        self.is_open |= !has(Tcp::SYN);
        let reader = &mut self.reader;
        if has(Tcp::ACK) {
            let mut deliver = |piece: Piece<'_>| reader.take(from ^ 1, piece, wanted, on);
            self.sequencers[from ^ 1].acknowledge(tcp.acknowledgment(), &mut deliver);
        }
        let sequence = tcp.sequence().wrapping_add(has(Tcp::SYN).into());
        let mut deliver = |piece: Piece<'_>| reader.take(from, piece, wanted, on);
        self.sequencers[from].add(sequence, data, has(Tcp::FIN), &mut deliver);
        if self.sequencers.iter().all(|sequencer| sequencer.has_ended) {
            self.close(wanted, on);
        }
    }

    /// Delivers all that waits and frees the parsers, which begin again at the next message.
    pub fn shed(
        &mut self,
        end: BufferEnd,
        wanted: &Wanted,
        on: &mut impl FnMut(Stream<'_, State>, Event<'_>),
    ) {
        let reader = &mut self.reader;
        for from in [CLIENT, SERVER] {
            self.sequencers[from]
                .flush(&mut |piece: Piece<'_>| reader.take(from, piece, wanted, on));
            reader.tell(from, |parser, role| parser.finish(end, role), wanted, on);
        }
        reader.parsers = [None, None];
    }

    pub fn close(&mut self, wanted: &Wanted, on: &mut impl FnMut(Stream<'_, State>, Event<'_>)) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.shed(BufferEnd::Final, wanted, on);
            on(stream(self.reader.to_server, CLIENT, &mut self.reader.state), Event::End);
        }
    }
}

fn stream<State>(to_server: FlowKey, from: usize, state: &mut State) -> Stream<'_, State> {
    let is_from_client = from == CLIENT;
    let flow = if is_from_client { to_server } else { to_server.reversed() };
    Stream { flow, is_from_client, state }
}

impl<State> Reader<State> {
    fn take(
        &mut self,
        from: usize,
        piece: Piece<'_>,
        wanted: &Wanted,
        on: &mut impl FnMut(Stream<'_, State>, Event<'_>),
    ) {
        let Piece::Bytes(mut bytes) = piece else {
            self.tell(from, |parser, role| parser.finish(BufferEnd::Cut, role), wanted, on);
            return on(stream(self.to_server, from, &mut self.state), Event::Gap);
        };
        self.tell(from ^ 1, AppParser::end_turn, wanted, on);
        on(stream(self.to_server, from, &mut self.state), Event::Data(bytes));
        if wanted.names.is_empty() {
            return;
        }
        self.parsers[from].get_or_insert_default().message.fields.wanted = wanted.buffers;
        while !bytes.is_empty() {
            let read = |parser: &mut AppParser, role| {
                let (taken, found) = parser.read(bytes, role);
                bytes = &bytes[taken..];
                found
            };
            self.tell(from, read, wanted, on);
        }
    }

    /// Runs a call on one direction's parser, and reports the fields that it finds.
    fn tell(
        &mut self,
        from: usize,
        call: impl FnOnce(&mut AppParser, Role) -> Found,
        wanted: &Wanted,
        on: &mut impl FnMut(Stream<'_, State>, Event<'_>),
    ) {
        let Some(parser) = &mut self.parsers[from] else { return };
        let is_server = from == SERVER;
        let request = if is_server { self.unanswered.front() } else { None };
        let role = Role {
            is_server,
            is_inline: false,
            server_port: self.to_server.destination().port(),
            app: self.app,
            request: request.copied().unwrap_or(Request::Unknown),
        };
        let found = call(parser, role);
        let seen = parser.message.app.take().or(found.begins);
        self.app = seen.filter(|&app| app != App::Unknown).or(self.app);
        let fields = &mut parser.message.fields;
        if found.begins == Some(App::Http) {
            if !is_server && self.unanswered.len() < MAX_UNANSWERED {
                self.unanswered.push_back(Request::of(fields.get(Buffer::Method)));
            } else if is_server && !found.is_interim {
                self.unanswered.pop_front();
            }
        }
        if found.has_buffers {
            wanted.report(fields, |event| on(stream(self.to_server, from, &mut self.state), event));
        }
    }
}
