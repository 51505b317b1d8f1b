//! A connection tracker that gives each packet the `ct state` that Linux's would.
//!
//! It differs from [`conntrack`](crate::common::conntrack), which the NAT and users' stages have for a
//! policy of their own, in that it follows TCP's windows and the kernel's settings. It also remembers
//! which connections are the kernel's, so that both of their directions go there.

mod exchange;
mod flow;
mod offload;
mod settings;
mod table;
mod tcp;

pub use flow::has_valid_checksum;
pub use settings::Settings;
pub use table::Place;

use super::packet::{ABSENT, Packet, Slot};
use super::reject::{MAX_RESET_LEN, write_reset};
use flow::{Flow, NoFlow, Part, has_valid_udp_length};
use netslice::flow_offload::SharedWindows;
use netslice::kernel::conntrack::status::*;
use netslice::kernel::nftables::ct_state;
use netslice::wire::header::Tcp;
use netslice::wire::{FlowKey, protocol};
use netslice::{Result, Time};
use offload::SHARES_WINDOWS;
use std::net::SocketAddrV4;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use table::{ConnectionTable, Record};
use tcp::{Judgement, Seen, Segment, TcpState, state};

/// The bits of an entry's flags that rules can read. The others follow.
const STATUS: u32 = 0xffff;
const IS_KERNELS: u32 = 1 << 16;
const BEGAN_AT_HIGHER_END: u32 = 1 << 17;
/// The kernel's table has had this connection from us.
const IS_EXPORTED: u32 = 1 << 18;
/// A packet of this connection has come to us. Other imported ones may be the host's own.
const IS_SEEN: u32 = 1 << 19;
/// UDP that goes on for longer than this many seconds is a stream.
const UDP_STREAM_AGE: u32 = 2;

/// What the tracker has found for a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    /// The packet is malformed or exempt, whatever connections there are.
    Without,
    /// It belongs to no connection that we know, and can begin none.
    Stray,
    /// It begins a connection, which is recorded once the packet is [confirmed](Tracker::confirm).
    New,
    /// It belongs to the entry with this number, or is invalid there.
    Known(usize),
    /// It belongs to a connection that has been left to the kernel.
    Kernels(usize),
}

/// The entry of a connection that is not the kernel's, and a packet's direction in it.
#[derive(Clone, Copy)]
pub struct Ours {
    number: usize,
    is_from_higher: bool,
}

/// How a packet is to be tracked.
#[derive(Clone, Copy)]
pub struct Arrival<'settings> {
    pub settings: &'settings Settings,
    /// In seconds.
    pub now: u32,
    /// Whether the transport checksum is still to be computed, so that it cannot be wrong.
    pub is_offloaded: bool,
    /// The destination that a NAT will give the packet.
    pub inside: Option<SocketAddrV4>,
}

pub fn seconds(time: Time) -> u32 {
    (time.as_nanos() / 1_000_000_000) as u32
}

/// The second at which a connection has certainly been idle for `timeout`.
#[inline(always)]
fn expiry(now: u32, timeout: u32) -> u32 {
    now.saturating_add(timeout).saturating_add(1)
}

/// The connections of all slices. A packet of a known connection takes no lock.
pub struct Tracker {
    table: ConnectionTable,
    /// Set while the kernel may have connections that have not been imported yet.
    pub is_importing: AtomicBool,
    /// Set once a connection has been offloaded.
    windows: OnceLock<SharedWindows>,
    /// Held while a connection begins or ends sharing its windows.
    sharing: Mutex<()>,
}

impl Tracker {
    pub fn new(connections: usize) -> Result<Self> {
        Ok(Tracker {
            table: ConnectionTable::new(connections)?,
            is_importing: AtomicBool::new(false),
            windows: OnceLock::new(),
            sharing: Mutex::new(()),
        })
    }

    /// How many connections there are, with those that have timed out since the last sweep.
    #[inline]
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Where the connection of a TCP or UDP packet would be. The memory is prefetched, so that
    /// [`prefetch`](Self::prefetch) can follow after a while.
    #[inline(always)]
    pub fn locate(&self, packet: &Packet<'_>) -> (Place, bool) {
        let place = self.table.place(&Flow::by_ports(packet).key().0);
        self.table.prefetch_bucket(place);
        (place, packet.protocol() == protocol::TCP)
    }

