//! Settings that are declared once, as a `clap::Args` struct, for both flags and graph files.
//!
//! A section is turned into the command line that says the same, and clap parses that. Flags and
//! keys therefore share their value parsers, defaults and constraints.

use super::Settings;
use crate::{Error, Result};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, ArgAction, Args, Command};
use std::any::TypeId;
use std::error::Error as _;
use std::ffi::OsString;
use std::path::PathBuf;

/// The settings that an empty command line gives, for implementing `Default`.
///
/// ```
/// #[derive(clap::Args)]
/// struct Snip {
///     /// How many bytes to keep
///     #[arg(long, default_value = "128")]
///     len: usize,
/// }
///
/// impl Default for Snip {
///     fn default() -> Self {
///         netslice::graph::defaults()
///     }
/// }
/// assert_eq!(Snip::default().len, 128);
/// ```
///
/// # Panics
///
/// If `A` has a required flag, or a default that its own parser refuses.
pub fn defaults<A: Args>() -> A {
    let parsed = parse_words(&command_of::<A>(), &[]);
    parsed.unwrap_or_else(|error| panic!("{} has no default: {error}", std::any::type_name::<A>()))
}

/// A key that the section sets, and the command-line words that say the same.
struct GivenKey {
    key: String,
    words: Vec<OsString>,
}

impl Settings {
    /// Reads a struct that derives `clap::Args`, so that one declaration gives the flag, the key,
    /// the default and the help.
    ///
    /// | Declared as | In the section |
    /// |---|---|
    /// | `--max-flows N` | `max_flows = 10` or `max_flows = "10k"` |
    /// | a repeatable flag | a list, or one value |
    /// | a switch | `true` or `false` |
    /// | a `PathBuf` | a path that is relative to the graph's file |
    ///
    /// Positional arguments and aliases are not keys. An error points at the line of its key.
    ///
    /// ```
    /// # use netslice::{Batch, Context, Stage, graph::Registry};
    /// #[derive(Clone, clap::Args)]
    /// struct Snip {
    ///     /// How many bytes to keep
    ///     #[arg(long, default_value = "128")]
    ///     max_len: usize,
    /// }
    /// # impl Stage for Snip {
    /// #     fn process(&mut self, _: &mut Batch, _: &mut Context) {}
    /// # }
    ///
    /// let registry = Registry::new().stage("snip", |settings| {
    ///     let snip: Snip = settings.parse()?;
    ///     assert_eq!(snip.max_len, 96);
    ///     Ok(move |_replica| snip.clone())
    /// });
    /// let text = r#"
    ///     links = ["in -> short"]
    ///     ports.in = "null:"
    ///     stages.short = { type = "snip", max_len = 96 }
    /// "#;
    /// let graph = registry.parse("example.toml".as_ref(), text)?;
    /// # Ok::<(), netslice::Error>(())
    /// ```
    pub fn parse<A: Args>(&mut self) -> Result<A> {
        let command = command_of::<A>().mut_args(adapt_to_files);
        let mut given = Vec::new();
        for arg in command.get_arguments() {
            let Some(flag) = arg.get_long() else { continue };
            let key = flag.replace('-', "_");
            let words = self.words_for(arg, flag, &key)?;
            if !words.is_empty() {
                // An error points at the key that was read last, so each is checked as it is read.
                check_values(&command, &key, &words)?;
                given.push(GivenKey { key, words });
            }
        }
        let words: Vec<OsString> = given.iter().flat_map(|key| key.words.clone()).collect();
        parse_words(&command, &words).map_err(|error| self.explain(&command, &given, &error))
    }

    /// Reads `key`, and returns the words that would give `--flag` the same values.
    fn words_for(&mut self, arg: &Arg, flag: &str, key: &str) -> Result<Vec<OsString>> {
        if !arg.get_action().takes_values() {
            let is_on = self.get(key)?.unwrap_or(false);
            return Ok(if is_on { vec![format!("--{flag}").into()] } else { Vec::new() });
        }
        let is_list = matches!(arg.get_action(), ArgAction::Append);
        let is_path = arg.get_value_parser().type_id() == TypeId::of::<PathBuf>();
        let values: Vec<OsString> = match (is_list, is_path) {
            (true, true) => self.paths(key)?.into_iter().map(Into::into).collect(),
            (true, false) => self.list(key)?,
            (false, true) => self.path(key)?.into_iter().map(Into::into).collect(),
            (false, false) => self.get(key)?.into_iter().collect(),
        };
        let with_flag = |value: OsString| {
            let mut word = OsString::from(format!("--{flag}="));
            word.push(value);
            word
        };
        Ok(values.into_iter().map(with_flag).collect())
    }

