//! One datagram to many receivers.

use super::Context;
use crate::account::reason;
use crate::{Batch, Frame};
use netslice_wire::Readdress;
use std::net::SocketAddr;

impl Context {
    /// Appends a UDP datagram to `batch` once for each of `destinations`, as if from `source`.
    ///
    /// The headers are read once, and the checksums are updated without a look at the payload. The
    /// last one is `frame` itself. What is not UDP in the family of `source` is dropped as
    /// `not_udp`, and a destination of another family is passed over.
    #[inline]
    pub fn fan_out(
        &mut self,
        mut frame: Frame,
        source: SocketAddr,
        destinations: &[SocketAddr],
        batch: &mut Batch,
    ) {
        let readdress =
            frame.packet_mut().ok().and_then(|packet| Readdress::from_source(packet, source));
        let Some(readdress) = readdress else { return self.discard(frame, "not_udp") };
        let mut destinations = destinations.iter().filter(|one| one.is_ipv4() == source.is_ipv4());
        let Some(&last) = destinations.next_back() else {
            return self.discard(frame, "no_receiver");
        };
        for &destination in destinations {
            match self.duplicate(&frame) {
                Some(mut copy) => {
                    readdress.to(destination, &mut copy);
                    batch.push(copy);
                }
                None => self.count_lost_copy(),
            }
        }
        readdress.to(last, &mut frame);
        batch.push(frame);
    }

    /// Counts a frame that should have been made, as created and dropped for `no_buffer`.
    #[cold]
    pub fn count_lost_copy(&mut self) {
        self.stock.books.created += 1;
        self.stock.books.dropped.add(reason::NO_BUFFER, 1);
    }
}