    /// Our connection that a sound TCP or UDP packet continues, if there is one. Nothing is changed.
    #[inline(always)]
    pub fn find_ours(
        &self,
        packet: &Packet<'_>,
        place: Place,
        arrival: Arrival<'_>,
    ) -> Option<Ours> {
        let (key, is_from_higher) = Flow::by_ports(packet).key();
        let number = self.table.find(&key, place)?;
        let entry = self.table.entry(number);
        // A SYN may begin another connection in the place of this one.
        let is_syn =
            packet.protocol() == protocol::TCP && packet[Slot::TcpFlags] as u8 & Tcp::SYN != 0;
        let is_ours = entry.expires.load(Relaxed) > arrival.now
            && entry.flags.load(Relaxed) & IS_KERNELS == 0;
        (is_ours && !is_syn && is_sound(packet, arrival)).then_some(Ours { number, is_from_higher })
    }

    /// Like [`track`](Self::track), for a packet whose connection has been [found](Self::find_ours).
    #[inline(always)]
    pub fn track_ours(
        &self,
        ours: Ours,
        packet: &mut Packet<'_>,
        arrival: Arrival<'_>,
    ) -> Tracking {
        self.track_known(ours.number, ours.is_from_higher, Part::Any, packet, arrival)
    }

    /// Prefetches the entries at `places`, and leaves in it those that took a second step.
    #[inline]
    pub fn prefetch(&self, places: &mut Vec<(Place, bool)>) {
        places.retain(|&(place, is_tcp)| !self.table.prefetch_entry(place, is_tcp));
        places.iter().for_each(|&(place, is_tcp)| self.table.prefetch_displaced(place, is_tcp));
    }

    /// Finds a packet's connection and moves it on, and fills in the packet's `ct` fields.
    #[inline(always)]
    pub fn track(&self, packet: &mut Packet<'_>, arrival: Arrival<'_>) -> Tracking {
        let (mut flow, part) = match Flow::of(packet) {
            Ok(found) => found,
            Err(NoFlow::Invalid) => return Tracking::Without,
            Err(NoFlow::Untracked) => {
                packet[Slot::State] = ct_state::UNTRACKED.into();
                return Tracking::Without;
            }
        };
        if let Some(inside) = arrival.inside {
            flow.translate_destination(inside);
        }
        let (key, is_from_higher) = flow.key();
        let is_live =
            |number: &usize| self.table.entry(*number).expires.load(Relaxed) > arrival.now;
        let found = self.table.find(&key, self.table.place(&key)).filter(is_live);
        match found {
            _ if !is_sound(packet, arrival) => Tracking::Without,
            Some(number) => self.track_known(number, is_from_higher, part, packet, arrival),
            None => Self::track_unknown(part, packet, arrival),
        }
    }

    #[inline(never)]
    fn track_unknown(part: Part, packet: &mut Packet<'_>, arrival: Arrival<'_>) -> Tracking {
        if matches!(part, Part::Answer | Part::Error) || first_state(packet, arrival).is_none() {
            return Tracking::Stray;
        }
        let translated = if arrival.inside.is_some() { DESTINATION_NAT } else { 0 };
        set_connection(packet, ct_state::NEW, translated, false, 0);
        packet.is_first = true;
        Tracking::New
    }

    #[inline(always)]
    fn track_known(
        &self,
        number: usize,
        is_from_higher: bool,
        part: Part,
        packet: &mut Packet<'_>,
        arrival: Arrival<'_>,
    ) -> Tracking {
        let Arrival { settings, now, .. } = arrival;
        let entry = self.table.entry(number);
        let old_flags = entry.flags.load(Relaxed);
        let is_reply = is_from_higher != (old_flags & BEGAN_AT_HIGHER_END != 0);
        let mut flags = old_flags | IS_SEEN;
        let timeout = match part {
            Part::Error => None,
            // One host's query has met the identifier and type of another's.
            Part::Query | Part::Answer if is_reply != (part == Part::Answer) => {
                return Tracking::Without;
            }
            _ if packet.protocol() == protocol::TCP => {
                match self.track_segment(number, is_reply, &mut flags, packet, settings) {
                    Ok(timeout) => timeout,
                    Err(Judgement::Reopens) => {
                        self.forget(number);
                        return Self::track_unknown(part, packet, arrival);
                    }
                    Err(_) => return Tracking::Known(number),
                }
            }
            _ if flags & SEEN_REPLY == 0 => Some(settings.datagram_timeout(packet.protocol())),
            _ if packet.protocol() != protocol::UDP => {
                Some(settings.datagram_timeout(packet.protocol()))
            }
            _ if now.saturating_sub(entry.near[0].load(Relaxed)) <= UDP_STREAM_AGE => {
                Some(settings.udp)
            }
            _ => {
                flags |= ASSURED;
                Some(settings.udp_stream)
            }
        };
        if is_reply && part != Part::Error {
            flags |= SEEN_REPLY;
        }
        if flags != old_flags {
            entry.flags.fetch_or(flags & !old_flags, Relaxed);
        }
        // A timeout of zero ends the connection at once.
        let expires = timeout.map(|timeout| if timeout == 0 { 0 } else { expiry(now, timeout) });
        if let Some(expires) = expires.filter(|&expires| expires != entry.expires.load(Relaxed)) {
            entry.expires.store(expires, Relaxed);
        }
        let state = match part {
            Part::Error => ct_state::RELATED,
            _ if flags & SEEN_REPLY != 0 => ct_state::ESTABLISHED,
            _ => ct_state::NEW,
        };
        set_connection(packet, state, flags & STATUS, is_reply, entry.mark.load(Relaxed));
        if flags & IS_KERNELS != 0 { Tracking::Kernels(number) } else { Tracking::Known(number) }
    }

