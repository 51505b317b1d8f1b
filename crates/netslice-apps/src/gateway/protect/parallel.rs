//! Lets all replicas work on one SA, which is all that an IKE peer may allow.
//!
//! A peer's anti-replay window can be as small as 32 packets. So each replica encrypts a block of sequence numbers,
//! and one replica sends the blocks in their order. Inbound, the replica that receives an SA's packets passes some
//! batches to others to decrypt, and delivers them in the order in which they came.

use super::EspReplica;
use super::order::{BLOCK_TIMEOUT, Resequencer, Tag, Tickets};
use crate::common::esp;
use crate::gateway::shared::GatewayView;
use crate::gateway::{LAN, outer};
use netslice::wire::header::Ethernet;
use netslice::wire::protocol;
use netslice::{Batch, Context, Frame};
use std::time::Duration;

/// How many replicas the tunnels' sending is spread over.
pub const SENDERS: usize = 64;
/// A smaller batch shows that this replica keeps up, and is not worth another core's cache misses.
const BUSY_FRAMES: usize = 32;
const BUSY_BYTES: usize = 128 << 10;
/// How many batches may be with each other replica to be decrypted.
const JOBS_PER_HELPER: usize = 4;
/// How often a slice that waits for another looks again. Its ports stay held a little longer than that.
const RECHECK_INTERVAL: Duration = Duration::from_micros(20);
const HOLD_TIME: Duration = Duration::from_millis(1);

/// A replica's part in the work on shared SAs.
pub struct Parallel {
    to_wan: Resequencer,
    to_lan: Resequencer,
    open_tickets: Tickets,
    /// How many of our batches other replicas have.
    jobs: usize,
    /// Counts the batches that were worth sharing, to give each replica its turn.
    turn: usize,
    /// The replica that sends what we have last encrypted.
    last_sender: usize,
    is_holding_ports: bool,
    /// Scratch space, which is empty between calls.
    job: Batch,
}

impl Parallel {
    pub fn new() -> Self {
        Parallel {
            to_wan: Resequencer::new(),
            to_lan: Resequencer::new(),
            open_tickets: Tickets::default(),
            jobs: 0,
            turn: 0,
            last_sender: 0,
            is_holding_ports: false,
            job: Batch::with_capacity(8192),
        }
    }

    pub fn finish(&mut self, cx: &mut Context) {
        self.to_wan.discard_all(cx);
        self.to_lan.discard_all(cx);
    }
}

#[cfg(test)]
impl super::Protect {
    /// The order of the batches that this replica has received.
    pub(in crate::gateway) fn open_tickets(&self) -> &Tickets {
        &self.replica.as_ref().unwrap().parallel.open_tickets
    }
}

/// The replica that sends for the tunnel with `mark`.
#[inline]
pub fn sender_of(mark: u32, cx: &Context) -> usize {
    mark as usize % cx.replicas().min(SENDERS)
}

/// The SPI of a frame, if that is ESP with the usual outer headers.
#[inline]
fn spi_of(frame: &[u8]) -> Option<u32> {
    let (is_ipv6, protocol) = match *frame.get(12..24)? {
        [0x08, 0x00, 0x45, .., protocol] => (false, protocol),
        [0x86, 0xdd, .., protocol, _, _, _] => (true, protocol),
        _ => return None,
    };
    if ![protocol::UDP, esp::PROTOCOL].contains(&protocol) {
        return None;
    }
    let start = Ethernet::LEN + outer::len(is_ipv6, protocol == protocol::UDP);
    Some(u32::from_be_bytes(*frame.get(start..)?.first_chunk()?))
}

/// Whether a batch is large, and all of one shared SA.
#[inline]
fn is_worth_sharing(batch: &Batch, view: &GatewayView) -> bool {
    let is_large = batch.len() >= BUSY_FRAMES
        || batch.iter().map(|frame| frame.len()).sum::<usize>() >= BUSY_BYTES;
    let Some(spi) = batch.first().and_then(|frame| spi_of(frame)) else { return false };
    let is_shared = view.inbound.get(&spi).is_some_and(|sa| sa.session.is_shared());
    // Every tunnel's mark has to fit in a tag, since a super-frame may also have packets of other SAs.
    let marks_fit = view.highest_mark <= u16::MAX.into();
    // A frame with a mark of its own would lose that.
    is_large
        && is_shared
        && marks_fit
        && batch.iter().all(|frame| spi_of(frame) == Some(spi) && frame.mark() == 0)
}

impl EspReplica {
    /// Gives the frames in `sealed`, which are one block, to the replica that sends them.
    pub(super) fn send_in_order(&mut self, sender: usize, ticket: u16, cx: &mut Context) {
        self.parallel.last_sender = sender;
        if sender == cx.replica() {
            let tickets = &self.shared.send_tickets[sender];
            self.parallel.to_wan.add_own(ticket, &mut self.sealed, tickets, cx);
            self.parallel.to_wan.release(tickets, &mut self.sealed);
        } else {
            Tag { is_done: true, is_last: true, ticket, value: 0 }.hand_over(
                &mut self.sealed,
                sender,
                cx,
            );
        }
        self.pace(cx);
    }

    /// Takes the frames that other replicas have encrypted out of `batch`, and sends those whose turn it is.
    pub(super) fn take_sealed(&mut self, batch: &mut Batch, cx: &mut Context) {
        let Some(tickets) = self.shared.send_tickets.get(cx.replica()) else { return };
        for frame in batch.extract(|frame| Tag::of(frame).is_some()) {
            if let Some(tag) = Tag::of(&frame) {
                self.parallel.to_wan.add(tag, frame, tickets, cx);
            }
        }
        self.parallel.to_wan.release(tickets, &mut self.sealed);
        self.send_sealed(cx);
        self.pace(cx);
    }

