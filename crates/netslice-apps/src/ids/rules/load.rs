//! Files of rules, and the account of what could not be used.

use super::header::Variables;
use super::options::{Draft, bit, content, shortened};
use super::reload::Remains;
use super::{Action, BitChange, Header, Refusal, Rule, Scope, text};
use crate::ids::escape;
use netslice::{Error, Result};
use serde::Serialize;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;

/// That of the signatures from a plain list.
const PATTERN_GID: u32 = 2;

/// A rule that is not used at all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Skipped {
    /// Its file and line, like `local.rules:12`.
    pub place: String,
    /// The first keyword, or other part, that could not be used.
    pub keyword: String,
    /// Why not.
    pub cause: String,
    /// How it starts.
    pub text: String,
}

impl fmt::Display for Skipped {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}: {}\n    {}", self.place, self.keyword, self.cause, self.text)
    }
}

/// A set of rules. Give it its variables, and then its files.
pub struct Rules {
    variables: Variables,
    /// The variables that files cannot change.
    fixed: HashSet<String>,
    /// Those that a file has given a value.
    declared: HashSet<String>,
    /// By their IDs, each with its place.
    rules: BTreeMap<u64, (Rule, String)>,
    skipped: Vec<Skipped>,
    /// One for each of those.
    remains: Vec<Remains>,
    /// The flowbits that skipped rules would have changed.
    doubtful: HashSet<u64>,
}

impl Default for Rules {
    fn default() -> Self {
        Rules {
            variables: Variables::new(),
            fixed: HashSet::new(),
            declared: HashSet::new(),
            rules: BTreeMap::new(),
            skipped: Vec::new(),
            remains: Vec::new(),
            doubtful: HashSet::new(),
        }
    }
}

