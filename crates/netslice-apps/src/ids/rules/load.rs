//! Loads the text of rule files, and records each rule that cannot be used.

use super::header::Variables;
use super::options::{RuleBuilder, content, shortened};
use super::reload::SkippedInfo;
use super::{Action, Change, FlowTest, Header, Rule, Scope, SkipReason, state, text};
use crate::ids::escape;
use netslice::{Error, Result};
use serde::Serialize;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

/// The `gid` of the signatures from a plain list.
const PATTERN_GID: u32 = 2;

/// A rule that could not be loaded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Skipped {
    /// The rule's file and line, such as `local.rules:12`.
    pub place: String,
    /// Its `sid`, if that could be read.
    pub sid: Option<u32>,
    /// The first keyword, or other part, that could not be used.
    pub keyword: String,
    /// Why that part could not be used.
    pub cause: String,
    /// The start of the rule's text.
    pub text: String,
}

impl fmt::Display for Skipped {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sid = self.sid.map(|sid| format!(" (sid {sid})")).unwrap_or_default();
        write!(out, "{}: {}: {}{sid}\n    {}", self.place, self.keyword, self.cause, self.text)
    }
}

/// A set of parsed rules. Set its variables first, and then add the text of each file.
pub struct Rules {
    variables: Variables,
    /// The variables that files cannot change.
    fixed: HashSet<String>,
    /// The variables to which a file has given a value.
    declared: HashSet<String>,
    /// The rules by ID, each with its file and line.
    rules: BTreeMap<u64, (Arc<Rule>, String)>,
    skipped: Vec<Skipped>,
    /// What is known of each rule in `skipped`.
    skipped_info: Vec<SkippedInfo>,
    /// The flowbits and the like that skipped rules would have set.
    unreliable_bits: HashSet<u64>,
    /// The rules that depend on those. They are the last in `skipped`, and a later file may bring them back.
    suspended: Vec<(Arc<Rule>, String)>,
}

impl Default for Rules {
    fn default() -> Self {
        Rules {
            variables: Variables::new(),
            fixed: HashSet::new(),
            declared: HashSet::new(),
            rules: BTreeMap::new(),
            skipped: Vec::new(),
            skipped_info: Vec::new(),
            unreliable_bits: HashSet::new(),
            suspended: Vec::new(),
        }
    }
}

/// Returns the lines that are not comments, each with its number. With `joins`, a line that ends in
/// `\` is joined to the next.
fn lines(text: &str, joins: bool) -> Vec<(usize, String)> {
    let text = text.replace("\r\n", "\n");
    let mut lines = Vec::<(usize, String)>::new();
    let mut goes_on = false;
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        // Concatenated files have a U+FEFF where each of them began.
        let line = line.trim_start_matches('\u{feff}').trim_end();
        if line.trim_start().starts_with('#') {
            continue;
        }
        let before_backslash = if joins { line.strip_suffix('\\') } else { None };
        let piece = before_backslash.unwrap_or(line);
        match lines.last_mut() {
            Some((_, last)) if goes_on => *last += piece,
            _ => lines.push((index + 1, piece.trim_start().into())),
        }
        goes_on = before_backslash.is_some() && !ends_statement(piece);
    }
    lines.retain(|(_, line)| !line.is_empty());
    lines
}

/// Whether `line` completes a rule or a variable. A `\` after that joins nothing, or a comment that
/// ends in one would swallow the next rule.
fn ends_statement(line: &str) -> bool {
    let has_comment = variable(line.trim_start()).is_some() && line.contains('#');
    has_comment || closings(line).any(|at| follows_option(line, at))
}

/// The position of each `)` that ends the line, or that only a comment follows.
fn closings(line: &str) -> impl DoubleEndedIterator<Item = usize> {
    let is_last =
        |&at: &usize| matches!(line[at + 1..].trim_start().chars().next(), None | Some('#'));
    line.match_indices(')').map(|(at, _)| at).filter(is_last)
}

/// Whether the `)` at `at` comes after the `;` that ends an option.
fn follows_option(line: &str, at: usize) -> bool {
    line[..at].trim_end().strip_suffix(';').is_some_and(|it| !it.ends_with('\\'))
}

/// The name and the value, if the line sets a variable.
fn variable(line: &str) -> Option<(&str, &str)> {
    let (first, rest) = line.split_once(char::is_whitespace)?;
    if !["var", "ipvar", "portvar"].iter().any(|word| first.eq_ignore_ascii_case(word)) {
        return None;
    }
    let (name, value) = rest.trim().split_once(char::is_whitespace)?;
    Some((name, value.split('#').next().unwrap_or(value).trim()))
}