    /// The replica to decrypt a batch, if that is another.
    fn helper_for(&mut self, batch: &Batch, view: &GatewayView, cx: &Context) -> Option<usize> {
        if self.parallel.jobs >= JOBS_PER_HELPER * (cx.replicas() - 1)
            || !is_worth_sharing(batch, view)
        {
            return None;
        }
        self.parallel.turn += 1;
        Some(self.parallel.turn % cx.replicas()).filter(|&replica| replica != cx.replica())
    }

    /// Decrypts a batch from the WAN or has another replica do that, and delivers what is next.
    pub(super) fn receive_in_order(
        &mut self,
        batch: &mut Batch,
        view: &GatewayView,
        cx: &mut Context,
    ) {
        let helper = if view.has_ike { self.helper_for(batch, view, cx) } else { None };
        let is_next = !view.has_ike || self.parallel.open_tickets.outstanding() == 0;
        if helper.is_none() && is_next {
            self.receive(batch, false, view, cx);
            return cx.send_all(LAN, &mut self.opened);
        }
        if self.parallel.open_tickets.are_used_up() {
            return cx.discard_all(batch, "backlog");
        }
        let ticket = self.parallel.open_tickets.issue(|| {});
        if let Some(helper) = helper {
            self.parallel.jobs += 1;
            cx.count("batches_shared", 1);
            let tag = Tag { is_done: false, is_last: true, ticket, value: cx.replica() as u16 };
            tag.hand_over(batch, helper, cx);
        } else {
            self.receive(batch, false, view, cx);
            let Parallel { to_lan, open_tickets, .. } = &mut self.parallel;
            to_lan.add_own(ticket, &mut self.opened, open_tickets, cx);
            to_lan.release(open_tickets, &mut self.opened);
            cx.send_all(LAN, &mut self.opened);
        }
        self.pace(cx);
    }

    /// Takes what another replica has handed over from the WAN's side.
    pub(super) fn receive_handed(
        &mut self,
        batch: &mut Batch,
        view: &GatewayView,
        cx: &mut Context,
    ) {
        let mut job = std::mem::take(&mut self.parallel.job);
        let mut frames = batch.extract(|frame| Tag::of(frame).is_some()).peekable();
        while let Some(mut frame) = frames.next() {
            let Some(tag) = Tag::of(&frame) else { continue };
            if tag.is_done {
                let Parallel { to_lan, open_tickets, jobs, .. } = &mut self.parallel;
                *jobs = jobs.saturating_sub(tag.is_last.into());
                to_lan.add(tag, frame, open_tickets, cx);
                continue;
            }
            frame.set_mark(0);
            job.push(frame);
            let is_same_block = |next: &Frame| {
                Tag::of(next).is_some_and(|it| {
                    !it.is_done && it.ticket == tag.ticket && it.value == tag.value
                })
            };
            if !frames.peek().is_some_and(is_same_block) {
                self.receive(&mut job, true, view, cx);
                Tag { is_done: true, ..tag }.hand_over(&mut self.opened, tag.value.into(), cx);
            }
        }
        drop(frames);
        self.parallel.job = job;
        self.receive(batch, true, view, cx);
        self.parallel.to_lan.release(&self.parallel.open_tickets, &mut self.opened);
        cx.send_all(LAN, &mut self.opened);
        self.pace(cx);
    }

    /// Keeps this slice from running far ahead of the replicas that it waits for.
    fn pace(&mut self, cx: &mut Context) {
        let Parallel { open_tickets, last_sender, is_holding_ports, .. } = &mut self.parallel;
        let is_ahead = open_tickets.calls_for_pause()
            || self.shared.send_tickets[*last_sender].calls_for_pause();
        if is_ahead {
            cx.hold_ports_until(cx.now() + HOLD_TIME);
        } else if *is_holding_ports {
            cx.hold_ports_until(cx.now());
        }
        *is_holding_ports = is_ahead;
        cx.wake_at(cx.now() + if is_ahead { RECHECK_INTERVAL } else { BLOCK_TIMEOUT });
    }

    /// No frame is between replicas during a remap, so a block that is still awaited is lost.
    pub(super) fn forget_lost_blocks(&mut self, cx: &mut Context) {
        let Parallel { to_wan, to_lan, open_tickets, jobs, last_sender, .. } = &mut self.parallel;
        to_lan.give_up(open_tickets, &mut self.spare);
        // A sender that stays may already have new tickets out, and has a timer for the old ones.
        if cx.replica() >= cx.replicas()
            && let Some(tickets) = self.shared.send_tickets.get(cx.replica())
        {
            to_wan.give_up(tickets, &mut self.spare);
        }
        cx.discard_all(&mut self.spare, "backlog");
        *jobs = 0;
        *last_sender = 0;
        self.pace(cx);
    }

    /// Gives up lost blocks, and lets a slice that has waited go on.
    pub(super) fn parallel_timer(&mut self, cx: &mut Context) {
        let Parallel { to_wan, to_lan, open_tickets, jobs, .. } = &mut self.parallel;
        to_lan.expire(cx.now(), open_tickets, &mut self.opened);
        cx.send_all(LAN, &mut self.opened);
        let mut is_waiting = open_tickets.outstanding() > 0;
        if !is_waiting {
            *jobs = 0;
        }
        if cx.replica() < cx.replicas()
            && let Some(tickets) = self.shared.send_tickets.get(cx.replica())
        {
            to_wan.expire(cx.now(), tickets, &mut self.sealed);
            is_waiting |= tickets.outstanding() > 0;
            self.send_sealed(cx);
        }
        if is_waiting || self.parallel.is_holding_ports {
            self.pace(cx);
        }
    }
}
