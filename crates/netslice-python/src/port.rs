//! An open port. One thread may wait for frames while others send.

use crate::batch::Batch;
use crate::{keep_trying, lock, raise, to_json};
use netslice::port::Intake;
use netslice::wire::header::{Ethernet, Vlan};
use netslice::{Account, Error, Needs, Offloads, Options, PortSpec, Ports, Result, Slice, guest};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How many frames are received or sent in one step.
const STEP: usize = 256;
/// How many bytes are sent in one step. That much always fits the TX backlog.
const STEP_BYTES: usize = 24 << 10;

#[pyclass(frozen, module = "netslice._native")]
pub struct Port {
    name: String,
    /// The process that has the port's threads.
    process: u32,
    state: Mutex<State>,
    /// The port's path, as JSON.
    #[pyo3(get)]
    info: String,
}

enum State {
    Open(Box<Open>),
    Closed(Box<Account>),
}

struct Open {
    slice: Slice,
    scratch: netslice::Batch,
    /// A copy of the slice's descriptor, which stays open for a waiting thread when another closes the port.
    descriptor: Option<Arc<OwnedFd>>,
}

fn needs(text: &str, spec: &PortSpec, take: bool) -> Needs {
    let can_watch = spec.is_packet_socket() || !PortSpec::has_kind(text);
    if can_watch && !take {
        let copies = Intake::copies().direction(None).of_any_link_type();
        Needs::new().intake(copies).offloads(Offloads::SuperFrames).timestamps()
    } else if spec.file_use().is_some() {
        // A file's packets are given as they were recorded.
        Needs::new().offloads(Offloads::SuperFrames)
    } else {
        Needs::new()
    }
}

impl Open {
    /// Adds the frames that have arrived.
    fn gather(&mut self, batch: &mut Batch) -> Result<()> {
        if self.descriptor.is_some() {
            // Only a wait makes the descriptor unreadable again.
            self.slice.wait(Some(Duration::ZERO))?;
        }
        while !batch.is_full() && self.slice.receive(0, &mut self.scratch)? > 0 {
            let cx = self.slice.context();
            for frame in self.scratch.extract(|frame| !batch.push(frame)) {
                cx.discard(frame, "not_ethernet");
            }
            cx.consume_all(&mut self.scratch);
        }
        Ok(())
    }

    fn descriptor(&mut self) -> Result<Arc<OwnedFd>> {
        if let Some(descriptor) = &self.descriptor {
            return Ok(Arc::clone(descriptor));
        }
        let copy = self.slice.descriptor()?.try_clone_to_owned();
        let copy = copy.map_err(|error| Error::io("netslice", "copy a descriptor", &error))?;
        Ok(Arc::clone(self.descriptor.insert(Arc::new(copy))))
    }

    /// Sends the first of `frames` once the port has room. Returns how long to pause if it has none.
    fn send(&mut self, frames: &mut &[PyBackedBytes]) -> Result<Option<Duration>> {
        self.slice.check()?;
        if let Some(pause) = self.slice.push() {
            return Ok(Some(pause));
        }
        let cx = self.slice.context();
        let mut bytes = 0;
        while let [next, rest @ ..] = *frames
            && self.scratch.len() < STEP
            && bytes < STEP_BYTES
            && let Some(frame) = cx.create(next)
        {
            self.scratch.push(frame);
            bytes += next.len();
            *frames = rest;
        }
        let has_no_buffer = self.scratch.is_empty() && !frames.is_empty();
        self.slice.send(0, &mut self.scratch);
        Ok(self.slice.push().or(has_no_buffer.then_some(Duration::from_millis(1))))
    }
}

impl Port {
    fn check_process(&self) -> Result<()> {
        if self.process != std::process::id() {
            return Err(
                Error::new(&self.name, "it is the parent process's").fix("open it after the fork")
            );
        }
        Ok(())
    }

    fn with<T>(&self, work: impl FnOnce(&mut Open) -> Result<T>) -> Result<T> {
        self.check_process()?;
        match &mut *lock(&self.state) {
            State::Open(open) => work(open),
            State::Closed(_) => Err(Error::new(&self.name, "it is closed")),
        }
    }

