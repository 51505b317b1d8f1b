//! Reloads a graph's file on SIGHUP.

use super::{ReloadGuard, logger, on_reload, print_line};
use crate::base::error::OrExplain;
use crate::graph::Reloader;
use crate::{Result, Running};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, PoisonError};

/// The requests to reload a graph that is about to start.
pub struct Reloads {
    reloader: Reloader,
    requests: Receiver<()>,
    guard: ReloadGuard,
}

impl Reloads {
    /// Claims SIGHUP. One that comes during the start is then served afterwards.
    pub fn claim(reloader: Reloader) -> Self {
        let (sender, requests) = mpsc::sync_channel(1);
        Reloads { reloader, requests, guard: on_reload(move || _ = sender.try_send(())) }
    }

    /// Serves the requests on a thread, for as long as the result is kept.
    pub fn serve<S>(self, running: &Running<S>) -> Result<ReloadGuard> {
        let Reloads { mut reloader, requests, guard } = self;
        let last_error = Arc::clone(&running.engine.reload_error);
        let serve = move || {
            for () in requests {
                let outcome = reloader.reload();
                *last_error.lock().unwrap_or_else(PoisonError::into_inner) = outcome.clone().err();
                report(&reloader, outcome);
            }
        };
        let thread = std::thread::Builder::new().name("graph file".into()).spawn(serve);
        thread.or_explain("netslice", "start a thread")?;
        Ok(guard)
    }
}

fn report(reloader: &Reloader, outcome: Result<Vec<String>>) {
    let path = reloader.path.display();
    match outcome {
        Ok(stages) if stages.is_empty() => log::info!("{path}: no setting has changed"),
        // The sender of SIGHUP may wait for this line, so it is printed even with --quiet.
        Ok(stages) => {
            let stages = stages.join(", ");
            print_line(logger::with_time(format_args!("{path}: new settings for {stages}")));
        }
        Err(error) => log::error!("the graph keeps its settings: {error}"),
    }
}
