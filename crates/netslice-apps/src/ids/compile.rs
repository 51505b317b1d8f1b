//! Sorting rules by what they look at, each behind one pattern that has to be there.

use super::Format;
use super::alert::label;
use super::apps::Buffer;
use super::matcher::{LONGEST, Matcher, Pattern};
use super::rules::{Action, Content, Rule, Rules, Scope, Step};
use hashbrown::HashMap;
use netslice::Result;
use netslice::cache::prefetch;
use netslice::wire::protocol;

pub struct Compiled {
    pub rule: Rule,
    pub label: Vec<u8>,
    /// The pattern is all that it asks of the data.
    pub is_plain: bool,
    /// It may match across the start of a message.
    pub floats: bool,
    pub has_fields: bool,
    /// It asks only for hosts and ports, and so alerts once in each direction of a flow.
    pub is_bare: bool,
    /// It drops, or changes a flowbit that such a rule depends on.
    pub decides_drop: bool,
}

/// Rules by their indices.
#[derive(Default)]
pub struct Group {
    pub matcher: Option<Matcher>,
    /// Those without a pattern.
    pub always: Vec<u32>,
}

pub struct RuleSet {
    pub generation: u32,
    /// `pass` first, and those that change flowbits before those that only test them.
    pub rules: Vec<Compiled>,
    pub by_id: HashMap<u64, u32>,
    pub streams: Group,
    /// For single packets of TCP, and of the rest.
    pub segments: Group,
    pub datagrams: Group,
    pub fields: Vec<(Buffer, Group)>,
    pub reads_apps: bool,
    /// The rules that decide a drop and need an application's protocol to be read.
    pub app_drops: Vec<u32>,
    pub has_drops: bool,
}

/// The one that is named, or else the longest.
fn fast_pattern(rule: &Rule, has_fields: bool) -> Option<(Buffer, &Content)> {
    let steps = rule.chains.iter().filter(|chain| (chain.0 != Buffer::Payload) == has_fields);
    let contents = steps.flat_map(|(buffer, steps)| steps.iter().map(move |step| (*buffer, step)));
    let positive = contents.filter_map(|(buffer, step)| match step {
        Step::Content(content) if !content.negated => Some((buffer, content)),
        _ => None,
    });
    positive.max_by_key(|(buffer, it)| {
        (it.is_fast, *buffer != Buffer::Method, it.finder.needle().len())
    })
}

fn group(rules: &[Compiled], belongs: impl Fn(&Compiled, Buffer) -> bool) -> Result<Group> {
    let mut patterns = Vec::new();
    let mut always = Vec::new();
    for (compiled @ Compiled { rule, has_fields, .. }, id) in rules.iter().zip(0..) {
        let fast = fast_pattern(rule, *has_fields);
        let mut buffers = fast.iter().map(|it| it.0).chain(rule.chains.iter().map(|chain| chain.0));
        if belongs(compiled, buffers.find(|&it| it != Buffer::Payload).unwrap_or(Buffer::Payload)) {
            match fast.map(|(_, content)| (content.finder.needle(), content.nocase)) {
                Some((bytes, nocase)) => patterns.push(Pattern {
                    bytes: &bytes[bytes.len().saturating_sub(LONGEST)..],
                    nocase,
                    id,
                }),
                None => always.push(id),
            }
        }
    }
    Ok(Group { matcher: Matcher::new(&patterns)?, always })
}

impl Compiled {
    fn new(rule: &Rule, decides_drop: bool, format: Format) -> Self {
        let mut payload = rule
            .chains
            .iter()
            .filter(|chain| chain.0 == Buffer::Payload)
            .flat_map(|chain| &chain.1);
        let is_plain = match &rule.chains[..] {
            [(Buffer::Payload, steps)] => {
                matches!(&steps[..], [step @ Step::Content(it)] if step.floats() && !it.relative && it.finder.needle().len() <= LONGEST)
            }
            _ => false,
        };
        let has_fields = rule.chains.iter().any(|chain| chain.0 != Buffer::Payload);
        let asks_of_flow =
            rule.established.is_some() || !rule.bit_tests.is_empty() || rule.header.app.is_some();
        Compiled {
            label: label(&rule.about, format),
            is_plain,
            floats: !has_fields
                && payload.clone().next().is_some_and(|first| !first.is_relative())
                && payload.all(Step::floats),
            has_fields,
            is_bare: rule.chains.is_empty()
                && rule.packet_tests.is_empty()
                && !asks_of_flow
                && rule.threshold.or(rule.filter).is_none(),
            decides_drop,
            rule: rule.clone(),
        }
    }

    /// Starts to load what a match reads.
    #[inline]
    pub fn prefetch(&self) {
        let Rule { header, to_client, bit_tests, bit_changes, threshold, filter, about, .. } =
            &self.rule;
        prefetch(header);
        prefetch(to_client);
        prefetch(bit_tests);
        prefetch(bit_changes);
        [threshold, filter].into_iter().for_each(prefetch);
        prefetch(&about.sid);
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
        let compile = |rule| Compiled::new(rule, deciding.contains(&rule.about.id()), format);
        let mut rules: Vec<_> = source.all().map(compile).collect();
        rules.sort_by_key(|Compiled { rule, .. }| {
            (
                rule.action != Action::Pass,
                rule.bit_changes.is_empty(),
                !rule.bit_tests.is_empty(),
                rule.action,
            )
        });
        let on_payload = |belongs: fn(&Compiled) -> bool| {
            group(&rules, |it, buffer| buffer == Buffer::Payload && belongs(it))
        };
        let field = |&buffer: &Buffer| Ok((buffer, group(&rules, |_, its| its == buffer)?));
        let mut fields = Buffer::ALL[1..].iter().map(field).collect::<Result<Vec<_>>>()?;
        fields.retain(|(_, group)| group.matcher.is_some() || !group.always.is_empty());
        let app_drops = rules.iter().zip(0..).filter(|(it, _)| it.decides_drop && it.has_fields);
        Ok(RuleSet {
            app_drops: app_drops.map(|(_, index)| index).collect(),
            has_drops: !deciding.is_empty(),
            generation,
            by_id: rules.iter().zip(0..).map(|(it, index)| (it.rule.about.id(), index)).collect(),
            streams: on_payload(Compiled::sees_streams)?,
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
