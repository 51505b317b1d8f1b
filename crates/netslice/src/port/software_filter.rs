//! What a port does to received frames before a stage sees them.

use super::classifier::Filter;
use crate::base::account::reason;
use crate::frame::CountedPool;
use crate::{Batch, Frame};
use netslice_wire::{Mac, neighbour};
use std::net::IpAddr;

/// Applies `filter=` in user space, and answers ARP requests and neighbour solicitations.
#[derive(Clone, Debug)]
pub struct SoftwareFilter {
    /// The port's `filter=`, unless the kernel runs it.
    pub filter: Option<Filter>,
    /// The addresses to answer for.
    pub addresses: Vec<IpAddr>,
    pub mac: Mac,
    pub is_router: bool,
    /// Whether the stage also gets the requests that were answered.
    pub shows_requests: bool,
}

impl SoftwareFilter {
    /// Removes from `frames[first..]` what the stage is not to see. Replies go to `replies`.
    pub fn apply(
        &self,
        frames: &mut Vec<Frame>,
        first: usize,
        replies: &mut Batch,
        pool: &mut CountedPool,
    ) {
        let is_ipv4 = |frame: &Frame| frame.get(12..14) == Some(&[8, 0]);
        if self.filter.is_none() && frames[first..].iter().all(is_ipv4) {
            return;
        }
        let hidden = frames.extract_if(first.., |frame| {
            (self.request(frame).is_some() && !self.shows_requests) || self.rejects(frame)
        });
        for frame in hidden {
            if self.answer(&frame, replies, pool) {
                pool.consume(frame)
            } else {
                pool.discard(frame, reason::FILTERED)
            }
        }
        if self.shows_requests {
            for frame in &frames[first..] {
                self.answer(frame, replies, pool);
            }
        }
    }

    fn rejects(&self, frame: &Frame) -> bool {
        self.filter.as_ref().is_some_and(|filter| !filter.matches(frame, frame.len()))
    }

    /// The ARP request or neighbour solicitation in `frame`, if it is for one of our addresses.
    fn request<'a>(&self, frame: &'a Frame) -> Option<neighbour::Question<'a>> {
        if self.addresses.is_empty() {
            return None;
        }
        let request = neighbour::Question::read(frame);
        request.filter(|request| self.addresses.contains(&request.target()))
    }

    /// Replies if `frame` is a request for one of our addresses, and returns whether it is.
    fn answer(&self, frame: &Frame, replies: &mut Batch, pool: &mut CountedPool) -> bool {
        let Some(request) = self.request(frame) else { return false };
        if let Some(mut reply) = pool.create(request.answer_len()) {
            if self.is_router {
                request.write_router_answer(self.mac, &mut reply)
            } else {
                request.write_answer(self.mac, &mut reply)
            }
            replies.push(reply);
        }
        true
    }
}
