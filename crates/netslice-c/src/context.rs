//! The functions that a stage's callbacks may call.

use crate::boundary::*;
use crate::declared::{BY_FLOW, OFFLOAD, Opaque};
use crate::loan::{Outputs, View};
use crate::offload::{CAction, CFlow};
use crate::stage::{CStage, CURRENT, CallContext};
use netslice::flow_offload::Flow;
use netslice::{Bucket, Context, Frame, Time};
use std::ffi::{c_char, c_int};
use std::ptr::{null, null_mut};

const MAX_ANSWER: usize = 16 << 20;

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

#[unsafe(no_mangle)]
extern "C" fn netslice_drop(context: *mut CallContext, frame: *const View, reason: Text) -> c_int {
    with_context(context, |stage, _| {
        stage.loan.drop_as(frame, stage.names.get(&reason)?)?;
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_stage_count(context: *mut CallContext, name: Text, count: u64) -> c_int {
    with_context(context, |stage, cx| {
        cx.count(stage.names.get(&name)?, count);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_answer(context: *mut CallContext, text: Text) -> c_int {
    with_context(context, |stage, _| {
        let answer = stage.answer.as_mut().ok_or(Failure::Misuse("only `command` can answer"))?;
        let text = text.get()?;
        require(answer.len() + text.len() <= MAX_ANSWER, "an answer has at most 16 MiB")?;
        answer.push_str(text);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_setting(context: *mut CallContext, key: Text) -> *const c_char {
    let mut found = null();
    with_context(context, |stage, _| {
        let key = key.get()?;
        let setting = stage.settings.iter().find(|(name, _)| name == key);
        found = setting.map_or(null(), |(_, value)| value.as_ptr());
        Ok(0)
    });
    found
}
