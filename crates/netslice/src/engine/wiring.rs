//! The rings and routes that a placement needs, for each thread.

use super::edge::{Doorbell, Inbox, Outbox, edge};
use super::ordered::{Caller, Line};
use crate::graph::{Layout, Placement, Seats, Spread, Target};
use crate::{Bucket, Frame, Replication};
use std::collections::BTreeSet;
use std::sync::Arc;

/// The way to a replica: an outbox, or `None` if it is on this thread.
pub type Way = Option<usize>;

/// What one thread does with the frames for one inlet.
pub enum Route {
    One(Way),
    ByFlow {
        key: fn(&mut Frame) -> u32,
        /// In place of the key.
        classifier: Option<crate::stage::Classifier>,
        owners: Arc<[u8; Bucket::COUNT]>,
        ways: Vec<Way>,
    },
    InTurn {
        ways: Vec<Way>,
        next: usize,
    },
    /// The index of the caller.
    Ordered(usize),
    /// The stage names the replica.
    Handed(Vec<Way>),
}

#[derive(Default)]
pub struct Wiring {
    /// By inlet.
    pub routes: Vec<Route>,
    /// These three come with their inlet.
    pub outboxes: Vec<(usize, Outbox<Frame>)>,
    pub inboxes: Vec<(usize, Inbox<Frame>)>,
    pub callees: Vec<(usize, Line)>,
    pub callers: Vec<Caller>,
}

impl Wiring {
    /// The wiring of every thread. `budget` is how many frames a pool has to spare for rings.
    pub fn all(
        layout: &Layout,
        placement: &Placement,
        bells: &[Arc<Doorbell>],
        budget: usize,
    ) -> Vec<Self> {
        let size = (budget / bells.len()).clamp(256, 1024).next_power_of_two();
        let mut all: Vec<_> = bells.iter().map(|_| Wiring::default()).collect();
        for inlet in 0..layout.inlets.len() {
            let threads_of = |sender| match sender {
                Target::Port(_) => (0..placement.slices).collect(),
                // What such a stage sends goes on from the thread that gave it the batch.
                Target::Stage { node, .. }
                    if placement.nodes[node].spread == Some(Spread::Ordered) =>
                {
                    (0..bells.len()).collect()
                }
                Target::Stage { node, .. } => placement.nodes[node].hosts.clone(),
            };
            let senders: BTreeSet<_> =
                layout.senders(inlet).into_iter().flat_map(threads_of).collect();
            for from in 0..bells.len() {
                let mut electrician = Electrician { all: &mut all, bells, size, inlet, from };
                let route = if senders.contains(&from) {
                    electrician.route(layout, placement)
                } else {
                    Route::One(None)
                };
                all[from].routes.push(route);
            }
        }
        all
    }

    #[inline]
    pub fn crosses_threads(&self) -> bool {
        self.outboxes.len() + self.inboxes.len() + self.callers.len() + self.callees.len() > 0
    }

    pub fn lines(&self) -> impl Iterator<Item = &Line> {
        let calling = self.callers.iter().flat_map(|caller| &caller.lines);
        calling.chain(self.callees.iter().map(|(_, line)| line))
    }

    /// Whether another thread has sent something that can be taken now.
    pub fn has_news(&self) -> bool {
        self.inboxes.iter().any(|(_, inbox)| !inbox.is_empty())
            || self.callees.iter().any(|(_, line)| line.has_news())
            || self.callers.iter().any(Caller::has_news)
    }

    pub fn has_backlog(&self) -> bool {
        self.outboxes.iter().any(|(_, outbox)| !outbox.backlog.is_empty())
            || self.lines().any(|line| !line.outbox.backlog.is_empty())
            || self.callers.iter().any(|caller| caller.excess() > 0)
    }

    /// How many more entries this thread has put into rings than it has taken out.
    pub fn balance(&self) -> i64 {
        let sent = self.outboxes.iter().map(|(_, outbox)| outbox.sent as i64);
        let received = self.inboxes.iter().map(|(_, inbox)| -(inbox.received as i64));
        let lines = self.lines().map(|line| line.outbox.sent as i64 - line.inbox.received as i64);
        sent.chain(received).chain(lines).sum()
    }
}

/// Lays the rings from one thread to one inlet.
struct Electrician<'a> {
    all: &'a mut [Wiring],
    bells: &'a [Arc<Doorbell>],
    size: usize,
    inlet: usize,
    from: usize,
}

impl Electrician<'_> {
    fn route(&mut self, layout: &Layout, placement: &Placement) -> Route {
        // A thread always takes the same way, so its frames stay in order.
        let Target::Stage { node, handed, .. } = layout.inlets[self.inlet].target else {
            return Route::One(self.way(self.from % placement.slices));
        };
        let seats @ Seats { spread, owners, .. } = &placement.nodes[node];
        let threads = seats.active();
        match (spread, threads) {
            _ if handed => Route::Handed(self.ways(threads)),
            (None, _) | (_, [_]) => Route::One(self.way(threads[self.from % threads.len()])),
            (Some(Spread::Flow), _) => {
                let key = match layout.nodes[node].needs.replication {
                    Replication::ByFlow(key) => key,
                    _ => Frame::flow_hash,
                };
                let classifier = layout.nodes[node].needs.classifier.clone();
                Route::ByFlow {
                    key,
                    classifier,
                    owners: Arc::clone(owners),
                    ways: self.ways(threads),
                }
            }
            (Some(Spread::Unordered), _) => Route::InTurn { ways: self.ways(threads), next: 0 },
            (Some(Spread::Ordered), _) => {
                let line = |&to: &usize| {
                    let (ours, theirs) =
                        Line::pair(self.size, &self.bells[self.from], &self.bells[to]);
                    self.all[to].callees.push((self.inlet, theirs));
                    ours
                };
                let caller = Caller::new(node, threads.iter().map(line).collect(), self.size);
                self.all[self.from].callers.push(caller);
                Route::Ordered(self.all[self.from].callers.len() - 1)
            }
        }
    }

    fn ways(&mut self, threads: &[usize]) -> Vec<Way> {
        threads.iter().map(|&to| self.way(to)).collect()
    }

    fn way(&mut self, to: usize) -> Way {
        (to != self.from).then(|| {
            let (outbox, inbox) = edge(self.size, &self.bells[to]);
            self.all[to].inboxes.push((self.inlet, inbox));
            self.all[self.from].outboxes.push((self.inlet, outbox));
            self.all[self.from].outboxes.len() - 1
        })
    }
}
