//! One error type, which names the thing, the cause and the fix.

use crate::base::text::{printable, printable_name};
use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use std::{fmt, io, ops::Range};

/// The result of setting something up.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`], for programs that react to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, setting, file or command is wrong.
    #[default]
    InvalidInput,
    /// A device, file, stage or running tool does not exist, or no longer does.
    NotFound,
    /// The process lacks a privilege, or a peer or the host's policy refuses it.
    PermissionDenied,
    /// Another program has the device, address, name or file.
    Busy,
    /// The kernel, the driver or a peer lacks a feature.
    Unsupported,
    /// Memory, descriptors or disk space have run out.
    OutOfResources,
    /// A thread or a peer did not answer in time.
    TimedOut,
    /// The run is ending, or has ended.
    Stopped,
    /// A stage or a source has panicked.
    Panicked,
    /// A system call failed for another reason.
    Io,
}

impl ErrorKind {
    fn of(error: &io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ENODEV | libc::ENXIO) => return Self::NotFound,
            Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS) => return Self::OutOfResources,
            Some(libc::EAFNOSUPPORT | libc::EPROTONOSUPPORT) => return Self::Unsupported,
            _ => {}
        }
        use io::ErrorKind as Os;
        match error.kind() {
            Os::NotFound => Self::NotFound,
            Os::PermissionDenied => Self::PermissionDenied,
            Os::ResourceBusy | Os::AddrInUse | Os::AlreadyExists => Self::Busy,
            Os::Unsupported => Self::Unsupported,
            Os::OutOfMemory | Os::StorageFull | Os::QuotaExceeded => Self::OutOfResources,
            Os::TimedOut => Self::TimedOut,
            _ => Self::Io,
        }
    }
}

/// What went wrong, to what, and what to do about it.
///
/// ```
/// let error = "warp:eth0".parse::<netslice::PortSpec>().unwrap_err();
/// assert_eq!(error.kind(), netslice::ErrorKind::InvalidInput);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Error {
    /// A tool of an earlier release sends `ctl` its errors without this.
    #[serde(default)]
    kind: ErrorKind,
    thing: String,
    cause: String,
    fix: Option<String>,
    /// The line of a file that the error is about, rendered for a terminal.
    excerpt: Option<Box<str>>,
}

impl Error {
    /// An error about `thing`, such as a port or a file. Its kind is
    /// [`InvalidInput`](ErrorKind::InvalidInput), unless [`with_kind`](Self::with_kind) follows.
    pub fn new(thing: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Error {
            kind: ErrorKind::InvalidInput,
            thing: thing.to_string(),
            cause: cause.to_string(),
            fix: None,
            excerpt: None,
        }
    }

    /// A system call failed while trying to do `action`, such as "open a socket".
    pub fn io(thing: impl fmt::Display, action: impl fmt::Display, error: &io::Error) -> Self {
        let failure = Error::new(thing, format!("cannot {action}: {}", describe(error)))
            .with_kind(ErrorKind::of(error));
        match error.raw_os_error() {
            Some(libc::EMFILE) => failure.fix("raise the limit on open files with `ulimit -n`"),
            _ => failure,
        }
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Replaces the class of the error.
    #[must_use]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Error { kind, ..self }
    }

    /// Says what to do about the error.
    #[must_use]
    pub fn fix(self, fix: impl fmt::Display) -> Self {
        Error { fix: Some(fix.to_string()), ..self }
    }

    /// Shows the bytes `span` of the file at `path`, which has `text`, under the message.
    #[must_use]
    pub fn at(self, path: impl fmt::Display, text: &str, span: Range<usize>) -> Self {
        let char_start = |offset: usize| {
            (0..=offset.min(text.len())).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0)
        };
        let start = char_start(span.start);
        let end = char_start(span.end.max(span.start));
        let mark = AnnotationKind::Primary.span(start..end);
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
        if let Some(excerpt) = &self.excerpt {
            write!(out, "\n{}", printable(excerpt))?;
        }
        Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_system_call_gets_the_kind_of_its_errno() {
        for (errno, kind) in [
            (libc::EPERM, ErrorKind::PermissionDenied),
            (libc::ENODEV, ErrorKind::NotFound),
            (libc::EBUSY, ErrorKind::Busy),
            (libc::EOPNOTSUPP, ErrorKind::Unsupported),
            (libc::EMFILE, ErrorKind::OutOfResources),
            (libc::EIO, ErrorKind::Io),
        ] {
            let error = Error::io("eth0", "open it", &io::Error::from_raw_os_error(errno));
            assert_eq!(error.fix("try again").kind(), kind);
        }
    }
}