    /// Returns the connection's new timeout, if the segment renews it.
    #[inline(always)]
    fn track_segment(
        &self,
        number: usize,
        is_reply: bool,
        flags: &mut u32,
        packet: &Packet<'_>,
        settings: &Settings,
    ) -> Result<Option<u32>, Judgement> {
        if *flags & IS_KERNELS != 0 {
            return Ok(Some(self.track_kernels_segment(number, flags, packet, settings)));
        }
        let segment = Segment::read(packet.transport).ok_or(Judgement::Invalid)?;
        let shares_windows = *flags & SHARES_WINDOWS != 0;
        if shares_windows {
            self.catch_up(number);
        }
        let old = self.table.tcp(number);
        let mut new = old;
        let seen = Seen { has_reply: *flags & SEEN_REPLY != 0, is_assured: *flags & ASSURED != 0 };
        let judgement = new.judge(&segment, is_reply, seen, settings.is_liberal);
        self.table.update_tcp(number, old, new);
        if shares_windows {
            self.share(number, &old, &new);
        }
        match judgement {
            Judgement::Advances => {}
            Judgement::Tolerated => return Ok(None),
            _ => return Err(judgement),
        }
        let timeout =
            settings.tcp_timeout(if segment.is_reset() { state::CLOSED } else { new.state });
        if seen.has_reply {
            if new.state == state::ESTABLISHED
                && matches!(old.state, state::SYN_RECEIVED | state::ESTABLISHED)
            {
                *flags |= ASSURED;
            }
            return Ok(Some(timeout));
        }
        Ok(match new.state {
            _ if segment.is_reset() => Some(0),
            // A repeated SYN must not keep a connection alive that nobody answers.
            _ if segment.is_syn() && old.state == state::SYN_SENT => None,
            state::ESTABLISHED => Some(timeout.min(settings.tcp_unacknowledged)),
            _ => Some(timeout),
        })
    }

    /// We may see only one direction of the kernel's connections, so they are only kept from timing out.
    #[inline(never)]
    fn track_kernels_segment(
        &self,
        number: usize,
        flags: &mut u32,
        packet: &Packet<'_>,
        settings: &Settings,
    ) -> u32 {
        let tcp_flags = packet[Slot::TcpFlags] as u8;
        let old = self.table.tcp(number);
        let mut new = old;
        // A reset may be forged, so data that follows one makes the connection last again.
        let has_data = Tcp::view(packet.transport)
            .is_some_and(|tcp| tcp.header_len() < packet.transport.len());
        if tcp_flags & (Tcp::FIN | Tcp::RST) != 0 {
            new.state = state::TIME_WAIT;
        } else if tcp_flags & Tcp::SYN != 0 {
            new.state = state::SYN_SENT;
        } else if has_data || old.state != state::TIME_WAIT {
            new.state = state::ESTABLISHED;
            *flags |= if *flags & SEEN_REPLY != 0 { ASSURED } else { 0 };
        }
        self.table.update_tcp(number, old, new);
        settings.tcp_timeout(new.state)
    }

    /// Records what the rules have done to the packet's connection. A new one is recorded only if
    /// `is_accepted`. Returns false if the table has no room for it.
    #[inline(always)]
    pub fn confirm(
        &self,
        tracking: Tracking,
        packet: &Packet<'_>,
        is_accepted: bool,
        arrival: Arrival<'_>,
    ) -> bool {
        match tracking {
            Tracking::New if is_accepted => return self.begin(packet, 0, arrival),
            Tracking::Known(number) | Tracking::Kernels(number) => {
                let mark = &self.table.entry(number).mark;
                if let Ok(new) = u32::try_from(packet[Slot::ConnectionMark])
                    && new != mark.load(Relaxed)
                {
                    mark.store(new, Relaxed);
                }
            }
            _ => {}
        }
        true
    }

