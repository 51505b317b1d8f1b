//! A child process whose output is collected, and that never outlives its handle.

use crate::wait_until;
use rustix::process::{Pid, kill_process};
use std::io::{self, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

pub use rustix::process::Signal;

/// Output that is still growing.
#[derive(Debug)]
struct Stream(Arc<Mutex<Vec<u8>>>, Option<JoinHandle<()>>);

impl Stream {
    fn collect(pipe: Option<impl Read + Send + 'static>) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let sink = Arc::clone(&bytes);
        let mut chunk = [0; 4096];
        let reader = pipe.map(|mut pipe| {
            std::thread::spawn(move || {
                while let Ok(len @ 1..) = pipe.read(&mut chunk) {
                    sink.lock().unwrap_or_else(PoisonError::into_inner).extend(&chunk[..len]);
                }
            })
        });
        Stream(bytes, reader)
    }

    fn so_far(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap_or_else(PoisonError::into_inner)).into_owned()
    }

    fn whole(&mut self) -> String {
        let _ = self.1.take().map(JoinHandle::join);
        self.so_far()
    }
}

/// A running program. Dropping it kills the program.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    stdout: Stream,
    stderr: Stream,
}

/// A program that has ended.
#[derive(Debug)]
pub struct Ended {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Process {
    /// Starts `command`. It is killed if the calling thread ends.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let name = command.get_program().display().to_string();
        crate::namespace::tie_to_parent(command);
        let child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child =
            child.map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))?;
        let stdout = Stream::collect(child.stdout.take());
        let stderr = Stream::collect(child.stderr.take());
        Ok(Process { name, child, stdout, stderr })
    }

    /// Waits for a netslice tool to say that it is ready.
    pub fn ready(self) -> io::Result<Self> {
        self.saying("\nready\n")
    }

    /// Waits until the program prints `text`. Fails with its errors if it ends without.
    pub fn saying(mut self, text: &str) -> io::Result<Self> {
        let said = |this: &Self| format!("\n{}\n{}", this.stderr(), this.stdout()).contains(text);
        let what = format!("{} to say {text:?}", self.name);
        wait_until(&what, || said(&self) || self.has_ended())?;
        if !said(&self) {
            let stderr = self.stderr.whole();
            let _ = self.stdout.whole();
            if !said(&self) {
                return Err(io::Error::other(stderr.trim().to_owned()));
            }
        }
        Ok(self)
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.so_far()
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.so_far()
    }

    /// Whether it has ended.
    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Sends it a signal, unless it has ended.
    pub fn signal(&mut self, signal: Signal) -> io::Result<()> {
        if !self.has_ended() {
            kill_process(Pid::from_child(&self.child), signal)?;
        }
        Ok(())
    }

    /// A field of `/proc/PID/status` that is a number, such as `VmHWM` in KiB.
    pub fn status(&self, field: &str) -> io::Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        let number = value.and_then(|value| value.split_whitespace().next()?.parse().ok());
        number.ok_or_else(|| io::Error::other(format!("{} has no {field}", self.name)))
    }

    /// Interrupts it, and waits for its end.
    pub fn stop(mut self) -> io::Result<Ended> {
        self.signal(Signal::INT)?;
        self.wait()
    }

    /// Waits for it to end by itself.
    pub fn wait(mut self) -> io::Result<Ended> {
        wait_until(&format!("{} to end", self.name), || self.has_ended())?;
        Ok(Ended {
            status: self.child.wait()?,
            stdout: self.stdout.whole(),
            stderr: self.stderr.whole(),
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.signal(Signal::KILL);
        let _ = self.child.wait();
    }
}

impl Ended {
    /// Fails with the program's errors unless it succeeded.
    pub fn success(self) -> io::Result<Self> {
        if self.status.success() {
            Ok(self)
        } else {
            Err(io::Error::other(format!("{}: {}", self.status, self.stderr.trim())))
        }
    }

    /// The JSON on the last line of a successful program's output.
    pub fn json(self) -> io::Result<serde_json::Value> {
        Ok(serde_json::from_str(self.success()?.stdout.lines().last().unwrap_or_default())?)
    }
}
