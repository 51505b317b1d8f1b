//! `netslice_graph`, and sources.

use crate::boundary::*;
use crate::stage::{Callbacks, Foreign, Opaque};
use netslice::cli::Flags;
use netslice::port::Feed;
use netslice::{Error, PortSpec, Running, Stopper, guest};
use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

struct Graph {
    state: Mutex<State>,
    stopping: Mutex<Stopping>,
}

/// Callbacks run, and may ask for the end, before the start has returned.
#[derive(Default)]
struct Stopping {
    is_wanted: bool,
    stopper: Option<Stopper>,
}

impl Graph {
    fn change_stopping(&self, change: impl FnOnce(&mut Stopping)) -> Outcome {
        let stopping = &mut *self.stopping.lock().unwrap_or_else(PoisonError::into_inner);
        change(stopping);
        stopping.stopper.iter().filter(|_| stopping.is_wanted).for_each(Stopper::stop);
        Ok(0)
    }
}

struct State {
    unstarted: Option<netslice::Graph>,
    running: Option<Running>,
    /// Nothing is sent. Each source has a sender, which it drops when it has returned.
    sources: (Sender<()>, Receiver<()>),
}

impl State {
    fn new(unstarted: Option<netslice::Graph>) -> Self {
        State { unstarted, running: None, sources: mpsc::channel() }
    }
}

const STARTED: Failure = Failure::Misuse("the graph has been started");
const UNSTARTED: Failure = Failure::Misuse("the graph is not running");

fn extend(
    graph: &Handle<Graph>,
    add: impl FnOnce(netslice::Graph, &Sender<()>) -> netslice::Graph,
) -> Outcome {
    let state = &mut *alone(&graph.get()?.state)?;
    state.unstarted = Some(add(state.unstarted.take().ok_or(STARTED)?, &state.sources.0));
    Ok(0)
}

#[unsafe(no_mangle)]
extern "C" fn netslice_graph_new(out: Out<Handle<Graph>>) -> c_int {
    let state = State::new(Some(netslice::Graph::new()));
    call(|| {
        Handle::make(out, || Ok(Graph { state: state.into(), stopping: Mutex::default() }))
            .map(|()| 0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_graph_port(graph: Handle<Graph>, name: Text, port: Text) -> c_int {
    call(|| {
        let name = name.get()?;
        let spec = port.get()?.parse()?;
        extend(&graph, |graph, _| graph.port(name, spec))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_graph_stage(
    graph: Handle<Graph>,
    name: Text,
    stage: *const Callbacks,
) -> c_int {
    call(|| {
        let name = name.get()?;
        // SAFETY: netslice.h requires `stage` to be null or to point to a `struct netslice_stage`.
        let callbacks = unsafe { Callbacks::read(stage) }?;
        let routing = crate::ports::routing();
        extend(&graph, |graph, _| {
            graph.stage(name, move |_| Foreign::new(callbacks, routing.clone()))
        })
    })
}

thread_local! {
    /// The only feed that is good on this thread.
    static FEED: Cell<*mut Feed> = const { Cell::new(null_mut()) };
}

#[unsafe(no_mangle)]
extern "C" fn netslice_graph_source(
    graph: Handle<Graph>,
    name: Text,
    run: Option<extern "C" fn(Opaque, *mut Feed) -> c_int>,
    user: Opaque,
) -> c_int {
    call(|| {
        let name = name.get()?;
        let run = run.ok_or(Failure::Misuse("a source needs `run`"))?;
        extend(&graph, |graph, alive| {
            let alive = alive.clone();
            let thing = name.to_owned();
            let body = move |feed: &mut Feed| {
                FEED.set(feed);
                let code = run(user, FEED.get());
                let _alive = alive;
                FEED.set(null_mut());
                (code == 0)
                    .then_some(())
                    .ok_or_else(|| Error::new(thing, format!("it has returned {code}")))
            };
            graph.port(name, PortSpec::source(name, body))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_feed_send(feed: *mut Feed, data: *const u8, length: usize) -> c_int {
    call(|| {
        require(!feed.is_null() && feed == FEED.get(), "that feed is of another call or thread")?;
        // SAFETY: the feed is lent to this thread, and the header asks for `length` bytes.
        let (feed, frame) = unsafe { (&mut *feed, array(data, length)?) };
        match if frame.is_empty() { Ok(()) } else { feed.send(frame) } {
            Ok(()) if !frame.is_empty() => Ok(0),
            _ if feed.has_ended() => Err(Failure::Ended),
            outcome => Ok(outcome.map(|()| 0)?),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_graph_link(graph: Handle<Graph>, chain: Text) -> c_int {
    call(|| chain.get().and_then(|chain| extend(&graph, |graph, _| graph.link(chain))))
}

#[unsafe(no_mangle)]
extern "C" fn netslice_graph_start(graph: Handle<Graph>, options: Text) -> c_int {
    call(|| {
        let graph = graph.get()?;
        let flags: Flags = options.flags()?;
        if flags.json || flags.interval.is_some() {
            return Err(Error::new("the options", "the library prints nothing")
                .fix("use `netslice ctl stats --json`")
                .into());
        }
        let state = &mut *alone(&graph.state)?;
        let unstarted = state.unstarted.take().ok_or(STARTED)?;
        netslice::cli::start_log(true);
        let running =
            state.running.insert(guest::without_signals(|| flags.start_graph(unstarted))?);
        graph.change_stopping(|stopping| stopping.stopper = Some(running.stopper()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_graph_wait(graph: Handle<Graph>, timeout: c_int) -> c_int {
    call(|| {
        let state = alone(&graph.get()?.state)?;
        let left = Deadline::after(timeout).left();
        let running = state.running.as_ref().ok_or(UNSTARTED)?;
        while left.is_none() && !running.has_ended(Duration::from_secs(3600)) {}
        Ok(running.has_ended(left.unwrap_or_default()).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_graph_stop(graph: Handle<Graph>) -> c_int {
    call(|| graph.get()?.change_stopping(|stopping| stopping.is_wanted = true))
}

#[unsafe(no_mangle)]
extern "C" fn netslice_graph_close(graph: Handle<Graph>, account: Out<Account>) -> c_int {
    call(|| {
        require(FEED.get().is_null() && !Foreign::is_calling(), "a callback cannot close a graph")?;
        // The handle goes last, since callbacks may still ask it to stop.
        let State { unstarted, running, sources: (alive, sources) } =
            std::mem::replace(&mut *alone(&graph.get()?.state)?, State::new(None));
        let finished = running.map(Running::stop).transpose();
        drop((unstarted, alive));
        // Until then they may use what the program is about to free.
        let _ = sources.recv();
        let finished = finished.map(|all| all.map(|it| (it.summary.account, it.failure)));
        graph.take(|_| true)?;
        let (total, failure) = finished?.unwrap_or_default();
        store_account(account, &total);
        Ok(failure.map_or(Ok(0), Err)?)
    })
}
