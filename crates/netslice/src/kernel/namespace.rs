//! A private network namespace, for a network stack that is separate from the host's.

use crate::base::error::OrExplain;
use crate::{Error, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

/// What errors call the namespace.
const SUBJECT: &str = "a private network namespace";

/// An unnamed network namespace, which ends with the process. Packets reach it through a TAP port
/// that is [`inside`](crate::PortSpec::inside) it.
#[derive(Clone, Debug)]
pub struct Namespace(Arc<OwnedFd>);

/// Runs `work` on a new thread, so that the calling thread stays in its namespace.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work);
        let outcome = thread.or_explain(SUBJECT, "start a thread")?.join();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl Namespace {
    /// Creates a namespace, which needs `CAP_SYS_ADMIN`.
    pub fn new() -> Result<Self> {
        let explain = |error| Error::io(SUBJECT, "make it", &error).fix("grant CAP_SYS_ADMIN");
        on_own_thread(|| crate::sys::namespace::enter_new().map_err(explain))
            .map(Arc::new)
            .map(Self)
    }

    /// A number that tells the calling thread's namespace from the machine's others.
    #[doc(hidden)]
    pub fn current_id() -> Result<u64> {
        crate::sys::namespace::identity().or_explain("the network namespace", "identify it")
    }

    /// Runs `work` in the namespace. The sockets and threads that it creates stay there.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            let entered =
                move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network));
            entered.map_err(std::io::Error::from).or_explain(SUBJECT, "enter it")?;
            work()
        })
    }
}
