//! Parses the options between a rule's parentheses.

use super::bytes::{ByteVariables, base64_decode};
use super::classes::{DEFAULT_PRIORITY, class};
use super::text::{Parsed, bounds, integer, negation, pattern, quoted, unescaped};
use super::*;
use crate::common::app_layer::App;
use netslice::wire::protocol;

const MAX_STEPS: usize = 256;
const MAX_TEXT: usize = 400;
const MAX_METADATA: usize = 24;

/// What a step inspects.
#[derive(Clone, PartialEq)]
struct Source {
    buffer: Buffer,
    transforms: Vec<Transform>,
    /// A buffer that a message has several of may be named again, for another of them.
    selection: usize,
}

impl From<Buffer> for Source {
    fn from(buffer: Buffer) -> Self {
        Source { buffer, transforms: Vec::new(), selection: 0 }
    }
}

/// A rule whose options are being parsed.
pub struct RuleBuilder {
    rule: Rule,
    steps: Vec<(Source, Step)>,
    /// The sticky buffer that later steps apply to.
    sticky: Option<Source>,
    /// Whether later steps apply to `base64_data`.
    is_in_base64: bool,
    /// How many sticky buffers have been named.
    selections: usize,
    /// Whether a sticky buffer has been named, and no step has used it yet.
    is_dangling: bool,
    names: ByteVariables,
    priority: Option<u8>,
}

pub fn content(bytes: &[u8], negated: bool) -> Step {
    let finder = Finder::new(bytes).into_owned().into();
    Step::Content(Content {
        finder,
        nocase: false,
        negated,
        relative: false,
        start: None,
        len: None,
        at_end: false,
        is_fast: false,
    })
}

pub fn shortened(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}

/// The step for `tls.version` and `ssl_version`.
fn tls_versions(parts: &[&str]) -> Parsed<Step> {
    let name = |part: &&str| match part.trim_matches('"').to_lowercase().trim_start_matches("tls") {
        "sslv3" => Ok("SSLv3".into()),
        "1.0" => Ok("TLSv1".into()),
        number @ ("1.1" | "1.2" | "1.3") => Ok(format!("TLS {number}")),
        _ => Err(format!("`{part}` is not supported")),
    };
    let names = parts.iter().map(name).collect::<Parsed<Vec<String>>>()?.join("|");
    Ok(Step::Regex(pcre::parse(&format!("\"/^(?:{names})$/\""))?.0))
}

/// Parses a `threshold`, or a `detection_filter` if `counting` is given.
fn threshold(parts: &[&str], mut counting: Option<Counting>) -> Parsed<Threshold> {
    let is_filter = counting.is_some();
    let mut track = None;
    let mut count = None;
    let mut seconds = None;
    for part in parts {
        match part.to_lowercase().split_whitespace().collect::<Vec<_>>()[..] {
            ["type", "limit"] if !is_filter => counting = Some(Counting::Limit),
            ["type", "threshold"] if !is_filter => counting = Some(Counting::Every),
            ["type", "both"] if !is_filter => counting = Some(Counting::Both),
            ["track", "by_src"] => track = Some(Track { by_source: true, by_destination: false }),
            ["track", "by_dst"] => track = Some(Track { by_source: false, by_destination: true }),
            ["track", "by_both"] => track = Some(Track { by_source: true, by_destination: true }),
            ["track", "by_rule"] => track = Some(Track { by_source: false, by_destination: false }),
            ["count", number] => count = Some(integer::<u32>(number)?).filter(|&count| count > 0),
            ["seconds", number] => seconds = Some(integer::<u32>(number)?),
            _ => return Err(format!("`{part}` is not supported")),
        }
    }
    let all = || {
        Some(Threshold {
            counting: counting?,
            track: track?,
            count: count?.into(),
            period: Duration::from_secs(seconds?.into()),
        })
    };
    all().ok_or_else(|| "it lacks its type, track, count or seconds".into())
}

impl RuleBuilder {
    pub fn new(action: Action, header: Header, scope: Scope) -> Self {
        let info = SignatureInfo { gid: 1, severity: DEFAULT_PRIORITY, ..SignatureInfo::default() };
        let rule = Rule { action, header, scope, info, ..Rule::default() };
        RuleBuilder {
            rule,
            steps: Vec::new(),
            sticky: None,
            is_in_base64: false,
            selections: 0,
            is_dangling: false,
            names: ByteVariables::default(),
            priority: None,
        }
    }

