//! A stage whose logic is in C, and what that logic may ask for.

use crate::boundary::*;
use crate::loan::{Loan, Outlet, View};
use crate::ports::{self, ROUTING};
use netslice::{Batch, Bucket, Buckets, Context, Error, Frame, Needs, Replication, Stage, Time};
use netslice_apps::router::{Forwarder, Routing};
use std::any::Any;
use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

const BY_FLOW: c_uint = 8;
const SINGLE: c_uint = 16;

/// A pointer of the program's.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Opaque(*mut c_void);

// SAFETY: we only hand it back, and the header says on which threads.
unsafe impl Send for Opaque {}
// SAFETY: as above.
unsafe impl Sync for Opaque {}

/// `struct netslice_stage`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Callbacks {
    size: usize,
    flags: c_uint,
    user: Opaque,
    create: Option<extern "C" fn(Opaque, *mut Call, c_uint) -> Opaque>,
    process: Option<extern "C" fn(Opaque, *mut Call, *mut View, usize)>,
    timer: Option<extern "C" fn(Opaque, *mut Call)>,
    destroy: Option<extern "C" fn(Opaque)>,
    classify: Option<extern "C" fn(Opaque, *const u8, usize) -> u32>,
    destroy_bucket: Option<extern "C" fn(Opaque, Opaque)>,
}

impl Callbacks {
    /// # Safety
    /// `given` is NULL, or has as many bytes as its first field says.
    pub unsafe fn read(given: *const Self) -> Outcome<Self> {
        // SAFETY: as promised.
        let size = unsafe { array(given.cast::<usize>(), 1) }?[0];
        require(size == size_of::<Self>(), "`size` is not that of this library's netslice_stage")?;
        // SAFETY: as promised.
        let own @ Callbacks { flags, .. } = unsafe { *given };
        require(own.process.is_some(), "a stage needs `process`")?;
        require(own.destroy.is_none() || own.create.is_some(), "`destroy` needs `create`")?;
        let is_known = [0, BY_FLOW, SINGLE].contains(&(flags & !ROUTING));
        require(is_known, "those flags are unknown, or exclude each other")?;
        require(own.classify.is_none() || flags & BY_FLOW != 0, "`classify` needs NETSLICE_BY_FLOW")
            .map(|()| own)
    }

    #[inline]
    fn key(&self, frame: &mut Frame) -> u32 {
        match self.classify {
            Some(classify) => classify(self.user, frame.as_ptr(), frame.len()),
            None => frame.flow_hash(),
        }
    }
}

struct Pointers(Vec<Opaque>);

impl Buckets for Pointers {
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any) {
        if let Some(Pointers(to)) = to.downcast_mut() {
            std::mem::swap(&mut self.0[bucket.index()], &mut to[bucket.index()]);
        }
    }
}

pub struct Foreign {
    callbacks: Callbacks,
    routing: Routing,
    /// Once it has been created.
    state: Option<Opaque>,
    loan: Loan,
    buckets: Pointers,
    outlet: Outlet,
    /// The program's timer, since the forwarder has one too.
    wake: Option<Time>,
}

/// `netslice_context`.
struct Call<'a> {
    stage: &'a mut Foreign,
    cx: &'a mut Context,
}

thread_local! {
    /// The only context that is good on this thread.
    static CURRENT: Cell<*mut ()> = const { Cell::new(null_mut()) };
}

impl Foreign {
    pub fn new(callbacks: Callbacks, routing: Routing) -> Self {
        let buckets = Pointers(vec![Opaque(null_mut()); Bucket::COUNT]);
        let (loan, outlet) = Default::default();
        Foreign { callbacks, routing, state: None, loan, buckets, outlet, wake: None }
    }

    /// Whether this thread is in a callback of a stage.
    pub fn is_calling() -> bool {
        !CURRENT.get().is_null()
    }

    #[inline]
    fn enter<T>(&mut self, cx: &mut Context, callback: impl FnOnce(*mut Call) -> T) -> T {
        let mut call = Call { stage: self, cx };
        let call = &raw mut call;
        CURRENT.set(call.cast());
        let result = callback(call);
        CURRENT.set(null_mut());
        self.outlet.route(cx);
        result
    }
}

