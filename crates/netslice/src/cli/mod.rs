//! The standard command line, for programs of your own: flags, signals, status and summary.
//!
//! [`main`] is all of it in one call. For flags or results of your own, flatten [`Flags`] into a
//! [`clap`] parser, and call [`Flags::run`] and [`Flags::report`].

mod graph;
mod logger;
mod output;
mod reload;
mod signals;
mod status;
mod systemd;

pub use clap;
pub use graph::{GraphFile, graph_main};
pub use logger::{flush, log_panics, print_line, start_log};
pub use signals::{ReloadGuard, catch_signals, interrupted, on_reload};

use crate::base::error::OrExplain;
use crate::control::{NameLock, Server};
use crate::{Error, Finished, Graph, Options, PortSpec, Result, Running, Stage};
use clap::Parser;
use output::STDOUT;
use serde::Serialize;
use status::LiveRate;
use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Makes a program of a stage: `PROGRAM [FLAGS] PORT...`. `make_stage` is called for each replica.
pub fn main<S: Stage>(make_stage: impl FnMut(usize) -> S + Send + 'static) -> ExitCode {
    #[derive(Parser)]
    #[command(about = None, long_about = None, version = None)]
    struct Program {
        /// The ports, such as eth0, xdp:eth0, packet:eth0 or null:
        #[arg(value_name = "PORT", required = true)]
        ports: Vec<PortSpec>,

        #[command(flatten)]
        flags: Flags,
    }
    let Program { ports, flags } = Program::parse();
    log_panics();
    exit_code(
        flags.run(&ports, make_stage).and_then(|finished| flags.report(&finished, &Nothing {})),
    )
}

/// Whether a run has become ready. A later error is an event like those in the log, so it gets a
/// timestamp.
static WAS_READY: AtomicBool = AtomicBool::new(false);

/// Prints the error, if there is one, and gives the exit code for it.
pub fn exit_code(result: Result<()>) -> ExitCode {
    if let Err(error) = &result {
        let text = format!("error: {error}");
        print_line(if WAS_READY.load(Relaxed) { logger::with_time(text) } else { text });
    }
    flush();
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Reads flags that a program in another language has passed. An error has no usage text.
#[doc(hidden)]
pub fn parse_flags<'a, Parsed: clap::Args + clap::FromArgMatches>(
    words: impl IntoIterator<Item = &'a str>,
) -> Result<Parsed> {
    let command = clap::Command::new("netslice").no_binary_name(true).disable_help_flag(true);
    let matches = Parsed::augment_args(command).try_get_matches_from(words);
    matches.and_then(|matches| Parsed::from_arg_matches(&matches)).map_err(|error| {
        let text = error.to_string();
        let cause = text.lines().take_while(|line| !line.is_empty()).map(str::trim);
        Error::new("the options", cause.collect::<Vec<_>>().join(" ").trim_start_matches("error: "))
    })
}

/// A summary with the results of the stages or of a test, as `--json` prints it.
#[derive(Debug, Serialize)]
#[doc(hidden)]
pub struct Report<'a, Results> {
    #[serde(flatten)]
    pub summary: &'a crate::Summary,
    #[serde(flatten)]
    pub results: Results,
}

/// The results for [`Flags::report`] of a tool that has none of its own.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Nothing {}

impl Display for Nothing {
    fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Ok(())
    }
}

/// The flags that every running tool takes.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Options of every tool")]
#[non_exhaustive]
pub struct Flags {
    /// How to run.
    #[command(flatten)]
    pub options: Options,

    /// Print only "ready" and the summary
    #[arg(long, short)]
    pub quiet: bool,

    /// Print the summary as JSON, on the last line of standard output
    #[arg(long)]
    pub json: bool,

    /// Print each slice's counters this often, as JSON lines on standard output
    #[arg(long, value_name = "TIME", value_parser = parse_interval, num_args = 0..=1, default_missing_value = "1s")]
    pub interval: Option<Duration>,

    /// What `netslice ctl` and `top` call this run [default: the tool's name]
    #[arg(long, value_parser = parse_name)]
    pub name: Option<String>,

