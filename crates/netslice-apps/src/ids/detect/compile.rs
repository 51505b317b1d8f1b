//! Compiles rules into prefilter groups. Rules are grouped by the buffer that they inspect, and
//! each is represented by its fast pattern, a content without which it cannot match.

use super::mpm::{LONGEST, Mpm, Pattern};
use crate::ids::Format;
use crate::ids::app_layer::Buffer;
use crate::ids::log::alert::label;
use crate::ids::rules::{Action, Content, Rule, Rules, Scope, Step};
use hashbrown::HashMap;
use netslice::Result;
use netslice::cache::prefetch;
use netslice::wire::protocol;

/// A rule, with what compilation has derived from it.
pub struct CompiledRule {
    pub rule: Rule,
    /// The preformatted part of the rule's alerts.
    pub label: Vec<u8>,
    /// Whether the fast pattern is the rule's only condition on the data.
    pub is_pattern_only: bool,
    /// Whether the rule may match across the start of a message.
    pub is_unanchored: bool,
    /// Whether the rule inspects application-layer buffers.
    pub has_fields: bool,
    /// Whether the rule tests only hosts and ports. Such a rule alerts once in each direction of a
    /// flow.
    pub is_header_only: bool,
    /// Whether the rule drops, or changes a flowbit that a `drop` rule depends on.
    pub decides_drop: bool,
}

/// The prefilter for one kind of data. It names rules by their index in [`RuleSet::rules`].
#[derive(Default)]
pub struct Prefilter {
    pub mpm: Option<Mpm>,
    /// The rules without a fast pattern, which are always candidates.
    pub always: Vec<u32>,
}

/// The compiled rules, which a reload replaces as a whole.
pub struct RuleSet {
    pub generation: u32,
    /// The rules in evaluation order: `pass` first, and rules that change flowbits before those
    /// that only test them.
    pub rules: Vec<CompiledRule>,
    pub by_id: HashMap<u64, u32>,
    /// The prefilter for TCP streams.
    pub streams: Prefilter,
    /// The prefilter for single TCP packets.
    pub segments: Prefilter,
    /// The prefilter for packets of other protocols.
    pub datagrams: Prefilter,
    /// The prefilter for each application-layer buffer that has rules.
    pub fields: Vec<(Buffer, Prefilter)>,
    /// Whether any rule needs the application-layer parsers.
    pub reads_apps: bool,
    /// The rules that decide a drop and inspect application-layer buffers.
    pub app_drops: Vec<u32>,
    pub has_drops: bool,
}

/// Chooses the content that has `fast_pattern`, or else the longest. The HTTP method is a last
/// resort.
fn fast_pattern(rule: &Rule, has_fields: bool) -> Option<(Buffer, &Content)> {
    let chains =
        rule.chains.iter().filter(|(buffer, _)| (*buffer != Buffer::Payload) == has_fields);
    let steps = chains.flat_map(|(buffer, steps)| steps.iter().map(move |step| (*buffer, step)));
    let positive = steps.filter_map(|(buffer, step)| match step {
        Step::Content(content) if !content.negated => Some((buffer, content)),
        _ => None,
    });
    positive.max_by_key(|(buffer, it)| {
        (it.is_fast, *buffer != Buffer::Method, it.finder.needle().len())
    })
}

/// Builds the prefilter of the rules for which `belongs` holds, given the buffer of their fast
/// pattern.
fn build_prefilter(
    rules: &[CompiledRule],
    belongs: impl Fn(&CompiledRule, Buffer) -> bool,
) -> Result<Prefilter> {
    let mut patterns = Vec::new();
    let mut always = Vec::new();
    for (compiled @ CompiledRule { rule, has_fields, .. }, id) in rules.iter().zip(0..) {
        let fast = fast_pattern(rule, *has_fields);
        let fast_buffer = fast.map(|(buffer, _)| buffer);
        let mut buffers = fast_buffer.into_iter().chain(rule.chains.iter().map(|chain| chain.0));
        let buffer = buffers.find(|&buffer| buffer != Buffer::Payload).unwrap_or(Buffer::Payload);
        if !belongs(compiled, buffer) {
            continue;
        }
        let Some((_, content)) = fast else {
            always.push(id);
            continue;
        };
        let needle = content.finder.needle();
        let bytes = &needle[needle.len().saturating_sub(LONGEST)..];
        patterns.push(Pattern { bytes, nocase: content.nocase, id });
    }
    Ok(Prefilter { mpm: Mpm::new(&patterns)?, always })
}