/// The names of the flowbits and the like that `rule` may set.
fn settable(rule: &Rule) -> impl Iterator<Item = u64> {
    rule.changes.iter().filter(|it| it.may_set()).map(Change::name)
}

/// Makes a rule of one line of a plain list.
fn pattern_rule(line: &str, sid: u32) -> Result<Rule, SkipReason> {
    let bytes = text::pattern(line, false).map_err(|cause| SkipReason::new("pattern", cause))?;
    let mut builder = RuleBuilder::new(Action::Alert, Header::default(), Scope::Either);
    builder.push(None, content(&bytes, false));
    builder.add_option("sid", &sid.to_string()).map_err(|cause| SkipReason::new("sid", cause))?;
    let mut rule = builder.finish()?;
    rule.info.gid = PATTERN_GID;
    rule.info.message = shortened(line);
    Ok(rule)
}

impl Rules {
    /// Sets variables such as `("HOME_NET", "[10.0.0.0/8,!10.1.0.0/16]")`, which override those in
    /// files.
    pub fn with_variables<'a>(
        variables: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self> {
        let mut rules = Rules::default();
        for (name, value) in variables {
            let name = name.trim().trim_start_matches('$').to_uppercase();
            rules.variables.set(&name, value.trim().trim_matches('"'));
            rules.fixed.insert(name);
        }
        for name in &rules.fixed {
            rules.variables.check(name).map_err(|cause| Error::new(format!("${name}"), cause))?;
        }
        Ok(rules)
    }

    /// Takes the first value that a file gives each variable. Call it for all files before any is
    /// [added](Self::add_rules), so that no rule gets a default because its file came first.
    pub fn declare_variables(&mut self, file: &str) {
        self.declare(&lines(file, true));
    }

    fn declare(&mut self, lines: &[(usize, String)]) {
        for (name, value) in lines.iter().filter_map(|(_, line)| variable(line)) {
            if self.declared.insert(name.to_uppercase()) {
                self.set_variable(name, value);
            }
        }
    }

    fn set_variable(&mut self, name: &str, value: &str) {
        if !self.fixed.contains(&name.to_uppercase()) {
            self.variables.set(name, value);
        }
    }

    /// Adds the rules in the text `file`. Reports call the file `name`.
    pub fn add_rules(&mut self, name: &str, file: &str) {
        let lines = lines(file, true);
        self.declare(&lines);
        self.resume();
        for (number, line) in lines {
            match variable(&line) {
                Some((name, value)) => self.set_variable(name, value),
                None => {
                    let place = format!("{name}:{number}");
                    match self.parse(&line) {
                        Ok(rule) => self.keep(rule, place),
                        Err(reason) => {
                            let skipped_info = SkippedInfo::of_line(&line, &reason.keyword);
                            self.skip(place, reason, &line, skipped_info);
                        }
                    }
                }
            }
        }
        self.suspend_unreliable();
    }

    /// Adds a plain list, with a signature such as `GET|20|/secret` in each line.
    pub fn add_patterns(&mut self, name: &str, file: &str) {
        self.resume();
        let before =
            self.rules.range(u64::from(PATTERN_GID) << 32..u64::from(PATTERN_GID + 1) << 32).last();
        let first = before.map_or(0, |(_, (rule, _))| rule.info.sid);
        for (number, line) in lines(file, false) {
            let place = format!("{name}:{number}");
            match pattern_rule(&line, first.saturating_add(number as u32)) {
                Ok(rule) => self.keep(rule, place),
                Err(reason) => self.skip(place, reason, &line, SkippedInfo::none()),
            }
        }
        self.suspend_unreliable();
    }

    fn parse(&mut self, line: &str) -> Result<Rule, SkipReason> {
        // A comment may follow, and end with a `)` of its own.
        let end =
            closings(line).find(|&at| follows_option(line, at)).or(closings(line).next_back());
        let Some((header, options)) = end.and_then(|end| line[..end].split_once('(')) else {
            let cause = if line.contains('(') {
                "it does not end with the `)` that closes its options"
            } else {
                "it has no options in parentheses"
            };
            return Err(SkipReason::new("syntax", cause));
        };
        let words = text::split_outside(header, char::is_whitespace);
        let options = text::options(options);
        let rule = self.build(&words, &options);
        if rule.is_err() {
            self.distrust_flowbits(&options);
        }
        rule
    }

    fn build(&mut self, words: &[&str], options: &[(String, &str)]) -> Result<Rule, SkipReason> {
        let action = match words.first().unwrap_or(&"").to_lowercase().as_str() {
            "alert" => Action::Alert,
            "drop" => Action::Drop,
            "pass" => Action::Pass,
            other => return Err(SkipReason::new(format!("action {other}"), "it is not supported")),
        };
        let (header, scope) = Header::parse(&words[1..], &mut self.variables)?;
        let mut builder = RuleBuilder::new(action, header, scope);
        for (keyword, value) in options {
            builder.add_option(keyword, value).map_err(|cause| SkipReason::new(keyword, cause))?;
        }
        builder.finish()
    }