    /// Serve Prometheus metrics at http://ADDRESS/metrics; a port alone is on 127.0.0.1
    #[arg(long, value_name = "ADDRESS")]
    pub metrics: Option<String>,
}

fn is_name_char(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "_-".contains(letter)
}

const MAX_NAME: usize = 32;

fn parse_name(text: &str) -> Result<String> {
    if (1..=MAX_NAME).contains(&text.len()) && text.chars().all(is_name_char) {
        Ok(text.into())
    } else {
        Err(Error::new(format!("`{text}`"), "that is no name")
            .fix("use up to 32 letters, digits, _ and -"))
    }
}

/// The program's name, or for `netslice` that of the subcommand.
fn default_name() -> String {
    let mut words = std::env::args_os().map(|word| {
        std::path::Path::new(&word).file_name().unwrap_or_default().display().to_string()
    });
    let name = words.find(|word| word != "netslice").unwrap_or_default();
    name.chars()
        .map(|letter| if is_name_char(letter) { letter } else { '_' })
        .take(MAX_NAME)
        .collect()
}

fn listen_for_metrics(address: &str) -> Result<TcpListener> {
    let thing = format!("--metrics {address}");
    let found = match address.trim_start_matches(':').parse::<u16>() {
        Ok(port) => ("127.0.0.1", port).to_socket_addrs(),
        Err(_) => address.to_socket_addrs(),
    };
    let found = found.map_err(|_| {
        Error::new(&thing, "that is no address").fix("write it like 9100 or 0.0.0.0:9100")
    })?;
    let listener = TcpListener::bind(found.as_slice()).or_explain(&thing, "listen there")?;
    listener.set_nonblocking(true).or_explain(&thing, "listen there")?;
    Ok(listener)
}

fn parse_interval(text: &str) -> Result<Duration> {
    match crate::units::seconds(text)? {
        interval if interval >= Duration::from_millis(1) => Ok(interval),
        _ => Err(Error::new(format!("`{text}`"), "too short").fix("use 1ms or more")),
    }
}

/// The state of a run's metrics and control sockets.
struct Listening {
    metrics: Option<SocketAddr>,
    /// Why there is no control socket.
    control_error: Option<Error>,
}

impl Flags {
    /// Runs a stage until it ends or a [signal](catch_signals) stops it, with status on standard error.
    pub fn run<S: Stage>(
        &self,
        ports: &[PortSpec],
        make_stage: impl FnMut(usize) -> S + Send + 'static,
    ) -> Result<Finished<S>> {
        self.launch(Graph::single_stage(ports, make_stage))
    }

    /// Refuses what [`run`](Self::run) would refuse before it opens the ports, and otherwise prints
    /// that all is well.
    #[doc(hidden)]
    pub fn check<S: Stage>(
        &self,
        ports: &[PortSpec],
        make_stage: impl FnMut(usize) -> S + Send + 'static,
    ) -> Result<()> {
        Graph::single_stage(ports, make_stage).check(&self.options)?;
        let verdict = if self.json { r#"{"valid":true}"# } else { "the settings are valid" };
        writeln!(std::io::stdout(), "{verdict}").or_explain("standard output", "write")
    }

    /// Like [`run`](Self::run), for a graph. If that was [loaded](crate::graph::Registry::load) from
    /// a file, SIGHUP reads its settings again.
    pub fn run_graph(&self, graph: Graph) -> Result<Finished> {
        self.launch(graph)
    }

    /// Starts a graph where `ctl`, `top` and `--metrics` see it, and returns once it is ready. Unlike
    /// [`run_graph`](Self::run_graph) it prints nothing, and catches no signal.
    pub fn start_graph(&self, graph: Graph) -> Result<Running> {
        self.serve(graph).map(|(running, _)| running)
    }

    fn serve<S>(&self, graph: Graph) -> Result<(Running<S>, Listening)> {
        let name_lock = self.name.as_deref().map(NameLock::take).transpose()?.flatten();
        let metrics = self.metrics.as_deref().map(listen_for_metrics).transpose()?;
        let address = metrics.as_ref().and_then(|listener| listener.local_addr().ok());
        let mut running = crate::engine::launch(graph, &self.options)?;
        let name = self.name.clone().unwrap_or_else(default_name);
        let mut server = Server::start(&running.engine, &name, metrics)?;
        server.name_lock = name_lock;
        let listening = Listening { metrics: address, control_error: server.control_error.take() };
        running.server = Some(Box::new(server));
        Ok((running, listening))
    }

    fn launch<S: 'static>(&self, graph: Graph) -> Result<Finished<S>> {
        let prints_json = self.json || self.interval.is_some();
        if prints_json && graph.specs().iter().any(PortSpec::writes_standard_output) {
            return Err(Error::new(
                "--json and --interval",
                "the capture goes to standard output too",
            )
            .fix("write it to a file"));
        }
        start_log(self.quiet);
        let outcome = self.run_to_end(graph);
        flush();
        outcome
    }