    #[inline(never)]
    fn begin(&self, packet: &Packet<'_>, more_flags: u32, arrival: Arrival<'_>) -> bool {
        let Arrival { settings, now, inside, .. } = arrival;
        // The packet's fields may show the translated destination by now, so it is read again.
        let Some(Ok((mut flow, _))) = Packet::read(packet.frame, 0).as_ref().map(Flow::of) else {
            return true;
        };
        let Some(tcp) = first_state(packet, arrival) else { return true };
        if let Some(inside) = inside {
            flow.translate_destination(inside);
        }
        let timeout = match flow.protocol {
            protocol::TCP if tcp.state == state::ESTABLISHED => settings.tcp_unacknowledged,
            protocol::TCP => settings.tcp_timeout(tcp.state),
            other => settings.datagram_timeout(other),
        };
        let (key, is_from_higher) = flow.key();
        let record = Record {
            expires: expiry(now, timeout),
            mark: packet[Slot::ConnectionMark] as u32,
            flags: packet[Slot::Status] as u32
                | CONFIRMED
                | IS_SEEN
                | origin_flag(is_from_higher)
                | more_flags,
            tcp,
        };
        self.table.insert(&key, &record, false, now).is_some()
    }

    /// Notes that a reset of ours answers the packet.
    pub fn close(&self, tracking: Tracking, packet: &Packet<'_>, arrival: Arrival<'_>) {
        let Tracking::Known(number) = tracking else { return };
        let mut buffer = [0; MAX_RESET_LEN];
        let Some(mut reset) = write_reset(packet, &mut buffer).and_then(|it| Packet::read(it, 0))
        else {
            return;
        };
        if packet[Slot::Status] == ABSENT {
            // The answer to an invalid packet ends the connection only if it fits the windows.
            if arrival.inside.is_none() {
                self.track(&mut reset, arrival);
            }
        } else {
            let old = self.table.tcp(number);
            let mut closed = old;
            closed.state = state::CLOSED;
            self.table.update_tcp(number, old, closed);
            let expires = expiry(arrival.now, arrival.settings.tcp_timeout(state::CLOSED));
            self.table.entry(number).expires.store(expires, Relaxed);
        }
    }

    /// Ends the connection of an entry.
    pub fn forget(&self, number: usize) {
        self.table.entry(number).expires.store(0, Relaxed);
    }

    /// Ends our connections that `is_chosen` picks by their first flow, and returns how many those are.
    pub fn forget_all(&self, now: u32, is_chosen: impl Fn(&FlowKey) -> bool) -> usize {
        let chosen = |&number: &usize| {
            let Record { expires, flags, .. } = self.table.record(number);
            let flow = Flow::of_key(self.table.key(number), false);
            flags & IS_KERNELS == 0 && expires > now && is_chosen(&flow)
        };
        self.table.numbers().filter(chosen).map(|number| self.forget(number)).count()
    }

    /// Frees the entries that have timed out.
    pub fn sweep(&self, now: u32) {
        self.table.sweep(now);
    }
}

/// Whether a packet passes the kernel's checks of its UDP length and its checksum.
#[inline(always)]
fn is_sound(packet: &Packet<'_>, arrival: Arrival<'_>) -> bool {
    let is_verified = arrival.settings.verifies_checksums && !arrival.is_offloaded;
    (packet.protocol() != protocol::UDP || has_valid_udp_length(packet.transport))
        && (!is_verified || has_valid_checksum(packet))
}

/// Whether TCP in this state has completed its handshake.
pub fn is_past_handshake(tcp_state: u8) -> bool {
    (state::ESTABLISHED..=state::CLOSED).contains(&tcp_state)
}

fn origin_flag(is_from_higher: bool) -> u32 {
    if is_from_higher { BEGAN_AT_HIGHER_END } else { 0 }
}

/// The state after a connection's first packet, if `packet` can be that.
fn first_state(packet: &Packet<'_>, arrival: Arrival<'_>) -> Option<TcpState> {
    let mut tcp = TcpState::default();
    if packet.protocol() == protocol::TCP {
        let segment = Segment::read(packet.transport)?;
        tcp = TcpState::before(&segment, arrival.settings.picks_up_tcp)?;
        tcp.judge(&segment, false, Seen { has_reply: false, is_assured: false }, true);
    }
    tcp.started = arrival.now;
    Some(tcp)
}

#[inline(always)]
fn set_connection(packet: &mut Packet<'_>, state: u32, status: u32, is_reply: bool, mark: u32) {
    // The two states of translation are four bits above the two bits of the status.
    let translated = (status & (SOURCE_NAT | DESTINATION_NAT)) << 4;
    packet[Slot::State] = (state | translated).into();
    packet[Slot::Status] = status.into();
    packet[Slot::Direction] = is_reply.into();
    packet[Slot::ConnectionMark] = mark.into();
}
