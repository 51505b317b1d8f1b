//! Compiles rules into prefilter groups. Rules are grouped by the buffer that they inspect, and
//! each is represented by its fast pattern, a content without which it cannot match.

use super::header_filter::{CommonSets, HeaderFilter};
use super::prefilter::Prefilter;
use crate::common::app_layer::{Buffer, BufferSet};
use crate::ids::Format;
use crate::ids::log::alert::label;
use crate::ids::log::summary::logged_buffers;
use crate::ids::rules::{Action, Chain, Content, FlowTest, Rule, Rules, Scope, Step, Transform};
use hashbrown::HashMap;
use netslice::Result;
use netslice::wire::protocol;
use std::sync::Arc;

/// A `fast_pattern` with less [`strength`] than this is ignored if the rule has a better content.
const WEAK: usize = 14;

/// How often a rule alerts that tests nothing of a single packet.
#[derive(Clone, Copy, PartialEq)]
pub enum Frequency {
    EachPacket,
    /// It tests only hosts and ports.
    OncePerDirection,
    /// It also tests `app-layer-protocol`.
    OncePerProtocol,
}

/// A rule, with what compilation has derived from it.
pub struct CompiledRule {
    pub rule: Arc<Rule>,
    /// The preformatted part of the rule's alerts.
    pub label: Box<[u8]>,
    /// The application-layer buffers that it inspects.
    pub buffers: BufferSet,
    pub has_fields: bool,
    /// Whether any of those comes after the start of a message, as a body does.
    pub has_late_fields: bool,
    /// Whether the fast pattern is the rule's only condition on the data.
    pub is_pattern_only: bool,
    /// Whether the rule may match across the start of a message.
    pub is_unanchored: bool,
    /// Whether it is a rule on streams that is tried on each segment too, for its `offset` or `depth`.
    pub tries_segments: bool,
    pub frequency: Frequency,
    /// Whether the rule drops, or changes a flowbit that a `drop` rule depends on.
    pub decides_drop: bool,
}

/// The rules whose fast pattern is in one buffer, after the same transforms.
pub struct FieldGroup {
    pub transforms: Vec<Transform>,
    pub prefilter: Prefilter,
}

/// The compiled rules, which a reload replaces as a whole.
pub struct RuleSet {
    pub generation: u32,
    /// The rules in evaluation order: `pass` first, and rules that change flowbits before those
    /// that only test them.
    pub rules: Vec<CompiledRule>,
    /// One for each of `rules`.
    pub header_filters: Vec<HeaderFilter>,
    pub common_sets: CommonSets,
    pub by_id: HashMap<u64, u32>,
    /// The prefilters for TCP streams, to the server and to the client.
    pub streams: [Prefilter; 2],
    /// The same for single TCP packets.
    pub segments: [Prefilter; 2],
    /// The prefilter for packets of other protocols.
    pub datagrams: Prefilter,
    /// The groups of each application-layer buffer.
    pub fields: Vec<Vec<FieldGroup>>,
    /// The buffers that the rules or the log need.
    pub wanted: BufferSet,
    /// Whether any rule needs the application-layer parsers.
    pub reads_apps: bool,
    /// The rules that decide a drop and inspect application-layer buffers.
    pub app_drops: Vec<u32>,
    pub has_drops: bool,
}

/// Roughly how rare a content is. A byte that it has had already, or that pads, adds little.
fn strength(content: &Content) -> usize {
    let needle = content.finder.needle();
    let needle = &needle[needle.len().saturating_sub(super::mpm::LONGEST)..];
    let of_byte = |(at, byte): (usize, &u8)| match byte {
        _ if needle[..at].contains(byte) => usize::from(needle[at - 1] != *byte),
        0 | 1 | 0xff => 1,
        _ => 4,
    };
    needle.iter().enumerate().map(of_byte).sum()
}

impl CompiledRule {
    fn new(rule: &Arc<Rule>, decides_drop: bool, format: Format) -> Self {
        let fields = || rule.chains.iter().map(|chain| chain.buffer).filter(|it| it.is_field());
        let has_fields = fields().next().is_some();
        let payload = rule.payload_steps().unwrap_or_default();
        let is_pattern_only = match payload {
            [step @ Step::Content(content)] if rule.chains.len() == 1 => {
                let fits = content.finder.needle().len() <= super::mpm::LONGEST;
                step.is_unanchored() && !content.relative && fits
            }
            _ => false,
        };
        let is_placed = |step: &Step| matches!(step, Step::Content(it) if !it.relative && it.start.or(it.len).is_some());
        CompiledRule {
            label: label(&rule.info, format).into(),
            buffers: fields().collect(),
            has_fields,
            has_late_fields: fields().any(is_late),
            is_pattern_only,
            is_unanchored: !has_fields
                && payload.first().is_some_and(|first| !first.is_relative())
                && payload.iter().all(Step::is_unanchored),
            tries_segments: !has_fields
                && rule.scope == Scope::Either
                && payload.iter().any(is_placed),
            frequency: frequency(rule),
            decides_drop,
            rule: Arc::clone(rule),
        }
    }

