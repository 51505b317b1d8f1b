//! A stage whose logic is in C, and the functions that its callbacks may call.

use crate::boundary::*;
use crate::loan::{Loan, Outputs, View};
use crate::offload::{CAction, CFlow, CReport};
use crate::ports::{self, ROUTING};
use netslice::flow_offload::{Flow, Report};
use netslice::{Batch, Bucket, Buckets, Context, Error, Frame, Needs, Replication, Stage, Time};
use netslice_apps::router::{Forwarder, Routing};
use std::any::Any;
use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::ptr::null_mut;

const BY_FLOW: c_uint = 8;
const SINGLE: c_uint = 16;
const OFFLOAD: c_uint = 32;

/// A `void *` that belongs to the C program.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Opaque(*mut c_void);

// SAFETY: the pointer is only handed back to C, and the header says on which threads.
unsafe impl Send for Opaque {}
// SAFETY: Rust never dereferences the pointer.
unsafe impl Sync for Opaque {}

/// `struct netslice_stage`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Callbacks {
    size: usize,
    flags: c_uint,
    user: Opaque,
    create: Option<extern "C" fn(Opaque, *mut CallContext, c_uint) -> Opaque>,
    process: Option<extern "C" fn(Opaque, *mut CallContext, *mut View, usize)>,
    timer: Option<extern "C" fn(Opaque, *mut CallContext)>,
    destroy: Option<extern "C" fn(Opaque)>,
    classify: Option<extern "C" fn(Opaque, *const u8, usize) -> u32>,
    destroy_bucket: Option<extern "C" fn(Opaque, Opaque)>,
    offloaded: Option<extern "C" fn(Opaque, *mut CallContext, &CReport)>,
}

impl Callbacks {
    /// # Safety
    /// `given` is NULL, or has as many bytes as its first field says.
    pub unsafe fn read(given: *const Self) -> Outcome<Self> {
        // SAFETY: the caller vouches for the first field, and `array` refuses NULL.
        let size = unsafe { array(given.cast::<usize>(), 1) }?[0];
        // A program that was built with an earlier header has a struct that ends sooner.
        let is_known = [size_of::<Self>(), offset_of!(Self, offloaded)].contains(&size);
        require(is_known, "`size` is not that of this library's netslice_stage")?;
        let mut whole = MaybeUninit::<Self>::zeroed();
        // SAFETY: `size` bytes are there, and zeros are valid for the callbacks that they leave out.
        let own @ Callbacks { flags, .. } = unsafe {
            whole.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(given.cast(), size);
            whole.assume_init()
        };
        require(own.process.is_some(), "a stage needs `process`")?;
        require(own.destroy.is_none() || own.create.is_some(), "`destroy` needs `create`")?;
        let is_known = [0, BY_FLOW, SINGLE].contains(&(flags & !(ROUTING | OFFLOAD)));
        require(is_known, "those flags are unknown, or exclude each other")?;
        require(
            own.classify.is_none() || flags & BY_FLOW != 0,
            "`classify` needs NETSLICE_BY_FLOW",
        )?;
        Ok(own)
    }

    #[inline]
    fn key(&self, frame: &mut Frame) -> u32 {
        match self.classify {
            Some(classify) => classify(self.user, frame.as_ptr(), frame.len()),
            None => frame.flow_hash(),
        }
    }
}

/// The program's pointer for each bucket, which `netslice_bucket` exposes.
struct BucketPointers(Vec<Opaque>);

impl Buckets for BucketPointers {
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any) {
        if let Some(BucketPointers(to)) = to.downcast_mut() {
            std::mem::swap(&mut self.0[bucket.index()], &mut to[bucket.index()]);
        }
    }
}

/// One replica of a stage that is written in C.
pub struct CStage {
    callbacks: Callbacks,
    routing: Routing,
    /// The program's state for this replica, once `create` has returned it.
    state: Option<Opaque>,
    loan: Loan,
    buckets: BucketPointers,
    outputs: Outputs,
    /// When the program's timer is due. The stage's one timer also serves the forwarder.
    wake: Option<Time>,
}