    fn run_to_end<S: 'static>(&self, mut graph: Graph) -> Result<Finished<S>> {
        let reloads = graph.reloader.take().map(reload::Reloads::claim);
        // Signals are caught before the ports are opened, so that an early one is not fatal.
        catch_signals()?;
        let (running, listening) = self.serve(graph)?;
        let _stops_on_signal = signals::subscribe(running.stopper());
        let _reloads_on_signal = reloads.map(|reloads| reloads.serve(&running)).transpose()?;
        self.describe(&running);
        if let Some(error) = listening.control_error {
            log::warn!("no ctl or top: {error}");
        }
        if let Some(address) = listening.metrics {
            print_line(logger::with_time(format_args!("metrics at http://{address}/metrics")));
        }
        print_line("ready");
        WAS_READY.store(true, Relaxed);
        systemd::notify_ready();
        self.watch(&running);
        running.wait()
    }

    /// Logs each port's back end and mode, and the plan. [`run`](Self::run) does that itself.
    #[doc(hidden)]
    pub fn describe<S: 'static>(&self, running: &Running<S>) {
        if !self.quiet {
            start_log(false);
            status::log_setup(running);
            flush();
        }
    }

    /// Shows the live rate and the samples until the run ends.
    fn watch<S: 'static>(&self, running: &Running<S>) {
        let mut live = (!self.quiet && std::io::stderr().is_terminal()).then(LiveRate::default);
        if live.is_none() && self.interval.is_none() {
            return;
        }
        let period = self.interval.unwrap_or(LiveRate::PERIOD);
        let mut last = Instant::now();
        while !running.has_ended(period.saturating_sub(last.elapsed())) {
            // Samples keep to the period without drift, but missed ones are not made up for.
            last = if last.elapsed() / 2 < period { last + period } else { Instant::now() };
            let Some(summary) = running.sample() else { continue };
            if self.interval.is_some() {
                if live.is_some() {
                    logger::erase_rate();
                    flush();
                }
                status::print_samples(&summary);
            }
            if let Some(live) = &mut live {
                live.show(summary);
            }
        }
        logger::erase_rate();
        let _ = STDOUT.flush(interrupted);
    }

    /// Prints the summary with the tool's own `results`, which must serialise as a map. Returns
    /// the failure that cut the run short, if any did.
    pub fn report<S>(
        &self,
        finished: &Finished<S>,
        results: &(impl Serialize + Display),
    ) -> Result<()> {
        for port in &finished.summary.ports {
            if let Some(text) = &port.warning {
                print_line(format_args!("warning: {}: {text}", port.info.port));
            }
        }
        if !(self.json && self.quiet) {
            status::print_summary(&finished.summary);
            for line in results.to_string().lines() {
                print_line(line);
            }
        }
        flush();
        if self.json {
            let report = Report { summary: &finished.summary, results };
            let written = status::json_line(&report).and_then(|line| {
                STDOUT.send(line);
                STDOUT.flush(interrupted)
            });
            written.or_explain("standard output", "write the summary")?;
        }
        finished.failure.clone().map_or(Ok(()), Err)
    }
}