    /// Rewords a broken constraint between flags in terms of keys.
    fn explain(&mut self, command: &Command, given: &[GivenKey], error: &clap::Error) -> Error {
        let named = keys_in(error, ContextKind::InvalidArg);
        let Some(key) = named.first() else { return Error::new("the settings", summary(error)) };
        match error.kind() {
            ErrorKind::MissingRequiredArgument => self.explain_missing(command, given, key),
            ErrorKind::ArgumentConflict => {
                let others = keys_in(error, ContextKind::PriorArg).join("`, `");
                self.error_at(key, format!("it cannot be combined with `{others}`")).fix("keep one")
            }
            _ => self.error_at(key, summary(error)),
        }
    }

    /// Blames the key that needs `missing`, or the section if `missing` is needed in any case.
    fn explain_missing(&mut self, command: &Command, given: &[GivenKey], missing: &str) -> Error {
        if !is_missing(command, &[], missing)
            && let Some(needy) = given.iter().find(|key| is_missing(command, &key.words, missing))
        {
            return self.error_at(&needy.key, format!("it needs `{missing}`")).fix("add that");
        }
        match self.require::<String>(missing) {
            Err(error) => error,
            Ok(_) => Error::new(missing, "it must be true"),
        }
    }

    /// An error that points at the line of `key`, which reading the key again brings about.
    fn error_at(&mut self, key: &str, cause: String) -> Error {
        let _ = self.list::<String>(key);
        Error::new(key, cause)
    }
}

fn command_of<A: Args>() -> Command {
    A::augment_args(Command::new("settings")).no_binary_name(true).disable_help_flag(true)
}

/// A file's words are read in any letter case, and a key always has a value, even if its flag
/// stands alone and takes its `default_missing_value`.
fn adapt_to_files(arg: Arg) -> Arg {
    if !arg.get_action().takes_values() {
        return arg;
    }
    let stands_alone = arg.get_num_args().is_some_and(|count| !count.takes_values());
    let arg = if stands_alone { arg.num_args(1) } else { arg };
    arg.ignore_case(true)
}

fn parse_words<A: Args>(command: &Command, words: &[OsString]) -> Result<A, clap::Error> {
    A::from_arg_matches(&command.clone().try_get_matches_from(words)?)
}

/// Refuses a bad value. Constraints between keys are left until all keys have been read.
fn check_values(command: &Command, key: &str, words: &[OsString]) -> Result<()> {
    let Err(error) = command.clone().try_get_matches_from(words) else { return Ok(()) };
    match error.kind() {
        ErrorKind::ValueValidation => match error.source() {
            Some(cause) => Err(Error::new(key, cause)),
            None => Err(Error::new(key, summary(&error))),
        },
        ErrorKind::InvalidValue => {
            let value = texts_in(&error, ContextKind::InvalidValue).concat();
            let choices = texts_in(&error, ContextKind::ValidValue);
            if choices.is_empty() {
                return Err(Error::new(key, "it is empty").fix("give a value"));
            }
            Err(Error::new(key, format!("it cannot be `{value}`"))
                .fix(format!("use {}", choices.join(" or "))))
        }
        _ => Ok(()),
    }
}

/// Whether a command line of `words` is refused for the lack of `key`.
fn is_missing(command: &Command, words: &[OsString], key: &str) -> bool {
    let Err(error) = command.clone().try_get_matches_from(words) else { return false };
    error.kind() == ErrorKind::MissingRequiredArgument
        && keys_in(&error, ContextKind::InvalidArg).iter().any(|missing| missing == key)
}

fn texts_in(error: &clap::Error, kind: ContextKind) -> Vec<String> {
    match error.get(kind) {
        Some(ContextValue::String(text)) => vec![text.clone()],
        Some(ContextValue::Strings(texts)) => texts.clone(),
        _ => Vec::new(),
    }
}

/// The keys of the flags that an error names. Clap writes a flag like `--rotate-size <SIZE>`.
fn keys_in(error: &clap::Error, kind: ContextKind) -> Vec<String> {
    let key_of = |usage: &String| {
        let flag = usage.strip_prefix("--")?.split([' ', '=', '[']).next()?;
        Some(flag.replace('-', "_"))
    };
    texts_in(error, kind).iter().filter_map(key_of).collect()
}

/// Clap's message on one line, without the usage that follows it.
fn summary(error: &clap::Error) -> String {
    let message = error.to_string();
    let lines: Vec<_> = message.lines().map(str::trim).take_while(|it| !it.is_empty()).collect();
    lines.join(" ").trim_start_matches("error: ").into()
}
