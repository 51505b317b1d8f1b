//! `netslice_slice`: opening, waiting, and borrowing.

use crate::boundary::*;
use crate::loan::{Loan, Outputs, View};
use crate::ports::Ports;
use netslice::slice::Alarm;
use netslice::{Frame, guest};
use netslice_apps::router::{Forwarder, Routing};
use std::collections::VecDeque;
use std::ffi::{c_int, c_uint, c_ulong};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// How long closing waits for ARP or NDP to resolve the next hop of routed frames.
const NEIGHBOUR_WAIT_MS: c_int = 1000;

pub struct Slice {
    pub state: Mutex<State>,
    alarm: Alarm,
    interrupted: AtomicBool,
}

pub struct State {
    pub slice: netslice::Slice,
    pub loan: Loan,
    pub outputs: Outputs,
    /// Frames that were received, and that the last read had no room for.
    pub unread: VecDeque<Frame>,
    /// Whether the program has asked for the descriptor.
    is_polled: bool,
    /// Held because it keeps the routes up to date.
    _routing: Option<Routing>,
}

impl Slice {
    #[inline]
    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(SeqCst)
    }

    /// Clears the interrupt, so that it is reported only once.
    pub fn interruption(&self) -> Failure {
        self.interrupted.store(false, SeqCst);
        Failure::Interrupted
    }

    /// Runs before each attempt to receive: refuses an open loan, serves the timer, and reports an
    /// interrupt.
    #[inline]
    pub fn before_receive(&self, state: &mut State) -> Outcome<()> {
        state.require_no_loan()?;
        state.serve_timer();
        if self.is_interrupted() { Err(self.interruption()) } else { Ok(()) }
    }

    /// Receives into the loan's batch, and waits up to `timeout` for a frame.
    #[inline]
    pub fn receive(&self, state: &mut State, timeout: c_int) -> Outcome<()> {
        let mut deadline = Deadline::after(timeout);
        let mut is_last = false;
        loop {
            if state.slice.receive_any(&mut state.loan.frames)? > 0 || is_last {
                return Ok(());
            }
            if state.slice.has_ended() {
                return Err(Failure::Ended);
            }
            let left = deadline.left();
            is_last = left == Some(Duration::ZERO);
            // Only a wait makes the descriptor unreadable again.
            if is_last && !state.is_polled {
                return Ok(());
            }
            if state.slice.wait(left)? {
                return Err(self.interruption());
            }
            self.before_receive(state)?;
        }
    }

    /// Keeps the descriptor readable while frames wait in `unread`, which the kernel cannot see.
    #[inline]
    pub fn announce_unread(&self, state: &State) {
        if state.is_polled && !state.unread.is_empty() {
            self.alarm.ring();
        }
    }
}

impl State {
    #[inline]
    pub fn serve_timer(&mut self) {
        if let Some(forwarder) = &mut self.outputs.forwarder
            && self.slice.take_timer()
        {
            forwarder.timer(self.slice.context());
        }
    }

    #[inline]
    fn require_no_loan(&self) -> Outcome<()> {
        require(self.loan.frames.is_empty(), "the batch that was borrowed has not been released")
    }

    fn close(mut self) -> (netslice::Account, netslice::Result<()>) {
        let mut deadline = Deadline::after(NEIGHBOUR_WAIT_MS);
        while self.outputs.forwarder.as_ref().is_some_and(Forwarder::is_waiting)
            && deadline.left() > Some(Duration::ZERO)
        {
            std::thread::sleep(Duration::from_micros(200));
            self.slice.push();
            self.serve_timer();
        }
        let cx = self.slice.context();
        if let Some(forwarder) = &mut self.outputs.forwarder {
            forwarder.finish(cx);
        }
        for frame in self.unread.drain(..).chain(self.loan.frames.drain()) {
            cx.discard(frame, "stopping");
        }
        self.slice.close_checked()
    }
}