    /// Refuses all of `frames` if any could not be sent.
    fn check_lengths(&self, frames: &[PyBackedBytes]) -> Result<()> {
        let mtu = self.with(|open| Ok(open.slice.context().mtu(0)))?;
        for frame in frames {
            let link = Ethernet::skip_tags(frame).map_or(Ethernet::LEN, |(_, len)| len);
            let link = link.min(Ethernet::LEN + 2 * Vlan::LEN);
            let most = mtu.saturating_add(link).min(netslice::Frame::MAX_LEN);
            if !(Ethernet::LEN..=most).contains(&frame.len()) {
                let cause =
                    format!("a frame has {} bytes, and must have 14 to {most}", frame.len());
                return Err(Error::new(&self.name, cause));
            }
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        if self.process != std::process::id() {
            return Ok(());
        }
        let mut state = lock(&self.state);
        let (account, outcome) = match std::mem::replace(&mut *state, State::Closed(Box::default()))
        {
            State::Open(open) => open.slice.close_checked(),
            State::Closed(account) => (*account, Ok(())),
        };
        *state = State::Closed(account.into());
        outcome
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if let Err(error) = self.finish() {
            netslice::cli::print_line(format_args!("warning: {error}"));
        }
        // In a child of `fork`, dropping the slice would wait for the parent's threads.
        if let Ok(state @ State::Open(_)) = self.state.get_mut() {
            std::mem::forget(std::mem::replace(state, State::Closed(Box::default())));
        }
    }
}

#[pymethods]
impl Port {
    #[new]
    fn new(py: Python<'_>, name: String, take: bool) -> PyResult<Self> {
        let open = || -> Result<_> {
            let spec: PortSpec = name.parse()?;
            let needs = needs(&name, &spec, take);
            let mut options = Options::default();
            options.slices = Some(1);
            options.batch = STEP;
            let mut ports = guest::without_signals(|| Ports::open(&[spec], &options, &needs))?;
            let info = ports.info().next().cloned().unwrap_or_default();
            Ok((ports.slice(0)?, info))
        };
        let (slice, info) = py.detach(open).map_err(raise)?;
        let open = Open { slice, scratch: netslice::Batch::with_capacity(STEP), descriptor: None };
        let state = State::Open(open.into()).into();
        Ok(Port { name, process: std::process::id(), state, info: to_json(&info)? })
    }

    /// Waits for frames. The batch is empty after the timeout, and `None` at the end of a file.
    fn receive(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Batch>> {
        let received = keep_trying(py, timeout, |longest| {
            let mut batch = Batch::default();
            let (gathered, descriptor) = self.with(|open| {
                let gathered = open.gather(&mut batch);
                let is_idle = batch.headers.is_empty() && !open.slice.has_ended();
                Ok((gathered, is_idle.then(|| open.descriptor()).transpose()?))
            })?;
            // A failure lasts, so the frames that came before it are given first.
            if !batch.headers.is_empty() {
                return Ok(Some(Some(batch)));
            }
            gathered?;
            let Some(descriptor) = descriptor else { return Ok(Some(None)) };
            let longest = Timespec::try_from(longest).ok();
            let _ = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], longest.as_ref());
            Ok(None)
        })?;
        Ok(received.unwrap_or_else(|| Some(Batch::default())))
    }

    /// Waits until the port has taken all of `frames`, and returns how many it has taken by the timeout.
    fn send(
        &self,
        py: Python<'_>,
        frames: Vec<PyBackedBytes>,
        timeout: Option<f64>,
    ) -> PyResult<usize> {
        py.detach(|| self.check_lengths(&frames)).map_err(raise)?;
        let mut rest = &frames[..];
        keep_trying(py, timeout, |longest| {
            loop {
                match self.with(|open| open.send(&mut rest))? {
                    None if rest.is_empty() => return Ok(Some(())),
                    None => {}
                    Some(pause) => {
                        std::thread::sleep(pause.min(longest));
                        return Ok(None);
                    }
                }
            }
        })?;
        Ok(frames.len() - rest.len())
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        py.detach(|| self.with(|open| Ok(open.descriptor()?.as_raw_fd()))).map_err(raise)
    }

    /// The packet account, as JSON.
    fn account(&self, py: Python<'_>) -> PyResult<String> {
        let read = || {
            self.check_process()?;
            Ok(match &mut *lock(&self.state) {
                State::Open(open) => open.slice.account(),
                State::Closed(account) => (**account).clone(),
            })
        };
        to_json(&py.detach(read).map_err(raise)?)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.finish()).map_err(raise)
    }
}
