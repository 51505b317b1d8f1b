//! What a port does to received frames before a stage sees them.

use super::classifier::Filter;
use crate::base::account::reason;
use crate::frame::CountedPool;
use crate::{Batch, Frame};
use netslice_wire::{Mac, neighbour};
use std::net::IpAddr;

#[derive(Clone, Debug)]
pub struct SoftwareFilter {
    /// For ports that have no kernel to run it.
    pub filter: Option<Filter>,
    /// Those of `addr=`.
    pub addresses: Vec<IpAddr>,
    pub mac: Mac,
    pub is_router: bool,
    /// Whether the stage also gets the questions that were answered.
    pub shows_questions: bool,
}

impl SoftwareFilter {
    /// Takes out of `frames[first..]` what the stage is not to see. Answers go to `replies`.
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
            self.question(frame).is_some() && !self.shows_questions || self.rejects(frame)
        });
        for frame in hidden {
            if self.answer(&frame, replies, pool) {
                pool.consume(frame)
            } else {
                pool.discard(frame, reason::FILTERED)
            }
        }
        for frame in frames[first..].iter().filter(|_| self.shows_questions) {
            self.answer(frame, replies, pool);
        }
    }

    fn rejects(&self, frame: &Frame) -> bool {
        self.filter.as_ref().is_some_and(|filter| !filter.matches(frame, frame.len()))
    }

    fn question<'a>(&self, frame: &'a Frame) -> Option<neighbour::Question<'a>> {
        let question = (!self.addresses.is_empty()).then(|| neighbour::Question::read(frame))?;
        question.filter(|question| self.addresses.contains(&question.target()))
    }

    fn answer(&self, frame: &Frame, replies: &mut Batch, pool: &mut CountedPool) -> bool {
        let Some(question) = self.question(frame) else { return false };
        if let Some(mut reply) = pool.create(question.answer_len()) {
            if self.is_router {
                question.write_router_answer(self.mac, &mut reply)
            } else {
                question.write_answer(self.mac, &mut reply)
            }
            replies.push(reply);
        }
        true
    }
}
