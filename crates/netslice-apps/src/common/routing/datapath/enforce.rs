//! Applying the host's policy to a batch, and carrying out each verdict.

use super::admit::{IpFields, count_hop};
use super::route_queries::RouteQueries;
use super::settled::{LookAhead, Settled};
use super::slow_path::SlowPath;
use super::traversal::{Exit, HOST_POLICY, Traversal, Verdict};
use crate::common::firewall::tracker::{Arrival, seconds};
use crate::common::firewall::{
    self, Audit, Defragmenter, Environment, LogSender, Notes, Outcome, Packet, Phase,
    ReplicaCounters,
};
use crate::common::mss::{is_syn, lower_mss};
use crate::common::routing::policy::{Devices, HostPolicy, Role};
use crate::common::routing::table::{Fib, Snapshot};
use netslice::kernel::conntrack::Conntrack;
use netslice::kernel::nftables::Rejection;
use netslice::{Batch, Context, Frame, TableReader, Time};
use std::cell::Cell;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

/// How long `ctl health` remembers a packet that neither we nor the kernel could forward.
const STRANDED_MEMORY: Duration = Duration::from_secs(60);

/// The destination that a NAT will give a frame, if it translates that. The error is a drop reason.
pub type Translation<'a> = &'a dyn Fn(&[u8]) -> Result<Option<SocketAddrV4>, &'static str>;

/// How the frames of a batch cross a stage.
#[derive(Clone, Copy)]
pub struct Crossing<'a> {
    pub input: usize,
    /// `None` where the routes decide.
    pub output: Option<usize>,
    pub translation: Option<Translation<'a>>,
}

impl Crossing<'_> {
    pub fn routed(input: usize) -> Self {
        Crossing { input, output: None, translation: None }
    }

    pub fn between(input: usize, output: usize) -> Self {
        Crossing { input, output: Some(output), translation: None }
    }
}

/// One replica's part in the host's policy.
pub struct Enforcer {
    pub role: Role,
    pub policy: TableReader<HostPolicy>,
    pub counters: Arc<ReplicaCounters>,
    /// The rules' notes on the last packet that passed while `is_auditing`.
    pub audit: Audit,
    pub is_auditing: bool,
    log: Option<LogSender>,
    defragmenter: Defragmenter,
    ahead: LookAhead,
    /// Scratch space for the fragments of a datagram that is complete.
    fragments: Batch,
    pub executor: Executor,
}

/// Carries out verdicts.
pub struct Executor {
    /// The accepted frames that the stage has more to do with.
    passed: Batch,
    /// More such frames, which are [diverted](Exit::Diverted), and the target of each.
    diverted: Batch,
    diversions: Vec<u32>,
    /// The answers to rejected packets, for a stage that does not route them.
    pub answers: Batch,
    /// `None` unless connections can be handed back.
    conntrack: Option<Conntrack>,
    /// When a packet has last been [stranded](Verdict::Stranded), and by which rule.
    pub stranded: Option<(Time, Option<u32>)>,
}

/// What the verdicts on all frames of a batch depend on.
struct BatchFacts<'a> {
    role: Role,
    crossing: Crossing<'a>,
    routes: RouteQueries<'a>,
    environment: &'a Environment<'a>,
    arrival: Arrival<'a>,
    may_hand_back: [bool; 2],
}

/// What executing a verdict needs besides the frame.
struct Surroundings<'a> {
    crossing: Crossing<'a>,
    slow: &'a mut SlowPath,
    cx: &'a mut Context,
}

impl Enforcer {
    pub fn new(
        role: Role,
        policy: TableReader<HostPolicy>,
        counters: Arc<ReplicaCounters>,
        log: Option<LogSender>,
        conntrack: Option<Conntrack>,
    ) -> Self {
        let executor = Executor {
            passed: Batch::with_capacity(8192),
            diverted: Batch::with_capacity(8192),
            diversions: Vec::with_capacity(8192),
            answers: Batch::with_capacity(8192),
            conntrack,
            stranded: None,
        };
        Enforcer {
            role,
            policy,
            counters,
            audit: Audit::default(),
            is_auditing: false,
            log,
            defragmenter: Defragmenter::new(),
            ahead: LookAhead::new(),
            fragments: Batch::with_capacity(Defragmenter::MAX_FRAGMENTS),
            executor,
        }
    }

