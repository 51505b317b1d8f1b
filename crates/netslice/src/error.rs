//! One error type, which names the thing, the cause and the fix.

use crate::text::{printable, printable_name};
use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use std::{fmt, io, ops::Range};

/// The result of setting something up.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, to what, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Error {
    thing: String,
    cause: String,
    fix: Option<String>,
    /// The line of a file that it is about.
    excerpt: Option<Box<str>>,
}

impl Error {
    /// An error about `thing`, such as a port or a file.
    pub fn new(thing: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Error { thing: thing.to_string(), cause: cause.to_string(), fix: None, excerpt: None }
    }

    /// A system call failed while trying to do `action`, such as "open a socket".
    pub fn io(thing: impl fmt::Display, action: impl fmt::Display, error: &io::Error) -> Self {
        let failure = Error::new(thing, format!("cannot {action}: {}", describe(error)));
        match error.raw_os_error() {
            Some(libc::EMFILE) => failure.fix("raise the limit on open files with `ulimit -n`"),
            _ => failure,
        }
    }

    /// Says what to do about it.
    #[must_use]
    pub fn fix(self, fix: impl fmt::Display) -> Self {
        Error { fix: Some(fix.to_string()), ..self }
    }

    /// Shows the bytes `span` of the file at `path`, which has `text`, under the message.
    #[must_use]
    pub fn at(self, path: impl fmt::Display, text: &str, span: Range<usize>) -> Self {
        let within = |at: usize| {
            (0..=at.min(text.len())).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0)
        };
        let mark =
            AnnotationKind::Primary.span(within(span.start)..within(span.end.max(span.start)));
        let snippet = Snippet::source(text).path(printable_name(path)).annotation(mark);
        let excerpt = Renderer::plain().render(&[Group::with_level(Level::ERROR).element(snippet)]);
        Error { excerpt: Some(excerpt.into()), ..self }
    }

    /// The cause and the fix, for a message that names the thing itself.
    pub(crate) fn explanation(&self) -> String {
        match &self.fix {
            Some(fix) => format!("{}; {fix}", self.cause),
            None => self.cause.clone(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", printable_name(&self.thing), printable(self.explanation()))?;
        self.excerpt.iter().try_for_each(|excerpt| write!(out, "\n{}", printable(excerpt)))
    }
}

impl std::error::Error for Error {}

/// The text of a system error without its number.
pub(crate) fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    match text.split_once(" (os error") {
        Some((words, _)) => words.to_lowercase(),
        None => text,
    }
}

/// Turns a failed system call into an [`Error`].
pub(crate) trait OrExplain<T> {
    fn or_explain(self, thing: impl fmt::Display, action: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> OrExplain<T> for Result<T, E> {
    fn or_explain(self, thing: impl fmt::Display, action: &str) -> Result<T> {
        self.map_err(|error| Error::io(thing, action, &error.into()))
    }
}
