//! Finding running tools, and talking to one.

use super::{Reply, Request, SUFFIX};
use crate::base::error::OrExplain;
use crate::files::run_folder;
use crate::{Error, ErrorKind, Result, Summary};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

/// A running tool of the current user.
#[derive(Clone, Debug)]
pub struct Instance {
    /// The `--name` of the run, or else the tool's name.
    pub name: String,
    /// The process ID.
    pub process: u32,
    path: PathBuf,
}

impl Instance {
    fn from_socket_path(path: PathBuf) -> Option<Self> {
        let [name, process, _, SUFFIX] =
            path.file_name()?.to_str()?.split('.').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Instance { name: name.into(), process: process.parse().ok()?, path })
    }

    /// Lists the running tools, and removes the stale sockets of those that were killed.
    pub fn all() -> Result<Vec<Self>> {
        let folder = run_folder()?;
        let files = folder.read_dir().or_explain(folder.display(), "read it")?;
        let mut all: Vec<_> =
            files.flatten().filter_map(|file| Self::from_socket_path(file.path())).collect();
        all.retain(|instance| match instance.connect() {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                let _ = std::fs::remove_file(&instance.path);
                false
            }
            outcome => !outcome.is_err_and(|error| error.kind() == io::ErrorKind::NotFound),
        });
        all.sort_by_key(|instance| instance.process);
        Ok(all)
    }

    /// Finds the tool with the `wanted` name or process ID, or else the only one that runs.
    pub fn find(wanted: Option<&str>) -> Result<Self> {
        let all = Self::all()?;
        let is_wanted = |one: &&Self| {
            wanted.is_none_or(|wanted| one.name == wanted || one.process.to_string() == wanted)
        };
        let list = |some: Vec<&Self>| {
            some.iter()
                .map(|one| format!("{} ({})", one.process, one.name))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let found = all.iter().filter(is_wanted).collect::<Vec<_>>();
        let thing = wanted.unwrap_or("netslice");
        match found[..] {
            [only] => Ok(only.clone()),
            [] if all.is_empty() => Err(Error::new(thing, "no tool of this user's is running")
                .with_kind(ErrorKind::NotFound)
                .fix("start one, or run this as the user that did")),
            [] => Err(Error::new(thing, "no such tool is running")
                .with_kind(ErrorKind::NotFound)
                .fix(format!("choose from {}", list(all.iter().collect())))),
            _ => Err(Error::new(thing, "several are running")
                .fix(format!("choose with -i from {}", list(found)))),
        }
    }

    /// Connects without blocking. A blocking call would hang on a stopped process whose accept
    /// queue is full.
    fn connect(&self) -> io::Result<UnixStream> {
        use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(&self.path)?)?;
        let stream = UnixStream::from(socket);
        stream.set_nonblocking(false)?;
        Ok(stream)
    }

    /// Sends a request. Each reply may take up to `timeout`.
    pub fn ask(&self, request: &Request, timeout: Option<Duration>) -> Result<Session> {
        let name = format!("{} ({})", self.name, self.process);
        let open = || {
            let mut stream = self.connect()?;
            stream.set_read_timeout(timeout)?;
            writeln!(stream, "{}", serde_json::to_string(request)?)?;
            io::Result::Ok(stream)
        };
        Ok(Session { stream: BufReader::new(open().or_explain(&name, "reach it")?), name })
    }

    /// Requests the tool's summary so far.
    pub fn stats(&self) -> Result<Summary> {
        match self.ask(&Request::Stats, Some(Duration::from_secs(10)))?.reply()? {
            Reply::Stats(summary) => Ok(*summary),
            _ => Err(Error::new(&self.name, "its answer is out of turn")
                .with_kind(ErrorKind::Unsupported)),
        }
    }
}

/// The replies to one request.
pub struct Session {
    name: String,
    stream: BufReader<UnixStream>,
}

impl Session {
    /// Reads the next reply. A [`Reply::Error`] is returned as an error.
    pub fn reply(&mut self) -> Result<Reply> {
        let mut line = String::new();
        match self.stream.read_line(&mut line) {
            Ok(1..) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(Error::new(&self.name, "it does not answer")
                    .with_kind(ErrorKind::TimedOut)
                    .fix("see whether it is stopped"));
            }
            _ => return Err(self.ended()),
        }
        match serde_json::from_str(&line) {
            Ok(Reply::Error(error)) => Err(error),
            Ok(reply) => Ok(reply),
            Err(_) => Err(Error::new(&self.name, "its answer is not understood")
                .with_kind(ErrorKind::Unsupported)
                .fix("use the netslice that it was built with")),
        }
    }

    /// Reads the data that follows a [`Reply::Bytes`].
    pub fn bytes(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.stream.read_exact(&mut bytes).map_err(|_| self.ended())?;
        Ok(bytes)
    }

    fn ended(&self) -> Error {
        Error::new(&self.name, "it has ended").with_kind(ErrorKind::Stopped)
    }

    /// Returns a function that ends a trace or capture from any thread. The remaining replies still
    /// arrive.
    pub fn stop_handle(&self) -> Result<impl FnOnce() + Send + use<>> {
        let stream = self.stream.get_ref().try_clone().or_explain(&self.name, "copy the socket")?;
        Ok(move || _ = stream.shutdown(std::net::Shutdown::Write))
    }
}
