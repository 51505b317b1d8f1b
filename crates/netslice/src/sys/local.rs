//! Unix `SOCK_SEQPACKET` sockets with descriptor passing (`SCM_RIGHTS`), and `poll`. Only the calls
//! that take a timeout block.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const MAX_DESCRIPTORS: usize = 16;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS), ScmCredentials(1));
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A peer with more supplementary groups than this is treated as having none.
const MAX_GROUPS: usize = 1024;

/// Whether `path` is written `@NAME`, and so names no file.
pub fn is_abstract(path: &Path) -> bool {
    path.as_os_str().as_bytes().starts_with(b"@")
}

/// The socket address for `path`. `@NAME` is in the abstract namespace.
fn address(path: &Path) -> io::Result<SocketAddrUnix> {
    Ok(match path.as_os_str().as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddrUnix::new_abstract_name(name)?,
        None => SocketAddrUnix::new(path)?,
    })
}

fn open() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

/// One end of a connection.
#[derive(Debug)]
pub struct Socket(OwnedFd);

/// The result of [`Socket::receive`].
pub enum Received {
    /// A message's length, and the descriptors that came with it.
    Message(usize, Vec<OwnedFd>),
    Nothing,
    /// The message or its descriptors were truncated.
    Damaged,
    Closed,
}

impl Socket {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        Ok((Socket(one), Socket(other)))
    }

    pub fn connect(path: &Path) -> io::Result<Self> {
        let socket = open()?;
        net::connect(&socket, &address(path)?)?;
        Ok(Socket(socket))
    }

    pub fn peer_user(&self) -> io::Result<u32> {
        peer_user(self)
    }

    /// The peer's supplementary groups, and then its primary group.
    pub fn peer_groups(&self) -> io::Result<Vec<u32>> {
        let [_process, _user, group]: [u32; 3] =
            super::socket::option(self, libc::SOL_SOCKET, libc::SO_PEERCRED)?;
        let mut groups = vec![0u32; MAX_GROUPS];
        let mut len = size_of_val(&groups[..]) as libc::socklen_t;
        let buffer = groups.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `len` bytes, which is the buffer's size.
        let outcome = super::check(unsafe {
            libc::getsockopt(
                self.0.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                buffer,
                &mut len,
            )
        });
        let count = if outcome.is_ok() { len as usize / size_of::<u32>() } else { 0 };
        groups.truncate(count);
        groups.push(group);
        Ok(groups)
    }

    pub fn send(&self, message: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(Errno::TOOMANYREFS.into());
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        Ok(net::sendmsg(self, &[IoSlice::new(message)], &mut control, flags).map(drop)?)
    }

    pub fn receive(&self, message: &mut [u8]) -> Received {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        // A peer that closes with messages unread causes one `ECONNRESET`, ahead of the messages
        // that it had sent.
        let outcome = match net::recvmsg(self, &mut [IoSliceMut::new(message)], &mut control, flags)
        {
            Err(Errno::CONNRESET) => {
                net::recvmsg(self, &mut [IoSliceMut::new(message)], &mut control, flags)
            }
            outcome => outcome,
        };
        match outcome {
            Err(Errno::AGAIN | Errno::INTR) => Received::Nothing,
            Ok(got) if got.flags.intersects(ReturnFlags::TRUNC | ReturnFlags::CTRUNC) => {
                Received::Damaged
            }
            Ok(got) if got.bytes > 0 => {
                let rights = control.drain().filter_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(rights) => Some(rights),
                    _ => None,
                });
                Received::Message(got.bytes, rights.flatten().collect())
            }
            _ => Received::Closed,
        }
    }

    /// Whether either end has closed, though there may still be messages to read.
    pub fn is_hung_up(&self) -> bool {
        is_ready(self, PollFlags::RDHUP)
    }

    /// Shuts the connection down, even if other processes have copies of the descriptor.
    pub fn hang_up(&self) {
        let _ = net::shutdown(self, net::Shutdown::Both);
    }
}

impl From<OwnedFd> for Socket {
    fn from(socket: OwnedFd) -> Self {
        Socket(socket)
    }
}

