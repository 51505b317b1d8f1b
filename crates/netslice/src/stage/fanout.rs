//! Making several frames of one: copies for many receivers, or fragments.

use super::Context;
use crate::base::account::reason;
use crate::frame::SMALL_FRAME;
use crate::{Batch, Frame};
use netslice_wire::header::Ethernet;
use netslice_wire::{Fragments, Readdress, ether_type};
use std::net::SocketAddr;

impl Context {
    /// Appends the fragments of an IP packet to `batch`, for a link of that MTU. Its
    /// [offloads](Self::finish_offloads) must be finished.
    ///
    /// IPv4's DF flag is not looked at. Only the source of an IPv6 packet may fragment it (RFC 8200 §4.5).
    pub fn fragment(&mut self, whole: Frame, mtu: usize, batch: &mut Batch) {
        let planned = match Ethernet::skip_tags(&whole) {
            Some((ether_type::IPV6, _)) => {
                Fragments::of_ipv6(&whole, mtu, self.ip_ids.take_random())
            }
            _ => Fragments::new(&whole, mtu),
        };
        let fragments = match planned {
            Ok(fragments) => fragments,
            Err(fault) => return self.discard(whole, fault.reason()),
        };
        for index in 0..fragments.count() {
            match self.alloc_like(&whole, fragments.len_of(index)) {
                Some(mut fragment) => {
                    fragments.write(index, &mut fragment);
                    batch.push(fragment);
                }
                None => self.count_lost_copy(),
            }
        }
        self.consume(whole);
    }

    /// Appends a packet to `batch` so that it fits `mtu`: as it is if it does, and otherwise in
    /// [fragments](Self::fragment). It may be in any offload state.
    #[inline]
    pub fn fit_to_mtu(&mut self, frame: Frame, mtu: usize, batch: &mut Batch) {
        let fits = |frame: &Frame| {
            frame.len() <= Ethernet::LEN + mtu || frame.offload().longest_packet(frame) <= mtu
        };
        if fits(&frame) {
            return batch.push(frame);
        }
        let first = batch.len();
        self.finish_offloads(frame, batch);
        for _ in first..batch.len() {
            match batch.0.remove(first) {
                short if fits(&short) => batch.push(short),
                long => self.fragment(long, mtu, batch),
            }
        }
    }

    /// Appends a UDP datagram to `batch` once for each of `destinations`, as if from `source`.
    ///
    /// The headers are read once, and the checksums are updated without a look at the payload. The
    /// last one is `frame` itself. What is not UDP in the family of `source` is dropped as
    /// `not_udp`. With a destination of another family it is dropped as `other_family`.
    #[inline]
    pub fn fan_out(
        &mut self,
        mut frame: Frame,
        source: SocketAddr,
        destinations: &[SocketAddr],
        batch: &mut Batch,
    ) {
        let readdress = frame.packet().ok().and_then(|packet| Readdress::new(&packet, source));
        let Some(readdress) = readdress else { return self.discard(frame, "not_udp") };
        let Some((&last, others)) = destinations.split_last() else {
            return self.discard(frame, "no_receiver");
        };
        if destinations.iter().any(|one| one.is_ipv4() != source.is_ipv4()) {
            return self.discard(frame, "other_family");
        }
        let first = batch.len();
        let pool = &mut self.pool.buffers;
        match frame.len() {
            ..=SMALL_FRAME => pool.take_many(others.len(), &mut batch.0),
            len => batch.0.extend(others.iter().map_while(|_| pool.alloc(len))),
        }
        let copies = &mut batch[first..];
        for (copy, &destination) in copies.iter_mut().zip(others) {
            readdress.to(destination, copy.become_copy_of(&frame));
        }
        self.pool.counters.created += copies.len() as u64;
        (copies.len()..others.len()).for_each(|_| self.count_lost_copy());
        readdress.to(last, &mut frame);
        batch.push(frame);
    }

    /// Counts a frame that should have been made, as created and dropped for `no_buffer`.
    #[cold]
    pub fn count_lost_copy(&mut self) {
        self.pool.counters.created += 1;
        self.pool.counters.dropped.add(reason::NO_BUFFER, 1);
    }
}