    /// For IPv4 and for IPv6, whether the kernel would forward what is handed back from `input`.
    #[inline]
    pub fn may_hand_back(&mut self, input: usize, cx: &Context) -> [bool; 2] {
        let is_allowed = match self.role {
            Role::Router => true,
            // The kernel would let strangers in.
            Role::Nat { outside } => input != outside,
            Role::Tunnel { .. } | Role::Wire => false,
        };
        let forwards = self.policy.current().devices.get(Devices::of_port(input)).forwards;
        if is_allowed && cx.can_hand_back(input) { forwards } else { [false; 2] }
    }

    /// Takes admitted frames through the policy. What stays in `batch` is for the stage to go on with,
    /// and may include fragments from earlier batches.
    pub fn enforce(
        &mut self,
        batch: &mut Batch,
        crossing: Crossing<'_>,
        fib: &Fib,
        [for_batch, for_frame]: &mut [TableReader<Snapshot>; 2],
        slow: &mut SlowPath,
        cx: &mut Context,
    ) {
        let may_hand_back = self.may_hand_back(crossing.input, cx);
        let policy = self.policy.current();
        self.ahead.fill(batch, policy, fib);
        let now = cx.now();
        let arrival = Arrival {
            settings: &policy.tracking,
            now: seconds(now),
            is_offloaded: false,
            inside: None,
        };
        let unlogged = Cell::new(0);
        // The snapshot is taken after the lookups, so that it has every target that they found.
        let snapshot = for_batch.current();
        slow.catch_up(snapshot, cx);
        let routes = RouteQueries { policy, fib, snapshot };
        let environment = Environment {
            now,
            counters: &self.counters,
            routes: &routes,
            log: self.log.as_ref(),
            unlogged: &unlogged,
            audit: self.is_auditing.then_some(&self.audit),
        };
        let facts = BatchFacts {
            role: self.role,
            crossing,
            routes,
            environment: &environment,
            arrival,
            may_hand_back,
        };
        let has_short_way = self.role == Role::Router && routes.needs_only_main_table();
        let device = Devices::of_port(crossing.input);
        let mut around = Surroundings { crossing, slow, cx };

        for (frame, lookups) in batch.drain().zip(&self.ahead.lookups) {
            let arrival = facts.arrival_of(&frame);
            if let Some(lookups) = lookups.filter(|_| has_short_way)
                && let Some(mut packet) = Packet::read_plain(&frame, device)
                && let Some(settled) = Settled::of(&packet, &frame, lookups, &routes, arrival)
            {
                let mut tracking = None;
                let outcome =
                    settled.run(&mut packet, policy, &environment, arrival, &mut tracking);
                let mss = packet.mss;
                if let Err(outcome) = outcome {
                    let mut traversal = Traversal { tracking, ..facts.traversal(&frame, 0) };
                    let verdict = traversal.conclude_outcome(outcome, &mut packet);
                    self.executor.hand_over(&traversal, &mut around);
                    self.executor.stop(frame, verdict, snapshot, &mut around);
                } else {
                    let verdict = Verdict::Pass(Exit::Adjacent(settled.adjacency));
                    self.executor.execute(frame, verdict, mss, snapshot, &mut around);
                }
                continue;
            }
            // The long way looks routes up afresh, and those may be newer than the batch's snapshot.
            let routes = RouteQueries { snapshot: for_frame.current(), ..routes };
            around.slow.catch_up(routes.snapshot, around.cx);
            let environment = &Environment { routes: &routes, ..environment };
            let facts = BatchFacts { routes, environment, ..facts };
            let reassembly = (&mut self.defragmenter, &mut self.fragments);
            self.executor.take_long_way(frame, &facts, reassembly, &mut around);
        }
        batch.append(&mut self.executor.passed);
        if unlogged.get() > 0 {
            cx.count("not_logged", unlogged.get());
        }
    }

    /// Drops the fragments that have timed out at `now`, and forgets old trouble.
    pub fn expire(&mut self, now: Time, cx: &mut Context) {
        self.defragmenter.expire(now, cx);
        self.executor.stranded.take_if(|(at, _)| now.since(*at) >= STRANDED_MEMORY);
        if let Some((at, _)) = self.executor.stranded {
            cx.wake_at(at + STRANDED_MEMORY);
        }
    }
}

impl<'a> BatchFacts<'a> {
    #[inline(always)]
    fn arrival_of(&self, frame: &Frame) -> Arrival<'a> {
        Arrival { is_offloaded: frame.offload().checksum().is_some(), ..self.arrival }
    }

    /// `version` is zero for IPv4, and one for IPv6.
    #[inline(always)]
    fn traversal(&self, frame: &Frame, version: usize) -> Traversal<'a> {
        Traversal {
            role: self.role,
            routes: self.routes,
            environment: self.environment,
            arrival: self.arrival_of(frame),
            input: self.crossing.input,
            output: self.crossing.output,
            may_hand_back: self.may_hand_back[version],
            longest_fragment: None,
            tracking: None,
            handed_over: None,
        }
    }
}

