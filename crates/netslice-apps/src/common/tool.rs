//! One declaration that makes a stage both a subcommand of `netslice` and a type for graph files.

use clap::{ArgMatches, Args, Command, FromArgMatches};
use netslice::cli::{Flags, Nothing};
use netslice::graph::{self, Registry};
use netslice::{PortSpec, Result, Stage, units};
use serde::Serialize;
use std::fmt::Display;

/// A stage that is configured by its settings alone. Each replica starts as a clone of it.
///
/// A line in [`TOOLS`](crate::TOOLS) then gives it a subcommand, with its help, completions and
/// manual page, and a type for graph files.
///
/// ```
/// use netslice::{Batch, Context, Result, Stage};
/// use netslice_apps::tool::{Tool, ToolEntry, TwoPorts};
///
/// #[derive(Clone, clap::Args)]
/// struct Snip {
///     /// How many bytes of each frame to keep
///     #[arg(long, default_value = "128")]
///     max_len: usize,
/// }
///
/// impl Stage for Snip {
///     fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
///         for frame in batch.iter_mut() {
///             frame.truncate(self.max_len);
///         }
///         cx.send_all(cx.opposite(), batch);
///     }
/// }
///
/// impl Tool for Snip {
///     const NAME: &str = "snip";
///     const ABOUT: &str = "Cut frames short between two ports";
///     type Ports = TwoPorts;
///     type Settings = Snip;
///
///     fn from_settings(settings: Snip) -> Result<Self> {
///         Ok(settings)
///     }
/// }
///
/// let help = ToolEntry::of::<Snip>().command().render_help().to_string();
/// assert!(help.contains("--max-len"));
/// ```
pub trait Tool: Stage + Clone {
    /// The subcommand, and the `type` in a graph's file.
    const NAME: &str;
    /// One line for `netslice --help`.
    const ABOUT: &str;
    /// How the command line names the ports. In a graph, the links do that.
    type Ports: PortList;
    /// Each long flag is also a key. See [`Settings::parse`](netslice::graph::Settings::parse).
    type Settings: Args;

    /// Checks the settings, and makes what the replicas share.
    fn from_settings(settings: Self::Settings) -> Result<Self>;

    /// Called for a stage of a graph's file, with its section. This is the place for
    /// [`on_reload`](graph::Settings::on_reload).
    fn join_graph(&mut self, _section: &mut graph::Settings) -> Result<()> {
        Ok(())
    }

    /// What the subcommand adds to its summary. It must serialise as a map.
    fn results(_replicas: &[Self]) -> impl Serialize + Display {
        Nothing {}
    }
}

/// The arguments that name a tool's ports.
pub trait PortList: Args {
    /// The ports, in the order of the stage's inputs and outputs.
    fn into_ports(self) -> Vec<PortSpec>;
}

/// The ports of a tool that sits on a wire.
#[derive(Args)]
pub struct TwoPorts {
    /// One side
    #[arg(value_name = "PORT")]
    left: PortSpec,

    /// The other side
    #[arg(value_name = "PORT")]
    right: PortSpec,
}

impl PortList for TwoPorts {
    fn into_ports(self) -> Vec<PortSpec> {
        vec![self.left, self.right]
    }
}

/// Parses a limit or a table's size, such as `100k`. Use it as a flag's `value_parser`.
pub fn limit(text: &str) -> Result<usize> {
    Ok(units::count(text)?.try_into().unwrap_or(usize::MAX))
}

/// A [`Tool`] without its type, so that tools can stand in one list.
pub struct ToolEntry {
    name: &'static str,
    command: fn() -> Command,
    run: fn(&ArgMatches) -> Result<()>,
    register: fn(Registry) -> Registry,
}

impl ToolEntry {
    /// The entry for `T`.
    pub const fn of<T: Tool>() -> Self {
        ToolEntry { name: T::NAME, command: command::<T>, run: run::<T>, register: register::<T> }
    }

    /// The tool's [`NAME`](Tool::NAME).
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The tool's subcommand: its ports, its settings and the flags of every tool.
    pub fn command(&self) -> Command {
        (self.command)()
    }

    /// Runs the tool to its end, with what its [`command`](Self::command) has parsed.
    pub fn run(&self, matches: &ArgMatches) -> Result<()> {
        (self.run)(matches)
    }

    /// Adds the tool as a type of stage.
    pub fn register(&self, registry: Registry) -> Registry {
        (self.register)(registry)
    }
}

/// The flag that every tool has besides the usual ones.
#[derive(Args)]
struct Check {
    /// Only check the settings, the ports' names and the host's policy, and change nothing
    #[arg(long)]
    check: bool,
}

fn command<T: Tool>() -> Command {
    let command = T::Ports::augment_args(Command::new(T::NAME));
    let command = Check::augment_args(T::Settings::augment_args(command));
    // The description is set last, since clap takes one from the doc comment of each struct.
    Flags::augment_args(command).about(T::ABOUT).long_about(None)
}

fn run<T: Tool>(matches: &ArgMatches) -> Result<()> {
    let ports = extract::<T::Ports>(matches).into_ports();
    let flags: Flags = extract(matches);
    let stage = T::from_settings(extract(matches))?;
    if extract::<Check>(matches).check {
        return flags.check(&ports, move |_| stage.clone());
    }
    let finished = flags.run(&ports, move |_| stage.clone())?;
    flags.report(&finished, &T::results(&finished.stages))
}

fn extract<A: FromArgMatches>(matches: &ArgMatches) -> A {
    A::from_arg_matches(matches).unwrap_or_else(|error| error.exit())
}

fn register<T: Tool>(registry: Registry) -> Registry {
    registry.stage(T::NAME, |keys| {
        let mut stage = T::from_settings(keys.parse()?)?;
        stage.join_graph(keys)?;
        Ok(move |_| stage.clone())
    })
}

/// For a stage that routes. Without a file of routes it has only the kernel's, which lead to ports.
pub(crate) fn require_routable_outputs(section: &mut graph::Settings) -> Result<()> {
    if section.path("routes")?.is_none() {
        section.routes_by_ports();
    }
    Ok(())
}