/// `netslice_context`.
struct CallContext<'a> {
    stage: &'a mut CStage,
    cx: &'a mut Context,
}

thread_local! {
    /// The context of the callback that runs on this thread. No other context is valid here.
    static CURRENT: Cell<*mut ()> = const { Cell::new(null_mut()) };
}

impl CStage {
    pub fn new(callbacks: Callbacks, routing: Routing) -> Self {
        let buckets = BucketPointers(vec![Opaque(null_mut()); Bucket::COUNT]);
        CStage {
            callbacks,
            routing,
            state: None,
            loan: Loan::default(),
            buckets,
            outputs: Outputs::default(),
            wake: None,
        }
    }

    /// Whether this thread is in a callback of a stage.
    pub fn is_calling() -> bool {
        !CURRENT.get().is_null()
    }

    /// Runs a C callback with a context that is valid for its duration.
    #[inline]
    fn enter<T>(&mut self, cx: &mut Context, callback: impl FnOnce(*mut CallContext) -> T) -> T {
        let mut call = CallContext { stage: self, cx };
        let call = &raw mut call;
        CURRENT.set(call.cast());
        let result = callback(call);
        CURRENT.set(null_mut());
        self.outputs.route(cx);
        result
    }
}

impl Stage for CStage {
    fn needs(&self) -> Needs {
        let callbacks = self.callbacks;
        let mut needs = ports::needs(callbacks.flags);
        if callbacks.flags & OFFLOAD != 0 {
            needs = needs.flow_offload();
        }
        match callbacks.flags & (BY_FLOW | SINGLE) {
            BY_FLOW => needs.by_flow_with(move |frame| callbacks.key(frame)),
            SINGLE => needs.replication(Replication::Never),
            _ => needs,
        }
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        (self.callbacks.flags & BY_FLOW != 0).then_some(&mut self.buckets)
    }

    fn start(&mut self, cx: &mut Context) {
        let Callbacks { flags, user, create, .. } = self.callbacks;
        let replica = cx.replica();
        if flags & ROUTING != 0 {
            self.outputs.forwarder =
                Forwarder::start(&self.routing, cx).map_err(|error| cx.fail(error)).ok();
        }
        self.state = match create {
            Some(create) => Some(self.enter(cx, |call| create(user, call, replica as c_uint)))
                .filter(|state| !state.0.is_null()),
            None => Some(user),
        };
        if self.state.is_none() {
            cx.fail(Error::new(format!("replica {replica}"), "its `create` has returned NULL"));
        }
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let Some(process) = self.callbacks.process else { return };
        let Some(state) = self.state else { return };
        let input = cx.input();
        std::mem::swap(batch, &mut self.loan.frames);
        let views = self.loan.show(|_| input);
        let count = self.loan.frames.len();
        self.enter(cx, |call| process(state, call, views, count));
        self.loan.release(&mut self.outputs, cx);
        std::mem::swap(batch, &mut self.loan.frames);
    }

    fn offloaded(&mut self, report: &Report, cx: &mut Context) {
        if let (Some(offloaded), Some(state)) = (self.callbacks.offloaded, self.state) {
            self.enter(cx, |call| offloaded(state, call, &report.into()));
        }
    }

    fn timer(&mut self, cx: &mut Context) {
        if let Some(forwarder) = &mut self.outputs.forwarder {
            forwarder.timer(cx);
        }
        if self.wake.take_if(|wake| *wake <= cx.now()).is_some()
            && let (Some(timer), Some(state)) = (self.callbacks.timer, self.state)
        {
            self.enter(cx, |call| timer(state, call));
        }
        if let Some(wake) = self.wake {
            cx.wake_at(wake);
        }
    }

    fn finish(&mut self, cx: &mut Context) {
        if let Some(forwarder) = &mut self.outputs.forwarder {
            forwarder.finish(cx);
        }
    }
}

