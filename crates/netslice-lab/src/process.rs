//! A child process whose output is collected, and that never outlives its handle.

use crate::wait_until;
use rustix::process::{Pid, kill_process};
use std::io::{self, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

pub use rustix::process::Signal;

/// What a child has written to one of its pipes. A thread reads the pipe, so the child never blocks.
#[derive(Debug)]
struct Output {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Output {
    fn collect(pipe: Option<impl Read + Send + 'static>) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let sink = Arc::clone(&bytes);
        let reader = pipe.map(|mut pipe| {
            std::thread::spawn(move || {
                let mut chunk = [0; 4096];
                while let Ok(len @ 1..) = pipe.read(&mut chunk) {
                    sink.lock().unwrap_or_else(PoisonError::into_inner).extend(&chunk[..len]);
                }
            })
        });
        Output { bytes, reader }
    }

    fn so_far(&self) -> String {
        let bytes = self.bytes.lock().unwrap_or_else(PoisonError::into_inner);
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Waits until the pipe is closed, and returns everything that was written to it.
    fn read_to_end(&mut self) -> String {
        if let Some(reader) = self.reader.take() {
            let _ = reader.join();
        }
        self.so_far()
    }
}

/// A running program. Dropping it kills the program.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    stdout: Output,
    stderr: Output,
}

/// A program that has ended.
#[derive(Debug)]
pub struct Ended {
    /// The exit status.
    pub status: ExitStatus,
    /// All of the standard output.
    pub stdout: String,
    /// All of the standard error.
    pub stderr: String,
}

impl Process {
    /// Starts `command`. The program is killed if the calling thread ends.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let name = command.get_program().display().to_string();
        crate::namespace::tie_to_parent(command);
        let child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child =
            child.map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))?;
        let stdout = Output::collect(child.stdout.take());
        let stderr = Output::collect(child.stderr.take());
        Ok(Process { name, child, stdout, stderr })
    }

    /// Waits for a netslice tool to say that it is ready.
    pub fn ready(self) -> io::Result<Self> {
        self.saying("\nready\n")
    }

    /// Like [`ready`](Self::ready), for a program that may take this much longer to start.
    pub fn ready_after(mut self, delay: std::time::Duration) -> io::Result<Self> {
        crate::wait_within(delay, "a slow start", || {
            self.has_said("\nready\n") || self.has_ended()
        })?;
        self.ready()
    }

    /// Waits until the program prints `text`. If the program ends first, the error is its standard
    /// error.
    pub fn saying(mut self, text: &str) -> io::Result<Self> {
        let what = format!("{} to say {text:?}", self.name);
        wait_until(&what, || self.has_said(text) || self.has_ended())?;
        if self.has_said(text) {
            return Ok(self);
        }
        // The program has ended, but its last output may still be in the pipes.
        let stderr = self.stderr.read_to_end();
        self.stdout.read_to_end();
        if self.has_said(text) { Ok(self) } else { Err(io::Error::other(stderr.trim().to_owned())) }
    }

    /// Each stream gets a newline before it, so that `text` can match a whole first line.
    fn has_said(&self, text: &str) -> bool {
        format!("\n{}\n{}", self.stderr(), self.stdout()).contains(text)
    }

    /// The process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.so_far()
    }

    /// The standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.so_far()
    }

    /// Whether the program has ended.
    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Sends the program a signal, unless it has ended.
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

    /// Sends SIGINT, and waits for the program to end.
    pub fn stop(mut self) -> io::Result<Ended> {
        self.signal(Signal::INT)?;
        self.wait()
    }

    /// Waits for the program to end by itself.
    pub fn wait(mut self) -> io::Result<Ended> {
        wait_until(&format!("{} to end", self.name), || self.has_ended())?;
        Ok(Ended {
            status: self.child.wait()?,
            stdout: self.stdout.read_to_end(),
            stderr: self.stderr.read_to_end(),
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
