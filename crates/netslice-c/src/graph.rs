//! `netslice_graph`, and the sources that feed one.

use crate::boundary::*;
use crate::declared::{Callbacks, Declared, Opaque};
use crate::stage::CStage;
use netslice::cli::Flags;
use netslice::graph::Registry;
use netslice::port::Feed;
use netslice::{Error, Finished, PortSpec, Running, Stopper, guest};
use netslice_apps::Reports;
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

/// A request to stop. A callback can make it before `netslice_graph_start` has a stopper to offer.
#[derive(Default)]
struct Stopping {
    is_wanted: bool,
    stopper: Option<Stopper>,
}

impl Graph {
    fn change_stopping(&self, change: impl FnOnce(&mut Stopping)) -> Outcome {
        let stopping = &mut *self.stopping.lock().unwrap_or_else(PoisonError::into_inner);
        change(stopping);
        if stopping.is_wanted
            && let Some(stopper) = &stopping.stopper
        {
            stopper.stop();
        }
        Ok(0)
    }
}

struct State {
    unstarted: Option<netslice::Graph>,
    /// Whether nothing has been added yet, so that a file can still be loaded.
    is_empty: bool,
    types: Vec<StageType>,
    running: Option<Running>,
    flags: Flags,
    /// Each source holds a clone of this until it returns. Nothing is ever sent.
    source_alive: Sender<()>,
    /// Disconnects once all sources have returned.
    sources_done: Receiver<()>,
}

impl State {
    fn new(unstarted: Option<netslice::Graph>) -> Self {
        let (source_alive, sources_done) = mpsc::channel();
        let flags = Flags::default();
        State {
            unstarted,
            is_empty: true,
            types: Vec::new(),
            running: None,
            flags,
            source_alive,
            sources_done,
        }
    }

    /// The built-in types, and the program's.
    fn registry(&self) -> Registry {
        self.types.iter().cloned().fold(netslice_apps::registry(), StageType::register)
    }
}

/// A stage of the program's that a graph's file may name.
#[derive(Clone)]
struct StageType {
    name: String,
    declared: Declared,
    keys: Vec<String>,
}

impl StageType {
    fn register(registry: Registry, StageType { name, declared, keys }: Self) -> Registry {
        registry.stage(&name, move |section| {
            let mut declared = declared.clone();
            for key in &keys {
                declared
                    .settings
                    .extend(section.get(key)?.map(|value| (key.clone(), c_string(value))));
            }
            Ok(move |_| CStage::new(declared.clone()))
        })
    }
}

const STARTED: Failure = Failure::Misuse("the graph has been started");
const UNSTARTED: Failure = Failure::Misuse("the graph is not running");

/// Applies `add` to a graph that has not been started.
fn extend(
    graph: &Handle<Graph>,
    add: impl FnOnce(netslice::Graph, &Sender<()>) -> netslice::Graph,
) -> Outcome {
    let state = &mut *try_exclusive(&graph.get()?.state)?;
    state.unstarted = Some(add(state.unstarted.take().ok_or(STARTED)?, &state.source_alive));
    state.is_empty = false;
    Ok(0)
}