/// Those that are no comment, joined where they end in a `\`, each with its number.
fn lines(text: &str, joins: bool) -> Vec<(usize, String)> {
    let text = text.replace("\r\n", "\n");
    let mut lines = Vec::<(usize, String)>::new();
    let mut goes_on = false;
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        // Files that were joined have a byte order mark where each began.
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

/// After this a `\` joins nothing, or a comment that ends in one would swallow the next rule.
fn ends_statement(line: &str) -> bool {
    let has_comment = variable(line.trim_start()).is_some() && line.contains('#');
    has_comment || closings(line).any(|at| follows_option(line, at))
}

/// Where there is a `)` that only a comment follows.
fn closings(line: &str) -> impl DoubleEndedIterator<Item = usize> {
    let is_last =
        |&at: &usize| matches!(line[at + 1..].trim_start().chars().next(), None | Some('#'));
    line.match_indices(')').map(|(at, _)| at).filter(is_last)
}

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

impl Rules {
    /// Sets variables such as `("HOME_NET", "[10.0.0.0/8,!10.1.0.0/16]")`, whatever the files say.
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

    /// Adds the rules of the file `name`.
    pub fn add_rules(&mut self, name: &str, file: &str) {
        let lines = lines(file, true);
        self.declare(&lines);
        for (number, line) in lines {
            match variable(&line) {
                Some((name, value)) => self.set_variable(name, value),
                None => {
                    let place = format!("{name}:{number}");
                    match self.parse(&line) {
                        Ok(rule) => self.keep(rule, place),
                        Err(refusal) => {
                            let remains = Remains::of_line(&line, &refusal.0);
                            self.skip(place, refusal, &line, remains);
                        }
                    }
                }
            }
        }
        self.skip_doubtful();
    }

    /// Adds a plain list, with a signature such as `GET|20|/secret` in each line.
    pub fn add_patterns(&mut self, name: &str, file: &str) {
        let before =
            self.rules.range(u64::from(PATTERN_GID) << 32..u64::from(PATTERN_GID + 1) << 32).last();
        let first = before.map_or(0, |(_, (rule, _))| rule.about.sid);
        for (number, line) in lines(file, false) {
            let mut draft = Draft::new(Action::Alert, Header::default(), Scope::Either);
            let bytes = text::pattern(&line, false).map_err(|cause| ("pattern".to_owned(), cause));
            let rule = bytes.and_then(|bytes| {
                draft.push(None, content(&bytes, false));
                draft
                    .take("sid", &first.saturating_add(number as u32).to_string())
                    .map_err(|cause| ("sid".to_owned(), cause))?;
                let mut rule = draft.finish()?;
                rule.about.gid = PATTERN_GID;
                rule.about.message = shortened(&line);
                Ok(rule)
            });
            let place = format!("{name}:{number}");
            match rule {
                Ok(rule) => self.keep(rule, place),
                Err(refusal) => self.skip(place, refusal, &line, Remains::none()),
            }
        }
    }

    fn parse(&mut self, line: &str) -> Result<Rule, Refusal> {
        // A comment may follow, and end with a `)` of its own.
        let end =
            closings(line).find(|&at| follows_option(line, at)).or(closings(line).next_back());
        let Some((header, options)) = end.and_then(|end| line[..end].split_once('(')) else {
            let cause = if line.contains('(') {
                "it does not end with the `)` that closes its options"
            } else {
                "it has no options in parentheses"
            };
            return Err(("syntax".into(), cause.into()));
        };
        let words = text::split_outside(header, char::is_whitespace);
        let options = text::options(options);
        let mut build = || {
            let action = match words.first().unwrap_or(&"").to_lowercase().as_str() {
                "alert" => Action::Alert,
                "drop" => Action::Drop,
                "pass" => Action::Pass,
                other => return Err((format!("action {other}"), "it is not supported".into())),
            };
            let (header, scope) = Header::parse(&words[1..], &mut self.variables)?;
            let mut draft = Draft::new(action, header, scope);
            for (keyword, value) in &options {
                draft.take(keyword, value).map_err(|cause| (keyword.clone(), cause))?;
            }
            draft.finish()
        };
        build().inspect_err(|_| {
            let bits = options
                .iter()
                .filter(|it| it.0 == "flowbits")
                .filter_map(|it| it.1.split_once(','));
            self.doubtful
                .extend(bits.filter(|it| !it.0.to_lowercase().contains("is")).map(|it| bit(it.1)));
        })
    }

    fn skip(&mut self, place: String, (keyword, cause): Refusal, text: &str, remains: Remains) {
        let [place, keyword, cause, text] =
            [(&*place, 4096), (&keyword, 40), (&cause, 200), (text, 100)]
                .map(|(text, most)| escape::for_terminal(text, most));
        self.skipped.push(Skipped { place, keyword, cause, text });
        self.remains.push(remains);
    }

    /// Of two with one ID the later revision stays, or else the first.
    fn keep(&mut self, rule: Rule, place: String) {
        let mut rule = (rule, place);
        let Some(other) = self.rules.get_mut(&rule.0.about.id()) else {
            return drop(self.rules.insert(rule.0.about.id(), rule));
        };
        if rule.0.about.rev > other.0.about.rev {
            std::mem::swap(&mut rule, other);
        }
        let cause = format!("the rule at {} has it too", other.1);
        let is_replaced = other.0.about.rev > rule.0.about.rev || other.0.action == rule.0.action;
        let remains = if is_replaced { Remains::none() } else { Remains::of_rule(&rule.0) };
        self.skip(rule.1, ("sid".into(), cause), &rule.0.about.message, remains);
    }

    /// A rule that needs a bit to be unset would lose that condition with the rule that sets it.
    fn skip_doubtful(&mut self) {
        let is_doubtful = |rule: &Rule, bits: &HashSet<u64>| {
            rule.bit_tests
                .iter()
                .any(|(wanted, all)| !wanted && all.iter().any(|it| bits.contains(it)))
        };
        loop {
            let ids = self.rules.iter().filter(|(_, (rule, _))| is_doubtful(rule, &self.doubtful));
            let ids: Vec<_> = ids.map(|(&id, _)| id).collect();
            if ids.is_empty() {
                return;
            }
            for id in ids {
                let Some((rule, place)) = self.rules.remove(&id) else { continue };
                self.doubtful.extend(
                    rule.bit_changes.iter().filter(|it| it.0 != BitChange::Unset).map(|it| it.1),
                );
                let cause = "it wants a bit to be unset that a skipped rule sets".into();
                self.skip(
                    place,
                    ("flowbits".into(), cause),
                    &rule.about.message,
                    Remains::of_rule(&rule),
                );
            }
        }
    }

    /// How many are used.
    pub fn loaded(&self) -> usize {
        self.rules.len()
    }

    /// Those that are not.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    pub(super) fn skipped_with_remains(&self) -> impl Iterator<Item = (&Skipped, &Remains)> {
        self.skipped.iter().zip(&self.remains)
    }

    pub(in crate::ids) fn all(&self) -> impl Iterator<Item = &Rule> {
        self.rules.values().map(|(rule, _)| rule)
    }
}

/// The counts, with those of the skipped rules by keyword.
impl fmt::Display for Rules {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} loaded, {} skipped", self.loaded(), self.skipped.len())?;
        let mut groups = HashMap::<_, (usize, &Skipped)>::new();
        self.skipped.iter().for_each(|it| groups.entry(&it.keyword).or_insert((0, it)).0 += 1);
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|(count, first)| (!count, &first.keyword));
        groups.iter().try_for_each(|(count, Skipped { place, keyword, cause, .. })| {
            write!(out, "\n{count:>6}  {keyword}, as in {place}: {cause}")
        })
    }
}
