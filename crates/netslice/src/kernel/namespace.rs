//! A network stack of one's own.

use crate::base::error::OrExplain;
use crate::{Error, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

const WHAT: &str = "a private network namespace";

/// A network namespace without a name, which ends with the process. Packets get there through a TAP
/// that is [`inside`](crate::PortSpec::inside) it.
#[derive(Clone, Debug)]
pub struct Namespace(Arc<OwnedFd>);

fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work);
        let outcome = thread.or_explain(WHAT, "start a thread")?.join();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl Namespace {
    /// It needs `CAP_SYS_ADMIN`.
    pub fn new() -> Result<Self> {
        let refuse = |error| Error::io(WHAT, "make it", &error).fix("grant CAP_SYS_ADMIN");
        on_own_thread(|| crate::sys::namespace::enter_new().map_err(refuse)).map(Arc::new).map(Self)
    }

    /// Runs `work` inside. The sockets and threads that it makes stay there.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            let entered =
                move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network));
            entered.map_err(std::io::Error::from).or_explain(WHAT, "enter it")?;
            work()
        })
    }
}