#[unsafe(no_mangle)]
extern "C" fn netslice_graph_new(out: Out<Handle<Graph>>) -> c_int {
    let state = State::new(Some(netslice::Graph::new()));
    call_void(|| {
        Handle::make(out, || Ok(Graph { state: state.into(), stopping: Mutex::default() }))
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
        let declared = unsafe { Declared::read(stage) }?;
        extend(&graph, |graph, _| graph.stage(name, move |_| CStage::new(declared.clone())))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn netslice_graph_type(
    graph: Handle<Graph>,
    name: Text,
    stage: *const Callbacks,
    keys: *const Text,
    count: usize,
) -> c_int {
    call(|| {
        // SAFETY: netslice.h asks for a `struct netslice_stage`, and for `count` keys.
        let (declared, keys) = unsafe { (Declared::read(stage)?, array(keys, count)?) };
        let keys = keys.iter().map(|key| key.get().map(String::from)).collect::<Outcome<_>>()?;
        let state = &mut *try_exclusive(&graph.get()?.state)?;
        state.unstarted.as_ref().ok_or(STARTED)?;
        state.types.push(StageType { name: name.get()?.into(), declared, keys });
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_graph_load(graph: Handle<Graph>, path: Text) -> c_int {
    call(|| {
        let path = path.get()?;
        let state = &mut *try_exclusive(&graph.get()?.state)?;
        state.unstarted.as_ref().ok_or(STARTED)?;
        require(state.is_empty, "a file is loaded before anything else is added")?;
        netslice::cli::start_log(true);
        state.unstarted = Some(guest::without_signals(|| state.registry().load(path.as_ref()))?);
        state.is_empty = false;
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_graph_builtin(graph: Handle<Graph>, name: Text, keys: Text) -> c_int {
    call(|| {
        let name = name.get()?;
        let keys = keys.get()?;
        let state = &mut *try_exclusive(&graph.get()?.state)?;
        let registry = state.registry();
        let unstarted = state.unstarted.as_mut().ok_or(STARTED)?;
        guest::without_signals(|| registry.add(unstarted, name, keys))?;
        state.is_empty = false;
        Ok(0)
    })
}

thread_local! {
    /// The feed of the source that runs on this thread. No other feed is valid here.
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
                if code != 0 {
                    return Err(Error::new(thing, format!("it has returned {code}")));
                }
                Ok(())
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
        // An empty frame only asks whether the run has ended.
        if frame.is_empty() {
            return if feed.has_ended() { Err(Failure::Ended) } else { Ok(0) };
        }
        match feed.send(frame) {
            Ok(()) => Ok(0),
            Err(_) if feed.has_ended() => Err(Failure::Ended),
            Err(error) => Err(error.into()),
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
        if flags.interval.is_some() {
            return Err(Error::new("--interval", "the library prints nothing while it runs")
                .fix("use `netslice ctl stats --json`")
                .into());
        }
        let state = &mut *try_exclusive(&graph.state)?;
        let unstarted = state.unstarted.take().ok_or(STARTED)?;
        netslice::cli::start_log(true);
        let running =
            state.running.insert(guest::without_signals(|| flags.start_graph(unstarted))?);
        state.flags = flags;
        graph.change_stopping(|stopping| stopping.stopper = Some(running.stopper()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn netslice_graph_wait(graph: Handle<Graph>, timeout: c_int) -> c_int {
    call(|| {
        let state = try_exclusive(&graph.get()?.state)?;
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
        require(FEED.get().is_null() && !CStage::is_calling(), "a callback cannot close a graph")?;
        // The handle is freed last, since callbacks may still call `netslice_graph_stop` on it.
        let State { unstarted, running, flags, source_alive, sources_done, .. } =
            std::mem::replace(&mut *try_exclusive(&graph.get()?.state)?, State::new(None));
        let finished = running.map(Running::stop).transpose();
        drop(unstarted);
        drop(source_alive);
        // Wait for the sources, which may use memory that the program frees after this call.
        let _ = sources_done.recv();
        let conclude = |finished: Finished| {
            let unprinted = print_json(flags, &finished).err();
            (finished.summary.account, finished.failure.or(unprinted))
        };
        let finished = finished.map(|finished| finished.map(conclude));
        graph.take(|_| true)?;
        let (total, failure) = finished?.unwrap_or_default();
        store_account(account, &total);
        Ok(failure.map_or(Ok(0), Err)?)
    })
}

/// Prints the summary, if the options have asked for that.
fn print_json(mut flags: Flags, finished: &Finished) -> netslice::Result<()> {
    if !flags.json {
        return Ok(());
    }
    flags.quiet = true;
    // SAFETY: NULL stands for all streams. What the program has printed so far must come first.
    unsafe { libc::fflush(null_mut()) };
    guest::without_signals(|| flags.report(finished, &Reports::of(finished)))
}
