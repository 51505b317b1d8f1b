//! Parses the options between a rule's parentheses.

use super::bytes::ByteVariables;
use super::classes::{DEFAULT_PRIORITY, class};
use super::text::{Parsed, bounds, integer, negation, pattern, quoted, unescaped};
use super::*;
use netslice::wire::protocol;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

const MAX_STEPS: usize = 256;
const MAX_TEXT: usize = 400;
const MAX_METADATA: usize = 24;

/// A rule whose options are being parsed.
pub struct RuleBuilder {
    rule: Rule,
    steps: Vec<(Buffer, Step)>,
    /// The sticky buffer that later steps apply to.
    sticky: Option<Buffer>,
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

/// Hashes a flowbit's name. The hash is the same in every rule set, so that flowbits outlast a
/// reload.
pub fn bit(name: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(name.trim())
}

pub fn shortened(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}

fn tcp_flags(letters: &str) -> Parsed<u8> {
    let flag = |letter: char| match "FSRPAUEC".find(letter.to_ascii_uppercase()) {
        Some(bit) => Ok(1 << bit),
        None if "21".contains(letter) => Ok(if letter == '1' { 0x80 } else { 0x40 }),
        None if "0+*! ".contains(letter) => Ok(0),
        None => Err(format!("`{letter}` is no flag")),
    };
    letters.chars().try_fold(0, |all, letter| Ok(all | flag(letter)?))
}

fn flags(parts: &[&str]) -> Parsed<PacketTest> {
    let ([letters] | [letters, _]) = parts else { return Err("write it like S,CE".into()) };
    let how = match letters.chars().find(|letter| "+*!".contains(*letter)) {
        None => Flags::Exactly,
        Some('+') => Flags::All,
        Some('*') => Flags::Any,
        Some(_) => Flags::None,
    };
    Ok(PacketTest::Flags {
        how,
        flags: tcp_flags(letters)?,
        ignored: tcp_flags(parts.get(1).unwrap_or(&""))?,
    })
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
            is_dangling: false,
            names: ByteVariables::default(),
            priority: None,
        }
    }

    /// Adds a step. Its buffer is `buffer`, or else the sticky one, or for a relative step that of
    /// the previous step.
    pub fn push(&mut self, buffer: Option<Buffer>, step: Step) {
        let last = match self.steps.last() {
            Some((buffer, _)) if step.is_relative() => Some(*buffer),
            _ => None,
        };
        self.steps.push((buffer.or(self.sticky).or(last).unwrap_or(Buffer::Payload), step));
        self.is_dangling = false;
    }

    fn last_content(&mut self) -> Parsed<(&mut Buffer, &mut Content)> {
        let contents = self.steps.iter_mut().filter_map(|(buffer, step)| match step {
            Step::Content(content) => Some((buffer, content)),
            _ => None,
        });
        match contents.last() {
            Some(last) if !self.is_dangling => Ok(last),
            _ => Err("no content comes before it".into()),
        }
    }

    /// Sets `offset` or `depth` of the last content, or with `relative` its `distance` or `within`.
    fn place(&mut self, relative: bool, is_len: bool, number: Number) -> Parsed<()> {
        let (_, content) = self.last_content()?;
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
        let Rule { to_client, established, scope, .. } = &mut self.rule;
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
            "no_stream" => *scope = Scope::Packets,
            "only_stream" => *scope = Scope::Streams,
            _ => return Err(format!("`{word}` is not supported")),
        }
        Ok(())
    }

    fn flowbits(&mut self, parts: &[&str]) -> Parsed<()> {
        let verb = parts[0].to_lowercase();
        let Rule { bit_tests, bit_changes, is_silent, .. } = &mut self.rule;
        let is_name = |name: &str| !name.trim().is_empty() && !name.contains(['&', '|']);
        match (verb.as_str(), &parts[1..]) {
            ("noalert", []) => *is_silent = true,
            ("isset" | "isnotset", [names]) if names.split('|').all(is_name) => {
                bit_tests.push((verb == "isset", names.split('|').map(bit).collect()))
            }
            ("set", [name]) if is_name(name) => bit_changes.push((BitChange::Set, bit(name))),
            ("unset", [name]) if is_name(name) => bit_changes.push((BitChange::Unset, bit(name))),
            ("toggle", [name]) if is_name(name) => bit_changes.push((BitChange::Toggle, bit(name))),
            _ => return Err(format!("`{}` is not supported", parts.join(","))),
        }
        Ok(())
    }

    /// Selects a sticky buffer. `None` stands for `pkt_data`.
    fn select_buffer(&mut self, buffer: Option<Buffer>) -> Parsed<()> {
        if self.is_dangling {
            return Err("nothing is asked of the buffer before it".into());
        }
        self.sticky = buffer.or(Some(Buffer::Payload));
        self.is_dangling = buffer.is_some();
        Ok(())
    }

    /// Adds an option that has no value.
    fn add_flag(&mut self, keyword: &str) -> Parsed<()> {
        match keyword {
            "nocase" => self.last_content()?.1.nocase = true,
            "rawbytes" => _ = self.last_content()?,
            "endswith" => self.last_content()?.1.at_end = true,
            "startswith" => {
                let len = self.last_content()?.1.finder.needle().len() as i64;
                self.place(false, false, Number::Is(0))?;
                self.place(false, true, Number::Is(len))?;
            }
            "noalert" => self.rule.is_silent = true,
            "pkt_data" => self.select_buffer(None)?,
            _ => match Buffer::named(keyword).ok_or("it is not supported")? {
                (buffer, true) => self.select_buffer(Some(buffer))?,
                (buffer, false) => *self.last_content()?.0 = buffer,
            },
        }
        Ok(())
    }

    /// Adds one option.
    pub fn add_option(&mut self, keyword: &str, value: &str) -> Parsed<()> {
        let parts: Vec<_> = value.split(',').map(str::trim).collect();
        let Rule { info, packet_tests, .. } = &mut self.rule;
        match keyword {
            // As in Suricata, the arguments of `fast_pattern` do not change what matches.
            "fast_pattern" => self.last_content()?.1.is_fast = true,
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
            "reference" | "target" => {}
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
            "isdataat" => self.push(None, self.names.data_at(&parts)?),
            "bsize" if self.sticky.is_some_and(|it| it != Buffer::Payload) => {
                self.push(None, Step::Size(bounds(value)?))
            }
            "urilen" => match parts[1..] {
                [] | ["norm"] => self.steps.insert(0, (Buffer::Uri, Step::Size(bounds(parts[0])?))),
                ["raw"] => self.steps.insert(0, (Buffer::RawUri, Step::Size(bounds(parts[0])?))),
                _ => return Err("write it like >100,raw".into()),
            },
            "dsize" => packet_tests.push(PacketTest::Size(bounds(value)?)),
            "ttl" => packet_tests.push(PacketTest::Ttl(bounds(value)?)),
            "itype" => packet_tests.push(PacketTest::IcmpType(bounds(value)?)),
            "icode" => packet_tests.push(PacketTest::IcmpCode(bounds(value)?)),
            "flags" | "tcp.flags" => packet_tests.push(flags(&parts)?),
            "flow" => parts.iter().try_for_each(|word| self.flow(word))?,
            "flowbits" => self.flowbits(&parts)?,
            "threshold" if self.rule.threshold.is_none() => {
                self.rule.threshold = Some(threshold(&parts, None)?)
            }
            "detection_filter" if self.rule.filter.is_none() => {
                self.rule.filter = Some(threshold(&parts, Some(Counting::Beyond))?)
            }
            _ => return Err("it is not supported".into()),
        }
        if self.steps.len() > MAX_STEPS {
            Err("the rule has too many conditions".into())
        } else {
            Ok(())
        }
    }

    /// Groups the steps by buffer, and checks the rule as a whole.
    pub fn finish(self) -> Result<Rule, SkipReason> {
        let RuleBuilder { mut rule, steps, .. } = self;
        let refuse = |keyword: &str, cause: &str| Err(SkipReason::new(keyword, cause));
        for (buffer, step) in steps {
            if let Some(app) = buffer.app()
                && (rule.header.app.replace(app).is_some_and(|other| other != app)
                    || rule.header.protocol == Some(protocol::ICMP))
            {
                return refuse(
                    "buffers",
                    "they are of another protocol than the rule, or of several",
                );
            }
            match rule.chains.iter_mut().find(|chain| chain.0 == buffer) {
                Some((_, chain)) => chain.push(step),
                None => rule.chains.push((buffer, vec![step])),
            }
        }
        let has_fields = rule.chains.iter().any(|chain| chain.0 != Buffer::Payload);
        let wants_packets = !rule.packet_tests.is_empty() || rule.scope == Scope::Packets;
        if rule.info.sid == 0 {
            return refuse("sid", "the rule has none");
        } else if self.is_dangling {
            return refuse("buffers", "nothing is asked of the last one");
        } else if wants_packets && (has_fields || rule.scope == Scope::Streams) {
            return refuse(
                "buffers",
                "conditions on single packets cannot be mixed with those on streams",
            );
        }
        if wants_packets {
            rule.scope = Scope::Packets;
        }
        rule.info.severity = self.priority.unwrap_or(rule.info.severity);
        Ok(rule)
    }
}