    /// Adds a step. Its buffer is `buffer`, or else the sticky one, or for a relative step that of
    /// the previous step.
    pub fn push(&mut self, buffer: Option<Buffer>, step: Step) {
        self.is_dangling = false;
        if buffer.is_none()
            && let Some(steps) = self.base64_steps()
        {
            return steps.push(step);
        }
        let last = if step.is_relative() { self.steps.last().map(|it| it.0.clone()) } else { None };
        let sticky = self.sticky.clone().filter(|it| buffer.is_none_or(|named| named == it.buffer));
        let source = sticky.or(buffer.map(Source::from)).or(last);
        self.steps.push((source.unwrap_or(Buffer::Payload.into()), step));
    }

    /// The steps on `base64_data`, while that is the sticky buffer.
    fn base64_steps(&mut self) -> Option<&mut Vec<Step>> {
        let steps = self.steps.iter_mut().rev().take_while(|_| self.is_in_base64);
        steps
            .filter_map(
                |it| if let Step::Base64(it) = &mut it.1 { Some(&mut it.steps) } else { None },
            )
            .next()
    }

    fn last_content(&mut self) -> Parsed<&mut Content> {
        fn last<'a>(
            steps: impl DoubleEndedIterator<Item = &'a mut Step>,
        ) -> Option<&'a mut Content> {
            steps.rev().find_map(|step| if let Step::Content(it) = step { Some(it) } else { None })
        }
        let found = match (self.is_dangling, self.is_in_base64) {
            (true, _) => None,
            (_, true) => self.base64_steps().and_then(|steps| last(steps.iter_mut())),
            _ => last(self.steps.iter_mut().map(|it| &mut it.1)),
        };
        found.ok_or_else(|| "no content comes before it".into())
    }

    /// Moves the last content to `buffer`.
    fn modify_content(&mut self, buffer: Buffer) -> Parsed<()> {
        self.last_content()?;
        if let Some(last) = self.steps.iter_mut().rfind(|it| matches!(it.1, Step::Content(_))) {
            last.0 = buffer.into();
        }
        Ok(())
    }

    fn add_transform(&mut self, transform: Transform) -> Parsed<()> {
        let source = self.sticky.as_mut().filter(|it| it.buffer.is_field());
        source.ok_or("no sticky buffer comes before it")?.transforms.push(transform);
        Ok(())
    }

    /// Sets `offset` or `depth` of the last content, or with `relative` its `distance` or `within`.
    fn place(&mut self, relative: bool, is_len: bool, number: Number) -> Parsed<()> {
        let content = self.last_content()?;
        if content.relative != relative && content.start.or(content.len).is_some() {
            return Err("a content takes offset and depth, or distance and within".into());
        }
        if is_len && matches!(number, Number::Is(len) if len < content.finder.needle().len() as i64)
        {
            return Err("it is less than the content's length".into());
        }
        content.relative = relative;
        let old = if is_len { content.len.replace(number) } else { content.start.replace(number) };
        if old.is_some() {
            return Err("the content has that already".into());
        }
        Ok(())
    }

    fn flow(&mut self, word: &str) -> Parsed<()> {
        self.rule.has_flow_keyword = true;
        let Rule { to_client, established, scope, packet_tests, .. } = &mut self.rule;
        let set = |field: &mut Option<bool>, value| match field.replace(value) {
            Some(old) if old != value => Err("it contradicts itself".to_owned()),
            _ => Ok(()),
        };
        match word.to_lowercase().as_str() {
            "to_server" | "from_client" => set(to_client, false)?,
            "to_client" | "from_server" => set(to_client, true)?,
            "established" => set(established, true)?,
            "not_established" => set(established, false)?,
            "stateless" => {}
            "only_frag" => packet_tests.push(PacketTest::IsReassembled(true)),
            "no_frag" => packet_tests.push(PacketTest::IsReassembled(false)),
            "no_stream" => *scope = Scope::Packets,
            "only_stream" => *scope = Scope::Streams,
            _ => return Err(format!("`{word}` is not supported")),
        }
        Ok(())
    }

    fn select_buffer(&mut self, buffer: Buffer) -> Parsed<()> {
        if self.is_dangling && self.sticky.as_ref().is_some_and(|it| it.buffer != buffer) {
            return Err("nothing is asked of the buffer before it".into());
        }
        self.selections += 1;
        let is_repeated = matches!(
            buffer,
            Buffer::Query | Buffer::Certificate | Buffer::RequestHeader | Buffer::ResponseHeader
        );
        let selection = if is_repeated { self.selections } else { 0 };
        self.sticky = Some(Source { selection, ..buffer.into() });
        self.is_in_base64 = false;
        self.is_dangling = buffer != Buffer::Payload;
        Ok(())
    }

    /// Adds an option that has no value.
    fn add_flag(&mut self, keyword: &str) -> Parsed<()> {
        match keyword {
            "nocase" => self.last_content()?.nocase = true,
            "rawbytes" => _ = self.last_content()?,
            "endswith" => self.last_content()?.at_end = true,
            "startswith" => {
                let len = self.last_content()?.finder.needle().len() as i64;
                self.place(false, false, Number::Is(0))?;
                self.place(false, true, Number::Is(len))?;
            }
            "noalert" => self.rule.is_silent = true,
            // This only tells Suricata how to find the rule.
            "prefilter" => {}
            "pkt_data" => self.select_buffer(Buffer::Payload)?,
            "base64_data" => {
                self.is_in_base64 = true;
                self.base64_steps().ok_or("no base64_decode comes before it")?;
                self.is_dangling = true;
            }
            _ => match Buffer::named(keyword).ok_or("it is not supported")? {
                (buffer, true) => self.select_buffer(buffer)?,
                (buffer, false) => self.modify_content(buffer)?,
            },
        }
        Ok(())
    }

    /// Adds a step that belongs to no sticky buffer.
    fn push_apart(&mut self, buffer: Buffer, step: Step) {
        self.steps.insert(0, (buffer.into(), step));
    }

    /// Adds a keyword from before sticky buffers, whose value is a part of `buffer`.
    fn push_substring(&mut self, buffer: Buffer, value: &str) -> Parsed<()> {
        let (negated, text) = negation(value);
        self.push_apart(buffer, content(text.trim_matches('"').as_bytes(), negated));
        if text.trim_matches('"').is_empty() { Err("it is empty".into()) } else { Ok(()) }
    }

    /// Adds one option.
    pub fn add_option(&mut self, keyword: &str, value: &str) -> Parsed<()> {
        if let Some(test) = conditions::parse(keyword, value) {
            return test.map(|test| self.rule.packet_tests.push(test));
        }
        if let Some(outcome) = state::parse(keyword, value, &mut self.rule) {
            return outcome;
        }
        if let Some(transform) = Transform::parse(keyword, value) {
            return self.add_transform(transform?);
        }
        let parts: Vec<_> = value.split(',').map(str::trim).collect();
        let info = &mut self.rule.info;
        match keyword {
            // As in Suricata, the arguments of `fast_pattern` do not change what matches.
            "fast_pattern" => self.last_content()?.is_fast = true,
            "base64_decode" if !self.is_in_base64 => self.push(None, base64_decode(&parts)?),
            _ if value.is_empty() => self.add_flag(keyword)?,
            "msg" => info.message = shortened(&unescaped(quoted(value)?)),
            "gid" => info.gid = integer(value)?,
            "sid" => info.sid = integer(value)?,
            "rev" => info.rev = integer(value)?,
            "priority" => self.priority = Some(integer(value)?),
            "classtype" => {
                info.category = shortened(class(value).0);
                info.severity = class(value).1;
            }
            "metadata" => {
                let pairs = parts
                    .iter()
                    .filter_map(|part| part.split_once(' '))
                    .filter(|it| it.0.len() + it.1.len() < 100);
                info.metadata.extend(pairs.map(|(key, value)| (key.into(), value.trim().into())));
                info.metadata.truncate(MAX_METADATA);
            }
            "reference" | "target" | "tag" => {}
            "content" | "uricontent" => {
                let (negated, text) = negation(value);
                let buffer = (keyword == "uricontent").then_some(Buffer::Uri);
                self.push(buffer, content(&pattern(quoted(text)?, true)?, negated));
            }
            "offset" | "depth" => {
                self.place(false, keyword == "depth", self.names.number(value)?)?
            }
            "distance" | "within" => {
                self.place(true, keyword == "within", self.names.number(value)?)?
            }
            "pcre" => {
                let (regex, buffer) = pcre::parse(value)?;
                self.push(buffer, Step::Regex(regex));
            }
            "byte_test" => self.push(None, self.names.test(&parts)?),
            "byte_jump" => self.push(None, self.names.jump(&parts)?),
            "byte_extract" => {
                let step = self.names.extract(&parts)?;
                self.push(None, step);
            }
            "byte_math" => {
                let step = self.names.math(&parts)?;
                self.push(None, step);
            }
            "isdataat" => self.push(None, self.names.data_at(&parts)?),
            "bsize" if self.sticky.as_ref().is_some_and(|it| it.buffer != Buffer::Payload) => {
                self.push(None, Step::Size(bounds(value)?))
            }
            "urilen" => match parts[1..] {
                [] | ["norm"] => self.push_apart(Buffer::Uri, Step::Size(bounds(parts[0])?)),
                ["raw"] => self.push_apart(Buffer::RawUri, Step::Size(bounds(parts[0])?)),
                _ => return Err("write it like >100,raw".into()),
            },
            "dns.opcode" => self.push_apart(Buffer::DnsOpcode, Step::Value(bounds(value)?)),
            "tls.cert_chain_len" => {
                self.push_apart(Buffer::ChainLength, Step::Value(bounds(value)?))
            }
            "tls.version" | "ssl_version" => {
                self.push_apart(Buffer::TlsVersion, tls_versions(&parts)?)
            }
            "tls.subject" => self.push_substring(Buffer::Subject, value)?,
            "tls.issuerdn" => self.push_substring(Buffer::Issuer, value)?,
            "tls.fingerprint" => self.push_substring(Buffer::Fingerprint, value)?,
            "flow" => parts.iter().try_for_each(|word| self.flow(word))?,
            "threshold" if self.rule.threshold.is_none() => {
                self.rule.threshold = Some(threshold(&parts, None)?)
            }
            "detection_filter" if self.rule.filter.is_none() => {
                self.rule.filter = Some(threshold(&parts, Some(Counting::Beyond))?)
            }
            _ => return Err("it is not supported".into()),
        }
        if self.steps.len() + self.base64_steps().map_or(0, |steps| steps.len()) > MAX_STEPS {
            Err("the rule has too many conditions".into())
        } else {
            Ok(())
        }
    }

    /// Groups the steps by buffer, and checks the rule as a whole.
    pub fn finish(self) -> Result<Rule, SkipReason> {
        let RuleBuilder { mut rule, steps, .. } = self;
        let refuse = |keyword: &str, cause: &str| Err(SkipReason::new(keyword, cause));
        let mut sources = Vec::<Source>::new();
        for (mut source, mut step) in steps {
            if let Err(cause) = narrow_to(source.buffer, &mut rule) {
                return refuse("buffers", cause);
            }
            if source.buffer == Buffer::ResponseBody {
                source.buffer = Buffer::FileData;
            }
            // As in Suricata, the case of hexadecimal digits does not matter.
            let is_hexadecimal = matches!(
                source.buffer,
                Buffer::Serial | Buffer::Fingerprint | Buffer::Ja3Hash | Buffer::Ja3sHash
            );
            if is_hexadecimal
                && source.transforms.is_empty()
                && let Step::Content(content) = &mut step
            {
                content.nocase = true;
            }
            let index = sources.iter().position(|it| *it == source).unwrap_or(sources.len());
            if index == sources.len() {
                let transforms = source.transforms.clone();
                rule.chains.push(Chain { buffer: source.buffer, transforms, steps: Vec::new() });
                sources.push(source);
            }
            rule.chains[index].steps.push(step);
        }
        rule.chains.iter_mut().for_each(|chain| chain.steps.shrink_to_fit());
        rule.chains.shrink_to_fit();
        let has_fields = rule.chains.iter().any(|chain| chain.buffer.is_field());
        let wants_packets = !rule.packet_tests.is_empty()
            || rule.scope == Scope::Packets
            || rule.chains.iter().any(|chain| chain.buffer.is_header());
        if rule.info.sid == 0 {
            return refuse("sid", "the rule has none");
        } else if self.is_dangling {
            return refuse("buffers", "nothing is asked of the last one");
        } else if wants_packets && rule.scope == Scope::Streams
            || has_fields && !rule.packet_tests.is_empty()
        {
            return refuse(
                "buffers",
                "conditions on single packets cannot be mixed with those on streams",
            );
        }
        if has_fields {
            rule.scope = Scope::Either;
        } else if wants_packets {
            rule.scope = Scope::Packets;
        }
        rule.info.severity = self.priority.unwrap_or(rule.info.severity);
        Ok(rule)
    }
}

/// Limits `rule` to the protocol and the direction that have `buffer`.
fn narrow_to(buffer: Buffer, rule: &mut Rule) -> Result<(), &'static str> {
    let app = &mut rule.header.app;
    let is_other_protocol = buffer.app().is_some_and(|own| *app.get_or_insert(own) != own);
    if is_other_protocol || (buffer.is_field() && rule.header.protocol == Some(protocol::ICMP)) {
        return Err("they are of another protocol than the rule, or of several");
    }
    if buffer == Buffer::FileData && !matches!(app, None | Some(App::Http | App::Smtp)) {
        return Err("files are found only in HTTP and SMTP");
    }
    if buffer.to_client().is_some_and(|own| *rule.to_client.get_or_insert(own) != own) {
        return Err("they are of another direction than the rule, or of both");
    }
    Ok(())
}