    /// Records the flowbits that a skipped rule with these options would have changed.
    fn distrust_flowbits(&mut self, options: &[(String, &str)]) {
        let mut rule = Rule::default();
        for (keyword, value) in options {
            state::parse(keyword, value, &mut rule);
        }
        self.unreliable_bits.extend(settable(&rule));
    }

    fn skip(&mut self, place: String, reason: SkipReason, text: &str, skipped_info: SkippedInfo) {
        self.skipped.push(Skipped {
            place: escape::for_terminal(&place, 4096),
            sid: skipped_info.sids.first().copied(),
            keyword: escape::for_terminal(&reason.keyword, 40),
            cause: escape::for_terminal(&reason.cause, 200),
            text: escape::for_terminal(text, 100),
        });
        self.skipped_info.push(skipped_info);
    }

    /// Adds a rule. Of two rules with the same ID, the higher revision stays, or else the first.
    fn keep(&mut self, rule: Rule, mut place: String) {
        let mut rule = Arc::new(rule);
        let Some((kept, kept_place)) = self.rules.get_mut(&rule.info.id()) else {
            self.rules.insert(rule.info.id(), (rule, place));
            return;
        };
        if rule.info.rev > kept.info.rev {
            std::mem::swap(&mut rule, kept);
            std::mem::swap(&mut place, kept_place);
        }
        let reason = SkipReason::new("sid", format!("the rule at {kept_place} has it too"));
        let is_replaced = kept.info.rev > rule.info.rev || kept.action == rule.action;
        let skipped_info =
            if is_replaced { SkippedInfo::none() } else { SkippedInfo::of_rule(&rule) };
        self.skip(place, reason, &rule.info.message, skipped_info);
        self.skipped.last_mut().into_iter().for_each(|it| it.sid = Some(rule.info.sid));
    }

    fn resume(&mut self) {
        self.skipped.truncate(self.skipped.len() - self.suspended.len());
        self.skipped_info.truncate(self.skipped.len());
        self.rules.extend(self.suspended.drain(..).map(|entry| (entry.0.info.id(), entry)));
    }

    /// Skips each rule with a test that a skipped rule was meant to decide.
    fn suspend_unreliable(&mut self) {
        let mut unreliable = self.unreliable_bits.clone();
        while !unreliable.is_empty() {
            let can_be_set: HashSet<_> = self.all().flat_map(|rule| settable(rule)).collect();
            let flaw = |test: &FlowTest| match test.names().any(|it| unreliable.contains(&it)) {
                true if test.wants_absence() => {
                    Some("it wants a bit to be unset that a skipped rule sets")
                }
                true if !test.names().any(|it| can_be_set.contains(&it)) => {
                    Some("it needs a bit that only skipped rules set")
                }
                _ => None,
            };
            let flawed: Vec<_> = self
                .all()
                .filter_map(|rule| Some((rule.info.id(), rule.flow_tests.iter().find_map(flaw)?)))
                .collect();
            if flawed.is_empty() {
                return;
            }
            for (id, cause) in flawed {
                let Some((rule, place)) = self.rules.remove(&id) else { continue };
                unreliable.extend(settable(&rule));
                let reason = SkipReason::new("flowbits", cause);
                self.skip(place.clone(), reason, &rule.info.message, SkippedInfo::of_rule(&rule));
                self.suspended.push((rule, place));
            }
        }
    }

    /// How many rules were loaded.
    pub fn loaded(&self) -> usize {
        self.rules.len()
    }

    /// The rules that could not be loaded.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    pub(super) fn skipped_with_info(&self) -> impl Iterator<Item = (&Skipped, &SkippedInfo)> {
        self.skipped.iter().zip(&self.skipped_info)
    }

    pub(in crate::ids) fn all(&self) -> impl Iterator<Item = &Arc<Rule>> {
        self.rules.values().map(|(rule, _)| rule)
    }
}

/// Shows the counts, and the skipped rules grouped by keyword.
impl fmt::Display for Rules {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} loaded, {} skipped", self.loaded(), self.skipped.len())?;
        let mut groups = HashMap::<_, (usize, &Skipped)>::new();
        for skipped in &self.skipped {
            let (count, _first) = groups.entry(&skipped.keyword).or_insert((0, skipped));
            *count += 1;
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|(count, first)| (!count, &first.keyword));
        groups.iter().try_for_each(|(count, Skipped { place, keyword, cause, .. })| {
            write!(out, "\n{count:>6}  {keyword}, as in {place}: {cause}")
        })
    }
}
