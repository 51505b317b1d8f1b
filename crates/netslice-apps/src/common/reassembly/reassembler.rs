//! IP reassembly for a user's stage.

use super::strict::BAD_FRAGMENT;
use super::{Fragment, StrictQueue};
use netslice::wire::header::{Ethernet, Vlan};
use netslice::{Batch, Bucket, Buckets, Context, Frame, Needs, Offloads, Replication, Stage, Time};
use std::any::Any;

/// Puts the fragments of IPv4 and IPv6 together. Each replica has its own.
///
/// An endpoint calls [`reassemble`](Self::reassemble), and a stage that forwards calls
/// [`filter`](Self::filter). It is also a stage itself, which sends whole datagrams on.
///
/// A datagram whose fragments overlap is dropped as `bad_fragment` (RFC 5722). One that lacks a part
/// after 30 s is dropped as `incomplete`, and so is the oldest once 256 fragments wait.
pub struct Reassembler {
    queue: StrictQueue<Bucket>,
    /// Scratch space, which is empty between calls.
    pending: Batch,
    fragments: Batch,
}

impl Default for Reassembler {
    fn default() -> Self {
        Reassembler {
            queue: StrictQueue::new(),
            pending: Batch::with_capacity(8192),
            fragments: Batch::with_capacity(Self::MAX_WAITING),
        }
    }
}

impl Reassembler {
    /// The most frames that wait, for [`Needs::holds`].
    pub const MAX_WAITING: usize = StrictQueue::<Bucket>::MAX_FRAGMENTS;
    /// The most large frames that it holds or makes of one batch, for [`Needs::holds_large`].
    pub const MAX_LARGE: usize = StrictQueue::<Bucket>::MAX_LARGE + 64;

    /// What a stage with a reassembler needs: buffers, and all traffic of two hosts on one replica.
    pub fn needs() -> Needs {
        let needs = Needs::new().holds(Self::MAX_WAITING).holds_large(Self::MAX_LARGE);
        needs.offloads(Offloads::SuperFrames).replication(Replication::ByFlow(Frame::flow_hash))
    }

    /// Takes the fragments out of `batch`. Each datagram takes the place of the fragment that completes it.
    #[inline]
    pub fn reassemble(&mut self, batch: &mut Batch, cx: &mut Context) {
        if batch.iter().all(|frame| Fragment::of_frame(frame).is_none()) {
            return;
        }
        let mut pending = std::mem::take(&mut self.pending);
        batch.drain().for_each(|frame| pending.push(frame));
        for frame in pending.drain() {
            if let Some(whole) = self.add(frame, cx) {
                cx.consume_all(&mut self.fragments);
                batch.push(whole);
            }
        }
        self.pending = pending;
    }

    /// Drops the packets of `batch` for which `judge` gives a reason.
    ///
    /// `judge` sees only whole datagrams. Fragments wait for theirs, and are then all dropped, or all
    /// put back into the batch as they came.
    pub fn filter(
        &mut self,
        batch: &mut Batch,
        cx: &mut Context,
        mut judge: impl FnMut(&mut Frame, &mut Context) -> Result<(), &'static str>,
    ) {
        let mut pending = std::mem::take(&mut self.pending);
        batch.drain().for_each(|frame| pending.push(frame));
        for frame in pending.drain() {
            let Some(mut whole) = self.add(frame, cx) else { continue };
            let verdict = judge(&mut whole, cx);
            if self.fragments.is_empty() {
                self.fragments.push(whole);
            } else {
                cx.consume(whole);
            }
            match verdict {
                Ok(()) => self.fragments.drain().for_each(|frame| batch.push(frame)),
                Err(reason) => cx.discard_all(&mut self.fragments, reason),
            }
        }
        self.pending = pending;
    }

    /// Returns the datagram that `frame` is or completes. Its fragments are left in `self.fragments`.
    #[inline]
    fn add(&mut self, mut frame: Frame, cx: &mut Context) -> Option<Frame> {
        let Some(header) = Fragment::of_frame(&frame) else { return Some(frame) };
        let link = (side(&frame, cx.input()), frame.bucket());
        let (mut whole, _) = self.queue.add(header, link, frame, &mut self.fragments, cx)?;
        // A second Fragment header would hide the ports from the stage.
        if Fragment::of_frame(&whole).is_some() {
            cx.consume(whole);
            cx.discard_all(&mut self.fragments, BAD_FRAGMENT);
            return None;
        }
        // A mark of congestion on any fragment is the datagram's (RFC 3168 §5.3).
        const CONGESTION_EXPERIENCED: u8 = 0b11;
        let is_marked = |it: &Frame| {
            it.packet().is_ok_and(|it| {
                it.traffic_class() & CONGESTION_EXPERIENCED == CONGESTION_EXPERIENCED
            })
        };
        if self.fragments.iter().any(is_marked)
            && let Ok(mut packet) = whole.packet_mut()
        {
            packet.set_traffic_class(packet.traffic_class() | CONGESTION_EXPERIENCED);
        }
        Some(whole)
    }

    /// Drops the fragments that have waited for too long. Call it from [`Stage::timer`].
    pub fn expire(&mut self, cx: &mut Context) {
        self.queue.expire(cx.now(), cx);
    }

    /// Drops all fragments that wait. Call it from [`Stage::finish`].
    pub fn clear(&mut self, cx: &mut Context) {
        self.queue.expire(Time::from_nanos(u64::MAX), cx);
    }
}

/// Tells apart the links that fragments come from: the input, and the VLANs of up to two tags.
fn side(frame: &[u8], input: usize) -> u64 {
    let network = Ethernet::skip_tags(frame).map_or(Ethernet::LEN, |(_, network)| network);
    let tags = frame.get(Ethernet::LEN..network).unwrap_or_default().chunks(Vlan::LEN);
    let ids =
        tags.take(2).filter_map(Vlan::view).fold(0, |ids, tag| ids << 16 | u64::from(tag.id()));
    (input as u64) << 32 | ids
}

impl Buckets for Reassembler {
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any) {
        let Some(to) = to.downcast_mut::<Self>() else { return };
        self.queue.move_to(&mut to.queue, |own| own == bucket);
    }
}

impl Stage for Reassembler {
    fn needs(&self) -> Needs {
        Self::needs().inputs(1..=2).outputs(1..=2)
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(self)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.reassemble(batch, cx);
        cx.send_all(cx.opposite(), batch);
    }

    fn timer(&mut self, cx: &mut Context) {
        self.expire(cx);
    }

    fn finish(&mut self, cx: &mut Context) {
        self.clear(cx);
    }
}