impl CompiledRule {
    fn new(rule: &Rule, decides_drop: bool, format: Format) -> Self {
        let mut payload = rule
            .chains
            .iter()
            .filter(|chain| chain.0 == Buffer::Payload)
            .flat_map(|chain| &chain.1);
        let is_pattern_only = match &rule.chains[..] {
            [(Buffer::Payload, steps)] => match &steps[..] {
                [step @ Step::Content(content)] => {
                    step.is_unanchored()
                        && !content.relative
                        && content.finder.needle().len() <= LONGEST
                }
                _ => false,
            },
            _ => false,
        };
        let has_fields = rule.chains.iter().any(|chain| chain.0 != Buffer::Payload);
        let asks_of_flow =
            rule.established.is_some() || !rule.bit_tests.is_empty() || rule.header.app.is_some();
        CompiledRule {
            label: label(&rule.info, format),
            is_pattern_only,
            is_unanchored: !has_fields
                && payload.clone().next().is_some_and(|first| !first.is_relative())
                && payload.all(Step::is_unanchored),
            has_fields,
            is_header_only: rule.chains.is_empty()
                && rule.packet_tests.is_empty()
                && !asks_of_flow
                && rule.threshold.or(rule.filter).is_none(),
            decides_drop,
            rule: rule.clone(),
        }
    }

    /// Prefetches the fields that a match reads.
    #[inline]
    pub fn prefetch(&self) {
        let Rule { header, to_client, bit_tests, bit_changes, threshold, filter, info, .. } =
            &self.rule;
        prefetch(header);
        prefetch(to_client);
        prefetch(bit_tests);
        prefetch(bit_changes);
        prefetch(threshold);
        prefetch(filter);
        prefetch(&info.sid);
        prefetch(&self.label);
    }

    fn sees_tcp(&self) -> bool {
        self.rule.header.protocol.is_none_or(|it| it == protocol::TCP)
    }

    fn sees_streams(&self) -> bool {
        self.sees_tcp() && self.rule.scope != Scope::Packets && !self.rule.chains.is_empty()
    }
}

impl RuleSet {
    pub fn new(source: &Rules, format: Format, generation: u32) -> Result<Self> {
        let deciding = source.deciding_drops();
        let compile = |rule| CompiledRule::new(rule, deciding.contains(&rule.info.id()), format);
        let mut rules: Vec<_> = source.all().map(compile).collect();
        rules.sort_by_key(|CompiledRule { rule, .. }| {
            (
                rule.action != Action::Pass,
                rule.bit_changes.is_empty(),
                !rule.bit_tests.is_empty(),
                rule.action,
            )
        });
        let on_payload = |belongs: fn(&CompiledRule) -> bool| {
            build_prefilter(&rules, |it, buffer| buffer == Buffer::Payload && belongs(it))
        };
        let field =
            |&buffer: &Buffer| Ok((buffer, build_prefilter(&rules, |_, its| its == buffer)?));
        let mut fields = Buffer::ALL[1..].iter().map(field).collect::<Result<Vec<_>>>()?;
        fields.retain(|(_, prefilter)| prefilter.mpm.is_some() || !prefilter.always.is_empty());
        let app_drops = rules.iter().zip(0..).filter(|(it, _)| it.decides_drop && it.has_fields);
        Ok(RuleSet {
            app_drops: app_drops.map(|(_, index)| index).collect(),
            has_drops: !deciding.is_empty(),
            generation,
            by_id: rules.iter().zip(0..).map(|(it, index)| (it.rule.info.id(), index)).collect(),
            streams: on_payload(CompiledRule::sees_streams)?,
            segments: on_payload(|it| it.sees_tcp() && !it.sees_streams())?,
            datagrams: on_payload(|it| {
                it.rule.header.protocol != Some(protocol::TCP) && it.rule.scope != Scope::Streams
            })?,
            fields,
            reads_apps: rules.iter().any(|it| it.rule.header.app.is_some()),
            rules,
        })
    }
}
