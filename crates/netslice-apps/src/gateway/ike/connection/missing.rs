//! Finds the networks that have no child SA, and asks for children for them.
//!
//! Some peers take only one pair of networks in each child, and some grant a child only in `IKE_AUTH`.

use super::backoff::Backoff;
use super::children::MAX_CHILDREN;
use super::lifetime::SHORT_PAUSE;
use super::{Connection, Entry};
use crate::gateway::ike::SelectorPair;
use crate::gateway::ike::failure::Failure;
use crate::gateway::messages::PollContext;
use netslice::Time;
use std::collections::VecDeque;
use std::time::Duration;

/// How often we ask again for the networks that have no child SA.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// The longest pause before a request for a child.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// IKE SAs that have had no child for this long are deleted (§2.8).
const CHILDLESS_TIMEOUT: Duration = Duration::from_secs(60);

pub struct MissingChildren {
    /// The single pairs that we are about to ask for.
    wanted: VecDeque<SelectorPair>,
    /// Whether the peer has refused one child for all networks since it last granted a child, or since the last check.
    is_whole_refused: bool,
    request_backoff: Backoff,
    /// When to look for networks that have no child SA.
    next_check: Option<Time>,
    /// Where the next list begins, so that pairs which the peer refuses do not keep the others out.
    first_pair: usize,
    /// Since when there has been an IKE SA and no child.
    childless_since: Option<Time>,
    /// Whether the present IKE SAs have had a child.
    has_had_child: bool,
}

impl MissingChildren {
    pub fn new() -> Self {
        MissingChildren {
            wanted: VecDeque::new(),
            is_whole_refused: false,
            request_backoff: Backoff::up_to(LONGEST_PAUSE),
            next_check: None,
            first_pair: 0,
            childless_since: None,
            has_had_child: false,
        }
    }

    /// Has the next check happen no later than `time`.
    pub fn check_by(&mut self, time: Time) {
        self.next_check = Some(self.next_check.map_or(time, |planned| planned.min(time)));
    }

    pub fn check_unless_planned(&mut self, time: Time) {
        self.next_check.get_or_insert(time);
    }

    /// Forgets what was planned for earlier IKE SAs, and has the first check for a new one happen at `time`.
    pub fn restart(&mut self, time: Time) {
        self.wanted.clear();
        self.request_backoff.reset();
        self.next_check = Some(time);
    }

    pub fn on_child_made(&mut self) {
        self.has_had_child = true;
        self.is_whole_refused = false;
    }

    /// Puts off the next request for a child.
    pub fn pause(&mut self, now: Time) {
        self.request_backoff.pause(SHORT_PAUSE, now);
    }
}

impl Connection {
    /// Asks for the same child again after a pause (§2.25).
    pub(super) fn ask_again_later(&mut self, selectors: SelectorPair, now: Time) {
        // It goes last, so that it cannot hold up the others.
        if !self.missing.wanted.contains(&selectors) {
            self.missing.wanted.push_back(selectors);
        }
        self.missing.pause(now);
    }

    /// Whether a child SA on the path in use carries any part of `pair`.
    fn is_served(&self, pair: &SelectorPair) -> bool {
        self.open_children()
            .any(|child| child.selectors.overlaps(pair) && self.is_on_path(child.family))
    }

    /// The pairs of a local and a remote network that are not served.
    pub(super) fn unserved(&self) -> impl Iterator<Item = SelectorPair> {
        let has_all = self.sending().any(|session| session.selectors.is_none());
        // This spares the usual tunnel a search through all its pairs.
        let pairs = (!has_all).then(|| self.selectors.single_pairs());
        pairs.into_iter().flatten().filter(|pair| !self.is_served(pair))
    }

    fn has_no_child(&self) -> bool {
        self.open_children().next().is_none()
    }

    /// Lists the child SAs that are missing.
    pub(super) fn list_missing_if_due(&mut self, now: Time) {
        let is_due =
            self.missing.next_check.is_some_and(|at| now >= at) && self.missing.wanted.is_empty();
        if !is_due || !self.sas.iter().any(Entry::is_established) {
            return;
        }
        let mut wanted: VecDeque<_> = self.unserved().collect();
        if wanted.is_empty() {
            self.missing.next_check = None;
            return;
        }
        self.missing.next_check = Some(now + CHECK_INTERVAL);
        let room = MAX_CHILDREN.saturating_sub(self.open_children().count());
        if room == 0 {
            return self.fail(Failure::new("the networks need more than 64 child SAs"), now);
        }
        if wanted.len() > room {
            let first = self.missing.first_pair % wanted.len();
            self.missing.first_pair = first + room;
            wanted.rotate_left(first);
            wanted.truncate(room);
        }
        self.missing.is_whole_refused = false;
        self.missing.wanted = wanted;
    }

    pub(super) fn create_child(&mut self, index: usize, context: &mut PollContext<'_>) {
        if self.missing.wanted.is_empty()
            || !self.missing.request_backoff.is_over(context.now)
            || !self.is_on_path(self.sas[index].family)
        {
            return;
        }
        // One child for all networks comes first. Once a pair has its own, they may all need one.
        if self.has_no_child() && !self.missing.is_whole_refused {
            return self.ask_for_child(index, self.selectors.clone(), None, context);
        }
        while let Some(selectors) = self.missing.wanted.pop_front() {
            if !self.is_served(&selectors) {
                return self.ask_for_child(index, selectors, None, context);
            }
        }
    }

    /// Deletes the IKE SAs, so that the next `IKE_AUTH` can bring a child (§4).
    fn delete_ike_sas(&mut self) {
        self.sas.iter_mut().for_each(|entry| entry.lifetime.give_up());
    }

    /// A peer that has granted a child before, and now refuses every other, will probably grant a first one again.
    pub(super) fn on_new_child_refused(&mut self, selectors: &SelectorPair) {
        self.missing.is_whole_refused |= *selectors == self.selectors;
        self.missing.wanted.retain(|pair| pair != selectors);
        if self.missing.has_had_child && self.has_no_child() && self.missing.wanted.is_empty() {
            self.delete_ike_sas();
        }
    }

    pub(super) fn delete_childless_sas(&mut self, now: Time) {
        let has_sa = self.sas.iter().any(Entry::is_established);
        self.missing.has_had_child &= has_sa;
        if !has_sa || !self.has_no_child() {
            self.missing.childless_since = None;
        } else if now.since(*self.missing.childless_since.get_or_insert(now)) >= CHILDLESS_TIMEOUT {
            self.delete_ike_sas();
        }
    }
}