impl Executor {
    /// Moves the diverted frames of one target to `batch`, and returns that target.
    pub fn take_diverted(&mut self, batch: &mut Batch) -> Option<u32> {
        let target = *self.diversions.first()?;
        let mut targets = self.diversions.iter();
        self.diverted
            .extract(|_| targets.next() == Some(&target))
            .for_each(|frame| batch.push(frame));
        self.diversions.retain(|&other| other != target);
        Some(target)
    }

    /// Judges any frame, and carries out the verdict.
    #[inline(never)]
    fn take_long_way(
        &mut self,
        frame: Frame,
        facts: &BatchFacts<'_>,
        (defragmenter, fragments): (&mut Defragmenter, &mut Batch),
        around: &mut Surroundings<'_>,
    ) {
        let BatchFacts { role, crossing, environment, may_hand_back, .. } = *facts;
        let RouteQueries { policy, snapshot, .. } = facts.routes;
        let device = policy.devices.receiving(crossing.input, &frame);
        let Some(mut packet) = Packet::read(&frame, device) else {
            let verdict = if role == Role::Router && may_hand_back == [true; 2] {
                Verdict::HandBack
            } else {
                Verdict::Drop("bad_header")
            };
            self.execute(frame, verdict, None, snapshot, around);
            return;
        };
        let version = usize::from(packet.is_ipv6);
        let mut traversal = facts.traversal(&frame, version);
        // A NAT needs a datagram's ports to tell where it will go.
        let needs_whole = policy.firewall.tracks[version] || crossing.translation.is_some();
        if packet.fragment_header.is_some() && needs_whole {
            let program = &policy.firewall.programs[version];
            let early = program.run(Phase::BeforeReassembly, &mut packet, environment);
            let header = packet.fragment().filter(|_| early.is_ok());
            let Some(header) = header else {
                let verdict = match early {
                    Err(Outcome::Kernel { .. })
                        if role == Role::Router && may_hand_back[version] =>
                    {
                        Verdict::HandBack
                    }
                    Err(Outcome::Kernel { rule, .. }) => Verdict::Stranded(Some(rule)),
                    _ => Verdict::Drop("firewall"),
                };
                self.execute(frame, verdict, None, snapshot, around);
                return;
            };
            let notes = (device, Notes::of(&packet));
            if let Some(whole) = defragmenter.add(header, notes, frame, fragments, around.cx) {
                self.settle_datagram(whole, fragments, traversal, around);
            }
            return;
        }
        // Some of iptables' matches drop these, and nftables' do not (RFC 1858).
        if packet.splits_transport_header() && !policy.firewall.programs[version].is_empty() {
            let verdict = if role == Role::Router && may_hand_back[version] {
                Verdict::HandBack
            } else {
                Verdict::Drop("bad_fragment")
            };
            self.execute(frame, verdict, None, snapshot, around);
            return;
        }
        let verdict = self.judge(&mut traversal, &mut packet, &frame, around);
        let mss = packet.mss;
        self.execute(frame, verdict, mss, snapshot, around);
    }

    /// Tells the kernel of a connection that it is about to get.
    #[inline(always)]
    fn hand_over(&mut self, traversal: &Traversal<'_>, around: &mut Surroundings<'_>) {
        if let (Some(connection), Some(conntrack)) = (&traversal.handed_over, &mut self.conntrack)
            && conntrack.add(connection, true).is_err()
        {
            around.cx.count("not_handed_over", 1);
        }
    }

    #[inline(always)]
    fn judge(
        &mut self,
        traversal: &mut Traversal<'_>,
        packet: &mut Packet<'_>,
        frame: &Frame,
        around: &mut Surroundings<'_>,
    ) -> Verdict {
        if let Some(translation) = around.crossing.translation {
            match translation(frame) {
                Ok(inside) => traversal.arrival.inside = inside,
                Err(reason) => return Verdict::Drop(reason),
            }
        }
        let verdict = traversal.run(packet, frame, around.slow, around.cx.now());
        self.hand_over(traversal, around);
        verdict
    }

