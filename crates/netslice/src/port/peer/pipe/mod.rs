//! `pipe:`, which joins two processes of one user without a copy.
//!
//! Whichever end gets the pipe's lock file listens, and the other calls. When the listener dies its
//! lock is free, so the two can start, die and come back in any order.

mod format;
mod link;
mod loans;
mod ring;

pub(super) use format::{Shared, VERSION};
pub(super) use link::{LARGE_WINDOW, Lender};

use super::queue::Traits;
use super::service::{self, Agent, Connection, Failure};
use super::{Link, PeerSpec};
use crate::files::run_folder;
use crate::frame::Offloads;
use crate::frame::PoolSize;
use crate::port::Backend;
use crate::port::{Driver, Host, Opened, PortSpec, SliceResources};
use crate::sys::local::{Listener, Socket};
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

const WINDOW: usize = 1024;

pub struct Pipe {
    pub spec: PortSpec,
    pub receives: bool,
    pub holds: bool,
}

/// The first message each way. Later versions keep `version`, so that a mismatch can be named.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Hello {
    version: u32,
    links: usize,
    window: usize,
    /// From the listener: it has a peer already.
    taken: bool,
}

impl Driver for Pipe {
    fn buffers(&self, _: usize, _: usize) -> PoolSize {
        PoolSize { small: self.window(), large: LARGE_WINDOW }
    }

    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        let path: PathBuf = if self.spec.name.contains('/') {
            self.spec.name.clone().into()
        } else {
            run_folder()?.join(format!("{}.pipe", self.spec.name))
        };
        let traits = Traits {
            offloads: Offloads::SuperFrames,
            receives: self.receives,
            waits: true,
            ring: self.window(),
        };
        let opened = Opened::new(Backend::Pipe, "zero-copy", "batch");
        let spec = self.spec.clone();
        service::open(
            (opened, &spec),
            traits,
            resources,
            |queue| queue,
            move |agent| self.serve(&path, agent),
        )
    }
}

/// Removes its file when dropped.
struct Lock(PathBuf, #[expect(dead_code, reason = "closing it frees the lock")] File);

impl Lock {
    fn take(socket: &Path) -> std::io::Result<Option<Self>> {
        let path = PathBuf::from(format!("{}.lock", socket.display()));
        let mut options = File::options();
        let file = options
            .write(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(&path)?;
        let locked =
            rustix::fs::flock(&file, rustix::fs::FlockOperation::NonBlockingLockExclusive).is_ok();
        // Its last holder may have removed the file since we opened it.
        let current = path.metadata().map(|file| file.ino()).ok() == Some(file.metadata()?.ino());
        Ok((locked && current).then(|| Lock(path, file)))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

impl Pipe {
    fn window(&self) -> usize {
        self.spec.ring.unwrap_or(WINDOW)
    }

    fn serve(&self, path: &Path, agent: &mut Agent<()>) {
        loop {
            let bind = |lock| Listener::bind(path, 0o600, None).map(|listener| (listener, lock));
            let goes_on = match Lock::take(path).and_then(|lock| lock.map(bind).transpose()) {
                Ok(Some(held)) => {
                    return agent.keep_answering(&held.0, |agent, caller, taken| {
                        self.answer(agent, caller, taken)
                    });
                }
                Ok(None) => agent.call(|agent| self.call(agent, path)),
                Err(error) => {
                    let error =
                        Error::io(&self.spec, format!("listen at {}", path.display()), &error);
                    agent.call(|_| Err(Failure::Refused(error)))
                }
            };
            if !goes_on {
                return;
            }
        }
    }

    fn say(socket: &Socket, hello: Hello) -> std::io::Result<()> {
        socket.send(&serde_json::to_vec(&Hello { version: VERSION, ..hello })?, &[])
    }

    fn hear(agent: &Agent<()>, socket: &Socket) -> Result<Hello, Failure> {
        let hello: Hello =
            serde_json::from_slice(&agent.expect(socket, 4096)?.0).unwrap_or_default();
        if hello.version != VERSION {
            let cause = format!(
                "its other end has version {} of the layout, and we have {VERSION}",
                hello.version
            );
            return agent.refuse(cause, "run the same release at both ends");
        }
        Ok(hello)
    }

    fn check_user(agent: &Agent<()>, socket: &Socket) -> Result<(), Failure> {
        match socket.peer_user()? {
            user if user == agent.user => Ok(()),
            user => agent.refuse(
                format!("its other end belongs to user {user}"),
                "between users, use memif: or a channel",
            ),
        }
    }

    fn answer(
        &self,
        agent: &mut Agent<()>,
        caller: Socket,
        taken: bool,
    ) -> Result<Connection, Failure> {
        Self::check_user(agent, &caller)?;
        let theirs =
            Self::hear(agent, &caller).inspect_err(|_| _ = Self::say(&caller, Hello::default()))?;
        let links = theirs.links.min(PeerSpec::MAX_QUEUES).max(agent.slices());
        let window =
            theirs.window.clamp(64, PeerSpec::MAX_RING).next_power_of_two().min(self.window());
        Self::say(&caller, Hello { links, window, taken, ..Hello::default() })?;
        if taken {
            return Err(Failure::Gone);
        }
        let mut connection = Connection::default();
        let mut made = Vec::new();
        for _ in 0..links {
            let shared = Shared::create(window)?;
            let (ours, theirs) = Socket::pair()?;
            caller.send(&[0], &[theirs.as_fd(), shared.region().file()])?;
            made.push(self.link(agent, shared, false, ours, &mut connection));
        }
        // Nothing is sent until the caller has all its links, and so is sure to read them.
        agent.expect(&caller, 1)?;
        agent.attach(made);
        Ok(connection)
    }

    fn call(&self, agent: &mut Agent<()>, path: &Path) -> Result<Connection, Failure> {
        let socket = Socket::connect(path)?;
        Self::check_user(agent, &socket)?;
        Self::say(
            &socket,
            Hello { links: agent.slices(), window: self.window(), ..Hello::default() },
        )?;
        let Hello { links, window, taken, .. } = Self::hear(agent, &socket)?;
        if taken {
            return agent
                .refuse("it has two ends already", "use another name, or stop one of them");
        }
        let mut connection = Connection::default();
        let mut made = Vec::new();
        for _ in 0..links {
            let [ours, memory] =
                agent.expect(&socket, 1)?.1.try_into().map_err(|_| Failure::Gone)?;
            made.push(self.link(
                agent,
                Shared::adopt(memory, window)?,
                true,
                ours.into(),
                &mut connection,
            ));
        }
        socket.send(&[0], &[])?;
        agent.attach(made);
        Ok(connection)
    }

    fn link(
        &self,
        agent: &Agent<()>,
        shared: Shared,
        side: bool,
        socket: Socket,
        connection: &mut Connection,
    ) -> (Box<dyn Link>, ()) {
        let socket = Arc::new(socket);
        connection.0.push(Arc::clone(&socket));
        (Box::new(Lender::new(shared, side, socket, self.holds, &agent.signals)), ())
    }
}