impl Stage for Foreign {
    fn needs(&self) -> Needs {
        let callbacks = self.callbacks;
        let needs = ports::needs(self.callbacks.flags);
        match callbacks.flags & !ROUTING {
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
            self.outlet.forwarder =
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
        let (Some(process), Some(state), input) = (self.callbacks.process, self.state, cx.input())
        else {
            return;
        };
        std::mem::swap(batch, &mut self.loan.frames);
        let views = self.loan.show(|_| input);
        let count = self.loan.frames.len();
        self.enter(cx, |call| process(state, call, views, count));
        self.loan.settle(&mut self.outlet, cx);
        std::mem::swap(batch, &mut self.loan.frames);
    }

    fn timer(&mut self, cx: &mut Context) {
        self.outlet.forwarder.iter_mut().for_each(|forwarder| forwarder.timer(cx));
        if self.wake.take_if(|wake| *wake <= cx.now()).is_some()
            && let (Some(timer), Some(state)) = (self.callbacks.timer, self.state)
        {
            self.enter(cx, |call| timer(state, call));
        }
        self.wake.iter().for_each(|&wake| cx.wake_at(wake));
    }

    fn finish(&mut self, cx: &mut Context) {
        self.outlet.forwarder.iter_mut().for_each(|forwarder| forwarder.finish(cx));
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        let Callbacks { user, destroy, destroy_bucket, .. } = self.callbacks;
        let used = self.buckets.0.iter().filter(|bucket| !bucket.0.is_null());
        used.for_each(|&bucket| destroy_bucket.iter().for_each(|destroy| destroy(user, bucket)));
        destroy.zip(self.state).into_iter().for_each(|(destroy, state)| destroy(state));
    }
}

#[inline]
fn within(context: *mut Call, body: impl FnOnce(&mut Foreign, &mut Context) -> Outcome) -> c_int {
    call(|| {
        // It is taken away meanwhile, since `classify` could call back in.
        let current = CURRENT.replace(null_mut());
        let is_current = !current.is_null() && current == context.cast();
        let outcome =
            require(is_current, "that context is of another call or thread").and_then(|()| {
                // SAFETY: `enter` has made it, is further up this thread's stack, and does not touch it.
                let Call { stage, cx } = unsafe { &mut *context };
                body(stage, cx)
            });
        CURRENT.set(current);
        outcome
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_now_ns(context: *mut Call) -> u64 {
    let mut now = 0;
    within(context, |_, cx| {
        now = cx.now().as_nanos();
        Ok(0)
    });
    now
}

#[unsafe(no_mangle)]
extern "C" fn netslice_wake_at(context: *mut Call, time_ns: u64) -> c_int {
    within(context, |stage, cx| {
        require(stage.callbacks.timer.is_some(), "the stage has no `timer`")?;
        let time = Time::from_nanos(time_ns);
        stage.wake = Some(stage.wake.map_or(time, |wake| wake.min(time)));
        cx.wake_at(time);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_emit(
    context: *mut Call,
    data: *const u8,
    length: usize,
    to: u64,
) -> c_int {
    within(context, |stage, cx| {
        require(length <= Frame::MAX_LEN, "the frame is longer than any buffer")?;
        // SAFETY: the header asks for `length` bytes.
        let frame = cx.create(unsafe { array(data, length) }?).ok_or_else(Outlet::no_buffer)?;
        stage.outlet.send(frame, to, cx);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_stage_resize(
    context: *mut Call,
    frame: *const View,
    front: c_int,
    back: c_int,
) -> c_int {
    within(context, |stage, _| stage.loan.resize(frame, front, back).map(|()| 0))
}

#[unsafe(no_mangle)]
extern "C" fn netslice_bucket(context: *mut Call, frame: *const View) -> *mut Opaque {
    let mut found = null_mut();
    within(context, |stage, _| {
        require(stage.callbacks.flags & BY_FLOW != 0, "buckets need NETSLICE_BY_FLOW")?;
        let index = stage.loan.find(frame)?;
        let bucket = Bucket::of(stage.callbacks.key(&mut stage.loan.frames[index]));
        found = stage.buckets.0.as_mut_ptr().wrapping_add(bucket.index());
        Ok(0)
    });
    found
}