    /// Judges a datagram, and does to its fragments what the verdict says. Only one of them is answered.
    #[inline(never)]
    fn settle_datagram(
        &mut self,
        (whole, notes): (Frame, Notes),
        fragments: &mut Batch,
        traversal: Traversal<'_>,
        around: &mut Surroundings<'_>,
    ) {
        let snapshot = traversal.routes.snapshot;
        let longest_fragment = fragments.iter().max_by_key(|fragment| fragment.len());
        let mut traversal = Traversal { longest_fragment, ..traversal };
        let packet = notes.read(&whole).filter(|it| it.fragment_header.is_none());
        let (mut verdict, mss) = match packet {
            Some(mut packet) => {
                (self.judge(&mut traversal, &mut packet, &whole, around), packet.mss)
            }
            None => (Verdict::Drop("bad_header"), None),
        };
        match verdict {
            Verdict::Reject(rejection) => {
                self.answer(&whole, rejection, snapshot, around);
                verdict = Verdict::Drop("rejected");
            }
            Verdict::Refuse(refusal) => {
                around.slow.complain(&whole, refusal, around.crossing.input, snapshot, around.cx);
                verdict = Verdict::Drop(refusal.reason);
            }
            _ => {}
        }
        let ttl = IpFields::of(&whole).map_or(0, |ip| ip.ttl);
        around.cx.consume(whole);
        for mut fragment in fragments.drain() {
            // Only the first fragment's TTL has been checked.
            if let (Verdict::Pass(_), Ok(mut packet)) = (verdict, fragment.packet_mut()) {
                packet.set_ttl(ttl);
            }
            self.execute(fragment, verdict, mss, snapshot, around);
        }
    }

    #[inline(always)]
    fn execute(
        &mut self,
        mut frame: Frame,
        verdict: Verdict,
        mss: Option<u16>,
        snapshot: &Snapshot,
        around: &mut Surroundings<'_>,
    ) {
        let Verdict::Pass(exit) = verdict else {
            return self.stop(frame, verdict, snapshot, around);
        };
        if let Some(mss) = mss
            && frame.packet().is_ok_and(|packet| is_syn(&packet))
        {
            lower_mss(&mut frame, mss);
        }
        match exit {
            Exit::Adjacent(adjacency) => {
                frame[..12].copy_from_slice(&adjacency.header);
                count_hop(&mut frame);
                around.cx.send(adjacency.port.into(), frame);
            }
            Exit::Via(hop) => match IpFields::of(&frame) {
                Some(ip) => around.slow.output(frame, ip, hop, true, snapshot, around.cx),
                None => around.cx.discard(frame, "not_ip"),
            },
            Exit::Stage => self.passed.push(frame),
            Exit::Diverted(number) => {
                self.diverted.push(frame);
                self.diversions.push(number);
            }
        }
    }

    #[inline(never)]
    fn stop(
        &mut self,
        frame: Frame,
        verdict: Verdict,
        snapshot: &Snapshot,
        around: &mut Surroundings<'_>,
    ) {
        let input = around.crossing.input;
        match verdict {
            Verdict::Pass(_) => self.passed.push(frame),
            Verdict::Drop(reason) => around.cx.discard(frame, reason),
            Verdict::HandBack => around.cx.hand_back(input, frame),
            Verdict::Refuse(refusal) => {
                around.slow.refuse(frame, refusal, Some(input), snapshot, around.cx)
            }
            Verdict::Reject(rejection) => {
                self.answer(&frame, rejection, snapshot, around);
                around.cx.discard(frame, "rejected");
            }
            Verdict::Stranded(rule) => {
                let now = around.cx.now();
                self.stranded = Some((now, rule));
                around.cx.wake_at(now + STRANDED_MEMORY);
                around.cx.discard(frame, HOST_POLICY);
            }
        }
    }

    fn answer(
        &mut self,
        frame: &Frame,
        rejection: Rejection,
        snapshot: &Snapshot,
        around: &mut Surroundings<'_>,
    ) {
        let Surroundings { crossing, slow, cx } = around;
        let Some(ip) = IpFields::of(frame) else { return };
        if rejection != Rejection::Reset && !slow.may_send_error(false, cx) {
            return;
        }
        let is_routed = crossing.output.is_none();
        let own = slow.error_source(ip.source, crossing.input, snapshot).filter(|_| is_routed);
        match firewall::answer(frame, rejection, own.unwrap_or(ip.destination), cx) {
            Some(answer) if is_routed => slow.send_back(answer, crossing.input, snapshot, cx),
            Some(answer) => self.answers.push(answer),
            None => {}
        }
    }
}
