//! Lends frames to C for editing in place, and sends each where C has said.

use crate::boundary::{Failure, Outcome, require};
use netslice::{Batch, Context, Error, Frame};
use netslice_apps::router::Forwarder;

pub const MAX_PORTS: usize = 60;
pub const TO_ROUTE: u64 = 1 << 63;
const CONSUME: u64 = 1 << 62;
/// The reason for `NETSLICE_DROP`.
pub const DISCARDED: &str = "discarded";

/// `struct netslice_frame`. Only `to` is read back, since C could have changed the other fields.
#[repr(C)]
pub struct View {
    data: *mut u8,
    length: u32,
    port: u32,
    time_ns: u64,
    to: u64,
}

// SAFETY: Rust never dereferences the pointer, and its frame is `Send`.
unsafe impl Send for View {}

impl View {
    #[inline]
    fn of(frame: &mut Frame, port: usize) -> Self {
        let length = frame.len() as u32;
        let time_ns = frame.timestamp().as_nanos();
        View { data: frame.as_mut_ptr(), length, port: port as u32, time_ns, to: 0 }
    }
}

/// A batch that C has borrowed, with the array of views that C sees.
#[derive(Default)]
pub struct Loan {
    pub frames: Batch,
    views: Vec<View>,
    /// The drop reason of each frame. It is empty until C names one.
    reasons: Vec<&'static str>,
}

impl Loan {
    /// Makes a view of each frame, and returns the array for C.
    #[inline]
    pub fn show(&mut self, port: impl Fn(&Frame) -> usize) -> *mut View {
        self.views.clear();
        self.reasons.clear();
        self.views.extend(self.frames.iter_mut().map(|frame| {
            let port = port(frame);
            View::of(frame, port)
        }));
        self.views.as_mut_ptr()
    }

    /// The index of the frame that `view` shows.
    #[inline]
    pub fn find(&self, view: *const View) -> Outcome<usize> {
        let offset = view.addr().wrapping_sub(self.views.as_ptr().addr());
        let index = offset / size_of::<View>();
        let is_ours = offset.is_multiple_of(size_of::<View>()) && index < self.frames.len();
        require(is_ours, "that frame is not in the present batch")?;
        Ok(index)
    }

    #[inline]
    pub fn drop_as(&mut self, view: *const View, reason: &'static str) -> Outcome<()> {
        let index = self.find(view)?;
        self.reasons.resize(self.frames.len(), DISCARDED);
        self.reasons[index] = reason;
        // SAFETY: the index is within the views. C holds pointers to them, so no reference is made.
        unsafe { (*self.views.as_mut_ptr().add(index)).to = 0 };
        Ok(())
    }

    pub fn resize(&mut self, view: *const View, front: i32, back: i32) -> Outcome<()> {
        let index = self.find(view)?;
        let frame = &mut self.frames[index];
        let view = self.views.as_mut_ptr().wrapping_add(index);
        let more_front = front.max(0).unsigned_abs() as usize;
        let more_back = back.max(0).unsigned_abs() as usize;
        let less_front = front.min(0).unsigned_abs() as usize;
        let less_back = back.min(0).unsigned_abs() as usize;
        let len = frame.len();
        require(less_front + less_back <= len, "a frame cannot lose more bytes than it has")?;
        // Growing comes first, since it can fail, and can be undone.
        let grown = frame.append(more_back).is_ok() && frame.prepend(more_front).is_ok();
        if grown {
            frame.trim_front(less_front);
        }
        frame.truncate(if grown { frame.len() - less_back } else { len });
        // SAFETY: the index is within the views. C holds pointers to them, so no reference is made.
        unsafe {
            (*view).data = frame.as_mut_ptr();
            (*view).length = frame.len() as u32;
        };
        if !grown {
            return Err(Error::new("the frame", "its buffer is too small").into());
        }
        Ok(())
    }

    /// Ends the loan, and sends each frame where its view's `to` says.
    #[inline]
    pub fn release(&mut self, outputs: &mut Outputs, cx: &mut Context) {
        let mut all = u64::MAX;
        let mut any = 0;
        for view in &self.views {
            all &= view.to;
            any |= view.to;
        }
        // In the common case all frames go to the same single port, and move as one batch.
        if all == any && all.is_power_of_two() && all < CONSUME {
            return cx.send_all(all.trailing_zeros() as usize, &mut self.frames);
        }
        for (index, (frame, view)) in self.frames.drain().zip(&self.views).enumerate() {
            match self.reasons.get(index) {
                Some(reason) if view.to == 0 => cx.discard(frame, reason),
                _ => outputs.send(frame, view.to, cx),
            }
        }
        outputs.route(cx);
    }
}

/// Sends each frame to the outputs in its `to` bitmap.
#[derive(Default)]
pub struct Outputs {
    pub forwarder: Option<Forwarder>,
    routed: Batch,
}

impl Outputs {
    /// Sends `frame`, with a copy for each further output. Frames for [`TO_ROUTE`] are queued until
    /// [`route`](Self::route).
    #[inline]
    pub fn send(&mut self, frame: Frame, to: u64, cx: &mut Context) {
        let mut rest = to & !CONSUME;
        if rest == 0 {
            return if to == 0 { cx.discard(frame, DISCARDED) } else { cx.consume(frame) };
        }
        while !rest.is_power_of_two() {
            match cx.duplicate(&frame) {
                Some(copy) => self.send_one(copy, rest.trailing_zeros(), cx),
                None => cx.count("copies_without_buffer", 1),
            }
            rest &= rest - 1;
        }
        self.send_one(frame, rest.trailing_zeros(), cx);
    }

    #[inline]
    fn send_one(&mut self, frame: Frame, output: u32, cx: &mut Context) {
        match 1 << output {
            TO_ROUTE if self.forwarder.is_some() => self.routed.push(frame),
            _ => cx.send(output as usize, frame),
        }
    }

    #[inline]
    pub fn route(&mut self, cx: &mut Context) {
        if let Some(forwarder) = &mut self.forwarder
            && !self.routed.is_empty()
        {
            forwarder.send(&mut self.routed, cx);
        }
    }

    pub fn no_buffer() -> Failure {
        Error::new("the pool", "it has no free buffer").fix("let frames leave first").into()
    }
}
