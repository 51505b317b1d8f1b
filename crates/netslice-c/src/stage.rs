//! A stage whose logic is in C.

use crate::boundary::c_string;
use crate::declared::{BY_FLOW, Callbacks, Declared, Opaque};
use crate::loan::{Loan, Outputs};
use crate::names::Names;
use crate::ports::ROUTING;
use netslice::flow_offload::Report;
use netslice::{Batch, Bucket, Buckets, Context, Error, Needs, Result, Stage, Time};
use netslice_apps::router::{Forwarder, Routing};
use std::any::Any;
use std::cell::Cell;
use std::ffi::{CString, c_uint};
use std::ptr::null_mut;

/// The program's pointer for each bucket, which `netslice_bucket` exposes.
pub struct BucketPointers(pub Vec<Opaque>);

impl Buckets for BucketPointers {
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any) {
        if let Some(BucketPointers(to)) = to.downcast_mut() {
            std::mem::swap(&mut self.0[bucket.index()], &mut to[bucket.index()]);
        }
    }
}

/// One replica of a stage that is written in C.
pub struct CStage {
    pub callbacks: Callbacks,
    needs: Needs,
    routing: Routing,
    pub settings: Vec<(String, CString)>,
    pub names: Names,
    /// The answer so far, while `command` runs.
    pub answer: Option<String>,
    /// The program's state for this replica, once `create` has returned it.
    state: Option<Opaque>,
    pub loan: Loan,
    pub buckets: BucketPointers,
    pub outputs: Outputs,
    /// When the program's timer is due. The stage's one timer also serves the forwarder.
    pub wake: Option<Time>,
}

/// `netslice_context`.
pub struct CallContext<'a> {
    pub stage: &'a mut CStage,
    pub cx: &'a mut Context,
}

thread_local! {
    /// The context of the callback that runs on this thread. No other context is valid here.
    pub static CURRENT: Cell<*mut ()> = const { Cell::new(null_mut()) };
}

impl CStage {
    pub fn new(Declared { callbacks, needs, routing, settings }: Declared) -> Self {
        let buckets = BucketPointers(vec![Opaque(null_mut()); Bucket::COUNT]);
        CStage {
            callbacks,
            needs,
            routing,
            settings,
            names: Names::default(),
            answer: None,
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
        self.needs.clone()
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

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        let refuse = |cause: &str| Error::new(format!("`{}`", words.join(" ")), cause);
        let (Some(command), Some(state)) = (self.callbacks.command, self.state) else {
            return Err(refuse("this stage has no such command"));
        };
        // The runtime passes any command to a graph's only stage.
        if !self.needs.has_command(words) {
            return Err(refuse("this stage has no such command"));
        }
        let owned: Vec<_> = words.iter().map(|&word| c_string(word.into())).collect();
        let pointers: Vec<_> = owned.iter().map(|word| word.as_ptr()).collect();
        self.answer = Some(String::new());
        let code = self.enter(cx, |call| command(state, call, pointers.len(), pointers.as_ptr()));
        let answer = self.answer.take().unwrap_or_default();
        match answer.trim_end() {
            text if code == 0 => Ok(text.into()),
            "" => Err(refuse("the stage has refused it")),
            cause => Err(refuse(cause)),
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