impl From<Socket> for OwnedFd {
    fn from(socket: Socket) -> Self {
        socket.0
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Makes a socket, and those that it accepts, refuse passed descriptors (Linux 6.16 and later).
/// Closing a descriptor that a peer has sent can block for as long as the peer likes.
pub fn refuse_descriptors(socket: impl AsFd) {
    const SO_PASSRIGHTS: i32 = 83;
    let _ = super::socket::set_option(socket, libc::SOL_SOCKET, SO_PASSRIGHTS, &0i32);
}

/// Whether `descriptor` is ready now.
pub fn is_ready(descriptor: impl AsFd, events: PollFlags) -> bool {
    poll(&mut [PollFd::new(&descriptor, events)], Some(&Timespec::default())) == Ok(1)
}

/// The user at the other end of a Unix socket.
pub fn peer_user(socket: impl AsFd) -> io::Result<u32> {
    // The process ID is zero if the peer is in another namespace, which rustix cannot express.
    let [_process, user, _group]: [u32; 3] =
        super::socket::option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED)?;
    Ok(user)
}

/// Waits for a descriptor to be ready, and returns the index of the first. Returns `None` on a
/// timeout.
pub fn wait(
    descriptors: &[(BorrowedFd<'_>, PollFlags)],
    timeout: Option<Duration>,
) -> Option<usize> {
    let mut list: Vec<_> =
        descriptors.iter().map(|&(fd, events)| PollFd::from_borrowed_fd(fd, events)).collect();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    rustix::io::retry_on_intr(|| poll(&mut list, timeout.as_ref())).ok()?;
    list.iter().position(|entry| !entry.revents().is_empty())
}

/// Sets the mode and group of a socket file that has just been bound. Another user with write
/// access to the folder may have replaced it with a link, so the file is opened first and then
/// checked.
fn grant_access(path: &Path, mode: u32, group: Option<u32>) -> io::Result<()> {
    let file = fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    let status = fs::fstat(&file)?;
    let is_ours = FileType::from_raw_mode(status.st_mode) == FileType::Socket
        && status.st_uid == rustix::process::geteuid().as_raw()
        && status.st_nlink == 1
        && status.st_mode & 0o777 == 0;
    if !is_ours {
        return Err(io::Error::other("another file has taken the socket's place"));
    }
    fs::chownat(&file, "", None, group.map(Gid::from_raw), AtFlags::EMPTY_PATH)?;
    // `fchmod` refuses a descriptor that was opened with `O_PATH`.
    let opened = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
    Ok(fs::chmod(opened, Mode::from_raw_mode(mode))?)
}

/// A listening socket, which removes its file when it is dropped.
#[derive(Debug)]
pub struct Listener {
    socket: OwnedFd,
    /// The path and inode of the socket file. An abstract socket has none.
    file: Option<(PathBuf, u64)>,
}

impl Listener {
    /// Binds to `path`, replacing a stale socket but no other file. No client can connect until the
    /// file has its `mode` and `group`.
    pub fn bind(path: &Path, mode: u32, group: Option<u32>) -> io::Result<Self> {
        let socket = open()?;
        let address = address(path)?;
        let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
        let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        if is_socket && Socket::connect(path).is_err_and(refused) {
            std::fs::remove_file(path)?;
        }
        fs::fchmod(&socket, Mode::empty())?;
        net::bind(&socket, &address)?;
        let mut listener = Listener { socket, file: None };
        if address.abstract_name().is_none() {
            listener.file = Some((path.into(), path.symlink_metadata()?.ino()));
            grant_access(path, mode, group)?;
        }
        net::listen(&listener.socket, 64)?;
        Ok(listener)
    }

    pub fn accept(&self) -> Option<Socket> {
        let accepted = net::accept_with(&self.socket, FLAGS);
        // Without a descriptor to spare the listener stays readable, and its thread would spin.
        if matches!(accepted, Err(Errno::MFILE | Errno::NFILE)) {
            std::thread::sleep(Duration::from_millis(100));
        }
        accepted.ok().map(Socket)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((path, inode)) = &self.file
            && path.symlink_metadata().is_ok_and(|file| file.ino() == *inode)
        {
            let _ = std::fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn access_is_not_granted_through_a_symbolic_or_hard_link() {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("target");
        let _listener = Listener::bind(&target, 0o600, None).unwrap();
        let symbolic = folder.path().join("symbolic");
        std::os::unix::fs::symlink(&target, &symbolic).unwrap();
        let hard = folder.path().join("hard");
        std::fs::hard_link(&target, &hard).unwrap();
        for link in [symbolic, hard] {
            assert!(grant_access(&link, 0o666, None).is_err());
            assert_eq!(target.metadata().unwrap().mode() & 0o777, 0o600);
        }
    }
}