#[unsafe(no_mangle)]
extern "C" fn netslice_open(out: Out<Handle<Slice>>, ports: Handle<Ports>, index: c_uint) -> c_int {
    let open = || {
        let Ports { open, routing, .. } = ports.get()?;
        let mut slice =
            open.lock().unwrap_or_else(PoisonError::into_inner).slice(index as usize)?;
        let start = |routing| guest::without_signals(|| Forwarder::start(routing, slice.context()));
        let mut outputs = Outputs::default();
        outputs.forwarder = routing.as_ref().map(start).transpose()?;
        let alarm = slice.alarm();
        let state = State {
            slice,
            loan: Loan::default(),
            outputs,
            unread: VecDeque::new(),
            is_polled: false,
            _routing: routing.clone(),
        };
        Ok(Slice { state: state.into(), alarm, interrupted: false.into() })
    };
    call_void(|| Handle::make(out, open))
}

#[unsafe(no_mangle)]
extern "C" fn netslice_close(slice: Handle<Slice>, account: Out<Account>) -> c_int {
    call(|| {
        let state = slice.take(|slice| is_idle(&slice.state))?.state.into_inner();
        let (total, outcome) = state.unwrap_or_else(PoisonError::into_inner).close();
        store_account(account, &total);
        outcome?;
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_count(slice: Handle<Slice>, account: Out<Account>) -> c_int {
    call(|| {
        require(account.is_some(), "a pointer is NULL")?;
        store_account(account, &try_exclusive(&slice.get()?.state)?.slice.account());
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_fd(slice: Handle<Slice>) -> c_int {
    call(|| {
        let slice = slice.get()?;
        let state = &mut *try_exclusive(&slice.state)?;
        state.is_polled = true;
        slice.announce_unread(state);
        Ok(state.slice.descriptor()?.as_raw_fd())
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_interrupt(slice: Handle<Slice>) -> c_int {
    // No message is stored, since a signal handler must not allocate.
    let Ok(slice) = slice.get() else { return -2 };
    slice.interrupted.store(true, SeqCst);
    slice.alarm.ring();
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_cpus(
    slice: Handle<Slice>,
    peer: c_int,
    size: usize,
    set: *mut c_ulong,
) -> c_int {
    const BITS: usize = c_ulong::BITS as usize;
    call(|| {
        let state = try_exclusive(&slice.get()?.state)?;
        let cpus = match (peer, state.slice.plan()) {
            (0, plan) => &plan.k_peer,
            (1, plan) => &plan.u_peer,
            _ => return Err(Failure::Misuse("there is no such peer")),
        };
        // SAFETY: the header asks for a `cpu_set_t` of `size` bytes.
        let words = unsafe { array_mut(set, size / size_of::<c_ulong>()) }?;
        require(cpus.iter().all(|cpu| cpu / BITS < words.len()), "the CPU set is too small")?;
        words.fill(0);
        for cpu in cpus.iter() {
            words[cpu / BITS] |= 1 << (cpu % BITS);
        }
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_borrow(
    slice: Handle<Slice>,
    frames: Out<*mut View>,
    timeout: c_int,
) -> c_int {
    call(|| {
        let slice = slice.get()?;
        let frames = frames.ok_or(Failure::Misuse("a pointer is NULL"))?;
        let state = &mut *try_exclusive(&slice.state)?;
        slice.before_receive(state)?;
        if state.unread.is_empty() {
            slice.receive(state, timeout)?;
        } else {
            for frame in state.unread.drain(..) {
                state.loan.frames.push(frame);
            }
        }
        frames.write(state.loan.show(Frame::port));
        Ok(state.loan.frames.len() as c_int)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_resize(
    slice: Handle<Slice>,
    frame: *const View,
    front: c_int,
    back: c_int,
) -> c_int {
    call_void(|| try_exclusive(&slice.get()?.state)?.loan.resize(frame, front, back))
}

#[unsafe(no_mangle)]
extern "C" fn netslice_release(slice: Handle<Slice>) -> c_int {
    call(|| {
        let State { slice, loan, outputs, .. } = &mut *try_exclusive(&slice.get()?.state)?;
        loan.release(outputs, slice.context());
        slice.push();
        Ok(0)
    })
}
