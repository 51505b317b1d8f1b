//! The thread that listens for `ctl` and for Prometheus.

use super::{NameLock, SUFFIX, metrics, serve};
use crate::base::error::OrExplain;
use crate::engine::Engine;
use crate::files::run_folder;
use crate::sys::{local, waker::Waker};
use crate::{Error, Result};
use rustix::event::PollFlags;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// For each listener, so that the network cannot lock `ctl` out.
const MAX_CLIENTS: usize = 16;
/// How long a client may go on once the run has ended.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Stops when dropped.
pub struct Server {
    quit: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
    path: Option<PathBuf>,
    /// Why there is no control socket. That is no reason not to move packets.
    pub trouble: Option<Error>,
    pub name_lock: Option<NameLock>,
}

/// The file gets its name only when it is listening, or `ctl` would take it for a dead one.
fn listen(name: &str) -> Result<(UnixListener, PathBuf)> {
    let folder = run_folder()?;
    let process = std::process::id();
    // Two runs may be in one process, or in processes of two namespaces that have the same ID.
    let path = folder
        .join(format!("{name}.{process}.{:x}.{SUFFIX}", crate::Time::now().as_nanos() as u32));
    let early = path.with_extension("new");
    let bind = || {
        let listener = UnixListener::bind(&early)?;
        std::fs::set_permissions(&early, PermissionsExt::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        std::fs::rename(&early, &path).map(|()| listener)
    };
    Ok((bind().or_explain(path.display(), "listen there")?, path))
}

/// The clients of one listener, each with a thread and a copy of its socket.
#[derive(Default)]
struct Clients(Vec<(JoinHandle<()>, OwnedFd)>);

impl Clients {
    fn add<Stream: AsFd + Send + 'static>(
        &mut self,
        stream: Stream,
        engine: &Arc<Engine>,
        serve: fn(&Engine, &Stream),
    ) {
        self.0.retain(|(thread, _)| !thread.is_finished());
        let (Ok(copy), engine) = (stream.as_fd().try_clone_to_owned(), Arc::clone(engine)) else {
            return;
        };
        if self.0.len() < MAX_CLIENTS {
            let thread = std::thread::Builder::new().name("client".into()).spawn(move || {
                serve(&engine, &stream);
                let _ = rustix::net::shutdown(&stream, rustix::net::Shutdown::Both);
            });
            self.0.extend(thread.map(|thread| (thread, copy)));
        }
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        let since = Instant::now();
        for (thread, socket) in self.0.drain(..) {
            let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Read);
            while !thread.is_finished() && since.elapsed() < LAST_WORDS {
                std::thread::sleep(Duration::from_millis(1));
            }
            let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Both);
            let _ = thread.join();
        }
    }
}

impl Server {
    pub fn start(engine: &Arc<Engine>, name: &str, metrics: Option<TcpListener>) -> Result<Self> {
        let (control, path, trouble) = match listen(name) {
            Ok((listener, path)) => (Some(listener), Some(path), None),
            Err(error) => (None, None, Some(error)),
        };
        let quit = Arc::new(Waker::new().or_explain("netslice", "create an eventfd")?);
        let engine = Arc::clone(engine);
        let quitting = Arc::clone(&quit);
        let listen = move || {
            let mut operators = Clients::default();
            let mut scrapers = Clients::default();
            let listeners = control.iter().map(AsFd::as_fd).chain(metrics.iter().map(AsFd::as_fd));
            let all: Vec<_> = [quitting.as_fd()]
                .into_iter()
                .chain(listeners)
                .map(|fd| (fd, PollFlags::IN))
                .collect();
            while local::wait(&all, None) != Some(0) {
                let operator = control.as_ref().and_then(|listener| listener.accept().ok());
                let scraper = metrics.as_ref().and_then(|listener| listener.accept().ok());
                if operator.is_none() && scraper.is_none() {
                    // There may be no descriptor to spare.
                    std::thread::sleep(Duration::from_millis(10));
                }
                operator
                    .into_iter()
                    .for_each(|(stream, _)| operators.add(stream, &engine, serve::serve));
                scraper
                    .into_iter()
                    .for_each(|(stream, _)| scrapers.add(stream, &engine, metrics::serve));
            }
        };
        let mut server = Server { quit, thread: None, path, trouble, name_lock: None };
        let thread = std::thread::Builder::new().name("control".into()).spawn(listen);
        server.thread = Some(thread.or_explain("netslice", "start a thread")?);
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.path.as_ref().map(std::fs::remove_file);
        self.quit.wake();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