    /// Chooses the content that has `fast_pattern`, or else the rarest. Returns its chain too.
    fn fast_pattern(&self) -> (Option<&Chain>, Option<&Content>) {
        let is_prefiltered = |chain: &&Chain| match self.has_fields {
            true => chain.buffer.is_field(),
            false => chain.buffer == Buffer::Payload,
        };
        let chains = self.rule.chains.iter().filter(is_prefiltered);
        let steps =
            chains.clone().flat_map(|chain| chain.steps.iter().map(move |step| (chain, step)));
        let positive = steps.filter_map(|(chain, step)| match step {
            Step::Content(content) if !content.negated => Some((chain, content)),
            _ => None,
        });
        let best = positive.max_by_key(|&(chain, content)| {
            let is_common =
                matches!(chain.buffer, Buffer::Method | Buffer::StatusCode | Buffer::Protocol);
            let strength = strength(content);
            (content.is_fast && strength >= WEAK, !is_common, strength)
        });
        (best.map(|it| it.0).or(chains.clone().next()), best.map(|it| it.1))
    }

    fn sees_tcp(&self, to_client: bool) -> bool {
        self.rule.header.protocol.is_none_or(|it| it == protocol::TCP)
            && self.rule.to_client.is_none_or(|it| it == to_client)
    }

    pub fn sees_streams(&self) -> bool {
        self.rule.scope != Scope::Packets && !self.rule.chains.is_empty()
    }
}

fn is_late(buffer: Buffer) -> bool {
    use Buffer::*;
    matches!(
        buffer,
        RequestBody
            | FileData
            | Subject
            | Issuer
            | Serial
            | Fingerprint
            | Certificate
            | ChainLength
    )
}

fn frequency(rule: &Rule) -> Frequency {
    let tests_app = |test: &FlowTest| matches!(test, FlowTest::App { .. });
    if !rule.chains.is_empty() || !rule.packet_tests.is_empty() || rule.header.app.is_some() {
        Frequency::EachPacket
    } else if !rule.flow_tests.is_empty() && rule.flow_tests.iter().all(tests_app) {
        Frequency::OncePerProtocol
    } else if rule.flow_tests.is_empty() && !rule.has_flow_keyword && !rule.header.negates_addresses
    {
        Frequency::OncePerDirection
    } else {
        Frequency::EachPacket
    }
}

type Entries<'a> = Vec<(u32, Option<&'a Content>)>;

/// Sorts the rules on application-layer buffers into their groups.
fn field_groups(rules: &[CompiledRule]) -> Result<Vec<Vec<FieldGroup>>> {
    let mut groups = vec![Vec::<(&Vec<Transform>, Entries<'_>)>::new(); Buffer::COUNT];
    for (compiled, index) in rules.iter().zip(0..).filter(|it| it.0.has_fields) {
        let (Some(chain), content) = compiled.fast_pattern() else { continue };
        let of_buffer = &mut groups[chain.buffer as usize];
        match of_buffer.iter_mut().find(|group| *group.0 == chain.transforms) {
            Some((_, entries)) => entries.push((index, content)),
            None => of_buffer.push((&chain.transforms, vec![(index, content)])),
        }
    }
    let build = |(transforms, entries): (&Vec<Transform>, Entries<'_>)| {
        Ok(FieldGroup { transforms: transforms.clone(), prefilter: Prefilter::new(&entries)? })
    };
    groups.into_iter().map(|of_buffer| of_buffer.into_iter().map(build).collect()).collect()
}

impl RuleSet {
    pub fn new(source: &Rules, format: Format, generation: u32) -> Result<Self> {
        let deciding = source.deciding_drops();
        let compile =
            |rule: &Arc<Rule>| CompiledRule::new(rule, deciding.contains(&rule.info.id()), format);
        let mut rules: Vec<_> = source.all().map(compile).collect();
        rules.sort_by_key(|CompiledRule { rule, .. }| {
            let tests_state = rule.tested().next().is_some();
            (rule.action != Action::Pass, rule.changes.is_empty(), tests_state, rule.action)
        });
        let on_payload = |belongs: &dyn Fn(&CompiledRule) -> bool| {
            let members = rules.iter().zip(0..).filter(|(it, _)| !it.has_fields && belongs(it));
            Prefilter::new(
                &members.map(|(it, index)| (index, it.fast_pattern().1)).collect::<Entries<'_>>(),
            )
        };
        let streams = |to_client| on_payload(&|it| it.sees_tcp(to_client) && it.sees_streams());
        let segments = |to_client| {
            on_payload(&|it| it.sees_tcp(to_client) && (it.tries_segments || !it.sees_streams()))
        };
        let app_drops = rules.iter().zip(0..).filter(|(it, _)| it.decides_drop && it.has_fields);
        let inspected = rules.iter().flat_map(|it| &it.rule.chains).map(|chain| chain.buffer);
        let reads_app = |it: &CompiledRule| {
            let tests_app =
                it.rule.flow_tests.iter().any(|test| matches!(test, FlowTest::App { .. }));
            it.has_fields || it.rule.header.app.is_some() || tests_app
        };
        let common_sets = CommonSets::of(rules.iter().map(|it| &*it.rule));
        Ok(RuleSet {
            app_drops: app_drops.map(|(_, index)| index).collect(),
            has_drops: !deciding.is_empty(),
            generation,
            header_filters: rules
                .iter()
                .map(|it| HeaderFilter::of(&it.rule, &common_sets))
                .collect(),
            common_sets,
            by_id: rules.iter().zip(0..).map(|(it, index)| (it.rule.info.id(), index)).collect(),
            streams: [streams(false)?, streams(true)?],
            segments: [segments(false)?, segments(true)?],
            datagrams: on_payload(&|it| {
                it.rule.header.protocol != Some(protocol::TCP) && it.rule.scope != Scope::Streams
            })?,
            fields: field_groups(&rules)?,
            wanted: inspected.chain(logged_buffers()).chain([Buffer::RawHead]).collect(),
            reads_apps: rules.iter().any(reads_app),
            rules,
        })
    }
}