impl Drop for CStage {
    fn drop(&mut self) {
        let Callbacks { user, destroy, destroy_bucket, .. } = self.callbacks;
        if let Some(destroy_bucket) = destroy_bucket {
            for &bucket in self.buckets.0.iter().filter(|bucket| !bucket.0.is_null()) {
                destroy_bucket(user, bucket);
            }
        }
        if let Some(destroy) = destroy
            && let Some(state) = self.state
        {
            destroy(state);
        }
    }
}

/// Runs the body of an API function that takes a context, after checking that context.
#[inline]
fn with_context(
    context: *mut CallContext,
    body: impl FnOnce(&mut CStage, &mut Context) -> Outcome,
) -> c_int {
    call(|| {
        // The context is invalid while `body` runs, since `classify` could call back into the API.
        let current = CURRENT.replace(null_mut());
        let is_current = !current.is_null() && current == context.cast();
        let outcome =
            require(is_current, "that context is of another call or thread").and_then(|()| {
                // SAFETY: `enter` made the context further up this thread's stack, and leaves it alone.
                let CallContext { stage, cx } = unsafe { &mut *context };
                body(stage, cx)
            });
        CURRENT.set(current);
        outcome
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_now_ns(context: *mut CallContext) -> u64 {
    let mut now = 0;
    with_context(context, |_, cx| {
        now = cx.now().as_nanos();
        Ok(0)
    });
    now
}

#[unsafe(no_mangle)]
extern "C" fn netslice_wake_at(context: *mut CallContext, time_ns: u64) -> c_int {
    with_context(context, |stage, cx| {
        require(stage.callbacks.timer.is_some(), "the stage has no `timer`")?;
        let time = Time::from_nanos(time_ns);
        stage.wake = Some(stage.wake.map_or(time, |wake| wake.min(time)));
        cx.wake_at(time);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_emit(
    context: *mut CallContext,
    data: *const u8,
    length: usize,
    to: u64,
) -> c_int {
    with_context(context, |stage, cx| {
        require(length <= Frame::MAX_LEN, "the frame is longer than any buffer")?;
        // SAFETY: the header asks for `length` bytes.
        let frame = cx.create(unsafe { array(data, length) }?).ok_or_else(Outputs::no_buffer)?;
        stage.outputs.send(frame, to, cx);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_stage_resize(
    context: *mut CallContext,
    frame: *const View,
    front: c_int,
    back: c_int,
) -> c_int {
    with_context(context, |stage, _| {
        stage.loan.resize(frame, front, back)?;
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_bucket(context: *mut CallContext, frame: *const View) -> *mut Opaque {
    let mut found = null_mut();
    with_context(context, |stage, _| {
        require(stage.callbacks.flags & BY_FLOW != 0, "buckets need NETSLICE_BY_FLOW")?;
        let index = stage.loan.find(frame)?;
        let bucket = Bucket::of(stage.callbacks.key(&mut stage.loan.frames[index]));
        found = stage.buckets.0.as_mut_ptr().wrapping_add(bucket.index());
        Ok(0)
    });
    found
}

#[unsafe(no_mangle)]
extern "C" fn netslice_offload(
    context: *mut CallContext,
    frame: *const View,
    action: Option<&CAction>,
) -> c_int {
    with_context(context, |stage, cx| {
        require(stage.callbacks.flags & OFFLOAD != 0, "offloading needs NETSLICE_OFFLOAD")?;
        let action = action.ok_or(NULL)?;
        action.check()?;
        let Some(flow) = Flow::of(&stage.loan.frames[stage.loan.find(frame)?]) else {
            return Ok(0);
        };
        Ok(cx.offload(flow.with_note(action.note), action.for_flow(&flow)).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_take_back(context: *mut CallContext, flow: Option<&CFlow>) -> c_int {
    with_context(context, |_, cx| {
        let flow = flow.ok_or(NULL)?;
        let key = flow.key()?;
        Ok(cx.offloaded_flows().is_some_and(|it| it.take_back(flow.port as usize, key)).into())
    })
}
