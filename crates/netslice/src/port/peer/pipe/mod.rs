//! `pipe:`, which joins two processes of one user without a copy.
//!
//! Whichever end gets the pipe's lock file listens, and the other connects. When the listener dies
//! its lock is free, so the two can start, die and come back in any order.

mod format;
mod link;
mod loans;
mod ring;
mod runs;

pub(super) use format::{LinkMemory, VERSION};
pub(super) use link::{LARGE_WINDOW, ZeroCopyLink};

use super::queue::QueueConfig;
use super::service::{self, Connection, Connector, HandshakeError};
use super::{PeerLink, PeerSpec};
use crate::files::run_folder;
use crate::frame::{Offloads, PoolSize};
use crate::port::{Backend, Driver, Host, Opened, PortSpec, SliceResources};
use crate::sys::local::{Listener, Socket};
use crate::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The default of `ring=`: how many frames a slice may have lent.
const WINDOW: usize = 1024;

/// The driver of `pipe:`.
pub struct Pipe {
    pub spec: PortSpec,
    pub receives: bool,
    /// Whether stages may keep frames for long.
    pub holds_frames: bool,
}

/// The first message each way. Later versions keep `version`, so that a mismatch can be named.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Hello {
    version: u32,
    links: usize,
    window: usize,
    /// The listener sets this if it has a peer already.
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
        let config = QueueConfig {
            offloads: Offloads::SuperFrames,
            receives: self.receives,
            lossless: true,
            ring: self.window(),
        };
        let opened = Opened::new(Backend::Pipe, "zero-copy", "batch");
        let spec = self.spec.clone();
        service::open(
            opened,
            &spec,
            config,
            resources,
            |queue| queue,
            move |connector| self.serve(&path, connector),
        )
    }
}

/// The lock that makes one end the listener. Dropping it removes its file.
struct Lock {
    path: PathBuf,
    /// Closing the file frees the lock.
    _file: File,
}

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
        Ok((locked && current).then(|| Lock { path, _file: file }))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

impl Pipe {
    fn window(&self) -> usize {
        self.spec.ring.unwrap_or(WINDOW)
    }

    fn serve(&self, path: &Path, connector: &mut Connector<()>) {
        loop {
            let bind = |lock| Listener::bind(path, 0o600, None).map(|listener| (listener, lock));
            let is_open = match Lock::take(path).and_then(|lock| lock.map(bind).transpose()) {
                Ok(Some(held)) => {
                    // The pair stays whole, so that the socket is closed before the lock is freed.
                    let (listener, _) = &held;
                    return connector.run_server(listener, |connector, client, taken| {
                        self.handshake_as_listener(connector, client, taken)
                    });
                }
                Ok(None) => {
                    connector.connect_once(|connector| self.handshake_as_client(connector, path))
                }
                Err(error) => {
                    let error =
                        Error::io(&self.spec, format!("listen at {}", path.display()), &error);
                    connector.connect_once(|_| Err(HandshakeError::Refused(error)))
                }
            };
            if !is_open {
                return;
            }
        }
    }

    fn send_hello(socket: &Socket, hello: Hello) -> std::io::Result<()> {
        socket.send(&serde_json::to_vec(&Hello { version: VERSION, ..hello })?, &[])
    }

    fn receive_hello(connector: &Connector<()>, socket: &Socket) -> Result<Hello, HandshakeError> {
        let (message, _) = connector.receive_message(socket, 4096)?;
        let hello: Hello = serde_json::from_slice(&message).unwrap_or_default();
        if hello.version != VERSION {
            let cause = format!(
                "its other end has version {} of the layout, and we have {VERSION}",
                hello.version
            );
            return connector.refuse(
                ErrorKind::Unsupported,
                cause,
                "run the same release at both ends",
            );
        }
        Ok(hello)
    }

    fn check_user(connector: &Connector<()>, socket: &Socket) -> Result<(), HandshakeError> {
        match socket.peer_user()? {
            user if user == connector.user => Ok(()),
            user => connector.refuse(
                ErrorKind::PermissionDenied,
                format!("its other end belongs to user {user}"),
                "between users, use memif: or a channel",
            ),
        }
    }

    /// The listener's side of the handshake.
    fn handshake_as_listener(
        &self,
        connector: &mut Connector<()>,
        client: Socket,
        taken: bool,
    ) -> Result<Connection, HandshakeError> {
        Self::check_user(connector, &client)?;
        let theirs = Self::receive_hello(connector, &client)
            .inspect_err(|_| _ = Self::send_hello(&client, Hello::default()))?;
        let links = theirs.links.min(PeerSpec::MAX_QUEUES).max(connector.slices());
        let window =
            theirs.window.clamp(64, PeerSpec::MAX_RING).next_power_of_two().min(self.window());
        Self::send_hello(&client, Hello { links, window, taken, ..Hello::default() })?;
        if taken {
            return Err(HandshakeError::Gone);
        }
        let mut connection = Connection::default();
        let mut new_links = Vec::new();
        for _ in 0..links {
            let shared = LinkMemory::create(window)?;
            let (ours, theirs) = Socket::pair()?;
            client.send(&[0], &[theirs.as_fd(), shared.region().file()])?;
            new_links.push(self.link(connector, shared, false, ours, &mut connection));
        }
        // Nothing is sent until the caller has all its links, and so is sure to read them.
        connector.receive_message(&client, 1)?;
        connector.attach(new_links);
        Ok(connection)
    }

    /// The connecting side of the handshake.
    fn handshake_as_client(
        &self,
        connector: &mut Connector<()>,
        path: &Path,
    ) -> Result<Connection, HandshakeError> {
        let socket = Socket::connect(path)?;
        Self::check_user(connector, &socket)?;
        Self::send_hello(
            &socket,
            Hello { links: connector.slices(), window: self.window(), ..Hello::default() },
        )?;
        let Hello { links, window, taken, .. } = Self::receive_hello(connector, &socket)?;
        if taken {
            return connector.refuse(
                ErrorKind::Busy,
                "it has two ends already",
                "use another name, or stop one of them",
            );
        }
        let mut connection = Connection::default();
        let mut new_links = Vec::new();
        for _ in 0..links {
            let (_, descriptors) = connector.receive_message(&socket, 1)?;
            let [ours, memory] = descriptors.try_into().map_err(|_| HandshakeError::Gone)?;
            let shared = LinkMemory::adopt(memory, window)?;
            new_links.push(self.link(connector, shared, true, ours.into(), &mut connection));
        }
        socket.send(&[0], &[])?;
        connector.attach(new_links);
        Ok(connection)
    }

    fn link(
        &self,
        connector: &Connector<()>,
        shared: LinkMemory,
        side: bool,
        socket: Socket,
        connection: &mut Connection,
    ) -> (Box<dyn PeerLink>, ()) {
        let socket = Arc::new(socket);
        connection.sockets.push(Arc::clone(&socket));
        let link = ZeroCopyLink::new(shared, side, socket, self.holds_frames, &connector.signals);
        (Box::new(link), ())
    }
}
