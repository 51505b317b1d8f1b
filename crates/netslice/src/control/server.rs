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

/// The limit applies to each listener separately, so that metrics clients cannot lock `ctl` out.
const MAX_CLIENTS: usize = 16;
/// How long the clients have to finish once the run has ended.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// The server of the control socket and the metrics, which stops when it is dropped.
pub struct Server {
    quit: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
    path: Option<PathBuf>,
    /// Why there is no control socket. The run goes on without one.
    pub control_error: Option<Error>,
    pub name_lock: Option<NameLock>,
}

/// Binds the control socket. The file gets its final name only once it is listening, since `ctl`
/// would otherwise remove it as stale.
fn listen(name: &str) -> Result<(UnixListener, PathBuf)> {
    let folder = run_folder()?;
    let process = std::process::id();
    // The time tells apart two runs in one process, and processes with the same ID in different PID
    // namespaces.
    let path = folder
        .join(format!("{name}.{process}.{:x}.{SUFFIX}", crate::Time::now().as_nanos() as u32));
    let temporary = path.with_extension("new");
    let bind = || {
        let listener = UnixListener::bind(&temporary)?;
        std::fs::set_permissions(&temporary, PermissionsExt::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        std::fs::rename(&temporary, &path)?;
        std::io::Result::Ok(listener)
    };
    Ok((bind().or_explain(path.display(), "listen there")?, path))
}

/// A connection that is being served.
struct Client {
    thread: JoinHandle<()>,
    /// A copy of the thread's socket, by which it can be shut down.
    socket: OwnedFd,
}

/// The clients of one listener.
#[derive(Default)]
struct Clients(Vec<Client>);

impl Clients {
    fn add<Stream: AsFd + Send + 'static>(
        &mut self,
        stream: Stream,
        engine: &Arc<Engine>,
        serve: fn(&Engine, &Stream),
    ) {
        self.0.retain(|client| !client.thread.is_finished());
        if self.0.len() >= MAX_CLIENTS {
            return;
        }
        let Ok(socket) = stream.as_fd().try_clone_to_owned() else { return };
        let engine = Arc::clone(engine);
        let spawned = std::thread::Builder::new().name("client".into()).spawn(move || {
            serve(&engine, &stream);
            let _ = rustix::net::shutdown(&stream, rustix::net::Shutdown::Both);
        });
        if let Ok(thread) = spawned {
            self.0.push(Client { thread, socket });
        }
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        let since = Instant::now();
        for Client { thread, socket } in self.0.drain(..) {
            let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Read);
            while !thread.is_finished() && since.elapsed() < SHUTDOWN_TIMEOUT {
                std::thread::sleep(Duration::from_millis(1));
            }
            let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Both);
            let _ = thread.join();
        }
    }
}

/// Accepts clients on both listeners until `quit` is woken.
fn accept_clients(
    engine: &Arc<Engine>,
    control: Option<&UnixListener>,
    metrics: Option<&TcpListener>,
    quit: &Waker,
) {
    let mut operators = Clients::default();
    let mut scrapers = Clients::default();
    let descriptors = [Some(quit.as_fd()), control.map(AsFd::as_fd), metrics.map(AsFd::as_fd)];
    let descriptors: Vec<_> =
        descriptors.into_iter().flatten().map(|fd| (fd, PollFlags::IN)).collect();
    while local::wait(&descriptors, None) != Some(0) {
        let operator = control.and_then(|listener| listener.accept().ok());
        let scraper = metrics.and_then(|listener| listener.accept().ok());
        if operator.is_none() && scraper.is_none() {
            // Without a descriptor to spare, a listener stays readable and this loop would spin.
            std::thread::sleep(Duration::from_millis(10));
        }
        if let Some((stream, _)) = operator {
            operators.add(stream, engine, serve::serve);
        }
        if let Some((stream, _)) = scraper {
            scrapers.add(stream, engine, metrics::serve);
        }
    }
}

impl Server {
    pub fn start(engine: &Arc<Engine>, name: &str, metrics: Option<TcpListener>) -> Result<Self> {
        let quit = Arc::new(Waker::new().or_explain("netslice", "create an eventfd")?);
        let mut server = Server {
            quit: Arc::clone(&quit),
            thread: None,
            path: None,
            control_error: None,
            name_lock: None,
        };
        let mut control = None;
        match listen(name) {
            Ok((listener, path)) => {
                control = Some(listener);
                server.path = Some(path);
            }
            Err(error) => server.control_error = Some(error),
        }
        let engine = Arc::clone(engine);
        let accept = move || accept_clients(&engine, control.as_ref(), metrics.as_ref(), &quit);
        let thread = std::thread::Builder::new().name("control".into()).spawn(accept);
        server.thread = Some(thread.or_explain("netslice", "start a thread")?);
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = std::fs::remove_file(path);
        }
        self.quit.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
