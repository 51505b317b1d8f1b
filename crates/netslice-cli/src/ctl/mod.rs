//! `netslice ctl`

mod health;
mod watch;

use netslice::control::{Instance, Reply, Request};
use netslice::graph::Mapping;
use netslice::{Error, Result, units};
use serde_json::json;
use std::process::ExitCode;
use std::time::Duration;

/// How long to wait for a reply. This exceeds the longest time that a remap may take.
const REPLY_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(clap::Args)]
#[command(
    after_help = "Any other words go to the stage that has registered them; `netslice ctl commands` lists those."
)]
pub struct Args {
    /// The running tool, by name or process ID [default: the only one]
    #[arg(long, short, global = true, value_name = "NAME")]
    instance: Option<String>,

    /// Print JSON
    #[arg(long, global = true)]
    json: bool,

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the running tools; this is the default
    List,
    /// Show the counters of every port, thread and stage
    Stats,
    /// Say why it is healthy (exit code 0), degraded (3) or failed (1)
    Health,
    /// Change a stage's replicas or CPUs; without options, fuse it into the slices
    Map {
        stage: String,
        #[command(flatten)]
        mapping: Mapping,
    },
    /// Show the stages that matching packets pass, and their fate
    Trace(watch::Trace),
    /// Write the packets on an edge, or those that are dropped, as pcapng
    Capture(watch::Capture),
    /// List the commands that stages have registered
    Commands,
    /// Give a command to one stage
    Stage {
        stage: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        words: Vec<String>,
    },
    /// End the run, as SIGTERM does
    Stop,
    #[command(external_subcommand)]
    Other(Vec<String>),
}

pub fn run(Args { instance, mut json, command }: Args) -> Result<ExitCode> {
    let find = || Instance::find(instance.as_deref());
    let request = match command.unwrap_or(Command::List) {
        Command::List => {
            list(json)?;
            return Ok(ExitCode::SUCCESS);
        }
        Command::Health => return Ok(health::run(find(), json)),
        Command::Trace(trace) => {
            trace.run(&find()?, json)?;
            return Ok(ExitCode::SUCCESS);
        }
        Command::Capture(capture) => {
            capture.run(&find()?)?;
            return Ok(ExitCode::SUCCESS);
        }
        Command::Stats => Request::Stats,
        Command::Map { stage, mapping } => Request::Map { stage, mapping },
        Command::Commands => Request::Commands,
        Command::Stage { stage, words } => stage_command(Some(stage), words, &mut json),
        Command::Other(words) => stage_command(None, words, &mut json),
        Command::Stop => Request::Stop,
    };
    let instance = find()?;
    let reply = instance.ask(&request, Some(REPLY_TIMEOUT))?.reply()?;
    print_reply(&instance, reply, json)?;
    Ok(ExitCode::SUCCESS)
}

fn print_reply(instance: &Instance, reply: Reply, json: bool) -> Result<()> {
    match reply {
        Reply::Stats(summary) if json => show!("{}", json!(summary)),
        Reply::Stats(summary) => show!("{}", crate::top::totals(instance, &summary)),
        Reply::Mapped(done) if json => show!("{}", json!(done)),
        Reply::Mapped(done) => {
            let paused = units::si(done.paused_seconds, "s");
            show!("{}\nmoved {} buckets; paused for {paused}", done.placement, done.moved_buckets);
        }
        Reply::Commands(commands) if json => {
            let each = commands.iter().map(
                |[stage, usage, help]| json!({ "stage": stage, "usage": usage, "help": help }),
            );
            show!("{}", json!(each.collect::<Vec<_>>()));
        }
        Reply::Commands(commands) => {
            for [stage, usage, help] in commands {
                show!("{usage:<32} {stage}: {help}");
            }
        }
        Reply::Answers(answers) if json => {
            let fields = answers.into_iter().map(|it| it.fields.unwrap_or(it.text.into()));
            show!("{}", json!({ "answers": fields.collect::<Vec<_>>() }));
        }
        Reply::Answers(answers) => {
            for line in answers.iter().flat_map(|answer| answer.text.lines()) {
                show!("{line}");
            }
        }
        _ => return Err(Error::new(&instance.name, "its answer is out of turn")),
    }
    Ok(())
}

/// Builds the request for a stage's command. Clap passes on everything after the command's first
/// word, so a trailing `--json` is picked out here.
fn stage_command(stage: Option<String>, mut words: Vec<String>, json: &mut bool) -> Request {
    *json |= words.pop_if(|last| last == "--json").is_some();
    Request::Command { stage, words }
}

fn list(json: bool) -> Result<()> {
    let mut rows = Vec::new();
    for instance in Instance::all()? {
        let reply = instance
            .ask(&Request::Stats, Some(Duration::from_secs(1)))
            .and_then(|mut session| session.reply());
        let summary = if let Ok(Reply::Stats(summary)) = reply { Some(summary) } else { None };
        let ports: Vec<_> =
            summary.iter().flat_map(|all| &all.ports).map(|port| port.info.port.clone()).collect();
        let stages: Vec<_> =
            summary.iter().flat_map(|all| &all.stages).map(|stage| stage.name.clone()).collect();
        if !json {
            let about = summary.as_ref().map_or("does not answer".into(), |all| {
                format!("{:>8.0} s  {}  [{}]", all.seconds, ports.join(" "), stages.join(" "))
            });
            show!("{:>8}  {:<12}{about}", instance.process, instance.name);
        }
        let seconds = summary.map(|summary| summary.seconds);
        rows.push(json!({
            "name": instance.name,
            "pid": instance.process,
            "seconds": seconds,
            "ports": ports,
            "stages": stages,
        }));
    }
    if json {
        show!("{}", json!(rows));
    } else if rows.is_empty() {
        status!("no tool of this user's is running");
    }
    Ok(())
}
