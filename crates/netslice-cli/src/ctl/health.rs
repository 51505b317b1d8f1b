//! `netslice ctl health`

use netslice::control::{Instance, Reply, Request};
use netslice::{Error, Health, Result, Status};
use serde_json::json;
use std::process::ExitCode;
use std::time::Duration;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

fn ask(instance: Result<Instance>) -> Result<Status> {
    let instance = instance?;
    match instance.ask(&Request::Health, Some(ANSWER_TIMEOUT))?.reply()? {
        Reply::Health(status) => Ok(status),
        _ => Err(Error::new(instance.name, "its answer is out of turn")),
    }
}

/// Prints the health of a running tool. A tool that is missing, or does not answer, counts as
/// failed.
pub fn run(instance: Result<Instance>, json: bool) -> ExitCode {
    let status = ask(instance).unwrap_or_else(|error| {
        let mut status = Status::default();
        status.failed(error);
        status
    });
    let health = status.health();
    let reasons: Vec<_> = status.failures.iter().chain(&status.degradations).collect();
    if json {
        show!("{}", json!({ "health": health, "reasons": reasons }));
    } else {
        show!("{health}");
        for reason in reasons {
            show!("  {reason}");
        }
    }
    // Exit code 2 is left out, because clap uses it for a wrong command line.
    ExitCode::from(match health {
        Health::Healthy => 0,
        Health::Failed => 1,
        Health::Degraded => 3,
    })
}
